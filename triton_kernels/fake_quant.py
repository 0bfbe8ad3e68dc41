"""Clamp, observe and fake-quantize, reading and writing each element once."""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import block_offsets, clamp, fake_quantized, narrow, observe
from qat_triton_kernels.sizes import cdiv, next_power_of_2

MAX_BLOCK = 2048


@triton.jit(do_not_specialize_on_alignment=["min_max", "qparams"])
def fake_quantize_kernel(
    x_pointer: tl.tensor,
    result_pointer: tl.tensor,
    passes_pointer: tl.tensor,
    min_max: tl.tensor,
    qparams: tl.tensor,
    channels: tl.tensor,
    per_channel: tl.tensor,
    run: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ONE_RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes BLOCK elements of one channel."""
    channel = (tl.program_id(0) % channels).to(tl.int64)
    index = block_offsets(tl.program_id(0) // channels, x_pointer, BLOCK)
    inside = index < per_channel
    if ONE_RUN:
        offset = channel * run + index
    else:
        offset = (index // run * channels + channel) * run + index % run

    row = qparams + 3 * channel
    x = tl.load(x_pointer + offset, mask=inside, other=0.0).to(tl.float32)
    clamped = clamp(x, low, high)
    result, in_range = fake_quantized(clamped, tl.load(row), tl.load(row + 1), tl.load(row + 2))
    tl.store(result_pointer + offset, narrow(result, x_pointer.dtype.element_ty), mask=inside)
    tl.store(passes_pointer + offset, (x > low) & (x < high) & in_range, mask=inside)
    observe(min_max + 2 * channel, clamped, inside)


def launch_fake_quantize(
    x: Tensor,
    result: Tensor,
    passes: Tensor,
    min_max: Tensor,
    qparams: Tensor,
    run: int,
    low: float,
    high: float,
) -> None:
    """Fill `result` and `passes`, which lie in memory as the dense `x`, and widen `min_max`."""
    channels = qparams.shape[0]
    per_channel = x.numel() // channels
    block = MAX_BLOCK if channels == 1 else min(MAX_BLOCK, max(128, next_power_of_2(per_channel)))
    fake_quantize_kernel[(channels * cdiv(per_channel, block),)](
        *(x, result, passes, min_max, qparams, channels, per_channel, run, low, high),
        ONE_RUN=run == per_channel,
        BLOCK=block,
    )
