import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qat.numerics import fixed_point as fp

int32s = st.integers(-(2**31), fp.INT32_MAX)


def nearest(value):
    return int(math.copysign(math.floor(abs(value) + Fraction(1, 2)), value))


@given(
    st.floats(width=32, allow_nan=False, allow_infinity=False)
    | st.integers(-600, 600).map(lambda n: n / 2)
)
def test_round_away(x):
    assert int(fp.round_away(torch.tensor(x)).item()) == nearest(Fraction(x))


def test_the_float_below_one_half_rounds_down():
    assert fp.round_away(torch.tensor([0.49999997, -0.49999997])).tolist() == [0, 0]


@given(int32s, st.integers(0, 31))
def test_shift_right_rounds_ties_away(x, bits):
    assert fp.shift_right(torch.tensor(x), bits) == nearest(Fraction(x, 2**bits))


@given(int32s, int32s)
def test_high_multiply_rounds_ties_up_and_saturates(a, b):
    expected = min(math.floor(Fraction(a * b, 2**31) + Fraction(1, 2)), fp.INT32_MAX)
    assert fp.high_multiply(torch.tensor(a), b) == expected


@given(st.floats(2**-31, 2**20))
def test_split_multiplier_keeps_31_bits(multiplier):
    mantissa, exponent = map(
        int, fp.split_multiplier(torch.tensor(multiplier, dtype=torch.float64))
    )
    assert 2**30 <= mantissa < 2**31
    assert mantissa * 2.0 ** (exponent - 31) == pytest.approx(multiplier, rel=2**-31)


@pytest.mark.parametrize(
    ("multiplier", "expected"), [(0, [0, 0]), (2**-33, [0, 0]), (1 - 2**-40, [2**30, 1])]
)
def test_split_multiplier_at_its_limits(multiplier, expected):
    parts = fp.split_multiplier(torch.tensor(multiplier, dtype=torch.float64))
    assert list(map(int, parts)) == expected


@given(st.floats(1e-12, 1e6))
def test_a_number_splits_as_a_tensor_does(multiplier):
    parts = fp.split_multiplier(torch.tensor(multiplier, dtype=torch.float64))
    assert fp.split_number(multiplier) == tuple(map(int, parts))
