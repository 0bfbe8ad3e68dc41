"""From float to integers and back, directly or through a table. All tensors lie alike in memory."""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import block_offsets, clamp, nearest
from qat_triton_kernels.sizes import cdiv

BLOCK_SIZE = 2048


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    zero_point: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offset = block_offsets(tl.program_id(0), x, BLOCK)
    steps = tl.div_rn(tl.load(x + offset, offset < count, other=0.0), scale)
    level = nearest(clamp(steps, lowest, highest)) + zero_point
    tl.store(result + offset, level.to(tl.int32), offset < count)


@triton.jit
def dequantize_kernel(
    integers: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offset = block_offsets(tl.program_id(0), result, BLOCK)
    level = tl.load(integers + offset, offset < count, other=0).to(tl.float32) - zero_point
    tl.store(result + offset, level * scale, offset < count)


@triton.jit
def look_up_kernel(
    table: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offset = block_offsets(tl.program_id(0), result, BLOCK)
    row = tl.load(first + offset, offset < count, other=0).to(tl.int32) + 128
    column = tl.load(second + offset, offset < count, other=0).to(tl.int32) + 128
    entry = tl.load(table + ((256 * row + column) & (entries - 1)))
    tl.store(result + offset, entry, offset < count)


def launch_quantize(
    x: Tensor, result: Tensor, qparams: tuple[float, float, float], zero_point: int
) -> None:
    count = x.numel()
    quantize_kernel[(cdiv(count, BLOCK_SIZE),)](
        x, result, count, *qparams, float(zero_point), BLOCK_SIZE
    )


def launch_dequantize(integers: Tensor, result: Tensor, scale: float, zero_point: int) -> None:
    count = integers.numel()
    dequantize_kernel[(cdiv(count, BLOCK_SIZE),)](
        integers, result, count, float(scale), float(zero_point), BLOCK_SIZE
    )


def launch_look_up(table: Tensor, first: Tensor, second: Tensor, result: Tensor) -> None:
    count = result.numel()
    look_up_kernel[(cdiv(count, BLOCK_SIZE),)](
        table, first, second, result, count, table.numel(), BLOCK_SIZE
    )
