import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qat.numerics import functions, tables


@given(st.integers(-(2**31), 0))
def test_exp_of_negative(a):
    assert functions.exp_of_negative(torch.tensor(a), 5) / 2**31 == pytest.approx(
        math.exp(a / 2**26), abs=5e-7
    )


@given(st.integers(0, 2**31 - 1))
def test_reciprocal_of_one_plus(a):
    result = int(functions.reciprocal_of_one_plus(torch.tensor(a)))
    assert result == pytest.approx(2**62 / (2**31 + a), abs=16)


@given(st.integers(2, 2**31 - 1))
def test_inverse_square_root(v):
    mantissa, exponent = map(int, functions.inverse_square_root(torch.tensor(v)))
    assert mantissa * 2.0 ** (exponent - 31) == pytest.approx(v**-0.5, rel=2e-6)


@pytest.mark.parametrize(
    ("table", "function", "steps"),
    [
        (lambda: tables.series_table(functions.logistic, 3), torch.sigmoid, 8),
        (lambda: tables.series_table(functions.tanh, 3), torch.tanh, 14),
        (lambda: tables.int16_logistic(2.0**-12), torch.sigmoid, 2),
        (lambda: tables.int16_tanh(2.0**-12), torch.tanh, 2),
    ],
)
def test_int16_tables_follow_their_functions(table, function, steps):
    assert (table() - 32768 * function(torch.arange(-32768, 32768) / 4096)).abs().max() < steps
