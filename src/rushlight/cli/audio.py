"""Cuts recordings into the successive calls of a model that takes sound."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rushlight.errors import RushlightError, missing_extra
from rushlight.ir.interface import Port
from rushlight.ir.types import Array


def recordings_in(path: Path) -> list[Path]:
    """The path if it is a .wav file, or those in a folder that holds no arrays."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    if any(file.suffix.lower() == ".npy" for file in files):
        return []
    return [file for file in files if file.suffix.lower() == ".wav"]


def read_audio(files: Sequence[Path], ports: Sequence[Port], rate: int | None) -> dict[str, Array]:
    """The one input's array, with a call for each chunk. Silence fills each file's last chunk."""
    long = [axis for port in ports for axis, length in enumerate(port.shape) if length > 1]
    takes_samples = all(p.dtype in ("float32", "int16") or p.quantization for p in ports)
    if len(ports) != 1 or len(long) > 2 or not takes_samples:
        raise _not_audio(files[0], ports)
    (port,) = ports
    recordings, rates = zip(*(_samples(file, rate) for file in files), strict=True)
    if len(set(rates)) > 1:
        raise RushlightError(
            f"The recordings in {files[0].parent} have different rates, {sorted(set(rates))}. "
            "Give the model's with --sample-rate."
        )
    chunks = np.concatenate([_chunks(*pair, port) for pair in zip(files, recordings, strict=True)])
    if port.dtype == "int16" and not port.quantization:
        chunks = np.clip(np.rint(chunks * 32768), -32768, 32767)
    return {port.name: chunks.reshape(-1, *port.shape)}


def _chunks(file: Path, samples: Array, port: Port) -> Array:
    """A port with one long axis gets the mean of the channels. With two, one is the channels."""
    lengths = [length for length in port.shape if length > 1]
    if len(lengths) < 2:
        samples = samples.mean(1, keepdims=True)
    elif samples.shape[1] not in lengths:
        raise _not_audio(file, [port])
    channels = samples.shape[1]
    frames = port.type.size // channels
    chunks = np.pad(samples, [(0, -len(samples) % frames), (0, 0)]).reshape(-1, frames, channels)
    return chunks.transpose(0, 2, 1) if lengths[:1] == [channels] else chunks


def _samples(file: Path, rate: int | None) -> tuple[Array, int]:
    """By frame and channel, from -1 to 1, with their rate."""
    try:
        import soundfile
        import soxr
    except ImportError:
        raise missing_extra("Reading a .wav file", "audio") from None
    try:
        with file.open("rb") as stream:
            samples, own_rate = soundfile.read(stream, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise RushlightError(f"Cannot read {file}: {error.error_string}") from None
    if not len(samples):
        raise RushlightError(f"{file} holds no sound.")
    if rate is None or rate == own_rate:
        return samples, own_rate
    return soxr.resample(samples, own_rate, rate), rate


def _not_audio(file: Path, ports: Sequence[Port]) -> RushlightError:
    taken = ", ".join(f"{port.name} as {port.dtype} {port.shape_text}" for port in ports)
    arrays = ", ".join(f"{port.name}=..." for port in ports)
    return RushlightError(
        f"{file} suits a model whose one input is its samples, and this one takes "
        f"{taken or 'nothing'}. Compute those from it, with the calls along a first axis, and "
        f"save them with: numpy.savez('calls.npz', {arrays})"
    )
