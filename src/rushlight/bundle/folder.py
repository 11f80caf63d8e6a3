"""Saves a bundle as a folder, and opens one.

`manifest.json` lists each file with its SHA-256. That is how `save` knows which files are its own.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from rushlight.bundle.encoding import decode, encode
from rushlight.bundle.manifest import FORMAT_VERSION, Bundle, Contents, Manifest
from rushlight.errors import RushlightError

MANIFEST = "manifest.json"
LARGEST_MANIFEST_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 22
_LARGEST_FILE_IN_MEMORY = 64 << 20


class OpenFile:
    """A large file on disk. It stays readable here even after its path is given to another."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self.descriptor).st_size

    def __del__(self) -> None:
        if hasattr(self, "descriptor"):
            os.close(self.descriptor)

    @cached_property
    def digest(self) -> str:
        return digest_of_chunks(self)

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK_BYTES):
            yield os.pread(self.descriptor, _CHUNK_BYTES, offset)


def digest_of_chunks(contents: Contents) -> str:
    digest = hashlib.sha256()
    for chunk in [contents] if isinstance(contents, bytes) else contents.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def write_files(files: Mapping[str, Contents], folder: Path) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.writelines([contents] if isinstance(contents, bytes) else contents.chunks())


def save(bundle: Bundle, folder: Path) -> None:
    """Writes everything aside first, so that a failure leaves the folder as it was."""
    digests = {name: digest_of_chunks(contents) for name, contents in bundle.files.items()}
    record = {"rushlight_format": FORMAT_VERSION, "files": digests, **encode(bundle.manifest)}
    files = {**bundle.files, MANIFEST: json.dumps(record, indent=1).encode() + b"\n"}
    try:
        own = _own_files(folder)
        for name in files:
            if os.path.lexists(folder / name) and name not in own:
                raise RushlightError(
                    f"Saving would overwrite {folder / name}, which rushlight did not write or "
                    "which was changed since. Move it, or save to another folder."
                )
        if folder.is_dir():
            _replace_files(files, own, folder)
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rushlight-", dir=folder.parent) as aside:
            write_files(files, Path(aside, "new"))
            Path(aside, "new").rename(folder)
    except OSError as error:
        raise RushlightError(f"Cannot save to {folder}: {error.strerror or error}.") from None


def _replace_files(files: Mapping[str, Contents], own: set[str], folder: Path) -> None:
    """Moves the manifest last, and puts the old files back if any move fails."""
    aside = Path(tempfile.mkdtemp(prefix=".rushlight-", dir=folder))
    moves = [(folder / name, aside / "old" / name) for name in sorted(own, key=MANIFEST.__ne__)]
    moves += [(aside / "new" / name, folder / name) for name in files]
    done: list[tuple[Path, Path]] = []
    try:
        write_files(files, aside / "new")
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            done.append((source.rename(destination), source))
    except BaseException:
        for source, destination in reversed(done):
            source.rename(destination)
        shutil.rmtree(aside)
        raise
    shutil.rmtree(aside)


def _own_files(folder: Path) -> set[str]:
    """The files of an earlier save that are still as it left them."""
    try:
        listed = _Record.read(folder).digests
    except RushlightError:
        return set()
    present = (name for name in listed if (folder / name).is_file())
    return {MANIFEST, *(n for n in present if OpenFile(folder / n).digest == listed[n])}


def load(folder: Path) -> Bundle:
    record = _Record.read(folder)
    try:
        manifest = decode(Manifest, record.fields)
    except (TypeError, RecursionError) as error:
        raise RushlightError(f"{folder / MANIFEST} is damaged: {error}.") from None
    files: dict[str, Contents] = {}
    for name, digest in record.digests.items():
        try:
            opened = OpenFile(folder / name)
            small = opened.size <= _LARGEST_FILE_IN_MEMORY and name != manifest.weights_file
            files[name] = b"".join(opened.chunks()) if small else opened
        except OSError as error:
            raise RushlightError(f"Cannot read {folder / name}: {error.strerror}.") from None
        if digest_of_chunks(files[name]) != digest:
            raise RushlightError(
                f"{folder / name} is truncated or was changed after it was saved. "
                "Compile and save the model again."
            )
    if missing := {*manifest.sources, manifest.weights_file} - {None, *files}:
        raise RushlightError(f"{folder / MANIFEST} is damaged: it does not list {missing.pop()}.")
    return Bundle(manifest, files)


@dataclass(frozen=True)
class _Record:
    digests: dict[str, str]
    fields: dict[str, Any]

    @staticmethod
    def read(folder: Path) -> "_Record":
        path = folder / MANIFEST
        try:
            if path.stat().st_size > LARGEST_MANIFEST_BYTES:
                raise RushlightError(
                    f"{path} is over the limit of {LARGEST_MANIFEST_BYTES:,} bytes."
                )
            fields = json.loads(path.read_bytes())
        except OSError as error:
            message = f"{folder} is not a saved model: cannot read {MANIFEST} ({error.strerror})."
            raise RushlightError(message) from None
        except (ValueError, RecursionError):
            raise RushlightError(f"{path} is empty, truncated or not JSON.") from None
        version = fields.pop("rushlight_format", None) if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise RushlightError(f"{path} was not written by rushlight.")
        if version > FORMAT_VERSION:
            raise RushlightError(
                f"{path} has format {version}, and this rushlight reads up to {FORMAT_VERSION}. "
                "Upgrade rushlight."
            )
        digests = fields.pop("files", None)
        if not isinstance(digests, dict) or not all(map(_stays_inside, digests)):
            raise RushlightError(f"{path} is damaged: its list of files is not valid.")
        return _Record(digests, fields)


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return (
        bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name
    )
