import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import qat
from qat.tflite.reader import parse
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    check_model,
    exported,
    images,
    output_scales,
    small_cnn,
    trained,
)

UNIT = qat.Config(input_ranges={"input": (0, 1)})
STEP = float(torch.tensor(1 / 255))


def ends(content, kind):
    return [(t.q.scale, t.q.zero_point) for t in getattr(parse(content).subgraphs[0], kind)]


def with_rule(match, **settings):
    return qat.Config(rules=[qat.Rule(match, **settings)])


@pytest.mark.parametrize("estimator", ["ema", "percentile", "learned"])
def test_pixels_keep_their_scale_through_training(estimator):
    x = 0.3 * torch.rand(8, 3, 8, 8)
    config = qat.Config(input_ranges={"input": (0, 1)}, range_estimator=estimator)
    model = trained(qat.prepare(small_cnn(), x, config), x)
    assert ends(assert_exact(model, x), "inputs") == [(STEP, -128)]


@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro"])
def test_pcm_has_a_scale_of_two_to_the_minus_fifteen(target):
    config = qat.Config("int16", target=target, input_ranges={"input": (-1, 1)})
    model, x = nn.Sequential(nn.Conv1d(1, 4, 5)), 0.1 * torch.randn(2, 1, 40)
    content = check_model(model, x, config=config, steps=400)  # the weights have 8 bits
    assert ends(content, "inputs") == [(2**-15, 0)]


def test_a_concatenation_does_not_widen_a_fixed_input():
    model = Net(lambda m, x: torch.cat([x, 2 * m.fc(x)], 1), fc=nn.Linear(4, 4))
    config = qat.Config(input_ranges={"input_0": (0, 1)})
    content = check_model(model, torch.rand(16, 4), config=config, steps=3)
    assert ends(content, "inputs") == [(STEP, -128)]


class Optional(nn.Module):
    def forward(self, batch, extra=None):
        return batch["a"] + batch["b"] if extra is None else batch["a"] + extra


def test_names_reach_into_containers_and_optional_arguments():
    batch = {"a": torch.rand(4, 4), "b": torch.rand(4, 4)}
    ranges = {"batch": (0, 2), "batch.b": (0, 1), "extra": (0, 4)}
    model = calibrated(Optional(), batch, config=qat.Config(input_ranges=ranges))
    assert ends(exported(model, (batch,)), "inputs") == [(2 * STEP, -128), (STEP, -128)]
    qat.calibrate(model, [{"batch": batch, "extra": batch["b"]}], check=False)
    assert ends(exported(model, (batch, batch["b"])), "inputs")[1] == (4 * STEP, -128)


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(qat.QatError, match=r"matches nothing.*Did you mean 'input'"):
        qat.prepare(small_cnn(), config=qat.Config(input_ranges={"inputs": (0, 1)}))
    batch = {"a": torch.rand(4), "b": torch.rand(4)}
    with pytest.raises(qat.QatError, match=r"unknown argument 'batch\.c'"):
        qat.prepare(Optional(), (batch,), qat.Config(input_ranges={"batch.c": (0, 1)}))
    with pytest.raises(qat.QatError, match="unknown argument 'x'"):
        qat.prepare(Net(lambda _, x: x + x), images(), qat.Config(input_ranges={"x": (0, 1)}))
    with pytest.raises(qat.QatError, match="integer type fixes its range"):
        qat.prepare(nn.Sequential(nn.Embedding(4, 4)), torch.tensor([[1]]), UNIT)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((1, 0), "the lower first"),
        ((0, float("inf")), "finite"),
        ((0, float("nan")), "finite"),
        (1.0, "two finite numbers"),
        (("a", 1), "two finite numbers"),
        ((0.5, 1), r"include zero.*\(0, 1\)"),
    ],
)
def test_a_bad_range_is_refused(value, message):
    with pytest.raises(qat.QatError, match=message):
        qat.Config(input_ranges={"x": value})
    with pytest.raises(qat.QatError, match=message):
        qat.Rule("head", output_range=value)


def test_other_bad_settings_are_refused():
    with pytest.raises(qat.QatError, match="must map names"):
        qat.Config(input_ranges=(0, 1))
    with pytest.raises(qat.QatError, match="factor of 1 or more"):
        qat.Rule("head", headroom=0.2)
    with pytest.raises(qat.QatError, match="stays in float"):
        qat.prepare(small_cnn(), images(), with_rule("5", quantize=False, output_range=(0, 1)))
    rules = [qat.Rule("0", output_range=(0, 1)), qat.Rule("2", output_range=(0, 2))]
    with pytest.raises(qat.QatError, match="two ranges"):
        qat.prepare(small_cnn(), images(), qat.Config(rules=rules))


@pytest.mark.parametrize("match", ["0", "1", "2", "3", nn.ReLU, ""])
@pytest.mark.parametrize("target", ["reference", "micro"])
def test_a_rule_fixes_the_range_of_a_fused_layer(match, target):
    config = qat.Config(target=target, rules=[qat.Rule(match, output_range=(0, 5.1))])
    content = check_model(small_cnn()[:4], images(), config=config)
    assert ends(content, "outputs") == [(pytest.approx(0.02), -128)]


def test_a_rule_for_a_container_fixes_only_what_it_returns():
    body = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model, config = nn.Sequential(body, nn.Linear(8, 2)), with_rule("0", output_range=(-5.1, 5.1))
    operators = parse(check_model(model, torch.randn(32, 8), config=config, steps=5)).subgraphs[0]
    first, second, _ = (op.outputs[0].q.scale for op in operators.operators if op.code != "RESHAPE")
    assert second == pytest.approx(0.04)
    assert first < 0.03


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.fc(x).sigmoid(),
        lambda m, x: m.fc(x).mean(1),
        lambda m, x: torch.cat([m.fc(x), x], 1),
        lambda m, x: (m.fc(x) * x + x).transpose(1, 2),
        lambda m, x: m.rnn(x)[0],
    ],
)
def test_a_rule_fixes_the_range_of_any_op(function):
    model = Net(function, fc=nn.Linear(4, 4), rnn=nn.LSTM(4, 4))
    content = check_model(model, torch.rand(3, 5, 4), config=with_rule("", output_range=(-2, 3.1)))
    assert ends(content, "outputs") == [(pytest.approx(0.02), -28)]


def test_a_state_and_its_next_value_share_a_given_range():
    class Smoother(nn.Module):
        def forward(self, x, state):
            state = 0.5 * state + x
            return state * x, state

    inputs, config = (torch.rand(8, 4), torch.rand(8, 4)), {"state": (0, 2)}
    content = check_model(Smoother(), *inputs, config=qat.Config(input_ranges=config), steps=3)
    assert ends(content, "inputs")[1] == ends(content, "outputs")[1] == (2 * STEP, -128)


def test_headroom_keeps_what_calibration_did_not_see():
    plain, x = nn.Sequential(nn.Linear(8, 8, bias=False), nn.MaxPool1d(2)), torch.randn(64, 8)
    expected, roomy = plain(1.8 * x), copy.deepcopy(plain)
    ranges = {"input": (-8, 8)}
    calibrated(plain, x, config=qat.Config(input_ranges=ranges))
    calibrated(roomy, x, config=qat.Config(input_ranges=ranges, rules=[qat.Rule("1", headroom=2)]))
    (narrow,), (wide,) = output_scales(plain, x), output_scales(roomy, x)
    assert wide == pytest.approx(2 * narrow)
    assert (roomy(1.8 * x) - expected).abs().max() < 3 * wide
    assert (plain(1.8 * x) - expected).abs().max() > 20 * wide
    assert_exact(roomy, 1.8 * x)


def test_clipping_by_a_given_range_is_reported():
    model = qat.prepare(small_cnn(), config=UNIT)
    with pytest.warns(qat.QatWarning, match="which the Config fixes"):
        qat.calibrate(model, [255 * torch.rand(8, 3, 8, 8)])


def test_the_settings_survive_yaml_checkpoints_and_pickles(tmp_path):
    rule = qat.Rule("5", output_range=(-4, 4), headroom=1.5, per_channel_conv=True)
    config = qat.Config(rules=[rule], input_ranges={"input": [0, 1]}, per_channel_conv=False)
    config.to_yaml(tmp_path / "config.yaml")
    read = qat.Config.from_yaml(tmp_path / "config.yaml")
    assert read == config == pickle.loads(pickle.dumps(config))
    assert hash(read) == hash(config)

    x = torch.rand(8, 3, 8, 8)
    model, fresh = calibrated(small_cnn(), x, config=config), qat.prepare(small_cnn(), x, read)
    with warnings.catch_warnings(action="error"):
        fresh.load_state_dict(model.state_dict())
    torch.save(model, whole := io.BytesIO())
    unpickled = torch.load(io.BytesIO(whole.getvalue()), weights_only=False)
    assert exported(fresh, x) == exported(unpickled, x) == exported(model, x)

    plain = calibrated(small_cnn(), x)
    with pytest.warns(qat.QatWarning, match="input_ranges=None, not"):
        qat.prepare(small_cnn(), x, UNIT).load_state_dict(plain.state_dict())


def test_unused_settings_leave_the_text_that_a_run_is_resumed_by():
    assert repr(qat.Config(rules=[qat.Rule("a")])).endswith(
        "weights=None, per_channel_dense=None),), per_channel_dense=True, "
        "fixed_output_ranges=True, range_estimator='ema', recurrent_lowering='auto', "
        "allow_float=False, training_inputs=('labels', 'target', 'targets'))"
    )
    assert repr(UNIT).endswith("input_ranges={'input': (0.0, 1.0)})")
