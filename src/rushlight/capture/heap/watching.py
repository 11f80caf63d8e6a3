"""Follows the model's Python code as it runs, through `sys.settrace`."""

import dis
import gc
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rushlight.capture.heap.memoised import MemoisedResults
from rushlight.capture.heap.snapshots import Heap, Snapshot
from rushlight.capture.model_code import is_model_code, running_line
from rushlight.capture.refusals import torchscript
from rushlight.errors import Origin, describe

TraceFunction = Callable[[FrameType, str, Any], Any]
Substitute = Callable[[dict[str, Any], str, bool], Any]
_CALL_MODULE = torch.nn.Module.__call__.__code__
_SEEDING = ("manual_seed", "set_rng_state")


@contextmanager
def python_tracing(function: TraceFunction | None) -> Iterator[None]:
    """Sets a debugger's or a coverage tool's function aside, and then gives it back.

    The garbage collector waits, since its callbacks and finalisers would pass for the model's code.
    """
    previous, was_collecting = sys.gettrace(), gc.isenabled()
    gc.disable()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)
        if was_collecting:
            gc.enable()


class Watcher:
    """A trace function that adds the globals of each function to the heap, before it runs."""

    def __init__(
        self,
        heap: Heap,
        finder: "ChangeFinder | None" = None,
        substitute: Substitute = lambda namespace, name, is_called: None,
    ) -> None:
        """`substitute` may give something else for the model to load in place of a global."""
        self.caught: Exception | None = None
        """Raised because a value was not known. The model may have taken it for its own error."""
        self.memoised = MemoisedResults(heap.original)
        self._substitute = substitute
        self._substitutes: dict[tuple[CodeType, int], dict[int, tuple[str, Any]]] = {}
        self._undo: Callable[[], Any] | None = None
        self.warnings: list[str] = []
        self.sets_seed = False
        """Whether the model sets the state of PyTorch's own generator."""
        self._heap, self._finder = heap, finder
        self._before_import: Snapshot | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        code = frame.f_code
        if self._before_import:
            return None
        if code.co_name == "<module>" and "__spec__" in frame.f_globals:
            if getattr(frame.f_globals["__spec__"], "_initializing", False):
                self._before_import = self._heap.snapshot()
                return self._importing
        elif code.co_filename == torch.random.__file__ and code.co_name in _SEEDING:
            self.sets_seed = True
        elif code is torch.nn.TransformerEncoder.forward.__code__:
            self._check_fast_path(frame.f_locals)
        elif code is _CALL_MODULE and isinstance(frame.f_locals["self"], torch.jit.ScriptModule):
            raise torchscript(running_line())
        if not is_model_code(code.co_filename):
            return None
        self._heap.include_globals(code, frame.f_globals)
        frame.f_trace_lines = False
        frame.f_trace_opcodes = bool(self._finder or self._substitutes_in(frame))
        return self._in_frame

    def _in_frame(self, frame: FrameType, event: str, argument: Any) -> TraceFunction:
        if self._undo:
            self._undo()
            self._undo = None
        if event == "return":
            self.memoised.note_return(frame.f_code, argument)
        if event == "exception" and isinstance(argument[1], GuardOnDataDependentSymNode):
            self.caught = argument[1]
        if event == "opcode" and self._finder:
            self._finder.check(frame)
        if event == "opcode" and (found := self._substitutes_in(frame).get(frame.f_lasti)):
            # The global has its substitute for this one instruction.
            (name, value), namespace = found, frame.f_globals
            if name in namespace:
                self._undo = partial(namespace.__setitem__, name, namespace[name])
            else:
                self._undo = partial(namespace.pop, name)
            namespace[name] = value
        return self._in_frame

    def _substitutes_in(self, frame: FrameType) -> dict[int, tuple[str, Any]]:
        key = frame.f_code, id(frame.f_globals)
        if key not in self._substitutes:
            loads = _global_loads(frame.f_code).items()
            forms = {at: (n, self._substitute(frame.f_globals, n, c)) for at, (n, c) in loads}
            self._substitutes[key] = {at: pair for at, pair in forms.items() if pair[1]}
        return self._substitutes[key]

    def _importing(self, frame: FrameType, event: str, argument: Any) -> TraceFunction:
        if event == "return" and self._before_import:
            self._heap.keep_changes_since(self._before_import)
            self._before_import = None
        return self._importing

    def _check_fast_path(self, arguments: dict[str, Any]) -> None:
        has_padding = arguments["src_key_padding_mask"] is not None and arguments["mask"] is None
        if has_padding and getattr(arguments["self"], "use_nested_tensor", False):
            problem = (
                "under a padding mask, eager `nn.TransformerEncoder` zeroes the padded rows when "
                "autograd is off, and otherwise computes them, as the compiled model does."
            )
            fix = "Ignore those rows, or pass enable_nested_tensor=False to make both paths agree."
            self.warnings.append(describe(running_line(), problem, fix))


class ChangeFinder:
    """Checks after every instruction of the model whether the value at one path has changed."""

    def __init__(self, path: str) -> None:
        self.origin = Origin()
        """The first line that changed it."""
        self.is_read = False
        """Whether the model used the result of an instruction that did, such as a random number."""
        self._path = path
        self._previous = Origin()
        self._unread: set[tuple[FrameType, str]] = set()
        self._watched: list[tuple[Any, list[Any] | None]] = []

    def start(self, snapshot: Snapshot) -> None:
        """`snapshot` is of the heap, or of the arguments, as the call will find them."""
        self._watched += [(record, [key]) for record, key in snapshot.ancestors(self._path)]
        self._watched += [(each, None) for each in snapshot.records if each.path == self._path]

    def check(self, frame: FrameType) -> None:
        """Called before each instruction."""
        instruction = _instructions(frame.f_code).get(frame.f_lasti)
        if self.is_read or instruction is None:
            return
        if any(record.differs(keys) for record, keys in self._watched):
            self.origin = self.origin if self.origin.file else _with_code(self._previous)
            self._watched = [(record.again(), keys) for record, keys in self._watched]
            if instruction.opname == "STORE_FAST":
                self._unread.add((frame, instruction.argval))
            elif instruction.opname != "POP_TOP":
                self.is_read = True
        elif "LOAD_FAST" in instruction.opname:
            names = instruction.argval
            names = names if isinstance(names, tuple) else (names,)
            self.is_read = any((frame, name) in self._unread for name in names)
        code = frame.f_code
        self._previous = Origin(code.co_filename, frame.f_lineno or 0, code.co_name)


def _with_code(origin: Origin) -> Origin:
    code = linecache.getline(origin.file, origin.line).strip()
    return replace(origin, code=code)


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset. The prefix of a long instruction stands for that instruction."""
    found, whole = {}, None
    for each in reversed(list(dis.get_instructions(code))):
        whole = whole if whole and each.opname == "EXTENDED_ARG" else each
        found[each.offset] = whole
    return dict(sorted(found.items()))


@lru_cache(maxsize=1024)
def _global_loads(code: CodeType) -> dict[int, tuple[str, bool]]:
    """By offset, the name of each global that is loaded, and whether it is then called itself."""
    instructions, loads = _instructions(code), {}
    for offset, each in instructions.items():
        if each.opname == "LOAD_GLOBAL":
            following = next(i for at, i in instructions.items() if at > each.offset)
            takes_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            loads[offset] = each.argval, bool((each.arg or 0) & 1) and not takes_attribute
    return loads
