import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import qat
from tests.helpers import assert_exact, calibrated, images, ranges, small_cnn, trained

INPUT = "input input"  # the name of the range of the argument `input`


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def changed(before, after):
    return {key for key in before if not before[key].equal(after[key])}


def test_prepare_keeps_the_class_parameters_and_keys():
    model = small_cnn()
    parameters, keys = list(model.parameters()), set(model.state_dict())
    assert qat.prepare(model) is model
    trained(model, images())
    assert type(model) is nn.Sequential
    assert len(model) == 6
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert {key for key in model.state_dict() if not key.startswith("_qat.")} == keys


def test_an_example_gives_no_ranges_and_moves_no_statistics():
    model = small_cnn()
    plain, x = copy.deepcopy(model), images()
    qat.prepare(model, images(1))
    with pytest.warns(qat.QatWarning, match="seen no data"):
        assert_equal(model.eval()(x), plain.eval()(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: qat.prepare(model), "already prepared"),
        (lambda model: qat.prepare(nn.Sequential(model)), "module '0' is already prepared"),
        (lambda model: qat.prepare(model[0]), "already prepared"),
        (lambda model: qat.freeze(model[0]), "Pass the whole model"),
        (lambda model: qat.calibrate(model, iter([])), "batches is empty"),
        (lambda model: qat.calibrate(model, ["text"]), "expected a tensor"),
        (lambda model: qat.calibrate(model, [images() * math.nan]), "NaN or infinity"),
    ],
)
def test_a_refusal_leaves_a_prepared_model_as_it_was(call, message):
    x = images()
    model = calibrated(small_cnn(), x)
    expected = model(x)
    with pytest.raises(qat.QatError, match=message):
        call(model)
    assert_equal(model(x), expected)
    assert_exact(trained(model, x), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: qat.prepare(model.state_dict()), "expected a torch.nn.Module"),
        (lambda model: qat.prepare(model, qat.Config()), "as config="),
        (lambda model: qat.prepare(model, config={}), "must be a qat.Config"),
        (lambda model: qat.prepare(model, None, qat.Config(rules=[qat.Rule("x")])), "nothing"),
        (lambda model: qat.calibrate(model, [images()]), "not prepared"),
        (lambda model: qat.freeze(model), "not prepared"),
    ],
)
def test_a_refusal_leaves_a_float_model_ready_to_prepare(call, message):
    model, x = small_cnn().eval(), images()
    expected = model(x)
    with pytest.raises(qat.QatError, match=message):
        call(model)
    assert_equal(model(x), expected)
    assert_exact(calibrated(model, x), x)


def test_calibrate_takes_the_extremes_and_changes_nothing_else():
    model, batches = qat.prepare(small_cnn()), [images(), 3 * images(), images(1)]
    model[1].eval()
    modes = [module.training for module in model.modules()]
    before = {k: v.clone() for k, v in model.state_dict().items() if not k.startswith("_qat.")}
    qat.calibrate(model, [100 * images()])
    qat.calibrate(model, batches)
    assert_equal(ranges(model)[INPUT][:2], torch.stack(torch.cat(batches).aminmax()))
    assert not changed(before, model.state_dict())
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize(
    "spell",
    [
        lambda x: x,
        lambda x: [x.numpy()],
        lambda x: [x.numpy().astype("float64")],
        lambda x: ({"input": x, "labels": torch.zeros(8)} for _ in range(1)),
        lambda x: DataLoader(TensorDataset(x, torch.arange(8)), 8),
    ],
    ids=["tensor", "numpy", "numpy float64", "dicts", "loader with labels"],
)
def test_calibrate_takes_batches_in_any_form(spell):
    model, x = qat.prepare(small_cnn()), images()
    expected = copy.deepcopy(model)
    qat.calibrate(expected, [x])
    qat.calibrate(model, spell(x))
    assert_equal(ranges(model), ranges(expected))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_batch_does_not_poison_the_ranges(bad):
    x, spoiled = images(), images()
    spoiled[0, 0, 0, 0] = bad
    model = qat.prepare(small_cnn())
    qat.calibrate(model, [spoiled, x])
    assert_equal(ranges(model)[INPUT][:2], torch.stack(x.aminmax()))
    before = ranges(model)
    model.train()(spoiled)
    assert_equal(ranges(model)[INPUT], before[INPUT])
    assert all(row.isfinite().all() for row in ranges(model).values())


def test_nan_reaches_the_loss():
    model, x = trained(qat.prepare(small_cnn()), images()), images()
    x[0, 0, 0, 0] = math.nan
    assert model(x).square().mean().isnan()


@pytest.mark.parametrize("hold_ranges", [False, True])
@pytest.mark.parametrize("hold_norm", [False, True])
def test_freeze_stops_only_what_it_is_asked_to(hold_ranges, hold_norm):
    model = trained(qat.prepare(small_cnn()), images())
    qat.freeze(model)
    qat.freeze(model, ranges=hold_ranges, batch_norm=hold_norm)
    before = copy.deepcopy(model.state_dict())
    moved = changed(before, trained(model, 2 * images()).state_dict())
    assert any(key.startswith("_qat.ranges.") for key in moved) != hold_ranges
    assert ("1.running_mean" in moved) != hold_norm
    assert {"0.weight", "1.weight", "5.bias"} <= moved


def test_freeze_is_kept_in_a_checkpoint():
    model, resumed = trained(qat.prepare(small_cnn()), images()), qat.prepare(small_cnn())
    qat.freeze(model)
    resumed.load_state_dict(model.state_dict())
    trained(resumed, 2 * images())
    assert_equal(ranges(resumed), ranges(model))
    assert_equal(resumed[1].running_var, model[1].running_var)
