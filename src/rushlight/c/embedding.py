"""The two homes of the weight blob: inside the program, or in a file that the caller provides."""

from collections.abc import Sequence

import numpy as np

from rushlight.bundle.manifest import Contents
from rushlight.c.header import NOTICE
from rushlight.c.weights import ALIGNMENT, Blob, Weight
from rushlight.c.writer import Writer

LARGEST_LITERAL_BYTES = 8 << 20
"""Beyond this, weights are external by default, and embedding them takes the assembler."""
_BYTES_PER_LINE = 48


class Embedded:
    def __init__(self, prefix: str) -> None:
        self.prefix, self.blob = prefix, Blob()
        self.external_file: str | None = None

    def opening(self, most_weights: int) -> list[str]:
        return [f"const u8 *const weights = {self.prefix}_weights;"]

    def reach(self, weights: Sequence[Weight]) -> tuple[list[str], list[str]]:
        return [], [f"WEIGHTS({self.blob.offset(each)})" for each in weights]

    def macros(self) -> dict[str, int]:
        return {}

    def declarations(self) -> list[str]:
        return [f"extern const unsigned char {self.prefix}_weights[];"] if self.blob else []

    def files(self) -> dict[str, Contents]:
        if not self.blob:
            return {}
        if self.blob.size > LARGEST_LITERAL_BYTES:
            return _linked(self.prefix, self.blob, f"{self.prefix}_weights.c")
        return {f"{self.prefix}_weights.c": _literal(self.prefix, self.blob)}


class External:
    def __init__(self, prefix: str) -> None:
        self.prefix, self.blob = prefix, Blob()
        self.window_bytes = 0

    @property
    def external_file(self) -> str | None:
        return f"{self.prefix}.weights" if self.blob else None

    def opening(self, most_weights: int) -> list[str]:
        return [
            f"const void *w[{most_weights}];",
            "const int unusable = check_weights(context);",
            f"if (unusable) return ({self.prefix}_status)unusable;",
        ]

    def reach(self, weights: Sequence[Weight]) -> tuple[list[str], list[str]]:
        fetches, slot = [], 0
        for number, each in enumerate(weights):
            extent = f"{self.blob.offset(each)}, {each.data.nbytes}"
            fetches.append(f"fetch(context, &w[{number}], {extent}, {slot})")
            slot += -(-each.data.nbytes // ALIGNMENT) * ALIGNMENT
        self.window_bytes = max(self.window_bytes, slot)
        return fetches, [f"w[{number}]" for number in range(len(weights))]

    def macros(self) -> dict[str, int]:
        return (
            {"WEIGHTS_BYTES": self.blob.size, "WINDOW_BYTES": self.window_bytes}
            if self.blob
            else {}
        )

    def declarations(self) -> list[str]:
        if not self.blob:
            return []
        macro, header = self.prefix.upper(), ", ".join(map(str, self.blob.header))
        return [
            f"#define CONTEXT {self.prefix}_context",
            f"#define STATUS(name) {macro}_##name",
            f"#define BLOB_BYTES {macro}_WEIGHTS_BYTES",
            f"#define WINDOW_BYTES {macro}_WINDOW_BYTES",
            f"static const unsigned char blob_header[] = {{{header}}};",
            '#include "rushlight_weights.h"',
        ]

    def files(self) -> dict[str, Contents]:
        return _linked(self.prefix, self.blob, f"{self.prefix}_weights.S") if self.blob else {}


def _literal(prefix: str, blob: Blob) -> bytes:
    """One string, which compilers read many times faster than a list of numbers."""
    w = Writer()
    w.comment(NOTICE)
    w.lines("#if defined(__GNUC__)", '#pragma GCC diagnostic ignored "-Woverlength-strings"')
    w.lines(f"__attribute__((aligned({ALIGNMENT})))", "#endif")
    w.line(f"const unsigned char {prefix}_weights[] =")
    data = b"".join(blob.chunks())
    rows = np.frombuffer(data + bytes(-len(data) % _BYTES_PER_LINE), np.uint8)
    escapes = np.array([b"\\%03o" % byte for byte in range(256)], "S4")
    text = escapes[rows].view(np.uint8).reshape(-1, 4 * _BYTES_PER_LINE)
    lines = np.pad(text, ((0, 0), (1, 2)), constant_values=ord('"'))
    lines[:, -1] = ord("\n")
    return w.text.encode() + lines.tobytes() + b";\n"


def _linked(prefix: str, blob: Blob, source: str) -> dict[str, Contents]:
    """The blob, and a source that links it in. The assembler finds it on the include path."""
    w = Writer()
    w.comment(NOTICE)
    for system, symbol, section in (
        ("#if defined(__APPLE__)", f"_{prefix}_weights", "__TEXT,__const"),
        ("#else", f"{prefix}_weights", f'.rodata.{prefix}_weights,"a"'),
    ):
        lines = [
            f".pushsection {section}",
            f".balign {ALIGNMENT}",
            f".globl {symbol}",
            f"{symbol}:",
        ]
        lines += [f'.incbin "{prefix}.weights"', ".popsection"]
        if source.endswith(".c"):
            quoted = (line.replace('"', '\\"') for line in lines)
            lines = ["__asm__(", *(f'    "{line}\\n"' for line in quoted), ");"]
        elif system == "#else":
            lines.append('.section .note.GNU-stack,"",%progbits')
        w.lines(system, *lines)
    w.line("#endif")
    return {source: w.text.encode(), f"{prefix}.weights": blob}
