"""Checks that a program is in SSA form, is well typed, and matches its signatures."""

from rushlight.ir.inference import infer, require
from rushlight.ir.program import Method, Program, Region, Value, types_of


def verify_program(program: Program) -> None:
    """Raises InvalidProgram, naming the first rule that the program breaks."""
    names = [method.name for method in program.methods]
    require(len(set(names)) == len(names), "methods have different names")
    for method in program.methods:
        _verify_signature(method, program)
        _verify_region(method.body, visible=set(), defined=set())


def _verify_signature(method: Method, program: Program) -> None:
    signature, body = method.signature, method.body
    carried = (*(port.type for port in signature.inputs), *(state.type for state in program.states))
    given = tuple(port.type for port in signature.outputs)
    require(types_of(body.parameters) == carried, "parameters are the inputs, then the states")
    require(types_of(body.results) == given + carried, "results are the outputs, then the carries")
    following = method.next_values
    for port, value in zip(signature.inputs, method.inputs, strict=True):
        unchanged = following[value] is value or not value.size
        require(port.mutated or unchanged, "only a mutated input has another next value")


def _verify_region(region: Region, visible: set[Value], defined: set[Value]) -> None:
    own: list[Value] = []

    def define(values: tuple[Value, ...]) -> None:
        require(defined.isdisjoint(values), "each value is defined once")
        defined.update(values)
        visible.update(values)
        own.extend(values)

    def use(values: tuple[Value, ...]) -> None:
        known = all(value in visible or value.is_constant for value in values)
        require(known, "a value is used only after its definition, and inside its region")

    define(region.parameters)
    for operation in region.operations:
        use(operation.operands)
        for inner in operation.regions:
            _verify_region(inner, visible, defined)
        inferred = infer(operation.kind, types_of(operation.operands), operation.regions)
        require(operation.types == inferred, "results have the types that their operation gives")
        define(operation.results)
    use(region.results)
    visible.difference_update(own)
