"""Chooses the runner for a bundle."""

import platform
import tempfile
from dataclasses import replace

from rushlight.bundle import tosa
from rushlight.bundle.contents import OpenFile, chunks_of
from rushlight.bundle.manifest import Bundle, Manifest
from rushlight.errors import RushlightError
from rushlight.runtime.host.library import with_prebuilt
from rushlight.runtime.host.runner import HostRunner
from rushlight.runtime.qemu.runner import QemuRunner
from rushlight.runtime.runner import Runner, SavingOnly, keeping_temporarily
from rushlight.runtime.tosa.runner import TosaRunner
from rushlight.runtime.wasm.runner import WasmRunner
from rushlight.targets import TARGETS, Target


def has_feature(name: str) -> bool:
    from numpy._core._multiarray_umath import __cpu_features__ as features

    return bool(features.get(name))


def runs_here(target: Target) -> bool:
    fits = not target.machines or platform.machine() in target.machines
    return fits and all(map(has_feature, target.features))


def host_target() -> Target:
    return next(target for target in TARGETS.values() if runs_here(target))


def target_of(manifest: Manifest) -> Target | None:
    """The widest of a model's instruction sets that this machine has, or else its baseline.

    Its flags leave out the optional features that this machine lacks.
    """
    extension = TARGETS.get(manifest.extension or "")
    target = extension if extension and runs_here(extension) else TARGETS.get(manifest.target)
    if target is None:
        return None
    lacking = {flag for feature, flag in target.optional if not has_feature(feature)}
    return replace(target, flags=tuple(flag for flag in target.flags if flag not in lacking))


def runner_for(bundle: Bundle) -> Runner:
    bundle = _with_weights_on_disk(bundle)
    if bundle.manifest.target == tosa.TARGET:
        return TosaRunner(bundle)
    target = target_of(bundle.manifest)
    if target and runs_here(target):
        return HostRunner(bundle, target)
    if target and target.is_webassembly:
        return WasmRunner(bundle)
    if target and target.cross:
        return QemuRunner(bundle, target.cross)
    if target:
        return SavingOnly(bundle)
    raise RushlightError(
        f"This machine cannot run code for {bundle.manifest.target}. Compile for the target host."
    )


def with_libraries(bundle: Bundle) -> Bundle:
    """Adds a shared library for the kernels that this machine runs, and one for their baseline."""
    manifest, widest = bundle.manifest, target_of(bundle.manifest)
    if manifest.target == tosa.TARGET or (widest and widest.is_webassembly):
        return bundle  # which needs no compiler as it is
    if not widest or not runs_here(widest):
        raise RushlightError(
            f"prebuilt adds a library for this machine, which cannot run {manifest.target} by "
            "itself. Leave it out, or compile for the target host."
        )
    baseline = [TARGETS[manifest.target]] * (widest.name != manifest.target)
    return with_prebuilt(bundle, [widest, *baseline])


def _with_weights_on_disk(bundle: Bundle) -> Bundle:
    """Moves external weights to a deleted temporary file, from which they can be mapped."""
    name = bundle.manifest.weights_file
    if name is None or isinstance(bundle.files[name], OpenFile):
        return bundle
    with keeping_temporarily("the weights"):
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.writelines(chunks_of(bundle.files[name]))
        file.flush()
    return replace(bundle, files={**bundle.files, name: OpenFile(file)})
