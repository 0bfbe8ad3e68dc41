import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.graph import planner
from qat.graph.passes.powers import keep_dynamic_range
from qat.tflite.reader import parse
from tests.helpers import Net, assert_exact, calibrated, check_model, snr_db, trained
from tests.ops.test_block_scaling import on_int16_levels

BANDS = torch.linspace(0, 1, 24)[:, None].sub(torch.linspace(0, 1, 5)).abs().mul(-4).add(1).relu()
EPS = torch.tensor(1e-6)
POWERS = {
    "magnitude": lambda x: torch.sqrt(x[:3] ** 2 + x[3:] ** 2 + 1e-12),
    "logarithm": lambda x: (x * x + 1e-6).log(),
    "bands": lambda x: (x.square() @ BANDS).clamp(min=1e-6).log(),
    "bands from the left": lambda x: (BANDS.T @ x.square().T / 4 + EPS).log(),
    "bands of a layer": lambda x: torch.maximum(F.linear(x.pow(2), BANDS.T), EPS).log(),
    "sum": lambda x: x.pow(2).mul(BANDS[:, 0] + 1).sum(0, True).add(x * x).sqrt(),
    "inverse root of a mean": lambda x: (x.T.pow(2).mean(-1) + 1e-6).rsqrt().log(),
    "ratio": lambda x: (p := x[:3].square()) / (p + x[3:].square() + 1e-6),
}


def seventy_decibels():
    return on_int16_levels(torch.randn(6, 24) * torch.logspace(-3.5, 0, 24))


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "portable") for name in POWERS), ("bands", "reference")]
)
def test_quiet_values_survive_between_a_square_and_what_undoes_it(name, target):
    model, x = Net(lambda m, x: POWERS[name](x)), seventy_decibels()
    expected = model(x)
    calibrated(model, x, config=qat.Config("int16", target=target))
    # Roots are rounded to 2**-15 of the loudest, and the floors are eight of those steps.
    tolerance = {"rtol": 1e-3, "atol": 3e-4 if name in ("magnitude", "sum") else 0.12}
    torch.testing.assert_close(model(x), expected, **tolerance)
    assert_exact(model, torch.cat([x[:3], 3 * x[3:]]))
    torch.testing.assert_close(model.train()(x), expected, **tolerance)


def test_a_front_end_is_int16_up_to_its_logarithm_by_default():
    model, x = Net(lambda m, x: POWERS["logarithm"](2 * x)), seventy_decibels()
    graph = parse(check_model(model, x)).subgraphs[0]
    assert (graph.inputs[0].dtype, graph.outputs[0].dtype) == ("int16", "int8")


def test_an_int8_network_with_a_written_out_norm_keeps_quiet_rows_and_trains():
    def forward(m, x):
        x = m.first(x)
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    model = Net(forward, first=nn.Linear(8, 32, bias=False))
    x = torch.randn(8, 8) * torch.logspace(-1, 0, 8)[:, None]
    expected = model(x)
    assert snr_db(calibrated(model, x)(x)[0], expected[0]) > 18
    assert_exact(trained(model, x), x)
    assert 0 < model.first.weight.grad.abs().sum() < torch.inf


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((p := x * x), (p + 1).sqrt()),
        lambda x: (x * x @ (BANDS - 0.01) + 1).sqrt(),
        lambda x: (20 - x * x).sqrt(),
    ],
)
def test_a_power_that_is_returned_or_may_be_negative_is_held_as_it_is(function):
    model = Net(lambda m, x: function(x))
    check_model(model, seventy_decibels(), config=qat.Config("int16"), steps=6)


def test_a_filter_bank_that_has_turned_negative_is_refused():
    model, x = Net(lambda m, x: (x * x @ m.bands + 1).log(), bands=BANDS.clone()), torch.ones(1, 24)
    calibrated(model, x).bands.neg_()
    with pytest.raises(qat.QatError, match="has turned negative"):
        copy.deepcopy(model)(x)


@pytest.mark.parametrize("estimator", ["ema", "learned"])
def test_a_checkpoint_from_before_powers_were_held_as_roots(estimator, monkeypatch):
    def prepared():
        model = Net(lambda m, x: ((2 * x).square().add(1e-2).log(), x + 1))
        return qat.prepare(model, x, qat.Config(range_estimator=estimator))

    x = torch.randn(4, 8)
    with monkeypatch.context() as before:
        before.setattr(
            planner, "PASSES", [p for p in planner.PASSES if p is not keep_dynamic_range]
        )
        qat.calibrate(old := prepared(), [x], check=False)
    model = prepared()
    model.load_state_dict(old.state_dict())
    assert snr_db(model.eval()(x)[0], (4 * x * x + 1e-2).log()) > 30
    assert_exact(model, x)
