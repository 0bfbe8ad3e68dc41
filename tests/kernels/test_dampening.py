import pytest
import torch
from torch import nn

import qat
from qat.kernels import dampening
from qat.quantizers.weights import WeightQuantizer


def fitted(goal):
    """The levels of each step, when a layer learns weights of `goal` steps from noisy results."""
    torch.manual_seed(0)
    model, wanted = nn.Linear(17, 1, bias=False), torch.tensor([[7.0, *[goal] * 16]])
    model.weight.data.copy_(torch.tensor([[7.0, *[0.45] * 16]]))
    qat.prepare(model, config=qat.Config(weights="int4"))
    optimizer, levels = torch.optim.Adam(model.parameters(), 0.005), []
    for _ in range(300):
        x = torch.randn(32, 17) * (torch.arange(17) > 0)  # the first weight only holds the scale
        optimizer.zero_grad()
        (model(x) - x @ wanted.T - 30 * torch.randn(32, 1)).square().mean().backward()
        optimizer.step()
        levels.append(model.weight.detach()[0, 1:].round())
    return torch.stack(levels)


def test_a_weight_between_two_levels_settles(monkeypatch):
    flips = fitted(0.5).diff(dim=0).abs().sum()
    monkeypatch.setattr(dampening, "PULL", 0)
    assert flips < fitted(0.5).diff(dim=0).abs().sum() / 2


def test_a_steady_push_still_reaches_the_next_level():
    assert fitted(5.0)[-1].min() >= 1


@pytest.mark.parametrize("bits", [4, 8])
def test_only_int4_weights_near_a_border_are_pulled_and_no_value_changes(bits):
    weight = torch.tensor([[2.0, 2.2, 2.4999, 2.5001, -2.4999], [0] * 5], requires_grad=True)
    rounded = WeightQuantizer(bits).fake_quantize(weight, torch.tensor([1.0, 0.0]), 0)
    assert rounded.equal(weight.round())
    rounded.backward(torch.full_like(weight, -2))
    pull = torch.tensor([[0, 0, 0.3, -0.3, -0.3], [0] * 5]) * (bits == 4)
    torch.testing.assert_close(weight.grad, pull - 2, rtol=0, atol=1e-3)
