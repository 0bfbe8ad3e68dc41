"""What the recurrent kernels share.

A program takes some rows of the batch through the whole sequence, so programs never meet and there
is one launch. Products go through global memory, which stays in cache, between barriers.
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
_TILE_ROWS = 16  # the least that tl.dot takes


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """One for the interpreter."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1


def settings(sums: Tensor, size: int) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and the launch options.

    Every program reads all the weights at every step. A program for each row fills the device, but
    from two for each multiprocessor they would only queue for the cache, so rows go in tiles.
    """
    batch, block = sums.shape[1], max(16, next_power_of_2(size))
    rows = _TILE_ROWS if batch > 2 * multiprocessors(sums.device) else 1
    # Three TF32 products have float32's accuracy on NVIDIA's tensor cores.
    precision = "ieee" if torch.version.hip else "tf32x3"
    options = {"ROWS": rows, "BLOCK": block, "PRECISION": precision, "num_warps": WARPS}
    return (cdiv(batch, rows),), options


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
def multiply(
    out: tl.tensor,
    a: tl.tensor,
    present: tl.tensor,
    weights: tl.tensor,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """out = a @ weights, for this program's rows, which start at the two pointers.

    SHAPE is that of the weights. STRIDES are those between rows of `out`, `a` and the weights.
    """
    ROWS: tl.constexpr = present.shape[0]
    K: tl.constexpr = SHAPE[0]
    N: tl.constexpr = SHAPE[1]
    if ROWS == 1:
        multiply_row(out, a, 0, weights, K, N, STRIDES[2])
    else:
        rows = tl.arange(0, ROWS)[:, None]
        tl.debug_barrier()
        for first_column in range(0, N, 128):
            n = first_column + tl.arange(0, 128)[None, :]
            total = tl.zeros((ROWS, 128), tl.float32)
            for first in tl.range(0, K, 32, num_stages=2):  # with three, sm_80 spills registers
                k = first + tl.arange(0, 32)
                inside = present & (k[None, :] < K)
                left = tl.load(a + rows * STRIDES[1] + k[None, :], inside, other=0.0)
                inside_weights = (k[:, None] < K) & (n < N)
                right = tl.load(weights + k[:, None] * STRIDES[2] + n, inside_weights, other=0.0)
                total = tl.dot(left, right, total, input_precision=PRECISION)
            tl.store(out + rows * STRIDES[0] + n, total, present & (n < N))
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
