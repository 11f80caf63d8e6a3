"""Gives layer names back to the nodes of branches and loop bodies, where export drops them."""

from collections.abc import Mapping

from torch.export import ExportedProgram
from torch.fx import Graph, Node

from rushlight.graph.operators import regions_of
from rushlight.graph.origins import origin_of


def name_layers_in_regions(program: ExportedProgram) -> None:
    """A node that reads a layer's parameter is taken to belong to that layer."""
    parameters = program.graph_signature.inputs_to_parameters
    inputs = program.graph.find_nodes(op="placeholder")
    owners = {n: parameters[n.name].rpartition(".")[0] for n in inputs if n.name in parameters}
    _name_regions(program.graph, {node: layer for node, layer in owners.items() if layer})


def _name_regions(graph: Graph, owners: Mapping[Node, str]) -> None:
    for call in graph.nodes:
        for region in regions_of(call):
            captured = call.args[-1] if isinstance(call.args[-1], tuple | list) else ()
            inputs = region.graph.find_nodes(op="placeholder")
            pairs = zip(reversed(inputs), reversed(captured), strict=False)
            inner = {own: owners[outer] for own, outer in pairs if outer in owners}
            for parameter, layer in inner.items():
                for reader in parameter.users:
                    if not regions_of(reader) and layer.startswith(origin_of(reader).layer):
                        outer = reader.meta.get("nn_module_stack") or {}
                        reader.meta["nn_module_stack"] = {
                            **outer,
                            layer: (layer, "torch.nn.Module"),
                        }
            _name_regions(region.graph, inner)
