"""Exact local rewrites, which the builder applies to each operation as it is made.

%1 = concat %history, %x axis=0                %2 = slice %history axis=0 start=1 size=3
%2 = slice %1 axis=0 start=1 size=4     ->     %3 = concat %2, %x axis=0
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.kinds import Kind
from rushlight.ir.program import Value
from rushlight.ir.sizes import varies
from rushlight.ir.types import TensorType, compact, resized

Emit = Callable[..., Value]
"""Makes an operation from a kind and operands, as `Builder.emit` does."""


def simplify(emit: Emit, kind: Kind, operands: Sequence[Value], result: TensorType) -> Value | None:
    """An equal value that is simpler than this operation, if there is one."""
    if not operands:
        return None
    x = operands[0]
    same = x if x.type == result else None
    match kind, x.kind:
        case (kinds.Reshape(), kinds.Reshape()) | (kinds.Broadcast(), kinds.Broadcast()):
            return emit(kind, *x.operands)
        case kinds.Transpose(outer), kinds.Transpose(inner):
            return emit(kinds.Transpose(tuple(inner[axis] for axis in outer)), *x.operands)
        case kinds.Transpose(permutation), _ if list(permutation) == sorted(permutation):
            return x
        case kinds.Cast() | kinds.Bitcast() | kinds.Reshape() | kinds.Broadcast(), _:
            return same
        case kinds.Pad() | kinds.Reduce(), _:
            return same
        case kinds.Elementwise(function), _:
            return _elementwise(function, operands)
        case kinds.Slice() | kinds.Resize(), _ if varies((*x.shape, *result.shape)):
            return same if getattr(kind, "step", 1) == 1 else None
        case kinds.Slice(), _:
            return x if same and kind.step == 1 else _slice(emit, kind, x)
        case kinds.Concat(axis), _:
            return _concat(emit, axis, operands)
        case kinds.Gather(axis), _ if span := progression(operands[1]):
            rows = emit(kinds.Slice(axis, span.start, len(span), span.step), x)
            return emit(kinds.Reshape(result.shape), rows)
        case kinds.UpdateSlice(), _:
            return _update_slice(emit, kind, x, operands[1])
        case kinds.Scatter(), _:
            return _scatter(emit, kind, *operands)
        case kinds.Guard(), _ if not operands[1].size or uniform(operands[1]) is True:
            return x
    return None


def uniform(value: Value) -> bool | int | float | None:
    """The one number that a constant repeats, if it is such a constant."""
    if value.data is None or not value.size:
        return None
    small = compact(value.data)
    first = small.flat[0]
    if small.size > 1 and (first != small.flat[-1] or (small != first).any()):
        return None
    is_float_zero = small.dtype.kind == "f" and first == 0
    if is_float_zero and np.signbit(small).any() != np.signbit(small).all():
        return None  # 0.0 and -0.0 are different numbers
    number: bool | int | float = first.item()
    return number


def progression(value: Value) -> range | None:
    """The elements of an integer constant, if they rise or fall by equal steps."""
    if value.data is None or value.dtype.kind != "i" or not value.size:
        return None
    flat = value.data.reshape(-1)
    first, step = int(flat[0]), int(flat[1]) - int(flat[0]) if value.size > 1 else 1
    last = first + step * (value.size - 1)
    if not step or int(flat[-1]) != last or (np.diff(flat) != step).any():
        return None
    return range(first, first + step * value.size, step)


def _elementwise(function: str, operands: Sequence[Value]) -> Value | None:
    first, last = operands[0], operands[-1]
    if function == "select":
        choice = uniform(first)
        return None if choice is None else operands[1 if choice else 2]
    exact_zero = last.dtype.kind != "f"  # adding 0.0 would turn -0.0 into 0.0
    neutral = {"multiply": 1, "divide": 1, "add": 0 if exact_zero else None}.get(function)
    if last.dtype.kind == "b":
        neutral = {"and": True, "or": False}.get(function)
    if neutral is not None and uniform(last) == neutral:
        return first
    if neutral is not None and function != "divide" and uniform(first) == neutral:
        return last
    return None


def _slice(emit: Emit, kind: kinds.Slice, x: Value) -> Value | None:
    axis, start, size, step = kind.axis, kind.start, kind.size, kind.step
    match x.kind:
        case kinds.Slice() as inner if inner.axis == axis:
            start = inner.start + start * inner.step
            return emit(
                kinds.Slice(axis, start, size, step * inner.step if size > 1 else 1), *x.operands
            )
        case kinds.Concat() as inner if inner.axis == axis and step == 1:
            parts = []
            for part in x.operands:
                first, stop = max(start, 0), min(start + size, part.shape[axis])
                if first < stop:
                    parts.append(emit(kinds.Slice(axis, first, stop - first), part))
                start -= part.shape[axis]
            return emit(inner, *parts)
        case kinds.UpdateSlice() as inner if inner == kinds.UpdateSlice(axis, start, step):
            return x.operands[1] if x.operands[1].shape[axis] == size else None
    return None


def _concat(emit: Emit, axis: int, parts: Sequence[Value]) -> Value | None:
    filled = [part for part in parts if part.size]
    if len(filled) == 1:
        return filled[0]
    return emit(kinds.Concat(axis), *filled) if len(filled) < len(parts) else None


def _update_slice(emit: Emit, kind: kinds.UpdateSlice, x: Value, update: Value) -> Value | None:
    if not update.size:
        return x
    if update.shape == x.shape and kind.step == 1:
        return update
    read = kinds.Slice(kind.axis, kind.start, update.shape[kind.axis], kind.step)
    if update.kind == read and update.operands[0] is x:
        return x
    if x.kind == kind and x.operands[1].shape == update.shape:
        return emit(kind, x.operands[0], update)
    return None


def _scatter(
    emit: Emit, kind: kinds.Scatter, x: Value, indices: Value, updates: Value
) -> Value | None:
    if not updates.size:
        return x
    if kind.combine is None and (span := progression(indices)):
        update = emit(kinds.Reshape(resized(x.shape, kind.axis, len(span))), updates)
        return emit(kinds.UpdateSlice(kind.axis, span.start, span.step), x, update)
    known = indices.data
    if not kind.unique and known is not None and np.unique(known).size == known.size:
        return emit(replace(kind, unique=True), x, indices, updates)
    return None
