"""The stages from a program to the files of a C library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from rushlight.bundle.manifest import Bundle, Contents, Manifest, Site, StoredState
from rushlight.bundle.report import Report
from rushlight.c.depth_first.loops import run_depth_first
from rushlight.c.emit.accounting import arena_of, copies_of
from rushlight.c.emit.build_files import TargetCode, cmake_file, pool_files, source_files
from rushlight.c.emit.dataflow import edges_of
from rushlight.c.emit.function_bodies import Emitter
from rushlight.c.emit.header import POOL_NAMES, header_text
from rushlight.c.emit.javascript import MEMBER_NAMES, javascript_files
from rushlight.c.emit.kernel_set import KernelSet
from rushlight.c.emit.names import model_prefix
from rushlight.c.emit.npu import method_on_npu
from rushlight.c.emit.public_functions import PublicFunction, public_functions
from rushlight.c.emit.weight_storage import LARGEST_LITERAL_BYTES, EmbeddedWeights, ExternalWeights
from rushlight.c.listings import format_plan, format_steps
from rushlight.c.memory.bufferization import bufferize
from rushlight.c.memory.checker import check
from rushlight.c.memory.planning import STATE, Place, Plan, plan
from rushlight.c.passes.depthwise_in_float import depthwise_in_float
from rushlight.c.passes.legalize import legalize
from rushlight.c.passes.legalize_fourier import legalize_fourier
from rushlight.c.passes.legalize_groups import ActivationType, legalize_groups
from rushlight.c.passes.legalize_int8 import legalize_int8
from rushlight.c.passes.merge_groups import merge_groups
from rushlight.c.passes.requantize_first import requantize_first
from rushlight.c.passes.sparse_products import skip_zero_weights
from rushlight.c.passes.thin_convolutions import unroll_thin_convolutions
from rushlight.c.passes.winograd import choose_winograd
from rushlight.c.schedule.lower_to_steps import lower_to_steps
from rushlight.c.weights.constant_pool import ConstantPool
from rushlight.dump import NO_DUMP, Dump
from rushlight.ir.passes.encode_weights import WeightType, encode_weights
from rushlight.ir.passes.fuse_attention import fuse_attention
from rushlight.ir.passes.hoist_projections import hoist_projections
from rushlight.ir.passes.rings import make_rings
from rushlight.ir.program import Program
from rushlight.ir.rewrite import Pass, run_passes
from rushlight.ir.state_format import lay_out_state
from rushlight.targets import PORTABLE, Target


@dataclass(frozen=True)
class UserCode:
    """The C of custom operators. It is copied into the bundle, so that the bundle stands alone."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Options:
    name: str
    target: Target
    weights: Literal["embedded", "external"] | None = None
    """Where the weights are stored. By default they are external only if they are large."""
    user_code: UserCode = field(default_factory=UserCode)
    weight_dtype: WeightType = "float32"
    """How large float weights are stored."""
    threads: int = 1
    """The most threads that one call may use."""
    with_baseline: bool = False
    """Whether the code also has kernels for the target's baseline, over the same weights."""
    activation_dtype: ActivationType = "float32"
    """What the inputs of products with int8 or int4 weights are rounded to."""
    max_scratch: int | None = None
    """The scratch bytes to aim for, at some cost in time. Any limit also turns off the passes
    that spend weights or scratch on speed."""


def early_passes(target: Target) -> list[Pass]:
    """The passes that run before those that every back end shares."""
    return [partial(unroll_thin_convolutions, lanes=target.lanes)] * target.is_large_core


def passes_for(options: Options) -> list[Pass]:
    target = options.target
    spends_memory = target.is_large_core and options.max_scratch is None
    in_order: list[tuple[Pass, bool]] = [
        (partial(legalize_fourier, lanes=target.lanes), True),
        (fuse_attention, True),
        (hoist_projections, True),
        (make_rings, True),
        (depthwise_in_float, spends_memory),
        (partial(skip_zero_weights, target=target, weight_dtype=options.weight_dtype), True),
        (partial(merge_groups, target=target), True),
        (requantize_first, True),
        (legalize_int8, True),
        (legalize, True),
        (partial(encode_weights, dtype=options.weight_dtype), True),
        (partial(legalize_groups, activations=options.activation_dtype), True),
        (choose_winograd, spends_memory),
        (partial(run_depth_first, target=target, max_scratch=options.max_scratch), True),
    ]
    return [each for each, runs in in_order if runs]


def compile_to_c(program: Program, options: Options, dump: Dump = NO_DUMP) -> Bundle:
    target, program = options.target, run_passes(program, passes_for(options), dump)
    offsets, state_bytes = lay_out_state([state.type for state in program.states])
    reserved = POOL_NAMES * (options.threads > 1) + MEMBER_NAMES * target.is_webassembly
    functions = public_functions(program, offsets, reserved)
    baseline = target.baseline if options.with_baseline else None
    pool, plans = _plan_all(program, functions, target, dump)
    methods = [pair for pair in zip(functions, plans, strict=True) if pair[0].role == "method"]

    prefix = model_prefix(options.name, [function.name for function in functions])
    large = pool.size > LARGEST_LITERAL_BYTES
    external = options.weights == "external" or (options.weights is None and large)
    storage = (ExternalWeights if external else EmbeddedWeights)(prefix, 4 * target.lanes)
    emitter = Emitter(KernelSet(target), storage, options.threads)
    versions = [_emit(emitter, functions, plans)]
    dump.write("loops.c", "\n".join, emitter.kernels.definitions())
    scratch = [each.scratch_bytes for _, each in methods]
    if baseline:
        _, others = _plan_all(program, functions, baseline, NO_DUMP)
        second = Emitter(KernelSet(baseline), storage, options.threads)
        versions.append(_emit(second, functions, others))
        # One manifest describes both. Their steps differ only in the kernels' insides.
        assert (second.sites, len(second.uses)) == (emitter.sites, len(emitter.uses))
        scratch += [
            p.scratch_bytes for f, p in zip(functions, others, strict=True) if f.role == "method"
        ]
    storage.blob.seal("".join(each.code for each in versions))

    names = (state.format.names for state in program.states)
    held = {Place(STATE, at): own[0] for at, own in zip(offsets, names, strict=True) if own}
    report = Report(
        state_bytes=state_bytes,
        scratch_bytes=max(scratch),
        scratch_bound_bytes=max(each.bound_bytes for _, each in methods),
        weight_bytes=storage.blob.size if storage.blob else 0,
        copies=tuple(copy for _, each in methods for copy in copies_of(each)),
        kernels=tuple(emitter.uses),
        edges=tuple(edge for pair in methods for edge in edges_of(*pair, emitter.numbers, held)),
        arena=tuple(
            tensor for method, each in methods for tensor in arena_of(method.torch_name, each)
        ),
    )
    sizes = {"STATE_BYTES": state_bytes, "SCRATCH_BYTES": report.scratch_bytes, **storage.macros()}
    sizes |= {"THREADS": options.threads} if options.threads > 1 else {}
    contents: dict[str, Contents] = {
        f"{prefix}.h": header_text(prefix, functions, sizes).encode(),
        **source_files(storage, versions),
    }
    manifest = Manifest(
        name=prefix,
        target=versions[-1].target.name,
        extension=target.name if baseline else None,
        signatures=tuple(method.signature for method in program.methods if not method.variant),
        states=tuple(
            StoredState(state.format, state.initial.dtype.name, state.initial.shape, offset)
            for state, offset in zip(program.states, offsets, strict=True)
        ),
        sites=tuple(emitter.sites),
        report=report,
        functions=tuple(
            f"{prefix}_{method.name}" for method, _ in methods if not method.is_variant
        ),
        sources=(*(name for name in contents if name.endswith(".c")), *options.user_code.sources),
        include_dirs=options.user_code.include_dirs,
        weights_file=storage.external_file,
        weight_dtype=options.weight_dtype,
        threads=options.threads,
    )
    contents |= pool_files(manifest)
    if target.is_webassembly:
        contents |= javascript_files(manifest, functions, storage.blob.digest)
        manifest = replace(manifest, sources=(*manifest.sources, f"{prefix}_stamp.c"))
    contents |= {
        "CMakeLists.txt": cmake_file(manifest, versions[-1].target),
        **options.user_code.files,
    }
    return Bundle(manifest, contents)


def compile_around_npu(program: Program, in_tosa: Bundle) -> Bundle:
    """Adds the usual header and functions to a program whose methods run wholly on an NPU."""
    functions = public_functions(program, [state.offset for state in in_tosa.manifest.states])
    methods = [each for each in functions if each.role == "method"]
    others = functions[len(methods) :]
    prefix = model_prefix(in_tosa.manifest.name, [function.name for function in functions])
    manifest, report = replace(in_tosa.manifest, name=prefix), in_tosa.manifest.report

    storage, sites = EmbeddedWeights(prefix, 4), list[Site]()
    _, plans = _plan_all(program, others, PORTABLE, NO_DUMP)
    version = _emit(Emitter(KernelSet(PORTABLE), storage, 1), others, plans)
    calls = (method_on_npu(manifest, *each, sites) for each in enumerate(methods))
    code = "\n".join([f'#include "npu/{prefix}_npu.h"', "", version.code, *calls])
    storage.blob.seal(code)

    sizes = {"STATE_BYTES": report.state_bytes, "SCRATCH_BYTES": report.npu_bytes}
    contents: dict[str, Contents] = {
        f"{prefix}.h": header_text(prefix, functions, sizes).encode(),
        **source_files(storage, [replace(version, code=code)]),
    }
    manifest = replace(
        manifest,
        sites=tuple(sites),
        functions=tuple(f"{prefix}_{method.name}" for method in methods),
        sources=tuple(name for name in contents if name.endswith(".c")),
    )
    contents["CMakeLists.txt"] = cmake_file(manifest, PORTABLE)
    return Bundle(manifest, {**in_tosa.files, **contents})


def _plan_all(
    program: Program, functions: Sequence[PublicFunction], target: Target, dump: Dump
) -> tuple[ConstantPool, list[Plan]]:
    pool = ConstantPool(target)
    pool.share_tables(program)
    return pool, [_plan(f, pool, dump if f.role == "method" else NO_DUMP) for f in functions]


def _emit(
    emitter: Emitter, functions: Sequence[PublicFunction], plans: Sequence[Plan]
) -> TargetCode:
    definitions, kernels = list(map(emitter.definition, functions, plans)), emitter.kernels
    code = "\n".join([*kernels.definitions(), *definitions])
    return TargetCode(kernels.target, kernels.headers, emitter.prototypes, code)


def _plan(function: PublicFunction, pool: ConstantPool, dump: Dump) -> Plan:
    """Schedules one function, gives each of its buffers a place, and checks the outcome."""
    steps = lower_to_steps(function.body, function.destinations, pool)
    dump.write(f"steps-{function.name}.txt", format_steps, steps)
    provided = {buffer: place for buffer, place in function.provided.items() if buffer.size}
    results = dict.fromkeys(d.buffer for d in function.destinations if d.buffer in provided)
    parameters = [buffer for buffer in function.body.parameters if buffer in provided]
    buffered = bufferize(steps, [each for each in parameters if each not in results], results)
    planned = plan(buffered, provided, 4 * pool.target.lanes)
    dump.write(f"plan-{function.name}.txt", format_plan, planned)
    check(planned, parameters, results)
    return planned
