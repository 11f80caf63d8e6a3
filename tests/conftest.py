import gc
import os

import pytest
import torch

from tests.precompiled import use_precompiled_intrinsics

pytest.register_assert_rewrite("tests.harness")
torch.set_num_threads(1)


def pytest_collection_finish():
    """Tracing makes many objects, and each collection would walk all that the imports made."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def _build_cache(tmp_path_factory):
    """Tests start with an empty cache, and leave nothing in the user's."""
    os.environ["RUSHLIGHT_CACHE"] = str(tmp_path_factory.mktemp("builds"))


@pytest.fixture(scope="session", autouse=True)
def _precompiled_intrinsics(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        use_precompiled_intrinsics(tmp_path_factory.mktemp("headers"), patch)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has every tool and extra, so a skip there is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


pytest_make_collect_report = pytest_runtest_makereport
