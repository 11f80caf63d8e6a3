"""From Python callables to one functional `ExportedProgram` for each, over the state they share."""

from collections.abc import Mapping

from torch.export import ExportedProgram

from rushlight.capture.assembly.assembler import CapturedModel
from rushlight.capture.assembly.programs import program_of
from rushlight.capture.assembly.variables import find_variables, phase_variable
from rushlight.capture.heap.python_model import Entry, PythonModel
from rushlight.capture.heap.snapshots import Snapshot
from rushlight.capture.phases.equivalence import Behaviours, check_repetition, number_phases
from rushlight.capture.phases.exploration import Explorer
from rushlight.capture.phases.first_call import without_first_phase
from rushlight.capture.phases.machine import Machine
from rushlight.capture.refusals import python_state_beside_a_program
from rushlight.graph.private_state import keepers_of, note_keepers
from rushlight.graph.ties import FORMER_NAMES
from rushlight.graph.torch_internals import export_mode


def capture_entries(
    entries: Mapping[str, Entry], exported: Mapping[str, ExportedProgram]
) -> tuple[dict[str, ExportedProgram], list[str]]:
    """The programs and any warnings. `exported` are the model's other methods."""
    signatures = (program.graph_signature for program in exported.values())
    shared_state = {name for each in signatures for name in each.buffers_to_mutate.values()}
    mode = export_mode()
    model = PythonModel({method: entry.function for method, entry in entries.items()}, mode)
    explorer = Explorer(model, mode, entries, shared_state)
    explored = explorer.explore()
    _refuse_state_of_programs(model.heap.original, exported)
    kept = model.buffers.values()
    start = without_first_phase(explored, explored.live_paths(kept))
    machine, live = start.machine, start.machine.live_paths(kept)
    behaviours = Behaviours(live)
    check_repetition(machine, behaviours, start.repeated, explorer.trace_again)

    by_name = {model.owners[method] for method, entry in entries.items() if entry.shares_by_name}
    variables = find_variables(model, machine, explored.start, start.values, live, by_name)
    numbers = number_phases(machine, behaviours)
    captured = CapturedModel(machine, mode, variables, behaviours, numbers, phase_variable())
    has_phases = any(numbers.values())
    is_all_tensors = all(path in model.heap.original.tensors for path, *_ in variables)
    keepers = _changing(explored) if has_phases or not is_all_tensors else set()
    programs = {}
    for method in entries:
        own = {p for p in kept if model.owner(p) == model.owners[method]}
        buffers = [variable for (path, *_), variable in variables.items() if path in own]
        programs[method] = program = program_of(captured, method, buffers)
        note_keepers(program, keepers)
        first = next(step.trace for step in explored.steps() if step.method == method)
        program.graph_module.meta[FORMER_NAMES] = {
            variable.names[0]: first.former_names[path]
            for (path, *_), variable in variables.items()
            if path in first.former_names
        }
    return programs, list(explorer.warnings)


def _changing(machine: Machine) -> set[str]:
    """The keepers of the Python values that calls change."""
    changed = ((phase.snapshot, path) for phase in machine.trees for path, _ in phase.differences)
    return {snapshot.keeper(path) for snapshot, path in changed} - {""}


def _refuse_state_of_programs(heap: Snapshot, exported: Mapping[str, ExportedProgram]) -> None:
    """What Python code does to such a value, as in `self.hidden = None`, the program cannot see."""
    for method, program in exported.items():
        keepers = keepers_of(program)
        if keepers and (reached := keepers.intersection(map(heap.keeper, heap.values))):
            raise python_state_beside_a_program(method, min(reached))
