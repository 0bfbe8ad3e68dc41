"""The straight-through backward pass: zero the gradient wherever the forward pass clamped."""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import block_offsets
from qat_triton_kernels.sizes import cdiv

BLOCK_SIZE = 2048


@triton.jit
def mask_gradient_kernel(
    gradient_pointer: tl.tensor,
    passes_pointer: tl.tensor,
    result_pointer: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offset = block_offsets(tl.program_id(0), gradient_pointer, BLOCK)
    inside = offset < count
    gradient = tl.load(gradient_pointer + offset, mask=inside)
    passes = tl.load(passes_pointer + offset, mask=inside)
    tl.store(result_pointer + offset, tl.where(passes, gradient, tl.zeros_like(gradient)), inside)


def launch_mask_gradient(gradient: Tensor, passes: Tensor, result: Tensor) -> None:
    """Fill `result`. All three are dense, and lie alike in memory."""
    count = gradient.numel()
    mask_gradient_kernel[(cdiv(count, BLOCK_SIZE),)](gradient, passes, result, count, BLOCK_SIZE)
