"""The C that runs Vela's command streams through Arm's driver for the Ethos-U."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rushlight.bundle.contents import bytes_of
from rushlight.bundle.manifest import Bundle, Manifest, Site, Status
from rushlight.bundle.report import Copy
from rushlight.bundle.tosa import CACHE_LINE, TARGET, CommandStream, Placement, TosaPort
from rushlight.c.emit.build_files import filled_in
from rushlight.c.emit.header import prototype
from rushlight.c.emit.public_functions import PublicFunction
from rushlight.c.emit.weight_storage import byte_array, byte_array_macros
from rushlight.c.emit.writer import Writer
from rushlight.errors import Origin

_ALIGNMENT = 16
_DRIVER_FAILED, _TOO_WIDE = -1, -2
"""What `NAME_run_on_npu` returns, beside the number of a check that failed."""
_STATE_IS_SAFE = (
    "Vela overwrites its inputs, so the state lies apart. With delegate='tosa' it stays in place"
)


def with_npu_files(bundle: Bundle) -> Bundle:
    """Adds `NAME_run_on_npu`, and counts its copies.

    It goes in a subfolder, so that a build of `*.c` with a hook of its own needs no NPU driver.
    """
    manifest, name = bundle.manifest, bundle.manifest.name
    values = {"name": name, "NAME": name.upper(), "bytes": str(max(manifest.report.npu_bytes, 1))}
    values |= {"driver_failed": str(_DRIVER_FAILED), "too_wide": str(_TOO_WIDE)}
    values |= {"cache_line": str(CACHE_LINE), "streams": _tables(bundle)}
    files = {f"npu/{name}_npu.{kind}": filled_in(f"model_npu.{kind}", **values) for kind in "hc"}
    cmake = bytes_of(bundle.files["CMakeLists.txt"]) + filled_in("model_npu.cmake", name=name)
    if manifest.target == TARGET:
        cmake += f"target_link_libraries({name} PUBLIC {name}_npu)\n".encode()
    report = replace(manifest.report, copies=(*manifest.report.copies, *_copies(manifest)))
    return Bundle(
        replace(manifest, report=report), {**bundle.files, **files, "CMakeLists.txt": cmake}
    )


def _tables(bundle: Bundle) -> str:
    manifest, w, rows = bundle.manifest, Writer(), []
    streams = {stream.source: stream for stream in manifest.report.streams}
    w.lines(*byte_array_macros(manifest.name, _ALIGNMENT))
    for number, file in enumerate(manifest.tosa_files):
        if not (stream := streams.get(file.path)):
            rows.append("{NULL, NULL, 0, {0}, 0, 0, NULL},")
            continue
        commands, weights = (
            bytes_of(bundle.files[n]) for n in (stream.commands_file, stream.weights_file)
        )
        w.lines(byte_array(f"commands_{number}", commands, "static "))
        w.lines(byte_array(f"weights_{number}", weights or bytes(1), "static "))
        with w.block(f"static const port ports_{number}[] =", "};"):
            for p in (*stream.inputs, *stream.outputs):
                w.line(f"{{{_kind(manifest, number, p)}, {p.region}, {p.offset}, {p.bytes}}},")
        sizes = ", ".join(map(str, stream.region_bytes))
        counts = f"{len(stream.inputs)}, {len(stream.outputs)}, ports_{number}"
        rows.append(
            f"{{&commands_{number}, &weights_{number}, {len(commands)}, {{{sizes}}}, {counts}}},"
        )
    with w.block("static const command_stream streams[] =", "};"):
        w.lines(*rows)
    return w.text


def _kind(manifest: Manifest, method: int, port: Placement) -> str:
    """The `port_kind` in C. A partition's ports are plain, since its caller converts them."""
    if manifest.target != TARGET:
        return "PLAIN"
    if port.role == "status":
        return "STATUS"
    signature = manifest.signatures[method]
    dtypes = {
        "input": [each.dtype for each in signature.inputs],
        "output": [each.dtype for each in signature.outputs],
        "state": [each.dtype for each in manifest.states],
    }
    return "WIDE" if dtypes[port.role][port.number] == "int64" else "PLAIN"


def _copies(manifest: Manifest) -> Iterator[Copy]:
    def copy(stream: CommandStream, port: Placement, direction: str) -> Copy:
        what, reason = f"{port.role} {port.number} of {stream.source}", "Vela fixes its place"
        if port.role == "state":
            what = f"the state {manifest.states[port.number].format.names[0]}"
            reason = _STATE_IS_SAFE
        return Copy(f"{what}, {direction} the NPU", port.bytes, reason, Origin())

    for stream in manifest.report.streams:
        yield from (copy(stream, port, "to") for port in stream.inputs)
        yield from (copy(stream, port, "from") for port in stream.outputs)


def method_on_npu(
    manifest: Manifest, number: int, method: PublicFunction, sites: list[Site]
) -> str:
    """The C of a method that is one command stream. It adds to `sites` where it can fail."""
    name, file, w = manifest.name, manifest.tosa_files[number], Writer()
    arguments = [argument.place.area for argument in method.arguments]
    pointers = {
        "input": arguments,
        "output": arguments[len(manifest.signatures[number].inputs) :],
        "state": [f"STATE({state.offset})" for state in manifest.states],
    }

    def listed(ports: Sequence[TosaPort]) -> str:
        return ", ".join(pointers[p.role][p.number] for p in ports if p.role != "status") or "NULL"

    failures = {
        f"failure == {code}": (Status.of(check.fault), Site(check.origin, check.message))
        for code, check in enumerate(file.checks, 1)
    }
    too_wide = Site(Origin(), "an integer does not fit in int32")
    failures[f"failure == {_TOO_WIDE}"] = Status.ERROR_ASSERTION, too_wide
    failures["failure"] = Status.ERROR_KERNEL, Site(Origin(), "the NPU's driver failed")
    with w.block(prototype(name, method, arguments)):
        w.line(" ".join(f"(void){each};" for each in ("context", "state", *arguments)))
        w.line(f"const void *const inputs[] = {{{listed(file.inputs)}}};")
        w.line(f"void *const outputs[] = {{{listed(file.outputs)}}};")
        w.line(f"const int failure = {name}_run_on_npu(scratch, {number}, inputs, outputs);")
        for test, (status, site) in failures.items():
            w.line(f"if ({test}) return FAILED({len(sites)}, {name.upper()}_{status.name});")
            sites.append(site)
        w.line(f"return {name.upper()}_OK;")
    return w.text
