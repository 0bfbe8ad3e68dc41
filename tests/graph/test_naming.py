import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, ranges, stored_entries

GAINS = 0.3, 10, 0.003


def listed(m, x):
    for w in m.listed:
        x = F.linear(x, w).relu()
    return x


def transposed(m, x):
    for w in m.listed:
        x = (x @ w.T).relu()
    return x


def indexed(m, x):
    for index in range(3):
        x = F.linear(x, m.stacked[index]).relu()
    return x


def unbound(m, x):
    for w in m.stacked:
        x = F.linear(x, w).relu()
    return x


def scaled(m, x):
    for w in m.listed:
        x = x * w.abs().mean()
    return x


def plain_tensors(m, x):
    for w in m.plain:
        x = F.linear(x, w).relu()
    return x


def gains(m, x):
    for w in m.stacked.abs().mean(1):
        x = x * w
    return x


def layers(function):
    torch.manual_seed(0)
    weights = [torch.randn(8, 8) * gain for gain in GAINS]
    stacked = nn.Parameter(torch.stack(weights))
    return Net(function, listed=nn.ParameterList(weights), stacked=stacked, plain=weights)


@pytest.mark.parametrize(
    "function", [listed, transposed, indexed, unbound, scaled, plain_tensors, gains]
)
def test_turns_of_a_loop_with_other_weights_have_their_own_ranges(function):
    model, x = layers(function), torch.randn(64, 8)
    expected = model(x)
    assert (calibrated(model, x)(x) - expected).norm() < 0.05 * expected.norm()
    assert_exact(model, x)


def test_a_loop_over_time_shares_its_ranges_though_its_constants_are_computed():
    def over_time(m, x):
        h = x[:, 0]
        for t in range(x.shape[1]):
            h = x[:, t] * m.stacked[1, t] + m.stacked[0, t] + h
            for w in m.stacked[:2]:
                h = (h @ w.T).tanh()
        return h

    model = calibrated(layers(over_time), torch.randn(16, 3, 8))
    names = set(ranges(model))
    assert_exact(model, torch.randn(2, 8, 8))
    assert set(ranges(model)) == names


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("has_example", [False, True])
def test_each_turn_takes_the_range_that_version_1_shared(has_example):
    model, x = layers(listed), torch.randn(8, 8)
    state = {**copy.deepcopy(model.state_dict()), "_qat.version": torch.tensor(1)}
    state["_qat.frozen"] = torch.tensor([False, False])
    old = {"input input_0": 4, "listed after input_0": 5, "listed after listed": 90}
    for name, high in old.items():
        name += " within 0 to inf" * name.startswith("listed")
        state[f"_qat.ranges.{name}"] = torch.tensor([0.0, high, 1])
    qat.prepare(model, x if has_example else None).load_state_dict(state)
    assert_exact(model, x)
    found = stored_entries(model.state_dict(), "ranges")
    assert sorted(int(row[1]) for row in found.values()) == [4, 5, 90, 90]
