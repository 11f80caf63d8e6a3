"""From a program to the files of a C library."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from typing import Literal

from rushlight.bundle.manifest import Bundle, Contents, Manifest, StoredState
from rushlight.bundle.report import Report
from rushlight.c.emit.accounting import arena_of, copies_of
from rushlight.c.emit.function_bodies import Emitter
from rushlight.c.emit.header import NOTICE, header_text
from rushlight.c.emit.names import model_prefix
from rushlight.c.emit.public_functions import plan_functions
from rushlight.c.emit.weight_storage import LARGEST_LITERAL_BYTES, Embedded, External
from rushlight.c.emit.writer import Writer
from rushlight.c.kernels.generation import KernelSet
from rushlight.c.passes.legalize import prepare
from rushlight.c.passes.legalize_int8 import prepare_codes
from rushlight.c.weights.constant_pool import Library
from rushlight.ir.passes.encode_weights import WeightType, encode_weights
from rushlight.ir.passes.fuse_attention import fuse_attention
from rushlight.ir.passes.hoist_projections import hoist_projections
from rushlight.ir.passes.rings import make_rings
from rushlight.ir.program import Program
from rushlight.ir.rewrite import run_passes
from rushlight.ir.state_format import lay_out_state
from rushlight.targets import Target

PASSES = (fuse_attention, hoist_projections, make_rings, prepare_codes, prepare)
FLOAT_FLAGS = ("-std=c99", "-fno-fast-math", "-fno-math-errno", "-ffp-contract=off")
"""What decides the results of float arithmetic. Python's builds and CMake's both pass these."""


@dataclass(frozen=True)
class UserCode:
    """The C behind custom operators. It goes into the bundle, which so stands alone."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Options:
    name: str
    target: Target
    weights: Literal["embedded", "external"] | None = None
    """By default, chosen by their size."""
    user_code: UserCode = field(default_factory=UserCode)
    weight_dtype: WeightType = "float32"
    """How large float weights are stored. The arithmetic is float32 in any case."""


def compile_to_c(program: Program, options: Options) -> Bundle:
    program = run_passes(program, [*PASSES, partial(encode_weights, dtype=options.weight_dtype)])
    target = options.target
    offsets, state_bytes = lay_out_state([state.type for state in program.states])
    library = Library(target)
    library.share_tables(program)
    functions = plan_functions(program, offsets, library)
    methods = [function for function in functions if function.role == "method"]

    prefix = model_prefix(options.name, [function.name for function in functions])
    large = library.size > LARGEST_LITERAL_BYTES
    external = options.weights == "external" or (options.weights is None and large)
    home = External(prefix) if external else Embedded(prefix)
    emitter = Emitter(prefix, KernelSet(target), home)
    definitions = [emitter.definition(function) for function in functions]
    code = "\n".join([*emitter.kernels.definitions(), *definitions])
    home.blob.seal(code)

    report = Report(
        state_bytes=state_bytes,
        scratch_bytes=max(method.plan.scratch_bytes for method in methods),
        scratch_bound_bytes=max(method.plan.bound_bytes for method in methods),
        weight_bytes=home.blob.size if home.blob else 0,
        copies=tuple(copy for method in methods for copy in copies_of(method)),
        kernels=tuple(emitter.uses),
        arena=tuple(tensor for method in methods for tensor in arena_of(method)),
    )
    sizes = {"STATE_BYTES": state_bytes, "SCRATCH_BYTES": report.scratch_bytes, **home.macros()}
    integers = [target.integers.header, "rushlight_codes.h"] * emitter.kernels.uses_integers
    headers = [target.header, "rushlight_math.h", *integers, *sorted(emitter.kernels.headers)]
    declarations = [*home.declarations(), *emitter.externals.values()]
    support = ["rushlight_base.h", *headers, *["rushlight_weights.h"] * bool(home.external_file)]
    contents: dict[str, Contents] = {
        f"{prefix}.h": header_text(prefix, functions, sizes).encode(),
        f"{prefix}.c": _source([f"{prefix}.h", *headers], declarations, code),
        **{name: included(name).encode() for name in support},
        **home.files(),
    }
    manifest = Manifest(
        name=prefix,
        target=target.name,
        signatures=tuple(method.signature for method in program.methods),
        states=tuple(
            StoredState(state.format, state.initial.dtype.name, state.initial.shape, offset)
            for state, offset in zip(program.states, offsets, strict=True)
        ),
        sites=tuple(emitter.sites),
        report=report,
        functions=tuple(f"{prefix}_{method.name}" for method in methods),
        sources=(*(name for name in contents if name.endswith(".c")), *options.user_code.sources),
        include_dirs=options.user_code.include_dirs,
        weights_file=home.external_file,
        weight_dtype=options.weight_dtype,
    )
    contents |= {"CMakeLists.txt": _cmake(manifest, target), **options.user_code.files}
    return Bundle(manifest, contents)


def included(name: str) -> str:
    """The text of a file that does not vary."""
    places = (files("rushlight").joinpath(f"{at}/{name}") for at in ("c/emit/include", "targets"))
    return next(place for place in places if place.is_file()).read_text()


def _source(headers: Iterable[str], declarations: Iterable[str], code: str) -> bytes:
    w = Writer()
    w.comment(NOTICE)
    for header in headers:  # in an order that no formatter should change
        w.lines(f'#include "{header}"', "")
    w.lines(*declarations, "")
    return (w.text + code).encode()


def _cmake(manifest: Manifest, target: Target) -> bytes:
    def quoted(paths: Iterable[str]) -> str:
        return " ".join(
            f"[==[{path}]==]" if set(path) & set(' $"\\;#()') else path for path in paths
        )

    text = included("model.cmake")
    for key, value in (
        ("name", manifest.name),
        ("flags", " ".join(FLOAT_FLAGS)),
        ("target_flags", " ".join(target.flags)),
        ("includes", quoted([".", *manifest.include_dirs])),
        ("sources", quoted(manifest.sources)),
    ):
        text = text.replace(f"@{key}@", value)
    return text.encode()
