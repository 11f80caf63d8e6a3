"""Complex tensors, as pairs of real ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rushlight.frontend.rules import creation, indexing, movement, reductions, strides  # noqa: F401
from rushlight.frontend.rules.arithmetic import square
from rushlight.frontend.rules.products import matmul
from rushlight.frontend.rules.table import COMPLEX_RULES, RULES, Expected, Rule, as_value, rule
from rushlight.ir.builder import Builder
from rushlight.ir.complex_values import Complex, conjugate, from_pairs, product, scale, to_pairs
from rushlight.ir.program import Value
from rushlight.ir.simplify import uniform
from rushlight.ir.types import BOOL, FLOAT32

complex_rule = partial(rule, table=COMPLEX_RULES)

_PARTWISE = {
    (0,): (
        "_reshape_alias _unsafe_view alias as_strided broadcast_to cat chunk clone concat "
        "concatenate contiguous cumsum detach diagonal empty empty_like expand expand_as flatten "
        "flip gather index.Tensor index_select lift_fresh lift_fresh_copy mean narrow.default neg "
        "new_empty new_zeros permute prims.broadcast_in_dim reflection_pad1d reflection_pad2d "
        "repeat replication_pad1d replication_pad2d reshape resolve_conj resolve_neg roll "
        "select slice split split_with_sizes squeeze stack sum t transpose unbind unflatten unfold "
        "unfold_backward unsqueeze view view_as zero zeros_like"
    ),
    (0, 1): "as_strided_scatter copy diagonal_scatter fill full_like select_scatter slice_scatter",
    (0, 2): "constant_pad_nd index_put masked_fill",
    (0, 3): "index_copy pad",
    (1, 2): "where.self where.Scalar where.ScalarSelf where.ScalarOther",
}
"""Operators whose real rule serves each part alone, by the positions of their data arguments."""


def lift(b: Builder, z: Any) -> Complex:
    """Any tensor or number as a complex tensor."""
    if isinstance(z, Complex):
        return z
    if isinstance(z, Value):
        return Complex(b.cast(z, FLOAT32), b.full(z.shape, 0, FLOAT32))
    return Complex(as_value(b, z.real, FLOAT32), as_value(b, z.imag, FLOAT32))


def _partwise(
    real_rule: Rule, data: Sequence[int], b: Builder, out: Expected, *args: Any, **kwargs: Any
) -> Any:
    def part(z: Any, name: str) -> Any:
        if isinstance(z, list | tuple):
            return [part(element, name) for element in z]
        return None if z is None else getattr(lift(b, z) if isinstance(z, Value) else z, name)

    real, imag = (
        real_rule(
            b, out, *(part(z, name) if n in data else z for n, z in enumerate(args)), **kwargs
        )
        for name in ("real", "imag")
    )
    if isinstance(real, list):
        return list(map(Complex, real, imag))
    return _convert(b, out, Complex(real, imag))  # `copy` or a `dtype` may ask for a real result


for _data, _names in _PARTWISE.items():
    for _name in _names.split():
        complex_rule(_name)(partial(_partwise, RULES[_name], _data))


complex_rule("sym_size.int")(lambda b, out, z, axis: z.shape[axis])
complex_rule("sym_numel")(lambda b, out, z: z.real.size)


# ---- To and from real tensors ----


@complex_rule("complex")
def _complex(b: Builder, out: Expected, real: Value, imag: Value) -> Complex:
    return Complex(b.broadcast(real, out.shape), b.broadcast(imag, out.shape))


@complex_rule("polar")
def _polar(b: Builder, out: Expected, radius: Value, angle: Value) -> Complex:
    return scale(b, "multiply", Complex(b.apply("cos", angle), b.apply("sin", angle)), radius)


@complex_rule("to", "_to_copy", "type_as", "prims.convert_element_type")
@complex_rule("dim_order_ops._to_dim_order_copy", "dim_order_ops._clone_dim_order")
def _convert(b: Builder, out: Expected, x: Value | Complex, *_: Any) -> Value | Complex:
    z = lift(b, x)
    if out.dtype == BOOL:
        return b.apply("or", b.cast(z.real, BOOL), b.cast(z.imag, BOOL))
    return z if out.traced.is_complex() else z.real


@complex_rule("view.dtype")
def _reinterpret(b: Builder, out: Expected, x: Value | Complex, dtype: Any) -> Value | Complex:
    """In memory, each real part is followed by its imaginary part."""
    y: Value = RULES["view.dtype"](b, out, to_pairs(b, x) if isinstance(x, Complex) else x, dtype)
    return from_pairs(b, b.reshape(y, (*out.shape, 2))) if out.traced.is_complex() else y


@complex_rule("ones_like", "new_ones")
def _ones(b: Builder, out: Expected, *_: Any) -> Value | Complex:
    return _convert(b, out, b.full(out.shape, 1, FLOAT32))


complex_rule("_assert_tensor_metadata")(RULES["_assert_tensor_metadata"])
complex_rule("view_as_complex")(lambda b, out, x: from_pairs(b, x))
complex_rule("view_as_real")(lambda b, out, z: to_pairs(b, z))
complex_rule("real", "prims.real")(lambda b, out, z: z.real)
complex_rule("imag", "prims.imag")(lambda b, out, z: z.imag)
complex_rule("angle")(lambda b, out, z: b.apply("atan2", z.imag, z.real))
complex_rule("abs", "absolute")(lambda b, out, z: _modulus(b, z))
complex_rule("conj", "_conj", "conj_physical", "_conj_physical")(lambda b, out, z: conjugate(b, z))


def _modulus(b: Builder, z: Complex) -> Value:
    """Scaled so that the squares cannot overflow. Unlike `hypot`, this is vectorised."""
    sizes = b.apply("abs", z.real), b.apply("abs", z.imag)
    large, small = b.apply("maximum", *sizes), b.apply("minimum", *sizes)
    ratio = b.apply("select", b.apply("equal", large, small), 1, b.apply("divide", small, large))
    return b.apply("multiply", large, b.apply("sqrt", b.apply("add", square(b, ratio), 1)))


# ---- Arithmetic ----


def _sum(function: str, b: Builder, out: Expected, x: Any, y: Any, alpha: Any = 1) -> Complex:
    z, w = lift(b, x), product(b, lift(b, y), lift(b, alpha))
    return Complex(b.apply(function, z.real, w.real), b.apply(function, z.imag, w.imag))


complex_rule("add")(partial(_sum, "add"))
complex_rule("sub")(partial(_sum, "subtract"))
complex_rule("rsub")(lambda b, out, x, y, alpha: _sum("subtract", b, out, y, x, alpha))
complex_rule("mul")(lambda b, out, x, y: product(b, lift(b, x), lift(b, y)))
complex_rule("matmul", "mm", "bmm", "mv", "dot")(
    lambda b, out, x, y: product(b, x, y, partial(matmul, b))
)


@complex_rule("div.Tensor", "div.Scalar", "true_divide")
def _divide(b: Builder, out: Expected, x: Any, y: Any) -> Complex:
    z, w = lift(b, x), lift(b, y)
    if uniform(w.imag) == 0:
        return scale(b, "divide", z, w.real)
    size = _modulus(b, w)
    return scale(b, "divide", product(b, z, conjugate(b, scale(b, "divide", w, size))), size)


complex_rule("reciprocal")(lambda b, out, z: _divide(b, out, 1, z))


@complex_rule("sgn")
def _direction(b: Builder, out: Expected, z: Complex) -> Complex:
    size = _modulus(b, z)
    return scale(b, "divide", z, b.apply("select", b.apply("equal", size, 0), 1, size))


@complex_rule("exp")
def _exp(b: Builder, out: Expected, z: Complex) -> Complex:
    return _polar(b, out, b.apply("exp", z.real), z.imag)


@complex_rule("log")
def _log(b: Builder, out: Expected, z: Complex) -> Complex:
    return Complex(b.apply("log", _modulus(b, z)), b.apply("atan2", z.imag, z.real))


@complex_rule("pow.Tensor_Scalar", "square")
def _power(b: Builder, out: Expected, z: Complex, exponent: Any = 2) -> Any:
    if exponent == 2:
        return product(b, z, z)
    if not isinstance(exponent, int | float):
        return NotImplemented
    angle = b.apply("multiply", b.apply("atan2", z.imag, z.real), exponent)
    return _polar(b, out, b.apply("pow", _modulus(b, z), exponent), angle)


complex_rule("sqrt")(partial(_power, exponent=0.5))


@complex_rule("eq")
def _equal(b: Builder, out: Expected, x: Any, y: Any) -> Value:
    z, w = lift(b, x), lift(b, y)
    return b.apply("and", b.apply("equal", z.real, w.real), b.apply("equal", z.imag, w.imag))


complex_rule("ne")(lambda b, out, x, y: b.apply("not", _equal(b, out, x, y)))
