"""Gives the assembled graph of a method the signature and the data of an `ExportedProgram`."""

import copy
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export import graph_signature as specs
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Node

from rushlight.capture.assembly.assembler import Assembler, CapturedModel, UserInput
from rushlight.capture.assembly.variables import ProgramVariable
from rushlight.graph import functionalize
from rushlight.graph.signature import inputs_of, mutation_spec
from rushlight.graph.torch_internals import update_program

_SYMBOLIC_ARGUMENTS = {
    torch.SymBool: specs.SymBoolArgument,
    torch.SymFloat: specs.SymFloatArgument,
    torch.SymInt: specs.SymIntArgument,
}


def program_of(
    model: CapturedModel, method: str, buffers: list[ProgramVariable]
) -> ExportedProgram:
    """The program has an input for each of `buffers`, whether or not the method uses it."""
    assembler = Assembler(model, method)
    results, scope, trace = assembler.build(), assembler.scope, assembler.steps[0].trace
    used = [key for key in [*scope.inputs, *results] if isinstance(key, ProgramVariable)]
    variables = sorted(dict.fromkeys([*buffers, *used]), key=lambda each: not _is_parameter(each))
    inputs = _variable_inputs(assembler, variables)
    constants = {}
    for number, (node, source) in enumerate(assembler.constants.items()):
        spec, target = inputs_of(source.program)[node], f"constant_{number}"
        kind = spec.kind if spec.kind is InputKind.CUSTOM_OBJ else InputKind.CONSTANT_TENSOR
        inputs[node] = InputSpec(kind, replace(spec.arg, name=scope.input(node).name), target)
        held = {**source.program.state_dict, **source.program.constants}[spec.target]
        constants[target] = held.detach() if isinstance(held, torch.nn.Parameter) else held
    traced = inputs_of(trace.program)
    inputs |= {UserInput(position): traced[node] for position, node in enumerate(trace.inputs)}

    written = [key for key in inputs if key in results]
    returned = [results[position] for position in range(len(trace.results))]
    outputs = [mutation_spec(inputs[key], results[key]) for key in written]
    outputs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(each), None) for each in returned]
    call = trace.program.module_call_graph[0]
    assert call.signature is not None
    ranges = (step.trace.program.range_constraints for step in assembler.steps)
    program = copy.copy(trace.program)
    update_program(
        program,
        graph_module=scope.finish(list(inputs), [*(results[key] for key in written), *returned]),
        graph_signature=ExportGraphSignature(list(inputs.values()), outputs),
        module_call_graph=[
            replace(call, signature=replace(call.signature, out_spec=trace.nesting))
        ],
        state_dict={name: each.initial for each in variables for name in each.names},
        constants=constants,
        range_constraints={symbol: bounds for each in ranges for symbol, bounds in each.items()},
    )
    return functionalize(program)  # which makes the copies that branches and write-backs need


def _is_parameter(variable: ProgramVariable) -> bool:
    return isinstance(variable.initial, torch.nn.Parameter)


def _variable_inputs(
    assembler: Assembler, variables: list[ProgramVariable]
) -> dict[Hashable, InputSpec]:
    """As in any exported program, each name of a tied buffer is an input."""
    inputs: dict[Hashable, InputSpec] = {}
    for variable in variables:
        is_parameter = _is_parameter(variable)
        kind = InputKind.PARAMETER if is_parameter else InputKind.BUFFER
        others = () if is_parameter else variable.names[1:]
        for each in (variable, *(ProgramVariable((name,), variable.initial) for name in others)):
            argument = specs.TensorArgument(assembler.read(assembler.scope, each).name)
            inputs[each] = InputSpec(kind, argument, each.names[0], None if is_parameter else True)
    return inputs


def _argument(result: Any) -> Any:
    if not isinstance(result, Node):
        return specs.ConstantArgument("", result)
    return _SYMBOLIC_ARGUMENTS.get(type(result.meta["val"]), specs.TensorArgument)(result.name)
