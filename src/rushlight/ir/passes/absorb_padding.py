"""Moves padding into the windows of the convolution or pool that reads it, which saves a copy.

%1 = pad %x axis=1 before=0 after=1 value=0
%2 = convolution %1, weights size=3             ->    %2 = convolution %x, weights size=3 after=1
"""

from dataclasses import replace
from math import prod

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.elementwise import identity_of
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.simplify import uniform
from rushlight.ir.types import Scalar, resized


def absorb_padding(program: Program) -> Program:
    pads = any(isinstance(each.kind, kinds.Pad | kinds.Concat) for each in program.walk())
    return rewrite(program, _absorb) if pads else program


def _absorb(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    kind = operation.kind
    if not isinstance(kind, kinds.Convolution | kinds.Pool):
        return None
    x, windows = operands[0], []
    fill = identity_of(kind.function, x.dtype) if isinstance(kind, kinds.Pool) else kind.zero_point
    for axis, window in enumerate(kind.windows, 1):
        while found := _unpadded(b, x, axis, fill):
            x, before, after = found
            window = replace(window, before=window.before + before, after=window.after + after)
        windows.append(window)
    if isinstance(kind, kinds.Pool) and any(max(w.before, w.after) >= w.size for w in windows):
        return None  # TOSA has no pool with a window that sees only padding
    return b.emit(replace(kind, windows=tuple(windows)), x, *operands[1:])


def _unpadded(b: Builder, x: Value, axis: int, fill: Scalar) -> tuple[Value, int, int] | None:
    """`x` without some padding of `fill` along the axis, and the widths before and after."""
    match x.kind, x.operands:
        case kinds.Pad(padded, before, after, value), [inner] if padded == axis:
            return (inner, before, after) if value == fill else None
        case kinds.Concat(joined), [first, *middle, last] if joined == axis:
            if uniform(first) == fill:
                return b.concat([*middle, last], axis), first.shape[axis], 0
            if uniform(last) == fill:
                return b.concat([first, *middle], axis), 0, last.shape[axis]
        case kinds.Pad(value=value) as pad, [inner] if value == fill:
            if found := _unpadded(b, inner, axis, fill):
                return b.emit(pad, found[0]), *found[1:]
        case kinds.Transpose(permutation), [inner]:
            if found := _unpadded(b, inner, permutation[axis], fill):
                return b.transpose(found[0], permutation), *found[1:]
        case kinds.Reshape(shape), [inner]:
            for own, length in enumerate(inner.shape):
                same = (prod(inner.shape[:own]), length) == (prod(shape[:axis]), shape[axis])
                if same and (found := _unpadded(b, inner, own, fill)):
                    bare, before, after = found
                    return b.reshape(bare, resized(shape, axis, bare.shape[own])), before, after
    return None
