"""Chooses the runner for a bundle."""

import os
import platform
import tempfile
from dataclasses import replace
from pathlib import Path

from rushlight.bundle import folder, tosa
from rushlight.bundle.manifest import Bundle
from rushlight.c.targets import TARGETS, Target
from rushlight.errors import RushlightError
from rushlight.runtime.emulated import Emulated
from rushlight.runtime.in_process import InProcess
from rushlight.runtime.model import Model
from rushlight.runtime.runner import Runner
from rushlight.runtime.tosa_runner import TosaRunner


def load(path: str | os.PathLike[str]) -> Model:
    """Opens a saved folder, without torch. The C in it is built and run, so it must be trusted."""
    return start(folder.load(Path(path)))


def start(bundle: Bundle) -> Model:
    return Model(_runner(_with_weights_on_disk(bundle)))


def runs_here(target: Target) -> bool:
    from numpy._core._multiarray_umath import __cpu_features__ as features

    fits = not target.machines or platform.machine() in target.machines
    return fits and all(features.get(feature) for feature in target.features)


def host_target() -> Target:
    return next(target for target in TARGETS.values() if runs_here(target))


def _runner(bundle: Bundle) -> Runner:
    if bundle.manifest.target == tosa.TARGET:
        return TosaRunner(bundle)
    target = TARGETS.get(bundle.manifest.target)
    if target and runs_here(target):
        return InProcess(bundle)
    if target and target.cross:
        return Emulated(bundle, target.cross)
    raise RushlightError(
        f"This machine cannot run code for {bundle.manifest.target}. Compile for the target host."
    )


def _with_weights_on_disk(bundle: Bundle) -> Bundle:
    """External weights go to a file that has no name, from which they are mapped."""
    name = bundle.manifest.weights_file
    if name is None or isinstance(bundle.files[name], folder.OpenFile):
        return bundle
    with tempfile.TemporaryDirectory(prefix="rushlight-") as aside:
        folder.write_files({name: bundle.files[name]}, Path(aside))
        return replace(bundle, files={**bundle.files, name: folder.OpenFile(Path(aside, name))})
