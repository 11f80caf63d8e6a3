"""Makes a `Graph` of a .tflite file.

A variable is a name that each write defines again. Handles are followed here, so none reaches a
rule, and a branch or loop gives the variables that it writes as further outputs.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.importers.graph import BadFile, Graph, Input, Names, Node, Variable
from rushlight.importers.interpreter import Interpreter
from rushlight.importers.tflite.flatbuffer import (
    OperatorRecord,
    SubgraphRecord,
    TensorRecord,
    parse,
)
from rushlight.importers.tflite.scales import Scale
from rushlight.importers.tflite.table import RULES
from rushlight.importers.tflite.wrapping import inconsistent, scales_of
from rushlight.importers.values import Value, array_of, constant
from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.types import FLOAT32, Array, DType

_STATE_INPUTS = {"SVDF": (4,), "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19)}
"""The inputs that these operators also write. Their rules give the next values as outputs."""


def read(file: Path) -> Graph:
    names = Names()
    main = parse(file.read_bytes(), names)
    if lacking := [each for each in main.walk() if each.kind not in RULES.table]:
        # They are listed together, ahead of anything else that may be wrong.
        return Graph((), (), {}, tuple(Node(each.kind, each.name, (), ()) for each in lacking))
    if not main.outputs or any(each.is_resource for each in (*main.inputs, *main.outputs)):
        raise BadFile("cannot be imported: it has no outputs, or takes or gives a resource.")
    body = _Body(main, names, {})
    body.mark_scales(main.inputs)
    body.translate(is_main=True)
    body.mark_scales(main.outputs)
    graph = body.graph()
    fixed = {name: data for name, data in body.initial.items() if name not in body.written}
    variables = {name: Variable(body.initial[name], name) for name in body.written}
    is_quantized = any(y.scale for each in main.walk() for y in each.outputs)
    constants = {**graph.constants, **fixed}
    return replace(graph, constants=constants, variables=variables, rounds_twice=is_quantized)


def _input(tensor: TensorRecord) -> Input:
    shape = ("" if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape))
    return Input(tensor.name, tensor.dtype, tuple(shape), tensor.shape)


def _zeros(tensor: TensorRecord) -> Array:
    """The code of zero for each element, as a broadcast view."""
    code = tensor.scale.zero_points[0] if tensor.scale else 0
    return np.broadcast_to(np.asarray(code, tensor.dtype), tensor.shape)


@dataclass
class _Body:
    """The nodes of a subgraph, for one place from which it is called."""

    subgraph: SubgraphRecord
    names: Names
    initial: dict[str, Array]
    """The first value of each variable. All bodies of a file share it."""
    handles: dict[TensorRecord, str] = field(default_factory=dict)
    """The variable for which each resource tensor stands."""
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    written: dict[str, None] = field(default_factory=dict)
    """The variables that it writes, as an ordered set."""

    def __post_init__(self) -> None:
        self.defined: set[TensorRecord] = set()
        self.define(self.subgraph.inputs)

    def translate(self, is_main: bool = False) -> None:
        for operator in self.subgraph.operators:
            if operator.kind == "CALL_ONCE" and not is_main:
                raise inconsistent(operator, "is not in the main subgraph")
            _TRANSLATIONS.get(operator.kind, _Body.computation)(self, operator)

    def graph(self, taken: Iterable[str] = (), given: Iterable[str] = ()) -> Graph:
        """The graph, with the variables `taken` as further inputs and `given` as outputs."""
        inputs = [_input(each) for each in self.subgraph.inputs if not each.is_resource]
        outputs = (*self.use_all(self.subgraph.outputs), *given)
        return Graph((*inputs, *map(Input, taken)), outputs, self.constants, tuple(self.nodes))

    # ---- Tensors ----

    def use(self, tensor: TensorRecord | None) -> str:
        """The name under which a node reads it."""
        if tensor is None:
            return ""
        _check_supported(tensor)
        if tensor.is_resource:
            raise BadFile(f"is inconsistent: the resource `{tensor.name}` is read as numbers.")
        if tensor in self.defined:
            return tensor.name
        if tensor.is_variable:
            if tensor.data is not None and tensor.data.any():
                raise BadFile(f"is inconsistent: the variable `{tensor.name}` has data.")
            self.initial.setdefault(tensor.name, _zeros(tensor))
        elif tensor.data is not None or 0 in tensor.shape:
            self.constants[tensor.name] = _zeros(tensor) if tensor.data is None else tensor.data
        else:
            raise BadFile(f"is inconsistent: `{tensor.name}` is read before anything gives it.")
        return tensor.name

    def use_all(self, tensors: Iterable[TensorRecord | None]) -> list[str]:
        """The names of the tensors, leaving out the handles of variables."""
        return [self.use(each) for each in tensors if not (each and each.is_resource)]

    def define(self, tensors: Iterable[TensorRecord]) -> None:
        for each in tensors:
            _check_supported(each)
            if each in self.defined or each.name in self.constants or each.is_variable:
                raise BadFile(f"is inconsistent: `{each.name}` is given twice.")
            self.defined.add(each)

    def variable(self, handle: TensorRecord | None, operator: OperatorRecord) -> str:
        if handle is None or handle not in self.handles:
            raise inconsistent(operator, "lacks the handle of a variable")
        return self.handles[handle]

    def add(
        self,
        kind: str,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[tuple[str, DType]],
        **attributes: Any,
    ) -> None:
        attributes["types"] = tuple(dtype for _, dtype in outputs)
        self.nodes.append(Node(kind, name, tuple(inputs), tuple(n for n, _ in outputs), attributes))

    # ---- Codes and reals ----

    def reals(self, node: str, codes: str, scale: Scale | None) -> str:
        """Dequantises a tensor if it has a scale, and gives the name of the result."""
        if scale is None:
            return codes
        reals = self.names.claim(f"{codes}/reals")
        self.add("DEQUANTIZE", node, [codes], [(reals, FLOAT32)], scale=scale)
        return reals

    def mark_scales(self, ports: Iterable[TensorRecord]) -> None:
        """A round trip, which costs nothing, and from which the header learns each port's scale."""
        for port in dict.fromkeys(ports):
            if port.scale and len(port.scale.steps) == 1 and port.dtype in CODE_TYPES:
                reals = self.reals(port.name, self.use(port), port.scale)
                self.add(
                    "QUANTIZE", port.name, [reals], [(port.name, port.dtype)], scale=port.scale
                )

    # ---- Operators ----

    def computation(self, operator: OperatorRecord) -> None:
        kind, name, inputs = operator.kind, operator.name, list(map(self.use, operator.inputs))
        if operator.subgraphs or any(each.is_resource for each in operator.outputs):
            raise inconsistent(operator, "calls a subgraph or gives a resource")
        self.define(operator.outputs)
        operator = replace(operator, outputs=(*operator.outputs, *self.states(operator)))
        (taken, given), options = scales_of(operator), dict(operator.options)
        if RULES.table[kind].names("scales"):
            options["scales"] = taken
        operands = [self.reals(name, *pair) for pair in zip(inputs, taken, strict=True)]
        results = [
            (self.names.claim(f"{y.name}/reals"), FLOAT32) if scale else (y.name, y.dtype)
            for y, scale in zip(operator.outputs, given, strict=True)
        ]
        self.add(kind, name, operands, results, **options)
        for y, scale, (reals, _) in zip(operator.outputs, given, results, strict=True):
            if scale:
                self.add("QUANTIZE", name, [reals], [(y.name, y.dtype)], scale=scale)

    def states(self, operator: OperatorRecord) -> list[TensorRecord]:
        places = _STATE_INPUTS.get(operator.kind, ())
        found = [x for n, x in enumerate(operator.inputs) if n in places and x and x.is_variable]
        if len(set(found)) != len(places):
            raise inconsistent(operator, "lacks a variable for its state")
        self.written |= dict.fromkeys(each.name for each in found)
        return found

    def handle(self, operator: OperatorRecord) -> None:
        _check_counts(operator, 0, 1)
        self.define(operator.outputs)
        if not operator.outputs[0].is_resource:
            raise inconsistent(operator, "does not give a resource")
        self.handles[operator.outputs[0]] = operator.options["variable"]

    def reading(self, operator: OperatorRecord) -> None:
        _check_counts(operator, 1, 1)
        variable, (y,) = self.variable(operator.inputs[0], operator), operator.outputs
        self.define([y])
        self.initial.setdefault(variable, _zeros(y))
        self.add(operator.kind, operator.name, [variable], [(y.name, y.dtype)])

    def assignment(self, operator: OperatorRecord) -> None:
        _check_counts(operator, 2, 0)
        variable, x = self.variable(operator.inputs[0], operator), operator.inputs[1]
        if x is None:
            raise inconsistent(operator, "has no value")
        value, dtype = self.use(x), self.initial.setdefault(variable, _zeros(x)).dtype
        self.add(operator.kind, variable, [value], [(variable, dtype)])
        self.written[variable] = None

    def initialisation(self, operator: OperatorRecord) -> None:
        """Runs the subgraph now, and keeps what it leaves in the variables."""
        _check_counts(operator, 0, 0, subgraphs=1)
        if self.initial or any(each.subgraphs for each in operator.subgraphs[0].operators):
            raise BadFile(
                "cannot be imported: its CALL_ONCE follows the use of a variable, or has a branch "
                "or a loop."
            )
        body = self.called(operator, operator.subgraphs[0], ())
        graph = body.graph(given=body.written)
        scope: dict[str, Value] = {name: constant(self.initial[name]) for name in graph.captures}
        Interpreter(RULES, {}, 0, []).run(graph, scope)
        self.initial |= {name: array_of(scope[name], "its value") for name in body.written}

    def branch(self, operator: OperatorRecord) -> None:
        _check_counts(operator, len(operator.inputs) or 1, len(operator.outputs), subgraphs=2)
        arms = [self.called(operator, each, operator.inputs[1:]) for each in operator.subgraphs]
        written = arms[0].written | arms[1].written
        then, otherwise = (arm.graph(given=written) for arm in arms)
        inputs = self.use_all(operator.inputs)
        outputs = self.results(operator, arms, written)
        self.add("IF", operator.name, inputs, outputs, then=then, otherwise=otherwise)

    def loop(self, operator: OperatorRecord) -> None:
        _check_counts(operator, len(operator.inputs), len(operator.inputs), subgraphs=2)
        test, body = (self.called(operator, each, operator.inputs) for each in operator.subgraphs)
        if test.written:
            raise BadFile(f"cannot be imported: the test of `{operator.name}` writes a variable.")
        inputs = [*self.use_all(operator.inputs), *body.written]
        outputs = self.results(operator, [body], body.written)
        if any(
            self.handles.get(y) != (x and self.handles.get(x))
            for x, y in zip(operator.inputs, operator.outputs, strict=True)
        ):
            raise inconsistent(operator, "changes the variable for which a handle stands")
        graphs = {"test": test.graph(body.written), "body": body.graph(body.written, body.written)}
        self.add("WHILE", operator.name, inputs, outputs, **graphs)

    def called(
        self,
        operator: OperatorRecord,
        subgraph: SubgraphRecord,
        operands: Sequence[TensorRecord | None],
    ) -> "_Body":
        body = _Body(subgraph, self.names, self.initial)
        self.use_all(operands)
        _check_alike(operator, operands, subgraph.inputs)
        pairs = zip(subgraph.inputs, operands, strict=True)
        body.handles |= {own: self.variable(x, operator) for own, x in pairs if own.is_resource}
        body.translate()
        return body

    def results(
        self, operator: OperatorRecord, bodies: Sequence["_Body"], written: Mapping[str, None]
    ) -> list[tuple[str, DType]]:
        """What a branch or loop defines: its own outputs, and then the variables."""
        self.define(operator.outputs)
        for body in bodies:
            _check_alike(operator, body.subgraph.outputs, operator.outputs)
        for place, y in enumerate(operator.outputs):
            if y.is_resource:
                found = {body.variable(body.subgraph.outputs[place], operator) for body in bodies}
                if len(found) > 1:
                    raise inconsistent(operator, "chooses between variables")
                self.handles[y] = found.pop()
        self.written |= written
        own = [(y.name, y.dtype) for y in operator.outputs if not y.is_resource]
        return [*own, *((name, self.initial[name].dtype) for name in written)]


_TRANSLATIONS: dict[str, Callable[[_Body, OperatorRecord], None]] = {
    "ASSIGN_VARIABLE": _Body.assignment,
    "CALL_ONCE": _Body.initialisation,
    "IF": _Body.branch,
    "READ_VARIABLE": _Body.reading,
    "VAR_HANDLE": _Body.handle,
    "WHILE": _Body.loop,
}


def _check_supported(tensor: TensorRecord) -> None:
    if tensor.problem:
        raise BadFile(f"cannot be imported: the tensor `{tensor.name}` {tensor.problem}.")


def _check_counts(operator: OperatorRecord, inputs: int, outputs: int, subgraphs: int = 0) -> None:
    counts = tuple(map(len, (operator.inputs, operator.outputs, operator.subgraphs)))
    if counts != (inputs, outputs, subgraphs):
        raise inconsistent(operator, "has the wrong number of inputs, outputs or subgraphs")


def _check_alike(operator: OperatorRecord, *sides: Sequence[TensorRecord | None]) -> None:
    first, second = ([x and (x.dtype.name, x.is_resource) for x in side] for side in sides)
    if first != second:
        raise inconsistent(operator, "and its subgraph differ in their inputs or outputs")
