"""Kernels walk memory in order, so contiguous and channels-last tensors need no copy."""

import torch
from torch import Tensor


def flat(x: Tensor) -> Tensor:
    """A dense tensor's elements, in memory order."""
    return x.detach().as_strided((x.numel(),), (1,))


def elementwise_buffers(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor, Tensor, int]:
    """`x` without gaps, a result and a mask in the same layout, and the length of a run.

    A run is a stretch of memory that belongs to one channel.
    """
    result = torch.empty_like(x)
    if result.stride() != x.stride():
        x = torch.empty_like(x).copy_(x)
    run = x.numel() if axis is None or x.shape[axis] == 1 else x.stride(axis)
    return x, result, torch.empty_like(result, dtype=torch.bool), run
