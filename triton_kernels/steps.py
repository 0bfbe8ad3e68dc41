"""What the recurrent kernels share.

A program takes one row of the batch through the whole sequence, so programs never meet and there
is one launch. Products go through global memory, which stays in cache, between barriers.

Every program then reads all the weights at every step. Where those are too many, a kernel is
launched for each step instead, and the BLAS library spreads its product over the whole device.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import clamp
from qat_triton_kernels.sizes import cdiv, next_power_of_2

WARPS = 8
# What one multiprocessor can read from the cache in about the time that Python takes for a step.
MOST_BYTES_A_STEP = 3 * 2**20


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """One for the interpreter."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1


def settings(weights: Tensor, batch: int, size: int) -> dict[str, Any]:
    """The launch options. With WHOLE, one launch takes all the steps."""
    read = weights.nbytes * cdiv(batch, multiprocessors(weights.device))
    block = max(16, next_power_of_2(size))
    return {"WHOLE": read <= MOST_BYTES_A_STEP, "BLOCK": block, "num_warps": WARPS}


def unless_empty(x: Tensor) -> Tensor | None:
    return x if x.numel() else None


@triton.jit
def is_active(actives: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.full((), 1, tl.int1) if actives is None else tl.load(actives + row) != 0


@triton.jit
def multiply_row(
    out: tl.tensor,
    a: tl.tensor,
    zero_point: tl.tensor,
    weights: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """out = (a - zero_point) @ weights, which are [K, N] with rows that are STRIDE apart."""
    # 32 weights a thread are on their way from the cache at once. With at least 8 sums for each
    # column, an int32 holds the products of an int16 row of 2,048.
    COLUMNS: tl.constexpr = 1024 if N > 512 else 512 if N > 256 else 256 if N > 128 else 128
    DEPTH: tl.constexpr = 8192 // COLUMNS
    dtype: tl.constexpr = tl.float32 if out.dtype.element_ty == tl.float32 else tl.int32
    tl.debug_barrier()
    for first_column in range(0, N, COLUMNS):
        n = first_column + tl.arange(0, COLUMNS)
        totals = tl.zeros((DEPTH, COLUMNS), dtype)
        for first in range(0, K, DEPTH):
            k = first + tl.arange(0, DEPTH)[:, None]
            tile = tl.load(weights + k * STRIDE + n[None, :], (k < K) & (n[None, :] < N), other=0)
            totals += (tl.load(a + k, k < K, other=0).to(dtype) - zero_point) * tile.to(dtype)
        tl.store(out + n, tl.sum(totals.to(out.dtype.element_ty), 0), n < N)
    tl.debug_barrier()


@triton.jit
def saturate(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return clamp(x, -limit, limit)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def rounded(x: tl.tensor, qparams: tl.tensor) -> tl.tensor:
    scale = tl.load(qparams)
    level = tl.floor(x * (1 / tl.where(scale > 0, scale, 1.0)) + 0.5)
    return clamp(tl.where(scale > 0, level * scale, x), tl.load(qparams + 1), tl.load(qparams + 2))


@triton.jit
def clamped(x: tl.tensor, qparams: tl.tensor) -> tl.tensor:
    return (x < tl.load(qparams + 1)) | (x > tl.load(qparams + 2))
