"""The runtime's fixed-point exponential, reciprocal, logarithm, square root, logistic and tanh.

An argument with `integer_bits` has `word - 1 - integer_bits` fraction bits. Results have all
`word - 1`.
"""

import math

import torch
from torch import Tensor

from qat.numerics.fixed_point import bit_length, high_multiply, saturate, shift_right


def _constant(value: float, word: int = 32) -> int:
    wide = round(value * 2**31)
    return wide if word == 32 else int(math.copysign((abs(wide) + 2**15) >> 16, wide))


def exp_of_negative(a: Tensor, integer_bits: int, word: int = 32) -> Tensor:
    fraction_bits = word - 1 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    remainder = (a & (quarter - 1)) - quarter

    # A Taylor series around -1/8 covers the remainder, which lies in [-1/4, 0).
    x = (remainder << integer_bits) + 2 ** (word - 4)
    square = high_multiply(x, x, word)
    higher = shift_right(high_multiply(square, square, word), 2) + high_multiply(square, x, word)
    series = x + shift_right(high_multiply(higher, _constant(1 / 3, word), word) + square, 1)
    centre = _constant(math.exp(-1 / 8), word)
    result = saturate(centre + high_multiply(series, centre, word), word)

    # Each set bit of the rest contributes a constant factor.
    rest = remainder - a
    for power in range(-2, min(integer_bits, 5)):
        scaled = high_multiply(result, _constant(math.exp(-(2.0**power)), word), word)
        result = torch.where(rest & (1 << (fraction_bits + power)) != 0, scaled, result)
    return torch.where(a == 0, 2 ** (word - 1) - 1, result * (a >= -32 << fraction_bits))


def _two_over_one_plus(a: Tensor, word: int) -> Tensor:
    """Three Newton steps. The result has two integer bits."""
    half = (a + 2 ** (word - 1)) >> 1
    x = _constant(12 / 17, word) + high_multiply(half, _constant(-8 / 17, word), word)
    for _ in range(3):
        error = 2 ** (word - 3) - high_multiply(half, x, word)
        x = x + saturate(4 * high_multiply(x, error, word), word)
    return x


def reciprocal_of_one_plus(a: Tensor, word: int = 32) -> Tensor:
    """1 / (1 + a) for `a` in [0, 1)."""
    return saturate(2 * _two_over_one_plus(a, word), word)


def logistic(a: Tensor, integer_bits: int, word: int = 32) -> Tensor:
    upper = reciprocal_of_one_plus(exp_of_negative(-a.abs(), integer_bits, word), word)
    return upper.where(a > 0, 2 ** (word - 1) - 1 - upper).where(a != 0, 2 ** (word - 2))


def tanh(a: Tensor, integer_bits: int, word: int = 32) -> Tensor:
    ratio = _two_over_one_plus(exp_of_negative(-a.abs(), integer_bits + 1, word), word)
    return a.sign() * saturate(4 * (ratio - 2 ** (word - 3)), word)


def inverse_square_root(v: Tensor) -> tuple[Tensor, Tensor]:
    """1 / sqrt(v) of plain integers, as a split multiplier."""
    pairs = (29 - bit_length(v)) >> 1
    normal = (v << 2 * pairs.clamp(min=0)) >> 2 * (-pairs).clamp(min=0)
    half, x = shift_right(normal >> 1, 1), torch.full_like(v, 2**28)
    for _ in range(5):
        cube = saturate(64 * high_multiply(high_multiply(x, x), x))
        x = saturate(8 * (high_multiply(x, 3 * 2**27) - high_multiply(half, cube)))
    mantissa = high_multiply(x, _constant(math.sqrt(0.5))) << (pairs - 11).clamp(min=0)
    return mantissa.where(v > 1, 2**31 - 1), (pairs - 11).clamp(max=0) * (v > 1)


def log_of_sum(s: Tensor) -> Tensor:
    """log(s) for `s >= 1`, from 19 fraction bits to 26, by a Padé approximant."""
    root_half, fourth_root_half = _constant(math.sqrt(0.5)), 1805811301
    bits, fewer = bit_length(s), bit_length(high_multiply(s, root_half))
    r = saturate(2 * high_multiply(s << (31 - bits), root_half)).minimum(
        saturate(s << (31 - fewer))
    )
    power = (((bits - 20) << 25) + 2**23).maximum(((fewer - 19) << 25) - 2**23)
    t = 2 * (r - fourth_root_half)
    square = high_multiply(t, t)
    numerator = high_multiply(t, r) + high_multiply(high_multiply(t, square), 117049297)
    series = 1057819769 + t + high_multiply(square, 127690142)
    rest = high_multiply((r + fourth_root_half + 1) >> 1, series) + high_multiply(t, 638450708)
    fraction = high_multiply(shift_right(numerator, 6), reciprocal_of_one_plus(rest))
    return saturate(2 * (high_multiply(power, _constant(math.log(2))) + fraction))
