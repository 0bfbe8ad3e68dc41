"""The table of ranges: taking in a batch, and turning rows of (min, max, count) into qparams.

Both give the bits that PyTorch's ops give, so nothing is contracted into a multiply-add.
"""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import nearest
from qat_triton_kernels.sizes import cdiv

BLOCK_SIZE = 128  # no two threads hold one row, so none reads what another writes


@triton.jit(do_not_specialize=["rows"])
def advance_kernel(
    table: tl.tensor,
    windows: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    FROZEN: tl.constexpr,
    FIRST_WINDOW: tl.constexpr,
    LONGEST_WINDOW: tl.constexpr,
    MOST_GROWTH: tl.constexpr,
    SLACK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `qat.quantizers.windows.advance`, for the rows whose batch is finite."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own, window, inside = table + 3 * row, windows + 3 * row, row < rows
    low, high = tl.load(batch + 2 * row, inside), tl.load(batch + 2 * row + 1, inside)
    count, due = tl.load(own + 2, inside, other=0.0), tl.load(window + 2, inside, other=0.0)
    usable = inside & (tl.abs(low) < float("inf")) & (tl.abs(high) < float("inf"))
    if FROZEN:
        usable &= count == 0
    is_known, is_open = count > 0, due > 0
    due = tl.where(is_open, due, tl.where(is_known, count + LONGEST_WINDOW, FIRST_WINDOW))
    reach = tl.maximum(tl.abs(tl.load(own, inside)), tl.abs(tl.load(own + 1, inside))) * MOST_GROWTH
    reach = tl.where((due > FIRST_WINDOW) & (reach > 0), reach, float("inf"))
    count += 1
    closes = count >= due
    for end in tl.static_range(2):
        sign = 2.0 * end - 1  # so that each end grows upwards
        new = tl.minimum(tl.maximum(sign * (high if end else low), -reach), reach)
        grown = tl.where(is_known, tl.maximum(sign * tl.load(own + end, inside), new), new)
        seen = tl.where(is_open, tl.maximum(sign * tl.load(window + end, inside), new), new)
        shrinks = closes & (tl.abs(seen - grown) > tl.abs(grown) * SLACK)
        tl.store(own + end, sign * tl.where(shrinks, seen, grown), usable)
        tl.store(window + end, sign * tl.where(closes, new, seen), usable)
    tl.store(own + 2, count, usable)
    tl.store(window + 2, tl.where(closes, count + tl.minimum(count, LONGEST_WINDOW), due), usable)


@triton.jit(do_not_specialize=["rows"])
def qparams_kernel(
    table: tl.tensor,
    qparams: tl.tensor,
    rows: tl.tensor,
    SCHEME: tl.constexpr,
    FLOOR: tl.constexpr,
    POWERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """SCHEME is the name of a `QScheme`. POWERS are the least and most bits of a fraction."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < rows
    low = tl.load(table + 3 * row, inside, other=0.0)
    high = tl.load(table + 3 * row + 1, inside, other=0.0)
    max_abs = tl.maximum(tl.abs(low), tl.abs(high))
    if SCHEME == "INT8_BALANCED":
        low, high = -max_abs, max_abs
    if SCHEME == "INT8_SYMMETRIC":
        scale, lowest, highest = tl.maximum(max_abs * (1 / 127), FLOOR), -128.0, 127.0
    elif SCHEME == "INT16":
        scale, lowest, highest = tl.maximum(max_abs * (1 / 32767), FLOOR), -32768.0, 32767.0
    elif SCHEME == "INT16_POWER":
        scale, lowest, highest = tl.full((BLOCK,), 2.0 ** -POWERS[0], tl.float32), -32768.0, 32767.0
        for bits in tl.static_range(POWERS[0] + 1, POWERS[1] + 1):
            scale = tl.where(max_abs <= 2.0 ** (15 - bits), 2.0**-bits, scale)
    else:
        low, high = tl.minimum(low, 0.0), tl.maximum(high, 0.0)
        half = tl.maximum(high * 0.5 - low * 0.5, FLOOR * 255 / 2)
        zero_point = nearest(-128 - tl.div_rn(low * 0.5, half) * 255)
        scale = tl.maximum(half * (2 / 255), FLOOR)
        lowest, highest = -128 - zero_point, 127 - zero_point
    is_known = tl.load(table + 3 * row + 2, inside, other=0.0) > 0
    tl.store(qparams + 3 * row, tl.where(is_known, scale, 0.0), inside)
    tl.store(qparams + 3 * row + 1, tl.where(is_known, lowest, 0.0), inside)
    tl.store(qparams + 3 * row + 2, tl.where(is_known, highest, 0.0), inside)


def launch_advance(
    table: Tensor, windows: Tensor, batch: Tensor, is_frozen: bool, constants: tuple[float, ...]
) -> None:
    rows = table.shape[0]
    arguments = table, windows, batch, rows, is_frozen, *constants, BLOCK_SIZE
    advance_kernel[(cdiv(rows, BLOCK_SIZE),)](*arguments, num_warps=2, enable_fp_fusion=False)


def launch_qparams(table: Tensor, scheme: str, floor: float, powers: tuple[int, int]) -> Tensor:
    rows, qparams = table.shape[0], table.new_empty(table.shape)
    qparams_kernel[(cdiv(rows, BLOCK_SIZE),)](
        table, qparams, rows, scheme, floor, powers, BLOCK_SIZE, enable_fp_fusion=False
    )
    return qparams
