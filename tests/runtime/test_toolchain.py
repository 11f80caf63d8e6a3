"""Finding a compiler, and sharing the cache of builds."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import rushlight
from rushlight.runtime import toolchain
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
    ("setting", "message"), [("no-such-cc", "CC names no-such-cc"), ("false", "compiler failed")]
)
def test_a_bad_cc_is_named(monkeypatch, setting, message):
    monkeypatch.setenv("CC", setting)
    with pytest.raises(rushlight.RushlightError, match=message):
        agrees(*notebook())
