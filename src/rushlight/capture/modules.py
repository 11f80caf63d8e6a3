"""From Python callables to one functional `ExportedProgram` for each, over the state they share."""

from collections.abc import Collection, Mapping

from torch.export import ExportedProgram

from rushlight.capture.assembly.assembler import CapturedModel
from rushlight.capture.assembly.programs import program_of
from rushlight.capture.assembly.variables import PHASE, find_variables, phase_variable
from rushlight.capture.heap.python_model import Entry, PythonModel
from rushlight.capture.phases.equivalence import Behaviours, check_repetition, number_phases
from rushlight.capture.phases.exploration import Explorer
from rushlight.capture.phases.first_call import without_first_phase
from rushlight.capture.phases.machine import Machine
from rushlight.graph.private_state import PythonState, note_python_state
from rushlight.graph.ties import FORMER_NAMES
from rushlight.graph.torch_internals import export_mode


def capture_entries(
    entries: Mapping[str, Entry], shared_state: Collection[str]
) -> tuple[dict[str, ExportedProgram], list[str]]:
    """The programs and any warnings. `shared_state` names the buffers that other methods write."""
    mode = export_mode()
    model = PythonModel({method: entry.function for method, entry in entries.items()}, mode)
    explorer = Explorer(model, mode, entries, shared_state)
    explored = explorer.explore()
    kept = model.buffers.values()
    start = without_first_phase(explored, explored.live_paths(kept))
    machine, live = start.machine, start.machine.live_paths(kept)
    behaviours = Behaviours(live)
    check_repetition(machine, behaviours, start.repeated, explorer.trace_again)

    by_name = {model.owners[method] for method, entry in entries.items() if entry.shares_by_name}
    variables = find_variables(model, machine, explored.start, start.values, live, by_name)
    numbers = number_phases(machine, behaviours)
    captured = CapturedModel(machine, mode, variables, behaviours, numbers, phase_variable())
    made = {n for (path, *_), each in variables.items() if path not in kept for n in each.names}
    programs = {}
    for method in entries:
        own = {p for p in kept if model.owner(p) == model.owners[method]}
        buffers = [variable for (path, *_), variable in variables.items() if path in own]
        programs[method] = program = program_of(captured, method, buffers)
        written = program.graph_signature.buffers_to_mutate.values()
        own_state = [name for name in written if name in made or name == PHASE]
        note_python_state(program, _python_state(model, explored, own_state))
        first = next(step.trace for step in explored.steps() if step.method == method)
        program.graph_module.meta[FORMER_NAMES] = {
            variable.names[0]: first.former_names[path]
            for (path, *_), variable in variables.items()
            if path in first.former_names
        }
    return programs, list(explorer.warnings)


def _python_state(model: PythonModel, machine: Machine, buffers: list[str]) -> PythonState:
    changed, registered = {}, set(model.buffers.values())
    for step in machine.steps():
        for path in [*step.trace.following, *(path for path, _ in step.target.differences)]:
            if path not in registered and (keeper := step.target.snapshot.keeper(path)):
                changed[model.name(path)] = keeper
    reached = sorted({record.keeper for record in model.heap.original.records} - {""})
    return PythonState(reached=reached, changed=changed, buffers=buffers)
