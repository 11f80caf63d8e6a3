"""How a program was imported from a file, which `verify` needs to run that file alike."""

from collections.abc import Mapping, MutableMapping
from typing import Any

_RECORD = "rushlight.import"


def note_options(meta: MutableMapping[str, Any], state: Mapping[str, str], constants: Any) -> None:
    """As plain data under `custom`, which a saved program keeps."""
    record = {"state": dict(state), "constants": dict(constants)}
    meta["custom"] = {**meta.get("custom", {}), _RECORD: record}


def options_in(meta: Mapping[str, Any]) -> dict[str, Any] | None:
    """`state` and `constants` as `import_model` takes them, if the program came from it."""
    record: dict[str, Any] | None = meta.get("custom", {}).get(_RECORD)
    return record
