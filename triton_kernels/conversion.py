"""From float to integers and back, directly or through a table. All tensors lie alike in memory."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import block_offsets, clamp, nearest
from qat_triton_kernels.sizes import cdiv

BLOCK_SIZE = 2048


@triton.jit
def raw_values(
    pointers: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Integers as they are, or floats quantized to int32. Outside, it gives the zero point."""
    if pointers.dtype.element_ty == tl.float32:
        steps = tl.div_rn(tl.load(pointers, inside, other=0.0), scale)
        zero = tl.full((), 0, tl.int32) + zero_point
        lowest = (-(1 << (BITS - 1)) - zero).to(tl.float32)
        highest = ((1 << (BITS - 1)) - 1 - zero).to(tl.float32)
        return nearest(clamp(steps, lowest, highest)).to(tl.int32) + zero
    else:
        return tl.load(pointers, inside, other=zero_point)


@triton.jit
def store_raw_values(
    pointers: tl.tensor, raw: tl.tensor, inside: tl.tensor, scale: tl.tensor, zero_point: tl.tensor
) -> None:
    """As they are, or dequantized if the pointers are to floats."""
    if pointers.dtype.element_ty == tl.float32:
        tl.store(pointers, (raw.to(tl.int32) - zero_point).to(tl.float32) * scale, inside)
    else:
        tl.store(pointers, raw, inside)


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


@triton.jit(do_not_specialize=["first_zero", "second_zero"])
def look_up_kernel(
    table: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    first_stride: tl.tensor,
    first_scale: tl.tensor,
    first_zero: tl.tensor,
    second_scale: tl.tensor,
    second_zero: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `width`, `first` has gaps: runs of that many elements are `first_stride` apart."""
    offset = block_offsets(tl.program_id(0), result, BLOCK)
    inside = offset < count
    place = offset if width is None else offset // width * first_stride + offset % width
    index = raw_values(first + place, inside, first_scale, first_zero, BITS).to(tl.int32)
    index += 1 << (BITS - 1)
    if second is not None:
        column = raw_values(second + offset, inside, second_scale, second_zero, BITS)
        index = 256 * index + column.to(tl.int32) + 128
    # The mask keeps even NaN inside the table.
    entries: tl.constexpr = 256 if second is None and BITS == 8 else 65536
    tl.store(result + offset, tl.load(table + (index & (entries - 1))), inside)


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


def launch_look_up(
    table: Tensor,
    operands: Sequence[Tensor],
    result: Tensor,
    qparams: Sequence[tuple[float, int]],
    bits: int,
    runs: tuple[int, int] | None,
) -> None:
    """One or two operands, each with its scale and zero point. `runs` are of the first."""
    count, second = result.numel(), operands[1] if len(operands) > 1 else None
    look_up_kernel[(cdiv(count, BLOCK_SIZE),)](
        *(table, operands[0], second, result, count, *(runs or (None, None))),
        *(*qparams[0], *qparams[-1], bits, BLOCK_SIZE),
    )
