"""The steps and the memory plan of a function as text, for `--dump` and for tests."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from textwrap import indent

from rushlight.c.index import expression as e
from rushlight.c.index.operands import OperandView
from rushlight.c.memory.planning import Plan
from rushlight.c.schedule import steps as s
from rushlight.c.weights.prepacking import Panels
from rushlight.ir.program import Value


def format_steps(steps: Sequence[s.Step]) -> str:
    return "\n".join(_Listing().steps(steps))


def format_plan(plan: Plan) -> str:
    """Each buffer's place, under its name in `format_steps`, and then the copies that remain."""
    listing = _Listing()
    list(listing.steps(plan.steps))
    lines = [
        f"{listing.buffer(buffer)}: {buffer.type} at {place.area} + {place.offset}"
        for buffer, place in sorted(plan.places.items(), key=lambda p: listing.buffers[p[0]])
    ]
    lines += [f"copies {copy.bytes} bytes for {copy.what}: {copy.reason}" for copy in plan.copies]
    return "\n".join([*lines, f"scratch: {plan.scratch_bytes} bytes"])


class _Listing:
    def __init__(self) -> None:
        self.buffers: dict[Value, int] = defaultdict(lambda: len(self.buffers))
        self.variables: dict[e.Variable, int] = defaultdict(lambda: len(self.variables))
        self.shared: dict[e.Node, str] = {}
        """Names for the parts of a kernel's expression that it uses more than once."""

    def buffer(self, buffer: Value) -> str:
        return f"b{self.buffers[buffer]}"

    def steps(self, steps: Sequence[s.Step]) -> Iterator[str]:
        def nested(*parts: Sequence[s.Step]) -> Iterator[str]:
            return (indent(line, "  ") for part in parts for line in self.steps(part))

        for step in steps:
            match step:
                case s.Kernel(s.Compute() | s.Assertion() as work):
                    yield from self.loop_nest(work)
                case s.Kernel(work):
                    reads = ", ".join(map(self.buffer, step.random_reads))
                    writes = ", ".join(map(self.buffer, step.writes))
                    yield f"{writes} = {getattr(work, 'symbol', type(work).__name__)}({reads})"
                case s.Moves(moves) if moves:
                    pairs = ((self.buffer(m.destination), self.buffer(m.source)) for m in moves)
                    yield "move " + ", ".join(f"{to} <- {source}" for to, source in pairs)
                case s.BranchStep(test, then, otherwise):
                    yield f"if {self.buffer(test.predicate)}:"
                    yield from (*nested(then), "else:", *nested(otherwise))
                case s.LoopStep(head, test, body):
                    yield from ("loop:", *nested(head), f"  while {self.buffer(test.predicate)}")
                    yield from nested(body)

    def loop_nest(self, work: s.Compute | s.Assertion) -> Iterator[str]:
        self.variables.clear()
        self.shared.clear()
        yield f"for {loops}:" if (loops := self.ranges(work.variables)) else "once:"
        for number, gemm in enumerate(work.gemms if isinstance(work, s.Compute) else ()):
            operands = ", ".join(map(self.operand, (gemm.input, gemm.weights)))
            yield f"  gemm{number} = gemm({operands}, taps={gemm.geometry.taps})"
        nodes = list(e.walk(work.element))
        uses = Counter(child for node in nodes for child in node.children)
        for node in sorted((n for n in nodes if uses[n] > 1), key=lambda n: len([*e.walk(n)])):
            if isinstance(node, e.Apply | e.When | e.Reduction):
                yield f"  t{len(self.shared)} = {self.text(node)}"
                self.shared[node] = f"t{len(self.shared)}"
        element = self.text(work.element)
        if isinstance(work, s.Assertion):
            yield f"  assert {element}"
        else:
            element = f"running {work.scan} of {element}" if work.scan else element
            yield f"  {self.buffer(work.output)}[{self.text(work.position)}] = {element}"

    def text(self, node: e.Node) -> str:
        text = self.text
        match node:
            case _ if node in self.shared:
                return self.shared[node]
            case e.Variable():
                return f"i{self.variables[node]}"
            case e.Index():
                return e.format_index(node, text)
            case e.Division(operator, dividend, divisor):
                return f"(({text(dividend)}) {operator} {divisor})"
            case e.Literal():
                return str(node.number)
            case e.Load(_, source, position):
                name = self.buffer(source) if isinstance(source, Value) else "weights"
                return f"{name}[{text(position)}]"
            case e.Apply(_, function, operands):
                return f"{function}({', '.join(map(text, operands))})"
            case e.When(_, index, below, otherwise):
                return f"({text(below)} if {text(index)} < 0 else {text(otherwise)})"
            case e.Reduction(_, function, over, body, locates):
                return f"{'arg_' * locates}{function}{self.over(body, over)}"
            case e.GemmResult(_, number):
                return f"gemm{number}"
        return text(node.children[0])

    def ranges(self, variables: Sequence[e.Variable]) -> str:
        return ", ".join(f"{self.text(v)} < {v.stop}" for v in variables if v.extent != 1)

    def operand(self, operand: OperandView | Panels) -> str:
        if isinstance(operand, Panels):
            return "weights"
        return self.over(operand.element, operand.variables)

    def over(self, element: e.Node, variables: Sequence[e.Variable]) -> str:
        loops = self.ranges(variables)
        return f"({self.text(element)} for {loops})" if loops else f"({self.text(element)})"
