"""The files around a model's functions: its source, the headers that it needs, and CMake's."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files

from rushlight.bundle.manifest import Contents, Manifest
from rushlight.c.emit.header import NOTICE, section_macro
from rushlight.c.emit.weight_storage import WeightStorage
from rushlight.c.emit.writer import Writer
from rushlight.c.kernels.elements import INTEGER_HEADER
from rushlight.targets import Target

FLOAT_FLAGS = ("-std=c99", "-fno-fast-math", "-fno-math-errno", "-ffp-contract=off")
"""The flags that decide the results of float arithmetic."""
C_FLAGS = ("-O2", "-fomit-frame-pointer", *FLOAT_FLAGS)
"""Python's builds and CMake's both pass these, so they have the same results and the same stack."""
_INCLUDE = re.compile(r'#include "(rushlight_\w+\.h)"')


@dataclass(frozen=True)
class TargetCode:
    """A model's code for one instruction set."""

    target: Target
    headers: Collection[str]
    """The headers that its kernels need."""
    externals: Collection[str]
    """The prototypes of the user's functions."""
    code: str

    @property
    def includes(self) -> list[str]:
        integers = [self.target.int8_header] if INTEGER_HEADER in self.headers else []
        return [self.target.header, "rushlight_math.h", *integers, *sorted(self.headers)]


def included(name: str) -> str:
    """The text of a file that does not vary."""
    places = (files("rushlight").joinpath(f"{at}/{name}") for at in ("c/emit/include", "targets"))
    return next(place for place in places if place.is_file()).read_text("utf-8")


def filled_in(template: str, /, **values: str) -> bytes:
    """The text of a file, with a value in place of each `@key@`."""
    return re.sub(r"@(\w+)@", lambda match: values[match[1]], included(template)).encode()


def with_includes(names: Iterable[str]) -> dict[str, str]:
    """The text of each of our headers, and of those that it includes in turn."""
    texts = {name: included(name) for name in names}
    nested = {name for text in texts.values() for name in _INCLUDE.findall(text)}
    return with_includes([*texts, *sorted(nested)]) if nested - set(texts) else texts


def source_files(storage: WeightStorage, versions: Sequence[TargetCode]) -> dict[str, Contents]:
    """With a second version, the preprocessor falls back on it where the first cannot run."""
    w = Writer()
    w.comment(NOTICE)
    w.lines(*section_macro("RL_SECTION", f"{storage.prefix.upper()}_KERNEL_SECTION"), "")
    text, *baseline = (_source(storage, each) for each in versions)
    if baseline:
        text = f"#if {versions[0].target.condition}\n{text}#else\n{baseline[0]}#endif\n"
    fixed = [name for each in versions for name in each.includes]
    fixed += ["rushlight_weights.h"] * bool(storage.external_file)
    sources = {f"{storage.prefix}.c": w.text + text, **with_includes(fixed)}
    return {**{name: text.encode() for name, text in sources.items()}, **storage.files()}


def _source(storage: WeightStorage, version: TargetCode) -> str:
    w = Writer()
    for header in (f"{storage.prefix}.h", *version.includes):
        w.lines(f'#include "{header}"', "")  # apart, so that no formatter changes their order
    w.lines(*storage.declarations(), *version.externals, "")
    return w.text + version.code


def pool_files(manifest: Manifest) -> dict[str, Contents]:
    """The optional pool of threads, which is not among the model's own sources."""
    file = manifest.pool_file
    return {file: filled_in("model_threads.c", name=manifest.name)} if file else {}


def cmake_file(manifest: Manifest, target: Target) -> bytes:
    def quoted(paths: Iterable[str]) -> str:
        return " ".join(
            f"[==[{path}]==]" if set(path) & set(' $"\\;#()') else path for path in paths
        )

    text = filled_in(
        "model.cmake",
        name=manifest.name,
        NAME=manifest.name.upper(),
        flags=" ".join(C_FLAGS),
        target_flags=" ".join(target.flags),
        includes=quoted([".", *manifest.include_dirs]),
        sources=quoted(manifest.sources),
    )
    return text + filled_in("model_threads.cmake", name=manifest.name) * (manifest.threads > 1)
