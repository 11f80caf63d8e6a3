"""Does the slow imports and fills torch's caches once, in the process that all others fork from."""

import gc
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from tests.fuzz.crossed.cases import Case
from tests.fuzz.crossed.route import check
from tests.precompiled import use_precompiled_intrinsics

torch.set_num_threads(1)
HEADERS = TemporaryDirectory()
use_precompiled_intrinsics(Path(HEADERS.name), pytest.MonkeyPatch())
for options in ({"onnx": True, "quantize": {}}, {"stream": 2, "varies": True}):
    check(Case(["dense(32, 'LayerNorm')", "causal(3, 1, False)"], 8, 6, "c", options))
check(Case(["repeated(1)"], 3, 2, "tosa", {}))
gc.freeze()
gc.set_threshold(200_000)
