"""Linear, Conv1d and Conv2d, and the quantization of their weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.fixed_point import round_away
from qat.numerics.scales import (
    INT8_MAX,
    INT8_STEPS,
    Quantization,
    shift_safe_scale,
    weight_scales,
)
from qat.ops.base import Call, Layer, Lowering, Op, Uncovered, per_axis, spelled
from qat.ops.constants import require_finite
from qat.ops.norm import fold_terms
from qat.ops.spatial import Slide, from_nhwc, padded, to_nhwc, two_axes
from qat.tflite import graph
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.weighted import Conv2d, DepthwiseConv2d, FullyConnected


def weight_grids(layer: Layer, parameters: Sequence[Tensor | None], input_scale: Tensor) -> Tensor:
    """The grids that training rounds a layer's weights to, one for each output channel.

    Rounding `weight * gain` to a step is rounding `weight` to `step / |gain|`. So the weights are
    quantized as the folded ones will be, and the batch norm itself runs as the user wrote it.
    """
    assert parameters[0] is not None
    magnitudes = parameters[0].detach().float().abs().flatten(1)
    peak, mass = magnitudes.amax(1), magnitudes.sum(1)
    gain, bias = fold_terms(magnitudes, parameters[1:], layer.norm_eps)
    input_scale = input_scale.where(input_scale > 0, math.inf)
    if gain is None:
        steps = weight_scales(peak, mass, bias, input_scale, layer.per_channel).expand_as(peak)
    else:
        gain = gain.abs()
        steps = weight_scales(peak * gain, mass * gain, bias, input_scale, layer.per_channel) / gain
        # A gain near zero rounds a whole channel away. It could then never learn a larger gain.
        steps = steps.where(steps <= 2 * peak, peak / INT8_MAX)
    limit = torch.full_like(steps, INT8_MAX)
    return torch.stack([steps, -limit, limit], dim=1)


def _constants(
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
        peak, mass = rows.abs().amax(1), rows.abs().sum(1)
        scales = (
            weight_scales(peak, mass, bias, input_scale, job.layer.per_channel).float().double()
        )
        sum_scales = scales * input_scale
        rows, bias = round_away(rows / scales[:, None]), round_away(bias / sum_scales)
        largest = (bias.abs() + INT8_STEPS * rows.abs().sum(1)).tolist()
        each_scale = sum_scales.expand_as(bias).tolist()
        output = output.widened_to(max(map(shift_safe_scale, largest, each_scale)))
        rows, bias = rows.to(torch.int8), bias.int()
        weight_quantization = Quantization(tuple(scales.tolist()), axis=channel_axis)
        bias_quantization = Quantization(tuple(sum_scales.tolist()))
    else:
        rows, bias = rows.float(), bias.float()
    weights = to_layout(rows.reshape(original.shape))
    return (
        builder.constant(f"{builder.scope}.weight", weights, weight_quantization),
        builder.constant(f"{builder.scope}.bias", bias, bias_quantization),
        output,
    )


class Weighted(Op):
    """Parameters are the weight and the bias."""

    has_weights = True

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
        (x,) = job.operands
        weights, bias, output = _constants(builder, job, lambda weight: weight, 0)
        shape = (*x.shape[:-1], weights.shape[0])
        operator = FullyConnected(keep_num_dims=len(shape) != 2)
        inputs = [builder.arrange(x), weights, bias]
        return Value.stored(builder.emit_clamped(operator, inputs, shape, output, job.layer.bounds))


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

        weights, bias, output = _constants(builder, job, to_layout, 3 if depthwise else 0)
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


LINEAR = Linear("linear")
spelled(torch.conv1d)(Convolution(1).parse)
spelled(torch.conv2d)(Convolution(2).parse)


@spelled(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Uncovered("with a weight that is no matrix, or a bias that is no vector")
    return Call(LINEAR, (input,), (), (weight, bias))
