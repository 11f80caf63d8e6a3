"""Type inference: the operands that each kind of operation accepts, and its result types."""

from collections.abc import Sequence

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.elementwise import FUNCTIONS
from rushlight.ir.kinds import Kind, Window
from rushlight.ir.program import Region, types_of
from rushlight.ir.sizes import bounds_of, varies
from rushlight.ir.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INDEX,
    INT8,
    INT16,
    INT32,
    SHORT_NAMES,
    Shape,
    TensorType,
    resized,
)

PREDICATE = TensorType(BOOL, ())
_PRODUCT_TYPES = {
    (FLOAT32, FLOAT32, FLOAT32): FLOAT32,
    (FLOAT32, FLOAT32): FLOAT32,
    (INT8, INT8): INT32,
    (INT16, INT8): INT32,
    (INT8, FLOAT32, FLOAT32): FLOAT32,
}


class InvalidProgram(Exception):
    """The IR breaks one of its rules. That is a fault in the compiler, never the user's."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise InvalidProgram(rule)


def infer(
    kind: Kind, operands: Sequence[TensorType], regions: Sequence[Region] = ()
) -> tuple[TensorType, ...]:
    try:
        results = _infer(kind, operands, regions)
        require(all(t.dtype in SHORT_NAMES for t in results), "the element type is supported")
        require(
            all(bounds_of(n)[1] >= 0 for t in results for n in t.shape), "no length is negative"
        )
    except InvalidProgram as broken:
        given = ", ".join(map(str, operands))
        raise InvalidProgram(f"{kind} of ({given}) breaks the rule that {broken}") from None
    return results


def _infer(
    kind: Kind, operands: Sequence[TensorType], regions: Sequence[Region]
) -> tuple[TensorType, ...]:
    match kind:
        case kinds.Constant(data):
            return (TensorType(data.dtype, data.shape),)
        case kinds.EncodedConstant(codes, scales, bits):
            require(codes.dtype in (INT8, FLOAT16) and bits <= 8 * codes.itemsize, "codes fit")
            require((scales.dtype, scales.ndim) == (FLOAT32, codes.ndim), "the scales fit")
            require(not np.mod(codes.shape, scales.shape).any(), "groups are of equal size")
            return (TensorType(FLOAT32, codes.shape),)
        case kinds.If():
            then, otherwise = regions
            require(tuple(operands) == (PREDICATE,), "the predicate is a bool of rank 0")
            require(not then.parameters and not otherwise.parameters, "arms have no parameters")
            require(types_of(then.results) == types_of(otherwise.results), "the arms agree")
            return types_of(then.results)
        case kinds.While():
            test, body = regions
            carries = (test.parameters, body.parameters, body.results)
            require(all(types_of(c) == tuple(operands) for c in carries), "carries keep types")
            require(types_of(test.results) == (PREDICATE,), "the test gives a bool of rank 0")
            return tuple(operands)
        case kinds.Call(mutated=mutated, returned=returned):
            return (*(operands[number] for number in mutated), *returned)
        case kinds.Declare() | kinds.Measure():
            return (TensorType(INDEX, ()),)
        case kinds.Elementwise(function):
            return (_elementwise(function, operands),)
        case kinds.MatMul() | kinds.Convolution() | kinds.Attention():
            return (_product(kind, operands),)
    return (_tensor(kind, *operands),)


def _elementwise(name: str, operands: Sequence[TensorType]) -> TensorType:
    function, last = FUNCTIONS[name], operands[-1]
    expected = [last] * function.arity
    if name == "select":
        expected[0] = TensorType(BOOL, last.shape)
    require(list(operands) == expected, "operands have one shape and type")
    require(last.dtype.kind in function.kinds, "the function takes this type")
    return TensorType(BOOL, last.shape) if function.compares else last


def _tensor(kind: Kind, x: TensorType, *others: TensorType) -> TensorType:
    dtype, shape = x.dtype, x.shape
    axes = getattr(kind, "axes", [kind.axis] if hasattr(kind, "axis") else [])
    require(all(0 <= axis < len(shape) for axis in axes), "axes are in range")
    match kind:
        case kinds.Cast():
            dtype = kind.dtype
        case kinds.Bitcast():
            require(kind.dtype.itemsize == dtype.itemsize, "the width stays the same")
            dtype = kind.dtype
        case kinds.Table():
            require(dtype == INT8 and len(kind.entries) == 256 * kind.dtype.itemsize, "it is whole")
            dtype = kind.dtype
        case kinds.Interpolate():
            require(dtype == INT16 and len(kind.entries) == 513 * 2, "it is whole")
            dtype = INT32
        case kinds.Requantize():
            require(dtype == INT32 and others == (x, x), "the operands are int32, of one shape")
            dtype = kind.dtype
        case kinds.Quantize():
            require(dtype == FLOAT32, "the operand is float")
            dtype = kind.quantization.dtype
        case kinds.Dequantize():
            require(dtype == kind.quantization.dtype, "the operand is codes")
            dtype = FLOAT32
        case kinds.Resize():
            require(len(kind.shape) == len(shape), "the rank stays the same")
            shape = kind.shape
        case kinds.Truncate():
            require(others == (TensorType(INDEX, (1,) * len(shape)),), "the count is one int32")
        case kinds.Pack() | kinds.Unpack():
            rank = len(shape if isinstance(kind, kinds.Pack) else kind.shape)
            require(others == (TensorType(INDEX, ()),) * rank, "each axis has a length")
            shape = kind.shape
        case kinds.Reshape():
            require(TensorType(dtype, kind.shape).size == x.size, "the size stays the same")
            shape = kind.shape
        case kinds.Transpose(permutation):
            require(sorted(permutation) == list(range(len(shape))), "each axis occurs once")
            shape = tuple(shape[axis] for axis in permutation)
        case kinds.Broadcast():
            require(len(kind.shape) == len(shape), "the rank stays the same")
            pairs = zip(shape, kind.shape, strict=True)
            require(all(old in (1, new) for old, new in pairs), "only axes of length one grow")
            shape = kind.shape
        case kinds.Slice(axis, start, size, step):
            _require_inside(shape[axis], start, size, step)
            shape = resized(shape, axis, size)
        case kinds.Concat(axis):
            rest = {(part.dtype, resized(part.shape, axis)) for part in (x, *others)}
            require(len(rest) == 1, "parts agree on the other axes")
            shape = resized(shape, axis, sum(part.shape[axis] for part in (x, *others)))
        case kinds.Pad(axis, before, after):
            require(before >= 0 and after >= 0, "padding is not negative")
            shape = resized(shape, axis, before + shape[axis] + after)
        case kinds.Gather(axis):
            require(others[0].dtype == INDEX, "indices are int32")
            shape = resized(shape, axis, *others[0].shape)
        case kinds.UpdateSlice(axis, start, step):
            size = others[0].shape[axis]
            require(others[0] == _tensor(kinds.Slice(axis, start, size, step), x), "it fits")
        case kinds.Scatter(axis):
            require(others[1] == _tensor(kinds.Gather(axis), x, others[0]), "the updates fit")
        case kinds.Reduce(function):
            require(dtype.kind in FUNCTIONS[function].kinds, "the function takes this type")
            shape = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        case kinds.ArgReduce(axis=axis):
            require(shape[axis], "there is something to choose")
            dtype, shape = INDEX, resized(shape, axis, 1)
        case kinds.Cumulate(function):
            require(dtype.kind in FUNCTIONS[function].kinds, "the function takes this type")
        case kinds.ArgSort():
            dtype = INDEX
        case kinds.Softmax():
            require(dtype == FLOAT32, "the operand is float")
        case kinds.Fourier(length, inverse, real):
            signal, bins = ((length,), (length // 2 + 1, 2)) if real else ((length, 2),) * 2
            require((dtype, shape[1:]) == (FLOAT32, bins if inverse else signal), "the rows fit")
            shape = (shape[0], *(signal if inverse else bins))
        case kinds.SparseMatMul(axis, panel):
            require(dtype in (FLOAT32, INT8) and others[0].dtype == dtype, "the weights fit")
            dtype = FLOAT32 if dtype == FLOAT32 else INT32
            shape = resized(shape, axis, (others[1].size - 1) * panel)
        case kinds.Pool(windows=windows):
            shape = (*_positions(shape, windows), shape[-1])
        case kinds.Guard():
            require(others[0].dtype == BOOL, "the condition is bool")
    return TensorType(dtype, shape)


def _product(kind: Kind, operands: Sequence[TensorType]) -> TensorType:
    dtypes = tuple(operand.dtype for operand in operands[:3])
    if isinstance(kind, kinds.Attention):
        dtypes = (dtypes[0], *(FLOAT32 if each == INT8 else each for each in dtypes[1:]))
        require(dtypes == (FLOAT32,) * 3, "the query is float, and the slots float or int8")
    require(dtypes in _PRODUCT_TYPES, "the operands are float or codes")
    dtype = _PRODUCT_TYPES[dtypes]
    x, w = operands[0].shape, operands[1].shape
    if isinstance(kind, kinds.Convolution):
        require(len(kind.windows) in (1, 2), "there are one or two spatial axes")
        require(w[:-2] == tuple(window.size for window in kind.windows), "the window fits")
        require(w[-2] * kind.groups == x[-1] and w[-1] % kind.groups == 0, "the channels fit")
        return TensorType(dtype, (*_positions(x, kind.windows), w[-1]))
    if isinstance(kind, kinds.Attention):
        values, mask = operands[2].shape, operands[3]
        require(len(x) == len(w) == len(values) == 4, "the operands have rank 4")
        require(w[:3] == values[:3] and (w[0], w[3]) == (x[0], x[3]), "the operands fit")
        require(x[1] % w[1] == 0, "heads fall into equal groups")
        require(mask.shape == (*x[:3], w[2]) and mask.dtype in (BOOL, FLOAT32), "the mask fits")
        return TensorType(FLOAT32, (*x[:3], values[3]))
    require(min(len(x), len(w)) >= 2 and x[-1] == w[-2], "the inner lengths agree")
    require(w[:-2] in ((), x[:-2]), "the leading axes agree")
    return TensorType(dtype, (*x[:-1], w[-1]))


def _positions(shape: Shape, windows: Sequence[Window]) -> Shape:
    require(len(shape) == len(windows) + 2, "each spatial axis has a window")
    require(all(min(w.before, w.after) >= 0 for w in windows), "padding is not negative")
    return (shape[0], *(w.positions(n) for w, n in zip(windows, shape[1:-1], strict=True)))


def _require_inside(length: int, start: int, size: int, step: int) -> None:
    """Where sizes vary, export has made sure of it."""
    ends = (start, start + (size - 1) * step) if size and not varies([length, size]) else ()
    require(step and all(0 <= end < length for end in ends), "the slice lies inside its operand")
