import copy
import itertools
import math

import pytest
import torch
from torch import nn

import qat
from qat.fastpaths import RoundedAtOnce, rounded_at_once
from qat.kernels import reference
from qat.kernels.fake_quant import UNBOUNDED, fake_quantize, fake_quantize_sum
from tests.helpers import Net, ranges

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
QPARAMS = torch.tensor([0.03, -50, 100])
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True, "check_device": False}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("odd", [0, math.inf, math.nan])
def test_a_sum_is_rounded_as_its_parts_would(gpu, dtype, odd):
    first, second, gradient = torch.randn(3, 70, 33, dtype=dtype)
    first[69, 3], second = odd, second.T.contiguous().T
    y, passes, ends = reference.fake_quantize(first + second, QPARAMS[None], None, *UNBOUNDED)
    terms = [x.to(gpu, copy=True).requires_grad_() for x in (first, second)]
    found = fake_quantize_sum(*terms, QPARAMS.to(gpu))
    torch.testing.assert_close(found, (y, ends), **EXACT)
    for each in torch.autograd.grad(found[0], terms, gradient.to(gpu)):
        torch.testing.assert_close(each, gradient.where(passes, 0), **EXACT)


@pytest.mark.parametrize("shape", [(70,), (40, 70), (2, 1, 5), (3, 4, 5, 32), (2, 2, 3, 2, 3)])
def test_a_gradient_may_lie_in_any_way(gpu, shape):
    def lying(order):
        stored = torch.randn([shape[axis] for axis in order], device=gpu)
        return stored.permute([order.index(axis) for axis in range(len(shape))])

    orders = list(itertools.permutations(range(len(shape))))
    x = lying(orders[len(orders) // 2]).requires_grad_()
    passes = reference.fake_quantize(x.detach().cpu(), QPARAMS[None], None, *UNBOUNDED)[1]
    y = fake_quantize(x, QPARAMS.to(gpu))[0]
    spread = torch.randn(shape[-1], device=gpu).expand(shape)
    with_gaps = torch.randn(*shape, 2, device=gpu)[..., 1]
    for gradient in spread, with_gaps, *map(lying, orders[:: 1 + len(orders) // 6]):
        (found,) = torch.autograd.grad(y, x, gradient, retain_graph=True)
        assert found.cpu().equal(gradient.cpu().where(passes, 0))


def test_a_residual_model_trains_as_with_two_kernels(gpu, monkeypatch):
    def forward(m, x):
        y = m.layer(x) + x
        y += x
        return y + x[:1] + m.layer.bias  # these two are broadcast, or have a constant

    model, x = qat.prepare(Net(forward, layer=nn.Linear(4, 4)).to(gpu)), torch.randn(3, 4).to(gpu)
    found, calls = [], []
    monkeypatch.setattr(
        rounded_at_once, "fake_quantize_sum", lambda *a: calls.append(1) or fake_quantize_sum(*a)
    )
    for own in model, copy.deepcopy(model):
        own(x)
        own(2 * x).square().sum().backward()
        found.append((own.layer.weight.grad, ranges(own)))
        monkeypatch.setattr(RoundedAtOnce, "run", lambda *_: None)
    assert len(calls) == 2
    torch.testing.assert_close(*found, **EXACT)
