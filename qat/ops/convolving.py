"""A convolution of any rank, as the runtime's two-dimensional one."""

from collections.abc import Callable, Sequence

from torch import Tensor

from qat.core.op import Lowering
from qat.ops.aligning import emit_convolution
from qat.ops.folding import layer_constants
from qat.ops.spatial import STILL, Slide, from_nhwc, padded, to_nhwc, two_axes
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.weighted import Conv2d, DepthwiseConv2d


def convolve(
    builder: Builder,
    job: Lowering,
    slides: Sequence[Slide],
    groups: int,
    to_kernel: Callable[[Tensor], Tensor] = lambda weight: weight,
    repeats: int = 1,
) -> Value:
    """`to_kernel` rearranges the quantized weights, into `repeats` channels for each output."""
    (source,), rank = job.operands, len(slides)
    x, (rows, columns) = to_nhwc(builder, source, rank), (STILL, *slides)[-2:]
    is_depthwise = 1 < groups == x.shape[3]

    def to_layout(weight: Tensor) -> Tensor:
        kernel = to_kernel(weight)
        oihw = kernel.reshape(*kernel.shape[:2], *two_axes(kernel.shape[2:], 1))
        return oihw.permute(1, 2, 3, 0) if is_depthwise else oihw.permute(0, 2, 3, 1)

    channel_axis = 3 if is_depthwise else 0
    weights, bias, output = layer_constants(builder, job, to_layout, channel_axis, repeats)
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
    return from_nhwc(result, source, rank)
