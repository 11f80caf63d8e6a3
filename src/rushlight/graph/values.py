"""The fake tensors in `node.meta["val"]`, which give each node's shape, type and strides."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from rushlight.errors import RushlightError
from rushlight.graph.operators import attribute_of
from rushlight.graph.torch_internals import FakeTensor, FakeTensorMode, pytree, tensor_metadata


def fake_mode_of(graph: Graph) -> FakeTensorMode:
    """The mode that the graph's values belong to. Values of two modes cannot be mixed."""
    for node in graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, FakeTensor):
                return value.fake_mode
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def set_value(node: Node, value: Any) -> None:
    node.meta["val"] = value
    if isinstance(value, torch.Tensor):
        node.meta["tensor_meta"] = tensor_metadata(value)


def infer_missing_values(graph: Graph) -> None:
    """Gives a value to each call that a pass added without one."""
    missing = [
        node for node in graph.nodes if node.op == "call_function" and "val" not in node.meta
    ]
    for node in missing:
        try:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), _value_of)
            with fake_mode_of(graph):
                set_value(node, node.target(*args, **kwargs))
        except Exception as error:
            raise RushlightError(f"node `{node.name}` cannot be computed: {error}") from None


def describe_value(value: Any) -> str:
    """For example `float32[1, 4]`."""
    if not isinstance(value, torch.Tensor):
        return "None" if value is None else f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def same_type(first: Any, second: Any) -> bool:
    """Whether both are tensors of one shape, element type and device."""
    return (
        isinstance(first, torch.Tensor)
        and isinstance(second, torch.Tensor)
        and (first.dtype, first.device, first.dim()) == (second.dtype, second.device, second.dim())
        and _all_equal(zip(first.shape, second.shape, strict=True))
    )


def same_layout(first: Any, second: Any) -> bool:
    """Whether both also have the same strides, so that every view of one is valid of the other."""
    return same_type(first, second) and _all_equal(
        (first.stride(axis), second.stride(axis))
        for axis, size in enumerate(first.shape)
        if not statically_known_true(size == 1) and not statically_known_true(first.numel() == 0)
    )


def _all_equal(pairs: Iterable[tuple[Any, Any]]) -> bool:
    return all(statically_known_true(first == second) for first, second in pairs)


def _value_of(node: Node) -> Any:
    return attribute_of(node) if node.op == "get_attr" else node.meta["val"]
