"""The names that release 0.1.0 gave to state in helper objects and containers."""

from collections.abc import Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from rushlight.capture.heap.snapshots import Snapshot
from rushlight.graph.origins import origin_of
from rushlight.graph.signature import inputs_of


def former_names(
    exported: ExportedProgram, names: Mapping[str, str], snapshot: Snapshot
) -> dict[str, str]:
    """By path, the `lifted_tensor_N` that export calls a tensor which is no module's attribute.

    The number counts these and literal tensors, in the order of their first use. `names` gives the
    path of each input.
    """
    specs, found = inputs_of(exported), dict[Node, tuple[str, str]]()
    parents = ((snapshot.parents[path][0], tensor) for path, tensor in snapshot.tensors.items())
    named = {id(tensor) for record, tensor in parents if isinstance(record.holder, torch.nn.Module)}
    for user in exported.graph.nodes:
        for node in user.all_input_nodes:
            if node not in specs or node in found or specs[node].kind is InputKind.USER_INPUT:
                continue
            path = names.get(specs[node].target or "", "")
            if id(snapshot.tensors.get(path)) in named:
                continue
            name = f"{origin_of(user).layer}.lifted_tensor_{len(found)}".lstrip(".")
            found[node] = path, name
    return {path: name for path, name in found.values() if path}
