import pytest
import torch
from torch import nn

import rushlight


@pytest.mark.parametrize("exported", [False, True])
def test_a_model_without_source_code_is_located_by_its_layer(exported):
    module, x = nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.Dropout(0.5))), torch.ones(4)
    with pytest.raises(rushlight.RushlightError, match=r"^layer 1\.0: .*training mode"):
        rushlight.compile(torch.export.export(module, (x,)) if exported else module, (x,))


def test_a_bare_layer_is_located_by_its_own_line():
    with pytest.raises(
        rushlight.RushlightError, match=r"^dropout\.py:\d+ in forward: .*training mode"
    ):
        rushlight.compile(nn.Dropout(0.5), (torch.ones(4),))


@pytest.mark.parametrize("exported", [False, True])
def test_the_report_names_layers_that_have_no_source_code(exported):
    module, x = nn.Sequential(nn.Sequential(nn.Linear(4, 3))).eval(), torch.ones(4)
    model = rushlight.compile(torch.export.export(module, (x,)) if exported else module, (x,))
    assert {kernel.origin.place for kernel in model.report.kernels} == {"layer 0.0"}
