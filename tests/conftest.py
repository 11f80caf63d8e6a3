import os

import pytest
import torch

pytest.register_assert_rewrite("tests.harness")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _build_cache(tmp_path_factory):
    """Tests start with an empty cache, and leave nothing in the user's."""
    os.environ["RUSHLIGHT_CACHE"] = str(tmp_path_factory.mktemp("builds"))
