"""Follows the model's Python code as it runs, through `sys.settrace`."""

import dis
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch

from rushlight.capture.heap.snapshots import Heap, Snapshot
from rushlight.capture.model_code import is_model_file, running_line
from rushlight.errors import Origin, describe

TraceFunction = Callable[[FrameType, str, Any], Any]
_SEEDING = ("manual_seed", "set_rng_state")


@contextmanager
def python_tracing(function: TraceFunction | None) -> Iterator[None]:
    """Sets a debugger's or a coverage tool's function aside, and then gives it back."""
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


class Watcher:
    """A trace function that adds the globals of each function to the heap, before it runs."""

    def __init__(self, heap: Heap, finder: "ChangeFinder | None" = None) -> None:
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
        if not is_model_file(code.co_filename):
            return None
        self._heap.include_globals(code, frame.f_globals)
        frame.f_trace_opcodes = self._finder is not None
        return self._finder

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

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "ChangeFinder | None":
        if self.is_read:
            return None
        instruction = _instructions(frame.f_code).get(frame.f_lasti)
        if event != "opcode" or instruction is None:
            return self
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
        return self


def _with_code(origin: Origin) -> Origin:
    code = linecache.getline(origin.file, origin.line).strip()
    return Origin(origin.file, origin.line, origin.function, code)


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {instruction.offset: instruction for instruction in dis.get_instructions(code)}
