"""The backward pass for a learned scale: the input's gradient and the scale's, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import clamp, fake_quantized
from qat_triton_kernels.sizes import cdiv

BLOCK_SIZE = 1024


@triton.jit(do_not_specialize_on_alignment=["qparams_pointer"])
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

    clamped = clamp(x, low, high)
    result, in_range = fake_quantized(clamped, scale, lowest, highest)
    passes = (x > low) & (x < high) & in_range
    slope = tl.where(tl.abs(clamped) < float("inf"), result - tl.where(in_range, clamped, 0.0), 0.0)

    wide = gradient.to(tl.float32)
    tl.store(result_pointer + offset, tl.where(passes, wide, 0.0).to(gradient.dtype), mask=inside)
    # Summed afterwards and not by atomics, so that a run can be repeated.
    tl.store(sums_pointer + tl.program_id(0), tl.sum(wide * slope))


def launch_scale_gradient(
    gradient: Tensor, x: Tensor, result: Tensor, qparams: Tensor, run: int, low: float, high: float
) -> Tensor:
    """Fill the dense `result`, and return the gradient of the logarithm of the scales."""
    sums = torch.empty(cdiv(x.numel(), BLOCK_SIZE), dtype=torch.float32, device=x.device)
    scale_gradient_kernel[(len(sums),)](
        *(gradient, x, result, sums, qparams, x.numel(), len(qparams), run, low, high),
        PER_TENSOR=len(qparams) == 1,
        BLOCK=BLOCK_SIZE,
    )
    return sums.sum()
