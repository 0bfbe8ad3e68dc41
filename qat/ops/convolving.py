"""A convolution of any rank, as the runtime's two-dimensional one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from qat.core.op import Lowering
from qat.ops.aligning import emit_convolution
from qat.ops.folding import layer_constants
from qat.ops.spatial import Slide, from_ndhwc, from_nhwc, padded, still, to_ndhwc, to_nhwc
from qat.tflite import graph
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.weighted import Conv2d, DepthwiseConv2d

Rearrangement = Callable[[Tensor], Tensor]


class _Image(NamedTuple):
    """The input of a two-dimensional convolution that gives the same sums."""

    tensor: graph.Tensor
    rows: Slide
    columns: Slide
    to_oihw: Rearrangement


def convolve(
    builder: Builder,
    job: Lowering,
    slides: Sequence[Slide],
    groups: int,
    to_kernel: Rearrangement = lambda weight: weight,
    repeats: int = 1,
) -> Value:
    """`to_kernel` rearranges the quantized weights, into `repeats` channels for each output."""
    (source,), rank = job.operands, len(slides)
    x, rows, columns, to_oihw = _image(builder, source, slides, groups)
    is_depthwise = 1 < groups == x.shape[3]
    order, channel_axis = ((1, 2, 3, 0), 3) if is_depthwise else ((0, 2, 3, 1), 0)
    weights, bias, output = layer_constants(
        builder, job, lambda w: to_oihw(to_kernel(w)).permute(order), channel_axis, repeats
    )
    x, mode = padded(builder, x, [rows, columns])
    options = {
        "padding": int(mode),
        "stride_h": rows.stride,
        "stride_w": columns.stride,
        "dilation_h_factor": rows.dilation,
        "dilation_w_factor": columns.dilation,
    }
    operator = (
        DepthwiseConv2d(depth_multiplier=bias.size // groups, **options)
        if is_depthwise
        else Conv2d(**options)
    )
    shape = x.shape[0], rows.windows, columns.windows, bias.size
    result = emit_convolution(builder, job.spec, operator, [x, weights, bias], shape, output)
    if rank == 3:
        return from_ndhwc(result, [slide.windows for slide in slides], source)
    return from_nhwc(result, source, rank)


def _image(builder: Builder, source: Value, slides: Sequence[Slide], groups: int) -> _Image:
    if len(slides) == 1:
        return _Image(to_nhwc(builder, source, 1), still(1), slides[0], lambda w: w[:, :, None])
    if len(slides) == 2:
        return _Image(to_nhwc(builder, source, 2), slides[0], slides[1], lambda w: w)
    return _planes(builder, to_ndhwc(builder, source), slides, groups)


def _planes(builder: Builder, x: graph.Tensor, slides: Sequence[Slide], groups: int) -> _Image:
    """An image for each output plane, which holds all the input planes that its kernel meets.

    The runtime's own CONV_3D takes only float.
    """
    (batch, _, height, width, channels), (depth, rows, columns) = x.shape, slides
    x = builder.reshape(x, (batch, depth.size, height * width, channels))
    if rows.is_still and columns.is_still:
        return _Image(x, depth, still(height * width), lambda w: w.flatten(3))

    x, span = builder.pad(x, [(0, 0), depth.amounts, (0, 0), (0, 0)]), depth.span
    stride = depth.stride if depth.windows > 1 else 1
    starts = range(span.start, span.start + depth.extent, depth.dilation)
    taps = [
        builder.slice(
            x,
            [
                range(batch),
                range(start, span.stop, stride)[: depth.windows],
                *map(range, x.shape[2:]),
            ],
        )
        for start in starts
    ]
    images, count = batch * depth.windows, len(taps)

    def interleaved(run: int, shape: tuple[int, ...]) -> graph.Tensor:
        """A run of elements from each tap in turn."""
        runs = batch, depth.windows, height * width * channels // run, run
        whole = builder.concatenate([builder.reshape(tap, runs) for tap in taps], 3)
        return builder.reshape(whole, shape)

    if 1 < groups == channels and rows.dilation == 1:  # as more rows, it stays depthwise
        x = interleaved(width * channels, (images, height * count, width, channels))
        size, extent, stride, before = (count * each for each in rows[:4])
        rows = Slide(size, extent, stride, before, rows.windows)
        return _Image(x, rows, columns, lambda w: w.transpose(2, 3).flatten(2, 3))
    x = interleaved(channels // groups, (images, height, width, channels * count))
    return _Image(x, rows, columns, lambda w: w.transpose(1, 2).flatten(1, 2))
