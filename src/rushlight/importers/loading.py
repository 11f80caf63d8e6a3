"""`rushlight.import_model`: reads a file, checks it, and exports it."""

import os
from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from rushlight.errors import RushlightError, checked_path, missing_extra
from rushlight.graph.import_options import note_options
from rushlight.graph.operators import outputs_of
from rushlight.graph.quiet import first_line
from rushlight.graph.signature import user_inputs
from rushlight.graph.torch_internals import register_quantized_operators
from rushlight.graph.values import describe_value
from rushlight.importers.exporting import export
from rushlight.importers.graph import LARGEST_FILE_BYTES, MOST_NODES, BadFile, Graph
from rushlight.importers.interface import apply_options, point_out_pairs
from rushlight.importers.rules import Rules

_FORMATS = {".onnx": ("onnx", "onnx"), ".tflite": ("tflite", "ai_edge_litert")}
"""By suffix: the importer, which is also the extra, and the library that it needs."""
_TORCHSCRIPT = (
    "is TorchScript or a PyTorch checkpoint. Compile the Python module that it came from, or "
    "convert TorchScript with torch.onnx.export(torch.jit.load(path), args, 'model.onnx', "
    "dynamo=False)."
)
_KERAS = (
    "is a Keras model. Convert it with "
    "tf.lite.TFLiteConverter.from_keras_model(keras.saving.load_model(path)).convert()."
)
_FOREIGN = dict.fromkeys((".pt", ".pth", ".jit", ".ts", ".ptl", ".torchscript"), _TORCHSCRIPT)
_FOREIGN |= dict.fromkeys((".keras", ".h5", ".hdf5"), _KERAS)
_MOST_LISTED = 20


def is_model_file(source: object) -> bool:
    """Whether it is the path of an .onnx or .tflite file."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _FORMATS


def way_to_convert(path: str | os.PathLike[str]) -> str | None:
    """For a TorchScript or Keras file, as the end of a sentence that begins with its name."""
    return _FOREIGN.get(Path(path).suffix.lower())


def import_model(
    path: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> ExportedProgram:
    """Reads an .onnx or .tflite file, and returns it as an `ExportedProgram`.

    `path` names the file. Reading it needs the extra `onnx` or `tflite`. The other arguments are
    dicts whose keys are the file's own names for its inputs.
    `shapes` gives an input's shape where the file leaves it open. Each length is an integer, or a
    `torch.export.Dim` with a `max` if it is to vary.
    `state` maps an input to the output that feeds it on the next call. The program then keeps that
    value itself, in a buffer that starts at zero, and has neither the input nor the output.
    `constants` fixes an input to a number or an array, so that the program no longer takes it.
    The remaining inputs and outputs keep their order.
    """
    file = checked_path(path, "import_model")
    for name, option in {"shapes": shapes, "state": state, "constants": constants}.items():
        if not isinstance(option, Mapping | None):
            raise RushlightError(
                f"{name} must be a dict by the names of inputs, and is {option!r}."
            )
    register_quantized_operators()
    try:
        whole, rules = _read(file)
        graph, arguments = apply_options(whole, shapes or {}, state or {}, constants or {})
        program = export(graph, arguments, rules)
    except BadFile as problem:
        text = " ".join("".join(c if c.isprintable() else " " for c in str(problem)).split())
        raise RushlightError(f"{file} {text}") from None
    fixed = {name: graph.constants[name] for name in constants or {}}
    lengths = {name: list(shape) for name, shape in (shapes or {}).items()}
    options = {"shapes": lengths, "state": dict(state or {}), "constants": fixed}
    note_options(program, options, graph.rounds_twice)
    taken = zip((each.name for each in arguments), user_inputs(program), strict=True)
    given = zip(reversed(graph.outputs), reversed(outputs_of(program.graph)), strict=False)
    point_out_pairs(
        *({n: describe_value(x.meta["val"]) for n, x in each} for each in (taken, given))
    )
    return program


def _read(file: Path) -> tuple[Graph, Rules]:
    if not is_model_file(file):
        raise BadFile(way_to_convert(file) or "is neither an .onnx nor a .tflite file.")
    extra, library = _FORMATS[file.suffix.lower()]
    try:
        import_module(library)
    except ImportError:
        raise missing_extra(f"Reading {file.name}", extra) from None
    importer = import_module(f"rushlight.importers.{extra}")
    try:
        if not file.is_file():
            raise BadFile("is not a file." if file.exists() else "does not exist.")
        if file.stat().st_size > LARGEST_FILE_BYTES:
            raise BadFile(f"is beyond the limit of {LARGEST_FILE_BYTES:,} bytes.")
        graph: Graph = importer.read(file)
    except RushlightError:
        raise
    except OSError as error:
        raise BadFile(f"cannot be read: {(error.strerror or first_line(error)).lower()}.") from None
    except Exception as error:  # each library has errors of its own
        raise BadFile(f"is damaged, or is not {extra}: {first_line(error)[:200]}") from None
    _check_operators(graph, importer.RULES)
    return graph, importer.RULES


def _check_operators(graph: Graph, rules: Rules) -> None:
    nodes = [node for each in graph.walk() for node in each.nodes]
    if len(nodes) > MOST_NODES:
        raise BadFile(f"is beyond the limit of {MOST_NODES:,} nodes.")
    lacking = [node for node in nodes if node.operator not in rules.table]
    firsts = {node.operator: node.name for node in reversed(lacking)}
    counts = Counter(node.operator for node in lacking).most_common(_MOST_LISTED)
    listed = (f"{op} (`{firsts[op]}`{f' and {n - 1} more' * (n > 1)})" for op, n in counts)
    if lacking:
        raise BadFile(f"has operators that rushlight lacks: {', '.join(listed)}.")
