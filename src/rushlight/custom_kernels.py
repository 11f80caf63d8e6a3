"""Binds a custom operator to a C function of the user's."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rushlight.c.backend import UserCode
from rushlight.errors import RushlightError, checked_path

PathName = str | os.PathLike[str]
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_HEADER_SUFFIXES = (".h", ".inc", ".inl")


@dataclass(frozen=True)
class CKernel:
    """`op` is a `torch.library` operator, and `symbol` the C function that computes it.

    docs/c-api.md gives the function's signature. `sources`, the headers beside them and those under
    `include_dirs` are copied into the compiled model.
    """

    op: Any
    symbol: str
    sources: Sequence[PathName] = ()
    include_dirs: Sequence[PathName] = ()


def gather_user_code(kernels: Sequence[CKernel]) -> UserCode:
    if not isinstance(kernels, Sequence):
        raise RushlightError(f"kernels must be a list of CKernel, and is {kernels!r}.")
    for kernel in kernels:
        if not isinstance(kernel, CKernel):
            raise RushlightError(f"kernels must be a list of CKernel, and holds {kernel!r}.")
        if not isinstance(symbol := kernel.symbol, str) or not _IDENTIFIER.fullmatch(symbol):
            raise RushlightError(f"The symbol {symbol!r} is not a C identifier.")
    sources = _paths([kernel.sources for kernel in kernels])
    includes = _paths([kernel.include_dirs for kernel in kernels])
    for path in (*sources, *includes):
        if not (path.is_file() if path in sources else path.is_dir()):
            raise RushlightError(f"A CKernel names {path}, which does not exist.")
    if not sources and not includes:
        return UserCode()
    headers = [path for folder in includes for path in folder.rglob("*")]
    headers += [path for source in sources for path in source.parent.iterdir()]
    chosen = {*sources, *(p for p in headers if p.suffix in _HEADER_SUFFIXES and p.is_file())}
    # The files keep their places relative to each other, so that their includes still work.
    root = os.path.commonpath([*includes, *(source.parent for source in sources)])

    def inside(path: Path) -> str:
        return Path("kernels", path.relative_to(root)).as_posix()

    files = {inside(path): path.read_bytes() for path in sorted(chosen)}
    return UserCode(files, tuple(map(inside, sources)), tuple(map(inside, includes)))


def _paths(groups: Sequence[Sequence[PathName]]) -> list[Path]:
    listed = (g if isinstance(g, Iterable) and not isinstance(g, str) else [g] for g in groups)
    paths = (checked_path(path, "CKernel") for group in listed for path in group)
    return list(dict.fromkeys(path.resolve() for path in paths))
