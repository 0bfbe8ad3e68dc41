import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qat
from qat.diagnosis.searching import _cheapest
from tests.helpers import Net, calibrated, exported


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


@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(1, 99)), min_size=1, max_size=7), st.data()
)
def test_the_choice_is_the_cheapest_that_saves_enough(layers, data):
    costs, savings = ({str(i): layer[k] for i, layer in enumerate(layers)} for k in (0, 1))
    needed = data.draw(st.integers(1, sum(savings.values())))
    subsets = (s for n in range(8) for s in itertools.combinations(costs, n))
    best = min(sum(map(costs.get, s)) for s in subsets if sum(map(savings.get, s)) >= needed)
    chosen = _cheapest(costs, savings, needed)
    assert sum(map(savings.get, chosen)) >= needed
    assert sum(map(costs.get, chosen)) == best


def test_tied_weights_go_together_and_class_rules_can_be_saved(tmp_path):
    model, x = two_branches(), torch.randn(32, 64)
    model.quiet.weight = model.loud.weight
    base = qat.Config(rules=[qat.Rule(nn.Linear, activations="int16")])
    config = qat.search(model, [x.double()], max_bytes=size(model, x, base) - 1000, config=base)
    assert weight_types(model, x, config) == {"loud": "int4", "quiet": "int4"}
    config.to_yaml(tmp_path / "mixed.yaml")
    with pytest.raises(qat.QatError, match="forward fails"):
        qat.search(model, [x[:, :5]], max_bytes=9999)
