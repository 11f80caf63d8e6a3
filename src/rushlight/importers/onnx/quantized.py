"""QDQ and QLinear models. Each operator dequantises, computes and quantises again, with the file's
own scales, and the compiler makes integer arithmetic of that."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from rushlight.importers import quantized
from rushlight.importers.onnx.layers import along_rows, gemm
from rushlight.importers.onnx.table import element_type, rule
from rushlight.importers.onnx.windows import average_pool, convolution, global_average
from rushlight.importers.values import Refused, Tensor, array_of, is_constant
from rushlight.ir.types import Array

_EXACT_IN_FLOAT = 2**24


def _known(scale: Tensor, zero: Tensor | None) -> tuple[Array, Array] | None:
    """One scale and zero point, or one for each channel, if they are constants."""
    if not is_constant(scale) or scale.ndim > 1 or not (zero is None or is_constant(zero)):
        return None
    zeros = np.zeros(1) if zero is None else array_of(zero, "its zero point")
    return array_of(scale, "its scale").astype(np.float32), zeros


def _spread(each: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """Scales or zero points as floats, shaped to broadcast against `x`."""
    if block:
        return each.float().repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    shape = [-1, *[1] * (x.ndim - 1 - axis % x.ndim)] if each.numel() > 1 else []
    return each.float().reshape(shape)


@rule("QuantizeLinear")
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else getattr(zero, "dtype", torch.uint8)
    if not block_size and not is_constant(x) and (known := _known(scale, zero)):
        return quantized.quantize(x, *known, dtype, axis)
    steps = (x / _spread(scale, x, axis, block_size)).round()
    steps = steps if zero is None else steps + _spread(zero, x, axis, block_size)
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@rule("DequantizeLinear", folds=False)
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    if not block_size and (known := _known(scale, zero)):
        return quantized.dequantize(x, *known, axis).to(dtype)
    steps = x.float() if zero is None else x.float() - _spread(zero, x, axis, block_size)
    return (steps * _spread(scale, x, axis, block_size)).to(dtype)


def _reals(given: Sequence[Any], axis: int = -1) -> Tensor:
    """Dequantises a triple of codes, a scale and a zero point."""
    reals: Tensor = _dequantize(*given, axis=axis)
    return reals.float()


def _bias(bias: Tensor | None, *scales: Tensor) -> Tensor | None:
    return None if bias is None else bias.float() * scales[0].float() * scales[1].float()


@rule("QLinearConv", folds=False)
def _convolution(*given: Any, **options: Any) -> Tensor:
    x, weight, result, (bias, *_) = given[:3], given[3:6], given[6:8], (*given[8:], None)
    y = convolution(_reals(x), _reals(weight, 0), _bias(bias, x[1], weight[1]), **options)
    return _quantize(y, *result)


@rule("QLinearMatMul", folds=False)
def _matmul(*given: Any) -> Tensor:
    return _quantize(_reals(given[:3], -2) @ _reals(given[3:6]), *given[6:])


@rule("com.microsoft.QGemm", folds=False)
def _gemm(*given: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    x, weight, bias, result = given[:3], given[3:6], (*given[6:], None)[0], given[7:]
    factors = _reals(x), _reals(weight, 0 if transB else 1)
    y = gemm(
        *factors,
        _bias(bias, x[1], weight[1]),
        alpha=alpha,
        beta=alpha,
        transA=transA,
        transB=transB,
    )
    return _quantize(y, *result) if result and result[0] is not None else y


def _between_codes(
    function: Callable[..., Tensor], count: int, *given: Any, **options: Any
) -> Tensor:
    """The first `count` triples of inputs are operands, and the last pair is for the result."""
    if options.pop("channels_last", 0):
        raise Refused("has its channels last")
    operands = (_reals(given[3 * n : 3 * n + 3]) for n in range(count))
    scale, zero, *_ = (*given[3 * count :], None)
    return _quantize(
        function(*operands, **options), scale, given[0].new_zeros(()) if zero is None else zero
    )


_BETWEEN_CODES: dict[str, tuple[Callable[..., Tensor], int]] = {
    "Add": (torch.add, 2),
    "Mul": (torch.mul, 2),
    "Sigmoid": (torch.sigmoid, 1),
    "LeakyRelu": (lambda x, alpha=0.01: F.leaky_relu(x, alpha), 1),
    "Softmax": (partial(along_rows, torch.softmax), 1),
    "AveragePool": (average_pool, 1),
    "GlobalAveragePool": (global_average, 1),
}
for _name, _settings in _BETWEEN_CODES.items():
    rule(f"com.microsoft.QLinear{_name}", folds=False)(partial(_between_codes, *_settings))


@rule("com.microsoft.QLinearConcat", folds=False)
def _concat(scale: Tensor, zero: Tensor, *given: Any, axis: int) -> Tensor:
    parts = [_reals(given[at : at + 3]) for at in range(0, len(given), 3)]
    return _quantize(torch.cat(parts, axis), scale, zero)


def _centred(codes: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return codes.float() if zero is None else codes.float() - _spread(zero, codes, axis, 0)


def _exactly(product: Callable[..., Tensor], x: Tensor, weight: Tensor, terms: int) -> Tensor:
    """Takes the weights a few bits at a time, so that floats hold each sum exactly."""
    if (bits := int(math.log2(_EXACT_IN_FLOAT / (255 * max(terms, 1))))) < 1:
        raise Refused("has sums that are too long")
    total = torch.zeros((), dtype=torch.int32)
    for place in range(0, 8, bits):
        digits = weight.sign() * (weight.abs() // 2**place % 2**bits)
        total = total + product(x, digits).int() * 2**place
    return total


@rule("MatMulInteger")
def _integer_matmul(
    x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None
) -> Tensor:
    return _exactly(torch.matmul, _centred(x, x_zero, -2), _centred(y, y_zero, -1), x.shape[-1])


@rule("ConvInteger")
def _integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    zero: Tensor | None = None,
    **options: Any,
) -> Tensor:
    operands = _centred(x, x_zero, 1), _centred(weight, zero, 0)
    return _exactly(partial(convolution, **options), *operands, math.prod(weight.shape[1:]))
