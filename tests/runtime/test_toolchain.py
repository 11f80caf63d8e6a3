"""Finding a compiler, and sharing the cache of builds."""

import ctypes
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

import rushlight
from rushlight.runtime.build import toolchain
from tests.harness import agrees
from tests.models import notebook
from tests.tools import require


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    return tmp_path / "cache"


def test_a_build_is_reused_until_its_content_changes(cache):
    module, calls = notebook()
    agrees(module, calls)
    (first,) = cache.iterdir()
    made = first.stat().st_mtime_ns
    agrees(module, calls)
    assert [path.stat().st_mtime_ns for path in cache.iterdir()] == [made]
    module.mix.bias.data += 1
    agrees(module, calls)
    assert len(list(cache.iterdir())) == 2


def test_processes_can_build_one_model_at_once(cache, tmp_path):
    module, calls = notebook()
    rushlight.compile(module, calls[0]).save(tmp_path / "out")
    next(cache.iterdir()).unlink()
    code = f"import rushlight; rushlight.load({str(tmp_path / 'out')!r}).state_dict()"
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(exec, [code] * 4, [{}] * 4))
    assert len(list(cache.iterdir())) == 1


def test_zig_is_used_when_the_system_has_no_compiler(monkeypatch):
    require(module="ziglang", install="pip install ziglang")
    monkeypatch.setenv("PATH", "")
    assert "ziglang" in toolchain.host_compiler().command
    agrees(*notebook())


def test_with_no_compiler_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(rushlight.RushlightError, match=r"Install gcc or clang.*ziglang"):
        toolchain.host_compiler()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("no-such-cc", "CC names no-such-cc"),
        ("false", "compiler failed"),
        ("'cc", "CC cannot be read"),
    ],
)
def test_a_bad_cc_is_named(monkeypatch, setting, message):
    monkeypatch.setenv("CC", setting)
    with pytest.raises(rushlight.RushlightError, match=message):
        agrees(*notebook())


def build(text):
    source = {"a.c": f'char a[] = "{text}";'.encode()}
    return toolchain.build(toolchain.host_compiler(), ["-shared", "a.c"], source, ".so")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"one", b"two"),
    ],
    ids=["empty", "truncated", "changed"],
)
def test_a_damaged_entry_is_built_again(cache, damage):
    entry = build("one")
    entry.write_bytes(damage(entry.read_bytes()))
    assert (ctypes.c_char * 4).in_dll(ctypes.CDLL(build("one")), "a").value == b"one"
    assert len(list(cache.iterdir())) == 1


def test_the_cache_drops_what_was_used_longest_ago(cache, monkeypatch):
    first, second = build("one"), build("two")
    (cache / "notes.so").write_bytes(bytes(1 << 20))
    (cache / "building-killed").mkdir()
    for path in cache.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setenv("RUSHLIGHT_CACHE_MEGABYTES", str(2.5 * first.stat().st_size / 2**20))
    assert build("one") == first
    third = build("three")
    assert set(cache.iterdir()) == {first, third, cache / "notes.so"}
    assert not second.exists()
