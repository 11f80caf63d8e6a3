import io
import sys

import pytest

from rushlight.progress import progress


def shown(monkeypatch, setting, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("RUSHLIGHT_PROGRESS", setting)
    with progress() as stage:
        stage("capturing")
        stage("building")
    return stream.getvalue()


def test_a_log_gets_one_line_for_each_stage(monkeypatch):
    lines = shown(monkeypatch, "1", is_terminal=False).split("\n")
    stages = [line.partition(" (")[0] for line in lines]
    assert stages == ["rushlight: capturing", "rushlight: building", ""]


def test_a_terminal_gets_one_line_that_is_rewritten_and_then_erased(monkeypatch):
    text = shown(monkeypatch, "1", is_terminal=True)
    assert "\rrushlight: building (" in text
    assert "\n" not in text
    assert text.split("\r")[-2].isspace()


@pytest.mark.parametrize("setting", ["", "0"])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_short_work_is_silent(monkeypatch, setting, is_terminal):
    assert shown(monkeypatch, setting, is_terminal) == ""
