"""Add two tensors, and observe and fake-quantize the sum, which is never written."""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import block_offsets, fake_quantized, narrow, observe
from qat_triton_kernels.sizes import cdiv

BLOCK_SIZE = 2048


@triton.jit(do_not_specialize_on_alignment=["min_max", "qparams"])
def rounded_sum_kernel(
    first_pointer: tl.tensor,
    second_pointer: tl.tensor,
    result_pointer: tl.tensor,
    passes_pointer: tl.tensor,
    min_max: tl.tensor,
    qparams: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offset = block_offsets(tl.program_id(0), first_pointer, BLOCK)
    inside = offset < count
    first = tl.load(first_pointer + offset, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(second_pointer + offset, mask=inside, other=0.0).to(tl.float32)
    x = narrow(first + second, result_pointer.dtype.element_ty).to(tl.float32)
    scale, lowest, highest = tl.load(qparams), tl.load(qparams + 1), tl.load(qparams + 2)
    result, in_range = fake_quantized(x, scale, lowest, highest)
    tl.store(result_pointer + offset, narrow(result, result_pointer.dtype.element_ty), mask=inside)
    tl.store(passes_pointer + offset, (tl.abs(x) < float("inf")) & in_range, mask=inside)
    observe(min_max, x, inside)


def launch_rounded_sum(
    first: Tensor, second: Tensor, result: Tensor, passes: Tensor, min_max: Tensor, qparams: Tensor
) -> None:
    """Fill `result` and `passes`, and widen `min_max`. The first four lie alike, with no gaps."""
    count = first.numel()
    tensors = first, second, result, passes, min_max, qparams
    rounded_sum_kernel[(cdiv(count, BLOCK_SIZE),)](*tensors, count, BLOCK_SIZE)
