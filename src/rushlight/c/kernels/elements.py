"""Writes the C that computes an index expression, for one element or for a vector of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import prod

from rushlight.c.index.expression import (
    Apply,
    Atom,
    Computed,
    Counter,
    Division,
    Expression,
    Index,
    Literal,
    Load,
    Node,
    Reduction,
    Variable,
    When,
    literal,
    substitute,
    walk,
)
from rushlight.c.kernels.code import C_TYPES, Code
from rushlight.c.kernels.functions import (
    IN_VECTORS,
    SPECIAL,
    bounding,
    fits,
    literal_text,
    scalar_call,
    vector_template,
)
from rushlight.c.kernels.loops import Lanes, Nodes, nest
from rushlight.ir.elementwise import identity_of
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.types import BOOL, FLOAT32, INDEX, INT8, INT32

_LONGEST_PLAIN_SUM = 32
_CASCADE_BLOCK = 16
_ACROSS_LANES = {
    "add": "v_sum",
    "multiply": "v_product",
    "maximum": "v_largest",
    "minimum": "v_smallest",
}

# ---- Indices and addresses ----


def index_text(code: Code, index: Index) -> str:
    terms, offset = [], index.offset
    for atom, factor in index.terms:
        name = _atom_text(code, atom)
        if name.isdigit():
            offset += int(name) * factor
        else:
            terms.append(name if factor == 1 else f"{factor} * {name}")
    return " + ".join([*terms, str(offset)] if offset or not terms else terms).replace("+ -", "- ")


def _atom_text(code: Code, atom: Atom) -> str:
    match atom:
        case Division("wrap", dividend, divisor):
            return f"wrap({index_text(code, dividend)}, {divisor})"
        case Division(operator, dividend, divisor):
            return f"(idx)((size_t)({index_text(code, dividend)}) {operator} {divisor})"
        case Computed(value):
            return f"(idx){scalar(code, value)}"
    name = code.recall(atom)
    assert name is not None
    return name


def address(code: Code, element: Expression) -> str:
    """A pointer to an element that lies in memory."""
    if isinstance(element, When):
        c_type = f"const {C_TYPES[element.dtype]} *"
        return _choice(code, element, c_type, lambda side: address(code, side))
    assert isinstance(element, Load)
    pointer, offset = (
        code.pointer(element.source, element.dtype),
        index_text(code, element.position),
    )
    if offset == "0":
        return pointer
    return (
        f"{pointer} + ({offset})" if " + " in offset or "-" in offset else f"{pointer} + {offset}"
    )


def _choice(code: Code, node: When, c_type: str, side: Callable[[Expression], str]) -> str:
    name, bound = code.name("t"), -node.index.offset
    code.line(f"{c_type}{'' if c_type.endswith('*') else ' '}{name};")
    with code.block(f"if ({index_text(code, node.index + bound)} < {bound})"):
        code.line(f"{name} = {side(node.below)};")
    with code.block("else"):
        code.line(f"{name} = {side(node.otherwise)};")
    return name


# ---- One element ----


def scalar(code: Code, node: Expression) -> str:
    """The name or the literal that holds the element."""
    if isinstance(node, Literal):
        return literal_text(node)
    return code.recall(node) or code.remember(node, _scalar(code, node))


def _scalar(code: Code, node: Expression) -> str:
    c_type = C_TYPES[node.dtype]
    match node:
        case Counter(_, index):
            return code.define(c_type, f"({c_type})({index_text(code, index)})")
        case Load(dtype, source, position):
            return code.define(
                c_type, f"{code.pointer(source, dtype)}[{index_text(code, position)}]"
            )
        case Apply(dtype, function, operands):
            names = [scalar(code, operand) for operand in operands]
            if function == "cast" and (operands[0].dtype, dtype) == (FLOAT32, INT8) and fits(node):
                return code.define(c_type, f"(i8)f_to_small({names[0]})")
            if bound := bounding(node):
                return code.define(
                    c_type, f"{names[0]} {bound} {names[1]} ? {names[1]} : {names[0]}"
                )
            if function in SPECIAL:
                code.headers.add("rushlight_special.h")
            return code.define(c_type, scalar_call(function, operands[-1].dtype, dtype, names))
        case When():
            return _choice(code, node, c_type, lambda side: scalar(code, side))
        case Reduction(locates=True):
            return _locate(code, node)
        case Reduction():
            return _reduce(code, node)
    raise InvalidProgram(f"{node} has no C")


def _start(node: Reduction) -> str:
    return literal_text(literal(identity_of(node.function, node.body.dtype), node.body.dtype))


class _Accumulators:
    """The variables that gather a reduction: one for single terms, and one for vectors of them.

    The rounding error of a float sum grows with its length. So a long one is a cascade, as in
    PyTorch: its loops are cut into short blocks, each of which has a partial sum of its own.
    """

    def __init__(self, code: Code, node: Reduction, lanes: Lanes | None) -> None:
        self.code, self.node, self.lanes = code, node, lanes
        self.levels: list[dict[bool, str]] = []
        """From the whole reduction inwards, the names by whether they are vectors."""
        self.used: set[str] = set()
        self.terms = prod(variable.extent for variable in node.over)

    def open(self) -> None:
        code, node, start = self.code, self.node, _start(self.node)
        level = {}
        if not self.lanes:
            level[False] = code.name("t")
            code.line(f"{C_TYPES[node.dtype]} {level[False]} = {start};")
        if self.lanes or (node.dtype == FLOAT32 and code.target.lanes > 1):
            prefix, level[True] = IN_VECTORS.get(node.dtype, "v"), code.name("v")
            splat = _from_floats(node, f"{prefix}_splat({start})")
            code.line(f"{_vector_type(node)} {level[True]} = {splat};")
        self.levels.append(level)

    def add(self, term: str, is_vector: bool) -> None:
        node, total = self.node, self.levels[-1][is_vector]
        if is_vector:
            template = vector_template(Apply(node.dtype, node.function, (node.body, node.body)))
            assert template
            combined = template.format(total, term)
        else:
            combined = scalar_call(node.function, node.dtype, node.dtype, (total, term))
        self.code.line(f"{total} = {combined};")
        self.used.add(total)

    @contextmanager
    def partial_sum(self) -> Iterator[None]:
        self.open()
        yield
        for is_vector, name in self.levels.pop().items():
            if name in self.used:
                self.used.remove(name)
                self.add(name, is_vector)
            else:
                self.code.line(f"(void){name};")

    def loop(
        self, code: Code, variable: Variable, step: int, stop: int
    ) -> AbstractContextManager[None]:
        rounds = self.node.function == "add" and self.node.dtype == FLOAT32
        if not rounds or self.terms <= _LONGEST_PLAIN_SUM * step:
            return code.loop(variable, step, stop)
        sizes = [1]
        while stop - variable.start > _LONGEST_PLAIN_SUM * sizes[0] * step:
            sizes.insert(0, sizes[0] * _CASCADE_BLOCK)
        return code.blocked_loop(variable, step, stop, sizes[:-1], self.partial_sum)


def _reduce(code: Code, node: Reduction, lanes: Lanes | None = None) -> str:
    """With `lanes`, a vector of reductions. Otherwise one, with vectors along its own terms."""

    def vectorises(nodes: Nodes, variable: Variable) -> bool:
        wide = not lanes and node.dtype == FLOAT32 and variable.extent >= code.target.lanes
        return wide and gains(nodes[0], variable)

    totals = _Accumulators(code, node, lanes)
    totals.open()
    for (body,), own in nest(code, node.over, (node.body,), vectorises, totals.loop):
        term = vector(code, body, along) if (along := lanes or own) else scalar(code, body)
        if own and own.count < code.target.lanes:
            term = f"v_keep({term}, {own.count}, {_start(node)})"
        totals.add(term, bool(along))
    (names,) = totals.levels
    if not lanes and True in names:
        if names[True] in totals.used:
            totals.add(f"{_ACROSS_LANES[node.function]}({names[True]})", False)
        else:
            code.line(f"(void){names[True]};")
    return names[bool(lanes)]


def _locate(code: Code, node: Reduction) -> str:
    best, place, dtype = code.name("t"), code.name("t"), node.body.dtype
    code.line(f"{C_TYPES[dtype]} {best} = {_start(node)};")
    code.line(f"i32 {place} = 0;")
    for (body, index), _ in nest(code, node.over, (node.body, Counter(INDEX, node.over[0].index))):
        x, at = scalar(code, body), scalar(code, index)
        pair = [best, x] if node.function == "maximum" else [x, best]
        better = scalar_call("less", dtype, BOOL, pair)
        if dtype == FLOAT32:
            better += f" || ({x} != {x} && {best} == {best})"
        code.line(f"if ({better}) {best} = {x}, {place} = {at};")
    return place


# ---- A vector of elements ----


def gains(node: Expression, variable: Variable) -> bool:
    """Whether vectors along this variable beat one element at a time."""
    nodes = [each for each in walk(node) if variable in each.variables]
    reduced = walk(*(each for each in nodes if isinstance(each, Reduction)))
    if any(isinstance(n, Load) and n.position.stride(variable) not in (0, 1) for n in reduced):
        return False
    if not isinstance(node, Load) and _streams_integers(node, variable):
        return True
    return node.dtype == FLOAT32 and (
        not nodes
        or any(
            (isinstance(n, Load) and n.dtype == FLOAT32 and _is_consecutive(n, variable))
            or (isinstance(n, Apply) and n.operands[-1].dtype.kind != "i" and vector_template(n))
            for n in nodes
        )
    )


def _streams_integers(node: Expression, variable: Variable) -> bool:
    """Whether vector operations alone lead from it to consecutive integers, or to a rounding."""

    def vector_operands(each: Node) -> Sequence[Node]:
        passes = (
            vector_template(each) if isinstance(each, Apply) else isinstance(each, When | Reduction)
        )
        return each.children if passes and variable in each.variables else ()

    return any(
        (isinstance(n, Load) and n.dtype in (INT8, INT32) and n.position.stride(variable) == 1)
        or (isinstance(n, Apply) and vector_template(n) == "i_from_floats({0})")
        for n in walk(node, through=vector_operands)
    )


def _is_consecutive(load: Load, variable: Variable) -> bool:
    return load.position.stride(variable) == 1 or _ring_of(load, variable) is not None


def _ring_of(load: Load, variable: Variable) -> Division | None:
    """The wrapping index, if the variable runs along a ring."""
    (atom, factor), *others = (t for t in load.position.terms if variable in t[0].variables)
    if isinstance(atom, Division) and atom.operator == "wrap" and factor == 1 and not others:
        return atom if atom.dividend.stride(variable) == 1 else None
    return None


def vector(code: Code, node: Expression, lanes: Lanes) -> str:
    """The name of a `vf` for float elements, a `vi` for integers, or a `vm` for bools."""
    return code.recall((node, lanes)) or code.remember((node, lanes), _vector(code, node, lanes))


def _vector(code: Code, node: Expression, lanes: Lanes) -> str:
    variable, prefix = lanes.variable, IN_VECTORS.get(node.dtype, "v")
    c_type = _vector_type(node)
    code.uses_integers |= prefix == "i"
    if variable not in node.variables:
        return code.define(c_type, _from_floats(node, f"{prefix}_splat({scalar(code, node)})"), "v")
    match node:
        case Load() if node.dtype == FLOAT32 and (text := _load(code, node, lanes)):
            return code.define(c_type, text, "v")
        case Load(dtype, _, position) if prefix == "i" and position.stride(variable) == 1:
            text = f"i_load_{C_TYPES[dtype]}({address(code, node)}, {lanes.count})"
            return code.define(c_type, text, "v")
        case Apply(_, _, operands) if template := vector_template(node):
            names = [vector(code, operand, lanes) for operand in operands]
            return code.define(c_type, template.format(*names), "v")
        case When(_, index) if variable not in index.variables:
            return _choice(code, node, c_type, lambda side: vector(code, side, lanes))
        case Reduction(dtype, function, _, body, False) if vector_template(
            Apply(dtype, function, (body, body))
        ):
            return _reduce(code, node, lanes)
    # Anything else is computed lane by lane.
    array, lane = code.name("lanes"), code.variable(0, lanes.count)
    code.line(f"{'i32' if prefix == 'i' else 'float'} {array}[LANES] = {{0}};")
    with code.loop(lane):
        each = code.variable(variable.start, variable.stop)
        code.remember(each, code.define("idx", index_text(code, variable.index + lane.index)))
        element = scalar(code, substitute(node, {variable: each.index}))
        code.line(f"{array}[{index_text(code, lane.index)}] = {element};")
    text = f"i_read_i32({array})" if prefix == "i" else _from_floats(node, f"v_load({array})")
    return code.define(c_type, text, "v")


def _vector_type(node: Expression) -> str:
    return "vm" if node.dtype == BOOL else "vi" if IN_VECTORS.get(node.dtype) == "i" else "vf"


def _from_floats(node: Expression, floats: str) -> str:
    return f"v_less(v_splat(0.0f), {floats})" if node.dtype == BOOL else floats


def _load(code: Code, node: Load, lanes: Lanes) -> str | None:
    stride = node.position.stride(lanes.variable)
    if stride == 1:
        return load_text(code, address(code, node), lanes.count)
    if stride is not None:
        return f"v_load_strided({address(code, node)}, {stride}, {lanes.count})"
    if ring := _ring_of(node, lanes.variable):
        start = Index(((ring, 1),), 0)
        base = address(code, Load(node.dtype, node.source, node.position - start))
        return f"v_load_ring({base}, {index_text(code, start)}, {ring.divisor}, {lanes.count})"
    return None


def load_text(code: Code, pointer: str, count: int) -> str:
    return (
        f"v_load({pointer})" if count >= code.target.lanes else f"v_load_part({pointer}, {count})"
    )
