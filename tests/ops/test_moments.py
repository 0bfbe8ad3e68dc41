import copy

import pytest
import torch
from torch import nn

import qat
from tests.helpers import (
    assert_exact,
    calibrated,
    check_model,
    op_counts,
    snr_db,
    trained,
)
from tests.ops.test_long_tail import assert_near_float, data, of


def randomized(norm):
    norm.weight.data.normal_(1, 0.5)
    norm.bias.data.normal_(0, 0.5)
    return norm


@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro", "portable"])
def test_group_norm(target):
    model = nn.Sequential(randomized(nn.GroupNorm(2, 4)), nn.ReLU())
    check_model(model, data(), config=qat.Config(target=target), steps=1)


@pytest.mark.parametrize(
    ("norm", "shape"),
    [(nn.InstanceNorm1d(4), (4, 9)), (randomized(nn.InstanceNorm2d(4, affine=True)), ())],
)
def test_instance_norm_in_int16(norm, shape):
    assert_near_float(norm, data(*shape), 60, activations="int16")


def test_one_group_needs_no_transposes():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), randomized(nn.GroupNorm(1, 4)), nn.Conv2d(4, 4, 1))
    check_model(model, x := data(), steps=3)
    assert op_counts(assert_exact(model, x))["TRANSPOSE"] == 2  # at the file's ends


@pytest.mark.parametrize("kind", ["quiet beside loud", "sparse", "far from zero"])
def test_long_rows_stay_accurate(kind):
    x = torch.randn(2, 1, 70001)
    if kind == "sparse":
        x[..., :3] = 40
    x = {"quiet beside loud": x * torch.tensor([1, 0.02]).view(2, 1, 1), "sparse": x}.get(
        kind, x + 90
    )
    model = nn.GroupNorm(1, 1)
    expected = model(x)
    assert_exact(calibrated(model, x, config=qat.Config("int16", target="micro")), x)
    assert min(map(snr_db, model(x), expected)) > 40


def test_instance_norm_with_running_statistics():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, track_running_stats=True))
    twin, x = copy.deepcopy(model), data()
    assert snr_db(qat.prepare(model)(x), twin(x)) > 30
    torch.testing.assert_close(model[1].running_var, twin[1].running_var, rtol=0.01, atol=0)
    qat.calibrate(model, [x], check=False)
    assert snr_db(model.eval()(x), twin.eval()(x)) > 30
    assert_exact(model, x)


SPREADS = {
    "var": lambda x: x.var((2, 3)),
    "var of all": lambda x: torch.var(x, False).view(1),
    "std": lambda x: x.std(1, keepdim=True),
    "std_mean": lambda x: torch.cat(torch.std_mean(x, -1, correction=0)),
    "norm": lambda x: x.norm(p=2, dim=(0, 2), keepdim=True),
    "matrix_norm": torch.linalg.matrix_norm,
}


@pytest.mark.parametrize(("activations", "decibels"), [("int8", 42), ("int16", 60)])
@pytest.mark.parametrize("name", SPREADS)
def test_spread(name, activations, decibels):
    assert_near_float(of(SPREADS[name]), data(), decibels, activations=activations, target="micro")


def test_a_row_with_no_spread_has_a_finite_gradient():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), of(lambda x: x.std(1) + x.norm(dim=1)))
    model[0].bias.data.fill_(-1)
    trained(qat.prepare(model), data(32, 4))
    assert model[0].weight.isfinite().all()
