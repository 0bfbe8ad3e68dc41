import pytest
import torch

from qat.kernels import batch_matmul
from qat.kernels.batch_matmul import rescaled_product
from qat.kernels.integer import Rounding
from qat.numerics.scales import QuantParams
from qat.tflite.ops.common import rescaling

KINDS = (torch.int8, Rounding.TWICE), (torch.int8, Rounding.FLOAT32), (torch.int16, Rounding.SHORT)


def assert_exact(a, b, zeros, rounding, device):
    sums = (a.double() - zeros[0]) @ (b.double() - zeros[1])
    q = QuantParams((1.0,), -7) if a.dtype == torch.int8 else QuantParams((1.0,), bits=16)
    rescale = rescaling(1.1 * q.limits[1] / float(sums.abs().max()), q, rounding)
    result = rescaled_product(a.to(device), zeros[0], b.to(device), zeros[1], rescale, sums.shape)
    assert result.cpu().equal(rescale.reference(sums))


@pytest.fixture(autouse=True)
def _without_the_plain_product(monkeypatch):
    monkeypatch.delattr(batch_matmul, "matrix_product")


@pytest.mark.parametrize(("dtype", "rounding"), KINDS)
@pytest.mark.parametrize(
    ("first", "second"), [((1, 1), (1, 1)), ((70, 37), (37, 65)), ((2, 1, 3, 2, 5), (2, 1, 5, 3))]
)
def test_equals_the_reference_at_any_strides(first, second, dtype, rounding, gpu):
    limits = torch.iinfo(dtype)
    a, b = (
        torch.randint(limits.min, limits.max + 1, x[::-1], dtype=dtype) for x in (first, second)
    )
    a, b = (x.permute(*reversed(range(x.dim()))) for x in (a, b))
    assert_exact(a.contiguous(), b, (-128, 93) if dtype == torch.int8 else (0, 0), rounding, gpu)


@pytest.mark.parametrize("has_int8", [False, True])
@pytest.mark.parametrize(("dtype", "rounding"), KINDS[::2])
def test_the_extremes_lose_no_bit(dtype, rounding, has_int8, gpu, monkeypatch):
    has_int8 &= batch_matmul._has_int8(gpu)
    monkeypatch.setattr(batch_matmul, "_has_int8", lambda _: has_int8)
    limits = torch.iinfo(dtype)
    a = torch.tensor([[limits.min], [limits.max], [-1]], dtype=dtype).expand(3, 130)
    assert_exact(a, a.T, (127, -128) if dtype == torch.int8 else (0, 0), rounding, gpu)
