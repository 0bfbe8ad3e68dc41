"""A layer's weights with its batch norm folded in: their grids in training, and their integers."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qat.numerics.estimators import weight_reach
from qat.numerics.fixed_point import round_away
from qat.numerics.scales import (
    Quantization,
    shift_safe_scale,
    weight_limit,
    weight_scales,
)
from qat.ops.base import Layer, Lowering
from qat.ops.constants import require_finite
from qat.tflite import graph
from qat.tflite.builder import Builder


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
