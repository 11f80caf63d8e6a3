"""Opens the MODEL argument of a command, and compiles it as the options say."""

import runpy
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

import rushlight
from rushlight.api import default_name
from rushlight.capture.sources import Source, capture, is_python, open_program
from rushlight.capture.tracing.examples import example_inputs
from rushlight.cli.call_files import read_calls
from rushlight.errors import RushlightError
from rushlight.frontend.lower import lower
from rushlight.graph.quiet import first_line, quiet
from rushlight.graph.torch_internals import pytree
from rushlight.importers import is_model_file
from rushlight.ir.interface import Signature
from rushlight.ir.passes.annotate_ports import annotate_ports
from rushlight.progress import progress
from rushlight.quantization.error_report import QuantizationError
from rushlight.runtime.arguments import assemble
from rushlight.runtime.model import Model
from rushlight.verification.file_reference import runtime_of

RANDOM_CALLS = 8
Calls = list[tuple[Any, ...]]


@dataclass(frozen=True)
class Subject:
    """A PyTorch model that a command works on, with its example calls."""

    source: Source
    examples: Calls
    """Successive calls. There are none for a .pt2 file that was saved without any."""
    name: str | None = None
    dynamic_shapes: Any = None
    file: Path | None = None
    """The .onnx or .tflite file, if the source is that file's program."""

    def signature(self) -> Signature:
        """The signature that compiling would give, which is needed to read calls beforehand."""
        program = lower(
            {"forward": capture(self.source, self.first_call, dynamic_shapes=self.dynamic_shapes)},
            seed=0,
        )
        return annotate_ports(program).methods[0].signature

    @property
    def reference(self) -> tuple[Source, str]:
        """What to verify against, and what runs it."""
        return (self.file, runtime_of(self.file)) if self.file else (self.source, "PyTorch")

    @property
    def model_name(self) -> str:
        return self.name or default_name(self.source)

    @property
    def first_call(self) -> tuple[Any, ...]:
        return self.examples[0] if self.examples else ()


@dataclass(frozen=True)
class Compiled:
    """A compiled model, with what the options for streaming and quantisation reported."""

    model: Model
    subject: Subject
    """What the model was compiled from, after any pass that the options ask for."""
    in_portable_c: Callable[[], Model]
    """Compiles the same for the target `c`, which this machine can always run."""
    delay: Any = None
    """How many frames the outputs of a streamed model lag by."""
    error: QuantizationError | None = None

    @property
    def facts(self) -> dict[str, Any]:
        error = self.error and asdict(self.error)
        return {**asdict(self.model.report), "delay": self.delay, "quantization_error": error}

    def __str__(self) -> str:
        delay = f"The delay of the outputs, in their own frames: {self.delay}"
        parts = [self.model.report, delay * (self.delay is not None), self.error]
        return "\n\n".join(str(part) for part in parts if part)

    def calls(self, path: Path | None, sample_rate: int | None) -> Calls:
        signature = self.model.default_method.signature
        if path:
            return read_calls(path, signature, sample_rate)
        examples = self.subject.examples
        if len(examples) > 1 or self.error:
            return examples
        return _random_calls(signature, examples, varies_bytes=bool(self.subject.file))


def compile_model(options: Namespace) -> Compiled:
    subject, delay, error = _open(options), None, None
    if options.dynamic:
        subject = replace(subject, dynamic_shapes=_dynamic_shapes(options.dynamic))
    if options.stream:
        subject, delay = _streamed(subject, *options.stream)
    if options.int8:
        subject, error = _quantized(subject, options)
    compile_ = partial(
        rushlight.compile,
        subject.source,
        subject.first_call,
        weight_dtype=options.weight_dtype,
        activation_dtype=options.activation_dtype,
        seed=options.seed,
        dynamic_shapes=subject.dynamic_shapes,
    )
    model = compile_(
        target=options.target,
        name=options.name or subject.name,
        weights=options.weights,
        delegate=options.delegate,
        vela=options.vela,
        vela_system=options.vela_system,
        vela_memory_mode=options.vela_memory_mode,
        vela_config=options.vela_config,
        max_ram=options.max_ram,
        max_flash=options.max_flash,
        dump=options.dump,
        threads=options.threads,
    )
    return Compiled(model, subject, partial(compile_, target="c"), delay, error)


def _dynamic_shapes(axes: list[tuple[str | None, str, int, int, int]]) -> dict[str, Any]:
    shapes: dict[str, Any] = {}
    for name, argument, axis, low, high in axes:
        name = name or f"{argument}_dim{axis}".replace("-", "_")
        if low >= high or not name.isidentifier():
            raise RushlightError("--dynamic needs a name like a variable's, and MIN below MAX.")
        shapes.setdefault(argument, {})[axis] = torch.export.Dim(name, min=low, max=high)
    return shapes


def _streamed(subject: Subject, axis: int, least: int, most: int) -> tuple[Subject, Any]:
    chunk: Any = least
    if most > least:
        units = torch.export.Dim("frames", max=most // least)
        chunk = units if least == 1 else least * units
    program, delay = rushlight.stream(subject.source, subject.first_call, axis=axis, chunk=chunk)
    return Subject(program, _examples_of(program), subject.model_name), delay


def _quantized(subject: Subject, options: Namespace) -> tuple[Subject, QuantizationError]:
    """Quantises. The calibration's calls become the examples, since others may leave its range."""
    calls = read_calls(options.int8, subject.signature(), options.sample_rate)
    on_npu = options.target == "tosa" and bool(options.vela)
    with progress() as stage:
        stage("calibrating")
        program = rushlight.quantize(
            subject.source,
            calls,
            keep_float=options.keep_float,
            int8_io=options.int8_io or on_npu,
            dynamic_shapes=subject.dynamic_shapes,
            max_error=options.max_error,
            integer_only=options.integer_only or (on_npu and not options.keep_float),
        )
        stage("measuring the error")
        error = rushlight.quantization_error(
            program, subject.source, calls, dynamic_shapes=subject.dynamic_shapes
        )
    made = Subject(program, [], subject.model_name)
    examples = read_calls(options.int8, made.signature(), options.sample_rate)
    return replace(made, examples=examples), error


def _open(options: Namespace) -> Subject:
    if not is_model_file(options.model):
        if options.shape or options.state or options.constant:
            raise RushlightError("--shape, --state and --constant are for .onnx and .tflite files.")
        return open_model(options.model, options.trust)
    if options.dynamic:
        raise RushlightError("For this file, let a length vary with --shape, as in x=1,n:256.")

    def length(given: Any) -> Any:
        return (
            given if type(given) is int else torch.export.Dim(given[0], min=given[1], max=given[2])
        )

    shapes = {name: [*map(length, lengths)] for name, lengths in options.shape}
    state, constants, file = dict(options.state), dict(options.constant), Path(options.model)
    program = rushlight.import_model(file, shapes=shapes, state=state, constants=constants)
    return Subject(program, _examples_of(program), file.stem, file=file)


def open_model(text: str, trust: bool) -> Subject:
    file, _, function = text.rpartition(":")
    if file.endswith(".py"):
        return _from_function(Path(file), function)
    if text.endswith(".py"):
        raise RushlightError(f"Name the function that builds the model, as in {text}:build.")
    if Path(text).is_dir():
        raise RushlightError(f"{text} is a folder. MODEL is a model file, or file.py:function.")
    with quiet():
        program = open_program(text, trust)
    return Subject(program, _examples_of(program), Path(text).stem)


def _examples_of(program: ExportedProgram) -> Calls:
    args, kwargs = program.example_inputs or (None, {})
    return [] if args is None else [(*args, *kwargs.values())]


def _from_function(file: Path, function: str) -> Subject:
    if not file.is_file():
        raise RushlightError(f"{file} does not exist.")
    sys.path.insert(0, str(file.resolve().parent))
    try:
        torch.manual_seed(0)  # so that every command sees the same random weights
        made = runpy.run_path(str(file), run_name=file.stem).get(function)
        if not callable(made):
            raise RushlightError(f"{file} has no function named {function!r}.")
        result = made()
    except RushlightError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f":{f.lineno}" for f in reversed(frames) if f.filename == str(file)), "")
        raise RushlightError(f"{file}{line}: {type(error).__name__}: {first_line(error)}") from None
    if isinstance(result, ExportedProgram):
        return Subject(result, _examples_of(result), file.stem)
    if not (isinstance(result, tuple | list) and len(result) == 2 and is_python(result[0])):
        raise RushlightError(
            f"{file}:{function} must return a module and its example arguments, as in: "
            "def build(): return Net().eval(), (torch.zeros(1, 8),)"
        )
    module, examples = result
    calls = examples if isinstance(examples, list) else [examples]
    return Subject(module, [example_inputs(module, call, None)[0] for call in calls])


def _random_calls(signature: Signature, examples: Calls, varies_bytes: bool) -> Calls:
    """The example call, then copies with random floats and bools. Integers may be indices.

    In a model file, though, narrow integers are codes.
    """
    rng = torch.Generator().manual_seed(0)
    ports = signature.tensor_inputs
    zeros = (torch.zeros(p.shape, dtype=getattr(torch, p.torch_dtype or p.dtype)) for p in ports)
    first = examples[0] if examples else tuple(assemble(signature.arguments, zeros).values())

    def varied(x: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(x.shape, generator=rng)
        if x.is_floating_point():
            return noise.to(x.dtype)
        if varies_bytes and x.dtype in (torch.int8, torch.uint8, torch.int16):
            return torch.empty_like(x).random_(torch.iinfo(x.dtype).min, None, generator=rng)
        return noise > 0 if x.dtype is torch.bool else x.clone()

    others = range(RANDOM_CALLS - 1)
    return [first, *(pytree.tree_map_only(torch.Tensor, varied, first) for _ in others)]
