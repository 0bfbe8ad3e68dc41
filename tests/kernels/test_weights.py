import math

import pytest
import torch

from qat.kernels.fake_quant import UNBOUNDED, fake_quantize
from qat.kernels.weights import round_rows
from qat.numerics.scales import weight_limit
from qat.ops.base import Layer
from qat.ops.weight_rounding import weight_grids


@pytest.mark.parametrize("shape", [(6, 1), (6, 300), (6, 5, 3), (40, 200, 3, 3), (6, 1, 3, 2)])
@pytest.mark.parametrize("has_norm", [True, False])
@pytest.mark.parametrize(("bits", "input_step"), [(8, 0.02), (4, 0.02), (8, 0.0)])
@pytest.mark.parametrize("channels_last", [True, False])
def test_it_agrees_with_the_grids_and_fake_quantize(
    shape, has_norm, bits, input_step, channels_last
):
    weight, (bias, mean, gain, shift) = torch.randn(shape), torch.randn(4, shape[0])
    weight[0], gain[1], gain[2], weight[3] = 0, 0, 1e-9, weight[3] * 1e-8
    norm = [mean, torch.rand(shape[0]), gain, shift] * has_norm
    parameters, eps = [weight.requires_grad_(), bias, *norm], 1e-5 if has_norm else None
    layer = Layer("", (), UNBOUNDED, eps, True, True, weight_bits=bits)
    grids = weight_grids(layer, parameters, torch.tensor(input_step), 0, None)
    steps = torch.full(shape[:1], math.nan)
    ours = round_rows(parameters, eps, input_step, weight_limit(bits), steps, channels_last)
    torch.testing.assert_close(steps, grids[:, 0], rtol=1e-6, atol=0)
    grids[:, 0] = steps
    theirs, gradient = fake_quantize(weight, grids, 0)[0], torch.randn_like(ours)
    assert ours.equal(theirs)
    assert torch.equal(*(torch.autograd.grad(y, weight, gradient)[0] for y in (ours, theirs)))
