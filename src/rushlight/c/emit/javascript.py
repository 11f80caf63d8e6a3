"""Writes the ES module that calls a model's WebAssembly, and its TypeScript declarations."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rushlight.bundle.manifest import STATUS_MEANINGS, Manifest, Status
from rushlight.c.emit.build_files import filled_in
from rushlight.c.emit.header import NOTICE
from rushlight.c.emit.public_functions import PublicArgument, PublicFunction
from rushlight.errors import describe
from rushlight.ir.interface import Formula
from rushlight.ir.state_format import ALIGNMENT
from rushlight.ir.types import round_up

MEMBER_NAMES = ("getState", "setState", "constructor", "then")
"""What no method may be called in JavaScript. With `then`, a model would pass for a promise."""
_ARRAYS = {"bool": "Uint8Array", "int64": "BigInt64Array"}


def javascript_files(
    manifest: Manifest, functions: Sequence[PublicFunction], digest: str
) -> dict[str, bytes]:
    """`digest` is that of the code and the weights."""
    name, report = manifest.name, manifest.report
    methods = [each for each in functions if each.role == "method" and not each.is_variant]
    held = {each for state in manifest.states for each in state.format.names}
    getters = [each for each in functions if each.role == "get" and each.torch_name in held]
    description = {
        "methods": [_method(name, each) for each in methods],
        "buffers": [_buffer(name, each) for each in getters],
        "stateBytes": padded(report.state_bytes),
        "scratchBytes": padded(report.scratch_bytes),
        "portBytes": max(sum(padded(a.port.type.nbytes) for a in f.arguments) for f in functions),
        "weights": manifest.weights_file,
        "statuses": [(each.name, text, each.has_site) for each, text in STATUS_MEANINGS.items()],
        "needsReset": Status.ERROR_NEEDS_RESET,
        "sites": [describe(site.origin, site.message) for site in manifest.sites],
    }
    # The WebAssembly exports a symbol of this name, so a stale file in a cache is noticed.
    stamp = description["stamp"] = f"{name}_{digest[:16]}"
    entries = (f"  {key}: {json.dumps(value)}," for key, value in description.items())
    members = (
        f"  {each.name}(...given) {{\n    return this.#call(MODEL.methods[{number}], given);\n  }}"
        for number, each in enumerate(methods)
    )
    literal, listed = "\n".join(["{", *entries, "}"]), "\n\n".join(members)
    stamped = f"/* {NOTICE} */\nvoid {stamp}(void);\nvoid {stamp}(void) {{}}\n"
    return {
        f"{name}.mjs": filled_in("model.mjs", name=name, methods=listed, description=literal),
        f"{name}.d.mts": filled_in(
            "model.d.mts",
            name=name,
            buffers="\n".join(map(_buffer_type, getters)),
            methods="\n".join(line for each in methods for line in _method_type(each)),
        ),
        f"{name}_stamp.c": stamped.encode(),
    }


def padded(size: int) -> int:
    """The room that something takes in the WebAssembly's memory, so that the next is aligned."""
    return round_up(max(size, 1), ALIGNMENT)


def _array(argument: PublicArgument) -> str:
    return _ARRAYS.get(argument.port.dtype, f"{argument.port.dtype.capitalize()}Array")


def _sides(method: PublicFunction) -> tuple[list[PublicArgument], list[PublicArgument]]:
    inputs = [each for each in method.arguments if each.is_input]
    return inputs, list(method.arguments[len(inputs) :])


# ---- What the module reads ----


def _method(prefix: str, method: PublicFunction) -> dict[str, Any]:
    ports, offset = [], 0
    for argument in method.arguments:
        ports.append(_port(argument, offset))
        offset += padded(argument.port.type.nbytes)
    count = len(_sides(method)[0])
    return {"symbol": f"{prefix}_{method.name}", "inputs": ports[:count], "outputs": ports[count:]}


def _buffer(prefix: str, getter: PublicFunction) -> dict[str, Any]:
    stem = getter.name.removeprefix("get_")
    symbols = {verb: f"{prefix}_{verb}_{stem}" for verb in ("get", "set")}
    return _port(getter.arguments[0], 0) | {"name": getter.torch_name, **symbols}


def _port(argument: PublicArgument, offset: int) -> dict[str, Any]:
    port = argument.port
    rare = {
        "bool": port.dtype == "bool",
        "mutated": port.mutated,
        "bounds": port.bounds,
        "lengths": [*map(_length, port.lengths or ())],
    }
    always = {"name": port.name, "array": _array(argument), "elements": port.type.size}
    return always | {"offset": offset} | {key: value for key, value in rare.items() if value}


def _length(formula: Formula) -> Any:
    return [formula.head, *map(_length, formula.operands)] if formula.operands else formula.head


# ---- TypeScript ----


def _remark(argument: PublicArgument) -> str:
    port = argument.port
    if port.bounds:
        return f"From {port.bounds[0]} to {port.bounds[1]}."
    text = f"{port.dtype} {port.shape_text}"
    if codes := port.quantization:
        text += f", where real = (code - {codes.zero_point}) * {codes.scale}"
    return f"{text}. The call changes it." if port.mutated else f"{text}."


def _buffer_type(getter: PublicFunction) -> str:
    (value,) = getter.arguments
    return f"  /** {_remark(value)} */\n  {json.dumps(getter.torch_name)}: {_array(value)};"


def _method_type(method: PublicFunction) -> Iterator[str]:
    def typed(argument: PublicArgument) -> str:
        return "number" if argument.port.bounds else _array(argument)

    def named(argument: PublicArgument) -> str:
        return f"{argument.name}_" if argument.name in _RESERVED_WORDS else argument.name

    inputs, outputs = _sides(method)
    rooms = [each for each in outputs if not each.port.bounds]
    yield "  /**"
    yield from (f"   * @param {named(each)} {_remark(each)}" for each in inputs)
    yield from (f"   * @param {named(each)} Room for a result: {_remark(each)}" for each in rooms)
    yield "   */"
    parameters = [f"{named(each)}{'?' * (each in rooms)}: {typed(each)}" for each in inputs + rooms]
    results = f"[{', '.join(f'{named(each)}: {typed(each)}' for each in outputs)}]"
    result = results if len(outputs) > 1 else typed(outputs[0]) if outputs else "void"
    yield f"  {method.name}({', '.join(parameters)}): {result};"


_RESERVED_WORDS = """
arguments await break case catch class const continue debugger default delete do else enum eval
export extends false finally for function if implements import in instanceof interface let new null
package private protected public return static super switch this throw true try typeof var void
while with yield
""".split()  # noqa: SIM905
