"""Small ONNX files, written in ONNX's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def write(folder, text, opset=18, name="model.onnx", **weights):
    """Each of `weights` is an array, or the shape of a seeded random one."""
    rng = np.random.default_rng(0)
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>\n{text}')
    for key, given in weights.items():
        array = rng.normal(0, 0.4, given).astype("f") if isinstance(given, tuple) else given
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), key))
    onnx.save(model, folder / name)
    return folder / name


def noise(*shapes, calls=4):
    rng = np.random.default_rng(1)
    return [tuple(rng.standard_normal(shape, "f") for shape in shapes) for _ in range(calls)]
