"""PyTorch's random operators, each written over `torch.rand` and `torch.randint`.

Those that are missing here, such as dropout, reach one of these through torch's own decomposition.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _dtype(like: Tensor, options: dict[str, Any]) -> torch.dtype:
    return options.get("dtype") or like.dtype


def _standard_normal(size: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Draws normal numbers by the Box-Muller transform."""
    radius = torch.sqrt(-2 * torch.log1p(-torch.rand(size)))
    return (radius * torch.cos(2 * math.pi * torch.rand(size))).to(dtype or torch.float32)


def _normal(mean: Any = 0.0, deviation: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    shapes = (each.shape for each in (mean, deviation) if isinstance(each, Tensor))
    standard = _standard_normal(size or torch.broadcast_shapes(*shapes), **options)
    return standard.mul(deviation).add(mean)


def _uniform(like: Tensor, low: float = 0.0, high: float = 1.0, **options: Any) -> Tensor:
    return (torch.rand(like.shape) * (high - low) + low).to(_dtype(like, options))


def _exponential(like: Tensor, rate: float = 1.0, **_: Any) -> Tensor:
    """Draws exponential numbers. None is zero, since their logarithm is often taken."""
    return (-torch.log1p(-torch.rand(like.shape).clamp(min=2.0**-25)) / rate).to(like.dtype)


def _bernoulli(like: Tensor, probability: Any = None, **_: Any) -> Tensor:
    probability = like if probability is None else probability
    if isinstance(probability, Tensor):
        is_valid = ((probability >= 0) & (probability <= 1)).all()
        torch.ops.aten._assert_async.msg(is_valid, "a probability lies outside 0 to 1")
    return torch.rand(like.shape).lt(probability).to(like.dtype)


def _integers_like(like: Tensor, *bounds: Any, **options: Any) -> Tensor:
    """Draws integers. The default range is all that the type holds exactly, from zero up."""
    dtype = _dtype(like, options)
    low, high = (0, 0, *bounds)[-2:] if bounds else (0, None)
    if high is None and dtype.is_floating_point:
        high = round(2 / torch.finfo(dtype).eps) + 1
    elif high is None:
        high = 2 if dtype is torch.bool else min(torch.iinfo(dtype).max + 1, 2**63 - 1)
    return torch.randint(low, high, like.shape).to(dtype)


def _multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    is_valid = ((weights >= 0) & weights.isfinite()).all() & (weights.sum(-1) > 0).all()
    torch.ops.aten._assert_async.msg(is_valid, "multinomial's weights are no distribution")
    if not replacement and count > 1:
        return (weights / _exponential(weights)).topk(count).indices
    # Rounding must not leave a sliver of the total to a weight of zero.
    ends = torch.where(weights > 0, weights.cumsum(-1), 0).cummax(-1).values
    drawn = torch.rand(*weights.shape[:-1], count) * ends[..., -1:]
    return torch.searchsorted(ends, drawn, right=True)


def _permutation(size: int, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.randint(0, 2**62, (size,)).argsort().to(dtype or torch.int64)


DISTRIBUTIONS: dict[str, Callable[..., Tensor]] = {
    "aten::bernoulli": _bernoulli,
    "aten::exponential": _exponential,
    "aten::multinomial": _multinomial,
    "aten::normal": _normal,
    "aten::normal_functional": lambda like, mean=0.0, deviation=1.0, **_: _normal(
        mean, deviation, like.shape, dtype=like.dtype
    ),
    "aten::rand_like": _uniform,
    "aten::randint_like": _integers_like,
    "aten::randn": _standard_normal,
    "aten::randn_like": lambda like, **options: _standard_normal(like.shape, _dtype(like, options)),
    "aten::random": _integers_like,
    "aten::randperm": _permutation,
    "aten::uniform": _uniform,
}
