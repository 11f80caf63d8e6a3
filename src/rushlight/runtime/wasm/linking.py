"""Builds a model's C into a WebAssembly module, which exports its public functions."""

from dataclasses import replace

from rushlight.bundle.manifest import Bundle, Manifest
from rushlight.c.emit.build_files import C_FLAGS
from rushlight.errors import missing_extra
from rushlight.runtime.build.entry_points import source_inputs
from rushlight.runtime.build.toolchain import build, zig_compiler
from rushlight.targets import Target

_STACK_BYTES = 256 << 10
_LINKING = ("-mexec-model=reactor", "-rdynamic", "-s", f"-Wl,-z,stack-size={_STACK_BYTES}")


def module_file(manifest: Manifest) -> str:
    return f"{manifest.name}.wasm"


def with_module(bundle: Bundle, target: Target) -> Bundle:
    if not (zig := zig_compiler()):
        raise missing_extra("Building WebAssembly", "wasm")
    assert target.cross
    needed, sources = source_inputs(bundle)
    flags = [*target.cross.clang_flags, *target.flags, *C_FLAGS, *_LINKING, "-fvisibility=default"]
    module = build(zig, [*flags, *sources], needed, ".wasm").read_bytes()
    return replace(bundle, files={**bundle.files, module_file(bundle.manifest): module})
