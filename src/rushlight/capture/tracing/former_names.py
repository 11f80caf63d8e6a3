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

    The number counts all constants in the order of first use. `names` gives each input's path.
    """
    specs, found = inputs_of(exported), dict[Node, tuple[str, str]]()
    for user in exported.graph.nodes:
        for node in user.all_input_nodes:
            if node not in specs or node in found or specs[node].kind is InputKind.USER_INPUT:
                continue
            path = names.get(specs[node].target or "", "")
            holder = snapshot.parents[path][0].holder if path in snapshot.parents else None
            is_attribute = isinstance(holder, torch.nn.Module)
            if is_attribute and path.rpartition(".")[2] not in vars(holder):
                continue  # a parameter or a buffer
            name = f"{origin_of(user).layer}.lifted_tensor_{len(found)}".lstrip(".")
            found[node] = "" if is_attribute else path, name
    return {path: name for path, name in found.values() if path}
