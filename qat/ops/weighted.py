"""Linear and convolutions, and the quantization of their weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.estimators import weight_reach
from qat.numerics.fixed_point import round_away
from qat.numerics.scales import (
    Quantization,
    shift_safe_scale,
    weight_limit,
    weight_scales,
)
from qat.ops.base import Call, Layer, Lowering, Op, Uncovered, per_axis, spelled
from qat.ops.constants import require_finite
from qat.ops.spatial import Slide, from_nhwc, padded, to_nhwc, two_axes
from qat.tflite import graph
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.common import Padding
from qat.tflite.ops.weighted import Conv2d, DepthwiseConv2d, FullyConnected, TransposeConv


def fold_terms(
    weight: Tensor, parameters: Sequence[Tensor | None], eps: float | None
) -> tuple[Tensor | None, Tensor]:
    """Each channel's factor on its weights, if any, and its bias, in the type of `weight`.

    `parameters` are the layer's own bias and, with an `eps`, the batch norm's four.
    """
    bias, *norm = (None if p is None else p.detach().to(weight) for p in parameters)
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    if eps is None:
        return None, bias
    mean, variance, gamma, beta = norm
    assert mean is not None
    assert variance is not None
    inverse = (variance + eps).rsqrt()  # `sqrt` is MKL's, which is not always correctly rounded
    gain = inverse if gamma is None else gamma * inverse
    shift = (bias - mean) * gain
    return gain, shift if beta is None else shift + beta


def _scales(layer: Layer, peak: Tensor, mass: Tensor, bias: Tensor, step: Tensor | float) -> Tensor:
    step = step * 2 ** (layer.bits - 8)
    return weight_scales(peak, mass, bias, step, layer.per_channel, layer.weight_bits)


def weight_grids(
    layer: Layer,
    parameters: Sequence[Tensor | None],
    input_scale: Tensor,
    axis: int,
    learned: Tensor | None,
) -> Tensor:
    """The grids that training rounds a layer's weights to, one for each output channel.

    Rounding `weight * gain` to a step is rounding `weight` to `step / |gain|`. So the weights are
    quantized as the folded ones will be, and the batch norm itself runs as the user wrote it.
    """
    assert parameters[0] is not None
    magnitudes = parameters[0].detach().float().abs().movedim(axis, 0).flatten(1)
    peak = weight_reach(magnitudes, layer.weight_bits, layer.clips_weights, learned)
    mass = magnitudes.sum(1)
    gain, bias = fold_terms(magnitudes, parameters[1:], layer.norm_eps)
    input_scale = input_scale.where(input_scale > 0, math.inf)
    if gain is None:
        steps = _scales(layer, peak, mass, bias, input_scale).expand_as(peak)
    else:
        gain = gain.abs()
        steps = _scales(layer, peak * gain, mass * gain, bias, input_scale) / gain
        # A gain near zero rounds a whole channel away. It could then never learn a larger gain.
        steps = steps.where(steps <= 2 * peak, peak / weight_limit(layer.weight_bits))
    limit = torch.full_like(steps, weight_limit(layer.weight_bits))
    return torch.stack([steps, -limit, limit], dim=1)


def layer_constants(
    builder: Builder, job: Lowering, to_layout: Callable[[Tensor], Tensor], channel_axis: int
) -> tuple[graph.Tensor, graph.Tensor, Quantization | None]:
    """The folded weights and bias, and an output quantization that their sums cannot overflow."""
    original, *rest = job.parameters
    assert original is not None
    rows = original.detach().double().flatten(1)
    gain, bias = fold_terms(rows, rest, job.layer.norm_eps)
    rows = rows if gain is None else rows * gain[:, None]
    require_finite(builder, rows.sum() + bias.sum())

    output, weight_quantization, bias_quantization = job.output, None, None
    if output:
        input_scale = job.operands[0].tensor.q.scale
        magnitudes, bits = rows.abs(), job.layer.weight_bits
        peak = weight_reach(magnitudes, bits, job.layer.clips_weights, job.extra)
        mass = magnitudes.sum(1)
        scales = _scales(job.layer, peak, mass, bias, input_scale).float().double()
        sum_scales = scales * input_scale
        rows, bias = round_away(rows / scales[:, None]), round_away(bias / sum_scales)
        rows = rows.clamp_(-weight_limit(bits), weight_limit(bits))
        largest = (bias.abs() + output.reach * rows.abs().sum(1)).tolist()
        each_scale = sum_scales.expand_as(bias).tolist()
        output = output.widened_to(max(map(shift_safe_scale, largest, each_scale)))
        if output.bits == 16 or job.layer.target == "xnnpack":  # these bound the multiplier
            output = output.widened_to(max(each_scale) / 127)
        rows, bias = rows.to(torch.int8), bias.long() if output.bits == 16 else bias.int()
        weight_quantization = Quantization(tuple(scales.tolist()), axis=channel_axis)
        bias_quantization = Quantization(tuple(sum_scales.tolist()))
    else:
        rows, bias = rows.float(), bias.float()
    weights = to_layout(rows.reshape(original.shape))
    return (
        builder.weights(
            f"{builder.scope}.weight", weights, weight_quantization, job.layer.weight_bits
        ),
        builder.constant(f"{builder.scope}.bias", bias, bias_quantization),
        output,
    )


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
