"""Custom operators, as calls to the user's C functions."""

from typing import Any

import torch
from torch.fx import Node

from rushlight.frontend.context import LoweringContext
from rushlight.frontend.rules.strides import put_strided, take_strided
from rushlight.frontend.tensors import HALVES, Unsupported, dtype_name, element_type
from rushlight.graph.operators import overload_of
from rushlight.graph.torch_internals import OpOverload, pytree, schema_of
from rushlight.ir import kinds
from rushlight.ir.complex_values import Complex
from rushlight.ir.program import Value
from rushlight.ir.types import TensorType


def missing_kernel(name: str = "") -> Unsupported:
    subject = f"calls `{name}`, which is" if name else "is"
    return Unsupported(
        f"{subject} a custom operator that has no C kernel",
        "Pass kernels=[rushlight.CKernel(op, symbol, sources)] for each custom operator.",
    )


def lower_call(context: LoweringContext, node: Node, args: Any, kwargs: Any) -> Any:
    traced: Any = node.meta.get("val")
    if operator := overload_of(node):
        returned, _ = _call(context, node, operator, _by_name(operator, args, kwargs), traced)
        return returned if isinstance(traced, list | tuple) else next(iter(returned), None)
    operator = args[0]
    if operator not in context.kernels:
        raise missing_kernel(operator.name().replace("::", "."))
    named = _by_name(operator, (), kwargs)
    results = max(len(schema_of(operator).returns), 1)
    if "_all_bases" not in kwargs:
        returned, written = _call(context, node, operator, named, traced[:results])
        return [*(returned or [None]), *(written.get(name) for name in _written(operator))]

    # Here each written argument is described as a view of a base, and the bases are the results.
    b, bases = context.b, list(kwargs["_all_bases"])
    examples = [base.meta["val"] for base in pytree.tree_leaves(node.kwargs["_all_bases"])]
    views = {}
    for name in _written(operator):
        if f"_{name}_length" in kwargs:
            raise Unsupported("writes to a list of tensors, which a C kernel cannot take")
        if (base := kwargs[f"_{name}_base_index"]) is not None:
            views[name] = (base, _view(examples[base], kwargs, name))
            named[name] = take_strided(b, bases[base], examples[base], *views[name][1])
    returned, written = _call(context, node, operator, named, traced[:results])
    for name, (base, view) in views.items():
        bases[base] = put_strided(b, bases[base], examples[base], written[name], *view)
    return [*(returned or [None]), *bases]


def _by_name(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {
        parameter.name: parameter.default_value for parameter in schema_of(operator).arguments
    }
    given = {**dict(zip(defaults, args, strict=False)), **kwargs}
    return {name: given.get(name, default) for name, default in defaults.items()}


def _written(operator: OpOverload) -> list[str]:
    parameters = schema_of(operator).arguments
    return [p.name for p in parameters if p.is_write]


def _view(base: torch.Tensor, kwargs: Any, name: str) -> tuple[Any, Any, Any]:
    """The sizes, strides and offset of one written argument."""
    if f"_{name}_size" in kwargs:
        view = kwargs[f"_{name}_size"], kwargs[f"_{name}_stride"], kwargs[f"_{name}_storage_offset"]
    else:
        if f"_{name}_slice_dim" in kwargs:
            span = (kwargs[f"_{name}_slice_{part}"] for part in ("dim", "start", "end"))
            base = torch.ops.aten.slice(base, *span)
        view = base.shape, base.stride(), base.storage_offset()
    if not all(isinstance(n, int) for n in (*view[0], *view[1], view[2])):
        raise Unsupported("writes to a view whose place depends on data")
    return view


def _call(
    context: LoweringContext, node: Node, operator: OpOverload, named: dict[str, Any], traced: Any
) -> tuple[list[Any], dict[str, Value]]:
    """Emits the call. Returns its results, and the new values of the arguments that it writes."""
    seen = pytree.tree_leaves(
        [traced, *(source.meta.get("val") for source in node.all_input_nodes)]
    )
    for tensor in seen:
        if isinstance(tensor, torch.Tensor) and (tensor.dtype in HALVES or tensor.is_complex()):
            raise Unsupported(f"passes {dtype_name(tensor.dtype)} to a C kernel", "Use float32.")
    tensors = {name: item for name, item in named.items() if isinstance(item, Value)}
    numbers = {name: number for number, name in enumerate(tensors)}
    arguments = tuple(
        _argument(p.name, str(p.type), named[p.name], numbers)
        for p in schema_of(operator).arguments
    )
    examples = [example for example in pytree.tree_leaves(traced) if example is not None]
    if not all(isinstance(example, torch.Tensor) for example in examples):
        raise Unsupported("returns something other than tensors, which a C kernel cannot")
    types = tuple(TensorType(element_type(t.dtype), context.sizes.shape(t)) for t in examples)
    written = [name for name in _written(operator) if name in tensors]
    kind = kinds.Call(
        context.kernels[operator], arguments, tuple(map(numbers.__getitem__, written)), types
    )
    results = context.b.emit_all(kind, list(tensors.values()))
    return list(results[len(written) :]), dict(zip(written, results, strict=False))


def _argument(name: str, kind: str, item: Any, numbers: dict[str, int]) -> Any:
    if isinstance(item, Value | Complex) and "Tensor" in kind:
        return kinds.Operand(numbers[name])
    if isinstance(item, bool | int | float):
        return float(item) if "float" in kind else item
    if isinstance(item, list | tuple) and all(isinstance(element, int) for element in item):
        return tuple(item)
    if item is not None:
        raise Unsupported(
            f"has an argument `{name}` that a C kernel cannot take",
            "A C kernel takes tensors, None, fixed numbers and fixed lists of integers.",
        )
    return None
