"""The contents of a bundle's files: bytes, or a large file that is read in chunks."""

import hashlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO

from rushlight.bundle.manifest import Contents

_CHUNK_BYTES = 1 << 22


class OpenFile:
    """A large file on disk. It stays readable even after its path is given to another file."""

    def __init__(self, file: Path | IO[bytes]) -> None:
        self._file = file.open("rb") if isinstance(file, Path) else file
        self.size = os.fstat(self._file.fileno()).st_size
        weakref.finalize(self, self._file.close)

    def mapped(self, offset: int = 0, length: int = 0) -> mmap.mmap:
        """By default, all of it."""
        return mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)

    @cached_property
    def digest(self) -> str:
        return sha256_of(self)

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK_BYTES):
            # A map has no position in the file, which threads and forks would have to share.
            with self.mapped(offset, min(_CHUNK_BYTES, self.size - offset)) as chunk:
                yield chunk.read()


def chunks_of(contents: Contents) -> Iterable[bytes | memoryview]:
    return [contents] if isinstance(contents, bytes) else contents.chunks()


def bytes_of(contents: Contents) -> bytes:
    return b"".join(chunks_of(contents))


def sha256_of(contents: Contents) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(contents):
        digest.update(chunk)
    return digest.hexdigest()


def write_files(files: Mapping[str, Contents], folder: Path, *, sync: bool = False) -> None:
    """With `sync`, each file is on the disk before this returns, and so survives a power cut."""
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.writelines(chunks_of(contents))
            if sync:
                file.flush()
                os.fsync(file.fileno())
