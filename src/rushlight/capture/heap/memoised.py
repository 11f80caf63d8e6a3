"""The results that `functools.cache` and `lru_cache` keep, which Python cannot put back."""

import gc
from types import CodeType
from typing import Any

import torch

from rushlight.capture.heap.snapshots import Snapshot
from rushlight.errors import Origin
from rushlight.graph.torch_internals import FakeTensor


class MemoisedResults:
    """Made before a call, to see afterwards what the call did to the caches that it can reach."""

    def __init__(self, heap: Snapshot) -> None:
        self._heap = heap
        self._seen = [(_code_of(cache), _snapshot(_results(cache))) for cache in heap.memoised]

    def note_return(self, code: CodeType, result: Any) -> None:
        if any(code is _code_of(cache) for cache in self._heap.memoised):
            self._seen.append((code, _snapshot([result])))

    def changed(self) -> Origin | None:
        """The definition of a memoised function whose result has changed since it was returned."""
        followed = {id(record.holder) for record in self._heap.records}
        for code, results in self._seen:
            if any(id(each.holder) not in followed and each.differs() for each in results.records):
                results.restore(followed)
                return (
                    Origin(code.co_filename, code.co_firstlineno, code.co_name)
                    if code
                    else Origin()
                )
        return None

    def forget_traced(self) -> list[torch.Tensor]:
        """Empties each cache that now holds traced tensors, and gives those tensors."""
        traced: list[torch.Tensor] = []
        for cache in self._heap.memoised:
            held = _snapshot(_results(cache)).values.values()
            if found := [each for each in held if isinstance(each, FakeTensor)]:
                cache.cache_clear()
                traced += found
        return traced


def _code_of(cache: Any) -> CodeType | None:
    return getattr(cache.__wrapped__, "__code__", None)


def _results(cache: Any) -> list[Any]:
    """A cache refers to its results, or to a dict of them, and last to its own attributes."""
    referents = [each for each in gc.get_referents(cache) if not callable(each)][:-1]
    table = next((each for each in reversed(referents) if type(each) is dict), {})
    return [*table.values(), *(each for each in referents if each is not table)]


def _snapshot(results: list[Any]) -> Snapshot:
    snapshot = Snapshot(None)
    snapshot.add([("", results)])
    return snapshot
