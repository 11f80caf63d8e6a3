import json

import numpy as np
import pytest
import torch

from rushlight.cli import main
from tests.models import notebook


@pytest.fixture
def command(capfd):
    """Runs a command that must succeed in silence, and gives what it printed."""

    def run(*arguments):
        status, printed = main([*map(str, arguments)]), capfd.readouterr()
        assert (status, printed.err) == (0, "")
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return run


@pytest.fixture
def failure(capfd):
    """Runs a command that must fail with one line, and gives that line."""

    def run(*arguments):
        status, printed = main([*map(str, arguments)]), capfd.readouterr()
        assert (status, printed.out, printed.err.count("\n")) == (1, "", 1)
        return printed.err

    return run


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with book.pt2, calls.npz and the compiled model `out`."""
    folder, (module, calls) = tmp_path_factory.mktemp("cli") / "données du modèle", notebook()
    folder.mkdir()
    torch.export.save(torch.export.export(module, calls[0]), folder / "book.pt2")
    x, position = (np.stack(column) for column in zip(*calls, strict=True))
    np.savez(folder / "calls.npz", x=x, position=position)
    assert main(["compile", str(folder / "book.pt2"), "-o", str(folder / "out")]) == 0
    return folder
