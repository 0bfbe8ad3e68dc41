"""What comes before and after a recurrent layer's steps: where values saturate, and their ranges.

`qat.ops.recurrent.simulation` has the plain code.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import block_offsets, clamp, observe
from qat_triton_kernels.sizes import cdiv

BLOCK_SIZE = 1024


@triton.jit
def _store_bounds(out: tl.tensor, qparams: tl.tensor, clip: tl.tensor) -> tl.tensor:
    scale = tl.zeros((), tl.float32)
    low, high = scale - clip, scale + clip
    if qparams is not None:
        scale = tl.load(qparams)
        low = tl.where(scale == 0, low, tl.maximum(tl.load(qparams + 1) * scale, low))
        high = tl.where(scale == 0, high, tl.minimum(tl.load(qparams + 2) * scale, high))
    tl.store(out, scale)
    tl.store(out + 1, low)
    tl.store(out + 2, high)
    return scale


@triton.jit(do_not_specialize_on_alignment=["hidden", "cell", "unprojected"])
def bounds_kernel(
    out: tl.tensor,
    hidden: tl.tensor,
    cell: tl.tensor,
    unprojected: tl.tensor,
    clips: tl.tuple,
    limits: tl.tuple,
) -> None:
    """Three rows of (scale, low, high), and from entry 12 the six limits."""
    limit, recurrent_limit, stepwise_scale, stepwise_limit = limits
    _store_bounds(out, hidden, clips[0])
    is_stepwise = _store_bounds(out + 3, cell, clips[1]) > stepwise_scale
    _store_bounds(out + 6, unprojected, float("inf"))
    j = tl.arange(0, 8)
    found = tl.where(is_stepwise, stepwise_limit, tl.where(j == 4, recurrent_limit, limit))
    tl.store(out + 12 + j, found, j < 6)


@triton.jit(do_not_specialize_on_alignment=["min_max"])
def observe_kernel(x: tl.tensor, min_max: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offset = block_offsets(tl.program_id(0), x, BLOCK)
    observe(min_max, tl.load(x + offset, offset < count, other=0.0), offset < count)


@triton.jit
def _greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize_on_alignment=["hidden_range", "cell_range"])
def observe_lstm_kernel(
    ys: tl.tensor,
    initial: tl.tensor,
    cells: tl.tensor,
    forgets: tl.tensor,
    bounds: tl.tensor,
    hidden_range: tl.tensor,
    cell_range: tl.tensor,
    count: tl.tensor,
    per_step: tl.tensor,
    units: tl.tensor,
    forgets_stride: tl.tensor,
    clip: tl.tensor,
    CONSTANTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The cell's range is that of `qat.ops.recurrent.cell_range`, whose CONSTANTS these are."""
    offset = block_offsets(tl.program_id(0), ys, BLOCK)
    inside, is_first = offset < count, offset < per_step
    observe(hidden_range, tl.load(ys + offset, inside, other=0.0), inside)

    earlier = clamp(tl.load(cells + offset - per_step, inside & ~is_first, other=0.0), -clip, clip)
    before = tl.abs(tl.where(is_first, tl.load(initial + offset, is_first, other=0.0), earlier))
    after = tl.abs(clamp(tl.load(cells + offset, inside, other=0.0), -clip, clip))
    kept = tl.load(forgets + offset // units * forgets_stride + offset % units, inside, other=0.0)
    held = tl.minimum(before, tl.load(bounds + 5))
    counts_down = (kept * held - after >= CONSTANTS[1]) & (kept >= CONSTANTS[0])
    rise = after - held
    heading = tl.div_rn(before, tl.maximum(1 - rise, 2.0**-6))
    heading = tl.where((rise >= CONSTANTS[2]) & (before >= CONSTANTS[3]), heading, 0.0)
    reach = clamp(_greater(heading, _greater(before, after)), 0.0, CONSTANTS[4])
    observe(cell_range, _greater(reach, tl.where(counts_down, before, 0.0)), inside)
    observe(cell_range, tl.zeros((1,), tl.float32), tl.full((1,), 1, tl.int1))


def launch_bounds(
    hidden: Tensor,
    cell: Tensor | None,
    unprojected: Tensor | None,
    clips: Sequence[float],
    limits: Sequence[float],
) -> tuple[Tensor, Tensor, Tensor]:
    """The bounds, the limits, and room for a row of (min, max)."""
    out, numbers = hidden.new_empty(22), (tuple(map(float, each)) for each in (clips, limits))
    bounds_kernel[(1,)](out, hidden, cell, unprojected, *numbers, num_warps=1)
    return out[:9].view(3, 3), out[12:18], out[None, 20:]


def launch_observe(x: Tensor, min_max: Tensor) -> None:
    observe_kernel[(cdiv(x.numel(), BLOCK_SIZE),)](x, min_max, x.numel(), BLOCK_SIZE)


def launch_observe_lstm(
    ys: Tensor,
    initial: Tensor,
    cells: Tensor,
    forgets: Tensor,
    bounds: Tensor,
    ranges: Sequence[Tensor],
    clip: float,
    constants: tuple[float, ...],
) -> None:
    """For a layer with no projection. `forgets` may be columns of all the gates."""
    sizes = cells.numel(), initial.numel(), cells.shape[2], forgets.stride(1)
    observe_lstm_kernel[(cdiv(sizes[0], BLOCK_SIZE),)](
        *(ys, initial.contiguous(), cells, forgets, bounds, *ranges, *sizes, float(clip)),
        *(constants, BLOCK_SIZE),
        num_warps=8,
        enable_fp_fusion=False,
    )
