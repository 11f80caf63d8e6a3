"""`verify` of a quantised program: bit for bit, then against PT2E, and it says which failed."""

import pytest
import torch
from torch import nn

import rushlight
from examples.voice_activity import detect, silero
from rushlight import RushlightError
from rushlight.ir.integer import sums


def quantized():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    calls = [(torch.randn(2, 32),) for _ in range(8)]
    return rushlight.quantize(module, calls), calls


def test_magnified_rounding_is_no_failure():
    chunks = torch.from_numpy(detect.read_chunks(detect.SAMPLE))
    calls = [(chunk,) for chunk in chunks[:120]]
    program = rushlight.quantize(silero.build()[0], calls, max_error=0.9)
    assert rushlight.verify(rushlight.compile(program), program, calls)


def test_one_wrong_weight_fails_the_check_of_the_bits():
    program, calls = quantized()
    model, codes = rushlight.compile(program), program.state_dict["2.weight_codes"]
    assert rushlight.verify(model, program, calls)
    codes[0, 0] -= 5 * codes[0, 0].sign()
    with pytest.raises(RushlightError, match=r"integer reference.*the check of the bits failed"):
        rushlight.verify(model, program, calls)


def test_wrong_arithmetic_fails_the_check_against_pt2e(monkeypatch):
    program, calls = quantized()
    right = sums._rescaling
    monkeypatch.setattr(sums, "_rescaling", lambda b, x, ratio: right(b, x, ratio * 1.2))
    with pytest.raises(RushlightError, match="only the check against PT2E failed"):
        rushlight.verify(rushlight.compile(program), program, calls)


def test_bits_that_could_not_be_judged_are_not_said_to_agree():
    module = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)).eval()
    calls = [(torch.randn(2, 32),)]
    program = rushlight.quantize(module, calls)
    model = rushlight.compile(program)
    program.state_dict["1.weight_codes"].neg_()
    with pytest.raises(RushlightError, match="bits differ from the integer reference too"):
        rushlight.verify(model, program, calls)
