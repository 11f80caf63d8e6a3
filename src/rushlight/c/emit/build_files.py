"""The files around a model's functions: its source, the headers that it needs, and CMake's."""

from collections.abc import Collection, Iterable
from importlib.resources import files

from rushlight.bundle.manifest import Contents, Manifest
from rushlight.c.emit.header import NOTICE
from rushlight.c.emit.weight_storage import WeightStorage
from rushlight.c.emit.writer import Writer
from rushlight.c.kernels.elements import INTEGER_HEADER
from rushlight.targets import Target

FLOAT_FLAGS = ("-std=c99", "-fno-fast-math", "-fno-math-errno", "-ffp-contract=off")
"""What decides the results of float arithmetic. Python's builds and CMake's both pass these."""


def included(name: str) -> str:
    """The text of a file that does not vary."""
    places = (files("rushlight").joinpath(f"{at}/{name}") for at in ("c/emit/include", "targets"))
    return next(place for place in places if place.is_file()).read_text()


def source_files(
    storage: WeightStorage,
    target: Target,
    headers: Collection[str],
    externals: Iterable[str],
    code: str,
) -> dict[str, Contents]:
    """The kernels ask for `headers`, and `externals` declare the user's functions."""
    integers = [target.int8_header] if INTEGER_HEADER in headers else []
    needed = [target.header, "rushlight_math.h", *integers, *sorted(headers)]
    w = Writer()
    w.comment(NOTICE)
    for header in (f"{storage.prefix}.h", *needed):  # in an order that no formatter should change
        w.lines(f'#include "{header}"', "")
    w.lines(*storage.declarations(), *externals, "")
    fixed = ["rushlight_base.h", *needed, *["rushlight_weights.h"] * bool(storage.external_file)]
    sources = {f"{storage.prefix}.c": w.text + code, **{name: included(name) for name in fixed}}
    return {**{name: text.encode() for name, text in sources.items()}, **storage.files()}


def pool_files(manifest: Manifest) -> dict[str, Contents]:
    """The optional pool of threads, which is not among the model's own sources."""
    text = included("model_threads.c").replace("@name@", manifest.name)
    return {manifest.pool_file: text.encode()} if manifest.pool_file else {}


def cmake_file(manifest: Manifest, target: Target) -> bytes:
    def quoted(paths: Iterable[str]) -> str:
        return " ".join(
            f"[==[{path}]==]" if set(path) & set(' $"\\;#()') else path for path in paths
        )

    text = included("model.cmake") + included("model_threads.cmake") * (manifest.threads > 1)
    for key, value in (
        ("name", manifest.name),
        ("flags", " ".join(FLOAT_FLAGS)),
        ("target_flags", " ".join(target.flags)),
        ("includes", quoted([".", *manifest.include_dirs])),
        ("sources", quoted(manifest.sources)),
    ):
        text = text.replace(f"@{key}@", value)
    return text.encode()
