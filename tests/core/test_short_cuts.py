import pytest
import torch
from torch import nn

from qat.core import program
from tests.helpers import Net, assert_exact, calibrated

MODELS = {
    "padded": (lambda: nn.Conv2d(3, 4, 3, 2, 1), (2, 3, 8, 8)),
    "one channel": (lambda: nn.Conv2d(1, 4, (4, 2), 2, (2, 1)), (2, 1, 7, 5)),
    "one axis": (lambda: nn.Conv1d(3, 4, 3, padding=2, dilation=2), (2, 3, 8)),
    "depthwise": (lambda: nn.Conv2d(20, 20, 3, padding=1, groups=20), (2, 20, 4, 4)),
    "pooled": (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1)), (2, 3, 5, 5)),
    "rows with gaps": (lambda: Net(lambda m, x: m.f(x[:, 1:].mT), f=nn.Linear(2, 3)), (2, 3, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_lone_layer_is_exact_without_the_executor(name, monkeypatch):
    make, shape = MODELS[name]
    x = torch.randn(shape)
    model = calibrated(make(), x)
    assert_exact(model, 2 * x)
    expected = model(2 * x)  # with gradients, which takes no short cut
    monkeypatch.delattr(program, "execute")
    with torch.no_grad():
        assert model(2 * x).equal(expected)
