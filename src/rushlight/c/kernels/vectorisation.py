"""Which elementwise functions have a vector form, and when a loop gains from vectors."""

import math
from collections.abc import Sequence

import numpy as np

from rushlight.c.index.expression import (
    Apply,
    Computed,
    Division,
    Expression,
    Literal,
    Load,
    Node,
    Reduction,
    Variable,
    Weight,
    When,
    walk,
)
from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.types import BOOL, FLOAT32, INT8, INT16, INT32, DType

_FLOAT_FUNCTIONS = """
negate abs add subtract multiply divide maximum minimum at_least at_most sqrt floor ceil trunc rint
equal less less_equal select exp log tanh sigmoid erf
"""
_INT32_FUNCTIONS = "add subtract multiply maximum minimum rescale_high rescale_high_twice"
INTRINSICS: dict[DType, dict[str, str]] = {
    FLOAT32: {name: f"v_{name}" for name in _FLOAT_FUNCTIONS.split()},
    INT32: {name: f"i_{name}" for name in _INT32_FUNCTIONS.split()},
    **{dtype: {"maximum": "i_maximum", "minimum": "i_minimum"} for dtype in CODE_TYPES},
    BOOL: {name: f"m_{name}" for name in ("not", "and", "or", "xor")}
    | {"maximum": "m_or", "minimum": "m_and"},
}
"""The vector form of each function, by the type of its last operand."""
INTEGER_TYPES = (INT8, INT16, INT32)
"""These share one kind of vector, whose lanes have 32 bits."""
_CASTS = {
    (BOOL, FLOAT32): "m_to_floats",
    **{(dtype, FLOAT32): "i_to_floats" for dtype in INTEGER_TYPES},
    **{(FLOAT32, dtype): "i_from_floats" for dtype in INTEGER_TYPES},
    **{(dtype, other): "i_cast" for dtype in INTEGER_TYPES for other in INTEGER_TYPES},
}


def specialised(node: Apply) -> str:
    """The node's function, or a cheaper one that gives the same for these operands."""
    function, last = node.function, node.operands[-1]
    if function == "cast" and last.dtype == FLOAT32 and node.dtype in CODE_TYPES and _fits(node):
        return "cast_in_range"
    if isinstance(last, Literal) and last.dtype == FLOAT32 and not math.isnan(last.number):
        return {"maximum": "at_least", "minimum": "at_most"}.get(function, function)
    return function


def vector_intrinsic(node: Apply) -> str | None:
    source = node.operands[-1].dtype
    if node.function == "bitcast":
        return "i_from_bits" if (source, node.dtype) == (FLOAT32, INT32) else None
    if node.function != "cast":
        return INTRINSICS.get(source, {}).get(specialised(node))
    name = _CASTS.get((source, node.dtype))
    return name if name and (node.dtype == FLOAT32 or _fits(node)) else None


def _fits(cast: Apply) -> bool:
    """Whether a cast to a signed integer is known to lose no high bits."""
    (low, high), limits = _range(cast.operands[0]), np.iinfo(cast.dtype)
    return limits.min <= low and high <= limits.max


def _range(node: Expression) -> tuple[float, float]:
    match node:
        case Literal() if not math.isnan(node.number):
            return float(node.number), float(node.number)
        case Apply(_, "maximum" | "minimum" as function, operands):
            lows, highs = zip(*map(_range, operands), strict=True)
            pick = max if function == "maximum" else min
            return pick(lows), pick(highs)
    if node.dtype.kind in "iu":
        return np.iinfo(node.dtype).min, np.iinfo(node.dtype).max
    return -math.inf, math.inf


def vectorising_pays(node: Expression, variable: Variable) -> bool:
    """Whether vectors along this variable beat one element at a time."""
    nodes = [each for each in walk(node) if variable in each.variables]
    reduced = walk(*(each for each in nodes if isinstance(each, Reduction)))
    if any(isinstance(n, Load) and n.position.stride(variable) not in (0, 1) for n in reduced):
        return False
    computed = looked_up(node) if isinstance(node, Load) else node
    if computed and not isinstance(computed, Load) and _streams_integers(computed, variable):
        return True
    return node.dtype == FLOAT32 and (
        not nodes
        or any(
            (isinstance(n, Load) and n.dtype == FLOAT32 and _is_consecutive(n, variable))
            or (isinstance(n, Apply) and n.operands[-1].dtype.kind != "i" and vector_intrinsic(n))
            for n in nodes
        )
    )


def gathers_few(node: Expression, variable: Variable, lanes: int) -> bool:
    """Whether a vector would be at most half full, and be loaded one element at a time."""
    loads = (n for n in walk(node) if isinstance(n, Load) and variable in n.variables)
    return 2 * variable.extent <= lanes and not any(_is_consecutive(n, variable) for n in loads)


def _streams_integers(node: Expression, variable: Variable) -> bool:
    """Whether it reaches a load of consecutive integers, or a float cast, through vector code."""

    def vector_operands(n: Node) -> Sequence[Node]:
        if isinstance(n, Load) and (codes := looked_up(n)):
            return [codes]
        passes = vector_intrinsic(n) if isinstance(n, Apply) else isinstance(n, When | Reduction)
        return n.children if passes and variable in n.variables else ()

    return any(
        (isinstance(n, Load) and n.dtype in INTEGER_TYPES and n.position.stride(variable) == 1)
        or (isinstance(n, Apply) and vector_intrinsic(n) == _CASTS[FLOAT32, INT32])
        for n in walk(node, through=vector_operands)
    )


def _is_consecutive(load: Load, variable: Variable) -> bool:
    return load.position.stride(variable) == 1 or ring_of(load, variable) is not None


def looked_up(load: Load) -> Expression | None:
    """The int8 codes, if this loads their entries from a table of int8."""
    match load.source, load.position.terms:
        case Weight(data), [(Computed(codes), 1)] if load.dtype == codes.dtype == INT8:
            return codes if (data.size, load.position.offset) == (256, 128) else None
    return None


def ring_of(load: Load, variable: Variable) -> Division | None:
    """The wrapping index, if the variable runs along a ring."""
    (atom, factor), *others = (t for t in load.position.terms if variable in t[0].variables)
    if isinstance(atom, Division) and atom.operator == "wrap" and factor == 1 and not others:
        return atom if atom.dividend.stride(variable) == 1 else None
    return None
