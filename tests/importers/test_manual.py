"""The manual's lists of operators follow the importers' tables."""

import pytest

pytest.importorskip("onnx")
pytest.importorskip("ai_edge_litert")

from docs import list_file_operators


def test_the_lists_of_operators_are_current():
    assert list_file_operators.PAGE.read_text() == list_file_operators.page()
