"""Exact sums of products of int8 weights with int8 or int16 values: convolutions and dense layers.

Inputs and results are [batch, height, width, channels], and a dense layer is a 1x1 convolution.
Padding is filled with the zero point, whose products are then taken from every sum.
"""

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.sizes import cdiv

MOST_TERMS = 2**16  # whose products an int32 can hold, whatever they are
Pair = tuple[int, int]

# Triton would otherwise compile a kernel for each of these that is 1, or divides by 16.
_GEOMETRY = [
    *("pixels", "zero_point", "height", "width", "out_height", "out_width"),
    *("kernel_height", "kernel_width", "padding_h", "padding_w"),
    *("stride_h", "stride_w", "dilation_h", "dilation_w"),
]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, HAS_INT8: tl.constexpr) -> tl.tensor:
    if HAS_INT8:
        return tl.dot(a, b, total, out_dtype=tl.int32)
    else:  # one tile's sums are far below 2**24
        return total + tl.dot(a.to(tl.float16), b.to(tl.float16)).to(tl.int32)


@triton.jit(do_not_specialize=_GEOMETRY)
def products_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    weight_sums: tl.tensor,
    result: tl.tensor,
    pixels: tl.tensor,
    zero_point: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    kernel_height: tl.tensor,
    kernel_width: tl.tensor,
    padding_h: tl.tensor,
    padding_w: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    dilation_h: tl.tensor,
    dilation_w: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    HAS_INT8: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """M pixels by N channels of one group, which has `inputs` and `outputs` channels."""
    pixel = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None]
    n, group = tl.program_id(1) * N + tl.arange(0, N)[None, :], tl.program_id(2)
    image, place = pixel // (out_height * out_width), pixel % (out_height * out_width)
    top = place.to(tl.int32) // out_width * stride_h - padding_h
    left = place.to(tl.int32) % out_width * stride_w - padding_w
    depth, channel = kernel_height * kernel_width * inputs, group * outputs + n
    corner = x + ((image * height + top) * width + left) * (groups * inputs) + group * inputs
    columns = weights + channel.to(tl.int64) * depth

    total, upper = tl.zeros((M, N), tl.int32), tl.zeros((M, N), tl.int32)
    for start in range(0, depth, K):
        k = start + tl.arange(0, K)
        tap, c = k[None, :] // inputs, k[None, :] % inputs
        down, across = tap // kernel_width * dilation_h, tap % kernel_width * dilation_w
        inside = (top + down >= 0) & (top + down < height) & (pixel < pixels)
        inside &= (left + across >= 0) & (left + across < width) & (k[None, :] < depth)
        offset = (down.to(tl.int64) * width + across) * (groups * inputs) + c
        a = tl.load(corner + offset, inside, other=zero_point)
        b = tl.load(columns + k[:, None], (k[:, None] < depth) & (n < outputs), other=0)
        if x.dtype.element_ty == tl.int16:  # as 256 * upper + lower + 128, with both in int8
            upper = _dot((a >> 8).to(tl.int8), b, upper, HAS_INT8)
            a = ((a & 255) - 128).to(tl.int8)
        total = _dot(a, b, total, HAS_INT8)

    of_ones = tl.load(weight_sums + channel, n < outputs, other=0)
    if x.dtype.element_ty == tl.int16:
        sums = 256 * upper.to(tl.int64) + total + (128 - zero_point) * of_ones.to(tl.int64)
    else:
        sums = total - zero_point * of_ones
    tl.store(result + pixel * (groups * outputs) + channel, sums, (pixel < pixels) & (n < outputs))


@triton.jit(do_not_specialize=_GEOMETRY)
def depthwise_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    pixels: tl.tensor,
    zero_point: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    kernel_height: tl.tensor,
    kernel_width: tl.tensor,
    padding_h: tl.tensor,
    padding_w: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    dilation_h: tl.tensor,
    dilation_w: tl.tensor,
    groups: tl.tensor,
    outputs: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Each group has one input channel. The weights are [taps, channels]."""
    pixel = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None]
    n, channels = tl.program_id(1) * N + tl.arange(0, N)[None, :], groups * outputs
    image, place = pixel // (out_height * out_width), pixel % (out_height * out_width)
    top = place.to(tl.int32) // out_width * stride_h - padding_h
    left = place.to(tl.int32) % out_width * stride_w - padding_w
    exists, total = (pixel < pixels) & (n < channels), tl.zeros((M, N), result.dtype.element_ty)
    for tap in range(kernel_height * kernel_width):
        row, column = top + tap // kernel_width * dilation_h, left + tap % kernel_width * dilation_w
        inside = exists & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        offset = ((image * height + row) * width + column) * groups + n // outputs
        a = tl.load(x + offset, inside, other=zero_point).to(tl.int32) - zero_point
        total += a * tl.load(weights + tap * channels + n, n < channels, other=0).to(tl.int32)
    tl.store(result + pixel * channels + n, total, exists)


def _geometry(x: Tensor, result: Tensor, zero_point: int, window: tuple[Pair, ...]) -> list[int]:
    """`window` is the kernel's size, the padding, the stride and the dilation."""
    pairs = x.shape[1:3], result.shape[1:3], *window
    return [result.numel() // result.shape[3], zero_point, *(n for pair in pairs for n in pair)]


def launch_products(
    x: Tensor,
    weights: Tensor,
    weight_sums: Tensor,
    result: Tensor,
    zero_point: int,
    window: tuple[Pair, ...],
    groups: int,
    has_int8: bool,
) -> None:
    """The weights are OHWI. `has_int8` says whether the tensor cores take that type."""
    geometry, outputs = _geometry(x, result, zero_point, window), result.shape[3] // groups
    products_kernel[(cdiv(geometry[0], 64), cdiv(outputs, 64), groups)](
        *(x, weights, weight_sums, result, *geometry, groups, x.shape[3] // groups, outputs),
        HAS_INT8=has_int8,
        M=64,
        N=64,
        K=32,
        num_warps=4 if has_int8 else 8,
    )


def launch_depthwise(
    x: Tensor, weights: Tensor, result: Tensor, zero_point: int, window: tuple[Pair, ...]
) -> None:
    geometry, groups, channels = (
        _geometry(x, result, zero_point, window),
        x.shape[3],
        result.shape[3],
    )
    depthwise_kernel[(cdiv(geometry[0], 32), cdiv(channels, 32))](
        x, weights, result, *geometry, groups, channels // groups, M=32, N=32
    )
