"""Steps in where a traced model asks for a value that export does not have.

A value that comes from constants alone is computed. A condition on the state alone ends the trace,
which is then made again for each answer. Everything else is left to export.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from rushlight.capture.heap.watching import python_tracing
from rushlight.capture.model_code import running_line
from rushlight.capture.refusals import (
    gradient_as_state,
    own_generator,
    packed_sequence,
    unreachable_tensor,
)
from rushlight.capture.tracing.dependence import ancestry, constant_value, is_repeatable, storage_of
from rushlight.capture.tracing.slices import narrowed
from rushlight.graph import torch_internals
from rushlight.graph.operators import written_operands
from rushlight.graph.torch_internals import FakeTensor, pytree, schema_of, write_mark

aten = torch.ops.aten
_SHIFTS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_TO_NUMPY = (torch.Tensor.numpy, torch.Tensor.__array__)
_SET_GRADIENT = vars(torch.Tensor.__base__)["grad"].__set__
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class Undecided(BaseException):
    """The model tests its state, and this trace has no answer for it."""

    def __init__(self, condition: torch.SymBool) -> None:
        self.condition = condition


class Interceptor(TorchFunctionMode):
    """Watches a trace's calls. `stored` has the traced tensor of each path that the model holds."""

    def __init__(
        self,
        stored: Mapping[str, torch.Tensor],
        constant: Callable[[str], torch.Tensor | None],
        answers: Sequence[bool],
        arrays: Sequence[Any],
    ) -> None:
        super().__init__()
        self.folded: set[str] = set()
        """The paths that were taken to be constants."""
        self.borrowed: list[torch.Tensor] = []
        """Tensors over the memory of the model's NumPy arrays, which cannot be state."""
        self._tracer = torch_internals.current_tracer()
        self._paths = {self._node(tensor): path for path, tensor in stored.items()}
        self._constant, self._answers, self._arrays = constant, list(answers), arrays
        self._decided: dict[Any, bool] = {}
        self._items: dict[torch.Tensor, tuple[object, Callable[[], Any]]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            torch_internals.intercepting_operators(self._tracer, self._operator),
            torch_internals.intercepting_conditions(self._decide),
            torch_internals.around_region_tracing(lambda: python_tracing(None)),
            self,
        ):
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        with python_tracing(None):  # following torch's own code would only take time
            if kwargs.get("generator") is not None:
                raise own_generator(running_line())
            if getattr(function, "__name__", "") == "_pack_padded_sequence":
                raise packed_sequence(running_line())
            if function == _SET_GRADIENT:
                raise gradient_as_state(running_line())
            if function in _INDEXING:
                args = (*narrowed(*args[:2]), *args[2:])
            elif function in _TO_NUMPY and (known := self._value(args[0])) is not None:
                with torch_internals.outside_the_trace():
                    return function(known.detach().clone(), *args[1:], **kwargs)
            return function(*args, **kwargs)

    def first_write(self, storages: set[StorageWeakRef]) -> Node | None:
        for node in self._tracer.graph.nodes if storages else ():
            if any(storage_of(each.meta["val"]) in storages for each in written_operands(node)):
                return node  # type: ignore[no-any-return]
        return None

    def _node(self, value: Any) -> Node | None:
        return torch_internals.traced_node(self._tracer, value)

    def _operator(self, record: Callable[..., Any], overload: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.data_dependent_output in overload.tags or overload is aten.is_nonzero.default:
            known = pytree.tree_map_only(torch.Tensor, self._value, args)
            if not any(each is None for each in pytree.tree_leaves(known)):
                with torch_internals.outside_the_trace():
                    return overload(*known, **kwargs)
        if overload in _ITEMS:
            return self._item(args[0], lambda tensor: record(overload, (tensor,), {}))
        if overload is aten.lift_fresh.default and self._is_borrowed(args[0]):
            with torch_internals.outside_the_trace():
                copy = args[0].clone()  # the array may change before the program is built
            self.borrowed.append(record(overload, (copy,), {}))
            return self.borrowed[-1]
        if schema_of(overload).is_mutable and args and type(args[0]) is torch.Tensor:
            raise unreachable_tensor(running_line())  # export would really write it
        result = record(overload, args, kwargs)
        if overload in _SHIFTS and not kwargs and type(args[1]) is int and _is_index(args[0]):
            self._note_shift(result, args[0], _SHIFTS[overload] * args[1], record)
        return result

    def _item(self, tensor: torch.Tensor, read: Callable[[torch.Tensor], Any]) -> Any:
        """One symbol for as long as a tensor is not written, so that its uses can be compared."""
        mark, recall = self._items.get(tensor, (None, None))
        number = recall() if recall and mark == write_mark(tensor) else None
        if number is None:
            number = read(tensor)
        self._items[tensor] = write_mark(tensor), lambda: number
        return number

    def _note_shift(self, result: torch.Tensor, base: torch.Tensor, by: int, record: Any) -> None:
        """`(position + 4).item()` is four more than `position.item()`."""
        mark = write_mark(base)

        def recall() -> Any:
            if write_mark(base) != mark:
                return None
            return self._item(base, lambda tensor: record(aten.item.default, (tensor,), {})) + by

        self._items[result] = write_mark(result), recall

    def _is_borrowed(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, FakeTensor) or not self._arrays:
            return False
        with torch_internals.outside_the_trace():
            start = tensor.data_ptr()
        bounds = map(np.lib.array_utils.byte_bounds, self._arrays)
        return any(low <= start < high for low, high in bounds)

    def _value(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if (node := self._node(tensor)) is None:
            return None if isinstance(tensor, FakeTensor) else tensor
        used = set()

        def source(leaf: Node) -> torch.Tensor | None:
            if leaf.op == "get_attr":
                found = operator.attrgetter(str(leaf.target))(self._tracer.root)
                return found if type(found) is torch.Tensor else None
            used.add(path := self._paths.get(leaf, ""))
            return self._constant(path)

        value: torch.Tensor | None = constant_value(node, source)
        if value is not None:
            self.folded |= used
        return value

    def _decide(self, condition: torch.SymBool) -> bool | None:
        expression = condition.node.expr
        if expression in self._decided:
            return self._decided[expression]
        if (
            torch_internals.current_tracer() is not self._tracer
            or torch.compiler.is_dynamo_compiling()
        ):
            return None
        node = self._node(condition)
        if node is None:
            return None
        for each in ancestry(node):
            if not is_repeatable(each) or (each.op == "placeholder" and each not in self._paths):
                return None
        if not self._answers:
            raise Undecided(condition)
        answer = self._decided[expression] = self._answers.pop(0)
        values = (each.meta.get("val") for each in ancestry(node))
        if not any(isinstance(value, torch.SymFloat) for value in values):  # it knows only integers
            torch_internals.assume(condition if answer else torch.sym_not(condition))
        return answer


def _is_index(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.dtype is torch.int64 and tensor.shape == ()
