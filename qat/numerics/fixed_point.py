"""The runtime's fixed-point arithmetic, computed in int64 tensors."""

import math

import torch
from torch import Tensor

INT32_MAX = 2**31 - 1


def round_away(x: Tensor) -> Tensor:
    """Round floats to the nearest integer, ties away from zero, as C's `round` does."""
    whole = x.trunc()
    return (x - whole).mul_(2).trunc_().add_(whole)


def split_multiplier(multiplier: Tensor) -> tuple[Tensor, Tensor]:
    """Write float64 multipliers as `mantissa * 2**(exponent - 31)`, with a 31-bit mantissa."""
    fraction, exponent = torch.frexp(multiplier)
    mantissa = round_away(fraction * 2**31).long()
    carry = (mantissa == 2**31).long()
    mantissa, exponent = mantissa >> carry, exponent.long() + carry
    representable = exponent >= -31
    return mantissa * representable, exponent * representable


def split_number(multiplier: float) -> tuple[int, int]:
    """`split_multiplier` for one positive number."""
    fraction, exponent = math.frexp(multiplier)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    if mantissa == 2**31:
        mantissa, exponent = 2**30, exponent + 1
    return (mantissa, exponent) if exponent >= -31 else (0, 0)


def saturate(x: Tensor, word: int = 32) -> Tensor:
    return x.clamp(-(2 ** (word - 1)), 2 ** (word - 1) - 1)


def high_multiply(a: Tensor, b: Tensor | int, word: int = 32) -> Tensor:
    """The high word of `2*a*b`, ties upward."""
    return ((a * b + 2 ** (word - 2)) >> (word - 1)).clamp_(max=2 ** (word - 1) - 1)


def shift_right(x: Tensor, bits: Tensor | int) -> Tensor:
    """`x / 2**bits`, ties away from zero."""
    # Doubling first makes a shift by zero bits need no case of its own.
    return (2 * x + (1 << bits) + (x >> 63)) >> (bits + 1)


def apply_multiplier(x: Tensor, mantissa: Tensor | int, exponent: Tensor | int) -> Tensor:
    """Multiply by a split multiplier, rounding twice. The left shift wraps, as the runtime's."""
    left = exponent * (exponent > 0)
    return shift_right(high_multiply((x << left).int().long(), mantissa), left - exponent)


def apply_short_multiplier(x: Tensor, mantissa: Tensor, exponent: Tensor) -> Tensor:
    """As the runtime rescales 64-bit sums: by the mantissa's top 16 bits, rounding once."""
    short = ((mantissa + 2**15) >> 16).clamp(max=2**15 - 1)
    return ((x * short + (1 << (14 - exponent))) >> (15 - exponent)).int().long()


def rescale(x: Tensor, multiplier: Tensor | float) -> Tensor:
    """Multiply integers by a real number, or by one per entry of the last axis."""
    if isinstance(multiplier, Tensor):
        return apply_multiplier(x.long(), *split_multiplier(multiplier.double()))
    return apply_multiplier(x.long(), *split_number(multiplier))


def bit_length(x: Tensor) -> Tensor:
    return torch.frexp(x.double()).exponent.long()
