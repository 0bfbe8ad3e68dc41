"""Linear and convolutions."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.ops.base import Call, Lowering, Op, Uncovered, per_axis, spelled
from qat.ops.spatial import Slide, from_nhwc, padded, to_nhwc, two_axes
from qat.ops.weight_rounding import layer_constants
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.common import Padding
from qat.tflite.ops.weighted import Conv2d, DepthwiseConv2d, FullyConnected, TransposeConv


class Weighted(Op):
    """Parameters are the weight and the bias. `extra` may hold the weights' learned step."""

    has_weights = True
    weight_axis = 0  # of the output channels

    def channel_axis(self, rank: int) -> int:
        """The axis of an output of `rank` axes that holds the channels."""
        raise NotImplementedError


class Linear(Weighted):
    def channel_axis(self, rank: int) -> int:
        return rank - 1

    def compute(self, call: Call) -> Tensor:
        weight, bias = call.parameters
        assert weight is not None
        return F.linear(call.operands[0], weight, bias)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), layer = job.operands, job.layer
        if layer.weight_bits == 4 and layer.per_channel and layer.target == "micro":
            # Its FULLY_CONNECTED takes one scale for int4, and its CONV_2D gives the same bits.
            weights, bias, output = layer_constants(builder, job, lambda w: w[:, None, None], 0)
            shape = 1, 1, math.prod(x.shape[:-1]), bias.size
            inputs = [builder.arrange(x.reshaped((*shape[:3], x.shape[-1]))), weights, bias]
            result = builder.emit_clamped(Conv2d(), inputs, shape, output, layer.bounds)
            return Value.stored(result).reshaped((*x.shape[:-1], bias.size))
        # XNNPACK takes int4 rows of whole bytes only.
        odd = x.shape[-1] % 2 * ((layer.bits, layer.weight_bits, layer.target) == (8, 4, "xnnpack"))
        weights, bias, output = layer_constants(builder, job, lambda w: F.pad(w, (0, odd)), 0)
        rows = builder.pad(builder.arrange(x), [(0, 0)] * (len(x.shape) - 1) + [(0, odd)])
        operator = FullyConnected(keep_num_dims=len(x.shape) != 2)
        inputs, stored = [rows, weights, bias], (*x.shape[:-1], bias.size)
        return Value.stored(builder.emit_clamped(operator, inputs, stored, output, layer.bounds))


class Convolution(Weighted):
    """Settings are stride, padding, dilation and groups."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"conv{rank}d")
        self.rank = rank

    def channel_axis(self, rank: int) -> int:
        return rank - self.rank - 1

    def compute(self, call: Call) -> Tensor:
        weight, bias = call.parameters
        assert weight is not None
        convolve = torch.conv1d if self.rank == 1 else torch.conv2d
        return convolve(call.operands[0], weight, bias, *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        stride, padding, dilation, groups = job.layer.settings
        stride, dilation = two_axes(stride, 1), two_axes(dilation, 1)
        x = to_nhwc(builder, job.operands[0], self.rank)
        depthwise = 1 < groups == x.shape[3]

        def to_layout(weight: Tensor) -> Tensor:
            oihw = weight.reshape(*weight.shape[:2], *two_axes(weight.shape[2:], 1))
            return oihw.permute(1, 2, 3, 0) if depthwise else oihw.permute(0, 2, 3, 1)

        weights, bias, output = layer_constants(builder, job, to_layout, 3 if depthwise else 0)
        slides = []
        for axis in range(2):
            size, extent = x.shape[1 + axis], (weights.shape[1 + axis] - 1) * dilation[axis] + 1
            total = extent - 1 if padding == "same" else 2 * two_axes(padding, 0)[axis]
            count = (size + total - extent) // stride[axis] + 1
            slides.append(Slide(size, extent, stride[axis], total // 2, count))
        x, mode = padded(builder, x, slides)

        options = {
            "padding": int(mode),
            "stride_h": stride[0],
            "stride_w": stride[1],
            "dilation_h_factor": dilation[0],
            "dilation_w_factor": dilation[1],
        }
        operator = (
            DepthwiseConv2d(depth_multiplier=bias.size // groups, **options)
            if depthwise
            else Conv2d(**options)
        )
        shape = (x.shape[0], slides[0].windows, slides[1].windows, bias.size)
        result = builder.emit_clamped(operator, [x, weights, bias], shape, output, job.layer.bounds)
        return from_nhwc(result, job.operands[0], self.rank)

    def parse(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Call:
        if padding != "same":
            padding = per_axis(0 if padding == "valid" else padding, self.rank)
        settings = per_axis(stride, self.rank), padding, per_axis(dilation, self.rank), groups
        return Call(self, (input,), settings, (weight, bias))


class TransposedConvolution(Weighted):
    """Settings are stride, padding and output padding."""

    weight_axis = 1

    def __init__(self, rank: int) -> None:
        super().__init__(f"conv_transpose{rank}d")
        self.rank = rank

    def channel_axis(self, rank: int) -> int:
        return rank - self.rank - 1

    def compute(self, call: Call) -> Tensor:
        return getattr(torch, self.name)(call.operands[0], *call.parameters, *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (source,), (weight, *rest) = job.operands, job.parameters
        assert weight is not None
        stride, padding, more = map(two_axes, job.layer.settings, (1, 0, 0))
        x, kernel = to_nhwc(builder, source, self.rank), two_axes(weight.shape[2:], 1)
        weight = weight.transpose(0, 1).reshape(weight.shape[1], weight.shape[0], *kernel)
        own = job._replace(parameters=[weight, *rest])
        weights, bias, output = layer_constants(builder, own, lambda w: w.permute(0, 2, 3, 1), 0)

        full = [(x.shape[1 + a] - 1) * stride[a] + kernel[a] for a in range(2)]
        spans = [range(padding[a], full[a] - padding[a] + more[a]) for a in range(2)]
        is_same = all(
            len(spans[a]) == x.shape[1 + a] * stride[a]
            and kernel[a] >= stride[a]
            and padding[a] == (kernel[a] - stride[a]) // 2
            for a in range(2)
        )
        spans = [range(len(span)) for span in spans] if is_same else spans
        sizes = [
            span.stop if is_same else max(span.stop, n) for span, n in zip(spans, full, strict=True)
        ]
        shape = (x.shape[0], *sizes, bias.size)
        mode = Padding.SAME if is_same else Padding.VALID
        operator = TransposeConv(padding=int(mode), stride_h=stride[0], stride_w=stride[1])
        inputs = [builder.indices("shape", shape), weights, x, bias]
        result = builder.emit_clamped(operator, inputs, shape, output, job.layer.bounds)
        result = builder.slice(result, [range(shape[0]), *spans, range(bias.size)])
        return from_nhwc(result, source, self.rank)

    def parse(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Call:
        if groups != 1 or max(per_axis(dilation, self.rank)) != 1:
            raise Uncovered("with groups or dilation")
        settings = tuple([per_axis(each, self.rank) for each in (stride, padding, output_padding)])
        return Call(self, (input,), settings, (weight, bias))


LINEAR = Linear("linear")
spelled(torch.conv_transpose1d)(TransposedConvolution(1).parse)
spelled(torch.conv_transpose2d)(TransposedConvolution(2).parse)
spelled(torch.conv1d)(Convolution(1).parse)
spelled(torch.conv2d)(Convolution(2).parse)


@spelled(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Uncovered("with a weight that is no matrix, or a bias that is no vector")
    return Call(LINEAR, (input,), (), (weight, bias))
