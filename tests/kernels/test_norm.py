import math

import pytest
import torch
import torch.nn.functional as F

from qat.kernels.fake_quant import UNBOUNDED, fake_quantize
from qat.kernels.norm import normalize

QPARAMS = torch.tensor([0.03, -50, 100])


def case(shape, offset=0.0):
    x = (torch.randn(shape[0], *shape[2:], shape[1]) * 2 + offset).movedim(-1, 1)
    mean, weight, bias = torch.randn(3, shape[1])
    parameters = mean + offset, torch.rand(shape[1]) + 1, weight.clone(), bias.clone()
    for leaf in x, *parameters[2:]:
        leaf.requires_grad_()
    return x, parameters


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", [(2, 1), (9, 700), (3, 5, 7), (6, 24, 31, 17)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("bounds", [UNBOUNDED, (0.0, math.inf), (-1.0, 1.0)])
def test_it_agrees_with_batch_norm_and_fake_quantize(shape, training, bounds):
    x, parameters = case(shape)
    statistics, leaves = [p.clone() for p in parameters[:2]], (x, *parameters[2:])
    plain = F.batch_norm(x, *statistics, *parameters[2:], training, 0.2, 1e-3)
    norm = normalize(x, parameters, 1e-3, training, 0.2)
    unrounded, (ours, min_max) = norm.rounded()[0], norm.rounded(QPARAMS, bounds)
    torch.testing.assert_close((unrounded, *parameters[:2]), (plain, *statistics))
    # From the same values, or one in a million would round the other way.
    theirs, their_range = fake_quantize(plain + (unrounded - plain).detach(), QPARAMS, None, bounds)
    assert ours.equal(fake_quantize(unrounded, QPARAMS, None, bounds)[0])
    torch.testing.assert_close(min_max, their_range)
    gradient = torch.randn(shape)
    found, expected = (torch.autograd.grad(y, leaves, gradient) for y in (ours, theirs))
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-5 * max(1, float(b.abs().max())))


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 3, 4, 5), (2, 3, 2, 3, 4)])
def test_a_hook_may_save_the_input_in_another_layout(shape):
    (x, parameters), gradient = case(shape), torch.randn(shape)

    def gradients(pack):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            y = normalize(x, parameters, 1e-3, True, 0.2).rounded(QPARAMS)[0]
        return torch.autograd.grad(y, (x, *parameters[2:]), gradient)

    torch.testing.assert_close(gradients(torch.Tensor.contiguous), gradients(torch.Tensor.detach))


def test_a_large_mean_does_not_hide_the_variance():
    x, parameters = case((64, 3, 20, 20), offset=1e4)
    normalize(x, parameters, 1e-5, True, 1.0)
    torch.testing.assert_close(parameters[1], x.detach().double().var((0, 2, 3)).float())


def test_nan_reaches_the_result_and_not_the_statistics():
    x, parameters = case((4, 3))
    x.data[0, 1], before = math.nan, parameters[0].clone()
    y, min_max = normalize(x, parameters, 1e-5, True, 0.1).rounded(QPARAMS, (0.0, 6.0))
    assert y.isnan().all(0).tolist() == (parameters[0] == before).tolist() == [False, True, False]
    assert min_max.isnan().all()


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(training):
    x, parameters = case((8, 3))
    statistics, penalties = [p.clone() for p in parameters[:2]], []
    plain = F.batch_norm(x, *statistics, *parameters[2:], training)
    for y in plain, normalize(x, parameters, 1e-5, training, 0.1).rounded()[0]:
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        penalties.append(torch.autograd.grad(slope.square().sum(), parameters[2]))
    torch.testing.assert_close(*penalties, rtol=1e-4, atol=1e-5)
