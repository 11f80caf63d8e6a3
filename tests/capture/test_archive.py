"""Damaged .pt2 files, and those of earlier torch releases."""

import io
import zipfile
from pathlib import Path

import pytest
import torch

import rushlight
from rushlight import RushlightError

OLD = sorted(Path(__file__).with_name("old_archives").glob("*.pt2"))
"""Each was saved by the torch in its name, from a module whose forward is:

    y = torch.cond(x.sum() > 0, lambda v: v + 1, lambda v: v - 1, (self.mix(x),))
    return self.total.add_(y) * self.gain

`mix` is linear, with weight [[1, 2], [3, 4]] and bias [0.5, -0.5]. The buffer `total` starts as
ones, and the plain attribute `gain` is [2, 3].
"""
each_old_file = pytest.mark.parametrize("path", OLD, ids=lambda path: path.stem)


@each_old_file
def test_a_file_from_an_earlier_torch_loads(path):
    outputs = rushlight.compile(path).run([torch.ones(2), -torch.ones(2)])
    assert [y.tolist() for y in outputs] == [[11, 25.5], [4, 0]]


@each_old_file
def test_its_weights_may_hold_other_objects_only_with_trust(path, tmp_path):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "m.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(("state_dict.pt", "weights/model.pt")):
                weights = torch.load(io.BytesIO(data))
                weights["total"].note = Path("an object that only pickle can make")
                torch.save(weights, stream := io.BytesIO())
                data = stream.getvalue()
            new.writestr(name, data)
    with pytest.raises(RushlightError, match=r"not plain tensors.*--trust"):
        rushlight.compile(tmp_path / "m.pt2")
    assert rushlight.compile(tmp_path / "m.pt2", trust=True)(torch.ones(2)).tolist() == [11, 25.5]


@pytest.mark.parametrize("path", [None, *OLD], ids=lambda path: path.stem if path else "current")
def test_a_flipped_bit_in_a_weight_is_refused(path, tmp_path):
    layer = torch.nn.Linear(2, 2)
    layer.weight.data = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    if path is None:
        torch.export.save(torch.export.export(layer, (torch.ones(2),)), tmp_path / "m.pt2")
    data = bytearray((path or tmp_path / "m.pt2").read_bytes())
    data[data.index(layer.weight.detach().numpy().tobytes()) + 3] ^= 0x40
    (tmp_path / "m.pt2").write_bytes(data)
    with pytest.raises(RushlightError, match="fails its checksum"):
        rushlight.compile(tmp_path / "m.pt2")
