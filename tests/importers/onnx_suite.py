"""Runs ONNX's own operator tests, from the installed package, through `import_model` and C.

python -m tests.importers.onnx_suite [PATTERN]
"""

import multiprocessing
import re
import sys
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from torch.utils._pytree import tree_leaves

import rushlight

FOLDER = Path(onnx.__file__).parent / "backend/test/data/node"
TYPES = "FLOAT FLOAT16 BOOL UINT8 INT8 INT16 INT32 INT64"
OUT_OF_SCOPE = "bernoulli|training|adam|adagrad|momentum|random|ai_onnx_ml|image_decoder"
DISPUTED = (
    "qk_matmul_(bias|softcap)|maxunpool_export_with_output_shape|D_int8_float|"
    "scales_(cubic|linear)_align_corners"
)
"""ONNX Runtime does not give their expected values either."""


@cache
def names():
    """Of the tests whose inputs and outputs are all tensors of types that rushlight has."""
    known = {getattr(onnx.TensorProto, name) for name in TYPES.split()}

    def applies(folder):
        graph = onnx.load(folder / "model.onnx").graph
        types = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
        return types <= known and not re.search(f"{OUT_OF_SCOPE}|{DISPUTED}", folder.name)

    return sorted(folder.name for folder in FOLDER.iterdir() if applies(folder))


def check(name, build=rushlight.compile):
    """Inputs of int64 are constants, since most are shapes and axes."""
    graph = onnx.load(FOLDER / name / "model.onnx").graph

    def tensors(kind, values):
        files = (FOLDER / name / f"test_data_set_0/{kind}_{n}.pb" for n in range(len(values)))
        arrays = (np.array(numpy_helper.to_array(onnx.load_tensor(file))) for file in files)
        return dict(zip((value.name for value in values), arrays, strict=True))

    inputs = tensors("input", graph.input)
    constants = {key: inputs.pop(key) for key in list(inputs) if inputs[key].dtype == np.int64}
    shapes = {key: x.shape for key, x in inputs.items()}
    with warnings.catch_warnings(action="ignore"):
        program = rushlight.import_model(
            FOLDER / name / "model.onnx", shapes=shapes, constants=constants
        )
    results = tree_leaves(build(program)(*inputs.values()))
    for actual, expected in zip(results, tensors("output", graph.output).values(), strict=True):
        assert np.asarray(actual).shape == expected.shape
        rtol, share = (1e-2, 1e-2) if expected.dtype == np.float16 else (1e-3, 1e-5)
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, strict=True)
        else:
            largest = min(abs(expected[np.isfinite(expected)]).max(initial=1), 1e4)
            np.testing.assert_allclose(actual, expected, rtol, share * largest)


def judge(name):
    try:
        check(name)
    except Exception as error:
        verdict = "refused" if isinstance(error, rushlight.RushlightError) else "wrong"
        print(f"{name}: {verdict}: {' '.join(str(error).split())[-200:]}", flush=True)
        return verdict
    return "right"


if __name__ == "__main__":
    chosen = [name for name in names() if re.search("".join(sys.argv[1:]), name)]
    with multiprocessing.Pool() as pool:
        verdicts = Counter(pool.imap_unordered(judge, chosen))
    print(dict(verdicts))
    sys.exit(verdicts["wrong"] > 0)
