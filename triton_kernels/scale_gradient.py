"""The backward pass for a learned scale: the input's gradient and the scale's, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 1024


@triton.jit
def scale_gradient_kernel(
    gradient_pointer: tl.tensor,
    x_pointer: tl.tensor,
    result_pointer: tl.tensor,
    sums_pointer: tl.tensor,
    qparams_pointer: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    run: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    PER_TENSOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offset < count
    qparams = qparams_pointer if PER_TENSOR else qparams_pointer + 3 * (offset // run % channels)
    scale, lowest, highest = tl.load(qparams), tl.load(qparams + 1), tl.load(qparams + 2)
    gradient = tl.load(gradient_pointer + offset, mask=inside, other=0.0)
    x = tl.load(x_pointer + offset, mask=inside, other=0.0).to(tl.float32)

    clamped = tl.where(x < low, low, tl.where(x > high, high, x))
    rounds = tl.abs(clamped) < tl.where(scale == 0, 0.0, float("inf"))
    clamped = tl.where(rounds, clamped, 0.0)
    steps = tl.div_rn(clamped, tl.where(scale == 0, 1.0, scale))
    magnitude = tl.floor(tl.abs(steps) + 0.49999997)
    level = tl.where(steps < 0, -magnitude, magnitude)
    kept = tl.minimum(tl.maximum(level, lowest), highest)
    passes = (x > low) & (x < high) & (~rounds | (kept == level))
    slope = tl.where(rounds, kept * scale - tl.where(kept == level, clamped, 0.0), 0.0)

    wide = gradient.to(tl.float32)
    tl.store(result_pointer + offset, tl.where(passes, wide, 0.0).to(gradient.dtype), mask=inside)
    # Summed afterwards and not by atomics, so that a run can be repeated.
    tl.store(sums_pointer + tl.program_id(0), tl.sum(wide * slope))


def launch_scale_gradient(
    gradient: Tensor, x: Tensor, result: Tensor, qparams: Tensor, run: int, low: float, high: float
) -> Tensor:
    """Fill the flat `result`, and return the gradient of the logarithm of the scales."""
    sums = torch.empty(triton.cdiv(len(x), BLOCK_SIZE), dtype=torch.float32, device=x.device)
    scale_gradient_kernel[(len(sums),)](
        *(gradient, x, result, sums, qparams, len(x), len(qparams), run, low, high),
        PER_TENSOR=len(qparams) == 1,
        BLOCK=BLOCK_SIZE,
    )
    return sums.sum()
