"""Makes a running model from a bundle or a saved folder."""

import os

from rushlight.bundle import folder
from rushlight.bundle.manifest import Bundle
from rushlight.errors import checked_path
from rushlight.runtime.instance import Instance
from rushlight.runtime.model import Model
from rushlight.runtime.selection import runner_for


def load(path: str | os.PathLike[str]) -> Model:
    """Opens a saved folder, without torch. The C in it is built and run, so it must be trusted."""
    return start(folder.load(checked_path(path, "load")))


def start(bundle: Bundle) -> Model:
    return Model(Instance(runner_for(bundle)))
