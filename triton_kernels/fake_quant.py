"""Clamp, observe and fake-quantize, reading and writing each element once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# 16 elements a thread at four warps, so that even the one-byte mask is stored 128 bits at a time.
MAX_BLOCK = 2048


@triton.jit
def _narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        # Rounded by hand, to nearest even, because Triton's interpreter truncates this cast.
        bits = value.to(tl.uint32, bitcast=True)
        rounded = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def fake_quantize_kernel(
    x_pointer: tl.tensor,
    result_pointer: tl.tensor,
    passes_pointer: tl.tensor,
    extremes_pointer: tl.tensor,
    qparams_pointer: tl.tensor,
    channels: tl.tensor,
    per_channel: tl.tensor,
    run: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ONE_RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes BLOCK elements of one channel."""
    program = tl.program_id(0).to(tl.int64)
    blocks = tl.num_programs(0) // channels
    channel = program // blocks
    index = (program % blocks) * BLOCK + tl.arange(0, BLOCK)
    inside = index < per_channel
    if ONE_RUN:
        offset = channel * run + index
    else:
        offset = (index // run * channels + channel) * run + index % run

    scale = tl.load(qparams_pointer + 3 * channel)
    lowest = tl.load(qparams_pointer + 3 * channel + 1)
    highest = tl.load(qparams_pointer + 3 * channel + 2)
    x = tl.load(x_pointer + offset, mask=inside, other=0.0).to(tl.float32)

    # Comparisons, not minimum and maximum, which would drop NaN.
    clamped = tl.where(x < low, low, tl.where(x > high, high, x))
    finite = tl.abs(clamped) < float("inf")
    rounds = tl.abs(clamped) < tl.where(scale == 0, 0.0, float("inf"))
    # Plain division is approximate on a GPU.
    steps = tl.div_rn(tl.where(finite, clamped, 0.0), tl.where(scale == 0, 1.0, scale))
    # Adding the float just below one half rounds ties away from zero, and nothing else wrongly.
    magnitude = tl.floor(tl.abs(steps) + 0.49999997)
    level = tl.where(steps < 0, -magnitude, magnitude)
    kept = tl.minimum(tl.maximum(level, lowest), highest)
    result = tl.where(rounds, kept * scale, clamped)
    passes = (x > low) & (x < high) & (~rounds | (kept == level))
    tl.store(result_pointer + offset, _narrow(result, x_pointer.dtype.element_ty), mask=inside)
    tl.store(passes_pointer + offset, passes.to(tl.int8), mask=inside)

    # How far the block reaches below and above zero; infinite if anything is not finite.
    below = tl.where(inside, tl.where(finite, -clamped, float("inf")), -float("inf"))
    above = tl.where(inside, tl.where(finite, clamped, float("inf")), -float("inf"))
    tl.store(extremes_pointer + 2 * program, tl.max(below))
    tl.store(extremes_pointer + 2 * program + 1, tl.max(above))


def launch_fake_quantize(
    x: Tensor, result: Tensor, passes: Tensor, qparams: Tensor, run: int, low: float, high: float
) -> Tensor:
    """Fill the flat `result` and `passes`, and return each channel's least and greatest value."""
    channels = len(qparams)
    per_channel = len(x) // channels
    block = min(MAX_BLOCK, max(128, triton.next_power_of_2(per_channel)))
    blocks = triton.cdiv(per_channel, block)
    extremes = qparams.new_empty(channels, blocks, 2)
    fake_quantize_kernel[(channels * blocks,)](
        *(x, result, passes.view(torch.int8), extremes, qparams),
        *(channels, per_channel, run, low, high),
        ONE_RUN=run == per_channel,
        BLOCK=block,
    )
    min_max = extremes.amax(dim=1).nan_to_num_(posinf=torch.nan)
    min_max[:, 0].neg_()
    return min_max
