"""The runtime's 32-bit fixed-point arithmetic, computed in int64 tensors."""

import math

import torch
from torch import Tensor

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1


def round_away(x: Tensor) -> Tensor:
    """Round floats to the nearest integer, ties away from zero, as C's `round` does."""
    whole = x.trunc()
    return whole + (x - whole).mul(2).trunc()


def split_multiplier(multiplier: Tensor) -> tuple[Tensor, Tensor]:
    """Write float64 multipliers as `mantissa * 2**(exponent - 31)`, with a 31-bit mantissa."""
    fraction, exponent = torch.frexp(multiplier)
    mantissa = round_away(fraction * 2**31).long()
    carry = (mantissa == 2**31).long()
    mantissa, exponent = mantissa >> carry, exponent.long() + carry
    representable = exponent >= -31
    return mantissa * representable, exponent * representable


def saturate(x: Tensor) -> Tensor:
    return x.clamp(INT32_MIN, INT32_MAX)


def high_multiply(a: Tensor, b: Tensor | int) -> Tensor:
    """The high word of `2*a*b`, ties upward."""
    return ((a * b + 2**30) >> 31).clamp_(max=INT32_MAX)


def shift_right(x: Tensor, bits: Tensor | int) -> Tensor:
    """`x / 2**bits`, ties away from zero."""
    # Doubling first makes a shift by zero bits need no case of its own.
    return (2 * x + (1 << bits) + (x >> 63)) >> (bits + 1)


def apply_multiplier(x: Tensor, mantissa: Tensor, exponent: Tensor) -> Tensor:
    """Multiply by a split multiplier, rounding twice. The left shift wraps, as the runtime's."""
    shifted = (x << exponent.clamp(min=0)).int().long()
    return shift_right(high_multiply(shifted, mantissa), (-exponent).clamp(min=0))


def rescale(x: Tensor, multiplier: Tensor | float) -> Tensor:
    """Multiply integers by a real number, or by one per entry of the last axis."""
    real = torch.as_tensor(multiplier, dtype=torch.float64, device=x.device)
    return apply_multiplier(x.long(), *split_multiplier(real))


def bit_length(x: Tensor) -> Tensor:
    return torch.frexp(x.double()).exponent.long()


def _constant(value: float) -> int:
    return round(value * 2**31)


def exp_of_negative(a: Tensor, integer_bits: int) -> Tensor:
    """exp(a) with 31 fraction bits, for `a <= 0` with at most five integer bits."""
    fraction_bits = 31 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    remainder = (a & (quarter - 1)) - quarter

    # A Taylor series around -1/8 covers the remainder, which lies in [-1/4, 0).
    x = (remainder << integer_bits) + 2**28
    square = high_multiply(x, x)
    higher = shift_right(high_multiply(square, square), 2) + high_multiply(square, x)
    series = x + shift_right(high_multiply(higher, _constant(1 / 3)) + square, 1)
    centre = _constant(math.exp(-1 / 8))
    result = saturate(centre + high_multiply(series, centre))

    # Each set bit of the rest contributes a constant factor.
    rest = remainder - a
    for power in range(-2, integer_bits):
        scaled = high_multiply(result, _constant(math.exp(-(2.0**power))))
        result = torch.where(rest & (1 << (fraction_bits + power)) != 0, scaled, result)
    return torch.where(a == 0, INT32_MAX, result)


def reciprocal_of_one_plus(a: Tensor) -> Tensor:
    """1 / (1 + a) for `a` in [0, 1), both with 31 fraction bits, by three Newton steps."""
    half = (a + 2**31) >> 1
    x = _constant(12 / 17) + high_multiply(half, _constant(-8 / 17))
    for _ in range(3):
        x = x + saturate(4 * high_multiply(x, 2**29 - high_multiply(half, x)))
    return saturate(2 * x)
