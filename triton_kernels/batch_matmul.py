"""BATCH_MATMUL of two int8 or two int16 tensors, with its rescaling, on int8 tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.fixed_point import within
from qat_triton_kernels.products import int8_dot
from qat_triton_kernels.rescale import rescaled
from qat_triton_kernels.sizes import cdiv

MOST_TERMS = 2**15  # whose sums an int32 can hold, whatever the zero points
BATCH_AXES = 3


@triton.jit
def _bytes(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x` is 256 times the first, plus the second, plus 128."""
    return (x >> 8).to(tl.int8), ((x & 255) - 128).to(tl.int8)


@triton.jit(
    do_not_specialize=["rows", "middle", "inner", "a_zero", "b_zero", "zero", "low", "high"]
)
def batch_matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    result: tl.tensor,
    multipliers: tl.tensor,
    terms: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    middle: tl.tensor,
    inner: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    a_zero: tl.tensor,
    b_zero: tl.tensor,
    zero: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ROUNDING: tl.constexpr,
    HAS_INT8: tl.constexpr,
    TILE: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """One tile of one matrix. `middle` and `inner` are the sizes of the later two batch axes."""
    down, across = tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    m = (tile // across).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    n = (tile % across).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    x = (matrix // inner // middle).to(tl.int64)
    y, z = (matrix // inner % middle).to(tl.int64), (matrix % inner).to(tl.int64)
    a += x * a_strides[0] + y * a_strides[1] + z * a_strides[2]
    b += x * b_strides[0] + y * b_strides[1] + z * b_strides[2]

    # The products are of raw values less ORIGIN. The sums of those then bring in the zero points.
    IS_WIDE: tl.constexpr = a.dtype.element_ty == tl.int16
    ORIGIN: tl.constexpr = 128 if IS_WIDE else 0
    lower = tl.zeros((TILE, TILE), tl.int32)
    mixed, upper = lower, lower
    a_sums, b_sums = tl.zeros((TILE, 1), tl.int32), tl.zeros((1, TILE), tl.int32)
    for start in range(0, depth, K):
        k = (start + tl.arange(0, K)).to(tl.int64)
        places = a + m * a_strides[3] + k[None, :] * a_strides[4]
        left = tl.load(places, (m < rows) & (k[None, :] < depth), other=ORIGIN)
        places_b = b + k[:, None] * b_strides[3] + n * b_strides[4]
        right = tl.load(places_b, (n < columns) & (k[:, None] < depth), other=ORIGIN)
        a_sums += tl.sum(left.to(tl.int32) - ORIGIN, 1, keep_dims=True)
        b_sums += tl.sum(right.to(tl.int32) - ORIGIN, 0, keep_dims=True)
        if IS_WIDE:
            left_high, left = _bytes(left)
            right_high, right = _bytes(right)
            upper = int8_dot(left_high, right_high, upper, HAS_INT8)
            mixed = int8_dot(
                left_high, right, int8_dot(left, right_high, mixed, HAS_INT8), HAS_INT8
            )
        lower = int8_dot(left, right, lower, HAS_INT8)

    a_zero, b_zero = a_zero - ORIGIN, b_zero - ORIGIN
    if IS_WIDE:
        lower = (upper.to(tl.int64) << 16) + (mixed.to(tl.int64) << 8) + lower
        a_sums, b_sums = a_sums.to(tl.int64), b_sums.to(tl.int64)
    sums = lower - b_zero * a_sums - a_zero * (b_sums - depth * b_zero)
    level = within(rescaled(sums, multipliers, terms, 0, 1, ROUNDING) + zero, low, high)
    tl.store(
        result + (matrix.to(tl.int64) * rows + m) * columns + n, level, (m < rows) & (n < columns)
    )


def _batch_strides(x: Tensor) -> tuple[int, ...]:
    """Zero along the axes that are broadcast."""
    own = (stride * (size > 1) for size, stride in zip(x.shape[:-2], x.stride(), strict=False))
    return (0, 0, 0, *own)[-BATCH_AXES:]


def launch_batch_matmul(
    a: Tensor,
    b: Tensor,
    result: Tensor,
    zero_points: tuple[int, int, int],
    limits: tuple[int, int],
    rescaling: tuple[Tensor, Tensor, int],
    has_int8: bool,
) -> None:
    """`result` is contiguous. `rescaling` is one multiplier, its terms, and the rounding."""
    outer, middle, inner, rows, columns = (1, 1, 1, *result.shape)[-BATCH_AXES - 2 :]
    strides = [(*_batch_strides(x), *x.stride()[-2:]) for x in (a, b)]
    tile = 64 if has_int8 else 32  # a greater one spills without tensor cores
    batch_matmul_kernel[(outer * middle * inner * cdiv(rows, tile) * cdiv(columns, tile),)](
        *(a, b, result, *rescaling[:2], *strides, middle, inner, rows, columns, a.shape[-1]),
        *(*zero_points, *limits, rescaling[2], has_int8, tile, 32),
        num_warps=8,
        enable_fp_fusion=False,
    )
