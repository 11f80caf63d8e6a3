"""A Hypothesis strategy for the source of stateful programs.

Each statement is run as it is drawn, so the shape, type and storage of every variable are known.
Floats hold whole numbers, which keeps arithmetic exact and comparisons free of rounding.
"""

import textwrap

import torch
from hypothesis import strategies as st

from tests.fuzz.oracle import EAGER, make_model

DTYPES = ["float32"] * 5 + ["int64", "int64", "int32", "int8", "uint8", "bool"]
SIZES = [1, 2, 3, 3, 4, 5, 7, 9, 17]
LARGEST_TENSOR = 600
DEEPEST = 2

UNARY = [
    "{x} + 1",
    "{x} * 2",
    "{x} > 0",
    "{x}.clone()",
    "{x}.contiguous()",
    "{x} * 1",
    "({x} + 0).relu()",
    "({x} + 0).abs() % 5",
    "torch.div({x} + 0, 2, rounding_mode='floor')",
    "({x}.float().tanh() * 3.7).round()",
    "({x}.float().sigmoid() * 3.7).floor()",
]
BINARY = [
    "{x} + {y}",
    "({x} + 0) - ({y} + 0)",
    "{x} * ({y} + 0).clamp(0, 2)",
    "torch.maximum({x}, {y})",
    "{x} <= {y}",
    "torch.where({x} > 0, {x}, {y})",
]
VIEWS = [
    "{x}.transpose({axis}, {other})",
    "{x}.narrow({axis}, {start}, {length})",
    "{x}.select({axis}, {start})",
    "{x}.movedim({axis}, 0)[{start}::2]",
    "{x}.reshape(-1)",
    "{x}.unsqueeze({axis})",
    "{x}.split({length}, {axis})[-1]",
    "{x}.unsqueeze(0).expand(2, *{x}.shape)",
]
ALONG_AN_AXIS = [
    "{x}.flip({axis})",
    "{x}.roll({length}, {axis})",
    "{x}.sum({axis})",
    "{x}.amax({axis}, keepdim=True)",
    "{x}.cumsum({axis})",
    "({x} + 0).argmax({axis})",
    "torch.cat([{x}, {x}.narrow({axis}, {start}, {length})], {axis})",
    "F.pad({x}, ({start}, {length}))",
    "{x}.index_select({axis}, {index})",
    "({x}.float().softmax({axis}) * 3.7).round()",
    "{x}.float() @ table(7, ({x}.shape[-1], {size}), torch.float32).sign()",
    "F.conv1d({x}.float().reshape(1, -1, {x}.shape[-1]),"
    " table(8, ({size}, {x}.numel() // {x}.shape[-1], 2), torch.float32).sign(), padding=1)",
]
WRITES = [
    "{x}.copy_({whole})",
    "{x}.add_({whole})",
    "{x}.zero_()",
    "{x}.masked_fill_({whole} > 0, 1)",
    "{x}.narrow({axis}, {start}, {length}).copy_({part})",
    "{x}.narrow({axis}, {start}, {length}).add_({part})",
    "{x}.index_copy_({axis}, {index}, {row})",
    "{x}.index_add_({axis}, {index}, {row})",
    "{x}.movedim({axis}, 0)[{index}] = {row}.movedim({axis}, 0)",
    "{x}.copy_(torch.cat([{x}, {part}], {axis}).narrow({axis}, {length}, {x}.shape[{axis}]))",
    "{x}.copy_({x}.roll({length}, {axis}))",
]
HOLDERS = [
    "self.s{n}",  # a registered buffer
    "self.s{n}",
    "self.plain{n}",
    "self.helper.t{n}",
    "self.record.t{n}",
    "self.rows[{n}]",
    "self.table['t{n}']",
    "self.frames[{n}]",
]
"""Where Python holds each tensor of state. `oracle.make_model` makes these containers."""
COUNTING = ["self.count += 1", "self.count += 2", "self.count = (self.count + 1) % 3"]
WITH_A_COUNTER = [
    "{x} + self.count",
    "{x} * (self.count % 3)",
    "own({x}.movedim({axis}, 0)[self.count % {x}.shape[{axis}]])",
    "own({x}.movedim({axis}, 0)[self.count % {starts} : self.count % {starts} + {length}])",
    "{x} + int(self.count * 0.7)",
]
"""torch lets no loop read a view whose offset is a symbol, so these take copies."""
TESTS_OF_STATE = ["self.count % 2", "self.count < 3", "self.count == 0", "self.is_first"]
MOST_TESTS = 2


def dtype_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


class Body:
    """The statements of a function, and the variables that it can read and write."""

    def __init__(self, draw, namespace, readable, writable, depth=0):
        self.draw, self.namespace, self.depth = draw, namespace, depth
        self.readable, self.writable = list(readable), list(writable)
        self.lines = []

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def name(self, stem):
        name = f"{stem}{len(self.namespace) - len(EAGER)}"
        self.namespace[name] = None
        return name

    def value(self, text):
        return eval(text, self.namespace)

    def add(self, text):
        exec(text, self.namespace)
        self.lines.append(text)

    def define(self, text):
        """A view of something that cannot be written cannot be written either."""
        value = self.value(text)
        if value.numel() > LARGEST_TENSOR or value.ndim > 4:
            return
        name = self.name("v")
        self.add(f"{name} = {text}")
        frozen = [each for each in self.readable if each not in self.writable]
        repeats = any(s == 0 and n > 1 for s, n in zip(value.stride(), value.shape, strict=True))
        if not repeats and not any(self.overlaps(name, each) for each in frozen):
            self.writable.append(name)
        self.readable.append(name)

    def overlaps(self, one, other):
        first, second = (self.value(text).untyped_storage().data_ptr() for text in (one, other))
        return first == second

    def variable(self):
        return self.pick(self.readable[::-1])

    def fitted(self, shape, dtype=None):
        """Some variable, cut or repeated to a shape, and converted to a type."""
        shape, count = tuple(shape), torch.Size(shape).numel()
        same = [name for name in self.readable[::-1] if self.value(name).shape == shape]
        text = self.pick([*same, *same, *self.readable[::-1]])
        value = self.value(text)
        if value.shape != shape:
            repeat = f".repeat({-(-count // value.numel())})" * (value.numel() < count)
            text = f"{text}.reshape(-1){repeat}[:{count}].reshape({shape})"
        if dtype not in (None, dtype_name(value)):
            text += ".clamp(0, 99)" * (value.is_floating_point() and "int8" in dtype)
            text += f".to(torch.{dtype})"
        return text

    def fields(self, x):
        shape = self.value(x).shape
        axis, other = (self.draw(st.integers(0, len(shape) - 1)) for _ in range(2))
        start = self.draw(st.integers(0, shape[axis] - 1))
        length = self.draw(st.integers(1, shape[axis] - start))
        index = f"({self.fitted((1,), 'int64')} % {shape[axis]})"
        size = self.pick(SIZES)
        return {
            "x": x,
            "axis": axis,
            "other": other,
            "start": start,
            "length": length,
            "index": index,
            "size": size,
            "starts": start + 1,
        }

    def elementwise(self):
        x = self.variable()
        shape = self.value(x).shape
        y = self.fitted(self.pick([shape, shape, shape[-1:], ()]))
        self.define(self.pick(BINARY + UNARY).format(x=x, y=y))

    def on_an_axis(self, templates):
        x = self.variable()
        self.define(
            self.pick(templates).format(**self.fields(x if self.value(x).ndim else f"{x}[None]"))
        )

    def write(self):
        if not self.writable:
            return
        x = self.pick(self.writable)
        x = x if self.value(x).ndim else f"{x}[None]"
        fields, template, target = self.fields(x), self.pick(WRITES), self.value(x)
        for key, length in (("whole", None), ("part", fields["length"]), ("row", 1)):
            if f"{{{key}}}" in template:
                shape = list(target.shape)
                shape[fields["axis"]] = length or shape[fields["axis"]]
                text = self.fitted(shape, dtype_name(target))
                fields[key] = text + ".clone()" * self.overlaps(text, x)
        self.add(template.format(**fields))

    def swap(self):
        pairs = [
            (x, y)
            for x in self.writable
            for y in self.writable
            if self.value(x).shape == self.value(y).shape
            and self.value(x).dtype == self.value(y).dtype
            and not self.overlaps(x, y)
        ]
        if pairs:
            (x, y), kept = self.pick(pairs), self.name("t")
            self.add(f"{kept} = {x}.clone()\n{x}.copy_({y})\n{y}.copy_({kept})")

    def types(self):
        values = (self.value(self.variable()) for _ in range(self.draw(st.integers(1, 2))))
        return [(tuple(value.shape), dtype_name(value)) for value in values]

    def fresh(self, types):
        return "".join(f"own({self.fitted(*each)}), " for each in types)

    def function(self, parameters, returned, counter="", writes=False, loops=True):
        """`returned` gives the text of the results from the function's `Body`."""
        names = [self.name("p") for _ in parameters]
        for name, (shape, dtype) in zip(names, parameters, strict=True):
            self.namespace[name] = torch.zeros(shape, dtype=getattr(torch, dtype))
        inner = Body(self.draw, self.namespace, self.readable + names, [], self.depth + 1)
        if writes:  # a region that writes a buffer and also captures a view of it is refused
            inner.writable = state = self.held()
            apart = [n for n in inner.readable if not any(self.overlaps(n, s) for s in state)]
            inner.readable = [*state, *apart]
        if loops:  # torch refuses a loop that captures two views of one tensor
            seen = inner.readable
            inner.readable = [
                n
                for at, n in enumerate(seen)
                if not any(self.overlaps(n, m) for m in seen[at + 1 :])
            ]
        inner.statements(3)
        name = self.name("f")
        text = "\n".join([*inner.lines, f"return {returned(inner)}"])
        self.add(f"def {name}({counter}{', '.join(names)}):\n{textwrap.indent(text, '    ')}")
        return name

    def results(self, count, call):
        names = [self.name("v") for _ in range(count)]
        self.add(f"{', '.join(names)}, = {call}")
        self.readable += names
        self.writable += names

    def branch(self):
        types, test = self.types(), f"{self.variable()}.sum() % 2 == 0"
        writes = not self.depth and self.draw(st.booleans())
        arms = [
            self.function([], lambda b: b.fresh(types), writes=writes, loops=False)
            for _ in range(2)
        ]
        self.results(len(types), f"cond({test}, {arms[0]}, {arms[1]}, ())")

    def loop(self):
        types, trips = self.types(), f"{self.fitted((), 'int64')} % 3"
        body = self.function(types, lambda b: f"n - 1, {b.fresh(types)}", counter="n, ")
        call = f"while_loop(lambda n, *_: n > 0, {body}, (own({trips}), {self.fresh(types)}))[1:]"
        self.results(len(types), call)

    def scan(self):
        (carry, *_), (row, *_), (result, *_) = self.types(), self.types(), self.types()
        rows = self.fresh([((self.pick([2, 1, 3]), *row[0]), row[1])])
        if self.draw(st.booleans()):
            body = self.function([row], lambda b: b.fresh([result]))
            self.results(1, f"map_({body}, {rows})")
        else:
            body = self.function([carry, row], lambda b: b.fresh([carry, result]))
            self.results(2, f"scan({body}, {self.fresh([carry])}{rows})")

    def held(self):
        return [name for name in self.writable if name.startswith("self.")]

    def reassign(self):
        x = self.pick(self.held())
        shape, dtype = self.value(x).shape, dtype_name(self.value(x))
        alike = [
            y
            for y in self.held()
            if (self.value(y).shape, dtype_name(self.value(y))) == (shape, dtype)
        ]
        y, new = self.pick(alike), f"own({self.fitted(shape, dtype)})"
        self.add(
            self.pick(
                [f"{x} = {new}", f"{x}, {y} = {y}, {x}", f"{x}, {y} = {y}, {new}", f"{x} = {y}"]
            )
        )

    def count(self):
        self.add(self.pick(COUNTING))
        self.on_an_axis(WITH_A_COUNTER)
        if self.value(x := self.pick(self.held())).ndim:
            row = self.fitted(self.value(x).shape[1:], dtype_name(self.value(x)))
            self.add(f"{x}[self.count % {len(self.value(x))}] = own({row})")

    def make_on_first_use(self):
        (shape, dtype), *_ = self.types()
        x = f"self.made.{self.name('t')}"
        first = self.pick(
            [
                f"torch.zeros({shape}, dtype=torch.{dtype})",
                f"table(9, {shape}, torch.{dtype})",
                f"own({self.fitted(shape, dtype)})",
            ]
        )
        self.add(f"if not hasattr(self.made, '{x.rpartition('.')[2]}'):\n    {x} = {first}")
        self.readable.append(x)
        self.writable.append(x)

    def python_if(self):
        """Its variables are not used afterwards, since only some calls define them."""
        if sum(line.startswith("if self.") for line in self.lines) < MOST_TESTS:
            inner = Body(self.draw, self.namespace, self.readable, self.writable, DEEPEST)
            self.pick([inner.write, inner.reassign])()
            inner.statements(2)
            text = textwrap.indent("\n".join(inner.lines), "    ")
            self.add(f"if {self.pick(TESTS_OF_STATE)}:\n{text}")

    def statements(self, most):
        plain = [
            self.write,
            self.elementwise,
            lambda: self.on_an_axis(VIEWS),
            lambda: self.on_an_axis(ALONG_AN_AXIS),
            self.write,
        ]
        kinds = [*plain * 3, self.swap]
        kinds += [self.branch, self.loop, self.scan] * (self.depth < DEEPEST)
        kinds += [self.reassign, self.count, self.make_on_first_use, self.python_if] * (
            not self.depth
        )
        for _ in range(self.draw(st.integers(0 if self.depth else 2, most))):
            self.pick(kinds)()


@st.composite
def programs(draw):
    """Source that defines `BUFFERS`, `HOLDERS`, `INPUTS` and `forward`."""
    shapes = st.lists(st.sampled_from(SIZES), max_size=3).map(tuple)
    shapes = shapes.filter(lambda shape: torch.Size(shape).numel() <= LARGEST_TENSOR)
    few = draw(st.lists(st.tuples(shapes, st.sampled_from(DTYPES)), min_size=1, max_size=3))
    buffers, inputs = (draw(st.lists(st.sampled_from(few), min_size=1, max_size=3)) for _ in "bi")
    holders = [draw(st.sampled_from(HOLDERS)).format(n=number) for number in range(len(buffers))]
    namespace = {**EAGER, "self": make_model(None, buffers, holders)}
    arguments = [f"x{number}" for number in range(len(inputs))]
    for name, (shape, dtype) in zip(arguments, inputs, strict=True):
        namespace[name] = torch.zeros(shape, dtype=getattr(torch, dtype))
    names = [*holders, *arguments]
    body = Body(draw, namespace, names, names)
    body.statements(12)
    outputs = [body.readable[-1], *(body.variable() for _ in range(draw(st.integers(0, 2))))]
    text = textwrap.indent(
        "\n".join([*body.lines, "self.is_first = False", f"return {', '.join(outputs)}"]), "    "
    )
    return (
        f"BUFFERS = {buffers}\nHOLDERS = {holders}\nINPUTS = {inputs}\n\n\n"
        f"def forward(self, {', '.join(arguments)}):\n{text}\n"
    )
