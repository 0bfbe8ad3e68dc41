"""What the recurrent kernels share.

A program takes ROWS rows of the batch through the whole sequence, so programs never meet and there
is one launch. Products go through global memory, which stays in cache, between barriers.
"""

from typing import Any

import torch
import triton
import triton.language as tl

ROWS = 16  # the least that tl.dot takes


def settings(batch: int, size: int) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and the launch options."""
    # Three TF32 products have float32's accuracy on NVIDIA's tensor cores.
    precision = "ieee" if torch.version.hip else "tf32x3"
    block = max(16, triton.next_power_of_2(size))
    options = {"ROWS": ROWS, "BLOCK": block, "PRECISION": precision, "num_warps": 8}
    return (triton.cdiv(batch, ROWS),), options


@triton.jit
def multiply(
    out_rows: tl.tensor,
    a_rows: tl.tensor,
    present: tl.tensor,
    weights: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """out = a @ weights, which are [K, N], or [N, K] if TRANSPOSED. Rows are [ROWS, 1] pointers."""
    tl.debug_barrier()
    for first_column in range(0, N, 128):
        n = first_column + tl.arange(0, 128)[None, :]
        total = tl.zeros((present.shape[0], 128), tl.float32)
        for first in tl.range(0, K, 32, num_stages=2):  # with three, sm_80 spills registers
            k = first + tl.arange(0, 32)
            a = tl.load(a_rows + k[None, :], present & (k[None, :] < K), other=0.0)
            offset = n * K + k[:, None] if TRANSPOSED else k[:, None] * N + n
            tile = tl.load(weights + offset, (k[:, None] < K) & (n < N), other=0.0)
            total = tl.dot(a, tile, total, input_precision=PRECISION)
        tl.store(out_rows + n, total, present & (n < N))
    tl.debug_barrier()


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """By comparisons, which keep NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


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
