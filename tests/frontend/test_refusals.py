"""What cannot be compiled is refused by name, and what can fail at run time is guarded."""

import pytest
import torch
import torch.nn.functional as F

from rushlight.errors import RushlightError
from rushlight.ir import kinds
from rushlight.ir.evaluator import evaluate_method
from tests.frontend.harness import as_array, kinds_in, lowered

t = torch.tensor


def test_unsupported_operators_are_listed_together_with_their_lines():
    class M(torch.nn.Module):
        def forward(self, x):
            y = x.erfinv() + 1
            y = torch.cond(x.sum() > 0, lambda v: v.digamma(), lambda v: -v, (y,))
            return torch.special.zeta(y, x)

    with pytest.raises(RushlightError) as caught:
        lowered(M(), torch.ones(3))
    first = M.forward.__code__.co_firstlineno
    for offset, name in (1, "erfinv"), (2, "digamma"), (3, "special_zeta"):
        line = rf"test_refusals\.py:{first + offset} in \S+: `aten.{name}` is not supported"
        caught.match(line)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.double().exp().float(), "float64.*\n.*\nUse float32"),
        (lambda x: x > torch.full((3,), 0.1, dtype=torch.float64), "float64"),
        (lambda x: torch.fft.fft(x).tanh(), "`aten.tanh` is not supported on complex"),
        (lambda x: torch.ones(x[0].long().item()).sum(), "depends on data, and has no bound"),
        (lambda x: x + torch.randn(3), "is random"),
        (lambda x: x[1:].as_strided((2,), (1,), 0), "outside its argument"),
        (lambda x: x.expand(3, 3).triu(x[0].long().item()), "depends on data"),
    ],
)
def test_a_refusal_names_its_cause(function, message):
    with pytest.raises(RushlightError, match=message):
        lowered(function, torch.ones(3))


def test_a_float64_input_is_refused_once_by_name():
    with pytest.raises(RushlightError, match="float64") as caught:
        lowered(lambda x: x.exp().sin() + 1, torch.ones(3, dtype=torch.float64))
    assert "aten" not in str(caught.value)


def slice_at(x, n):
    start = n.item()
    torch._check(start >= 0)
    torch._check(start <= 2)
    return x.narrow(0, start, 2)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, n: x[n], [-4, 3], [-5, 4, 2**32]),
        (lambda x, n: x.index_put((n,), t(1.0)), [-4, 3], [-5, 4, 2**32 + 1]),
        (lambda x, n: x.view(2, 2)[n * 0, n], [-2, 1], [2]),
        (lambda x, n: x.index_select(0, n), [0, 3], [-1, 4]),
        (lambda x, n: x.index_copy(0, n, x[:1]), [0, 3], [-1, 4]),
        (lambda x, n: F.embedding(n, x.view(2, 2)), [0, 1], [-1, 2, -(2**32)]),
        (lambda x, n: x.view(2, 2).gather(1, n.view(1, 1)), [0, 1], [-1, 2]),
        (lambda x, n: x.view(2, 2).scatter(1, n.view(1, 1), 1.0), [0, 1], [-1, 2]),
        (lambda x, n: x.masked_scatter(x < n, x[:2]), [0, 2], [3]),
        (lambda x, n: x.long() // n, [-1, 3], [0]),
        (lambda x, n: x.long() % n, [-1, 3], [0]),
        (lambda x, n: (x * n).view(2, 2).inverse(), [1], [0]),
        (slice_at, [0, 2], [-1, 3]),
    ],
)
def test_a_call_fails_exactly_where_eager_does(function, good, bad):
    x = torch.arange(4.0)
    (method,) = lowered(function, x, t([good[0]])).methods
    for n in good:
        (found,), _, _ = evaluate_method(method, [as_array(x), as_array(t([n]))], [])
        torch.testing.assert_close(t(found), function(x, t([n])))
    for n in bad:
        with pytest.raises((IndexError, RuntimeError)):
            function(x, t([n]))
        with pytest.raises(RushlightError, match=r"\.py:\d+ in "):
            evaluate_method(method, [as_array(x), as_array(t([n]))], [])


def test_constant_divisors_and_indices_need_no_guard():
    assert kinds.Guard not in kinds_in(lowered(lambda n: n[t([2, 0, 1])] // 3, t([4, 5, 6])))
