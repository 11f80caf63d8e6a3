"""How a program was imported from a file, which `verify` needs to run that file alike."""

import json
from collections.abc import Mapping
from typing import Any

from torch.export import Dim, ExportedProgram

from rushlight.graph.torch_internals import root_of

_RECORD = "rushlight.import"


def note_options(program: ExportedProgram, options: Mapping[str, Any]) -> None:
    """As JSON under `custom`, which a saved program keeps."""

    def plain(value: Any) -> Any:
        return {"Dim": root_of(value)} if isinstance(value, Dim) else value.tolist()

    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), _RECORD: json.dumps(options, default=plain)}


def options_text(program: ExportedProgram) -> str | None:
    text: str | None = program.graph_module.meta.get("custom", {}).get(_RECORD)
    return text


def options_from(text: str | None) -> dict[str, Any]:
    """The keywords of `import_model`."""

    def revived(record: dict[str, Any]) -> Any:
        if record.keys() != {"Dim"}:
            return record
        name, low, high, factor, offset = record["Dim"]
        root = Dim(name, min=low, max=high)
        return root if (factor, offset) == (1, 0) else factor * root + offset

    options: dict[str, Any] = json.loads(text or "{}", object_hook=revived)
    return options
