"""Notes on a program's state that its buffers' names do not tell. `torch.export.save` keeps them.

Methods share buffers by name, which is unsafe where rushlight made the buffer and chose its name.
"""

from typing import Any, TypedDict

from torch.export import ExportedProgram

_STREAM, _PYTHON = "rushlight.stream", "rushlight.python"


class Stream(TypedDict):
    network: str
    """A digest of what was streamed."""
    counted_frames: int
    """The frames in each step of its counters, or 0 if it has none."""


class PythonState(TypedDict):
    """What lay outside registered buffers. A keeper is the class or global that holds a value."""

    reached: list[str]
    """The keepers that the code can reach."""
    changed: dict[str, str]
    """The keeper of each value that a call changes, by the value's name."""
    buffers: list[str]
    """What the program has made of those values."""


def note_stream(program: ExportedProgram, stream: Stream) -> None:
    _note(program, _STREAM, stream)


def stream_of(program: ExportedProgram) -> Stream | None:
    stream: Stream | None = program.graph_module.meta.get("custom", {}).get(_STREAM)
    return stream


def note_python_state(program: ExportedProgram, state: PythonState) -> None:
    _note(program, _PYTHON, state)


def python_state_of(program: ExportedProgram) -> PythonState:
    nothing = PythonState(reached=[], changed={}, buffers=[])
    state: PythonState = program.graph_module.meta.get("custom", {}).get(_PYTHON, nothing)
    return state


def _note(program: ExportedProgram, key: str, value: Any) -> None:
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), key: value}
