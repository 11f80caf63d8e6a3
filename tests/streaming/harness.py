"""Runs streams beside their networks, and measures how far ahead a network really looks."""

import itertools

import torch
from torch.export import Dim

import rushlight
from tests.harness import close


@torch.no_grad()
def joined(step, x, chunk, axis=-1, output_axis=-1):
    return torch.cat(
        [step(part.clone(memory_format=torch.contiguous_format)) for part in x.split(chunk, axis)],
        output_axis,
    )


def starts_like(streamed, delay, whole, axis=-1):
    count = streamed.shape[axis] - delay
    assert 0 < count <= whole.shape[axis]
    close(streamed.narrow(axis, delay, count), whole.detach().narrow(axis, 0, count), atol=1e-4)


def uneven(length, unit=1):
    """Sizes of calls, from one unit to five, that add up to the length."""
    sizes = []
    for units in itertools.cycle([1, 3, 1, 5, 2]):
        if sum(sizes) == length:
            return sizes
        sizes.append(min(units * unit, length - sum(sizes)))


def any_size(unit=1):
    return Dim("n", max=5) if unit == 1 else unit * Dim("n", max=5)


def streams(network, x, chunk=1, varies=False, compiled=False):
    """Streams on half of `x`, compares with the network on all of it, and gives the delay."""
    example = x[..., : x.shape[-1] // chunk // 2 * chunk]
    program, delay = rushlight.stream(
        network, (example,), chunk=any_size(chunk) if varies else chunk
    )
    step = rushlight.compile(program) if compiled else program.module()
    starts_like(joined(step, x, uneven(x.shape[-1], chunk) if varies else chunk), delay, network(x))
    return delay


@torch.no_grad()
def least_delay(network, x, chunk):
    """The most frames that are still unknown after a call, found by changing what follows it.

    A frame is unknown if later inputs can change it, or if ending the sequence there would.
    """
    whole, count = network(x), x.shape[-1] // chunk
    rate = whole.shape[-1] - network(x[..., :-chunk]).shape[-1]

    def unknown(calls, other):
        same = torch.isclose(other, whole[..., : other.shape[-1]], atol=1e-5).flatten(0, -2).all(0)
        return calls * rate - int(same.cumprod(0).sum())

    found = [0, count * rate - whole.shape[-1], unknown(count - 1, network(x[..., :-chunk]))]
    for calls, change in itertools.product({1, 2, 3, count // 2}, (torch.nan, 1e3)):
        other = x.clone()
        other[..., calls * chunk :] = change
        found.append(unknown(calls, network(other)))
    return max(found)
