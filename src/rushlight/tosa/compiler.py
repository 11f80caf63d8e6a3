"""Compiles a whole program to TOSA, with one file for each method."""

from dataclasses import replace

from rushlight.bundle.manifest import Bundle, Manifest, StoredState
from rushlight.bundle.report import Report
from rushlight.bundle.tosa import INITIAL_STATE, TARGET
from rushlight.errors import Origin, refusal, refusals
from rushlight.ir import kinds
from rushlight.ir.program import Method, Program, Region, Value
from rushlight.ir.state_format import lay_out_state
from rushlight.ir.types import INT32, INT64
from rushlight.tosa.bounds import limits, within
from rushlight.tosa.devices import Npu, uses_float
from rushlight.tosa.files import Label, TosaFiles, draft
from rushlight.tosa.graph import Problems
from rushlight.tosa.preparation import prepare
from rushlight.tosa.serialisation import constant_bytes

_DELEGATE = "With a C target and delegate='tosa', these stay in C and the rest becomes TOSA."
_QUANTISE = "An NPU takes no float, so quantize the model with integer_only=True. "


def compile_to_tosa(program: Program, name: str, npu: Npu | None = None) -> Bundle:
    program = prepare(program, npu)
    bodies = [_body(program, method) for method in program.methods]
    drafts = [draft(region, npu) for region, _, _ in bodies]
    if problems := [*_too_wide(program), *(p for each in drafts for p in each.problems)]:
        needs_int8 = bool(npu) and any(uses_float(op) for each in drafts for op in each.main.walk())
        raise refusals(problems, _QUANTISE * needs_int8 + _DELEGATE)

    states, initial = _initial_state(program)
    written = TosaFiles(npu)
    for method, each, (_, inputs, outputs) in zip(program.methods, drafts, bodies, strict=True):
        written.add(method.name, each, inputs, outputs, method.name)
    report = Report(len(initial), 0, 0, sum(constant_bytes(each.main) for each in drafts))
    signatures = tuple(method.signature for method in program.methods)
    manifest = written.listed_in(Manifest(name, TARGET, signatures, states, (), report))
    return Bundle(manifest, {INITIAL_STATE: initial, **written.contents})


def _body(program: Program, method: Method) -> tuple[Region, list[Label], list[Label]]:
    """The method's body, with a label for each parameter and result.

    Drops empty tensors, unused state, and outputs for state that does not change.
    """
    signature, following = method.signature, method.next_values
    labels: dict[Value, Label] = {
        value: (port.name, "input", number)
        for number, (port, value) in enumerate(zip(signature.inputs, method.inputs, strict=True))
    }
    for number, (state, value) in enumerate(zip(program.states, method.states, strict=True)):
        labels[value] = (next(iter(state.format.names), "state"), "state", number)
    results: list[tuple[Value, Label]] = [
        (value, (port.name, "output", number))
        for number, (port, value) in enumerate(zip(signature.outputs, method.outputs, strict=True))
    ]
    for value, (stem, role, number) in labels.items():
        if following[value] is not value:
            results.append((following[value], (f"next_{stem}", role, number)))
    results = [(value, label) for value, label in results if value.size]
    body = replace(method.body, results=tuple(value for value, _ in results))
    used = body.users()
    taken = [
        v for v in labels if v.size and (v in used or v in method.inputs or following[v] is not v)
    ]
    region = replace(body, parameters=tuple(taken))
    return region, [labels[value] for value in taken], [label for _, label in results]


def _too_wide(program: Program) -> Problems:
    return [
        (Origin(), f"the initial value of `{state.format.names[0]}` does not fit in int32")
        for state in program.states
        if state.initial.dtype == INT64 and state.initial.size
        if not within((state.initial.min(), state.initial.max()), limits(INT32))
    ]


def _initial_state(program: Program) -> tuple[tuple[StoredState, ...], bytes]:
    offsets, size = lay_out_state([state.type for state in program.states])
    stored, block = [], bytearray(size)
    for state, offset in zip(program.states, offsets, strict=True):
        initial = state.initial
        stored.append(StoredState(state.format, initial.dtype.name, initial.shape, offset))
        block[offset : offset + initial.nbytes] = initial.tobytes()
    return tuple(stored), bytes(block)


def refuse_varying_sizes(program: Program) -> None:
    fix = "Choose a C target without a delegate, or compile one method for each size."
    for signature in (method.signature for method in program.methods):
        for size in signature.sizes:
            problem = (
                f"TOSA has fixed shapes, and the size `{size.name}` of `{signature.name}` varies."
            )
            raise refusal(Origin(), problem, fix)
    for each in program.walk():
        if isinstance(each.kind, kinds.Truncate | kinds.Pack):
            problem = "TOSA has fixed shapes, and a size here depends on data."
            raise refusal(each.origin, problem, "Choose with torch.where in place of a mask.")
