"""Loads a .pt2 file without running anything that it holds.

`torch.export.load` unpickles arbitrary objects, evaluates shape expressions as Python, and loads
any native code in the archive. Here each of those is checked or left out first.

Torch 2.7 wrote a plain zip file, and 2.8 today's container. Both pickled the weights, which are
read with torch's unpickler for tensors only.
"""

import io
import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader

from rushlight.errors import RushlightError
from rushlight.graph.quiet import first_line
from rushlight.graph.torch_internals import (
    archive_versions,
    deserialize_program,
    read_tensor_records,
    register_quantized_operators,
)

LARGEST_ARCHIVE_BYTES = 64 << 30
LARGEST_RECORD_BYTES = 1 << 30
"""Of any record that does not hold tensors."""
DEEPEST_NESTING = 32

_NOT_PT2 = "is not a .pt2 file. Write one with torch.export.save"
_NAME = r"\w*"
_PATH = r"[^'\"\\\n\r]*"
_INERT = {
    **dict.fromkeys(("name", "as_name", "forward_arg_names", "user_input_name"), _NAME),
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name", "fqn"), _PATH),
    "expr_str": r"(?:Symbol\('[a-z]+\d+'|Float\('[-+.e\d]+'|[A-Z][A-Za-z]*(?=\()|[a-z]+\d+\b"
    r"|[a-z]+=(?=True|False|\d)|True|False|true|false|\d+(?:\.\d+)?|[-+*/%<>=!&|~(), ])*+",
    **dict.fromkeys(("in_spec", "out_spec"), r"(?s)(?!.*(?:default_factory_module|__enum__)).*"),
}
"""Fields that torch pastes into Python source or imports from, with the text that is harmless."""


def load_program(path: str | os.PathLike[str], *, trust: bool = False) -> ExportedProgram:
    """The program in a .pt2 file. Any fault is one line that names the file."""
    try:
        with Path(path).open("rb") as file:
            return _read(file, trust)
    except RushlightError as error:
        problem = str(error)
    except OSError as error:
        problem = f"cannot be read: {(error.strerror or first_line(error)).lower()}"
    except RecursionError:
        problem = f"is nested beyond the limit of {DEEPEST_NESTING} levels"
    except Exception as error:
        problem = f"is damaged: {first_line(error)[:200]}"
    raise RushlightError(f"{os.fspath(path)} {problem}")


@dataclass(frozen=True)
class _Layout:
    """Where one version of the format keeps the parts of a program."""

    description: str
    examples: str
    weights: str
    constants: str
    """This and `weights` name pickles, which torch 2.9 replaced with one record for each tensor."""


_TORCH_2_7 = _Layout(
    "serialized_exported_program.json",
    "serialized_example_inputs.pt",
    "serialized_state_dict.pt",
    "serialized_constants.pt",
)


def _read(file: io.BufferedReader, trust: bool) -> ExportedProgram:
    with _open_zip(file) as container:
        _check_sizes(container.infolist())
        _check_checksums(container)
        if _TORCH_2_7.description in (records := container.namelist()):
            return _read_program(container.read, _TORCH_2_7, None, trust)
    if not any(record.endswith("/archive_format") for record in records):
        raise RushlightError(_NOT_PT2)
    file.seek(0)
    archive = PT2ArchiveReader(file)
    records = archive.get_file_names()
    _check_version(archive.archive_version(), archive_versions()[0])
    names = [
        match[1] for record in records if (match := re.fullmatch(r"models/(.*)\.json", record))
    ]
    if "model" not in names and len(names) != 1:
        raise RushlightError(f"holds {len(names)} exported programs, where one is needed")
    name = "model" if "model" in names else names[0]
    pickles = [f"data/{folder}/{name}.pt" for folder in ("sample_inputs", "weights", "constants")]
    layout = _Layout(f"models/{name}.json", *pickles)
    if layout.weights in records or layout.constants in records:
        return _read_program(archive.read_bytes, layout, None, trust)
    if not trust:
        _refuse_pickled_records(archive, name)
    return _read_program(archive.read_bytes, layout, read_tensor_records(archive, name), trust)


def _read_program(
    read: Callable[[str], bytes], layout: _Layout, tensors: list[Any] | None, trust: bool
) -> ExportedProgram:
    """`tensors` are the weights and the constants, unless the archive has those as pickles."""
    text = read(layout.description)
    description = json.loads(text)
    _check_version(description["schema_version"]["major"], archive_versions()[1])
    _check_nesting(description)
    if not trust:
        _refuse_python_source(description)
    _check_operators(description)
    weights, constants = tensors or [
        _unpickle(read(record), trust) for record in (layout.weights, layout.constants)
    ]
    return deserialize_program(text, weights, constants, _example_inputs(read, layout))


def _open_zip(file: io.BufferedReader) -> zipfile.ZipFile:
    start = file.read(4)
    if not start:
        raise RushlightError("is empty")
    if not zipfile.is_zipfile(file):
        is_truncated = start == b"PK\x03\x04"
        raise RushlightError("is truncated. Copy or save it again" if is_truncated else _NOT_PT2)
    return zipfile.ZipFile(file)


def _check_checksums(container: zipfile.ZipFile) -> None:
    """Torch's own reader skips them, and would give damaged weights without a word."""
    for record in container.infolist():
        if record.CRC:  # it is zero if torch was told not to compute any
            try:
                with container.open(record) as stream:
                    while stream.read(1 << 22):
                        pass
            except zipfile.BadZipFile:
                raise RushlightError(
                    f"is damaged: {record.filename!r} fails its checksum. Copy or save it again"
                ) from None


def _check_sizes(records: list[zipfile.ZipInfo]) -> None:
    if sum(record.file_size for record in records) > LARGEST_ARCHIVE_BYTES:
        raise RushlightError(f"unpacks to more than the limit of {LARGEST_ARCHIVE_BYTES >> 30} GiB")
    for record in records:
        is_tensor = re.search(
            r"/data/\w+/((weight|tensor)_\d+|\w+\.pt)$|^serialized_\w+\.pt$", record.filename
        )
        if record.file_size > LARGEST_RECORD_BYTES and not is_tensor:
            limit = f"{LARGEST_RECORD_BYTES >> 30} GiB"
            raise RushlightError(f"holds {record.filename!r}, which is over the limit of {limit}")


def _check_nesting(tree: Any, depth: int = 0) -> None:
    if depth > DEEPEST_NESTING:
        raise RecursionError
    if isinstance(tree, list):
        for item in tree:
            _check_nesting(item, depth)
    elif isinstance(tree, dict):
        for name, item in tree.items():
            _check_nesting(item, depth + (name == "as_graph"))


def _check_version(found: int, supported: int) -> None:
    if found > supported:
        raise RushlightError(f"was saved by a newer torch than {torch.__version__}. Upgrade torch")
    if found < supported:
        raise RushlightError(f"is too old for torch {torch.__version__}. Export the model again")


def _refuse_pickled_records(archive: PT2ArchiveReader, name: str) -> None:
    for folder in ("weights", "constants"):
        payloads = json.loads(archive.read_bytes(f"data/{folder}/{name}_{folder}_config.json"))
        for target, payload in payloads["config"].items():
            if payload["use_pickle"] or not payload["path_name"].startswith(("weight_", "tensor_")):
                raise _needs_trust(f"the pickled object {target!r}")


def _refuse_python_source(description: Any) -> None:
    for key, text in _strings(description):
        if key in _INERT and not re.fullmatch(_INERT[key], text):
            raise _needs_trust(f"Python source or an import in its `{key}` field")


def _unpickle(data: bytes, trust: bool) -> Any:
    try:
        return torch.load(io.BytesIO(data), "cpu", weights_only=not trust) if data else {}
    except pickle.UnpicklingError:
        if trust:
            raise
        raise _needs_trust("pickled objects that are not plain tensors") from None


def _needs_trust(danger: str) -> RushlightError:
    return RushlightError(
        f"holds {danger}, so loading it could run any code. "
        "If you trust its author, pass --trust (trust=True in Python)"
    )


def _check_operators(description: Any) -> None:
    targets = {text for key, text in _strings(description) if key in ("target", "as_operator")}
    operators = sorted(text.split(".")[2:] for text in targets if text.startswith("torch.ops."))
    if any(namespace == "quantized_decomposed" for namespace, *_ in operators):
        register_quantized_operators()
    missing = [
        f"{namespace}::{name}"
        for namespace, name, *_ in operators
        if namespace != "higher_order" and not hasattr(getattr(torch.ops, namespace), name)
    ]
    if missing:
        raise RushlightError(
            f"calls operators that are not registered: {', '.join(missing)}. "
            "Import the code that defines them first, or upgrade torch"
        )


def _example_inputs(read: Callable[[str], bytes], layout: _Layout) -> Any:
    """The saved example inputs, or None if they cannot be read safely. A program can do without."""
    try:
        examples = _unpickle(read(layout.examples), trust=False)
    except Exception:
        return None
    return examples if isinstance(examples, tuple) else None


def _strings(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a JSON document, with the key that it stands under."""
    if isinstance(tree, str):
        yield key, tree
    elif isinstance(tree, list):
        for item in tree:
            yield from _strings(item, key)
    elif isinstance(tree, dict):
        for name, item in tree.items():
            yield from _strings(item, name)
