"""Edits a functional program, inside its regions too."""

import re
from itertools import count
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Graph, Node

from rushlight.graph.dead_code import remove_dead_code
from rushlight.graph.operators import CAPTURED_AT, modules_in, nodes_in_order, regions_of
from rushlight.graph.origins import copy_origin
from rushlight.graph.signature import destinations, inputs_of, rebuild_signature
from rushlight.graph.torch_internals import reserve_names, update_program
from rushlight.graph.values import fake_mode_of, set_value

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class ProgramEditor:
    """Adds weights and calls to a program, which is valid again once `finish` has run."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self._mode = fake_mode_of(program.graph)
        self._specs = inputs_of(program)
        self._written = set(destinations(program).values())
        self._tensors = dict(program.state_dict)
        calls = [n for n in nodes_in_order(program.graph_module) if n.target in CAPTURED_AT]
        self._callers = {region.graph: call for call in calls for region in regions_of(call)}
        for module in modules_in(program.graph_module):
            reserve_names(module.graph)

    def name_of(self, node: Node) -> str:
        """The name in PyTorch of a parameter or buffer, and otherwise the node's own."""
        return (self._specs[node].target if node in self._specs else None) or node.name

    def add_weight(self, name: str, data: torch.Tensor) -> Node:
        taken = {*self._tensors, *self.program.constants}
        name = next(n for k in count() if (n := f"{name}_{k}" if k else name) not in taken)
        kind = InputKind.PARAMETER if isinstance(data, torch.nn.Parameter) else InputKind.BUFFER
        graph, leading = self.program.graph, (InputKind.TOKEN, InputKind.PARAMETER, kind)
        following = next(
            node
            for node in graph.nodes
            if node not in self._specs or self._specs[node].kind not in leading
        )
        with graph.inserting_before(following):
            node = _placeholder(graph, "b_" + re.sub(r"\W", "_", name.lower()))
        self._tensors[name] = data = data.contiguous()
        set_value(node, self._mode.from_tensor(data, static_shapes=True))
        self._specs[node] = InputSpec(kind, TensorArgument(node.name), name, True)
        return node

    def call_after(self, place: Node, like: Node, target: Any, *args: Any) -> Node:
        """Inserts a call after `place`, with the source location of `like`."""
        while place.op == "placeholder" and place.next.op == "placeholder":
            place = place.next
        with place.graph.inserting_after(place):
            node: Node = place.graph.call_function(target, args)
        copy_origin(like, node)
        values = [each.meta["val"] if isinstance(each, Node) else each for each in args]
        with self._mode:
            set_value(node, target(*values))
        return node

    def capture_into(self, node: Node, graph: Graph) -> Node:
        """Passes a node of the top-level graph into a region, and returns its placeholder there."""
        if node.graph is graph:
            return node
        call = self._callers[graph]
        at = CAPTURED_AT[call.target]
        call.update_arg(at, (*list[Any](call.args)[at], self.capture_into(node, call.graph)))
        for region in regions_of(call):
            first = next(each for each in region.graph.nodes if each.op != "placeholder")
            with region.graph.inserting_before(first):
                set_value(_placeholder(region.graph, node.name), node.meta["val"])
        last: Node = graph.find_nodes(op="placeholder")[-1]
        return last

    def finish(self) -> ExportedProgram:
        """Drops the weights and the operands of regions that nothing reads any more."""
        program = self.program
        for module in modules_in(program.graph_module):
            for node in module.graph.nodes:
                if node.target in CAPTURED_AT:
                    _drop_unused_operands(node)
            remove_dead_code(module)
        constants = dict(program.constants)
        state = {id(self._tensors.get(self.name_of(node), node)) for node in self._written}
        for node, spec in list(self._specs.items()):
            tied = id(self._tensors.get(self.name_of(node))) in state
            if spec.kind in _STORED and not (node.users or node in self._written or tied):
                program.graph.erase_node(node)
                self._tensors.pop(str(spec.target), None)
                constants.pop(str(spec.target), None)
        specs = [self._specs[node] for node in program.graph.find_nodes(op="placeholder")]
        signature = ExportGraphSignature(specs, program.graph_signature.output_specs)
        update_program(
            program, graph_signature=signature, state_dict=self._tensors, constants=constants
        )
        return rebuild_signature(program)


def _placeholder(graph: Graph, name: str) -> Node:
    node: Node = graph.placeholder(name)
    node.target = node.name
    return node


def _drop_unused_operands(call: Node) -> None:
    at = CAPTURED_AT[call.target]
    operands = list(list[Any](call.args)[at])
    inner = [region.graph.find_nodes(op="placeholder") for region in regions_of(call)]
    kept = []
    for place, operand in enumerate(operands, -len(operands)):
        if any(nodes[place].users for nodes in inner):
            kept.append(operand)
        else:
            for nodes in inner:
                nodes[place].graph.erase_node(nodes[place])
    call.update_arg(at, tuple(kept))
