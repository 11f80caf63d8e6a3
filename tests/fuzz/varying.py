"""Compares random programs whose sizes vary with eager PyTorch: `python -m tests.fuzz.varying`.

Floats hold whole numbers, or are rounded to them, so that comparisons and sorts agree exactly.
"""

import argparse
import random
import textwrap
from collections import Counter

import torch
from torch.export import Dim

import rushlight
from tests.fuzz.oracle import EAGER, build, table
from tests.harness import follows

STATEMENTS = [
    "({x} * 2 + 1) % 7",
    "{x} - {x}.amax({axis}, keepdim=True)",
    "{x} + {x}.shape[{axis}]",
    "{x} + torch.arange({x}.shape[-1])",
    "{x}.transpose({axis}, {other})",
    "{x}.movedim({axis}, 0)[{small}:]",
    "{x}.movedim({axis}, 0)[:-1]",
    "{x}.movedim({axis}, 0)[-{small}:]",
    "{x}.movedim({axis}, 0)[::{small}]",
    "{x}.select({axis}, -1)[None]",
    "{x}.flatten()",
    "{x}.flatten(0, 1)",
    "{x}.flatten(-2)",
    "{x}.unsqueeze({axis}).expand(*{x}.shape[:{axis}], 2, *{x}.shape[{axis}:])",
    "{x}.repeat_interleave(2, {axis})",
    "{x}.flip({axis})",
    "{x}.roll({small}, {axis})",
    "{x}.sum({axis}, keepdim=True) % 9",
    "({x}.mean({axis}, keepdim=True) * {x}.shape[{axis}]).round() % 9",
    "{x}.argmin({axis}, keepdim=True).float()",
    "{x}.cumsum({axis}) % 9",
    "{x}.sort({axis}, descending={flag}).values",
    "({x}.softmax({axis}) * 3.7).round()",
    "torch.cat([{x}, {x} + 1], {axis})",
    "torch.stack([{x}, -{x}], {axis})",
    "F.pad({x}, (1, {small}), value=2)",
    "F.pad({x}.reshape(1, -1, {x}.shape[-1]), (1, 1), 'reflect')",
    "{x} @ {x}.mT % 9",
    "{x}.mT @ {x} % 9",
    "{x}.unsqueeze(-1) @ table(7, (1, {wide}), torch.float32)",
    "F.conv1d({x}.reshape(-1, 1, {x}.shape[-1]), table(8, ({wide}, 1, 3), torch.float32),"
    " stride={small}, padding=2) % 9",
    "F.conv2d({x}.reshape(-1, 1, *{x}.shape[-2:]), table(8, ({wide}, 1, 3, 3), torch.float32),"
    " padding=1) % 9",
    "F.conv_transpose1d({x}.reshape(-1, 1, {x}.shape[-1]), table(8, (1, 2, 3), torch.float32),"
    " stride={small}) % 9",
    "F.max_pool1d({x}.reshape(1, -1, {x}.shape[-1]), 3, {small}, 1)",
    "(F.avg_pool1d({x}.reshape(1, -1, {x}.shape[-1]), 3, {small}, 1,"
    " count_include_pad={flag}) * 6).round() % 9",
    "(F.scaled_dot_product_attention({x} * 0, {x}, {x}, is_causal={flag}) * 1.01).round()",
    "{x}.tril()",
    "{x}.index_select({axis}, torch.arange({x}.shape[{axis}]) // 2)",
    "{x}.masked_fill({x} > 1, 0)",
    "F.pad({x}[{x} > 0], (1, 1))",
    "F.pad(({x} > 1).nonzero().flatten().float(), (1, 1))",
]
LARGEST_TENSOR = 20_000
LEAST = 6
"""So that most slices and windows fit, and export need not ask whether they do."""


def program(rng):
    """Source as `oracle.build` takes it, `dynamic_shapes`, and calls from the bounds inwards."""
    shape = [rng.choice([1, 2, 3, 9]) for _ in range(rng.randint(2, 3))]
    axes = rng.sample(range(len(shape)), rng.choice([1, 1, 2]))
    dims = {axis: Dim(f"n{axis}", min=LEAST, max=rng.choice([9, 20, 37])) for axis in axes}
    choices = [lambda dim: dim.max, lambda dim: dim.min, *[lambda d: rng.randint(d.min, d.max)] * 3]
    shapes = (
        [pick(dims[n]) if n in dims else size for n, size in enumerate(shape)] for pick in choices
    )
    calls = [(table(number, each, torch.float32),) for number, each in enumerate(shapes)]
    scopes, lines = [{**EAGER, "v0": x} for (x,) in calls], []
    while len(lines) < 5:
        x = f"v{rng.choice([len(lines)] * 3 + [rng.randint(0, len(lines))])}"
        axis, other = (rng.randrange(scopes[0][x].ndim) for _ in "ab")
        numbers = {
            "small": rng.randint(1, 3),
            "wide": rng.choice([2, 19]),
            "flag": rng.random() < 0.5,
        }
        text = rng.choice(STATEMENTS).format(x=x, axis=axis, other=other, **numbers)
        try:
            values = [eval(text, scope) for scope in scopes]
        except (RuntimeError, IndexError):
            continue
        if all(0 < value.numel() <= LARGEST_TENSOR and value.ndim <= 4 for value in values):
            lines.append(f"v{len(lines) + 1} = {text}")
            for scope, value in zip(scopes, values, strict=True):
                scope[f"v{len(lines)}"] = value
    lines.append("self.s0.copy_(torch.cat([self.s0, v3.flatten()])[-40:])")
    body = textwrap.indent("\n".join([*lines, "return v5, v4, v2"]), "    ")
    heading = "BUFFERS, HOLDERS, INPUTS = [((40,), 'float32')], ['self.s0'], []"
    return f"{heading}\n\n\ndef forward(self, v0):\n{body}\n", (dims,), calls


def check(seed, **options):
    """Only export may refuse a program, where it would have to assume something about a size."""
    source, shapes, calls = program(random.Random(seed))
    module, _ = build(source, EAGER)
    try:
        model = rushlight.compile(module, calls[0], dynamic_shapes=shapes, **options)
        follows(model, module, calls)
    except Exception as error:
        if any(sign in str(error) for sign in ("every size in dynamic", "Python needs the value")):
            return "refused by export"
        error.add_note(f"Seed {seed}, with {shapes} and {list(calls[0][0].shape)}:\n\n{source}")
        raise
    return "agree with eager PyTorch"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    first = given.seed * 1_000_000
    for verdict, count in Counter(map(check, range(first, first + given.programs))).items():
        print(f"{count} programs with varying sizes {verdict}")
