import pytest
import torch

from qat.core.op import FusedOpSpec
from qat.kernels.weights import round_rows
from qat.ops.folding import training_scales
from qat.ops.weighted import LINEAR
from qat.quantizers.weights import WeightQuantizer
from qat.targets import TARGETS


@pytest.mark.parametrize("shape", [(6, 1), (6, 300), (6, 5, 3), (40, 200, 3, 3), (6, 1, 3, 2)])
@pytest.mark.parametrize("has_norm", [True, False])
@pytest.mark.parametrize(("bits", "input_scale"), [(8, 0.02), (4, 0.02), (8, 0.0)])
@pytest.mark.parametrize("channels_last", [True, False])
def test_it_agrees_with_the_weight_quantizer(shape, has_norm, bits, input_scale, channels_last):
    weight, (bias, mean, gain, shift) = torch.randn(shape), torch.randn(4, shape[0])
    weight[0], gain[1], gain[2], weight[3] = 0, 0, 1e-9, weight[3] * 1e-8
    norm = [mean, torch.rand(shape[0]), gain, shift] * has_norm
    parameters, eps = [weight.requires_grad_(), bias, *norm], 1e-5 if has_norm else None
    spec = FusedOpSpec(LINEAR, None, TARGETS["reference"], norm_eps=eps)
    quantizer, qparams = WeightQuantizer(bits), torch.tensor([input_scale, -128, 127])
    expected = training_scales(spec, quantizer, parameters, qparams[0], qparams[0])
    ours, scales = round_rows(parameters, eps, qparams, 8, quantizer.limit, None, channels_last)
    torch.testing.assert_close(scales, expected, rtol=1e-6, atol=0)
    theirs, gradient = quantizer.fake_quantize(weight, scales, 0), torch.randn_like(ours)
    assert ours.equal(theirs)
    assert torch.equal(*(torch.autograd.grad(y, weight, gradient)[0] for y in (ours, theirs)))
