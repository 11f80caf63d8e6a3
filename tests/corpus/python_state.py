"""State as people write it: in attributes, helper objects, containers, closures and globals.

Every case must compile. It gives a new model each time, since a closure cannot be copied.
"""

import collections
import contextvars
import dataclasses
import enum
import functools
import math
import queue
import random
import threading
import types
import weakref
from math import sqrt

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.cases import Stateful, noise

CASES = {}  # name -> function
NAMES = {}  # name -> the names of its state, in any order


def case(*names):
    def register(function):
        CASES[function.__name__], NAMES[function.__name__] = function, set(names)
        return function

    return register


PHASE = "rushlight.phase"


def holding(forward, buffers=(), **attributes):
    """A module with `forward(self, ...)`, whose keyword arguments are assigned as attributes."""
    module = type("Model", (Stateful,), {"forward": forward})(**dict(buffers))
    for name, value in attributes.items():
        setattr(module, name, value)
    return module.eval()


# ---- Tensors, wherever they are held ----


def write_row(self, x):
    self.cache[self.at] = x
    self.at += 1
    return self.cache.sum(0) + self.cache[1]


@case("cache", "at")
def tensor_attribute_as_an_index():
    return holding(write_row, at=torch.tensor(0), cache=torch.zeros(8, 3)), noise(3)


@case("cache", "at")
def buffer_as_an_index():
    return holding(write_row, {"at": torch.tensor(0), "cache": torch.zeros(8, 3)}), noise(3)


def write_rows(self, x):
    end = self.at + x.shape[1]
    self.cache[:, self.at : end] = x
    self.at = end
    return self.cache.sum(1) + self.table[end - 2 : end].sum(0) + self.table[end, ...]


@case("cache", "at")
def tensor_as_the_start_of_a_slice():
    plain = {"at": torch.tensor(0), "cache": torch.zeros(1, 12, 3), "table": torch.randn(12, 3)}
    return holding(write_rows, **plain), noise(1, 2, 3)


@case("gain")
def tensor_read_by_item():
    def forward(self, x):
        y = x * self.gain.item()
        self.gain.mul_(0.5)
        return y

    return holding(forward, gain=torch.tensor(1.0)), noise(3)


class Rows:
    def __init__(self):
        self.length, self.rows = torch.tensor(0), torch.zeros(16, 2)

    def add(self, x):
        self.rows.index_copy_(0, self.length[None], x[None])
        self.length.add_(1)
        return self.rows.sum(0) + self.length


@case("cache.length", "cache.rows")
def helper_object():
    return holding(lambda self, x: self.cache.add(x), cache=Rows()), noise(2)


@case("rows", "cache.rows", "cache.length")
def buffer_that_a_helper_also_holds():
    cache = Rows()

    def forward(self, x):
        return self.cache.add(x) + self.rows[1]

    return holding(forward, {"rows": cache.rows}, cache=cache), noise(2)


@case("a", "b.total", PHASE)
def two_paths_tied_by_the_first_call():
    def forward(self, x):
        if self.a is None:
            self.a = self.b.total = x * 2
        self.a.add_(x)
        return self.b.total * 1

    return holding(forward, a=None, b=types.SimpleNamespace(total=None)), noise(3)


@case("previous", "current", PHASE)
def assignment_that_ties_written_buffers():
    def forward(self, x):
        self.current.add_(x)
        y = self.current - self.previous
        self.previous = self.current
        return y

    return holding(forward, {"current": torch.ones(3), "previous": torch.zeros(3)}), noise(3)


@case("h")
def assignment_that_breaks_a_tie():
    def forward(self, x):
        self.h = self.h + x
        return self.h - self.first

    ones = torch.ones(3)
    return holding(forward, {"h": ones}, first=ones), noise(3)


@case("states.0", "states.1.h", "states.1.pair.0", "states.1.pair.1")
def nested_containers():
    def forward(self, x):
        inner = self.states[1]
        low, high = inner["pair"]
        inner["pair"] = (high + x, low)
        inner["h"] = inner["h"] * 0.5 + self.states[0].add_(x)
        return inner["h"] + low

    states = [torch.ones(2), {"h": torch.ones(2), "pair": (torch.ones(2), torch.zeros(2))}]
    return holding(forward, states=states), noise(2)


@case("memory.total", "frozen.level", "named.0")
def records():
    @dataclasses.dataclass(slots=True)
    class Memory:
        total: torch.Tensor

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        level: torch.Tensor

    def forward(self, x):
        self.memory.total = 0.5 * self.memory.total + x
        self.frozen = Frozen(self.frozen.level + self.memory.total)
        self.named = self.named._replace(last=self.named.last - self.frozen.level)
        return self.named.last * self.named.gain

    named = collections.namedtuple("Named", "last gain")(torch.ones(3), 2)
    held = {"memory": Memory(torch.zeros(3)), "frozen": Frozen(torch.ones(3)), "named": named}
    return holding(forward, **held), noise(3)


@case(*(f"frames.{n}" for n in range(1, 40)))
def deque_of_one_tensor_repeated():
    def forward(self, x):
        self.frames.append(x * 2)
        return self.frames[0] - self.frames[-2]

    frames = collections.deque([torch.ones(2)] * 40, maxlen=40)
    return holding(forward, frames=frames), noise(2, calls=42)


@case("frames.0", "frames.1", "frames.2", PHASE)
def deque_that_fills():
    def forward(self, x):
        self.frames.append(x)
        return torch.stack(list(self.frames)).mean(0)

    return holding(forward, frames=collections.deque(maxlen=3)), noise(2, calls=6)


@case("past")
def reassigned_history():
    def forward(self, x):
        seen = torch.cat([self.past, x], -1)
        self.past = seen[..., 1:]
        return self.conv(seen)

    return holding(forward, past=torch.zeros(1, 2, 2), conv=nn.Conv1d(2, 2, 3)), noise(1, 2, 1)


@case("past", PHASE)
def history_that_grows_to_a_limit():
    def forward(self, x):
        self.past = torch.cat([self.past, x], 1)[:, -3:]
        return self.past.mean(1) + self.past[:, 0]

    return holding(forward, past=torch.zeros(2, 0)), noise(2, 1, calls=6)


@case("h", "c")
def two_buffers_from_one_tensor():
    def forward(self, x):
        self.h, self.c = self.cell(x, (self.h, self.c))
        return self.h

    zeros = torch.zeros(1, 3)
    return holding(forward, {"h": zeros, "c": zeros}, cell=nn.LSTMCell(3, 3)), noise(1, 3)


@case("h", "c")
def halves_of_one_tensor():
    def forward(self, x):
        self.h.add_(x)
        self.h, self.c = torch.cat([self.c, self.h]).tanh().chunk(2)
        return self.h + self.c

    return holding(forward, h=torch.zeros(2), c=torch.ones(2)), noise(2)


@case("first.total", "second.total")
def layer_used_under_two_names():
    layer = holding(lambda self, x: self.total.add_(x) * 1, {"total": torch.zeros(2)})
    module = holding(lambda self, x: self.second(self.first(x)), first=layer, second=layer)
    return module, noise(2)


@case("weight")
def parameter_that_adapts():
    def forward(self, x):
        self.weight.data.add_(x * 0.1)
        return self.weight * x

    return holding(forward, weight=nn.Parameter(torch.ones(3))), noise(3)


@case("total")
def attribute_written_in_a_branch():
    def forward(self, x):
        def add(v):
            self.total.add_(v)
            return v + 1

        return torch.cond(x.sum() > 0, add, lambda v: -v, (x,)) + self.total

    return holding(forward, total=torch.zeros(3)), noise(3, calls=6)


# ---- State that the first call makes ----


@case("cache.total")
def cache_made_by_the_first_call():
    def forward(self, x):
        if self.cache.total is None:
            self.cache.total = torch.full_like(x, 3)
        return self.cache.total.add_(x) * 2

    return holding(forward, cache=types.SimpleNamespace(total=None)), noise(2)


@case("cache.length", "cache.rows")
def helper_made_by_the_first_call():
    def forward(self, x):
        if not hasattr(self, "cache"):
            self.cache = Rows()
        return self.cache.add(x)

    return holding(forward), noise(2)


@case("total")
def buffer_registered_by_the_first_call():
    def forward(self, x):
        if "total" not in self._buffers:
            self.register_buffer("total", x.new_zeros(x.shape))
        self.total = self.total + x
        return self.total

    return holding(forward), noise(2)


@case("hidden.0", "hidden.1")
def hidden_state_starts_as_none():
    def forward(self, x):
        y, self.hidden = self.lstm(x, self.hidden)
        return y

    return holding(forward, hidden=None, lstm=nn.LSTM(3, 5)), noise(2, 1, 3)


@case("h")
def hidden_state_starts_from_a_parameter():
    def forward(self, x):
        self.h = self.cell(x, self.h0.tanh() if self.h is None else self.h)
        return self.h

    h0 = nn.Parameter(torch.randn(1, 4))
    return holding(forward, h=None, h0=h0, cell=nn.GRUCell(3, 4)), noise(1, 3)


@case("v")
def membrane_starts_as_a_float():
    def forward(self, x):
        if isinstance(self.v, float):
            self.v = torch.full_like(x, self.v)
        self.v = 0.9 * self.v + x
        return self.v

    return holding(forward, v=0.25), noise(3)


@case("total", PHASE)
def total_starts_as_an_int():
    def forward(self, x):
        self.total = getattr(self, "total", 1) + x
        return self.total * 1

    return holding(forward), noise(3)


@case("level", PHASE)
def state_that_broadcasts_to_its_shape():
    def forward(self, x):
        self.level = 0.5 * self.level + x
        return self.level

    return holding(forward, level=torch.tensor(2.0)), noise(2, 3)


@case("level", PHASE)
def first_call_flag():
    def forward(self, x):
        self.level.copy_(0.5 * (self.level + x) if self.started else x)
        self.started = True
        return self.level * 2

    return holding(forward, {"level": torch.zeros(3)}, started=False), noise(3)


@case("ready", "centre")
def first_call_flag_in_a_buffer():
    def forward(self, x):
        if not self.ready:
            self.centre.copy_(x.mean())
            self.ready.fill_(True)
        return x - self.centre

    return holding(forward, {"ready": torch.tensor(False), "centre": torch.zeros(1)}), noise(3)


@case("older", "newer", PHASE)
def delay_line_of_nones():
    def forward(self, x):
        y = x * 1 if self.older is None else x - self.older
        self.older, self.newer = self.newer, x * 1
        return y

    return holding(forward, newer=None, older=None), noise(3, calls=6)


@case()
def table_made_by_the_first_call():
    def forward(self, x):
        if self.length < x.shape[0]:
            self.length = x.shape[0]
            self.table = torch.arange(self.length).cos() * self.gain
        return x * self.table[: x.shape[0]]

    return holding(forward, length=0, table=None, gain=nn.Parameter(torch.randn(1))), noise(5)


# ---- Python numbers ----


@case("cache", "at")
def counter_as_an_index():
    return holding(write_row, at=0, cache=torch.zeros(8, 3)), noise(3, calls=6)


@case("cache", "at")
def counter_as_the_start_of_a_slice():
    plain = {"at": 0, "cache": torch.zeros(1, 12, 3), "table": torch.randn(12, 3)}
    return holding(write_rows, **plain), noise(1, 2, 3, calls=5)


@case("ring", "head")
def counter_that_wraps():
    def forward(self, x):
        self.ring[:, self.head] = x
        self.head = (self.head + 1) % 5
        return self.ring[..., self.head] + self.ring[:, self.head - 1]

    return holding(forward, head=0, ring=torch.zeros(2, 5)), noise(2, calls=12)


@case("mean", "count")
def counter_in_arithmetic():
    def forward(self, x):
        self.count += 1
        self.mean = torch.lerp(self.mean + (x - self.mean) / self.count, x, 1 / self.count)
        scale = 1 / (1 - 0.9**self.count) + min(self.count, 4) + math.sqrt(self.count)
        return self.mean * scale + self.count // 2

    return holding(forward, count=0, mean=torch.zeros(3)), noise(3, calls=8)


@case("step")
def counter_made_into_tensors():
    def forward(self, x):
        places = torch.arange(self.step, self.step + 3)
        self.step += 3
        wave = torch.sin(places * 0.1) + torch.full((3,), self.step) + torch.tensor([self.step])
        return x * wave + self.embed(torch.tensor(self.step))

    return holding(forward, step=0, embed=nn.Embedding(32, 3)), noise(3, calls=6)


@case("count")
def every_fortieth_call():
    def forward(self, x):
        self.count += 1
        return -x if self.count % 40 == 0 else x * 1

    return holding(forward, count=0), noise(3, calls=45)


@case("calls", "h")
def counter_as_a_first_call_flag():
    def forward(self, x):
        if self.calls == 0:
            self.h = x
        self.calls += 1
        self.h = 0.5 * (self.h + x)
        return self.h * (2 if isinstance(self.calls, int) else 3)

    return holding(forward, calls=0), noise(3, calls=6)


@case("frames.0", "frames.1", "frames.2", PHASE)
def counter_as_the_index_of_a_list():
    def forward(self, x):
        old, self.frames[self.turn] = self.frames[self.turn], x
        self.turn = (self.turn + 1) % 3
        return old + x

    frames = [torch.full((2,), float(n)) for n in range(3)]
    return holding(forward, turn=0, frames=frames), noise(2, calls=8)


@case("time")
def float_that_advances():
    def forward(self, x):
        self.time += 0.1
        return x * self.time

    return holding(forward, time=0.0), noise(3, calls=6)


@case("n")
def counter_with_pythons_own_precision():
    def forward(self, x):
        self.n += 1
        phase = (self.n + 10**8) * 440 / 16000 % 1.0
        y = (
            x * math.sin(2 * math.pi * phase)
            + math.floor(self.n * 0.29)
            + 1e-5 / (1 - 0.99999**self.n)
        )
        return y if self.n * 0.01 >= 0.3 else y * max(1 / self.n, 0.05)

    return holding(forward, n=0), noise(3, calls=101)


@case("n", "gain")
def counter_through_pythons_functions():
    def forward(self, x):
        self.n += 1
        whole, rest = divmod(self.n, 3)
        kind = 2 if type(self.n) is int and np.isscalar(self.n) else 3
        y = (
            x / float(self.n)
            + int(self.n * 0.7)
            + whole * rest * kind
            + sqrt(self.n)
            + round(self.n / 2)
        )
        return y * float(self.gain.mul_(0.9)) + self.table[-self.n - 3 : -self.n]

    return holding(forward, n=0, gain=torch.tensor(1.0), table=torch.randn(20)), noise(3, calls=12)


@case("phase")
def float_that_wraps():
    def forward(self, x):
        self.phase = (self.phase + 0.1) % 1.0
        return x * self.phase * 0.5 ** (self.phase // 0.25)

    return holding(forward, phase=0.0), noise(3, calls=25)


@case("loud")
def number_from_a_tensor():
    def forward(self, x):
        y = x * 2 if self.loud else x + 1
        self.loud = (x.sum() > 0).item()
        return y

    return holding(forward, loud=False), noise(3, calls=8)


@case("total", "count", PHASE)
def counter_that_is_returned():
    def forward(self, x):
        self.total = x if self.total is None else self.total + x
        self.count += 1
        return self.total * 1, self.count

    return holding(forward, count=0, total=None), noise(3, calls=6)


@case(PHASE)
def layers_that_take_turns():
    Turn = enum.Enum("Turn", "LEFT RIGHT")

    def forward(self, x):
        self.left, self.right = self.right, self.left
        self.turn = Turn.LEFT if self.turn is Turn.RIGHT else Turn.RIGHT
        return self.left(x) * self.turn.value

    return holding(forward, left=nn.Linear(3, 3), right=nn.Linear(3, 3), turn=Turn.LEFT), noise(3)


# ---- Beyond the module ----

COUNTS = {}
TOTAL = None


@case("COUNTS.calls", "TOTAL")
def global_variables():
    def forward(self, x):
        global TOTAL
        COUNTS["calls"] += 1
        TOTAL = TOTAL + x
        return TOTAL * COUNTS["calls"]

    globals().update(TOTAL=torch.zeros(3))
    COUNTS["calls"] = 0
    return holding(forward), noise(3, calls=6)


@case("past.0", "past.1", "calls")
def closure():
    past, calls = collections.deque([torch.zeros(3)] * 2, maxlen=2), 0

    def forward(self, x):
        nonlocal calls
        calls += 1
        y = x + past[0] * calls
        past.append(x)
        return y

    return holding(forward), noise(3, calls=6)


@case("Shared.total")
def attribute_of_a_class():
    class Shared(nn.Module):
        total = torch.zeros(3)

        def forward(self, x):
            type(self).total = self.total + x
            return self.total

    return Shared(), noise(3)


@case("kept.y", PHASE)
def forward_hook():
    kept, layer = {}, nn.Linear(2, 2)

    def smooth(module, args, y):
        kept["y"] = 0.5 * (kept["y"] + y) if kept else y
        return kept["y"]

    layer.register_forward_hook(smooth)
    return holding(lambda self, x: self.layer(x), layer=layer), noise(2)


@case("step.y", PHASE)
def bound_method_of_a_filter():
    class Filter:
        y = 0.0

        def step(self, x):
            self.y = 0.5 * self.y + x
            return self.y

    return holding(lambda self, x: self.step(x), step=Filter().step), noise(3)


@case("add.args.0", "local.total", "weak.target.rows", "weak.target.length")
def partials_threads_and_weak_references():
    local, rows = threading.local(), Rows()
    local.total = torch.zeros(2)

    def forward(self, x):
        self.local.total = self.local.total + self.add(x)
        return self.weak().add(self.local.total)

    add = functools.partial(torch.Tensor.add_, torch.ones(2))
    module = holding(forward, add=add, local=local, weak=weakref.ref(rows))
    weakref.finalize(module, id, rows)  # which keeps `rows` alive
    return module, noise(2)


@case("level.value")
def context_variable():
    def forward(self, x):
        self.level.set(self.level.get() + x)
        return self.level.get()

    level = contextvars.ContextVar("level")
    level.set(torch.zeros(2))
    return holding(forward, level=level), noise(2)


@case("members.key_0.rows", "members.key_0.length", "line.0", "line.1", "array.0")
def sets_queues_and_arrays_of_objects():
    def forward(self, x):
        self.line.put(self.array[0])
        self.array[0] = x + 1
        return sum(each.add(self.line.get()) for each in self.members)

    line, array = queue.SimpleQueue(), np.empty(1, object)
    array[0] = torch.ones(2)
    for _ in range(2):
        line.put(torch.randn(2))
    return holding(forward, members={Rows()}, line=line, array=array), noise(2, calls=6)


@case("weight.trace", "totals.0")
def tensors_as_keys_and_holders():
    def forward(self, x):
        weight = self.weight
        weight.trace = 0.5 * weight.trace + x * getattr(weight, "scale", 1) * weight._sign
        self.totals[weight] = self.totals[weight] + weight.trace
        return self.totals[weight] * (2 if weight in self.frozen else 3)

    weight = nn.Parameter(torch.ones(3))
    vars(weight).update(scale=3.0, trace=torch.zeros(3), _sign=-1)
    return holding(forward, weight=weight, totals={weight: torch.ones(3)}, frozen={weight}), noise(
        3
    )


# ---- What only looks like state ----


@case()
def sizes_and_flags_that_never_change():
    def forward(self, x):
        x = F.pad(x, (self.padding * 2 - 2, 0))
        parts = x.split(self.sizes.tolist(), -1)
        y = self.conv(parts[0]) if self.enabled.any() else parts[0]
        return y[..., : int(self.sizes.min())] * float(self.gain.numpy()[0])

    buffers = {"padding": torch.tensor(2), "sizes": torch.tensor([7, 3]), "enabled": torch.ones(4)}
    return holding(forward, buffers, conv=nn.Conv1d(1, 1, 3), gain=torch.ones(2)), noise(1, 1, 8)


@case()
def attributes_that_only_record():
    def forward(self, x):
        self.calls += 1
        self.last_input, self.shape, self.seen = x, x.shape, True
        return self.linear(x)

    return holding(forward, calls=0, linear=nn.Linear(3, 3), lock=threading.Lock()), noise(3)


@case()
def random_number_that_goes_unused():
    def forward(self, x):
        for layer in self.layers:
            chance = random.uniform(0, 1)
            other = np.random.random()
            if not self.training or max(chance, other) > 0.5:
                x = layer(x)
        return x

    return holding(forward, layers=nn.ModuleList([nn.Linear(3, 3), nn.Tanh()])), noise(3)


@case()
def memoised_tensor():
    @functools.cache
    def ramp(size):
        return torch.arange(size) * 0.5

    return holding(lambda self, x: x * ramp(len(x))), noise(3)
