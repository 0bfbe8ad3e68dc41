import math

import pytest
import torch

from qat.kernels import reference
from qat.kernels.fake_quant import UNBOUNDED, fake_quantize

QPARAMS = torch.tensor([[0.1, -100, 127]])
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}


def assert_agrees(x, qparams=QPARAMS, bounds=UNBOUNDED):
    expected, passes, ends = reference.fake_quantize(x, qparams, None, *bounds)
    gradient, leaf = torch.randn(x.shape, dtype=x.dtype), x.clone().requires_grad_()
    for in_place in False, True:
        given = leaf.clone()
        y, min_max = fake_quantize(given, qparams, None, bounds, may_overwrite=in_place)
        torch.testing.assert_close((y, min_max), (expected, ends), **EXACT)
        torch.testing.assert_close(given, expected if in_place else x, **EXACT)
        assert y.stride() == x.stride()
        for create_graph in False, True:
            options = {"retain_graph": True, "create_graph": create_graph}
            (found,) = torch.autograd.grad(y, leaf, gradient, **options)
            assert found.equal(gradient.where(passes, 0))


@pytest.mark.parametrize("bounds", [UNBOUNDED, (0.0, math.inf), (-0.3, 0.7)])
@pytest.mark.parametrize("spread", [1, 3, 10])  # no block, some blocks and all are clipped
@pytest.mark.parametrize("count", [1, 129, 4096, 140_001])
def test_it_equals_the_reference(count, spread, bounds):
    assert_agrees(spread * torch.randn(count), bounds=bounds)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_order_of_axes(dtype):
    assert_agrees(5 * torch.randn(9, 31, 40, dtype=dtype).permute(2, 0, 1))


@pytest.mark.parametrize("scale", [0.1, 0])
@pytest.mark.parametrize("bounds", [UNBOUNDED, (0.0, 6.0)])
@pytest.mark.parametrize("odd", [math.nan, -math.nan, math.inf, -math.inf, 3e38, 0])
def test_one_odd_value(odd, bounds, scale):
    x = torch.rand(5000) + 1
    x[4100] = odd
    assert_agrees(x, torch.tensor([[scale, -100.0, 127]]), bounds)


def test_ties_at_the_ends_of_the_range():
    for tie in torch.tensor([-100.5, 127.5])[:, None] * QPARAMS[0, 0]:
        for x in tie, tie.nextafter(tie + 1), tie.nextafter(tie - 1):
            assert_agrees(x)


def test_a_tensor_with_gaps_is_not_overwritten():
    x = torch.randn(6, 8)[:, ::2]
    before = x.clone()
    y = fake_quantize(x, QPARAMS, may_overwrite=True)[0]
    assert y.equal(reference.fake_quantize(before, QPARAMS, None, *UNBOUNDED)[0])
    assert x.equal(before)


def test_rounding_in_place_within_the_range_adds_nothing_to_the_backward_pass():
    x = torch.rand(8, requires_grad=True) * 2
    assert fake_quantize(x, QPARAMS, may_overwrite=True)[0].grad_fn.name() == "MulBackward0"
