"""In other people's builds the generated C is right, or stops with an error that names the flag."""

import re
import subprocess

import numpy as np
import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch.utils._pytree import tree_leaves

import rushlight
from benchmarks import workloads
from rushlight.c import backend
from rushlight.c.emit import build_files, weight_storage
from rushlight.c.emit.names import model_prefix
from rushlight.runtime.qemu.image import Image
from rushlight.targets import TARGETS
from tests.c.programs import COMPILERS, STRICT, link, run
from tests.harness import relative_error
from tests.tools import require, require_arm_gcc, use_target

WORKLOADS = ("gru_denoiser", "ds_cnn", "autoencoder")
FLAGS = ["-O0", "-Os", "-Ofast", "-O2 -flto", "-O1 -fstack-protector-all"]
M4 = TARGETS["cortex-m4"].cross
NOT_GNU = ["-fgnuc-version=0", "-U__clang__"]
ZIG_SPELLINGS = {
    "-O0": "-O0 -fno-sanitize=undefined",
    "-Ofast": "-O3 -ffast-math",
    "-fstack-protector-all": "-Xclang -stack-protector -Xclang 3",
}
"""What gives Clang's own meaning of a flag, where `zig cc` has another."""

# A board needs no C library for this, so Clang can build it too.
BOARD = r"""
#include <stddef.h>
#include <stdint.h>
extern char stack_top[];
int main(void);
__attribute__((used)) uintptr_t __stack_chk_guard = 0x5a5aa5a5;

static void semihost(uintptr_t operation, uintptr_t argument) {
    register uintptr_t r0 __asm__("r0") = operation, r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}
static void finish(int ok) { semihost(0x18, ok ? 0x20026 : 0x20023); }
__attribute__((used)) void __stack_chk_fail(void) { finish(0); }
void on_reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20;
    int (*volatile run)(void) = main;
    finish(!run());
}
__attribute__((section(".vectors"), used)) static const struct {
    void *stack, (*handlers[3])(void);
} vectors = {stack_top, {on_reset, __stack_chk_fail, __stack_chk_fail}};
"""
SCRIPT = """ENTRY(on_reset) SECTIONS {
    .vectors 0 : { KEEP(*(.vectors)) } .text 0x21000000 : { *(.text*) } stack_top = 0x20080000;
    /DISCARD/ : { *(.ARM.exidx*) }
}"""


def client(models):
    """A program that exits with zero if each model gives what it gave under Python."""
    top, body = [], []
    for number, (model, calls) in enumerate(models, start=1):
        name = model.manifest.name
        top += [f'#include "{name}.h"', f"static {name}_state {name}_s;"]
        top += [f"static struct {{ char odd; {name}_scratch s; }} {name}_t;"]
        body += [f"{name}_reset(0, &{name}_s);"]
        for (x,), outputs in zip(calls, model.clone().run(calls), strict=True):
            outputs = [y.flatten() for y in tree_leaves(outputs)]
            listed = [", ".join(f"{v!s}f" for v in t.numpy().flat) for t in (x, torch.cat(outputs))]
            starts = np.cumsum([0, *map(len, outputs)])
            results = ", ".join(f"y + {start}" for start in starts[:-1])
            body += [
                f"{{ static const float x[] = {{{listed[0]}}}, good[] = {{{listed[1]}}};",
                f"static float y[{starts[-1]}];",
                f"if ({name}_forward(0, &{name}_s, &{name}_t.s, x, {results})) return 99;",
                f"for (int i = 0; i < {starts[-1]}; i++)",
                f"if (!(y[i] - good[i] < 1e-5f && good[i] - y[i] < 1e-5f)) return {number};\n}}",
            ]
    return "\n".join([*top, "int main(void) {", *body, "return 0; }\n"])


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """For the host and for an M4, a folder with the sources of six models and a client."""
    require(program="qemu-system-arm", install="sudo apt-get install qemu-system-arm")
    places = {target: tmp_path_factory.mktemp(target) for target in ("host", "cortex-m4")}
    models = {target: [] for target in places}
    for name in WORKLOADS:
        module, calls = workloads.load(name)
        exported = torch.export.export(module, calls[0])
        for kind, program in (("f", exported), ("q", rushlight.quantize(exported, calls[:4]))):
            for target, place in places.items():
                model = rushlight.compile(program, target=target, name=f"{name}_{kind}")
                model.save(place / model.manifest.name)
                models[target].append((model, calls[:2]))
    for target, place in places.items():
        (place / "main.c").write_text(client(models[target]))
    return places


def attempt(*command):
    """What the compiler said, if it failed."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    return done.stderr if done.returncode else None


def build_and_run(place, target, compiler, flags):
    """Gives the compiler's complaint if there is one. Otherwise the program must succeed."""
    require(module="ziglang", install="pip install ziglang")
    command, program = COMPILERS[compiler], place / "program"
    if target == "cortex-m4":
        require_arm_gcc()
        (place / "board.c").write_text(BOARD)
        (place / "board.ld").write_text(SCRIPT)
        gcc = ["arm-none-eabi-gcc", *M4.gcc_flags, "-nostartfiles"]
        command = gcc if compiler == "gcc" else [*command, *M4.clang_flags]
        command = [*command, f"-Wl,-T,{place / 'board.ld'}"]
    if compiler == "clang":
        flags = [word for flag in flags for word in ZIG_SPELLINGS.get(flag, flag).split()]
    sources = sorted(place.rglob("*.c"))
    includes = {f"-I{source.parent}" for source in sources}
    libraries = ["-lm"] * (compiler == "gcc")
    if said := attempt(*command, *flags, *sorted(includes), *sources, *libraries, "-o", program):
        return said
    board = f"qemu-system-arm -M {M4.board.name} -nographic -nic none -semihosting -kernel".split()
    run(*board * (target == "cortex-m4"), program, timeout=120, stdin=subprocess.DEVNULL)
    return None


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("target", ["host", "cortex-m4"])
def test_workloads_are_right_under_common_flags(projects, target, compiler, flags):
    said = build_and_run(projects[target], target, compiler, flags.split())
    if flags == "-Ofast":
        assert re.search(r"error: .*-Ofast.*Add -fno-fast-math", said)
    else:
        assert said is None


def small_project(place, target="c", layer=None, **options):
    """A layer and a sigmoid, whose rounding fast math would optimise away."""
    torch.manual_seed(0)
    module = torch.nn.Sequential(layer or torch.nn.Linear(32, 150), torch.nn.Sigmoid()).eval()
    calls = [(4 * torch.randn(4, 32),) for _ in range(2)]
    source = rushlight.quantize(module, calls) if target == "cortex-m4" else module
    model = rushlight.compile(
        source, calls[0] * (source is module), target=target, name="net", **options
    )
    assert relative_error(model.run(calls), [module(*call) for call in calls]) < 0.02
    model.save(place / "net")
    (place / "main.c").write_text(client([(model, calls)]))
    return place


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return small_project(tmp_path_factory.mktemp("small"))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    "flags",
    [
        "-ffast-math",
        "-ffinite-math-only",
        "-funsafe-math-optimizations",
        "-freciprocal-math",
        "-ffast-math -fno-finite-math-only",
    ],
)
def test_each_part_of_fast_math_is_harmless_or_has_an_error_whose_advice_works(
    small, compiler, flags
):
    if said := build_and_run(small, "host", compiler, ["-O2", *flags.split()]):
        assert re.search(r"error: .*Add -fno-fast-math", said)
        assert not build_and_run(small, "host", compiler, ["-O2", *flags.split(), "-fno-fast-math"])


def test_x87_arithmetic_needs_standard_rounding(small):
    x87 = ["-target", "x86-linux-musl", "-mcpu=i686", "-c", "-o", small / "net.o"]
    assert "-mfpmath=387 gives" in attempt(*COMPILERS["clang"], *x87, small / "net" / "net.c")
    if b"x86_64" in run("gcc", "-dumpmachine"):
        assert "-mfpmath=387 gives" in build_and_run(small, "host", "gcc", ["-mfpmath=387"])
        assert not build_and_run(small, "host", "gcc", ["-O2", "-mfpmath=387", "-std=c99"])


def test_a_big_endian_build_stops(small):
    require_arm_gcc()
    command = ["arm-none-eabi-gcc", "-mbig-endian", "-fsyntax-only", small / "net" / "net.c"]
    assert "cannot be built with -mbig-endian" in attempt(*command)


def test_a_compiler_without_gnu_extensions_aligns_weights_state_and_scratch(small, tmp_path):
    source = tmp_path / "alignment.c"
    source.write_text(
        '#include "net.h"\n#include "net_weights.c"\n'
        + "".join(
            f"typedef char aligned{n}[__alignof__({each}) >= 8 ? 1 : -1];\n"
            for n, each in enumerate(["net_state", "net_scratch", "net_weights"])
        )
    )
    for standard in ("-std=c99", "-std=c11"):
        flags = [standard, *NOT_GNU, *M4.clang_flags, f"-I{small / 'net'}"]
        run(*COMPILERS["clang"], *flags, "-c", source, "-o", tmp_path / "alignment.o")


def test_no_string_is_longer_than_c99_allows(small):
    weights = small / "net" / "net_weights.c"
    run("gcc", "-std=c99", *STRICT, "-Woverlength-strings", "-fsyntax-only", weights)
    assert "overlength" not in weights.read_text()
    assert weights.stat().st_size > 4 * 4 * 4095


@pytest.mark.parametrize("flag", ["-fstack-protector-all", "-finstrument-functions", "--coverage"])
def test_instrumentation_stays_out_of_assembly_functions(flag, tmp_path, monkeypatch):
    small_project(tmp_path, use_target("cortex-m4 gcc", monkeypatch))
    command = ["arm-none-eabi-gcc", *M4.gcc_flags, "-O2", flag, "-S", "net/net.c", "-o", "-"]
    functions = run(*command, cwd=tmp_path).decode().split(".size")
    naked = [text.partition("Naked Function")[2] for text in functions if "Naked" in text]
    assert naked
    assert not [text for text in naked if re.search("__stack_chk|__cyg|__gcov", text)]


def test_an_unoptimised_build_keeps_its_frames_small(tmp_path, monkeypatch):
    module, calls = workloads.load("gru_denoiser")
    target = use_target("cortex-m55 gcc", monkeypatch)
    model = rushlight.compile(module, calls[0], target=target, name="net")
    model.save(tmp_path)
    flags = [*TARGETS[target].cross.gcc_flags, "-O0", "-fstack-usage", "-c", "net.c"]
    run("arm-none-eabi-gcc", *flags, cwd=tmp_path)
    frames = [int(line.split()[1]) for line in (tmp_path / "net.su").read_text().splitlines()]
    assert max(frames) < 4 * model.report.image.stack_bytes


@pytest.mark.parametrize("build_type", ["Debug", "Release", "MinSizeRel"])
def test_cmake_gives_the_stack_that_was_reported(build_type, tmp_path, monkeypatch):
    require(program="cmake", install="sudo apt-get install cmake")
    module, calls = workloads.load("gru_denoiser")
    target = use_target("cortex-m4 gcc", monkeypatch)
    model = rushlight.compile(module, calls[0], target=target, name="net")
    model.save(tmp_path)
    settings = {
        "SYSTEM_NAME": "Generic",
        "C_COMPILER": "arm-none-eabi-gcc",
        "C_FLAGS": " ".join(M4.gcc_flags),
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "BUILD_TYPE": build_type,
    }
    run("cmake", "-B", "build", *(f"-DCMAKE_{k}={v}" for k, v in settings.items()), cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    entry = ["-nostartfiles", "-Wl,-e,net_forward", "build/libnet.a", "-lm"]
    run("arm-none-eabi-gcc", *M4.gcc_flags, *entry, cwd=tmp_path)
    assert Image(tmp_path / "a.out").stack_bytes("net_forward") == model.report.image.stack_bytes


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("weights", ["embedded", "external"])
def test_large_weights_go_into_a_chosen_section(weights, compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_storage, "LARGEST_LITERAL_BYTES", 1000)
    model = rushlight.compile(torch.nn.Linear(80, 8), torch.ones(80), name="net", weights=weights)
    model.save(tmp_path)
    (source,) = tmp_path.glob("net_weights.*")
    flags = ['-DNET_WEIGHTS_SECTION=".flash"', f"-I{tmp_path}", "-c", "-o", tmp_path / "w.o"]
    run(*COMPILERS[compiler], *flags, source)
    with (tmp_path / "w.o").open("rb") as file:
        placed = ELFFile(file).get_section_by_name(".flash").data()
    assert placed == (tmp_path / "net.weights").read_bytes()


@pytest.fixture
def with_large_weights(tmp_path, monkeypatch):
    for module in (backend, weight_storage):
        monkeypatch.setattr(module, "LARGEST_LITERAL_BYTES", 1000)
    return small_project(tmp_path, weights="embedded")


def test_cmake_undoes_fast_math_and_links_large_weights_under_lto(with_large_weights):
    require(program="cmake", install="sudo apt-get install cmake")
    place = with_large_weights
    said = build_and_run(place, "host", "gcc", ["-flto"])
    assert "needs -fno-lto" in said
    (place / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(client C)\nadd_compile_options(-Ofast)\n"
        "set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)\nadd_subdirectory(net)\n"
        "add_executable(client main.c)\ntarget_link_libraries(client net)\n"
    )
    run("cmake", "-S", place, "-B", place / "build", "-DCMAKE_BUILD_TYPE=Debug")
    commands = run("cmake", "--build", place / "build", "--verbose").decode()
    assert re.search(f"-Ofast .*{' '.join(build_files.C_FLAGS)} .*net.c", commands)
    run(place / "build" / "client")


@pytest.mark.parametrize(
    "system", ["x86_64-windows-gnu", "x86-windows-gnu", "wasm32-freestanding", "aarch64-macos"]
)
def test_large_weights_assemble_for_every_object_format(system, with_large_weights, tmp_path):
    rushlight.compile(torch.nn.Linear(8, 8), (torch.ones(8),), name="net", weights="external").save(
        tmp_path / "external"
    )
    for source in (tmp_path / "net" / "net_weights.c", tmp_path / "external" / "net_weights.S"):
        flags = ["-target", system, *STRICT, f"-I{source.parent}", "-c", "-o", tmp_path / "w.o"]
        run(*COMPILERS["clang"], *flags, source)
        assert source.with_name("net.weights").read_bytes() in (tmp_path / "w.o").read_bytes()


HEADERS = """assert complex ctype dirent errno fcntl fenv float inttypes limits locale math pthread
setjmp signal stdarg stdatomic stdio stdlib string sys/stat tgmath threads time unistd wchar"""
INCLUDES = "".join(f"#include <{name}.h>\n" for name in HEADERS.split())


def test_no_model_hides_a_header_of_the_c_library(tmp_path):
    listing = run("gcc", "-D_GNU_SOURCE", "-M", "-xc", "-", input=INCLUDES.encode()).decode()
    stems = re.findall(r"include/([a-z]\w*)\.h", listing)
    assert len(stems) > 25
    assert [stem for stem in stems if model_prefix(stem) == stem] == []


@pytest.mark.parametrize(
    ("name", "method"),
    [("r", "step"), ("size", "t"), ("aligned", "alloc"), ("copy", "bytes"), ("NET", "OK")],
)
def test_a_name_that_would_clash_gets_a_safe_spelling(name, method, tmp_path):
    class Named(torch.nn.Module):
        def forward(self, st_mtime, math_errhandling):
            return st_mtime + math_errhandling

    model = rushlight.compile({method: Named()}, (torch.ones(3), torch.ones(3)), name=name)
    model.save(tmp_path / "out")
    assert model.manifest.name == f"{name}_model"
    source = f'{INCLUDES}#include "{name}_model.h"\nint main(void) {{ return R_OK != 4; }}\n'
    run(link(source, [tmp_path / "out"], "-std=gnu11"))
