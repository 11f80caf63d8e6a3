"""What each command does. It gives text for people, and the same facts as data for `--json`."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rushlight
from rushlight.bundle.folder import saved_files
from rushlight.bundle.report import table
from rushlight.cli.call_files import read_calls, stacked, write_results
from rushlight.cli.output import print_result
from rushlight.cli.page import write_page
from rushlight.cli.profile import profile
from rushlight.errors import RushlightError

if TYPE_CHECKING:
    from rushlight.cli.models import Compiled

Outcome = tuple[str, dict[str, Any]]


def execute(options: Namespace) -> None:
    with redirect_stdout(sys.stderr if options.json else sys.stdout):  # the model may print
        text, data = _COMMANDS[options.command](options)
    print_result(json.dumps(data, indent=1) if options.json else text)


def _compiled(options: Namespace) -> "Compiled":
    from rushlight.cli.models import compile_model  # imports torch, which `run` must not

    return compile_model(options)


def _compile(options: Namespace) -> Outcome:
    compiled = _compiled(options)
    model = compiled.model
    calls = compiled.calls(options.inputs, options.sample_rate) if options.selftest else None
    model.save(options.output, selftest=calls, prebuilt=options.prebuilt)
    name, target = model.manifest.name, model.manifest.target
    facts = {"folder": str(options.output), "name": name, "target": target, **compiled.facts}
    return f"Wrote {name} for {target} to {options.output}\n\n{compiled}", facts


def _verify(options: Namespace) -> Outcome:
    compiled = _compiled(options)
    calls, (source, oracle) = (
        compiled.calls(options.inputs, options.sample_rate),
        compiled.subject.reference,
    )
    errors = rushlight.verify(compiled.model, source, calls, rtol=options.rtol, atol=options.atol)
    rows = [(name, f"{error:.3g}") for name, error in errors.items()]
    listed = table(("tensor", "largest error"), rows, right=[1])
    return f"Matches {oracle} over {len(calls)} calls.\n\n{listed}", {
        "calls": len(calls),
        "errors": errors,
    }


def _run(options: Namespace) -> Outcome:
    model = rushlight.load(options.folder)
    if options.method not in (None, *model.methods) or (
        not options.method and len(model.methods) > 1 and "forward" not in model.methods
    ):
        raise RushlightError(f"Choose a --method from: {', '.join(model.methods)}.")
    method = model.methods[options.method] if options.method else model.default_method
    saved = saved_files(options.folder)
    _refuse_overwrite(options.output, {"the inputs": [options.inputs], "the model": saved})
    made = method.run_flat(read_calls(options.inputs, method.signature, options.sample_rate))
    inputs, outputs = method.signature.tensor_inputs, method.signature.tensor_outputs
    columns = zip(*([*call.inputs, *call.outputs] for call in made), strict=True)
    arrays: dict[str, Any] = {}
    for port, tensors in zip((*inputs, *outputs), columns, strict=True):
        if port.mutated or port in outputs:
            arrays |= stacked(port, tensors)
    write_results(options.output, arrays)
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    return f"Wrote {listed or 'nothing'} to {options.output}", {
        "calls": len(made),
        "arrays": shapes,
    }


def _refuse_overwrite(output: Path, sources: dict[str, list[Path]]) -> None:
    for what, paths in sources.items():
        if output.exists() and any(path.exists() and output.samefile(path) for path in paths):
            raise RushlightError(f"The results would overwrite {what} in {output}.")


def _bench(options: Namespace) -> Outcome:
    compiled = _compiled(options)
    calls = compiled.calls(options.inputs, options.sample_rate)
    timing = compiled.model.benchmark(calls)
    text = f"{timing}, over {len(calls)} calls on {compiled.model.manifest.target}"
    facts = {
        "calls": len(calls),
        "microseconds": timing.microseconds,
        "instructions": timing.instructions,
    }
    if not options.profile:
        return text, facts
    costs = profile(compiled.model, calls)
    return f"{text}\n\n{costs}", {**facts, "profile": asdict(costs)}


def _report(options: Namespace) -> Outcome:
    if options.html:
        model_file = Path(re.sub(r"(?<=\.py):[^:]*$", "", options.model))
        inputs = [path for path in (options.inputs, options.int8) if path]
        _refuse_overwrite(options.html, {"the inputs": inputs, "the model": [model_file]})
    compiled = _compiled(options)
    if options.html:
        write_page(options.html, compiled, compiled.calls(options.inputs, options.sample_rate))
    return str(compiled), compiled.facts


_COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "compile": _compile,
    "verify": _verify,
    "run": _run,
    "bench": _bench,
    "report": _report,
}
