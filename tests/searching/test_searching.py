import copy
import re
from unittest import mock

import pytest
import torch
from torch import nn

import qat
from qat.ops.weighted import Linear
from tests.helpers import Net, assert_exact, calibrated, exported, snr_db


def two_branches():
    """Equal in size, but one counts a hundred times as much."""
    return Net(
        lambda m, x: m.loud(x) + 0.01 * m.quiet(x), loud=nn.Linear(64, 64), quiet=nn.Linear(64, 64)
    )


def weight_types(model, x, config):
    layers = qat.summary(calibrated(copy.deepcopy(model), x, config=config)).layers
    return {layer.name: layer.weight_dtype for layer in layers if layer.weight_dtype}


def size(model, x, config=None, **options):
    return len(exported(calibrated(copy.deepcopy(model), x, config=config), **options))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_the_less_sensitive_layer_gets_int4_and_the_file_fits(is_prepared, tmp_path):
    model, x = two_branches(), torch.randn(32, 64)
    searched = calibrated(copy.deepcopy(model), 3 * x) if is_prepared else model
    before, budget = copy.deepcopy(searched.state_dict()), size(model, x) - 1000
    config = qat.search(searched, iter(x.split(8)), max_bytes=budget)
    assert weight_types(model, x, config) == {"loud": "int8", "quiet": "int4"}
    assert size(model, x, config) <= budget
    torch.testing.assert_close(searched.state_dict(), before, rtol=0, atol=0)
    config.to_yaml(tmp_path / "mixed.yaml")
    assert qat.Config.from_yaml(tmp_path / "mixed.yaml") == config


def test_budgets_at_and_past_the_ends():
    model, x = two_branches(), torch.randn(32, 64)
    least = size(model, x, qat.Config(weights="int4"))
    assert qat.search(model, [x], max_bytes=size(model, x)) == qat.Config()
    assert set(weight_types(model, x, qat.search(model, [x], max_bytes=least)).values()) == {"int4"}
    with pytest.raises(qat.QatError, match=f"has {least:,} bytes"):
        qat.search(model, [x], max_bytes=least - 1)
    with pytest.raises(qat.QatError, match="above zero"):
        qat.search(model, [x], max_bytes="40k")


def test_rules_and_odd_names_are_kept_inside_a_module_that_is_chosen():
    inner = nn.ModuleDict({"a[0]": nn.Linear(64, 64), "kept": nn.Linear(64, 64)})
    model = Net(
        lambda m, x: m.inner["kept"](m.inner["a[0]"](nn.functional.linear(x, m.weight))),
        inner=inner,
        weight=nn.Parameter(torch.randn(64, 64)),
    )
    x, base = torch.randn(32, 64), qat.Config("int16", rules=[qat.Rule("*.kept", weights="int8")])
    config = qat.search(model, [x], max_bytes=size(model, x, base) - 3000, config=base)
    assert config.activations == "int16"
    assert list(weight_types(model, x, config).values()) == ["int4", "int4", "int8"]


def test_a_layer_with_no_int4_kernel_stays_and_a_streaming_file_is_measured():
    model = Net(lambda m, x: m.rnn(m.table(x))[0], table=nn.Embedding(9, 32), rnn=nn.GRU(32, 32))
    x = torch.randint(9, (12, 4))
    budget = size(model, x, streaming=True) - 1000
    config = qat.search(model, [x], max_bytes=budget, streaming=True)
    assert config.rules == (qat.Rule("rnn", weights="int4"),)
    assert size(model, x, config, streaming=True) <= budget


def test_tied_weights_go_together_and_class_rules_can_be_saved(tmp_path):
    model, x = two_branches(), torch.randn(32, 64)
    model.quiet.weight = model.loud.weight
    base = qat.Config(rules=[qat.Rule(nn.Linear, activations="int16")])
    config = qat.search(model, [x.double()], max_bytes=size(model, x, base) - 1000, config=base)
    assert weight_types(model, x, config) == {"loud": "int4", "quiet": "int4"}
    config.to_yaml(tmp_path / "mixed.yaml")
    with pytest.raises(qat.QatError, match="forward fails"):
        qat.search(model, [x[:, :5]], max_bytes=9999)


def with_a_loud_channel():
    """`inner` adds a large constant to one channel and takes it off again."""
    inner = Net(
        lambda m, x: m.down(m.up(x)),
        up=nn.Linear(64, 64),
        down=nn.Linear(64, 64),
    )
    inner.up.bias.data[0], inner.down.weight.data[:, 0] = 200, 0
    return Net(
        lambda m, x: m.last(m.inner(m.first(x))) + 0.01 * m.quiet(x),
        first=nn.Linear(64, 64),
        inner=inner,
        last=nn.Linear(64, 64),
        quiet=nn.Linear(64, 64),
    )


def chosen(config, key, value):
    return {rule.match for rule in config.rules if getattr(rule, key) == value}


def reached_db(model, x, config):
    return snr_db(calibrated(copy.deepcopy(model), x, config=config).eval()(x), model(x))


@pytest.mark.parametrize(
    ("is_bounded", "options"),
    [(False, {"range_estimator": "learned"}), (True, {"target": "portable"})],
)
def test_int16_goes_where_the_error_is_and_int4_where_it_is_not(is_bounded, options):
    model, x, base = with_a_loud_channel(), torch.randn(32, 64), qat.Config(**options)
    rules = [qat.Rule("inner.*", activations="int16"), qat.Rule("quiet", weights="int4")]
    budget = size(model, x, qat.Config(rules=rules, **options)) if is_bounded else None
    config = qat.search(model, [x], min_snr_db=30, max_bytes=budget, config=base)
    assert chosen(config, "activations", "int16") == {"inner.up", "inner.down"}
    assert chosen(config, "weights", "int4") == {"quiet"}
    assert reached_db(model, x, base) < 20 < 30 <= reached_db(model, x, config)
    content = assert_exact(calibrated(model, x, config=config), x[:1])
    assert not budget or len(content) <= budget


@pytest.mark.parametrize("saving", [None, 3000])
def test_a_refusal_gives_a_figure_that_can_be_had(saving):
    model, x = two_branches(), torch.randn(32, 64)
    budget = saving and size(model, x) - saving
    with pytest.raises(qat.QatError, match="dB from float") as refusal:
        qat.search(model, [x], min_snr_db=90, max_bytes=budget)
    best = float(re.search(r"is (\S+) dB", str(refusal.value))[1])
    config = qat.search(model, [x], min_snr_db=best, max_bytes=budget)
    assert best <= reached_db(model, x, config) < best + 0.2
    assert not budget or size(model, x, config) <= budget


def test_a_rules_own_activations_stay():
    base = qat.Config(rules=[qat.Rule("inner", activations="int8")])
    with pytest.raises(qat.QatError, match=r"is 1?\d\.\d dB from float"):
        qat.search(with_a_loud_channel(), [torch.randn(32, 64)], min_snr_db=30, config=base)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [({}, "needs a bound"), ({"min_snr_db": float("nan")}, "number of decibels")],
)
def test_bad_bounds(bounds, message):
    with pytest.raises(qat.QatError, match=message):
        qat.search(two_branches(), [torch.randn(2, 64)], **bounds)


def test_indices_are_judged_by_the_scores_behind_them():
    model, x = Net(lambda m, x: m.inner(x).argmax(1), inner=two_branches()), torch.randn(32, 64)
    config = qat.search(model, [x], max_bytes=size(model, x) - 1000)
    assert chosen(config, "weights", "int4") == {"inner.quiet"}
    with pytest.raises(qat.QatError, match="no output is a float tensor"):
        qat.search(model, [x], min_snr_db=20)


def test_layers_that_no_gradient_reaches_are_judged_by_their_own_noise():
    layers = {name: nn.Linear(64, 64) for name in ("before", "on_levels", "after")}
    layers["on_levels"].weight.data = torch.randint(-7, 8, (64, 64)) / 56
    model = Net(lambda m, x: m.after(m.on_levels(m.before(x))).detach(), **layers)
    x = torch.randn(32, 64)
    config = qat.search(model, [x], max_bytes=size(model, x) - 1000)
    assert chosen(config, "weights", "int4") == {"on_levels"}


def test_a_layer_runs_no_more_often_in_a_deeper_model():
    def runs_per_layer(depth):
        model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(depth))), torch.randn(8, 32)
        for layer in model:
            nn.init.orthogonal_(layer.weight)
        budget = size(model, x) - 250 * depth
        with mock.patch.object(Linear, "compute", autospec=True, side_effect=Linear.compute) as op:
            config = qat.search(model, [x], max_bytes=budget)
        assert 0 < len(config.rules) < depth
        return op.call_count / depth

    assert runs_per_layer(16) <= 1.5 * runs_per_layer(4)
