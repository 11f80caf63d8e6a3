"""Generates C that gives every model the same entry points, so one harness can call any model."""

from rushlight.bundle.manifest import Bundle, Contents, Manifest
from rushlight.c.emit.writer import Writer

PROFILING = ("-DRL_PROFILE", "-DRL_STEP(n)={extern void rl_step(int); rl_step(n);}")


def source_inputs(bundle: Bundle) -> tuple[dict[str, Contents], list[str]]:
    """The files that a build of the model reads, and the compiler's arguments that name them."""
    manifest = bundle.manifest
    unread = {manifest.weights_file, *(library.path for library in manifest.libraries)}
    needed = {name: each for name, each in bundle.files.items() if name not in unread}
    includes = ["-I.", *(f"-I./{folder}" for folder in manifest.include_dirs)]
    return needed, [*includes, *(f"./{source}" for source in manifest.sources)]


def build_inputs(bundle: Bundle, harness: bytes) -> tuple[dict[str, Contents], list[str]]:
    """The same, for a model and a harness as one program."""
    needed, arguments = source_inputs(bundle)
    needed |= {"rushlight_entry.h": entry_header(bundle.manifest), "rushlight_harness.c": harness}
    return needed, [*arguments, "rushlight_harness.c"]


def entry_header(manifest: Manifest) -> bytes:
    """The text of `rushlight_entry.h`. A frame is the context, state, scratch and arguments."""
    w = Writer()
    w.lines(f'#include "{manifest.name}.h"', "")
    for part in ("context", "state", "scratch"):
        w.line(f"typedef {manifest.name}_{part} rl_{part};")
    if manifest.pool_file:
        w.lines(*(f"#define rl_{v}_threads {manifest.name}_{v}_threads" for v in ("start", "stop")))
    with w.block("static inline int rl_reset_frame(void *const *frame)"):
        w.line(f"return {manifest.name}_reset(frame[0], frame[1]);")
    with w.block("static inline int rl_call_frame(int method, void *const *frame)"):
        for number, signature in enumerate(manifest.signatures):
            slots = range(3 + len(signature.inputs) + len(signature.outputs))
            sizes = range(3, 3 + len(signature.sizes))
            given = (f"{'*(const int32_t *)' * (slot in sizes)}frame[{slot}]" for slot in slots)
            call = f"{manifest.functions[number]}({', '.join(given)})"
            w.line(f"if (method == {number}) return {call};")
        w.line("return -1;")
    return w.text.encode()
