"""C that gives every model the same entry points, so that one harness can call any of them."""

from rushlight.bundle.manifest import Manifest
from rushlight.c.writer import Writer


def entry_points(manifest: Manifest) -> bytes:
    """The text of `rushlight_entry.h`. A frame is the context, state, scratch and arguments."""
    w = Writer()
    w.lines(f'#include "{manifest.name}.h"', "")
    for part in ("context", "state", "scratch"):
        w.line(f"typedef {manifest.name}_{part} rl_{part};")
    with w.block("static inline int rl_reset_frame(void *const *frame)"):
        w.line(f"return {manifest.name}_reset(frame[0], frame[1]);")
    with w.block("static inline int rl_call_frame(int method, void *const *frame)"):
        for number, signature in enumerate(manifest.signatures):
            slots = range(3 + len(signature.inputs) + len(signature.outputs))
            call = f"{manifest.functions[number]}({', '.join(f'frame[{slot}]' for slot in slots)})"
            w.line(f"if (method == {number}) return {call};")
        w.line("return -1;")
    return w.text.encode()
