import torch
from hypothesis import given
from hypothesis import strategies as st

from qat.numerics.fixed_point import round_away
from qat.numerics.scales import (
    ACTIVATION_SCALE_FLOOR,
    QuantParams,
    int8_qparams,
    weight_scales,
)

reals = st.floats(width=32, allow_nan=False, allow_infinity=False)


@given(reals, reals)
def test_qparams_cover_their_range_and_zero(a, b):
    low, high = sorted((a, b))
    scale, lowest, highest = int8_qparams(torch.tensor(low), torch.tensor(high)).tolist()
    assert scale >= ACTIVATION_SCALE_FLOOR
    assert lowest <= 0 <= highest == lowest + 255
    assert (lowest - 0.501) * scale <= low
    assert high <= (highest + 0.501) * scale


@given(st.floats(2**-24, 2**20), st.integers(-128, 127))
def test_every_integer_survives_a_trip_through_float(scale, zero_point):
    quantization = QuantParams((scale,), zero_point)
    integers = torch.arange(-128, 128).to(torch.int8)
    assert quantization.quantize(quantization.dequantize(integers)).equal(integers)
    assert QuantParams.from_row(quantization.row) == quantization


@given(
    st.integers(-40, 10),
    st.floats(-1e6, 1e6),
    st.integers(-24, 8),
    st.sampled_from([1, 64, 200_000]),
)
def test_no_input_can_overflow_the_accumulator(weight_exponent, bias, input_exponent, count):
    weights = torch.full((1, count), 2.0**weight_exponent, dtype=torch.float64)
    bias, input_scale = weights.new_tensor([bias]), 2.0**input_exponent
    scales = weight_scales(weights.amax(1), weights.sum(1), bias, input_scale, True).float()
    integers = round_away(weights / scales)
    assert integers.max() <= 127
    assert round_away(bias / (scales * input_scale)).abs() + 255 * integers.sum() < 2**31


def test_ordinary_weights_use_the_whole_narrow_range():
    peak = torch.tensor([0.5, 2.0])
    assert weight_scales(peak, 9 * peak, torch.ones(2), 0.02, True).equal(peak / 127)
    assert weight_scales(peak, 9 * peak, torch.ones(2), 0.02, False).equal(peak[1:] / 127)
