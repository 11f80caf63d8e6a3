"""Compiles a model again, with less and less scratch, until it is within its limits."""

import sys
from collections.abc import Callable

from rushlight.bundle.manifest import Bundle
from rushlight.bundle.report import Report
from rushlight.runtime.footprint import OverLimit, npu_ram, with_footprint

_SHARES = (1, 0.95, 0.8, 0)
"""Of the room for scratch. The back end aims by an estimate, and the stack may grow."""


def fit(
    generate: Callable[[int | None], Bundle], max_ram: int | None, max_flash: int | None
) -> Bundle:
    """`generate` takes the scratch to aim for, or None for the fastest code."""
    failures: list[tuple[Report, OverLimit]] = []

    def attempt(max_scratch: int | None) -> Bundle | None:
        bundle = generate(max_scratch)
        try:
            return with_footprint(bundle, max_ram, max_flash)
        except OverLimit as failure:
            failures.append((with_footprint(bundle, None, None).manifest.report, failure))
            return None

    if fastest := attempt(None):
        return fastest
    for share in _SHARES:
        last, _ = failures[-1]
        room = sys.maxsize if max_ram is None else max_ram - _ram(last) + last.scratch_bytes
        max_scratch = max(int(share * room), 0)
        if max_scratch and len(failures) > 1 and room - max_scratch < last.scratch_bytes - room:
            continue  # the last attempt missed by more than this one would take off
        if bundle := attempt(max_scratch):
            return bundle
        last, failure = failures[-1]
        if max_ram is None or _ram(last) <= max_ram:
            raise failure  # it lacks flash, and more loops would only add code
        if not max_scratch or not last.kernels:
            break
    report, failure = min(failures, key=lambda each: _ram(each[0]))
    raise OverLimit(f"{failure}\nThe least RAM that it could reach is {_ram(report):,} bytes.")


def _ram(report: Report) -> int:
    """What `max_ram` counts."""
    own = report.image.ram_bytes if report.image else report.state_bytes + report.scratch_bytes
    return own + npu_ram(report)
