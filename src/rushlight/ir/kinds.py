"""The kinds of operation, each with its attributes.

A kind is only a name. Its traits are in `traits.py`, its result types in `inference.py` and its
meaning in `evaluator.py`, and every back end has a table of its own. Axes are never negative, and
nothing broadcasts implicitly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from rushlight.ir.quantization import Quantization
from rushlight.ir.sizes import Named
from rushlight.ir.types import INT8, Array, DType, Scalar, Shape, TensorType

Combiner = Literal["add", "multiply", "maximum", "minimum"]
Fault = Literal["index", "division", "assertion", "size"]


@dataclass(frozen=True, eq=False)
class Constant:
    """Belongs to no region and is visible in all. `data` may be any NumPy view."""

    data: Array
    learned: bool = False
    """Whether it is one of the model's parameters, or was computed mainly from one."""


@dataclass(frozen=True, eq=False)
class EncodedConstant:
    """A float32 constant that is stored in fewer bits, as `(codes - zero_points) * scales`.

    `scales` has the rank of `codes`. Along each axis, equal groups of codes share one scale: scales
    `[1, N]` for codes `[K, N]` are per column, and `[K / 32, N]` are per 32 rows of a column.
    """

    codes: Array
    """int8 or float16."""
    scales: Array
    bits: int
    """How many bits a code needs. An int8 may need fewer than eight."""
    zero_points: Array | None = None
    """int8, with the shape of the scales."""

    @property
    def group(self) -> Shape:
        """How many codes share a scale, along each axis."""
        return tuple(n // m for n, m in zip(self.codes.shape, self.scales.shape, strict=True))

    def spread(self, groups: Array) -> Array:
        """The scales or the zero points, repeated to the shape of the codes."""
        for axis, count in enumerate(self.group):
            groups = groups.repeat(count, axis) if groups.shape[axis] > 1 else groups
        return np.broadcast_to(groups, self.codes.shape)

    @cached_property
    def data(self) -> Array:
        """The decoded values. They take the memory that the encoding saves, so ask sparingly."""
        steps = self.codes
        if self.zero_points is not None:
            steps = steps.astype(np.int16) - self.spread(self.zero_points)
        return steps * self.spread(self.scales)

    def transposed(self, permutation: Shape = (1, 0)) -> "EncodedConstant":
        zero_points = None if self.zero_points is None else self.zero_points.transpose(permutation)
        codes, scales = (each.transpose(permutation) for each in (self.codes, self.scales))
        return EncodedConstant(codes, scales, self.bits, zero_points)


# ---- Pointwise ----


@dataclass(frozen=True)
class Elementwise:
    function: str
    """A key of `elementwise.FUNCTIONS`."""


@dataclass(frozen=True)
class Cast:
    """A float truncates to int64 and then wraps. NaN and overflow give the least int64."""

    dtype: DType


@dataclass(frozen=True)
class Bitcast:
    """The same bits as another type of the same width."""

    dtype: DType


@dataclass(frozen=True)
class Table:
    """Looks each int8 up among 256 entries of `dtype`, of which the first is for -128."""

    entries: bytes
    dtype: DType


@dataclass(frozen=True)
class Interpolate:
    """From int16 to int32, as TOSA's TABLE: along straight lines between 513 entries of int16.

    The entries are `SPACING` codes apart, from -32768 on. The result is in units of 1 / `SPACING`.
    """

    SPACING: ClassVar[int] = 128
    entries: bytes


@dataclass(frozen=True)
class Requantize:
    """`(x, multiplier, shift)`, all int32, gives int8 or int16.

    It is its `function` of these, plus the zero point, and clamped to `low`, then `high`.
    """

    zero_point: int
    low: int = -128
    high: int = 127
    dtype: DType = INT8
    function: Literal["rescale", "rescale_twice"] = "rescale"


# ---- Markers, which the pass `lower_quantized` removes before any back end runs ----


@dataclass(frozen=True)
class Quantize:
    """From float to codes. Never folded, so that even a constant output keeps its scale."""

    quantization: Quantization


@dataclass(frozen=True)
class Dequantize:
    """From codes to float. Never folded, so that weights stay int8."""

    quantization: Quantization


# ---- Varying sizes, as the front end has them until `pad_to_bounds` ----


@dataclass(frozen=True)
class Declare:
    """`(count,)` becomes the value of a size that depends on data, or ends the call."""

    named: Named


@dataclass(frozen=True)
class Measure:
    """Gives a size as an int32 of rank 0."""

    size: int


@dataclass(frozen=True)
class Resize:
    """The same tensor under other sizes, which are equal to its own at run time."""

    shape: Shape


# ---- Varying sizes, in tensors that are held at their bounds ----


@dataclass(frozen=True)
class Truncate:
    """`(x, count)` keeps the first `count` elements. The rest are `fill`, or else unspecified."""

    axis: int
    fill: Scalar | None = None


@dataclass(frozen=True)
class Pack:
    """`(x, *lengths)`: the corner of `x` with these lengths, in one piece at the result's start."""

    shape: Shape
    port: str = ""
    """The port, if the result is in the caller's memory. Only the packed piece may be written."""


@dataclass(frozen=True)
class Unpack:
    """`(packed, *lengths)`: the inverse of `Pack`."""

    shape: Shape


# ---- Movement ----


@dataclass(frozen=True)
class Reshape:
    shape: Shape


@dataclass(frozen=True)
class Transpose:
    permutation: Shape


@dataclass(frozen=True)
class Broadcast:
    """Repeats axes of length one. The rank stays the same."""

    shape: Shape


@dataclass(frozen=True)
class Slice:
    axis: int
    start: int
    size: int
    step: int = 1
    """Negative to run backwards from `start`."""


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Pad:
    axis: int
    before: int
    after: int
    value: Scalar


@dataclass(frozen=True)
class Gather:
    """`(x, indices)`, as `numpy.take`. The indices are int32 and in range: see `Guard`."""

    axis: int


# ---- Updates: the result is the first operand with some elements changed ----


@dataclass(frozen=True)
class UpdateSlice:
    """`(x, update)`: the inverse of `Slice`."""

    axis: int
    start: int
    step: int = 1


@dataclass(frozen=True)
class Scatter:
    """`(x, indices, updates)`: the inverse of `Gather`, done one index after another.

    Only a `Truncate` with the fill -1 may give negative indices, and those take no part.
    """

    axis: int
    combine: Combiner | None = None
    """How an update joins the element that is there. By default it replaces it."""
    unique: bool = False
    """A promise that no index occurs twice."""


# ---- Along axes ----


@dataclass(frozen=True)
class Reduce:
    """The reduced axes stay, with length one. On bool, `maximum` is any and `minimum` is all."""

    function: Combiner
    axes: Shape


@dataclass(frozen=True)
class ArgReduce:
    """The int32 index of the first extreme, or of the first NaN. The axis stays."""

    function: Literal["maximum", "minimum"]
    axis: int


@dataclass(frozen=True)
class Cumulate:
    """An inclusive running reduction."""

    function: Combiner
    axis: int


@dataclass(frozen=True)
class ArgSort:
    """The int32 indices of a stable sort, in which NaN is the largest value."""

    axis: int
    descending: bool


@dataclass(frozen=True)
class Softmax:
    axis: int


@dataclass(frozen=True)
class Fourier:
    """The discrete Fourier transform of each row, unscaled. A complex number is a pair of floats.

    `[rows, length, 2]` gives the same shape. If the signal is `real`, it is `[rows, length]`, and
    its spectrum is `[rows, length // 2 + 1, 2]`.
    """

    length: int
    inverse: bool = False
    real: bool = False


# ---- Products and windows ----


@dataclass(frozen=True)
class Window:
    """How a window slides over one spatial axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def positions(self, length: int) -> int:
        reach = (self.size - 1) * self.dilation + 1
        return (length + self.before + self.after - reach) // self.stride + 1


@dataclass(frozen=True)
class MatMul:
    """`[..., M, K]` by `[K, N]`, or by `[..., K, N]` with the same leading axes.

    Float by float gives float. int8 by int8 gives int32, with each operand's zero point
    subtracted first; whoever makes it must prove that the sums fit. So does int16 by constant
    int8, with no zero points.

    int8 by encoded weights gives float, and takes two more operands: the scale and the sum of each
    of the equal blocks into which the last axis of the first operand is cut.
    """

    zero_points: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class SparseMatMul:
    """`(x, weights, offsets, places)`: `x` along `axis`, by a matrix with most zeros left out.

    The matrix is cut into panels of `panel` columns. `weights` holds the rows that they keep,
    and those of panel `p` begin at row `step * offsets[p]`. `places` gives each one's number in the
    matrix, or if it is `banded` only the first for each panel, whose others follow in order.

    Float gives float, and int8 gives int32. An infinity or a NaN gives NaN where it would have met
    a zero. So floats have a last operand: an int32 for each sum's inputs, 1 only if all are finite.
    """

    axis: int
    panel: int
    step: int
    banded: bool
    most_rows: int
    """The largest number of rows that any panel keeps."""


@dataclass(frozen=True)
class Convolution:
    """Channels last, over one or two spatial axes, with the element types of `MatMul`.

    `[batch, *space, C]` by `[*window, C / groups, O]` gives `[batch, *positions, O]`.
    Padding adds nothing to a sum, so it stands for the input's zero point. The weights have none.
    """

    windows: tuple[Window, ...]
    groups: int = 1
    zero_point: int = 0


@dataclass(frozen=True)
class Pool:
    """Channels last, over any number of spatial axes. Padding takes no part."""

    function: Literal["add", "maximum"]
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class Attention:
    """`(query, keys, values, mask)`, shaped `[B,H,L,D]`, `[B,G,S,D]`, `[B,G,S,E]` and `[B,H,L,S]`.

    Each run of `H / G` heads shares keys and values. A bool mask is true where a slot is seen; a
    float mask is added to the scores, and hides a slot with minus infinity. A hidden slot is never
    read, and a query that sees nothing gives zeros. Keys and values may each be int8.
    """

    scale: float
    zero_point: int = 0
    """The values' zero point. The keys need none, since softmax ignores a common offset."""
    plain_softmax: bool = False
    """Whether a query with no score above minus infinity gives NaN, in place of zeros."""


# ---- Control ----


@dataclass(frozen=True)
class Guard:
    """`(x, ok)` gives `x`, or ends the call if any of `ok` is false. Never removed as unused."""

    fault: Fault
    message: str


@dataclass(frozen=True)
class If:
    """`(predicate,)`, a bool of rank 0, chooses between two regions without parameters."""


@dataclass(frozen=True)
class While:
    """The operands start the carries, which are the parameters of both regions and the results.

    The first region gives a bool of rank 0, and the second the next carries.
    """


@dataclass(frozen=True)
class Operand:
    """In the arguments of a `Call`, stands for one of its operands."""

    number: int


@dataclass(frozen=True)
class Call:
    """A C function of the user's. Gives the `mutated` operands anew, then the `returned` ones.

    The function may keep state or do I/O, so each call runs once, and in the program's order.
    """

    symbol: str
    arguments: tuple[Operand | Scalar | tuple[int, ...] | None, ...]
    mutated: tuple[int, ...]
    returned: tuple[TensorType, ...]


Kind = (
    Constant
    | EncodedConstant
    | Elementwise
    | Cast
    | Bitcast
    | Table
    | Interpolate
    | Requantize
    | Quantize
    | Dequantize
    | Declare
    | Measure
    | Resize
    | Truncate
    | Pack
    | Unpack
    | Reshape
    | Transpose
    | Broadcast
    | Slice
    | Concat
    | Pad
    | Gather
    | UpdateSlice
    | Scatter
    | Reduce
    | ArgReduce
    | Cumulate
    | ArgSort
    | Softmax
    | Fourier
    | MatMul
    | SparseMatMul
    | Convolution
    | Pool
    | Attention
    | Guard
    | If
    | While
    | Call
)
