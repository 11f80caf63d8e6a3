"""How a program was imported from a file, so that it can be run as that file is."""

import json
from collections.abc import Mapping
from typing import Any

from torch.export import Dim, ExportedProgram

from rushlight.graph.torch_internals import root_of

_RECORD = "rushlight.import"
_ROUNDS_TWICE = "rushlight.rounds_twice"


def note_options(program: ExportedProgram, options: Mapping[str, Any], twice: bool) -> None:
    """Records the options, and whether it rounds twice, where `torch.export.save` keeps them."""

    def plain(value: Any) -> Any:
        return {"Dim": root_of(value)} if isinstance(value, Dim) else value.tolist()

    meta = program.graph_module.meta
    notes = {_RECORD: json.dumps(options, default=plain), _ROUNDS_TWICE: twice}
    meta["custom"] = {**meta.get("custom", {}), **notes}


def rounds_twice(program: ExportedProgram) -> bool:
    """Whether its int8 convolutions round as TensorFlow Lite's do."""
    return bool(program.graph_module.meta.get("custom", {}).get(_ROUNDS_TWICE))


def options_text(program: ExportedProgram) -> str | None:
    text: str | None = program.graph_module.meta.get("custom", {}).get(_RECORD)
    return text


def options_from(text: str | None) -> dict[str, Any]:
    """The keywords of `import_model`, from the JSON that `options_text` gives."""

    def revived(record: dict[str, Any]) -> Any:
        if record.keys() != {"Dim"}:
            return record
        name, low, high, factor, offset = record["Dim"]
        root = Dim(name, min=low, max=high)
        return root if (factor, offset) == (1, 0) else factor * root + offset

    options: dict[str, Any] = json.loads(text or "{}", object_hook=revived)
    return options
