"""Kernels walk memory in order, so contiguous and channels-last tensors need no copy."""

import ctypes
import functools
import mmap
import sys

import numpy as np
import torch
from torch import Tensor

from qat.torch_compat.fsdp import to_numpy

# From this size glibc maps fresh memory for every allocation, and faults cost more than a kernel.
_ALWAYS_FRESH_BYTES = 32 << 20


def prefer_huge_pages(empty: Tensor) -> None:
    """Ask for fewer, larger page faults in a CPU tensor that has not been written yet."""
    if sys.platform == "linux" and empty.nbytes >= _ALWAYS_FRESH_BYTES:
        start = empty.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        span = ctypes.c_void_p(start), ctypes.c_size_t(empty.nbytes)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


def flat_array(x: Tensor) -> np.ndarray:
    """A dense CPU tensor's elements in memory order, as a NumPy view."""
    return to_numpy(x).ravel("K")


def laid_out_as(like: Tensor, x: Tensor) -> Tensor:
    own, other = x.stride(), like.stride()
    if own == other or all(n == 1 or a == b for n, a, b in zip(x.shape, own, other, strict=True)):
        return x
    return torch.empty_like(like, dtype=x.dtype).copy_(x)


def elementwise_buffers(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor, Tensor, int]:
    """`x` without gaps, a result and a mask in the same layout, and the length of a run.

    A run is a stretch of memory that belongs to one channel.
    """
    result = torch.empty_like(x)
    x = laid_out_as(result, x)
    run = x.numel() if axis is None or x.shape[axis] == 1 else x.stride(axis)
    return x, result, torch.empty_like(result, dtype=torch.bool), run


def placeholder(like: Tensor) -> Tensor:
    """A tensor that takes no memory. A read that comes before its values finds NaN."""
    if like.is_cpu or like.numel() < 2:  # which could be written to
        return like.new_full((), torch.nan).expand(like.shape).detach()
    return _nan(like.device, like.dtype, torch.is_inference_mode_enabled()).expand(like.shape).data


@functools.cache
def _nan(device: torch.device, dtype: torch.dtype, is_inference: bool) -> Tensor:
    """Kept, since filling it is a launch."""
    with torch.inference_mode(is_inference):
        return torch.full((), torch.nan, dtype=dtype, device=device)
