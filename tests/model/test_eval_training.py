import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import assert_exact, calibrated, exported, ranges


def problem():
    torch.manual_seed(0)
    x = torch.randn(32, 8)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval(), x, 9 * x[:, :4]


def fit(model, x, y, steps):
    """By hand and through `.data`, which is the hardest update to notice."""
    for _ in range(steps):
        model.zero_grad()
        for rows, targets in zip(x.chunk(2), y.chunk(2), strict=True):
            F.mse_loss(model(rows), targets).backward()
        for weight in model.parameters():
            weight.data -= 0.03 * weight.grad
    return model


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:eval.. runs in float")
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_ranges_follow_training_in_eval_mode(is_calibrated):
    model, x, y = problem()
    calibrated(model, x) if is_calibrated else qat.prepare(model)
    content = exported(fit(model, x, y, 40), x)
    assert F.mse_loss(model(x), y) < 0.3 * y.square().mean()
    assert assert_exact(model, x) == content


def test_it_does_not_matter_what_reads_the_ranges_first():
    found = []
    for read in lambda m, x: m(x), exported, lambda m, x: copy.deepcopy(m):
        model, x, y = problem()
        read(fit(calibrated(model, x), x, y, 3), x)
        found.append(ranges(model))
    assert {int(row[2]) for row in found[0].values()} == {7}
    assert_same(found[1:], found[:-1])


def attack_then_train(model, x):
    model.train()(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def load(model, x):
    state = copy.deepcopy(model.state_dict())
    state["0.weight"] *= 2
    model.load_state_dict(state)


@pytest.mark.parametrize(
    "then",
    [
        lambda m, x: m(x),
        lambda m, x: m.bfloat16(),
        lambda m, x: qat.freeze(m) or m[0].weight.data.mul_(2),
        attack_then_train,
        load,
    ],
)
def test_gradients_with_no_step_move_no_range(then):
    model, x, _ = problem()
    twin = calibrated(copy.deepcopy(model), x)
    calibrated(model, x)(100 * x).sum().backward()
    for each in model, twin:
        each.zero_grad()
        then(each, x)
    assert_same(ranges(model), ranges(twin))


def test_validation_between_steps_moves_no_range():
    model, x, y = problem()
    twin = fit(calibrated(copy.deepcopy(model), x), x, y, 2)
    fit(calibrated(model, x), x, y, 1)(100 * x)
    assert_same(ranges(fit(model, x, y, 1)), ranges(twin))


@pytest.mark.filterwarnings("ignore:eval.. runs in float")
def test_export_has_the_rows_of_such_training_to_check(tmp_path):
    model, x, y = problem()
    report = qat.export(fit(qat.prepare(model), x, y / 20, 3), tmp_path / "m.tflite", x)
    assert "0 mismatches with eval()" in str(report)
