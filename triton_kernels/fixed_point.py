"""The runtime's fixed-point arithmetic in int64, as `qat.numerics.fixed_point` has it."""

import triton
import triton.language as tl


@triton.jit
def shift_right(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """`x / 2**bits`, ties away from zero."""
    return (2 * x + (tl.full((), 1, tl.int64) << bits) + (x >> 63)) >> (bits + 1)


@triton.jit
def apply_multiplier(x: tl.tensor, mantissa: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Rounds twice. The left shift wraps, as the runtime's."""
    shifted = (x << tl.minimum(tl.maximum(exponent, 0), 32)).to(tl.int32).to(tl.int64)
    high = tl.minimum((shifted * mantissa + 2**30) >> 31, 2**31 - 1)
    return shift_right(high, tl.maximum(-exponent, 0))


@triton.jit
def apply_short_multiplier(x: tl.tensor, mantissa: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """By the mantissa's top 16 bits, rounding once."""
    short, shift = tl.minimum((mantissa + 2**15) >> 16, 2**15 - 1), 15 - exponent
    half = tl.full((), 1, tl.int64) << (shift - 1)
    return ((x * short + half) >> shift).to(tl.int32).to(tl.int64)


@triton.jit
def within(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)
