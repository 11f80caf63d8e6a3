"""Finds the operations that stay in C without being tried in TOSA, each with the reason."""

from collections.abc import Iterator

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import INT32, INT64
from rushlight.tosa.bounds import Bounds
from rushlight.tosa.patterns import match_scalar

_LARGEST_COUNTING_STEP = 1024
_TOO_WIDE = "its integers may not fit in int32, which is TOSA's widest"


def never_delegated(body: Region) -> Iterator[tuple[Operation, str]]:
    """Finds custom operators, and int64 arithmetic that may overflow int32, at any depth.

    A loop's counter is not among these: it is narrowed, with a check.
    """
    exact, narrow = Bounds(body), Bounds(body, int64_as=INT32)
    for operation in body.walk():
        if has_trait(operation.kind, Trait.EFFECTS):
            yield operation, "a custom operator's kernel is C"
        if not operation.results:
            continue
        result = operation.results[0]
        if result.dtype == INT64 and result in narrow.overflowing and not exact.fits_int32(result):
            counted, step = match_scalar(result, "add", 0)
            if counted is result or abs(step) > _LARGEST_COUNTING_STEP:
                yield operation, _TOO_WIDE


def better_in_c(region: Region, bounds: Bounds) -> Iterator[tuple[Operation, str]]:
    """Finds the checks and the wide integers of a region that is in C, where they cost nothing."""
    for operation in region.operations:
        values = (*operation.operands, *operation.results)
        if isinstance(operation.kind, kinds.Guard):
            yield operation, "a check ends the call, which only C can do"
        elif not operation.regions and not all(map(bounds.fits_int32, values)):
            yield operation, _TOO_WIDE
