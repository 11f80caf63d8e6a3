"""Runs PyTorch's own OpInfo samples through the compiler: `python -m tests.frontend.opinfo`.

An operator is *right* if every sample matches eager PyTorch, and *refused* if some sample gets a
RushlightError and the rest match. Anything else is *wrong* or *crashed*, and fails the run.
Every tensor of a sample is an input of the model, so that nothing is folded away.
"""

import argparse
import multiprocessing
import random
import re
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from rushlight.errors import RushlightError
from tests.frontend.harness import Function, as_array, run_compiled, run_evaluated

RANDOM = re.compile(
    r"(^|\.)(bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|uniform|rand.*"
    r"|.*dropout.*|rrelu|fractional_max_pool.d|(svd|pca)_lowrank|multi_head_attention_forward)"
    r"(\.|$)"
)
UNINITIALISED = re.compile(r"^(new_)?empty")
NEEDS_A_GPU = re.compile(r"^jiterator")
BATCH = 16
"""How many samples share one model."""
RTOL = ATOL = 1e-4


def name_of(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def deterministic_operators():
    return {
        name_of(op): op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu")
        and not RANDOM.search(name_of(op))
        and not NEEDS_A_GPU.search(name_of(op))
        and not UNINITIALISED.search(name_of(op))
    }


class Sample:
    """One call, split into its tensors and everything else."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.nesting = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf.detach().clone() for leaf in self.leaves if torch.is_tensor(leaf)]
        self.summary = sample.summary()

    def __call__(self, tensors):
        leaves = [next(tensors) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.nesting)
        return pytree.tree_leaves(self.op(first, *args, **kwargs))

    def eager(self):
        return self(tensor.clone() for tensor in self.tensors)


def samples_of(op, limit=None, dtype=torch.float32):
    torch.manual_seed(0)
    samples = [
        sample for sample in op.sample_inputs("cpu", dtype) if not sample.kwargs.get("dropout_p")
    ]
    if limit and len(samples) > limit:
        samples = random.Random(0).sample(samples, limit)
    return [Sample(op, sample) for sample in samples]


def difference(found, wanted):
    if wanted is None or isinstance(wanted, str):
        return "" if found == wanted else f"{found} for {wanted}"
    try:
        np.testing.assert_allclose(as_array(found), as_array(wanted), RTOL, ATOL, strict=True)
    except AssertionError as error:
        return " ".join(str(error).split())[:400]
    return ""


def check(samples, run):
    """The verdict on some samples, and why. Unless they are right, halves are tried alone."""

    def model(*tensors):
        rest = iter(tensors)
        return [leaf for sample in samples for leaf in sample(rest)]

    try:
        found = run(Function(model), [t.clone() for sample in samples for t in sample.tensors])
        wanted = [leaf for sample in samples for leaf in sample.eager()]
        reasons = [difference(*pair) for pair in zip(found, wanted, strict=True)]
        verdict = ("wrong", max(reasons)) if any(reasons) else ("right", "")
    except RushlightError as error:
        verdict = "refused", " ".join(str(error).split())[:300]
    except Exception:
        verdict = "crashed", traceback.format_exc(limit=-3)[-1500:]
    if verdict[0] == "right" or len(samples) == 1:
        return verdict[0], f"{verdict[1]}\n      {samples[0].summary}" if verdict[1] else ""
    middle = len(samples) // 2
    halves = worst([check(samples[:middle], run), check(samples[middle:], run)])
    return verdict if halves[0] == "right" else halves


def worst(verdicts):
    order = ["right", "refused", "wrong", "crashed"]
    return max(verdicts, key=lambda verdict: order.index(verdict[0]), default=("right", ""))


def check_operator(op, run, limit=None, dtype=torch.float32):
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        samples = samples_of(op, limit, dtype)
        return worst(check(samples[n : n + BATCH], run) for n in range(0, len(samples), BATCH))


def isolated(*arguments):
    """In a process of its own, so that a fault in generated code is counted and not fatal."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(check_operator(*arguments)))
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else ("crashed", f"exit code {process.exitcode}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators to run; all by default")
    parser.add_argument("--samples", type=int, help="a seeded draw of this many for each operator")
    parser.add_argument("--evaluator", action="store_true", help="run the IR in place of C")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    torch.set_num_threads(1)
    operators, dtype = deterministic_operators(), getattr(torch, options.dtype)
    run = run_evaluated if options.evaluator else run_compiled
    check_operator(operators["lerp"], run, 1)  # loads what every process would otherwise load
    counts = Counter()
    for name in options.names or operators:
        if dtype in operators[name].supported_dtypes("cpu"):
            verdict, reason = isolated(operators[name], run, options.samples, dtype)
            counts[verdict] += 1
            print(f"{verdict:8}{name}  {reason}".rstrip(), flush=True)
    for verdict in ("right", "refused", "wrong", "crashed"):
        print(f"{verdict}: {counts[verdict]} ({counts[verdict] / counts.total():.1%})")
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
