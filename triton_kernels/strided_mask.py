"""`mask_gradient` for a gradient that lies otherwise than its mask, as those of attention do."""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.sizes import cdiv, next_power_of_2

MOST_AXES = 4
TILE, MOST_COLUMNS = 2048, 64


@triton.jit
def strided_mask_kernel(
    gradient_pointer: tl.tensor,
    passes_pointer: tl.tensor,
    result_pointer: tl.tensor,
    rows: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    columns: tl.tensor,
    stride_0: tl.tensor,
    stride_1: tl.tensor,
    stride_2: tl.tensor,
    stride_3: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The mask and the result are [rows, columns]. The gradient's first three axes are the rows."""
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    outer = row // size_2
    start = outer // size_1 * stride_0 + outer % size_1 * stride_1 + row % size_2 * stride_2
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    offset = row[:, None] * columns + column[None, :]
    gradient = tl.load(gradient_pointer + (start[:, None] + column[None, :] * stride_3), inside)
    passes = tl.load(passes_pointer + offset, mask=inside)
    tl.store(result_pointer + offset, tl.where(passes, gradient, tl.zeros_like(gradient)), inside)


def launch_strided_mask(gradient: Tensor, passes: Tensor, result: Tensor) -> None:
    """Fill `result`, which lies as the dense `passes`. They have up to `MOST_AXES` axes."""
    axes = zip(passes.stride(), passes.shape, gradient.stride(), strict=True)
    ordered = sorted((axis for axis in axes if axis[1] != 1), reverse=True)
    _, sizes, strides = zip(*[(0, 1, 0)] * (MOST_AXES - len(ordered)), *ordered, strict=True)
    rows, columns = sizes[0] * sizes[1] * sizes[2], min(MOST_COLUMNS, next_power_of_2(sizes[3]))
    strided_mask_kernel[(cdiv(rows, TILE // columns) * cdiv(sizes[3], columns),)](
        gradient, passes, result, rows, *sizes[1:], *strides, TILE // columns, columns
    )
