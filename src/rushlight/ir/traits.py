"""What passes may assume about each kind of operation. No pass keeps a list of its own."""

from enum import Flag, auto
from functools import cache

from rushlight.ir import kinds


class Trait(Flag):
    POINTWISE = auto()
    """Each element of the result comes from the operands' elements at the same index."""
    VIEW = auto()
    """Each element is an element of the only operand, at a place that is known at compile time."""
    GATHER = auto()
    """Each element is an element of the first operand, at a place that the second one gives."""
    JOIN = auto()
    """The result is its operands, or an operand and padding, side by side."""
    UPDATE = auto()
    """The result is the first operand with some elements changed, which can be done in place."""
    REDUCTION = auto()
    """Each element combines many elements of the only operand."""
    CONTRACTION = auto()
    """Each element is a sum of products of two operands: a matrix product or a convolution."""
    ALONG_AXIS = auto()
    """It works along its `axis` and treats all other axes alike. Operands have the same rank."""
    OPAQUE = auto()
    """It is never computed at compile time, even if its operands are constant."""
    CAN_FAIL = auto()
    """It may end the call with an error, so it runs even if nothing reads its results."""
    EFFECTS = auto()
    """It may act outside the program. It is never merged or removed, and it runs after every
    earlier operation that has effects or can fail."""


_NONE = Trait(0)
TRAITS: dict[type, Trait] = {
    kinds.Constant: _NONE,
    kinds.EncodedConstant: _NONE,
    kinds.Elementwise: Trait.POINTWISE,
    kinds.Cast: Trait.POINTWISE,
    kinds.Bitcast: Trait.POINTWISE,
    kinds.Table: Trait.POINTWISE,
    kinds.Interpolate: Trait.POINTWISE,
    kinds.Requantize: Trait.POINTWISE,
    kinds.Quantize: Trait.OPAQUE,
    kinds.Dequantize: Trait.OPAQUE,
    kinds.Declare: Trait.OPAQUE | Trait.CAN_FAIL,
    kinds.Measure: Trait.OPAQUE,
    kinds.Resize: Trait.OPAQUE,
    kinds.Truncate: Trait.ALONG_AXIS,
    kinds.Pack: Trait.OPAQUE,
    kinds.Unpack: Trait.OPAQUE,
    kinds.Reshape: Trait.VIEW,
    kinds.Transpose: Trait.VIEW,
    kinds.Broadcast: Trait.VIEW,
    kinds.Slice: Trait.VIEW | Trait.ALONG_AXIS,
    kinds.Concat: Trait.JOIN | Trait.ALONG_AXIS,
    kinds.Pad: Trait.JOIN | Trait.ALONG_AXIS,
    kinds.Gather: Trait.GATHER,
    kinds.UpdateSlice: Trait.UPDATE | Trait.ALONG_AXIS,
    kinds.Scatter: Trait.UPDATE,
    kinds.Reduce: Trait.REDUCTION,
    kinds.ArgReduce: Trait.REDUCTION | Trait.ALONG_AXIS,
    kinds.Cumulate: Trait.ALONG_AXIS,
    kinds.ArgSort: _NONE,
    kinds.Softmax: Trait.ALONG_AXIS,
    kinds.Fourier: _NONE,
    kinds.MatMul: Trait.CONTRACTION,
    kinds.SparseMatMul: _NONE,
    kinds.Convolution: Trait.CONTRACTION,
    kinds.Pool: Trait.REDUCTION,
    kinds.Attention: _NONE,
    kinds.Guard: Trait.OPAQUE | Trait.CAN_FAIL,
    kinds.If: Trait.OPAQUE,
    kinds.While: Trait.OPAQUE,
    kinds.Call: Trait.OPAQUE | Trait.CAN_FAIL | Trait.EFFECTS,
}


def has_trait(kind: kinds.Kind | None, traits: Trait) -> bool:
    """Whether the kind has any of the traits. None, the kind of a parameter, has none."""
    return bool(_traits_of(type(kind)) & traits)  # type: ignore[arg-type]


@cache
def _traits_of(kind: type) -> Trait:
    """A back end may refine a kind by a subclass, which has the same traits."""
    return next((TRAITS[base] for base in kind.__mro__ if base in TRAITS), _NONE)
