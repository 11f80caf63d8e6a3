"""Offset packing: lays blocks in one arena so that those live together never overlap."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from rushlight.storage.liveness import Span

SEARCH_PLACEMENTS = 40_000
"""Bounds the search by work and not by time, so that the same input gives the same offsets."""


@dataclass(frozen=True)
class Block:
    size: int
    alignment: int
    spans: Sequence[Span]


@dataclass(frozen=True)
class Packing:
    offsets: tuple[int, ...]
    size: int
    bound: int
    """The peak of live bytes, which no packing can beat."""


def pack(blocks: Sequence[Block]) -> Packing:
    """Tries several greedy orders, then searches near the best until it meets the bound."""
    neighbours = _neighbours(blocks)
    bound = _peak(blocks)

    def place(order: list[int]) -> tuple[int, list[int], list[int]]:
        offsets = _first_fit(blocks, neighbours, order)
        ends = (offset + block.size for offset, block in zip(offsets, blocks, strict=True))
        return max(ends, default=0), offsets, order

    size, offsets, order = min(map(place, _greedy_orders(blocks)), key=lambda tried: tried[0])
    rng = random.Random(0)
    for _ in range(SEARCH_PLACEMENTS // max(len(blocks), 20)):
        if size <= bound:
            break
        # Only a block at the top of the arena, or one in its way, can make the arena smaller.
        top = rng.choice([n for n in order if offsets[n] + blocks[n].size == size])
        moved = rng.choice([top, *sorted(neighbours[top])])
        attempt = [n for n in order if n != moved]
        attempt.insert(rng.randrange(len(order)), moved)
        if (tried := place(attempt))[0] <= size:
            size, offsets, order = tried
    return Packing(tuple(offsets), size, bound)


def _greedy_orders(blocks: Sequence[Block]) -> Iterator[list[int]]:
    numbers = range(len(blocks))
    starts = [block.spans[0][0] if block.spans else 0 for block in blocks]
    lengths = [sum(stop - start for start, stop in block.spans) for block in blocks]
    yield sorted(numbers, key=lambda n: (-blocks[n].size, starts[n]))
    yield sorted(numbers, key=lambda n: (-blocks[n].alignment, -lengths[n], -blocks[n].size))
    yield sorted(numbers, key=lambda n: -blocks[n].size * lengths[n])
    yield sorted(numbers, key=lambda n: (starts[n], -blocks[n].size))


def _first_fit(blocks: Sequence[Block], neighbours: list[set[int]], order: list[int]) -> list[int]:
    offsets = [-1] * len(blocks)
    for number in order:
        block, offset = blocks[number], 0
        taken = sorted((offsets[n], blocks[n].size) for n in neighbours[number] if offsets[n] >= 0)
        for start, size in taken:
            if offset + block.size <= start:
                break
            offset = max(offset, -(-(start + size) // block.alignment) * block.alignment)
        offsets[number] = offset
    return offsets


def _neighbours(blocks: Sequence[Block]) -> list[set[int]]:
    neighbours: list[set[int]] = [set() for _ in blocks]
    live: list[tuple[int, int]] = []
    spans = sorted((*span, n) for n, block in enumerate(blocks) for span in block.spans)
    for start, stop, number in spans:
        live = [(end, other) for end, other in live if end > start]
        for _, other in live:
            neighbours[number].add(other)
            neighbours[other].add(number)
        live.append((stop, number))
    return neighbours


def _peak(blocks: Sequence[Block]) -> int:
    changes = Counter[int]()
    for block in blocks:
        for start, stop in block.spans:
            changes[start] += block.size
            changes[stop] -= block.size
    return max(accumulate(changes[tick] for tick in sorted(changes)), default=0)
