"""Exports a file's graph, as a module whose `forward` interprets it."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.traceback import preserve_node_meta

from rushlight.errors import Origin, RushlightError
from rushlight.graph import functionalize, torch_internals
from rushlight.graph.dimensions import Axes, axes_given, general_axes
from rushlight.graph.operators import attribute_of, modules_in, nodes_in_order
from rushlight.graph.program_editor import ProgramEditor
from rushlight.graph.quiet import first_line, quiet
from rushlight.graph.size_guards import check_guards
from rushlight.importers.graph import BadFile, Graph
from rushlight.importers.interface import Argument
from rushlight.importers.interpreter import NODE_NAME, Interpreter
from rushlight.importers.regions import fresh
from rushlight.importers.rules import Rules
from rushlight.importers.values import Refused, Tensor, Value, constant, torch_type

_FEWEST_WEIGHTS = 16
"""A float matrix of so many elements is a parameter, which `weight_dtype` may round."""


def identifiers(names: Sequence[str], taken: Callable[[str], bool]) -> list[str]:
    """A distinct Python name for each, as like it as can be."""
    made: list[str] = []
    for name in names:
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "tensor"
        stem = f"n{stem}" if stem[0].isdigit() else stem
        options = (f"{stem}_{n}" if n else stem for n in count())
        made.append(next(o for o in options if not (o in made or keyword.iskeyword(o) or taken(o))))
    return made


def buffer_names(variables: Sequence[str]) -> list[str]:
    """The name in the state dict of each of a file's variables."""
    return identifiers(variables, lambda name: hasattr(torch.nn.Module(), name))


def export(graph: Graph, arguments: Sequence[Argument], rules: Rules) -> ExportedProgram:
    (module, weight_names), running = _module(graph), list[str]()
    names = identifiers([each.name for each in arguments], lambda name: name in ("self", "torch"))
    examples = tuple(_example(each) for each in arguments)
    dims = [{n: d for n, d in enumerate(a.shape) if not isinstance(d, int)} for a in arguments]
    axes = axes_given(dict(zip(names, examples, strict=True)), examples, dims)
    symbols: dict[tuple[int, int], Any] = {}

    def forward(*given: Tensor) -> Any:
        symbols.update({(n, a): torch_internals.first_symbol(given[n].shape[a]) for n, a in axes})
        weights = {key: getattr(module, name) for key, name in weight_names.items()}
        scope: dict[str, Value] = {a.name: x for a, x in zip(arguments, given, strict=True)}
        with preserve_node_meta():
            return _call(Interpreter(rules, weights, graph.opset, running), graph, module, scope)

    by_position = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, by_position) for name in names])
    forward.__signature__ = signature  # type: ignore[attr-defined]
    module.forward = forward
    mode, guards = torch_internals.export_mode(), list[tuple[Any, Origin]]()

    def note(guard: Any) -> None:
        guards.append((guard, Origin(layer=running[-1] if running else "")))

    try:
        with quiet(), torch.no_grad(), torch_internals.noting_guards(mode, note):
            program = torch_internals.export_in(mode, module, examples, {}, _dims(examples, axes))
    except RushlightError:
        raise
    except Exception as error:
        raise BadFile(f"cannot be imported: {first_line(error)[:200]}") from error
    check_guards(guards, symbols, general_axes(axes, {}))
    for each in modules_in(program.graph_module):
        for node in each.graph.nodes:
            _name_layer(node)
    return _without_constants_in_regions(program)


def _without_constants_in_regions(program: ExportedProgram) -> ExportedProgram:
    """Makes operands of the constants in regions, which export leaves there and cannot save."""

    def held(program: ExportedProgram) -> list[Node]:
        attributes = (n for n in nodes_in_order(program.graph_module) if n.op == "get_attr")
        return [node for node in attributes if isinstance(attribute_of(node), Tensor)]

    if not held(program):
        return program
    editor = ProgramEditor(program := functionalize(program))
    for node in held(program):
        outer = editor.add_weight("constant", attribute_of(node))
        node.replace_all_uses_with(editor.capture_into(outer, node.graph))
        node.graph.erase_node(node)
    return editor.finish()


def _dims(examples: tuple[Tensor, ...], axes: Axes) -> Any:
    """The `dynamic_shapes` for export, in which axes with one name share a symbol."""
    if not axes:
        return None
    shapes, roots = torch.export.ShapesCollection(), dict[str, Any]()
    for (number, axis), each in axes.items():
        root = roots.setdefault(each.name, torch.export.Dim(each.name, min=each.low, max=each.high))
        is_plain = (each.factor, each.offset) == (1, 0)
        shapes[examples[number]][axis] = root if is_plain else each.length(root)
    return shapes


def _example(argument: Argument) -> Tensor:
    try:
        return torch.zeros(argument.example_shape, dtype=torch_type(argument.dtype))
    except Refused as problem:
        raise BadFile(f"cannot be imported: the input `{argument.name}` {problem}.") from None


def _module(graph: Graph) -> tuple[Any, dict[tuple[Graph, str], str]]:
    """A module that holds the state and the weights, and the attribute name of each weight."""
    module: Any = torch.nn.Module()
    for name, variable in zip(
        buffer_names([*graph.variables]), graph.variables.values(), strict=True
    ):
        module.register_buffer(name, constant(variable.initial.copy()))
    weights = [
        (inner, name)
        for inner in graph.walk()
        for name, data in inner.constants.items()
        if data.dtype.name in ("float32", "float16")
        and data.ndim > 1
        and data.size >= _FEWEST_WEIGHTS
    ]
    names = identifiers([name for _, name in weights], lambda name: hasattr(module, name))
    for (inner, own), name in zip(weights, names, strict=True):
        setattr(module, name, torch.nn.Parameter(constant(inner.constants[own]), False))
    return module, dict(zip(weights, names, strict=True))


def _call(interpreter: Interpreter, graph: Graph, module: Any, scope: dict[str, Value]) -> Any:
    names = buffer_names([*graph.variables])
    buffers: Mapping[str, Tensor] = {
        own: getattr(module, name) for own, name in zip(graph.variables, names, strict=True)
    }
    scope |= buffers
    outputs = tuple(map(fresh, interpreter.run(graph, scope)))
    following = {}
    for name, variable in graph.variables.items():
        if variable.following not in scope:
            raise BadFile(f"is inconsistent: nothing gives `{variable.following}`.")
        following[name] = value = fresh(scope[variable.following])
        if (value.dtype, value.shape) != (buffers[name].dtype, buffers[name].shape):
            raise RushlightError(
                f"`{variable.following}` cannot be the next value of `{name}`: it is "
                f"{value.dtype}{list(value.shape)}, and state keeps its type and its shape, "
                f"{buffers[name].dtype}{list(buffers[name].shape)}."
            )
    for name, value in following.items():
        buffers[name].copy_(value)
    return outputs[0] if len(outputs) == 1 else outputs


def _name_layer(node: Node) -> None:
    """Gives a call the file's name for its node, in place of a line of the importer's code."""
    name = node.meta.pop("custom", {}).get(NODE_NAME, "")
    node.meta.pop("stack_trace", None)
    if node.op == "call_function":
        node.meta["nn_module_stack"] = {name: (name, "torch.nn.Module")}
