"""Adds to a model the C that replays recorded calls on a device, and times its layers there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from rushlight.bundle.contents import bytes_of
from rushlight.bundle.manifest import Bundle, Manifest
from rushlight.c.emit.build_files import filled_in
from rushlight.c.emit.header import public_type
from rushlight.c.emit.writer import Writer, string_literal
from rushlight.errors import RushlightError
from rushlight.ir.interface import Port
from rushlight.ir.types import FLOAT32, Array
from rushlight.tolerances import default_tolerances

_WORDS_PER_LINE = 8
_OWN_NAMES = ("selftest", "selftest_result", "selftest_cost", "on_step")


@dataclass(frozen=True)
class RecordedCall:
    method: int
    inputs: Sequence[Array]
    """As they were before the call, in the order of the signature's ports."""
    afterwards: Sequence[Array]
    """The inputs and then the outputs, each at its actual size."""


def with_selftest(bundle: Bundle, calls: Sequence[RecordedCall]) -> Bundle:
    """Replaces any self-test that the bundle has. It needs nothing but the manifest."""
    manifest, name = bundle.manifest, bundle.manifest.name
    if clashes := {f"{name}_{each}" for each in _OWN_NAMES}.intersection(manifest.functions):
        raise RushlightError(f"selftest needs the C name {clashes.pop()}. Rename that method.")
    steps = [manifest.report.layer_of(kernel.origin) for kernel in manifest.report.kernels]
    layers = list(dict.fromkeys(steps)) or ["the whole call"]
    recording = _Recording(manifest, calls)
    recording.layers(layers, steps or layers)
    values = {
        "name": name,
        "NAME": name.upper(),
        "calls": str(len(calls)),
        "layers": str(len(layers)),
        "has_floats": str(int(recording.has_floats)),
        "first_step": "-1" if steps else "0",
        "recording": recording.w.text,
    }
    files = {
        f"{name}_selftest.{kind}": filled_in(f"model_selftest.{kind}", **values) for kind in "hc"
    }
    if f"{name}_selftest.c" not in bundle.files:
        source, cmake = (bytes_of(bundle.files[each]) for each in (f"{name}.c", "CMakeLists.txt"))
        files[f"{name}.c"] = filled_in("model_step_hook.h", name=name) + source
        files["CMakeLists.txt"] = (
            cmake + f"\ntarget_sources({name} PRIVATE {name}_selftest.c)\n".encode()
        )
    return Bundle(manifest, {**bundle.files, **files})


class _Recording:
    """Writes the tensors of the calls, and the functions `prepare` and `call` that use them."""

    def __init__(self, manifest: Manifest, calls: Sequence[RecordedCall]) -> None:
        self.manifest, self.w, self.has_floats = manifest, Writer(), False
        self._constants: dict[tuple[str, bytes], str] = {}
        self._rooms(sorted({call.method for call in calls}))
        arguments = [[*self._arguments(call)] for call in calls]
        setups = [[*self._setups(call)] for call in calls]
        comparisons = [[*self._comparisons(call)] for call in calls]

        w, prefix = self.w, manifest.name
        with w.block("static const comparison comparisons[] =", "};"):
            w.lines(*(f"{{{row}}}," for rows in comparisons for row in rows))
            w.line("{NULL, NULL, NULL, 0, 0, 0.0f, 0.0f, false},")
        w.lines("", "/* Fills what a call writes to, and gives the number of its comparisons. */")
        with w.block("static int prepare(int number)"):
            for number, (lines, rows) in enumerate(zip(setups, comparisons, strict=True)):
                w.line(f"if (number == {number}) return {', '.join([*lines, str(len(rows))])};")
            w.line("return (void)spoil, 0;")
        fixed = f"const {prefix}_context *context, {prefix}_state *state, {prefix}_scratch *scratch"
        w.line()
        with w.block(f"static {prefix}_status call(int number, {fixed})"):
            for number, (call, own) in enumerate(zip(calls, arguments, strict=True)):
                listed = ", ".join(["context", "state", "scratch", *own])
                w.line(
                    f"if (number == {number}) return {manifest.functions[call.method]}({listed});"
                )
            w.line(f"return {prefix.upper()}_OK;")

    def layers(self, layers: Sequence[str], steps: Sequence[str]) -> None:
        self.w.line()
        with self.w.block("static const char *const layers[] =", "};"):
            self.w.lines(*(f"{string_literal(layer)}," for layer in layers))
        numbers = {layer: str(number) for number, layer in enumerate(layers)}
        self._list("static const uint32_t layer_of_step[] =", [numbers[s] for s in steps], "};")

    def _written(self, method: int) -> Iterator[tuple[int, Port]]:
        """The ports that a method writes, by their place among its arguments. Sizes come first."""
        signature = self.manifest.signatures[method]
        written = compress(enumerate(signature.ports), signature.written)
        return iter(sorted(written, key=lambda each: not each[1].bounds))

    def _rooms(self, methods: Sequence[int]) -> None:
        if not (writing := [method for method in methods if any(self._written(method))]):
            return
        with self.w.block("static union", "} room;"):
            for method in writing:
                with self.w.block("struct", f"}} method{method};"):
                    for slot, port in self._written(method):
                        self.w.line(f"{public_type(port.dtype)} t{slot}[{port.type.size or 1}];")

    def _constant(self, array: Array) -> str:
        """Written as integers, which keep every bit, and read through a union as its own type."""
        data = array.tobytes() or bytes(array.itemsize)
        if (key := (array.dtype.name, data)) not in self._constants:
            name = self._constants[key] = f"tensor{len(self._constants)}"
            words = np.frombuffer(data, f"<u{array.itemsize}")
            members = (
                f"uint{8 * array.itemsize}_t bits[{len(words)}];"
                f" {public_type(array.dtype.name)} values[{len(words)}];"
            )
            self._list(f"static const union {{ {members} }} {name} = {{", [*map(hex, words)], "}};")
        return f"{self._constants[key]}.values"

    def _list(self, opening: str, items: Sequence[str], closing: str) -> None:
        with self.w.block(opening, closing):
            for at in range(0, len(items), _WORDS_PER_LINE):
                self.w.line(f"{', '.join(items[at : at + _WORDS_PER_LINE])},")

    def _arguments(self, call: RecordedCall) -> Iterator[str]:
        written = dict(self._written(call.method))
        sizes = self.manifest.signatures[call.method].sizes
        for slot, array in enumerate(call.afterwards):
            if slot in written:
                yield _room(call, slot)
            else:
                yield str(array) if slot < len(sizes) else self._constant(array)

    def _setups(self, call: RecordedCall) -> Iterator[str]:
        for slot, port in self._written(call.method):
            function, arrays = ("copy", call.inputs) if port.mutated else ("spoil", call.afterwards)
            array = arrays[slot]
            yield f"{function}({_room(call, slot)}, {self._constant(array)}, {array.nbytes})"

    def _comparisons(self, call: RecordedCall) -> Iterator[str]:
        for slot, port in self._written(call.method):
            expected = call.afterwards[slot]
            is_float = expected.dtype == FLOAT32
            self.has_floats |= is_float
            tolerances = default_tolerances(expected, "float32", None) if is_float else (0.0, 0.0)
            fields = [string_literal(port.name), self._constant(expected), _room(call, slot)]
            fields += [str(expected.size), str(expected.itemsize), *(f"{t:e}f" for t in tolerances)]
            yield ", ".join([*fields, str(is_float).lower()])


def _room(call: RecordedCall, slot: int) -> str:
    return f"room.method{call.method}.t{slot}"
