"""Saves a bundle as a folder, and opens one.

`manifest.json` lists each file with its SHA-256. That is how `save` knows which files are its own.

Saving over a folder is a transaction. The new files are written to `.rushlight-save/new`. Then the
old files move to `.rushlight-save/old`, manifest first, and the new ones move in, manifest last. So
a folder without a manifest was interrupted: `load` reads the old model, and `save` puts it back.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from filelock import FileLock
from platformdirs import user_state_path

from rushlight.bundle.contents import OpenFile, bytes_of, sha256_of, write_files
from rushlight.bundle.manifest import FORMAT_VERSION, Bundle, Contents, Manifest
from rushlight.errors import RushlightError, reporting_os_errors

MANIFEST = "manifest.json"
LARGEST_MANIFEST_BYTES = 256 << 20
_LARGEST_FILE_IN_MEMORY = 64 << 20
_STAGING = ".rushlight-save"


def save(bundle: Bundle, folder: Path) -> None:
    """Whether this fails or is killed, the folder holds the old model or the new one."""
    digests = {name: sha256_of(contents) for name, contents in bundle.files.items()}
    record = {"rushlight_format": FORMAT_VERSION, "files": digests, **bundle.manifest.to_json()}
    record["checksum"] = _checksum(record)
    files = {**bundle.files, MANIFEST: json.dumps(record, indent=1).encode() + b"\n"}
    with reporting_os_errors(f"Cannot save to {folder}"):
        if folder.is_dir():
            with _locked(folder):
                _replace_files(files, folder)
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rushlight-", dir=folder.parent) as staging:
            write_files(files, Path(staging, "whole"), sync=True)
            Path(staging, "whole").rename(folder)


def _replace_files(files: Mapping[str, Contents], folder: Path) -> None:
    old, new = folder / _STAGING / "old", folder / _STAGING / "new"
    _clean_up(folder)
    own = _unchanged_files(folder / MANIFEST, folder)
    own = [MANIFEST, *own] if own is not None else []
    for name in files:
        if os.path.lexists(folder / name) and name not in own:
            raise RushlightError(
                f"Saving would overwrite {folder / name}, which rushlight did not write or "
                "which was changed since. Move it, or save to another folder."
            )
    try:
        write_files(files, new, sync=True)
        for name in own:
            _move(folder / name, old / name)
        for name in files:
            _move(new / name, folder / name)
    finally:
        _clean_up(folder)


def _clean_up(folder: Path) -> None:
    """Undoes the moves of a save that did not finish, and removes what any save has staged."""
    old, new = folder / _STAGING / "old", folder / _STAGING / "new"
    if not (folder / _STAGING).exists():
        return
    if not (folder / MANIFEST).exists():
        for name in _unchanged_files(new / MANIFEST, folder) or []:
            if not (new / name).exists():
                _move(folder / name, new / name)
        moved = _unchanged_files(old / MANIFEST, old)
        for name in [*moved, MANIFEST] if moved is not None else []:
            if not os.path.lexists(folder / name):
                _move(old / name, folder / name)
    shutil.rmtree(folder / _STAGING)


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)


def _unchanged_files(manifest: Path, folder: Path) -> list[str] | None:
    """The files in `folder` that are as a manifest lists them. None if that cannot be read."""
    try:
        listed = _Record.read(manifest).digests
    except RushlightError:
        return None
    present = (name for name in listed if (folder / name).is_file())
    return [name for name in present if OpenFile(folder / name).digest == listed[name]]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Takes one of 256 locks in the user's home, so that none is left in the model's folder."""
    name = f"{os.stat(folder).st_ino % 256}.lock"
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a home may be read-only, or have no locks
            held.enter_context(FileLock(user_state_path("rushlight") / "locks" / name))
        yield


def load(folder: Path) -> Bundle:
    with reporting_os_errors(f"{folder} is not a saved model"), _locked(folder):
        old = folder / _STAGING / "old"
        is_interrupted = not (folder / MANIFEST).exists()

        def path_of(name: str) -> Path:
            return old / name if is_interrupted and (old / name).exists() else folder / name

        record = _Record.read(path_of(MANIFEST))
        manifest = record.manifest()
        files = {
            name: _read(path_of(name), digest, is_mapped=name == manifest.weights_file)
            for name, digest in record.digests.items()
        }
    needed = {*manifest.sources, manifest.weights_file, *(f.path for f in manifest.tosa_files)}
    needed |= {library.path for library in manifest.libraries}
    if missing := needed - {None, *files}:
        raise RushlightError(f"{record.path} is damaged: it does not list {missing.pop()}.")
    return Bundle(manifest, files)


def saved_files(folder: Path) -> list[Path]:
    """The files that belong to the model in a folder."""
    manifest = folder / MANIFEST
    names = _Record.read(manifest).digests if manifest.exists() else []
    return [manifest, *(folder / name for name in names)]


def _read(path: Path, digest: str, is_mapped: bool) -> Contents:
    with reporting_os_errors(f"Cannot read {path}"):
        file = OpenFile(path)
        contents = file if is_mapped or file.size > _LARGEST_FILE_IN_MEMORY else bytes_of(file)
        if sha256_of(contents) != digest:
            raise RushlightError(
                f"{path} is truncated or was changed after it was saved. "
                "Compile and save the model again."
            )
    return contents


@dataclass(frozen=True)
class _Record:
    """What `manifest.json` holds: the digests of the files, and the fields of the manifest."""

    path: Path
    digests: dict[str, str]
    fields: dict[str, Any]
    is_intact: bool

    @staticmethod
    def read(path: Path) -> "_Record":
        with reporting_os_errors(f"{path.parent} is not a saved model: cannot read {MANIFEST}"):
            if path.stat().st_size > LARGEST_MANIFEST_BYTES:
                raise RushlightError(
                    f"{path} is over the limit of {LARGEST_MANIFEST_BYTES:,} bytes."
                )
            text = path.read_bytes()
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            raise RushlightError(f"{path} is empty, truncated or not JSON.") from None
        version = fields.get("rushlight_format") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise RushlightError(f"{path} was not written by rushlight.")
        if version > FORMAT_VERSION:
            raise RushlightError(
                f"{path} has format {version}, and this rushlight reads up to {FORMAT_VERSION}. "
                "Upgrade rushlight."
            )
        checksum = fields.pop("checksum", None)  # release 0.1.0 wrote none
        is_intact = checksum in (None, _checksum(fields))
        del fields["rushlight_format"]
        digests = fields.pop("files", None)
        if not isinstance(digests, dict) or not all(map(_stays_inside, digests)):
            raise RushlightError(f"{path} is damaged: its list of files is not valid.")
        return _Record(path, digests, fields, is_intact)

    def manifest(self) -> Manifest:
        if not self.is_intact:  # a wrong size or offset would make the C write out of bounds
            raise RushlightError(
                f"{self.path} is damaged or was changed after it was saved. "
                "Compile and save the model again."
            )
        try:
            return Manifest.from_json(self.fields)
        except (msgspec.ValidationError, RecursionError) as error:
            raise RushlightError(f"{self.path} is damaged: {error}.") from None


def _checksum(record: dict[str, Any]) -> str:
    return sha256_of(json.dumps(record, sort_keys=True).encode())


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return (
        bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name
    )
