import math

import pytest
import torch
from torch import nn

import qat
from qat.quantizers.weights import MseWeightQuantizer, WeightQuantizer
from tests.helpers import Net, assert_exact, images, ranges, small_cnn, trained

ESTIMATORS = ["ema", "minmax", "percentile", "mse", "learned"]


def input_range(estimator, batches, calibrates):
    model = qat.prepare(Net(lambda _, x: x * 2), batches[0], qat.Config(range_estimator=estimator))
    if calibrates:
        qat.calibrate(model, batches)
    else:
        list(map(model, batches))
    return ranges(model)["input input_0"][:2]


def rounding_error(x, low, high, steps):
    step = (high - low) / steps
    return float(((x.clamp(low, high) / step).round() * step - x).square().mean())


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_each_is_exact_after_calibration_and_after_training(estimator, target):
    model = qat.prepare(small_cnn(), images(), qat.Config(target=target, range_estimator=estimator))
    qat.calibrate(model, [images(), images()])
    assert_exact(model, images())
    assert_exact(trained(model, images()), images())


def test_minmax_keeps_the_extremes_where_ema_forgets_them():
    batches = [torch.tensor([[-1.0, 6.0]]), *[torch.tensor([[-3.0, 2.0]])] * 15]
    assert input_range("minmax", batches, False).tolist() == [-3, 6]
    assert input_range("ema", batches, False).tolist() == [-3, 2]


@pytest.mark.parametrize("calibrates", [True, False])
def test_percentile_leaves_a_ten_thousandth_outside_at_each_end(calibrates):
    x = torch.randn(10, 10_000)
    low, high = input_range("percentile", x.split(3) if calibrates else [x], calibrates)
    assert ((x < low).sum(), (x > high).sum()) == (10, 10)


@pytest.mark.parametrize("calibrates", [True, False])
def test_mse_is_about_as_good_as_a_search(calibrates):
    x = torch.distributions.Laplace(0, 1).sample((1000, 1000))
    low, high = x.aminmax()
    best = min(rounding_error(x, low * k / 20, high * k / 20, 255) for k in range(8, 21))
    found = rounding_error(x, *input_range("mse", [x], calibrates), 255)
    assert found < 1.02 * best < rounding_error(x, low, high, 255)


def test_clipped_int4_weights_are_about_as_good_as_a_search():
    weights = torch.randn(1, 4000)
    max_abs, peak = (
        float(kind(4).max_abs(weights.abs())) for kind in (MseWeightQuantizer, WeightQuantizer)
    )
    errors = [rounding_error(weights, -peak * k / 50, peak * k / 50, 14) for k in range(10, 51)]
    assert rounding_error(weights, -max_abs, max_abs, 14) < 1.03 * min(errors) < 0.8 * errors[-1]


@pytest.mark.parametrize("estimator", ["percentile", "mse"])
def test_a_batch_with_nan_leaves_the_range_alone(estimator):
    model = qat.prepare(nn.Linear(2, 2), config=qat.Config(range_estimator=estimator))
    model(torch.randn(9, 2))
    before = ranges(model)
    model(torch.tensor([[math.nan, 1]]))
    torch.testing.assert_close(ranges(model), before, rtol=0, atol=0)
