"""Notes on a program's state that its buffers' names do not tell. `torch.export.save` keeps them.

Methods share buffers by name, which is unsafe where rushlight made the buffer and chose its name.
"""

from collections.abc import Iterable

from torch.export import ExportedProgram

_STREAM = "rushlight.stream"
_KEEPERS = "rushlight.python_state"


def note_stream(program: ExportedProgram, network: str) -> None:
    """`network` is equal for streams whose states mean the same."""
    _note(program, _STREAM, network)


def stream_of(program: ExportedProgram) -> str | None:
    network: str | None = program.graph_module.meta.get("custom", {}).get(_STREAM)
    return network


def note_keepers(program: ExportedProgram, keepers: Iterable[str]) -> None:
    """Records the classes and globals whose flags, numbers or `None`s have become its buffers."""
    if names := sorted(keepers):
        _note(program, _KEEPERS, names)


def keepers_of(program: ExportedProgram) -> set[str]:
    return set(program.graph_module.meta.get("custom", {}).get(_KEEPERS, ()))


def _note(program: ExportedProgram, key: str, value: str | list[str]) -> None:
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), key: value}
