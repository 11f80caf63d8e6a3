"""Drops the taps of a convolution that only ever see padding.

   %1 = convolution %x: f32[1,1,64], weights: f32[3,64,128]    size=3 before=1 after=1
-> %1 = convolution %x: f32[1,1,64], weights: f32[1,64,128]    size=1
"""

from dataclasses import replace

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite


def trim_windows(program: Program) -> Program:
    return rewrite(program, _trim)


def _trim(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    if not isinstance(operation.kind, kinds.Convolution):
        return None
    x, weights = operands
    windows = []
    for axis, window in enumerate(operation.kind.windows):
        length = x.shape[1 + axis]
        last_start = (window.positions(length) - 1) * window.stride - window.before
        first = max(0, -(last_start // window.dilation))
        last = min(window.size - 1, (length - 1 + window.before) // window.dilation)
        if first > last:
            return b.full(operation.result.shape, 0, operation.result.dtype)
        weights = b.slice(weights, axis, first, last - first + 1)
        before = window.before - first * window.dilation
        after = last_start + last * window.dilation - (length - 1)
        size, dilation = last - first + 1, window.dilation if last > first else 1
        if size < window.size:  # the taps that remain may not reach the ends of the input
            x = b.slice(x, 1 + axis, max(-before, 0), length + min(before, 0) + min(after, 0))
        before, after = max(before, 0), max(after, 0)
        windows.append(replace(window, size=size, dilation=dilation, before=before, after=after))
    return b.emit(replace(operation.kind, windows=tuple(windows)), x, weights)
