"""Builds the source of a random program twice: for export, and with Python's own control flow."""

import collections
import dataclasses
import itertools
import linecache
import math
import sys
from types import ModuleType, SimpleNamespace

import torch
from torch._higher_order_ops.map import map as traced_map
from torch._higher_order_ops.scan import scan as traced_scan
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CALLS = 6
LARGEST_EXACT = 1 << 22
_numbers = itertools.count()


def table(seed, shape, dtype):
    """Small whole numbers in no pattern. It uses no generator, so it can be traced."""
    numbers = (torch.arange(math.prod(shape)) + 3 * seed + 2) ** 2 * (seed + 5) % 101 % 9
    signed = dtype not in (torch.uint8, torch.bool)
    return (numbers - 4 if signed else numbers // 3).reshape(shape).to(dtype)


def own(x):
    return x.clone(memory_format=torch.contiguous_format)


def _while_loop(test, body, carries):
    while test(*carries):
        carries = body(*carries)
    return carries


def _scan(body, carry, rows):
    results = []
    for row in rows:
        carry, result = body(carry, row)
        results.append(result)
    return carry, torch.stack(results)


_SHARED = {"torch": torch, "F": torch.nn.functional, "table": table, "own": own}
EAGER = {
    **_SHARED,
    "cond": lambda test, then, otherwise, _: then() if test else otherwise(),
    "while_loop": _while_loop,
    "scan": _scan,
    "map_": lambda body, rows: (torch.stack([body(row)[0] for row in rows]),),
}
TRACED = {
    **_SHARED,
    "cond": torch.cond,
    "while_loop": torch.while_loop,
    "scan": traced_scan,
    "map_": traced_map,
}


@dataclasses.dataclass(slots=True)
class Record:
    t0: object = None
    t1: object = None
    t2: object = None


def make_model(forward, types, holders):
    """A module with a tensor of each type, in the place that the expression beside it names."""
    module = type("Program", (torch.nn.Module,), {"forward": forward})().eval()
    vars(module).update(count=0, is_first=True, record=Record(), rows=[None] * 3, table={})
    module.helper, module.made = SimpleNamespace(), SimpleNamespace()
    module.frames = collections.deque([None] * 3, maxlen=3)
    for number, ((shape, dtype), holder) in enumerate(zip(types, holders, strict=True)):
        tensor = table(number, shape, getattr(torch, dtype))
        if holder == f"self.s{number}":
            module.register_buffer(f"s{number}", tensor)
        else:
            exec(f"{holder} = tensor", {"self": module, "tensor": tensor})
    return module


def build(source, helpers):
    """The module, and its calls."""
    home = ModuleType(f"program_{next(_numbers)}")  # dynamo looks globals up in a real module
    file, namespace = f"{home.__name__}.py", vars(sys.modules.setdefault(home.__name__, home))
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace.update(helpers)
    exec(compile(source, file, "exec"), namespace)
    module = make_model(namespace["forward"], namespace["BUFFERS"], namespace["HOLDERS"])
    inputs = list(enumerate(namespace["INPUTS"]))
    calls = [
        tuple(table(3 + 4 * call + n, shape, getattr(torch, dtype)) for n, (shape, dtype) in inputs)
        for call in range(CALLS)
    ]
    return module, calls


class _Largest(TorchDispatchMode):
    value = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and leaf.numel() and "empty" not in str(function):
                self.value = max(self.value, leaf.double().abs().max().item())
        return result


def stays_exact(source):
    """Whether it runs, and every value is small enough for float32 to hold it without rounding."""
    module, calls = build(source, EAGER)
    with _Largest() as largest:
        try:
            for call in calls:
                module(*call)
        except RuntimeError:  # an assignment tied two tensors, and one is written from the other
            return False
    return largest.value < LARGEST_EXACT
