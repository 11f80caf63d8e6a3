"""`rushlight.compile`: the whole pipeline, from a module to a running model."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from rushlight.bundle import tosa
from rushlight.bundle.manifest import Bundle
from rushlight.c.backend import Options, compile_around_npu, compile_to_c, early_passes
from rushlight.c.emit.npu import with_npu_files
from rushlight.c.passes.legalize_groups import ActivationType
from rushlight.capture import Methods, Source, capture_methods
from rushlight.capture.heap.python_model import owner_of
from rushlight.custom_kernels import CKernel, gather_user_code
from rushlight.dump import Dump
from rushlight.errors import RushlightError, refusing_what_cannot_fit
from rushlight.frontend.lower import lower
from rushlight.graph.import_options import options_text
from rushlight.ir.passes.encode_weights import WeightType
from rushlight.ir.passes.lower_quantized import ARITHMETIC_VERSION
from rushlight.ir.passes.narrow_carries import is_quantized
from rushlight.ir.passes.pipeline import optimise
from rushlight.ir.printer import format_program
from rushlight.ir.rewrite import run_passes
from rushlight.option_checks import (
    check_narrow_weights,
    check_route,
    check_threads,
    check_tosa_options,
    chosen_npu,
    target_named,
)
from rushlight.progress import progress
from rushlight.runtime.fitting import fit
from rushlight.runtime.loading import start
from rushlight.runtime.model import Model
from rushlight.runtime.wasm.linking import with_module
from rushlight.tosa.compiler import compile_to_tosa, refuse_varying_sizes
from rushlight.tosa.partitioning import compile_with_delegate


def compile(
    source: Source | Methods,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "host",
    name: str | None = None,
    kernels: Sequence[CKernel] = (),
    weights: Literal["embedded", "external"] | None = None,
    weight_dtype: WeightType = "float32",
    delegate: Literal["tosa"] | None = None,
    vela: str | None = None,
    max_ram: int | None = None,
    max_flash: int | None = None,
    trust: bool = False,
    seed: int | None = None,
    dump: str | os.PathLike[str] | None = None,
    threads: int = 1,
    activation_dtype: ActivationType = "float32",
    dynamic_shapes: Any = None,
    vela_system: str | None = None,
    vela_memory_mode: str | None = None,
    vela_config: str | os.PathLike[str] | None = None,
) -> Model:
    """Compiles a model. Neither `source` nor the example arguments are changed.

    `source` is a module, a bound method or function, an exported program, or the path of a `.pt2`,
    `.onnx` or `.tflite` file. For several methods over one state it is a dict from the name of each
    to one of those, or to a pair of one and its own example arguments.
    `args` and `kwargs` are the arguments of one call, which a program or a file does not need.
    `target` is `host`, `c`, an instruction set or a core, `wasm`, or `tosa`.
    `name` starts every name in the C, and `kernels` gives the C of custom operators.
    `weights` are embedded in the code if they are small, and otherwise external.
    `weight_dtype` rounds large weights to float16, int8 or int4, while the arithmetic stays float32
    unless `activation_dtype` is int8. Products then quantise their inputs, and multiply integers.
    `delegate` moves what TOSA supports out of the C. `vela` names an NPU, such as `ethos-u85-256`,
    for which the TOSA is then compiled. `vela_system` and `vela_memory_mode` name sections of
    Vela's own configuration file, or of the file `vela_config`.
    `max_ram` and `max_flash` are limits in bytes. The model gives up speed to fit them, and if it
    cannot, the compile fails.
    `trust` allows a `.pt2` file whose loading may run code from it.
    With a `seed`, random operators draw from a generator that is part of the state.
    `dump` names a folder for what each stage of the compiler gives, as text.
    `threads` is the most that one call may use. The results have the same bits for any number.
    `dynamic_shapes` says which axes vary, as `torch.export` takes it, with a `max` in each `Dim`;
    for several methods, it is a dict by their names.
    """
    instruction_set = None if target == tosa.TARGET else target_named(target)
    if weights not in (None, "embedded", "external"):
        raise RushlightError(f"weights must be 'embedded' or 'external', and got {weights!r}.")
    if weight_dtype not in get_args(WeightType):
        raise RushlightError(f"weight_dtype must be one of {get_args(WeightType)}.")
    if activation_dtype not in get_args(ActivationType):
        raise RushlightError(f"activation_dtype must be one of {get_args(ActivationType)}.")
    if not isinstance(name, str | None):
        raise RushlightError(f"name must be a string, and got {name!r}.")
    if not isinstance(seed, int | None) or isinstance(seed, bool):
        raise RushlightError(f"seed must be an integer, and got {seed!r}.")
    if isinstance(source, Model):
        raise RushlightError("This model is compiled already. Compile its PyTorch module.")
    check_threads(threads, instruction_set)
    check_route(target, delegate, vela)
    npu, dumped = chosen_npu(vela, vela_system, vela_memory_mode, vela_config), Dump(dump)
    user_code = gather_user_code(kernels)
    if delegate or target == tosa.TARGET:
        dtypes = {"activation_dtype": activation_dtype, "weight_dtype": weight_dtype}
        check_tosa_options(delegate, npu, kernels, weights, dtypes, max_ram)
    name = name or default_name(source)
    methods = source if isinstance(source, Mapping) else {"forward": (source, args, kwargs)}
    if not methods or not all(isinstance(key, str) and key for key in methods):
        raise RushlightError("A dict of methods needs at least one, and each needs a name.")
    shapes = dynamic_shapes if isinstance(source, Mapping) else {"forward": dynamic_shapes}
    if shapes is not None and not (isinstance(shapes, Mapping) and shapes.keys() <= methods.keys()):
        raise RushlightError(f"dynamic_shapes must be a dict by any of: {', '.join(methods)}.")
    with progress() as stage, refusing_what_cannot_fit():
        stage("capturing the model")
        programs = capture_methods(
            methods,
            args,
            kwargs,
            trust=trust,
            allows_dropout=seed is not None,
            dynamic_shapes=shapes,
        )
        dumped.write("fx.txt", _format_programs, programs)
        imported = options_text(next(iter(programs.values())))
        stage("lowering and optimising")
        program = lower(programs, {_overload(k.op): k.symbol for k in kernels}, seed)
        dumped.write("ir.txt", format_program, program)
        if delegate or instruction_set is None:
            refuse_varying_sizes(program)
        else:
            program = run_passes(program, early_passes(instruction_set), dumped)
        quantized, program = is_quantized(program), optimise(program, dumped)
        arithmetic = ARITHMETIC_VERSION if quantized and not kernels else 0
        if activation_dtype == "int8":
            check_narrow_weights(program, weight_dtype)
            quantized, arithmetic = True, 0

        def generate(max_scratch: int | None) -> Bundle:
            stage("planning memory and generating code")
            device = npu and replace(npu, saves_memory=max_scratch is not None)
            if instruction_set is None:
                bundle = compile_to_tosa(program, name, device)
                bundle = compile_around_npu(program, bundle) if device else bundle
            else:
                options = Options(
                    name,
                    instruction_set,
                    weights,
                    user_code,
                    weight_dtype,
                    threads=threads,
                    with_baseline=target == "host",
                    activation_dtype=activation_dtype,
                    max_scratch=max_scratch,
                )
                to_c = partial(compile_to_c, options=options, dump=dumped)
                bundle = compile_with_delegate(program, device, to_c) if delegate else to_c(program)
            stage("building")
            if device and bundle.manifest.tosa_files:
                bundle = with_npu_files(bundle)
            if instruction_set and instruction_set.is_webassembly:
                bundle = with_module(bundle, instruction_set)
            manifest = replace(bundle.manifest, quantized=quantized, integer_arithmetic=arithmetic)
            return replace(bundle, manifest=replace(manifest, import_options=imported))

        fitted = fit(generate, max_ram, max_flash)
        for file in fitted.manifest.tosa_files:
            for limit in file.beyond_level_8k:
                warnings.warn(f"{file.path} passes TOSA's level 8K. {limit}", stacklevel=2)
        return start(fitted)


def _format_programs(programs: Mapping[str, object]) -> str:
    return "\n".join(f"{method}: {program}" for method, program in programs.items())


def default_name(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return Path(source).stem
    if callable(source) and isinstance(owner := owner_of(source), torch.nn.Module):
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(owner).__name__).lower()
    return "model"


def _overload(op: Any) -> Any:
    """The operator itself, from its name, its packet or the object that `custom_op` returns."""
    found = op
    if isinstance(op, str):
        namespace, _, rest = op.replace("::", ".").partition(".")
        found = getattr(torch.ops, namespace)
        for part in rest.split("."):
            found = getattr(found, part, None)
    found = getattr(found, "_opoverload", found)
    found = getattr(found, "default", found)
    if not hasattr(found, "_schema"):
        raise RushlightError(f"A CKernel needs a torch.library operator, and got {op!r}.")
    return found
