"""Programs that torch.export 2.13 or its run_decompositions refuses or gets wrong.

Those in MUST_WORK have to match eager PyTorch even if torch.export captured them. Each of the
others may either match or be refused with a RushlightError that names the cause and the rewrite.
"""

import torch
from torch import nn
from torch._higher_order_ops.scan import scan

from tests.corpus.cases import Stateful, indexed, noise, signed

CASES = {}  # name -> function
MUST_WORK = {
    "cond_mutates_buffer",
    "cond_mutates_operand",
    "cond_returns_operand",
    "while_mutates_buffer",
    "plain_attribute_in_place",
    "gru_state_without_detach",
    "gru_state_rebound",
    "one_value_two_buffers",
    "two_tap_delay",
    "tied_buffers",
}


def case(fn):
    CASES[fn.__name__] = fn
    return fn


@case
def cond_mutates_buffer():
    """One branch writes a captured buffer."""

    class M(Stateful):
        def forward(self, x):
            def bump(v):
                self.s.add_(v)
                return v + 1

            return torch.cond(x.sum() > 0, bump, lambda v: v - 1, (x,)) + self.s

    return M(s=torch.zeros(4)), signed(1, -1, 1, -1)


@case
def cond_mutates_operand():
    """One branch writes a buffer passed as an operand."""

    def bump(s, v):
        s.add_(v)
        return v + 1

    class M(Stateful):
        def forward(self, x):
            return torch.cond(x.sum() > 0, bump, lambda s, v: v - 1, (self.s, x)) + self.s

    return M(s=torch.zeros(4)), signed(1, -1, 1, -1)


@case
def cond_returns_operand():
    """A branch returns its operand without a clone."""

    class M(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda v: v, lambda v: -v, (x,))

    return M(), signed(1, -1, 1, -1)


@case
def while_mutates_buffer():
    """The loop body writes a captured buffer."""

    class M(Stateful):
        def forward(self, trips, x):
            def body(i):
                self.s.add_(x)
                return (i + 1,)

            torch.while_loop(lambda i: i < trips, body, (torch.tensor(0),))
            return self.s * 2

    return M(s=torch.zeros(4)), indexed([2, 0, 1, 3], 4)


@case
def while_returns_carry():
    """The loop body passes one carried value on without a clone."""

    class M(torch.nn.Module):
        def forward(self, trips, x):
            return torch.while_loop(lambda i, v: i > 0, lambda i, v: (i - 1, v), (trips, x))

    return M(), indexed([2, 0, 1, 3], 4)


@case
def scan_carry_is_output():
    """A step returns one tensor as both its carry and its output."""

    def step(h, x):
        h = h + x
        return h, h

    class M(torch.nn.Module):
        def forward(self, xs):
            return scan(step, torch.zeros(2), xs)

    return M(), noise(3, 2)


@case
def python_if_on_tensor():
    """An ordinary if statement tests a tensor."""

    class M(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    return M(), signed(1, -1, 1, -1)


@case
def python_int_counter():
    """The write position is a Python integer attribute."""

    class M(Stateful):
        def forward(self, x):
            self.ring[self.head] = x
            self.head = (self.head + 1) % 3
            return self.ring * 2

    module = M(ring=torch.zeros(3, 2))
    module.head = 0
    return module, noise(2)


@case
def plain_attribute_rebound():
    """State is a tensor attribute, not a buffer, and is reassigned."""

    class M(torch.nn.Module):
        def forward(self, x):
            self.h = self.h + x
            return self.h * 2

    module = M()
    module.h = torch.zeros(4)
    return module, noise(4)


@case
def plain_attribute_in_place():
    """State is a tensor attribute, not a buffer, and is written in place."""

    class M(torch.nn.Module):
        def forward(self, x):
            return self.h.add_(x) * 2

    module = M()
    module.h = torch.zeros(4)
    return module, noise(4)


@case
def lazily_created_state():
    """A buffer starts as None and is created by the first call."""

    class M(Stateful):
        def forward(self, x):
            self.h = x * 1 if self.h is None else self.h + x
            return self.h * 2

    return M(h=None), noise(4)


@case
def growing_state():
    """A buffer grows by concatenation."""

    class M(Stateful):
        def forward(self, x):
            self.past = torch.cat([self.past, x])
            return self.past.sum(0)

    return M(past=torch.zeros(1, 2)), noise(1, 2)


@case
def swap_by_rebinding():
    """Two buffers trade places by tuple assignment."""

    class M(Stateful):
        def forward(self, x):
            self.a, self.b = self.b, self.a
            return x + self.a - 2 * self.b

    return M(a=torch.arange(4.0), b=torch.full((4,), 10.0)), noise(4)


@case
def overlapping_buffers():
    """One buffer is a slice of another."""

    class M(Stateful):
        def forward(self, x):
            self.part.add_(x)
            return self.whole * 2

    whole = torch.zeros(4)
    return M(whole=whole, part=whole[1:3]), noise(2)


@case
def aliased_inputs():
    """The same tensor is passed twice and one of the two is mutated."""

    class M(torch.nn.Module):
        def forward(self, a, b):
            a.add_(1)
            return b * 2

    return M(), [(x, x) for (x,) in noise(4)]


@case
def gru_state_without_detach():
    """A GRU's new state is copied into a buffer with its gradient history."""

    class M(Stateful):
        def forward(self, x):
            y, h = self.gru(x, self.h)
            self.h.copy_(h)
            return y

    return M(h=torch.zeros(1, 1, 4), gru=nn.GRU(3, 4)), noise(2, 1, 3)


@case
def gru_state_rebound():
    """A GRU's new state is assigned to the buffer attribute."""

    class M(Stateful):
        def forward(self, x):
            y, self.h = self.gru(x, self.h)
            return y

    return M(h=torch.zeros(1, 1, 4), gru=nn.GRU(3, 4)), noise(2, 1, 3)


@case
def state_written_through_data():
    """A buffer is written through .data."""

    class M(Stateful):
        def forward(self, x):
            self.s.data = self.s + x
            return self.s * 2

    return M(s=torch.zeros(4)), noise(4)


@case
def one_value_two_buffers():
    """Two writes share one node, so a map keyed by node keeps only one."""

    class M(Stateful):
        def forward(self, x):
            before = torch.stack([self.a, self.b])
            value = x + 1
            self.a.copy_(value)
            self.b.copy_(value)
            return before

    return M(a=torch.zeros(4), b=torch.zeros(4)), noise(4)


@case
def two_tap_delay():
    """The older tap is written from the newer one, which is registered first."""

    class M(Stateful):
        def forward(self, x):
            y = x + 0.5 * self.z1 + 0.25 * self.z2
            self.z2.copy_(self.z1)
            self.z1.copy_(x)
            return y

    return M(z1=torch.zeros(4), z2=torch.zeros(4)), noise(4, calls=5)


@case
def two_tap_delay_rebound():
    """State moved by assignment makes one buffer's new value another's input."""

    class M(Stateful):
        def forward(self, x):
            y = x + 0.5 * self.z1 + 0.25 * self.z2
            self.z2 = self.z1
            self.z1 = y
            return y * 2

    return M(z1=torch.zeros(4), z2=torch.zeros(4)), noise(4, calls=5)


@case
def tied_buffers():
    """One tensor registered under two names is written by one, read by the other."""

    class M(Stateful):
        def forward(self, x):
            self.writer.add_(x)
            return self.reader * 2

    shared = torch.zeros(4)
    return M(writer=shared, reader=shared), noise(4)
