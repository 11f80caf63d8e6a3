"""Notes the scale and zero point of each quantised input and output in its method's signature."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rushlight.ir import kinds
from rushlight.ir.program import Method, Operation, Program, Value
from rushlight.ir.quantization import CODE_TYPES, Quantization
from rushlight.ir.rewrite import Users
from rushlight.ir.traits import Trait, has_trait

_Found = Iterator[Quantization | None]


def annotate_ports(program: Program) -> Program:
    return replace(program, methods=tuple(map(_annotated, program.methods)))


def _annotated(method: Method) -> Method:
    signature, users = method.signature, method.body.users()
    inputs = (
        replace(port, quantization=_only(_read_as(value, users)))
        if value.dtype in CODE_TYPES
        else port
        for port, value in zip(signature.inputs, method.inputs, strict=True)
    )
    outputs = (
        replace(port, quantization=_only(_made_as(value))) if value.dtype in CODE_TYPES else port
        for port, value in zip(signature.outputs, method.outputs, strict=True)
    )
    signature = replace(signature, inputs=tuple(inputs), outputs=tuple(outputs))
    return replace(method, signature=signature)


def _rearranged(operation: Operation) -> tuple[Value, ...]:
    """The operands whose elements the result is made of, if it only moves elements."""
    kind, sized = operation.kind, kinds.Pack | kinds.Unpack | kinds.Truncate | kinds.Resize
    if has_trait(kind, Trait.VIEW | Trait.GATHER) or isinstance(kind, sized):
        return operation.operands[:1]
    return operation.operands if isinstance(kind, kinds.Concat) else ()


def _read_as(value: Value, users: Users) -> _Found:
    """How each reader dequantises the value, or what is made of its elements."""
    for user in filter(None, users.get(value, ())):
        if value in _rearranged(user):
            yield from _read_as(user.result, users)
        elif not isinstance(user.kind, kinds.Measure):
            yield user.kind.quantization if isinstance(user.kind, kinds.Dequantize) else None


def _made_as(value: Value) -> _Found:
    """How each source of the value's elements was quantised."""
    kind, operation = value.kind, value.operation
    sources = _rearranged(operation) if operation else ()
    if operation and isinstance(kind, kinds.If):
        sources = tuple(arm.results[operation.results.index(value)] for arm in operation.regions)
    if not sources:
        yield kind.quantization if isinstance(kind, kinds.Quantize) else None
    for source in sources:
        yield from _made_as(source)


def _only(found: Iterable[Quantization | None]) -> Quantization | None:
    distinct = set(found)
    return distinct.pop() if len(distinct) == 1 else None
