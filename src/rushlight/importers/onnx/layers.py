"""Matrix products, norms, softmax and Fourier transforms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from rushlight.importers.onnx.table import rule
from rushlight.importers.values import Refused, Tensor, number


@rule("MatMul")
def _matmul(x: Tensor, y: Tensor) -> Tensor:
    return x @ y


@rule("Gemm")
def gemm(
    x: Tensor,
    y: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, weight = x.T if transA else x, y if transB else y.T
    if bias is None or (alpha == beta == 1 and bias.shape == weight.shape[:1]):
        return F.linear(x, weight, bias) * alpha if alpha != 1 else F.linear(x, weight, bias)
    return (F.linear(x, weight) * alpha + bias * beta).to(x.dtype)


@rule("Einsum")
def _einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *inputs)


@rule("Det")
def _determinant(x: Tensor) -> Any:
    return torch.linalg.det(x)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return (places == x.argmax(axis, True)).to(x.dtype)


def along_rows(
    function: Callable[[Tensor, int], Tensor], x: Tensor, *, opset: int, axis: int | None = None
) -> Tensor:
    """Before opset 13 a row is all the axes from `axis` on."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


rule("Softmax")(partial(along_rows, torch.softmax))
rule("LogSoftmax")(partial(along_rows, torch.log_softmax))
rule("Hardmax")(partial(along_rows, _hardmax))


@rule("BatchNormalization")
def _batch_norm(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise Refused("is in training mode. Export the model for inference")
    weight, bias, mean, variance = (each.to(x.dtype) for each in parameters)
    return F.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


@rule("InstanceNormalization")
def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], weight, bias, epsilon)


@rule("GroupNormalization")
def _group_norm(
    x: Tensor, *affine: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    weight, bias = (each.repeat_interleave(x.shape[1] // each.shape[0]) for each in affine)
    return torch.group_norm(x, num_groups, weight, bias, epsilon)


@rule("LayerNormalization")
def _layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    shape = x.shape[axis:]
    if outputs == 1 and all(each is None or each.shape == shape for each in (weight, bias)):
        return F.layer_norm(x, shape, weight, bias, epsilon)
    y, *statistics = torch.native_layer_norm(x, shape, None, None, epsilon)
    return y * weight if bias is None else y * weight + bias, *statistics


@rule("RMSNormalization")
def _rms_norm(
    x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), None, epsilon).to(weight.dtype) * weight


@rule("LpNormalization")
def _normalise(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, True)
    return torch.where(norm == 0, 0, x / norm)


@rule("LRN")
def _local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = F.pad(x.square().movedim(1, -1), [(size - 1) // 2, size // 2])
    near = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    scaled: Tensor = x / (bias + alpha / size * near) ** beta
    return scaled


def _as_signal(x: Tensor) -> Tensor:
    """The last axis holds a real part, or a real and an imaginary one."""
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def _spectrum(signal: Tensor, length: int | None, axis: int, onesided: int) -> Tensor:
    transform = torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(signal, length, axis))


@rule("DFT")
def _fourier(
    x: Tensor,
    size: Tensor | None = None,
    along: Tensor | None = None,
    *,
    opset: int,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Any:
    axis = number(along, "its axis") if along is not None else -2 if opset >= 20 else axis
    length, axis = None if size is None else number(size, "its length"), axis % x.ndim
    if not inverse:
        return _spectrum(_as_signal(x), length, axis, onesided)
    if onesided:
        return torch.fft.irfft(_as_signal(x), length, axis)[..., None]
    return torch.view_as_real(torch.fft.ifft(_as_signal(x), length, axis))


@rule("STFT")
def _short_time_fourier(
    x: Tensor,
    hop: Tensor,
    window: Tensor | None = None,
    size: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if window is None and size is None:
        raise Refused("has neither a window nor a length")
    length = len(window) if window is not None else number(size, "its length")  # type: ignore[arg-type]
    frames = (_as_signal(x) if x.ndim == 3 else x).unfold(1, length, number(hop, "its step"))
    return _spectrum(frames if window is None else frames * window, None, -1, onesided)
