"""Where the blob is stored: inside the program, or in a file that the caller provides."""

from collections.abc import Sequence

import numpy as np

from rushlight.bundle.manifest import Contents
from rushlight.c.emit.header import NOTICE, alignment_macro, section_macro
from rushlight.c.emit.writer import Writer
from rushlight.c.index.expression import Weight
from rushlight.c.weights.blob import ALIGNMENT, Blob
from rushlight.ir.types import round_up

LARGEST_LITERAL_BYTES = 8 << 20
"""Beyond this, weights are external by default, and embedding them takes the assembler."""
_BYTES_PER_LINE = 48
_LONGEST_STRING = 4095
"""The most bytes that every C99 compiler must accept."""
_IGNORED_WARNINGS = ("pragmas", "unknown-warning-option", "unterminated-string-initialization")


class EmbeddedWeights:
    def __init__(self, prefix: str, vector_bytes: int) -> None:
        self.prefix, self.blob = prefix, Blob(vector_bytes)
        self.external_file: str | None = None

    def prologue(self, most_weights: int) -> list[str]:
        """The first lines of a function whose kernels take up to so many weights."""
        return [f"const u8 *const weights = (const u8 *)&{self.prefix}_weights;"]

    def pointers_to(self, weights: Sequence[Weight]) -> tuple[list[str], list[str]]:
        """Conditions that fetch one kernel's weights and are true on failure, and the pointers."""
        return [], [f"WEIGHTS({self.blob.offset(each)})" for each in weights]

    def macros(self) -> dict[str, int]:
        return {}

    def declarations(self) -> list[str]:
        name = f"{self.prefix}_weights"
        return [f"extern const union {name} {name};"] if self.blob else []

    def files(self) -> dict[str, Contents]:
        if not self.blob:
            return {}
        if self.blob.size > LARGEST_LITERAL_BYTES:
            return _linked(self.prefix, self.blob, f"{self.prefix}_weights.c")
        return {f"{self.prefix}_weights.c": _literal(self.prefix, self.blob)}


class ExternalWeights:
    def __init__(self, prefix: str, vector_bytes: int) -> None:
        self.prefix, self.blob = prefix, Blob(vector_bytes)
        self.window_bytes = 0

    @property
    def external_file(self) -> str | None:
        return f"{self.prefix}.weights" if self.blob else None

    def prologue(self, most_weights: int) -> list[str]:
        return [
            f"const void *w[{most_weights}];",
            "const int unusable = check_weights(context);",
            f"if (unusable) return ({self.prefix}_status)unusable;",
        ]

    def pointers_to(self, weights: Sequence[Weight]) -> tuple[list[str], list[str]]:
        fetches, slot = [], 0
        for number, each in enumerate(weights):
            extent = f"{self.blob.offset(each)}, {each.data.nbytes}"
            fetches.append(f"fetch(context, &w[{number}], {extent}, {slot})")
            slot += round_up(each.data.nbytes, ALIGNMENT)
        self.window_bytes = max(self.window_bytes, slot)
        return fetches, [f"w[{number}]" for number in range(len(weights))]

    def macros(self) -> dict[str, int]:
        if not self.blob:
            return {}
        return {"WEIGHTS_BYTES": self.blob.size, "WINDOW_BYTES": self.window_bytes}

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


WeightStorage = EmbeddedWeights | ExternalWeights


def _literal(prefix: str, blob: Blob) -> bytes:
    w = Writer()
    w.comment(NOTICE)
    w.lines(*byte_array_macros(prefix, blob.alignment))
    w.line(byte_array(f"{prefix}_weights", b"".join(blob.chunks())))
    return w.text.encode()


def byte_array_macros(prefix: str, alignment: int) -> list[str]:
    """The macros and pragmas that must come before a `byte_array`."""
    return [
        *section_macro("PLACED", f"{prefix.upper()}_WEIGHTS_SECTION"),
        *alignment_macro("ALIGNED", alignment),
        "#if defined(__GNUC__) || defined(__clang__)",
        *(f'#pragma GCC diagnostic ignored "-W{name}"' for name in _IGNORED_WARNINGS),
        "#endif",
    ]


def byte_array(name: str, data: bytes, storage_class: str = "") -> str:
    """An array of strings, which compilers read many times faster than a list of numbers."""
    count = -(-len(data) // _LONGEST_STRING)
    length = -(-len(data) // count)
    w = Writer()
    with w.block(f"{storage_class}ALIGNED PLACED const union {name}", f"}} {name} = {{{{"):
        w.lines(f"unsigned char strings[{count}][{length}];", "long long alignment;")
    escapes = np.array([b"\\%03o" % byte for byte in range(256)], "S4")
    step, strings = 4 * _BYTES_PER_LINE, []
    for row in np.frombuffer(data.ljust(count * length, b"\0"), np.uint8).reshape(count, length):
        text = escapes[row].tobytes().decode()
        strings.append('"\n"'.join(text[at : at + step] for at in range(0, len(text), step)))
    return w.text + '"' + '",\n"'.join(strings) + '"}};'


def _linked(prefix: str, blob: Blob, source: str) -> dict[str, Contents]:
    """The blob, and a source that links it in. The assembler finds it on the include path."""
    name, in_c = f"{prefix}_weights", source.endswith(".c")
    section = f"{prefix.upper()}_WEIGHTS_SECTION"
    end_in_elf = ".popsection" if in_c else '.section .note.GNU-stack,"",%progbits'
    object_formats = (  # the test, the symbol, and the directives before and after it
        ("#if defined(__APPLE__)", f"_{name}", ".const", ".text"),
        ("#elif defined(_WIN32) && !defined(_WIN64)", f"_{name}", '.section .rdata,"dr"', ".text"),
        ("#elif defined(_WIN32)", name, '.section .rdata,"dr"', ".text"),
        (
            "#elif defined(__wasm__)",
            name,
            f'.section .rodata.{name},"",@',
            f".size {name}, {blob.size}",
        ),
        (f"#elif defined({section})", name, f'.pushsection {section},"a"', end_in_elf),
        ("#else", name, f'.pushsection .rodata.{name},"a"', end_in_elf),
    )
    w = Writer()
    w.comment(NOTICE)
    if in_c:
        w.lines("#if !defined(__GNUC__) && !defined(__clang__)")
        w.lines('#error "Embedding weights this large takes GCC or Clang. Make them external."')
        w.lines("#endif", "typedef int not_an_empty_file;")
    for test, symbol, before, after in object_formats:
        lines = [before, f".balign {blob.alignment}", f".globl {symbol}", f"{symbol}:"]
        lines += [f'.incbin "{prefix}.weights"', after]
        if in_c:
            # Link-time optimisation drops the include path. The assembler's error then shows this.
            lines[1:1] = [f'# 1 "{source} (needs -fno-lto, and its folder on the include path)"']
            quoted = (line.replace('"', '\\"').replace(section, f'" {section} "') for line in lines)
            lines = ["__asm__(", *(f'    "{line}\\n"' for line in quoted), ");"]
        w.lines(test, *lines)
    w.line("#endif")
    return {source: w.text.encode(), f"{prefix}.weights": blob}
