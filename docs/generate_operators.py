"""Writes operators.md from the rule tables: `python -m docs.generate_operators`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch

from rushlight.frontend.decompose import decomposition_of
from rushlight.frontend.rules import COMPLEX_RULES, FAMILIES, RULES, find_rule
from rushlight.frontend.schemas import is_random

PAGE = Path(__file__).with_name("operators.md")

TEXT = """\
# Operators

<!-- Written by `python -m docs.generate_operators`. Edit that script, not this page. -->

A call is compiled in the first of three ways that applies:

1. If all of its arguments are constant, PyTorch computes it at compile time, whatever it is.
2. If its operator has a rule, listed below, the rule builds its IR.
3. Otherwise PyTorch's own decomposition of that one call is traced, and compiled in turn. This
   covers `einsum`, `pixel_shuffle`, `instance_norm`, `stft`, the losses and many more.

Whatever is left is refused, in one error that gives each operator with its line of the model.
Inside a branch or loop, that is the line of the `torch.cond` or `torch.while_loop` call.
A custom operator needs a C function: pass `kernels=[rushlight.CKernel(...)]`. The function may keep
state or do I/O. Each call runs once and in the model's order, even if nothing reads its result. It
never runs after a check has failed, though a later check may stop it from running.

## Types

| PyTorch | Compiled |
| --- | --- |
| `float32`, `bool`, `uint8`, `int8`, `int16`, `int32`, `int64` | The same |
| `float16`, `bfloat16` | Computed in `float32` |
| `complex64` | Pairs of `float32`, in C too. Store state through `torch.view_as_real` |
| `float64` and the rest | Refused by name, unless constant or a Python float in the state |
| The result of `item()` | `int64`, `bool` or `float32` |

## Accuracy

Norms and variances subtract a mean that is refined from a first estimate, so a large offset costs
only the rounding of that mean, and a constant signal normalises to zero. Long sums, and the running
totals of a [stream](streaming.md), do not drift. None of this takes double precision.

## Limits

- Random operators need a [seed](state.md#random-numbers). Without one, dropout is for eval mode.
- A result whose shape depends on data needs a [bound](varying-sizes.md#sizes-that-depend-on-data).
- An index out of range, an integer division by zero, a failed `torch._check` and the inverse of a
  singular matrix each end the call with an error.
- Where PyTorch leaves a choice open, such as the order of ties in `topk`, the first index wins.
- Convolution takes floats only, and so does interpolation in the modes other than nearest.
- Eigenvalue, QR and singular value decompositions, and most of `torch.special`, have no rule.

## Core ATen

Of the {core} overloads in the Core ATen set, {ruled} have a rule.

| The others | Overloads |
| --- | --- |
{others}

## Rules

A name stands for every overload of an ATen operator, unless it names one.

{families}

## Adding an operator

Write a function in its family's file under `src/rushlight/frontend/rules/`, as `table.py` there
describes. Add a row to `tests/frontend/rows.py`, and generate this page again.
"""


def core_operators() -> list[torch._ops.OpOverload]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    parts = (name.partition(".") for space, _, name in names if space == "aten")
    found = (getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in parts)
    return [operator for operator in found if torch.Tag.core in operator.tags]


def treatment(operator: torch._ops.OpOverload) -> str:
    if operator._schema.is_mutable:
        return "Made functional by capture"
    if find_rule(operator) or find_rule(operator, on_complex=True):
        return "Rule"
    if "backward" in operator.name():
        return "Out of scope: backward"
    if is_random(operator):
        return "Random: needs a seed"
    if torch.Tag.dynamic_output_shape in operator.tags:
        return "Refused: the shape depends on data"
    return "Decomposed" if decomposition_of(operator) else "Missing"


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def page() -> str:
    core, names = defaultdict(list), defaultdict(set)
    for operator in core_operators():
        core[treatment(operator)].append(
            str(operator).removeprefix("aten.").removesuffix(".default")
        )
    for name, rule in [*RULES.items(), *COMPLEX_RULES.items()]:
        rule = getattr(rule, "__wrapped__", rule)
        if "prims." not in name:
            names[getattr(rule, "func", rule).__module__].add(name)
    sections = []
    for family in FAMILIES:
        title = family.__name__.rpartition(".")[2].replace("_", " ").capitalize()
        paragraphs = family.__doc__.splitlines()[0], listed(names[family.__name__])
        sections += [f"### {title}", *(textwrap.fill(text, 100) for text in paragraphs)]
    return TEXT.format(
        core=len(core_operators()),
        ruled=len(core.pop("Rule")),
        others="\n".join(f"| {way} | {listed(core[way])} |" for way in sorted(core)),
        families="\n\n".join(sections),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
