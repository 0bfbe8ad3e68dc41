import pytest
import torch
from torch import nn

import qat
from tests.helpers import assert_exact, calibrated, steps_apart


@pytest.mark.parametrize(("activations", "step"), [("int8", 2**-8), ("int16", 2**-15)])
@pytest.mark.parametrize("count", [1, 2, 10, 300, 3000])
@pytest.mark.parametrize("spread", [0.01, 3, 40])
def test_it_is_the_softmax_of_the_rounded_scores(activations, step, count, spread):
    x, config = spread * torch.randn(16, count), qat.Config(activations, target="portable")
    rounded = calibrated(nn.Identity(), x, config=config)(x)
    model = calibrated(nn.Softmax(-1), x, config=config)
    expected = rounded.softmax(-1).clamp(max=1 - step)
    error = 1e-3 + count * 2**-18  # of the tables, and of the terms that round to zero
    assert steps_apart(model(rounded), expected, step) <= 0.5 + error / step
    assert_exact(model, x)


@pytest.mark.parametrize("count", [512, 70000])
def test_equal_scores_do_not_abort_the_runtime(count, target):
    x = torch.zeros(2, count)
    x[1, 0] = 20
    model = calibrated(nn.Softmax(-1), x, config=qat.Config(target=target))
    assert steps_apart(model(x), x.softmax(-1), 2**-8) <= 1
    assert_exact(model, x)
