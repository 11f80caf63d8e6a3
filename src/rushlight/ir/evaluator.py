"""What the IR means, in NumPy. It folds constants, and is the reference for the back ends."""

from collections.abc import Iterator, MutableMapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from rushlight.errors import refusal
from rushlight.ir import kinds
from rushlight.ir.elementwise import FUNCTIONS, identity_of
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.kinds import Kind, Window
from rushlight.ir.program import Method, Operation, Region, Value
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import BOOL, Array, DType, TensorType, compact

_UNSPECIFIED = 99
"""Fills unspecified elements. It fits every type, and spoils any result that reads it."""


def evaluate_method(
    method: Method, inputs: Sequence[Array], states: Sequence[Array]
) -> tuple[list[Array], list[Array], list[Array]]:
    """The outputs, the inputs as they are after the call, and the next states."""
    results = evaluate_region(method.body, [*inputs, *states], {})
    outputs, following = results[: len(method.outputs)], results[len(method.outputs) :]
    return outputs, following[: len(inputs)], following[len(inputs) :]


def evaluate_region(
    region: Region, arguments: Sequence[Array], known: MutableMapping[Value, Array]
) -> list[Array]:
    """`known` holds the outer values, and receives the region's own."""

    def read(values: Sequence[Value]) -> list[Array]:
        return [known[value] if value.data is None else value.data for value in values]

    known.update(zip(region.parameters, arguments, strict=True))
    for operation in region.operations:
        results = _operation(operation, read(operation.operands), known)
        known.update(zip(operation.results, results, strict=True))
    return read(region.results)


def _operation(
    operation: Operation, operands: list[Array], known: MutableMapping[Value, Array]
) -> list[Array]:
    match operation.kind:
        case kinds.If():
            return evaluate_region(operation.regions[0 if operands[0] else 1], [], known)
        case kinds.While():
            test, body = operation.regions
            while evaluate_region(test, operands, known)[0]:
                operands = evaluate_region(body, operands, known)
            return operands
        case kinds.Guard(message=message):
            if not operands[1].all():
                raise refusal(operation.origin, message)
            return operands[:1]
    return [evaluate(operation.kind, operands, operation.result.type)]


def evaluate(kind: Kind, operands: Sequence[Array], result: TensorType) -> Array:
    """One operation that has one result and cannot fail."""
    with np.errstate(all="ignore"):
        if has_trait(kind, Trait.POINTWISE):  # so that a broadcast constant stays small
            small = _pointwise(kind, [compact(operand) for operand in operands])
            return np.broadcast_to(np.asarray(small, result.dtype), result.shape)
        return np.asarray(_tensor(kind, result, *operands), result.dtype)


def _pointwise(kind: Kind, operands: list[Array]) -> Any:
    match kind:
        case kinds.Table(entries, dtype):
            return np.frombuffer(entries, dtype)[operands[0].astype(np.intp) + 128]
        case kinds.Interpolate(entries):
            table = np.frombuffer(entries, np.int16).astype(np.int32)
            place, along = np.divmod(operands[0].astype(np.int32) + 2**15, kind.SPACING)
            return table[place] * kind.SPACING + (table[place + 1] - table[place]) * along
        case kinds.Elementwise(function):
            return FUNCTIONS[function].evaluate(*operands)
        case kinds.Requantize(zero_point, low, high, _, rescaling):
            return np.clip(FUNCTIONS[rescaling].evaluate(*operands) + zero_point, low, high)
        case kinds.Bitcast(dtype):
            return operands[0].view(dtype)
        case kinds.Cast(dtype):
            return _cast(operands[0], dtype)
    raise InvalidProgram(f"{kind} cannot be evaluated")


def _cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind == "f" and dtype.kind in "iu":
        x = np.where(np.abs(x) < 2.0**63, x, -(2.0**63)).astype(np.int64)
    return x.astype(dtype, copy=False)


def _tensor(kind: Kind, result: TensorType, x: Array, *others: Array) -> Any:
    match kind:
        case kinds.Quantize(quantization):
            return quantization.quantize(x)
        case kinds.Dequantize(quantization):
            return quantization.dequantize(x)
        case kinds.Truncate(axis, fill):
            x = x.copy()
            x[_along(axis, slice(others[0].item(), None))] = _UNSPECIFIED if fill is None else fill
            return x
        case kinds.Pack(shape):
            corner = x[tuple(slice(int(length)) for length in others)].reshape(-1)
            return np.pad(corner, (0, result.size - corner.size)).reshape(shape)
        case kinds.Unpack(shape):
            whole = np.full(shape, _UNSPECIFIED, x.dtype)
            corner = whole[tuple(slice(int(length)) for length in others)]
            corner[...] = x.reshape(-1)[: corner.size].reshape(corner.shape)
            return whole
        case kinds.Reshape(shape):
            return x.reshape(shape)
        case kinds.Transpose(permutation):
            return x.transpose(permutation)
        case kinds.Broadcast(shape):
            return np.broadcast_to(x, shape)
        case kinds.Slice(axis, start, size, step):
            return x[_along(axis, _span(start, size, step))]
        case kinds.Concat(axis):
            return np.concatenate([x, *others], axis)
        case kinds.Pad(axis, before, _, value):
            padded = np.full(result.shape, value, x.dtype)
            padded[_along(axis, _span(before, x.shape[axis]))] = x
            return padded
        case kinds.Gather(axis):
            return np.take(x, others[0], axis)
        case kinds.UpdateSlice(axis, start, step):
            x = x.copy()
            x[_along(axis, _span(start, others[0].shape[axis], step))] = others[0]
            return x
        case kinds.Scatter(axis) if others[0].ndim == 1 and (others[0] < 0).any():
            taken = others[0] >= 0
            return _tensor(kind, result, x, others[0][taken], others[1][_along(axis, taken)])
        case kinds.Scatter(axis, None):
            x = x.copy()
            x[_along(axis, others[0])] = others[1]
            return x
        case kinds.Scatter(axis, str(combine)):
            x = x.copy()
            _ufunc(combine).at(x, _along(axis, others[0]), others[1])
            return x
        case kinds.Reduce(function, axes):
            start = identity_of(function, x.dtype)
            return _ufunc(function).reduce(x, axes, _accumulator(x), keepdims=True, initial=start)
        case kinds.ArgReduce(function, axis):
            return (np.argmax if function == "maximum" else np.argmin)(x, axis, keepdims=True)
        case kinds.Cumulate(function, axis):
            return _ufunc(function).accumulate(x, axis, _accumulator(x))
        case kinds.ArgSort(axis, False):
            return np.argsort(x, axis, kind="stable")
        case kinds.ArgSort(axis, True):
            backwards = np.argsort(np.flip(x, axis), axis, kind="stable")
            return x.shape[axis] - 1 - np.flip(backwards, axis)
        case kinds.Softmax(axis):
            powers = np.exp(x - x.max(axis, keepdims=True))
            return powers / powers.sum(axis, keepdims=True)
        case kinds.Fourier():
            return _fourier(kind, x)
        case kinds.MatMul() | kinds.Convolution() if len(others) > 1:
            weights, scales, _ = others
            floats = x * scales.astype(np.float64).repeat(x.shape[-1] // scales.shape[-1], -1)
            return _tensor(kind, result, floats, weights)
        case kinds.MatMul((first, second)):
            return _centred(x, first) @ _centred(others[0], second)
        case kinds.SparseMatMul(axis):
            matrix = _with_zeros(kind, x.shape[axis], *others[:3])
            return np.moveaxis(_centred(np.moveaxis(x, axis, -1), 0) @ matrix, -1, axis)
        case kinds.Convolution():
            return _convolution(kind, _centred(x, kind.zero_point), others[0], result)
        case kinds.Pool(function, windows):
            taps = _taps(x, windows, identity_of(function, x.dtype))
            return _ufunc(function).reduce([tap for _, tap in taps], 0, _accumulator(x))
        case kinds.Attention():
            return _attention(kind, x, *others)
    raise InvalidProgram(f"{kind} cannot be evaluated")


def _fourier(kind: kinds.Fourier, x: Array) -> Array:
    wide = np.ascontiguousarray(x, np.float64)
    rows = wide.view(np.complex128)[..., 0] if x.ndim == 3 else wide
    if kind.real and kind.inverse:
        return np.fft.irfft(rows, kind.length, norm="forward")
    forward: Any = np.fft.rfft if kind.real else np.fft.fft
    bins = np.fft.ifft(rows, norm="forward") if kind.inverse else forward(rows)
    return np.stack([bins.real, bins.imag], -1)


def _with_zeros(
    kind: kinds.SparseMatMul, depth: int, weights: Array, offsets: Array, places: Array
) -> Array:
    starts, rows = offsets.astype(np.intp) * kind.step, weights.reshape(-1, kind.panel)
    panels = np.arange(len(starts) - 1).repeat(np.diff(starts))
    places = (places - starts[:-1])[panels] + np.arange(len(rows)) if kind.banded else places
    matrix = np.zeros((depth, len(starts) - 1, kind.panel), weights.dtype)
    matrix[places, panels] = rows
    return matrix.reshape(depth, -1)


def _centred(x: Array, zero_point: int) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.int32) - zero_point


def _accumulator(x: Array) -> DType:
    """Floats are combined in double precision, so that long sums do not drift."""
    return np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype


def _ufunc(function: str) -> Any:
    return FUNCTIONS[function].evaluate


def _along(axis: int, index: slice | Array) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def _span(start: int, size: int, step: int = 1) -> slice:
    stop = start + size * step
    return slice(start, stop if stop >= 0 else None, step)


def _taps(
    x: Array, windows: Sequence[Window], fill: Any
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each tap of the window, with the elements that it reads at every output position."""
    widths = [(0, 0), *((window.before, window.after) for window in windows), (0, 0)]
    padded = np.pad(x, widths, constant_values=fill)
    for tap in product(*(range(window.size) for window in windows)):
        spans = (
            _span(place * window.dilation, window.positions(length), window.stride)
            for place, window, length in zip(tap, windows, x.shape[1:-1], strict=True)
        )
        yield tap, padded[(slice(None), *spans)]


def _convolution(kind: kinds.Convolution, x: Array, weights: Array, result: TensorType) -> Array:
    groups, inputs = kind.groups, weights.shape[-2]
    total = np.zeros((groups, result.size // result.shape[-1], result.shape[-1] // groups))
    for tap, seen in _taps(x, kind.windows, 0):
        rows = seen.reshape(total.shape[1], groups, inputs).swapaxes(0, 1)
        total += rows @ weights[tap].reshape(inputs, groups, total.shape[2]).swapaxes(0, 1)
    return total.swapaxes(0, 1).reshape(result.shape)


def _attention(
    kind: kinds.Attention, query: Array, keys: Array, values: Array, mask: Array
) -> Array:
    keys, values = keys.astype(query.dtype), values.astype(query.dtype) - kind.zero_point
    empty = np.nan if kind.plain_softmax else 0
    result = np.full((*query.shape[:3], values.shape[3]), empty, query.dtype)
    group = query.shape[1] // keys.shape[1]
    bias = np.where(mask, 0, -np.inf) if mask.dtype == BOOL else mask
    for row in np.ndindex(query.shape[:3]):
        seen = (row[0], row[1] // group, bias[row] != -np.inf)
        scores = keys[seen] @ query[row] * kind.scale + bias[row][seen[2]]
        if (scores != -np.inf).any():
            powers = np.exp(scores - scores.max())
            result[row] = powers @ values[seen] / powers.sum()
    return result
