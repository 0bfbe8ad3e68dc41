import pytest
import torch
from torch import nn

import qat
from tests.helpers import check_model


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("size", [4, 64, 768])
@pytest.mark.parametrize("loudness", [1e-3, 1, 1e3])
def test_quiet_rows_constant_rows_and_outliers_are_all_normalized(kind, size, loudness, target):
    x = torch.randn(7, size) * torch.tensor([1, 1, 0.1, 0.03, 0.01, 0, 0.05])[:, None]
    x[-1, 0] = 3
    x, model = loudness * x, kind(size)
    expected = model(x)
    check_model(model, x, config=qat.Config("int16", target=target), steps=400)
    assert ((model(x) - expected).norm(dim=1) <= 0.025 * expected.norm(dim=1)).all()
    assert (model(x) - expected)[:2].norm() < 0.002 * expected[:2].norm()
