"""Convolutions and dense layers with int8 weights, on int8 or int16 values, in one kernel each.

Inputs and results are [batch, height, width, channels], and a dense layer is a 1x1 convolution.
A float32 input is quantized as it is read. The exact sums are rescaled, unless ROUNDING is None,
and then dequantized if the result is float32. Padding is filled with the zero point.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.conversion import raw_values, store_raw_values
from qat_triton_kernels.fixed_point import within
from qat_triton_kernels.rescale import rescaled
from qat_triton_kernels.sizes import cdiv

TILE = 64  # pixels, and channels, of a program that is not depthwise
Pair = tuple[int, int]

# Triton would otherwise compile a kernel for each of these that is 1, or divides by 16.
_NUMBERS = [
    *("pixels", "height", "width", "out_height", "out_width", "kernel_height", "kernel_width"),
    *("padding_h", "padding_w", "stride_h", "stride_w", "dilation_h", "dilation_w"),
    *("zero_point", "gain", "out_zero_point", "low", "high"),
]


@triton.jit
def int8_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, HAS_INT8: tl.constexpr) -> tl.tensor:
    if HAS_INT8:
        return tl.dot(a, b, total, out_dtype=tl.int32)
    else:  # one tile's sums are far below 2**24
        return total + tl.dot(a.to(tl.float16), b.to(tl.float16)).to(tl.int32)


@triton.jit
def _finish(
    result: tl.tensor,
    sums: tl.tensor,
    exists: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    rescaling: tl.tuple,
    ROUNDING: tl.constexpr,
) -> None:
    if ROUNDING is None:
        tl.store(result, sums, exists)
    else:
        multipliers, terms, gain, scale, zero_point, low, high = rescaling
        if ROUNDING == 1:
            sums = sums.to(tl.int64) * gain
        c = tl.minimum(channel, channels - 1)
        level = rescaled(sums, multipliers, terms, c, channels, ROUNDING)
        store_raw_values(result, within(level + zero_point, low, high), exists, scale, zero_point)


@triton.jit(do_not_specialize=_NUMBERS)
def products_kernel(
    x: tl.tensor,
    result: tl.tensor,
    weights: tl.tensor,
    weight_sums: tl.tensor,
    multipliers: tl.tensor,
    terms: tl.tensor,
    image_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    channel_stride: tl.tensor,
    pixels: tl.tensor,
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
    scale: tl.tensor,
    zero_point: tl.tensor,
    gain: tl.tensor,
    out_scale: tl.tensor,
    out_zero_point: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    groups: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    ROUNDING: tl.constexpr,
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
    corner = x + image * image_stride + top.to(tl.int64) * row_stride
    corner += left.to(tl.int64) * column_stride + group.to(tl.int64) * inputs * channel_stride
    columns = weights + channel.to(tl.int64) * depth

    total, upper = tl.zeros((M, N), tl.int32), tl.zeros((M, N), tl.int32)
    for start in range(0, depth, K):
        k = start + tl.arange(0, K)
        tap, c = k[None, :] // inputs, k[None, :] % inputs
        down, across = tap // kernel_width * dilation_h, tap % kernel_width * dilation_w
        inside = (top + down >= 0) & (top + down < height) & (pixel < pixels)
        inside &= (left + across >= 0) & (left + across < width) & (k[None, :] < depth)
        offset = down.to(tl.int64) * row_stride + across.to(tl.int64) * column_stride
        offset += c.to(tl.int64) * channel_stride
        a = raw_values(corner + offset, inside, scale, zero_point, BITS)
        b = tl.load(columns + k[:, None], (k[:, None] < depth) & (n < outputs), other=0)
        if BITS == 16:  # as 256 * upper + lower + 128, with both in int8
            upper = int8_dot((a >> 8).to(tl.int8), b, upper, HAS_INT8)
            a = (a & 255) - 128
        total = int8_dot(a.to(tl.int8), b, total, HAS_INT8)

    of_ones = tl.load(weight_sums + channel, n < outputs, other=0)
    if BITS == 16:
        sums = 256 * upper.to(tl.int64) + total + (128 - zero_point) * of_ones.to(tl.int64)
    else:
        sums = total - zero_point * of_ones
    channels, exists = groups * outputs, (pixel < pixels) & (n < outputs)
    rescaling = multipliers, terms, gain, out_scale, out_zero_point, low, high
    target = result + pixel * channels + channel
    _finish(target, sums, exists, channel, channels, rescaling, ROUNDING)


@triton.jit(do_not_specialize=_NUMBERS)
def depthwise_kernel(
    x: tl.tensor,
    result: tl.tensor,
    weights: tl.tensor,
    multipliers: tl.tensor,
    terms: tl.tensor,
    image_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    channel_stride: tl.tensor,
    pixels: tl.tensor,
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
    scale: tl.tensor,
    zero_point: tl.tensor,
    gain: tl.tensor,
    out_scale: tl.tensor,
    out_zero_point: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    groups: tl.tensor,
    outputs: tl.tensor,
    BITS: tl.constexpr,
    ROUNDING: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Each group has one input channel. The weights are [taps, channels]."""
    pixel = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None]
    n, channels = tl.program_id(1) * N + tl.arange(0, N)[None, :], groups * outputs
    image, place = pixel // (out_height * out_width), pixel % (out_height * out_width)
    top = place.to(tl.int32) // out_width * stride_h - padding_h
    left = place.to(tl.int32) % out_width * stride_w - padding_w
    exists = (pixel < pixels) & (n < channels)
    origin = x + image * image_stride + (n // outputs).to(tl.int64) * channel_stride
    total = tl.zeros((M, N), tl.int64 if BITS == 16 else tl.int32)
    for tap in range(kernel_height * kernel_width):
        row, column = top + tap // kernel_width * dilation_h, left + tap % kernel_width * dilation_w
        inside = exists & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        offset = row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
        a = raw_values(origin + offset, inside, scale, zero_point, BITS).to(tl.int32) - zero_point
        total += a * tl.load(weights + tap * channels + n, n < channels, other=0).to(tl.int32)
    rescaling = multipliers, terms, gain, out_scale, out_zero_point, low, high
    _finish(result + pixel * channels + n, total, exists, n, channels, rescaling, ROUNDING)


class Ends(NamedTuple):
    """How values come in and go out. A scale matters only where they are floats."""

    scale: float
    zero_point: int
    gain: int = 1  # a factor on sums that are rounded as 64-bit ones
    out_scale: float = 1.0
    out_zero_point: int = 0
    low: int = 0
    high: int = 0


class Launch:
    """A layer on inputs of one shape, with all but its input and result worked out once.

    `weights` are OHWI and their sums, or [taps, channels] alone for a depthwise layer. `rescaling`
    is the multipliers, the terms and the rounding. `window` is the kernel's size, the padding
    before each axis, the stride and the dilation.
    """

    def __init__(
        self,
        shapes: tuple[tuple[int, ...], tuple[int, ...]],
        weights: tuple[Tensor, ...],
        rescaling: tuple[Tensor, Tensor, int] | None,
        window: tuple[Pair, ...],
        ends: Ends,
        groups: int,
        bits: int,
        has_int8: bool,
    ) -> None:
        (images, *sizes, inputs), (_, height, width, channels) = shapes
        pixels, outputs = images * height * width, channels // groups
        *terms, rounding = rescaling or (None, None, None)
        geometry = pixels, *sizes, height, width, *(n for pair in window for n in pair)
        self._constants = *weights, *terms
        self._numbers: tuple[Any, ...] = *geometry, *ends, groups, outputs
        if len(weights) == 1:
            self._kernel = depthwise_kernel[(cdiv(pixels, 32), cdiv(channels, 32))]
            self._numbers += bits, rounding, 32, 32
            self._warps = 4
        else:
            self._kernel = products_kernel[(cdiv(pixels, TILE), cdiv(outputs, TILE), groups)]
            self._numbers += inputs // groups, bits, rounding, has_int8, TILE, TILE, 32
            self._warps = 8

    def __call__(self, x: Tensor, result: Tensor) -> None:
        """`x` may have any strides, and `result` is contiguous."""
        self._kernel(
            *(x, result, *self._constants, *x.stride(), *self._numbers),
            num_warps=self._warps,
            enable_fp_fusion=False,
        )
