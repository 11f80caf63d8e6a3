"""The HTML report, as headless Chromium shows it."""

import re

import numpy as np
import pytest
from selenium.webdriver.common.by import By

from tests.browser import chromium

MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        name = "<script>x=1</script><img src=x>"
        layers = {name: torch.nn.Linear(8, 32), "b": torch.nn.Linear(32, 8)}
        self.layers = torch.nn.ModuleDict(layers)
        self.register_buffer("left", torch.zeros(4, 8))
        self.register_buffer("right", torch.ones(4, 8))

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x).relu()  # <b>bold</b>
        kept = self.left.clone()
        self.left.copy_(self.right)
        self.right.copy_(kept)
        return x + kept

build = lambda: (Net().eval(), (torch.ones(4, 8),))
"""
GATED = """
import torch
from torch import nn

class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
        self.head = nn.Linear(512, 64)
        self.register_buffer("last", torch.zeros(1, 64))

    def forward(self, x):
        y = torch.cond(x.sum() > -99, lambda x: self.head(self.net(x)), torch.sin, (x + self.last,))
        self.last.copy_(x)
        return y

build = lambda: (Gate().eval(), (torch.ones(1, 64),))
"""


def texts(browser, selector):
    found = browser.find_elements(By.CSS_SELECTOR, selector)
    return [each.get_attribute("textContent") for each in found]


def column(browser, heading):
    number = texts(browser, "#layers th").index(heading) + 1
    return texts(browser, f"#layers td:nth-child({number})")


def test_the_page_stands_alone_and_keeps_names_as_text(command, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    command("report", tmp_path / "net.py:build", "--html", tmp_path / "page.html")
    with chromium(tmp_path) as browser:
        browser.get((tmp_path / "page.html").as_uri())
        assert len(texts(browser, "script")) == 1 and not texts(browser, "img, link, iframe")
        assert any("<script>x=1" in name for name in column(browser, "layer"))
        tips = "".join(texts(browser, ".arena title"))
        assert re.search(r"(?s)layers.<script>.*?net.py:15.*?<b>bold", tips)
        sections = dict(zip(texts(browser, "h2"), texts(browser, "section"), strict=True))
        assert "left" in sections["State"] and "right" in sections["Copies"]
        assert not browser.get_log("browser")


LOOP = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.RNN(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.head(self.head(self.head(self.rnn(x)[0][-1]).tanh()).tanh())

build = lambda: (Net().eval(), (torch.ones(100, 16),))
"""


@pytest.mark.parametrize("target", ["tosa", "wasm"])
def test_an_untimed_target_counts_every_trip_and_each_weight_once(target, command, tmp_path):
    (tmp_path / "net.py").write_text(LOOP)
    command("report", tmp_path / "net.py:build", "--target", target, "--html", tmp_path / "a.html")
    with chromium(tmp_path) as browser:
        browser.get((tmp_path / "a.html").as_uri())
        assert "rnn (RNN), with 99% of a call: 51,200 of" in texts(browser, ".headline")[0]
        assert column(browser, "flash, B")[1] == "1,088"


def test_the_graph_and_the_table_show_the_model_and_its_costliest_layer(command, tmp_path):
    (tmp_path / "gate.py").write_text(GATED)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((8, 1, 64)))
    options = ["--int8", tmp_path / "x.npy", "--keep-float", "head", "--target", "cortex-m4"]
    command("report", tmp_path / "gate.py:build", *options, "--html", tmp_path / "page.html")
    with chromium(tmp_path) as browser:
        browser.get((tmp_path / "page.html").as_uri())
        assert "costliest layer is net.2" in texts(browser, ".headline")[0]
        names = column(browser, "layer")
        assert names[0].startswith("net.2") and texts(browser, "g.chosen title") == ["net.2"]
        facts = [column(browser, each)[0] for each in ("multiply-adds", "operator", "types")]
        assert facts == ["262,144", "linear", "int8 × int8 → float32"]
        assert 512 * 512 < int(column(browser, "flash, B")[0].replace(",", "")) < 300_000
        assert float(column(browser, "error, %")[0]) > 0
        floats = {name[:4] for name in names if "stays float" in name}
        assert "head" in floats and "net." not in floats
        assert texts(browser, ".graph .title") == ["then", "else"]
        assert set(texts(browser, ".state title")) == {"last"}

        by_order = browser.find_element(By.CSS_SELECTOR, "#layers th")
        for descends in (True, False):
            by_order.click()
            assert [*map(int, column(browser, "order"))] == sorted(
                range(1, len(names) + 1), reverse=descends
            )
