"""The names by which users pick parts of a model."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from torch.fx import Node

from rushlight.errors import RushlightError
from rushlight.graph.origins import origin_of


def layer_names(nodes: Iterable[Node]) -> dict[Node, str]:
    """The layer of each call. A call made directly by a container also gets its node's name."""
    paths = {node: origin_of(node).layer for node in nodes if node.op == "call_function"}
    parents = {"", *(parent for path in paths.values() for parent in prefixes_of(path)[:-1])}
    return {
        node: f"{path}.{node.name}".lstrip(".") if path in parents else path
        for node, path in paths.items()
    }


def prefixes_of(name: str) -> list[str]:
    """For example `blocks`, `blocks.0` and `blocks.0.conv`."""
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def check_layers(given: Collection[str], names: Iterable[str]) -> None:
    known = list(dict.fromkeys(parent for name in names for parent in prefixes_of(name) if parent))
    for name in given:
        if name not in known:
            near = get_close_matches(str(name), known, 5, 0.5)
            near += [each for each in known if each.endswith(f".{name}") and each not in near][:5]
            raise RushlightError(
                f"keep_float names {name!r}, and the model has no such layer. "
                f"{'The nearest are' if near else 'Its first layers are'}: "
                f"{', '.join(near or known[:10])}."
            )
