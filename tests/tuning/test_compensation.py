import pytest
import torch

from qat.tuning.compensation import Inputs, rounded_with_compensation


@pytest.mark.parametrize("seed", range(6))
def test_compensation_beats_plain_rounding_and_keeps_the_scale(seed):
    torch.manual_seed(seed)
    groups, columns = 1 + seed % 3, (20, 150)[seed % 2]  # within one block, and across two
    x = torch.randn(groups, 4000, 5) @ torch.randn(groups, 5, columns)
    x += 0.3 * torch.randn(x.shape)
    weights = torch.randn(groups, 12, columns)
    scales = weights.abs().amax(2, keepdim=True) / 6.2  # as an aligned scale may be
    rounded = rounded_with_compensation(weights, Inputs(x.mT @ x / 4000, 4000), scales, 7, 5)

    levels = rounded / scales
    assert (levels - levels.round()).abs().max() < 1e-5
    assert levels.round().abs().amax(2).eq(7).all()
    plain = (weights / scales).round() * scales
    assert (x @ (rounded - weights).mT).norm() < 0.7 * (x @ (plain - weights).mT).norm()


def test_fitting_finds_the_weights_behind_some_outputs():
    x, weights = (
        torch.randn(2, 9000, 6) * torch.tensor([2, 1, 3, 1.5, 2.5, 1]),
        torch.randn(2, 4, 6),
    )
    found = Inputs(x.mT @ x / 9000, 9000).fitted((x @ weights.mT).mT @ x / 9000)
    assert (found - weights).norm() < 0.05 * weights.norm()
