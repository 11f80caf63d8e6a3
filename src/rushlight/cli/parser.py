"""The commands and their flags."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rushlight import __version__
from rushlight.targets import TARGETS

_EPILOGUE = """\
MODEL is a .pt2, .onnx or .tflite file, or file.py:function. The function returns a module or a
bound method, and either one tuple of example arguments or a list of them, for successive calls.

CALLS is an .npz file with one array for each input, under the input's name, and the calls along
an extra first axis. It may also be one .npy file, or a folder of .npy files named so.
Where sizes vary, an array INPUT_shape may give each call's own shape within its padded array.
For a model with one audio input it may be a .wav file, or a folder of them.

examples:
  rushlight compile model.py:build -o out --target c
  rushlight verify model.pt2 --inputs calls.npz
  rushlight run out --inputs calls.npz -o results.npz
"""
_TARGETS = f"host (the default), {', '.join(TARGETS)} or tosa"


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="rushlight",
        description="Compiles PyTorch models with state and control flow into small, fast C.",
        epilog=_EPILOGUE,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rushlight {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> ArgumentParser:
        made = commands.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=_EPILOGUE,
            formatter_class=RawDescriptionHelpFormatter,
        )
        made.add_argument("--json", action="store_true", help="print the result as JSON")
        made.add_argument(
            "--sample-rate", type=_sample_rate, metavar="HZ", help="resample .wav files to this"
        )
        return made

    compile_ = _taking_a_model(command("compile", "compile a model into a folder"))
    compile_.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="the folder"
    )
    compile_.add_argument(
        "--selftest", action="store_true", help="add C that replays the calls on the device"
    )
    _taking_calls(compile_)
    compile_.add_argument(
        "--prebuilt", action="store_true", help="add a library, so that loading needs no compiler"
    )

    verify = _taking_a_model(command("verify", "compare a compiled model with its source"))
    _taking_calls(verify)
    verify.add_argument("--rtol", type=_tolerance, help="relative tolerance (default: by type)")
    verify.add_argument("--atol", type=_tolerance, help="absolute tolerance (default: by type)")

    run = command("run", "run a saved folder over calls; this builds and runs the C in it")
    run.add_argument("folder", type=Path, metavar="DIR", help="what `compile` wrote")
    run.add_argument("--inputs", required=True, type=Path, metavar="CALLS", help="the calls")
    run.add_argument(
        "-o", "--output", required=True, type=Path, metavar="RESULTS.npz", help="the results"
    )
    run.add_argument("--method", help="which method to call (default: forward, or the only one)")

    bench = _taking_a_model(command("bench", "measure the cost of a call"))
    _taking_calls(bench)
    bench.add_argument("--profile", action="store_true", help="give the cost of each kernel")

    report = _taking_a_model(command("report", "show a model's memory, and the copies that remain"))
    _taking_calls(report)
    report.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a page with its graph and layers"
    )
    return parser


def _byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+)([KM]?)", text.upper())):
        raise ArgumentTypeError(f"{text!r} is not a number of bytes, such as 20000, 64K or 1M")
    return int(match[1]) << {"": 0, "K": 10, "M": 20}[match[2]]


def _sample_rate(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{2,5}", text):
        raise ArgumentTypeError(f"{text!r} is not a number of samples a second, such as 16000")
    return int(text)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a tolerance, such as 0 or 1e-3")


def _axis_and_chunk(text: str) -> tuple[int, int, int]:
    """The axis, and the fewest and the most frames of a call."""
    if not (match := re.fullmatch(r"(-?[0-9]+):([1-9][0-9]*)(?:\.\.([1-9][0-9]*))?", text)):
        raise ArgumentTypeError(f"{text!r} is not an axis and a number of frames, such as -1:4")
    least, most = int(match[2]), int(match[3] or match[2])
    if most % least:
        raise ArgumentTypeError(f"in {text!r}, the most frames must be a multiple of the fewest")
    return int(match[1]), least, most


def _varying_axis(text: str) -> tuple[str | None, str, int, int, int]:
    """The size's name, the input, the axis and the bounds."""
    if not (match := re.fullmatch(r"(?:(\w+)=)?(\w+):(-?[0-9]+):(?:([0-9]+)-)?([0-9]+)", text)):
        raise ArgumentTypeError(f"{text!r} is not an input, an axis and a bound, such as x:1:256")
    return match[1], match[2], int(match[3]), int(match[4] or 1), int(match[5])


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or "=" not in text:
        raise ArgumentTypeError(f"{text!r} is not an input's name, an equals sign and a value")
    return name, value


def _constant(text: str) -> tuple[str, Any]:
    name, value = _pair(text)
    with suppress(ValueError):
        return name, json.loads(value)
    raise ArgumentTypeError(f"{value!r} is not a number or a list, such as 16000 or [1,2]")


def _shape(text: str) -> tuple[str, list[int | tuple[str, int, int]]]:
    """A length that varies is its name and its bounds."""
    name, value = _pair(text)
    lengths: list[int | tuple[str, int, int]] = []
    for part in value.split(",") if value else ():
        match = re.fullmatch(r"(?:([A-Za-z_]\w*):(?:([0-9]+)-)?)?([0-9]+)", part.strip(), re.ASCII)
        if not match or (match[1] and int(match[2] or 1) >= int(match[3])):
            raise ArgumentTypeError(f"{value!r} is not a shape, such as 1,576 or 1,n:256")
        lengths.append((match[1], int(match[2] or 1), int(match[3])) if match[1] else int(match[3]))
    return name, lengths


def parse(arguments: Sequence[str]) -> Namespace:
    given, parser = list(arguments), make_parser()
    if "--stream" in given[:-1]:  # argparse would take a negative axis for a flag
        at = given.index("--stream")
        given[at : at + 2] = [f"--stream={given[at + 1]}"]
    options = parser.parse_args(given)
    if "int8" in options and not options.int8:
        if options.keep_float or options.int8_io:
            parser.error("--keep-float and --int8-io need --int8")
        if options.integer_only or options.max_error is not None:
            parser.error("--max-error and --integer-only need --int8")
    if "dynamic" in options and options.dynamic and options.stream:
        parser.error("--dynamic cannot go with --stream, whose CHUNK says how long a call is")
    if options.command == "report" and options.inputs and not options.html:
        parser.error("--inputs needs --html, whose page gives the cost of those calls")
    if options.command == "compile" and options.inputs and not options.selftest:
        parser.error("--inputs needs --selftest, which records those calls")
    return options


def _taking_calls(parser: ArgumentParser) -> None:
    default = "the model's own, or seeded random ones"
    parser.add_argument(
        "--inputs", type=Path, metavar="CALLS", help=f"the calls (default: {default})"
    )


def _taking_a_model(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("model", metavar="MODEL", help="a model file, or file.py:function")
    add = parser.add_argument_group("compile options").add_argument
    add("--target", default="host", metavar="T", help=_TARGETS)
    add("--name", help="the prefix of every name in the C (default: the model's)")
    add("--weights", choices=["embedded", "external"], help="where they go (default: by size)")
    add(
        "--weight-dtype",
        choices=["float32", "float16", "int8", "int4"],
        default="float32",
        help="how large weights are stored",
    )
    add(
        "--activation-dtype",
        choices=["float32", "int8"],
        default="float32",
        help="what products with int8 or int4 weights round their inputs to",
    )
    add(
        "--stream",
        type=_axis_and_chunk,
        metavar="AXIS:CHUNK",
        help="make a whole-sequence model take CHUNK frames a call, as in -1:4; "
        "-1:4..512 takes any multiple of 4 up to 512",
    )
    add(
        "--dynamic",
        action="append",
        default=[],
        type=_varying_axis,
        metavar="[NAME=]INPUT:AXIS:[MIN-]MAX",
        help="let this axis vary; may be repeated, and axes with one NAME are equal",
    )
    for flag, type_, form, purpose in (
        ("--shape", _shape, "INPUT=1,N:MAX", "the shape of a file's input; N:[MIN-]MAX varies"),
        ("--state", _pair, "INPUT=OUTPUT", "feed this input of a file from that output"),
        ("--constant", _constant, "INPUT=JSON", "fix this input of a file, as in sr=16000"),
    ):
        add(flag, action="append", default=[], type=type_, metavar=form, help=purpose)
    add("--int8", type=Path, metavar="CALLS", help="quantise, calibrating over these calls")
    add(
        "--keep-float",
        action="append",
        default=[],
        metavar="LAYER",
        help="with --int8, leave this layer in float; may be repeated",
    )
    add("--int8-io", action="store_true", help="with --int8, take and give int8 codes")
    add(
        "--max-error",
        type=float,
        metavar="SHARE",
        help="with --int8, use int16 and float where it takes them to stay under this, as in 0.02",
    )
    add("--integer-only", action="store_true", help="with --int8, leave no float anywhere")
    add("--threads", type=int, default=1, metavar="N", help="the most that one call may use")
    add("--seed", type=int, metavar="N", help="compile random operators, to draw from this seed")
    add("--delegate", choices=["tosa"], help="move what TOSA supports out of the C")
    add("--vela", metavar="NPU", help="compile the TOSA for an NPU, as in ethos-u85-256")
    add("--vela-system", metavar="NAME", help="Vela's system configuration")
    add("--vela-memory-mode", metavar="NAME", help="Vela's memory mode (default: Shared_Sram)")
    add("--vela-config", type=Path, metavar="FILE", help="an .ini file with more of those two")
    add("--dump", type=Path, metavar="DIR", help="write what each stage of the compiler gives")
    add("--max-ram", type=_byte_count, metavar="BYTES", help="fit in this or fail, as in 64K")
    add("--max-flash", type=_byte_count, metavar="BYTES", help="fail beyond this, as in 1M")
    add("--trust", action="store_true", help="load a .pt2 file even if that can run code from it")
    return parser
