"""Compiles a TOSA file to a command stream with Arm's Vela, which runs in a child process."""

import csv
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.bundle.manifest import Contents
from rushlight.bundle.tosa import CommandStream, Memory, Placement, TosaFile, TosaPort
from rushlight.errors import RushlightError, missing_extra
from rushlight.tosa.devices import Npu

_SECONDS = 1800
_SHOWN_LINES = 6
_MISCOUNTED = {
    "COND_IF": "The cycles count both arms of each branch.",
    "WHILE_LOOP": "The cycles count one trip of each loop.",
}


def compile_for_npu(
    file: TosaFile, contents: bytes, operators: Sequence[str], npu: Npu
) -> tuple[CommandStream, dict[str, Contents]]:
    """The description of the command stream, and the files that hold it."""
    with tempfile.TemporaryDirectory(prefix="rushlight-") as name:
        folder = Path(name)
        (folder / "graph.tosa").write_bytes(contents)
        _run(folder, file.path, npu)
        with next(folder.glob("*.csv")).open() as table:
            (summary,) = csv.DictReader(table)
        with np.load(folder / "graph_vela.npz") as archive:
            raw = {key: archive[key] for key in archive if not key.endswith("_quantization")}

    stem = file.path.removesuffix(".tosa")
    system = f"{npu.system} with {npu.memory_mode}"
    limits = [f"Vela estimates SRAM and cycles for {system}. Nothing was measured on an NPU."]
    stream = CommandStream(
        source=file.path,
        accelerator=npu.name,
        commands_file=f"{stem}.commands",
        weights_file=f"{stem}.npu_weights",
        memories=tuple(memory for memory in _memories(raw) if memory.bytes),
        inputs=tuple(_placements(raw, "input", file.inputs, file.path)),
        outputs=tuple(_placements(raw, "output", file.outputs, file.path)),
        sram_bytes=round(float(summary["sram_memory_used"]) * 1024),
        cycles=round(float(summary["cycles_total"])),
        limits=(*limits, *(text for name, text in _MISCOUNTED.items() if name in operators)),
    )
    return stream, {
        stream.commands_file: raw["cmd_data"].tobytes(),
        stream.weights_file: _weights(raw),
    }


def _run(folder: Path, path: str, npu: Npu) -> None:
    if importlib.util.find_spec("ethosu") is None:
        raise missing_extra("Compiling for an NPU", "tosa")
    command = [sys.executable, "-m", "ethosu.vela", "graph.tosa", "--output-dir", "."]
    command += ["--output-format", "raw", "--accelerator-config", npu.name]
    command += ["--config", "Arm/vela.ini"]
    command += [f"--config={npu.config.resolve()}"] if npu.config else []
    command += [f"--system-config={npu.system}", f"--memory-mode={npu.memory_mode}"]
    command += ["--verbose-cycle-estimate"]
    command += ["--optimise", "Size"] * npu.saves_memory
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise RushlightError(f"Vela did not finish {path} in {_SECONDS} seconds.") from None
    if done.returncode or not (folder / "graph_vela.npz").exists():
        said = "\n".join((done.stdout + done.stderr).strip().splitlines()[-_SHOWN_LINES:])
        raise RushlightError(f"Vela cannot compile {path} for {npu.name}:\n{said}")


def _weights(raw: dict[str, Any]) -> bytes:
    """The encoded weights. Where there are none, Vela's archive holds a single zero."""
    data: bytes = raw["weight_data"].tobytes()
    return b"" if data == b"\0" else data


def _memories(raw: dict[str, Any]) -> Iterator[Memory]:
    yield Memory("weights", int(raw["weight_region"]), len(_weights(raw)))
    yield Memory("scratch", int(raw["scratch_region"]), int(raw["scratch_size"]))
    yield Memory("fast scratch", int(raw["scratch_fast_region"]), int(raw["scratch_fast_size"]))


def _placements(
    raw: dict[str, Any], side: str, ports: Sequence[TosaPort], path: str
) -> Iterator[Placement]:
    """Vela gives no names, so the order is trusted only if every size agrees."""
    shapes, widths = raw[f"{side}_shape"], raw[f"{side}_elem_size"]
    sizes = [int(np.prod(shape) * width) for shape, width in zip(shapes, widths, strict=True)]
    if sizes != [port.type.nbytes for port in ports]:
        raise RushlightError(f"Vela changed the {side}s of {path}, so their offsets are unknown.")
    places = zip(ports, raw[f"{side}_region"], raw[f"{side}_offset"], sizes, strict=True)
    for port, region, offset, size in places:
        yield Placement(port.name, port.role, port.number, int(region), int(offset), size)
