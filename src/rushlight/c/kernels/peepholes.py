"""Peephole rules, which replace a few scalar operations by one faster function of a header."""

from rushlight.c.index.expression import Apply, Expression, Literal, literal
from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.types import FLOAT32, INT32

_LARGEST_CODE = 2**16
_RESCALES = ("rescale_high", "rescale_high_twice")


def combined(node: Apply) -> Apply:
    """Fuses a rescale with its zero point, or the steps of quantising. Other nodes stay."""
    match node:
        case Apply(dtype, "add", (Apply(_, function, rescaling), zero)) if function in _RESCALES:
            if _is_code(zero):
                return Apply(dtype, f"{function}_plus", (*rescaling, zero))
        case Apply(dtype, "cast", (x,)) if x.dtype == FLOAT32 and dtype in CODE_TYPES:
            numbers: list[Expression] = []
            for function in ("minimum", "maximum", "add"):
                if not (isinstance(x, Apply) and x.function == function):
                    return node
                x, number = x.operands
                if not isinstance(number, Literal) or not _is_code(number):
                    return node
                numbers.insert(0, literal(number.number, INT32))
            if isinstance(x, Apply) and x.function == "rint":
                return Apply(dtype, "quantize", (*x.operands, *numbers))
    return node


def _is_code(node: Expression) -> bool:
    """Whether it is a small whole number."""
    number = float(node.number) if isinstance(node, Literal) else None
    return number is not None and number.is_integer() and abs(number) <= _LARGEST_CODE
