"""Layer norm over the last axis, observed and fake-quantized before it is written."""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import fake_quantized, observe
from qat_triton_kernels.sizes import cdiv, next_power_of_2

TILE, WIDEST_ROW = 1024, 4096


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["min_max", "qparams"])
def layer_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    qparams: tl.tensor,
    min_max: tl.tensor,
    result: tl.tensor,
    passes: tl.tensor,
    means: tl.tensor,
    inverse_deviations: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * SHAPE[0] + tl.arange(0, SHAPE[0])
    j = tl.arange(0, SHAPE[1])[None, :]
    offset, inside = row[:, None] * WIDTH + j, (row[:, None] < rows) & (j < WIDTH)
    y = tl.load(x + offset, inside, other=0.0)
    mean = tl.sum(y, 1) / WIDTH
    y = tl.where(inside, y - mean[:, None], 0.0)
    inverse = tl.rsqrt(tl.sum(y * y, 1) / WIDTH + eps)
    tl.store(means + row, mean, row < rows)
    tl.store(inverse_deviations + row, inverse, row < rows)
    y *= inverse[:, None]
    if weight is not None:
        y *= tl.load(weight + j, j < WIDTH, other=0.0)
    if bias is not None:
        y += tl.load(bias + j, j < WIDTH, other=0.0)
    found = fake_quantized(y, tl.load(qparams), tl.load(qparams + 1), tl.load(qparams + 2))
    tl.store(result + offset, found[0], inside)
    tl.store(passes + offset, (tl.abs(y) < float("inf")) & found[1], inside)
    observe(min_max, y, inside)


def launch_layer_norm(x: Tensor, tensors: tuple[Tensor | None, ...], eps: float) -> None:
    """`x` is contiguous. `tensors` are the kernel's other pointers, in its order."""
    width = x.shape[-1]
    rows, block = x.numel() // width, next_power_of_2(width)
    shape = max(1, TILE // block), block
    layer_norm_kernel[(cdiv(rows, shape[0]),)](
        x, *tensors, rows, eps, width, shape, num_warps=max(4, block // 256)
    )
