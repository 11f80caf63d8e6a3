"""Checks of TOSA files by tools other than the ones that wrote and ran them."""

import sys
from pathlib import Path

from tests.c.programs import run

TOOLS = Path(sys.executable).parent
TARGET = "--tosa-attach-target=specification_version=1.0 level={level} profiles={profiles}"


def validate(path, profiles, extensions=(), level="8k"):
    """The file as MLIR text, once it has passed the strict validation."""
    printed = run(TOOLS / "tosa-translate", "--deserialize", path).splitlines(keepends=True)
    text = b"".join(line for line in printed if not line.startswith(b"WARNING: Different TOSA"))
    target = TARGET.format(level=level, profiles=",".join(profiles).lower().replace("-", "_"))
    if extensions:
        target += f" extensions={','.join(extensions).lower().replace('ext-', '')}"
    run(TOOLS / "tosa-opt", target, "--tosa-validate=strict-op-spec-alignment=true", input=text)
    return text.decode()


def validated(model, folder):
    """Each file must pass at level 8K, with only what the manifest says that it needs."""
    model.save(folder)
    files = model.manifest.tosa_files
    assert not any(file.beyond_level_8k for file in files)
    return [validate(folder / file.path, file.profiles, file.extensions) for file in files]
