"""Outside tools that tests need. Without one a test skips, except in CI, where it fails."""

import importlib.util
import os
import shutil

import pytest


def require(*, program=None, module=None, install):
    """`install` is the command that provides the program or the Python module."""
    if shutil.which(program) if program else importlib.util.find_spec(module):
        return
    message = f"{program or module} is missing. Install it with: {install}"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)
