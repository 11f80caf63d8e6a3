"""Roughly how many cycles a chain adds to a call, or saves."""

from math import prod

from rushlight.c.depth_first.chains import Chain, Link
from rushlight.c.depth_first.stages import Stage
from rushlight.c.index.operands import geometry_of
from rushlight.ir import kinds
from rushlight.ir.program import Value
from rushlight.ir.traits import Trait, has_trait
from rushlight.targets import Target

_TEST_CYCLES = 8
"""The cost of finding, on one trip, that a stage is not due."""
_CALL_CYCLES = 80
_LARGE_CORE_CALL_CYCLES = 1000
"""Such a core also loses its stream of prefetched weights, and may have threads to wake."""
_CYCLES_PER_KERNEL = 1000
"""What the flash for one more kernel is taken to be worth."""
_UNCACHED_BYTES_PER_CYCLE = 4
_WRAP_CYCLES = 5
_TILE_PIXELS = 4
_EPILOGUE_CYCLES = 16


def added_cycles(chain: Chain, target: Target) -> float:
    """The cycles that chaining adds, which are negative if it keeps large tensors in the cache."""
    cycles = sum(_overhead(link, chain, target) for link in chain.links)
    stages = [link.stage for link in chain.links]
    # The rings and the result are filled first. In place, the result may be copied instead.
    cycles += (chain.ring_bytes + stages[-1].value.type.nbytes) / _copied_per_cycle(target)
    if chain.ring_bytes <= target.cache_bytes and all(map(_slides, stages[1:])):
        inner = (stage.value.type.nbytes for stage in stages[:-1] if stage.fused)
        uncached = sum(size for size in inner if leaves_cache(size, target))
        cycles -= 2 * uncached / _UNCACHED_BYTES_PER_CYCLE  # there and back
    return cycles


def work_cycles(stage: Stage, target: Target) -> float:
    """The cycles of the stage's own arithmetic, which chaining does not change."""
    terms = sum(gemm.size * prod(gemm.operands[1].shape[:-1]) for gemm in _gemms(stage))
    per_cycle = target.lanes * (2 if target.is_large_core else 1)
    return (terms + _EPILOGUE_CYCLES * stage.value.size) / per_cycle


def leaves_cache(size: int, target: Target) -> bool:
    return target.is_large_core and size > 2 * target.cache_bytes


def _overhead(link: Link, chain: Chain, target: Target) -> float:
    stage, runs = link.stage, list(link.runs(chain.band_rows))
    weights = sum(gemm.operands[1].type.nbytes for gemm in _gemms(stage))
    call = _CALL_CYCLES
    if target.is_large_core:
        call = _LARGE_CORE_CALL_CYCLES + weights // (4 * _UNCACHED_BYTES_PER_CYCLE)
    cycles: float = link.bands * call + len(runs) * chain.trips * _TEST_CYCLES
    cycles += _CYCLES_PER_KERNEL * sum(run.rows > 0 for run in runs)
    if not stage.fused:
        return cycles + stage.value.type.nbytes / _copied_per_cycle(target)
    for gemm in _gemms(stage)[:1]:
        geometry, row_cycles = geometry_of(gemm), work_cycles(stage, target) / stage.height
        width = max(prod(geometry.shape[1:3]) // stage.height, 1)
        if chain.band_rows > 1:  # each pixel finds its own rows in the ring
            reach = max((read.reach for read in stage.reads), default=1)
            cycles += stage.height * width * reach * _WRAP_CYCLES
        for run in () if geometry.depthwise else runs:
            rows = run.rows + run.rows % 2 * geometry.winograd
            tiled_rows = -(-rows * width // _TILE_PIXELS) * _TILE_PIXELS / width
            cycles += len(run.bands) * (tiled_rows - run.rows) * row_cycles
            # So few pixels may take another microkernel, with its own copy of the weights.
            cycles += weights * (0 < run.rows < chain.band_rows and rows * width <= _TILE_PIXELS)
    return cycles


def _copied_per_cycle(target: Target) -> int:
    """In bytes."""
    return 2 * target.lanes


def _gemms(stage: Stage) -> list[Value]:
    return [read.source for read in stage.fused if has_trait(read.source.kind, Trait.CONTRACTION)]


def _slides(stage: Stage) -> bool:
    return any(isinstance(r.source.kind, kinds.Convolution | kinds.Pool) for r in stage.fused)
