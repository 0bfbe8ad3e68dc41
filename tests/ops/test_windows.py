import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, check_model, trained


def moves(x):
    return (
        x.roll((1, -2, 4), (1, -1, 2)),
        x.roll(7),
        x.repeat(2, 1, 2, 1, 12),
        x.tile(2, 1),
        x.repeat_interleave(3, 1),
        x[0].repeat_interleave(2),
        F.unfold(x, (1, 3), padding=(0, 1)).reshape(2, 9, 4, 7),
        F.unfold(x, (2, 3), (2, 1), (1, 2), (1, 2)),
        F.unfold(x[0], 2, stride=2),
        x.unfold(3, 4, 2),
        x.unfold(2, 2, 1).unfold(3, 2, 3),
        F.pad(x, (2, 12, 0, 1), "replicate"),
        F.pad(x, (-1, 2, 1, -2), "replicate"),
        F.pad(x, (2, -1, 4, 3), "circular"),
        F.max_pool2d(F.pad(x, (0, 1, 1, 1), value=-math.inf), 3, 2),
        F.fold(x.flatten(1, 2)[..., :6], (4, 7), 2, stride=2),
    )


@pytest.mark.parametrize(
    ("activations", "target"), [("int8", "xnnpack"), ("int16", "micro")], indirect=["target"]
)
def test_moves_change_no_value(activations, target):
    model = Net(lambda _, x: moves(x.permute(0, 3, 1, 2)))
    config = qat.Config(activations, target=target)
    check_model(model, torch.randn(2, 4, 7, 3), config=config, steps=0.51)


def test_overlapping_windows_are_added_up(target):
    model = Net(lambda _, x: F.fold(x, (5, 6), (2, 3), (2, 1), (0, 1), (1, 2)))
    check_model(model, torch.randn(2, 12, 9), config=qat.Config(target=target))


def test_padded_layers_train():
    def forward(m, x):
        x = F.pad(m.b(m.a(x)), (1, 1, 1, 1), value=-math.inf)
        return F.max_pool2d(x, 3).relu()

    a, b = (nn.Conv2d(3, 3, 3, padding=1, padding_mode=m) for m in ("replicate", "circular"))
    model, x = Net(forward, a=a, b=b), torch.randn(2, 3, 5, 5)
    check_model(model, x, steps=4)
    trained(model, x)
    assert 0 < a.weight.grad.norm() < math.inf
    assert model.eval()(x).isfinite().all()


def test_infinity_must_not_reach_other_ops():
    model = Net(lambda _, x: F.pad(x, (1, 1), value=-math.inf).mT.exp())
    with pytest.raises(qat.QatError, match="pad with -inf is covered only before a max"):
        qat.prepare(model, torch.randn(2, 3))
