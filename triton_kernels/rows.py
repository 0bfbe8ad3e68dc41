"""Steps of int32 arithmetic on rows, unrolled into one kernel that keeps all in registers.

`qat.kernels.expressions` says what each step does. A value for each row is a column, which Triton
broadcasts.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.sizes import cdiv, next_power_of_2

BLOCK_SIZE = 1024
NUMBERS_PER_STEP = tl.constexpr(6)


@triton.constexpr_function
def _count(steps: str) -> int:
    return len(steps.splitlines())


@triton.constexpr_function
def _field(steps: str, index: int, place: int) -> int | str:
    word = steps.splitlines()[index].split()[place]
    return int(word) if place else word


@triton.jit
def _high_multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return ((a.to(tl.int64) * b.to(tl.int64) + 2**30) >> 31).to(tl.int32)


@triton.jit
def _step(
    CODE: tl.constexpr,
    a: tl.tensor,
    b: tl.tensor,
    own: tl.tensor,
    numbers: tl.tensor,
    tables: tl.tensor,
    column: tl.tensor,
    in_row: tl.tensor,
) -> tl.tensor:
    """`own` points at the step's numbers. Beyond the matrix, operands may hold anything."""
    if CODE == "NUMBER":
        result = tl.load(own)
    elif CODE == "VECTOR":
        result = tl.load(numbers + tl.load(own) + column, in_row, other=0)
    elif CODE == "SPREAD":
        result = a
    elif CODE == "ROW_SUM":
        result = tl.sum(tl.where(in_row, a, 0), 1, keep_dims=True)
    elif CODE == "ROW_MAX":
        result = tl.max(tl.where(in_row, a, tl.full((), -(2**31), tl.int32)), 1, keep_dims=True)
    elif CODE == "ADD":
        result = a + b
    elif CODE == "SUBTRACT":
        result = a - b
    elif CODE == "MULTIPLY":
        result = a * b
    elif CODE == "HIGH_MULTIPLY":
        result = _high_multiply(a, b)
    elif CODE == "FLOOR_DIVIDE":  # Triton's own rounds toward zero
        divisor = tl.where(b == 0, 1, b)
        result = a // divisor - ((a % divisor != 0) & ((a < 0) != (divisor < 0))).to(tl.int32)
    elif CODE == "SHIFT_RIGHT":
        result = a >> (b & 31)
    elif CODE == "MAXIMUM":
        result = tl.maximum(a, b)
    elif CODE == "BIT_LENGTH":
        result = (a.to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1022
    elif CODE == "LOOK_UP":
        result = tl.load(tables + tl.load(own + 2) + ((a - tl.load(own)) & tl.load(own + 1)))
    else:
        tl.static_assert(CODE == "CLAMP" or CODE == "RESCALE")
        if CODE == "RESCALE":
            x, right = _high_multiply(a << tl.load(own + 4), tl.load(own + 3)), tl.load(own + 5)
            mask = (2**31 - 1) >> (31 - right)
            a = (x >> right) + ((x & mask) > (mask >> 1) - (x >> 31)).to(tl.int32)
        result = tl.minimum(tl.maximum(a, tl.load(own)), tl.load(own + 1)) + tl.load(own + 2)
    return result


@triton.jit(do_not_specialize=["rows"])
def rows_kernel(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    result: tl.tensor,
    numbers: tl.tensor,
    tables: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inputs, in_row = (first, second, third), column < width
    # Of a value for each row, and of one for each element.
    offsets, masks = (row, row * width + column), (row < rows, (row < rows) & in_row)
    values = (column,)  # which stands for an operand that a step does not have
    for i in tl.static_range(_count(STEPS)):
        if _field(STEPS, i, 0) == "INPUT":
            places = inputs[_field(STEPS, i, 2)] + offsets[_field(STEPS, i, 1)]
            x = tl.load(places, masks[_field(STEPS, i, 1)], other=0)
        else:
            a, b = values[_field(STEPS, i, 2)], values[_field(STEPS, i, 3)]
            own = numbers + NUMBERS_PER_STEP * i
            x = _step(_field(STEPS, i, 0), a, b, own, numbers, tables, column, in_row)
        values = values + (x.to(tl.int32),)  # type: ignore[assignment]  # noqa: RUF005
    tl.store(
        result + offsets[_field(STEPS, -1, 1)], values[_count(STEPS)], masks[_field(STEPS, -1, 1)]
    )


def launch_rows(
    inputs: Sequence[Tensor],
    result: Tensor,
    numbers: Tensor,
    tables: Tensor,
    rows: int,
    width: int,
    steps: str,
) -> None:
    """`steps` are text, since Triton 3.6 cannot index a constant tuple of tuples.

    A line is a step's code, 1 if it has a value for each element, and its two operands' lines.
    """
    padded = next_power_of_2(width)
    height = max(BLOCK_SIZE // padded, 1)
    rows_kernel[(cdiv(rows, height),)](
        *(*inputs, result, numbers, tables, rows, width, steps, height, padded),
        num_warps=min(max(padded // 256, 4), 16),
    )
