"""Notes the scale and zero point of each quantised input and output in its method's signature."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rushlight.ir import kinds
from rushlight.ir.program import Method, Program, Value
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


def _read_as(value: Value, users: Users) -> _Found:
    """How each reader dequantises the value, or a view of it."""
    for user in filter(None, users.get(value, ())):
        if has_trait(user.kind, Trait.VIEW) or isinstance(user.kind, kinds.Unpack):
            yield from _read_as(user.result, users)
        else:
            yield user.kind.quantization if isinstance(user.kind, kinds.Dequantize) else None


def _made_as(value: Value) -> _Found:
    """How each source of the value's elements was quantised."""
    kind, operation = value.kind, value.operation
    if has_trait(kind, Trait.VIEW | Trait.GATHER) or isinstance(kind, kinds.Pack):
        sources = value.operands[:1]
    elif isinstance(kind, kinds.Concat):
        sources = value.operands
    elif operation and isinstance(kind, kinds.If):
        sources = tuple(arm.results[operation.results.index(value)] for arm in operation.regions)
    else:
        sources = ()
        yield kind.quantization if isinstance(kind, kinds.Quantize) else None
    for source in sources:
        yield from _made_as(source)


def _only(found: Iterable[Quantization | None]) -> Quantization | None:
    distinct = set(found)
    return distinct.pop() if len(distinct) == 1 else None
