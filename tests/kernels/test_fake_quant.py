import math

import pytest
import torch

from qat.kernels.fake_quant import fake_quantize, straight_through
from qat.kernels.memory import elementwise_buffers


def qparams(device="cpu"):
    return torch.tensor([0.5, -2, 3], device=device)


def test_values_range_and_gradient(device):
    x = torch.tensor([-5, -1.2, -0.25, 0.24, 0.25, 1.7, 1.75], device=device, requires_grad=True)
    y, min_max = fake_quantize(x, qparams(device))
    y.sum().backward()
    assert y.tolist() == [-1, -1, -0.5, 0, 0.5, 1.5, 1.5]
    assert min_max.tolist() == [[-5, 1.75]]
    assert x.grad.tolist() == [0, 1, 1, 1, 1, 1, 0]


def test_the_clamp_comes_before_the_observation(device):
    x = torch.tensor([-1.0, 0, 0.6, 9], device=device, requires_grad=True)
    y, min_max = fake_quantize(x, qparams(device), bounds=(0, 1))
    y.sum().backward()
    assert (y.tolist(), min_max.tolist()) == ([0, 0, 0.5, 1], [[0, 1]])
    assert x.grad.tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_values_that_are_not_finite_pass_and_void_the_range(device, bad):
    y, min_max = fake_quantize(torch.tensor([bad, 1], device=device), qparams(device))
    assert y.isfinite().tolist() == [False, True]
    assert min_max.isnan().all()


def test_a_gradient_in_another_layout(device):
    x = (
        torch.randn(2, 3, 4, 5, device=device)
        .to(memory_format=torch.channels_last)
        .requires_grad_()
    )
    gradient = torch.randn(2, 3, 4, 5, device=device)
    fake_quantize(x, qparams(device))[0].backward(gradient)
    assert x.grad.equal(gradient * ((x > -1.25) & (x < 1.75)))


def test_second_derivatives():
    x = torch.tensor([1.0, 9], requires_grad=True)
    (first,) = torch.autograd.grad(
        fake_quantize(x, qparams())[0].square().sum(), x, create_graph=True
    )
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [2, 0]


def test_empty_tensors_scalars_and_float64():
    assert fake_quantize(torch.empty(0, 3), qparams())[0].shape == (0, 3)
    assert fake_quantize(torch.tensor(0.7), qparams())[0] == 0.5
    assert (
        fake_quantize(torch.tensor([0.7], dtype=torch.float64), qparams())[0].dtype == torch.float64
    )


def test_channels_last_is_not_copied():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert elementwise_buffers(x, 1)[0] is x


def test_a_wrong_number_of_qparams_is_refused():
    with pytest.raises(ValueError, match="qparams"):
        fake_quantize(torch.zeros(4, 2), qparams(), axis=0)


def test_the_ops_are_registered_correctly(device):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.qat.fake_quantize, (x, qparams(device)[None], None, 0.0, 6.0))
    torch.library.opcheck(torch.ops.qat.mask_gradient, (x, x > 0))


def test_straight_through_is_exact():
    value, surrogate = torch.tensor([0.1]), torch.tensor([1e8], requires_grad=True)
    result = straight_through(value, surrogate)
    result.backward(torch.tensor([3.0]))
    assert result.equal(value)
    assert surrogate.grad == 3
