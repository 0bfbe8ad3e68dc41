import copy

import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, exported, trained


def plain(m, x):
    return m.b(m.a(x).relu()).softmax(1)


def in_a_block(m, x):
    x = m.a(x).relu()
    with torch.autocast("cpu", torch.bfloat16):
        return m.b(x).softmax(1)


def wrap(module):
    module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)


@pytest.mark.parametrize("where", ["block", "submodule", "before prepare", "after prepare"])
def test_eval_and_export_ignore_autocast_inside_forward(where):
    twin, x = Net(plain, a=nn.Linear(8, 8), b=nn.Linear(8, 4)), torch.randn(16, 8)
    model = copy.deepcopy(twin)
    model.function = in_a_block if where == "block" else plain
    if where in ("submodule", "before prepare"):
        wrap(model.b if where == "submodule" else model)
    qat.prepare(model)
    if where == "after prepare":
        wrap(model)
    qat.calibrate(model, [x])
    assert model.eval()(x).equal(calibrated(twin, x)(x))
    assert exported(model, x) == exported(twin, x)
    assert trained(model, x)(x).dtype == torch.bfloat16
    assert_exact(model, x)
