"""A product of two integer tensors with its rescaling, which is one kernel on a GPU."""

import functools

import torch
from torch import Tensor

from qat.kernels.fast_paths import on_gpu
from qat.kernels.integer import Rescaling, Rounding
from qat.kernels.products import matrix_product
from qat.numerics.resident import resident


def rescaled_product(
    a: Tensor, a_zero: int, b: Tensor, b_zero: int, rescaling: Rescaling, shape: tuple[int, ...]
) -> Tensor:
    """`rescaling` has one multiplier, and `shape` is the result's."""
    if on_gpu(a) and a.dtype == b.dtype and a.numel() and b.numel():
        from qat_triton_kernels import batch_matmul  # here, because Triton is slow to import

        fits = a.shape[-1] <= batch_matmul.MOST_TERMS and len(shape) <= batch_matmul.BATCH_AXES + 2
        if fits and rescaling.rounding is not Rounding.TIES_UP:
            result = a.new_empty(shape, dtype=rescaling.dtype)
            ends = (a_zero, b_zero, rescaling.zero_point), rescaling.limits
            terms = resident(rescaling.multipliers, a.device), resident(rescaling.terms, a.device)
            with torch.cuda.device_of(a):
                batch_matmul.launch_batch_matmul(
                    a, b, result, *ends, (*terms, int(rescaling.rounding)), _has_int8(a.device)
                )
            return result
    return rescaling(matrix_product(a, a_zero, b, b_zero))


@functools.cache
def _has_int8(device: torch.device) -> bool:
    """Whether its tensor cores take that type."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
