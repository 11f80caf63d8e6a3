"""Measures a model's use of flash and RAM, and enforces `max_flash` and `max_ram`."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

import numpy as np

from rushlight.bundle.manifest import Bundle, Manifest
from rushlight.bundle.report import Footprint, Report, table
from rushlight.bundle.tosa import TARGET
from rushlight.errors import RushlightError
from rushlight.runtime.qemu.image import Image
from rushlight.runtime.qemu.linking import compiler_for, link
from rushlight.runtime.runner import CannotRun
from rushlight.targets import TARGETS

_LISTED = 5


class OverLimit(RushlightError):
    """The model needs more than `max_ram` or `max_flash`."""


def with_footprint(bundle: Bundle, max_ram: int | None, max_flash: int | None) -> Bundle:
    """Adds the figures of a linked image to the report, if the target is a microcontroller."""
    try:
        bundle = _measured(bundle)
    except CannotRun:
        if max_ram is not None or max_flash is not None:
            raise
    manifest, report = bundle.manifest, bundle.manifest.report
    if max_ram is not None:
        parts = {"state": report.state_bytes, "scratch": report.scratch_bytes}
        if report.image:
            parts["stack"] = report.image.stack_bytes
            parts["other data"] = report.image.ram_bytes - sum(parts.values())
        parts["NPU"] = npu_ram(report)
        _require_fit("RAM", max_ram, parts, _in_ram(manifest))
    if max_flash is not None:
        weights = 0 if manifest.weights_file or manifest.target == TARGET else report.weight_bytes
        parts = {"weights": weights, "TOSA": _tosa_bytes(bundle)}
        if report.image:
            parts["code"] = report.image.flash_bytes - weights
        read = ((k.weight_bytes, "weights", k.origin.label) for k in report.kernels if weights)
        _require_fit("flash", max_flash, parts, read)
    return bundle


def npu_ram(report: Report) -> int:
    """Its working memory, or Vela's figure where the memory mode puts weights in SRAM too."""
    return max([report.npu_bytes, *(stream.sram_bytes for stream in report.streams)])


def _measured(bundle: Bundle) -> Bundle:
    manifest, target = bundle.manifest, TARGETS.get(bundle.manifest.target)
    if not target or not target.cross or not target.cross.board:
        return bundle
    image, report = Image(link(bundle, target.cross)), manifest.report
    stack = max(map(image.stack_bytes, (*manifest.functions, f"{manifest.name}_reset")))
    footprint = Footprint(
        compiler=compiler_for(manifest, target.cross)[0],
        code_bytes=image.size(".text"),
        flash_bytes=image.size(".text", ".rodata", ".data"),
        stack_bytes=stack,
        ram_bytes=report.state_bytes + report.scratch_bytes + stack + image.size(".data", ".bss"),
        function_bytes=tuple(sorted(image.function_bytes().items())),
    )
    return replace(bundle, manifest=replace(manifest, report=replace(report, image=footprint)))


def _tosa_bytes(bundle: Bundle) -> int:
    """The size of what the device must store: Vela's output if there is any, or else the graphs."""
    streams = bundle.manifest.report.streams
    names = [name for each in streams for name in (each.commands_file, each.weights_file)]
    files = (bundle.files[n] for n in names or [f.path for f in bundle.manifest.tosa_files])
    return sum(len(contents) for contents in files if isinstance(contents, bytes))


def _in_ram(manifest: Manifest) -> Iterable[tuple[int, str, str]]:
    for state in manifest.states:
        size = prod(state.shape) * np.dtype(state.dtype).itemsize
        yield size, "state", ", ".join(state.format.names)
    for tensor in manifest.report.arena:
        yield tensor.bytes, f"scratch {tensor.type}", tensor.origin.label


def _require_fit(
    memory: str, limit: int, parts: dict[str, int], tensors: Iterable[tuple[int, str, str]]
) -> None:
    if isinstance(limit, bool) or not isinstance(limit, int | np.integer) or limit < 0:
        raise RushlightError(f"The limit on {memory} is a number of bytes, and got {limit!r}.")
    if (total := sum(parts.values())) <= limit:
        return
    shares = ", ".join(f"{name} {size:,}" for name, size in parts.items() if size)
    largest = sorted(tensors, key=lambda tensor: -tensor[0])[:_LISTED]
    rows = [(f"{size:,}", what, where) for size, what, where in largest if size]
    raise OverLimit(
        f"The model needs {total:,} bytes of {memory} ({shares}), and the limit is {limit:,}.\n\n"
        f"{table(('bytes', 'largest tensors', 'of'), rows, right=[0])}\n\n"
        "Make these layers smaller, or quantise the model to int8 if it is still in float."
    )
