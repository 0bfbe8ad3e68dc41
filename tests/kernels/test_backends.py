"""Numba and Triton against the plain reference. Without a GPU, Triton runs in its interpreter."""

import importlib
import math

import pytest
import torch

from qat.kernels import reference
from qat.numerics.scales import int8_qparams

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
UNBOUNDED = -math.inf, math.inf
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


@pytest.fixture(params=["numba", "triton-cuda" if torch.cuda.is_available() else "triton"])
def backend(request):
    if request.param == "numba":
        return importlib.import_module("qat.kernels.cpu.fake_quant"), "cpu"
    pytest.importorskip("triton")
    device = "cuda" if "cuda" in request.param else "cpu"
    return importlib.import_module("qat.kernels.gpu.training"), device


def assert_agrees(backend, x, qparams, axis=None, bounds=UNBOUNDED):
    module, device = backend
    actual = module.fake_quantize(x.to(device), qparams.to(device), axis, *bounds)
    expected = reference.fake_quantize(x, qparams, axis, *bounds)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True)
    gradient = torch.randn_like(actual[0])
    masked = module.mask_gradient(gradient, actual[1])
    assert masked.cpu().equal(reference.mask_gradient(gradient.cpu(), expected[1]))
    options = axis, *bounds
    ours = module.scale_gradient(gradient, x.to(device), qparams.to(device), *options)
    theirs = reference.scale_gradient(gradient.cpu(), x, qparams, *options)
    assert ours[0].cpu().equal(theirs[0])
    # The order of the sum differs, and each term is a float32.
    terms = gradient.cpu().float().abs() * expected[0].float().abs().nan_to_num(0, 0).add(1)
    assert abs(ours[1].cpu() - theirs[1]) <= 2**-22 * terms.sum()
    return actual


def random_qparams(count):
    return int8_qparams(-2 * torch.rand(count), 2 * torch.rand(count))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bounds", [UNBOUNDED, (0.0, math.inf), (-0.3, 0.7)])
@pytest.mark.parametrize("count", [1, 127, 2049, 140_001])
def test_per_tensor(backend, dtype, bounds, count):
    assert_agrees(backend, torch.randn(count).to(dtype), random_qparams(1), None, bounds)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1, 3])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(3, 5, 4, 2), (1, 3, 1, 1), (3, 7, 900, 5)])
def test_per_channel_keeps_the_layout(backend, dtype, axis, layout, shape):
    x = torch.randn(shape).to(dtype, memory_format=layout)
    result, passes, _ = assert_agrees(backend, x, random_qparams(shape[axis]), axis)
    assert result.stride() == passes.stride() == x.stride()


@pytest.mark.parametrize("scale", [0.25, 0.1, 0.0173])
def test_ties_and_their_neighbours(backend, scale):
    ties = (torch.arange(-140, 140) + 0.5) * scale
    x = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    assert_agrees(backend, x, torch.tensor([[scale, -128, 127]]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf, 3e38, 1e-42, -0.0])
@pytest.mark.parametrize("bounds", [UNBOUNDED, (0.0, 6.0)])
def test_extreme_values(backend, dtype, bad, bounds):
    x = torch.randn(2, 300)
    x[1, 17] = bad
    assert_agrees(backend, x.to(dtype), random_qparams(2), 0, bounds)


def test_a_zero_scale_only_clamps(backend):
    x = torch.randn(100)
    result, _, _ = assert_agrees(backend, x, torch.zeros(1, 3), None, (0.0, 1.0))
    assert result.cpu().equal(x.clamp(0, 1))


@pytest.mark.parametrize(
    "view", [lambda x: x[:, ::2], lambda x: x.t(), lambda x: x[:1].expand(4, 10), lambda x: x[2:]]
)
def test_views(backend, view):
    x = view(torch.randn(6, 10))
    assert_agrees(backend, x, random_qparams(x.shape[1]), 1)
