"""The straight-through backward pass: zero the gradient wherever the forward pass clamped."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# 16 elements a thread at four warps, so that even the one-byte mask is loaded 128 bits at a time.
BLOCK_SIZE = 2048


@triton.jit
def mask_gradient_kernel(
    gradient_pointer: tl.tensor,
    passes_pointer: tl.tensor,
    result_pointer: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offset < count
    gradient = tl.load(gradient_pointer + offset, mask=inside)
    passes = tl.load(passes_pointer + offset, mask=inside)
    tl.store(result_pointer + offset, tl.where(passes != 0, gradient, 0), mask=inside)


def launch_mask_gradient(gradient: Tensor, passes: Tensor, result: Tensor) -> None:
    """Fill the flat `result`. Values are only moved, so they travel as integers."""
    bits = torch.int32 if gradient.element_size() == 4 else torch.int16
    mask_gradient_kernel[(triton.cdiv(len(gradient), BLOCK_SIZE),)](
        gradient.view(bits), passes.view(torch.int8), result.view(bits), len(gradient), BLOCK_SIZE
    )
