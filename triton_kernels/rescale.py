"""From an integer op's sums to its result, in each of the runtimes' ways of rounding."""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.fixed_point import apply_multiplier, apply_short_multiplier, within
from qat_triton_kernels.sizes import cdiv

BLOCK_SIZE = 1024


@triton.jit
def _signed_level(magnitude: tl.tensor, real: tl.tensor) -> tl.tensor:
    level = tl.minimum(magnitude, 2.0**40).to(tl.int64)
    return tl.where(real < 0, -level, level)


@triton.jit
def rescaled(
    sums: tl.tensor,
    multipliers: tl.tensor,
    terms: tl.tensor,
    c: tl.tensor,
    channels: tl.tensor,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    """Levels in int64, for sums of the channels `c`. Launch it with `enable_fp_fusion=False`.

    ROUNDING is a value of `qat.kernels.integer.Rounding`.
    """
    total = sums.to(tl.int64) + tl.load(terms + c)
    if ROUNDING < 2:
        mantissa, exponent = tl.load(terms + channels + c), tl.load(terms + 2 * channels + c)
        if ROUNDING == 0:
            level = apply_multiplier(total, mantissa, exponent)
        else:
            level = apply_short_multiplier(total, mantissa, exponent)
    elif ROUNDING == 2:
        real = total.to(tl.float64) * tl.load(multipliers + c)
        whole = tl.floor(tl.abs(real))
        level = _signed_level(whole + (tl.abs(real) - whole >= 0.5).to(tl.float64), real)
    else:
        real = total.to(tl.float32) * tl.load(multipliers + c).to(tl.float32)
        size = tl.abs(real)  # from 2**23 a float32 has no fraction, so adding that rounds to even
        level = _signed_level(tl.where(size < 2.0**23, size + 2.0**23 - 2.0**23, size), real)
    return level


@triton.jit(do_not_specialize=["zero_point", "low", "high"])
def rescale_kernel(
    sums: tl.tensor,
    result: tl.tensor,
    multipliers: tl.tensor,
    terms: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    zero_point: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ROUNDING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offset = start + tl.arange(0, BLOCK)
    c = ((start % channels).to(tl.int32) + tl.arange(0, BLOCK)) % channels  # in 32 bits, for speed
    total = tl.load(sums + offset, offset < count, other=0)
    level = rescaled(total, multipliers, terms, c, channels, ROUNDING)
    tl.store(result + offset, within(level + zero_point, low, high), offset < count)


def launch_rescale(
    sums: Tensor,
    result: Tensor,
    multipliers: Tensor,
    terms: Tensor,
    rounding: int,
    zero_point: int,
    limits: tuple[int, int],
) -> None:
    """`terms` are rows of bias, mantissa and exponent, for channels that come last in memory."""
    count = sums.numel()
    rescale_kernel[(cdiv(count, BLOCK_SIZE),)](
        *(sums, result, multipliers, terms, count, terms.shape[1], zero_point, *limits),
        ROUNDING=rounding,
        BLOCK=BLOCK_SIZE,
        enable_fp_fusion=False,
    )
