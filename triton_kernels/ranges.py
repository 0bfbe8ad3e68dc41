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


@triton.jit
def _covering(low: tl.tensor, high: tl.tensor, scheme: tl.tuple) -> tuple[tl.tensor, ...]:
    """`scheme` is as `qat.kernels.gpu.training.scheme_terms` returns it."""
    floor, is_balanced, greatest, reciprocal, least_bits, most_bits = scheme
    max_abs = tl.maximum(tl.abs(low), tl.abs(high))
    symmetric = tl.maximum(max_abs * reciprocal, floor)
    for bits in tl.static_range(1, 16):
        fits = (bits > least_bits) & (bits <= most_bits) & (max_abs <= 2.0 ** (15 - bits))
        symmetric = tl.where(fits | (bits == least_bits), 2.0**-bits, symmetric)

    low = tl.where(is_balanced > 0, -max_abs, tl.minimum(low, 0.0))
    high = tl.where(is_balanced > 0, max_abs, tl.maximum(high, 0.0))
    half = tl.maximum(high * 0.5 - low * 0.5, floor * 127.5)
    zero_point = nearest(-128 - tl.div_rn(low * 0.5, half) * 255)
    return (
        tl.where(greatest > 0, symmetric, tl.maximum(half * (2 / 255), floor)),
        tl.where(greatest > 0, -1 - greatest, -128 - zero_point),
        tl.where(greatest > 0, greatest, 127 - zero_point),
    )


@triton.jit(do_not_specialize=["rows"])
def qparams_kernel(
    table: tl.tensor, qparams: tl.tensor, rows: tl.tensor, scheme: tl.tuple, BLOCK: tl.constexpr
) -> None:
    """For every row of the table, by one scheme."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own, inside = table + 3 * row, row < rows
    found = _covering(tl.load(own, inside, other=0.0), tl.load(own + 1, inside, other=0.0), scheme)
    is_known = tl.load(own + 2, inside, other=0.0) > 0
    for column in tl.static_range(3):
        tl.store(qparams + 3 * row + column, tl.where(is_known, found[column], 0.0), inside)


@triton.jit(do_not_specialize=["count", "most_members", "blank_count"])
def opening_kernel(
    table: tl.tensor,
    terms: tl.tensor,
    members: tl.tensor,
    qparams: tl.tensor,
    blanks: tl.tensor,
    count: tl.tensor,
    most_members: tl.tensor,
    blank_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The qparams of `count` tensors, and rows of (min, max) that cover nothing yet.

    A tensor's `terms` are its scheme's six, its headroom, and the qparams that it has if its
    ranges are unknown. Its `members` are the rows of those ranges, filled up with -1.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(blanks + 2 * index, float("inf"), index < blank_count)
    tl.store(blanks + 2 * index + 1, -float("inf"), index < blank_count)

    inside, index = index < count, tl.minimum(index, count - 1)
    low = tl.full((BLOCK,), float("inf"), tl.float32)
    high, batches = -low, tl.zeros((BLOCK,), tl.float32)
    for member in range(most_members):
        row = tl.load(members + index * most_members + member)
        low = tl.minimum(low, tl.load(table + 3 * row, row >= 0, other=float("inf")))
        high = tl.maximum(high, tl.load(table + 3 * row + 1, row >= 0, other=-float("inf")))
        batches = tl.maximum(batches, tl.load(table + 3 * row + 2, row >= 0, other=0.0))

    own, is_known = terms + 10 * index, batches > 0
    scheme = (
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2),
        tl.load(own + 3),
        tl.load(own + 4),
        tl.load(own + 5),
    )
    headroom = tl.load(own + 6)
    low, high = tl.where(is_known, low, 0.0) * headroom, tl.where(is_known, high, 0.0) * headroom
    found = _covering(low, high, scheme)
    for column in tl.static_range(3):
        value = tl.where(is_known, found[column], tl.load(own + 7 + column))
        tl.store(qparams + 3 * index + column, value, inside)


def launch_advance(
    table: Tensor, windows: Tensor, batch: Tensor, is_frozen: bool, constants: tuple[float, ...]
) -> None:
    rows = table.shape[0]
    arguments = table, windows, batch, rows, is_frozen, *constants, BLOCK_SIZE
    advance_kernel[(cdiv(rows, BLOCK_SIZE),)](*arguments, num_warps=2, enable_fp_fusion=False)


def launch_qparams(table: Tensor, scheme: tuple[float, ...]) -> Tensor:
    rows, qparams = table.shape[0], table.new_empty(table.shape)
    qparams_kernel[(cdiv(rows, BLOCK_SIZE),)](
        table, qparams, rows, scheme, BLOCK_SIZE, enable_fp_fusion=False
    )
    return qparams


def launch_opening(
    table: Tensor, terms: Tensor, members: Tensor, blank_count: int
) -> tuple[Tensor, Tensor]:
    count, most_members = members.shape
    found = table.new_empty(count, 3), table.new_empty(blank_count, 2)
    sizes = count, most_members, blank_count
    opening_kernel[(cdiv(max(count, blank_count), 256),)](
        table, terms, members, *found, *sizes, BLOCK=256, num_warps=8, enable_fp_fusion=False
    )
    return found
