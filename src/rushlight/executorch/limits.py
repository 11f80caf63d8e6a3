"""Refuses, by name, what ExecuTorch would otherwise fail on only when the program runs."""

from torch.export import ExportedProgram

from rushlight.errors import refusals
from rushlight.graph.operators import modules_in, overload_of
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import higher_order


def refuse_while_loops(program: ExportedProgram) -> None:
    problems = [
        (origin_of(node), "ExecuTorch cannot run `torch.while_loop`.")
        for module in modules_in(program.graph_module)
        for node in module.graph.find_nodes(op="call_function", target=higher_order.while_loop)
    ]
    if problems:
        raise refusals(problems, "Use scan for a fixed number of trips, or rushlight.compile.")


def refuse_missing_kernels(program: ExportedProgram) -> None:
    """Only ATen operators are checked, since an application links its own custom kernels."""
    from executorch.runtime import Runtime

    kernels = Runtime.get().operator_registry.operator_names
    problems = [
        (origin_of(node), f"ExecuTorch has no kernel for `{overload.name()}`.")
        for module in modules_in(program.graph_module)
        for node in module.graph.nodes
        if (overload := overload_of(node)) and overload.namespace == "aten"
        if overload.name() not in kernels
    ]
    if problems:
        raise refusals(problems, "Write it with other operators, or use rushlight.compile.")
