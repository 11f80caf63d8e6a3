"""Calls and results as NumPy files: an array for each tensor, with the calls along a first axis."""

import zipfile
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from rushlight.cli.audio import read_audio, recordings_in
from rushlight.cli.output import replacing
from rushlight.errors import RushlightError
from rushlight.ir.interface import Port, Signature
from rushlight.ir.types import Array, Shape
from rushlight.runtime.arguments import assemble

LARGEST_ARRAY_BYTES = 4 << 30
MOST_CALLS = 10_000_000
_READERS = {
    ".csv": ("numpy", "numpy.loadtxt({}, delimiter=',')"),
    ".txt .tsv": ("numpy", "numpy.loadtxt({})"),
    ".json": ("json", "json.load(open({}))"),
    ".pt .pth": ("torch", "torch.load({}).numpy()"),
    ".flac .ogg .mp3 .aiff": ("soundfile", "soundfile.read({})[0]"),
    ".png .jpg .jpeg .bmp .webp": ("PIL.Image", "numpy.array(PIL.Image.open({}){pixels}"),
}
"""By the endings of other kinds of file: a module, and an expression that reads one."""


def read_calls(
    path: Path, signature: Signature, sample_rate: int | None = None
) -> list[tuple[Any, ...]]:
    """Reads calls without unpickling. Any numeric type or layout will do if the values fit."""
    ports = signature.tensor_inputs
    try:
        shapes = [f"{port.name}_shape" for port in ports if port.lengths]
        if recordings := recordings_in(path):
            arrays = read_audio(recordings, ports, sample_rate)
        else:
            _require_numpy(path, ports)
            arrays = _read_arrays(path, [port.name for port in ports], shapes)
    except OSError as error:
        raise RushlightError(
            f"Cannot read {error.filename or path}: {error.strerror or error}."
        ) from None
    except (RushlightError, MemoryError):
        raise
    except Exception:  # zipfile, its decompressors and NumPy each have errors of their own
        raise RushlightError(f"{path} is truncated or damaged.") from None
    columns = [_by_call(path, port, arrays) for port in ports]
    counts = {port.name: len(column) for port, column in zip(ports, columns, strict=True)}
    if len(set(counts.values())) > 1:
        raise RushlightError(f"{path}: the inputs hold different numbers of calls: {counts}.")
    count = max(counts.values(), default=0)
    if not 0 < count <= MOST_CALLS:
        raise RushlightError(
            f"{path} holds {count:,} calls, and from 1 to {MOST_CALLS:,} are needed."
        )
    rows = ((np.asarray(column[number]) for column in columns) for number in range(count))
    return [tuple(assemble(signature.arguments, row).values()) for row in rows]


def _require_numpy(path: Path, ports: Sequence[Port]) -> None:
    """For a file of another kind, the error has a line of Python that makes calls from it."""
    if path.is_dir() or path.suffix.lower() in (".npy", ".npz"):
        return
    with path.open("rb") as file:
        is_numpy = file.read(len(npy.MAGIC_PREFIX)).startswith((npy.MAGIC_PREFIX, b"PK"))
    if is_numpy and path.suffix.lower() not in (".pt", ".pth"):  # which are zip files too
        return
    found = (each for suffixes, each in _READERS.items() if path.suffix.lower() in suffixes.split())
    module, reader = next(found, ("numpy", "numpy.fromfile({}, 'float32')"))
    read = reader.format(repr(str(path)), pixels=_pixels(ports[0].shape if ports else ()))
    arrays = ", ".join(
        f"{port.name}=numpy.reshape({read if len(ports) == 1 else '...'}, {(-1, *port.shape)})"
        for port in ports
    )
    raise RushlightError(
        f"{path} is not a .npz, .npy or .wav file. Make calls from it, prepared as in training, "
        f"with: import {', '.join(dict.fromkeys(['numpy', module]))}; "
        f"numpy.savez('calls.npz', {arrays})"
    )


def _pixels(shape: Shape) -> str:
    """The rest of the expression that gives an image the colours, size and order of this shape."""
    *_, first, second, third = 1, 1, 1, *shape
    is_planar = third not in (1, 3)
    channels, height, width = (first, second, third) if is_planar else (third, first, second)
    sized = f".convert({'RGB' if channels == 3 else 'L'!r}).resize({(width, height)}))"
    return sized + ".transpose(2, 0, 1)" * (is_planar and channels == 3) + " / 255"


def _by_call(path: Path, port: Port, arrays: Mapping[str, Array]) -> Any:
    """Each call's tensor, cut to its own shape if the file gives those."""
    padded = _converted(path, port, arrays[port.name])
    if not port.lengths or (shapes := arrays.get(f"{port.name}_shape")) is None:
        return padded
    fits = shapes.shape == (len(padded), len(port.shape)) and shapes.dtype.kind in "iu"
    if not fits or (shapes < 0).any() or (shapes > padded.shape[1:]).any():
        raise RushlightError(
            f"{path}: {port.name}_shape must hold a row of integers for each call, which give a "
            f"shape within {list(padded.shape[1:])}."
        )
    return [x[tuple(map(slice, shape))] for x, shape in zip(padded, shapes, strict=True)]


def stacked(port: Port, tensors: Sequence[Array]) -> dict[str, Array]:
    """The arrays of a file for one tensor of each call. Those that vary are padded with zeros."""
    if not port.lengths:
        return {port.name: np.stack(tensors)}
    shapes = np.array([tensor.shape for tensor in tensors])
    missing = (np.stack([0 * shape, shapes.max(0) - shape], 1) for shape in shapes)
    return {port.name: np.stack([*map(np.pad, tensors, missing)]), f"{port.name}_shape": shapes}


def _read_arrays(path: Path, names: list[str], optional: list[str]) -> dict[str, Array]:
    def chosen(found: Mapping[str, Any]) -> dict[str, Any]:
        if len(names) == 1 and list(found) == ["arr_0"]:  # as `numpy.savez(path, x)` names it
            return {names[0]: found["arr_0"]}
        if not found.keys() >= set(names):
            held = ", ".join(list(found)[:20]) or "nothing"
            raise RushlightError(f"{path} holds {held}, and the inputs are: {', '.join(names)}.")
        return {name: found[name] for name in (*names, *optional) if name in found}

    arrays = {}
    if path.is_dir():
        found = {
            file.stem: file for file in sorted(path.iterdir()) if file.suffix.lower() == ".npy"
        }
        for name, file in chosen(found).items():
            with file.open("rb") as stream:
                arrays[name] = _read_array(stream, str(file), file.stat().st_size)
        return arrays
    with path.open("rb") as stream:
        is_archive = stream.read(2) == b"PK"
        stream.seek(0)
        if not is_archive:
            array = _read_array(stream, str(path), path.stat().st_size)
            if len(names) != 1:
                raise RushlightError(
                    f"{path} is one array, and the inputs are: {', '.join(names)}."
                )
            return {names[0]: array}
        with zipfile.ZipFile(stream) as archive:
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            for name, member in chosen(members).items():
                with archive.open(member) as inner:
                    arrays[name] = _read_array(inner, f"{path}: {name}", member.file_size)
    return arrays


def _read_array(stream: IO[bytes], label: str, size: int) -> Array:
    """Reads one .npy stream. The header is checked first, so that a bad one costs no memory."""
    try:
        version = npy.read_magic(stream)  # type: ignore[no-untyped-call]
        if version > (3, 0):
            raise RushlightError(
                f"{label} has .npy format {version[0]}, which is newer than NumPy."
            )
        header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(stream)  # type: ignore[no-untyped-call]
    except (ValueError, SyntaxError, TypeError, TokenError):
        problem = "is truncated, or not a NumPy .npy or .npz file" if size else "is empty"
        raise RushlightError(f"{label} {problem}.") from None
    if dtype.kind not in "biuf":
        raise RushlightError(f"{label} holds {dtype} values, and only numbers are read.")
    if prod(shape) * dtype.itemsize > LARGEST_ARRAY_BYTES:
        raise RushlightError(
            f"{label} is over the limit of {LARGEST_ARRAY_BYTES >> 30} GiB an array."
        )
    if min(shape, default=0) < 0 or prod(shape) * dtype.itemsize > size - stream.tell():
        raise RushlightError(f"{label} is truncated.")
    stream.seek(0)
    array: Array = npy.read_array(stream, allow_pickle=False)  # type: ignore[no-untyped-call]
    return array


def _converted(path: Path, port: Port, array: Array) -> Array:
    if array.ndim != len(port.shape) + 1 or not (port.lengths or array.shape[1:] == port.shape):
        wanted = ", ".join(["calls", *map(str, port.lengths or port.shape)])
        raise RushlightError(
            f"{path}: {port.name} must have shape [{wanted}], and has {list(array.shape)}."
        )
    if port.quantization and array.dtype.kind == "f":
        return port.quantization.quantize(array)
    with np.errstate(all="ignore"):
        converted = array.astype(port.dtype, order="C")
    if converted.dtype.kind == "f":
        fits = np.array_equal(np.isinf(converted), np.isinf(array))
    else:
        fits = np.array_equal(converted, array)
    if not fits:
        raise RushlightError(f"{path}: {port.name} holds values that are no {port.dtype}.")
    return converted


def write_results(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. Unlike `numpy.savez`, this adds no suffix and takes any array name."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
