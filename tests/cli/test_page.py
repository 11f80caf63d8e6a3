"""The HTML report, as headless Chromium shows it."""

import os
import re

from tests.c.programs import run
from tests.tools import require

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
OFFLINE = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""


def test_the_page_stands_alone_and_keeps_names_as_text(command, tmp_path):
    require(program="chromium", install="sudo apt-get install chromium")
    (tmp_path / "net.py").write_text(MODEL)
    command("report", tmp_path / "net.py:build", "--html", tmp_path / "page.html")
    flags = [*OFFLINE.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    page = run("chromium", *flags, (tmp_path / "page.html").as_uri(), timeout=120).decode()

    assert not {"script", "img", "link", "iframe"} & set(re.findall(r"<(\w+)", page))
    assert re.search(
        r"(?s)<rect [^>]*><title>layers.&lt;script&gt;.*?net.py:15.*?&lt;b&gt;bold", page
    )
    sections = dict(re.findall(r"(?s)<h2>(.*?)</h2>(.*?)</section>", page))
    assert "left" in sections["State"]
    assert "layers.b" in sections["Flash and RAM by layer"]
    assert "layers.b" in sections["Cost by kernel"]
    assert "right" in sections["Copies"]
