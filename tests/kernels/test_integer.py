import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qat.kernels.integer import Rescaling, Rounding, integers_of, look_up, reals_of
from qat.kernels.products import Products, matrix_product
from qat.numerics.scales import QuantParams


@given(
    st.sampled_from(Rounding),
    st.sampled_from([torch.int8, torch.int16]),
    st.sampled_from([torch.float32, torch.float64, torch.int32]),
    st.sampled_from([1, 3, 600]),
    st.integers(-33, 6),
    st.booleans(),
)
def test_rescaling_agrees_with_its_reference(rounding, dtype, held, channels, octave, ties):
    multipliers = 2 ** (octave + torch.rand(channels, dtype=torch.float64) * (not ties))
    limits, max_abs = (
        torch.iinfo(dtype),
        min(2**23, math.ceil(2.0**-octave * 2 ** (8 * dtype.itemsize))),
    )
    bias, sums = (torch.randint(-max_abs, max_abs, shape) for shape in ([channels], [70, channels]))
    rescale = Rescaling.make(rounding, multipliers, bias, -3, (limits.min + 9, limits.max), dtype)
    assert rescale(sums.to(held)).equal(rescale.reference(sums))


@pytest.mark.parametrize("q", [QuantParams((0.1,), -7), QuantParams((0.003,), bits=16)])
def test_into_integers_and_back_in_any_layout(q):
    ties = (torch.arange(-300, 300) + 0.5) * q.scale
    x = torch.stack([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), ties * 1e30])
    for view in x, x.T, x[:, ::2], x[:1].expand(3, -1):
        integers = integers_of(view, q)
        assert integers.equal(q.quantize(view))
        assert reals_of(integers[1:], q.scale, q.zero_point).equal(q.dequantize(integers[1:]))
    x[2, 5] = math.nan
    assert integers_of(x, q) is None


INT8, OTHER_INT8, INT16 = (
    QuantParams((0.1,), -7),
    QuantParams((0.3,), 90),
    QuantParams((0.003,), bits=16),
)
TABLES = pytest.mark.parametrize("qparams", [[INT8], [INT16], [INT8, OTHER_INT8]])


def table_case(qparams, device):
    """A table, operands in several layouts, and the entries that each set of them should find."""
    table = torch.randn([2**q.bits for q in qparams])
    reals = [(torch.randn(50, 50) * q.scale * 2 ** (q.bits - 2)).to(device) for q in qparams]
    for first in reals[0], reals[0].T, reals[0].repeat(1, 2)[:, 3:53]:
        operands = [first, *reals[1:]]
        integers = [q.quantize(x) for x, q in zip(operands, qparams, strict=True)]
        index = tuple(x.cpu().long() - q.limits[0] for x, q in zip(integers, qparams, strict=True))
        yield table.flatten().to(device), operands, integers, table[index]


@TABLES
def test_look_up(qparams):
    for table, _, integers, expected in table_case(qparams, "cpu"):
        assert look_up(table, integers, qparams).equal(expected)


@TABLES
def test_look_up_on_a_gpu_takes_floats_too(gpu, qparams):
    for table, reals, integers, expected in table_case(qparams, gpu):
        for operands in reals, integers:
            assert look_up(table, operands, qparams).cpu().equal(expected)


@pytest.mark.parametrize("zero_point", [-128, 0, 127])
@pytest.mark.parametrize("depth", [3, 515, 9000])
@pytest.mark.parametrize("groups", [0, 1, 3])
def test_products_stay_exact_at_the_worst_inputs(zero_point, depth, groups):
    """With no groups, it is a dense layer."""
    taps, geometry = ((3, 3), ((1, 1), (1, 1), (1, 1), groups)) if groups else ((), ())
    weights = torch.randint(120, 128, (3, depth, *taps), dtype=torch.int8)
    weights[1], weights[2, ::2] = -weights[1], -weights[2, ::2]
    x = torch.randint(125, 128, (2, depth * max(groups, 1), *taps), dtype=torch.int8)
    x[1] = -1 - x[1]
    for operand, zero in (x, zero_point), (x.short() * 256 + 255 * (x > 0).short(), 0):
        products = Products(weights, zero, geometry)
        assert products(operand).double().equal(products.reference(operand))


@pytest.mark.parametrize("depth", [258, 259])
def test_matrix_products_on_either_side_of_what_float32_holds(depth):
    a = torch.full((2, depth), 127, dtype=torch.int8)
    assert (matrix_product(a, -128, a.T, -128).long() == depth * 255**2).all()
