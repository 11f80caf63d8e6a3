"""Checks of TOSA files by tools other than the ones that wrote and ran them."""

import sys
from pathlib import Path

from tests.c.programs import run

TOOLS = Path(sys.executable).parent
TARGET = "--tosa-attach-target=specification_version=1.0 level={level} profiles={profiles}"


def validate(path, profiles="pro_int,pro_fp"):
    """The file as MLIR text, once it has passed the strict validation."""
    printed = run(TOOLS / "tosa-translate", "--deserialize", path).splitlines(keepends=True)
    text = b"".join(line for line in printed if not line.startswith(b"WARNING: Different TOSA"))
    target = TARGET.format(level="none", profiles=profiles) + " extensions=controlflow,int16"
    run(TOOLS / "tosa-opt", target, "--tosa-validate=strict-op-spec-alignment=true", input=text)
    return text.decode()


def validated(model, folder, **options):
    model.save(folder)
    return [validate(folder / file.path, **options) for file in model.manifest.tosa_files]
