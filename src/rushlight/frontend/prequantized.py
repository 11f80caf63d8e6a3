"""Two patterns of quantised models that must be handled before folding and type checks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from rushlight.graph.operators import name_of
from rushlight.ir.builder import Builder
from rushlight.ir.grouped_weights import narrowest_encoding
from rushlight.ir.passes.encode_weights import FEWEST_ELEMENTS
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32

_CASTS = ("aten::_to_copy", "aten::to")
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::matmul", "aten::linear")


def codes_as_floats(b: Builder, node: Node, args: Sequence[Any]) -> Value | None:
    """Int8 weights that are cast to float only to be multiplied, as an encoded constant."""
    if name_of(node) not in _CASTS or any(name_of(user) not in _PRODUCTS for user in node.users):
        return None
    codes = args[0]
    is_large = isinstance(codes, torch.Tensor) and codes.numel() >= FEWEST_ELEMENTS
    if not is_large or codes.dtype != torch.int8 or not node.meta["val"].is_floating_point():
        return None
    scale = np.ones((1,) * codes.ndim, FLOAT32)
    encoded = narrowest_encoding(codes.numpy(), scale, np.zeros_like(scale))
    return b.encoded(encoded) if encoded else None


def traced_result(node: Node) -> Any:
    """What export traced. PT2E declares as float64 the scales that it computes in float32."""
    traced: Any = node.meta.get("val")
    if not name_of(node).startswith("quantized_decomposed::choose_qparams"):
        return traced
    return [torch.empty(each.shape, dtype=torch.float32, device="meta") for each in traced]
