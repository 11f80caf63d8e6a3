"""A network with a route through the compiler, as plain data that can be drawn and shrunk."""

import json
import random
from dataclasses import asdict, dataclass, replace

from tests.fuzz.crossed.layers import STATEFUL, STREAMING, WHOLE, History

IN_PROCESS = ["c", "host", "avx2", "avx512"]
THREADED = [*IN_PROCESS, "neon", "neon-dotprod"]
BOARDS = ["cortex-m0plus", "cortex-m4", "cortex-m4 gcc", "cortex-m7", "cortex-m33", "rv32imc"]
TARGETS = [*THREADED, *BOARDS, *["cortex-m55", "wasm"] * 2, "cortex-m55 gcc", "tosa"]


@dataclass(frozen=True)
class Case:
    layers: list
    channels: int
    frames: int
    target: str
    options: dict
    """Those of `compile`, and `onnx`, `stream`, `varies`, `quantize`, `least_ram` and `reload`."""

    def __str__(self):
        return json.dumps(asdict(self))

    def simpler(self):
        """Each case that is one step simpler."""
        for n in range(len(self.layers)) if len(self.layers) > 1 else ():
            yield replace(self, layers=self.layers[:n] + self.layers[n + 1 :])
        for name in self.options.keys() - {"weight_dtype"} if self.is_dynamic else self.options:
            yield replace(self, options={k: v for k, v in self.options.items() if k != name})
        if self.target != "c":
            yield replace(self, target="c")
        if self.channels > 3:
            yield replace(self, channels=3)

    @property
    def is_dynamic(self):
        return "activation_dtype" in self.options


def draw(seed):
    """Only options that go together are drawn. test_option_pairs.py has the others."""
    rng, options = random.Random(seed), {}
    target = rng.choice(TARGETS)

    def maybe(share, name, *choices):
        if rng.random() < share:
            options[name] = rng.choice(choices)

    maybe(0.08 * (target not in ("wasm", "tosa")), "delegate", "tosa")
    only_c = target != "tosa" and not options
    maybe(0.25, "stream", 2, 4, 8)
    maybe(0.3 * only_c, "varies", True)
    maybe(0.15, "onnx", True)
    wider = (
        {"max_error": 0.01},
        {"max_error": 0.005},
        {"integer_only": True},
        {"integer_only": True},
    )
    maybe(0.4, "quantize", {}, {}, {"int8_io": True}, *wider)
    maybe(0.35 * only_c, "weight_dtype", "float16", "int8", "int4")
    maybe(0.5 * (options.get("weight_dtype") in ("int8", "int4")), "activation_dtype", "int8")
    maybe(0.5 * (target in THREADED), "threads", 2, 3)
    maybe(0.3 * only_c, "least_ram", True)
    maybe(0.15 * (target != "tosa"), "weights", "external")
    maybe(0.2, "reload", True)

    kinds = [*STREAMING.items()]
    kinds += [] if "stream" in options else [*WHOLE.items(), *STATEFUL.items(), *STATEFUL.items()]
    kinds += [] if "stream" in options else [(History, STATEFUL[History])] * 3  # for rings
    layers = [
        f"{make.__name__}({', '.join(repr(rng.choice(each)) for each in arguments)})"
        for make, arguments in rng.choices(kinds, k=rng.choice([1, 2, 2, 3]))
    ]
    channels, frames = rng.choice([3, 8, 16, 19, 32, 40, 64]), rng.choice([2, 6, 12, 26, 40])
    return Case(layers, channels, frames, target, options)
