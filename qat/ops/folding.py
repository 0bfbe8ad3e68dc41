"""A layer's weights with its batch norm folded in: their scales in training, and their integers."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qat.core.constants import require_finite
from qat.core.op import FusedOpSpec, Lowering
from qat.numerics.fixed_point import round_away
from qat.numerics.scales import QuantParams, shift_safe_scale
from qat.ops.aligning import (
    aligned_weights,
    aligns,
    aligns_in_training,
    held_as_int8,
    nearest_scales,
)
from qat.quantizers.weights import WeightQuantizer
from qat.tflite import graph
from qat.tflite.builder import Builder

LOW_BYTES = "low bytes"  # the `form` of a spec that stands for what rounding its weights leaves


def fold_terms(
    weight: Tensor, parameters: Sequence[Tensor | None], eps: float | None
) -> tuple[Tensor | None, Tensor]:
    """Each channel's factor on its weights, if any, and its bias, in the type of `weight`.

    `parameters` are the layer's own bias, and then a gain and an offset or, with an `eps`, a batch
    norm's four.
    """
    bias, *norm = (None if p is None else p.detach().to(weight) for p in parameters)
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    if not norm:
        return None, bias
    if eps is None:
        gain, offset = norm
        assert gain is not None
        assert offset is not None
        return gain.expand_as(bias), bias * gain + offset
    mean, variance, gamma, beta = norm
    assert mean is not None
    assert variance is not None
    inverse = (variance + eps).rsqrt()  # `sqrt` is MKL's, which is not always correctly rounded
    gain = inverse if gamma is None else gamma * inverse
    shift = (bias - mean) * gain
    return gain, shift if beta is None else shift + beta


def training_scales(
    spec: FusedOpSpec,
    quantizer: WeightQuantizer,
    parameters: Sequence[Tensor | None],
    input_scale: Tensor,
    output_scale: Tensor,
) -> Tensor:
    """The scales that training quantizes a layer's weights with, one for each output channel.

    Rounding `weight * gain` at a scale is rounding `weight` at `scale / |gain|`. So the weights are
    quantized as the folded ones will be, and the batch norm itself runs as the user wrote it.
    """
    assert parameters[0] is not None
    magnitudes = parameters[0].detach().float().abs().flatten(1)
    max_abs, l1_norm = quantizer.max_abs(magnitudes), magnitudes.sum(1)
    gain, bias = fold_terms(magnitudes, parameters[1:], spec.norm_eps)
    int8_scale = input_scale.where(input_scale > 0, math.inf) * 2 ** (spec.bits - 8)
    sizes = (max_abs, l1_norm) if gain is None else (max_abs * gain.abs(), l1_norm * gain.abs())
    scales = quantizer.scales(*sizes, bias, int8_scale, spec.per_channel)
    if aligns_in_training(spec, magnitudes.shape[1]):
        is_known = input_scale * output_scale > 0
        scales = nearest_scales(scales, input_scale / output_scale).where(is_known, scales)
    if gain is None:
        return scales.expand_as(max_abs)
    scales = scales / gain.abs()
    # A gain near zero rounds a whole channel away. It could then never learn a larger gain.
    return scales.where(scales <= 2 * max_abs, max_abs / quantizer.limit)


def layer_constants(
    builder: Builder,
    job: Lowering,
    to_layout: Callable[[Tensor], Tensor],
    channel_axis: int,
    repeats: int = 1,
) -> tuple[graph.Tensor, graph.Tensor, QuantParams | None]:
    """The folded weights and bias, and output qparams that their sums cannot overflow.

    `to_layout` may spread each output channel's weights over `repeats` channels in a row.
    """
    (original, *rest), spec, quantizer = job.parameters, job.spec, job.weight_quantizer
    assert original is not None
    rows = original.detach().double().flatten(1)
    gain, bias = fold_terms(rows, rest, spec.norm_eps)
    rows = rows if gain is None else rows * gain[:, None]
    centers = None
    if job.input_center is not None:
        centers = job.input_center.to(rows).expand(original.shape).flatten(1)
        bias = bias - (rows * centers).sum(1)
    require_finite(builder, rows.sum() + bias.sum())

    output, weight_qparams, bias_qparams = job.output, None, None
    if output:
        input_scale, magnitudes = job.operands[0].tensor.q.scale, rows.abs()
        sizes = quantizer.max_abs(magnitudes), magnitudes.sum(1)
        scales = quantizer.scales(
            *sizes, bias, input_scale * 2 ** (spec.bits - 8), spec.per_channel
        )
        scales = scales.float().double()
        if spec.form == LOW_BYTES:
            rows, bias = rows - quantizer.integers(rows, scales) * scales[:, None], 0 * bias
            scales = (scales / (2 * quantizer.limit)).float().double()
        sum_scales, levels = scales * input_scale, quantizer.integers(rows, scales)
        largest = round_away(bias / sum_scales).abs() + output.max_abs * levels.abs().sum(1)
        each_scale = sum_scales.expand_as(bias).tolist()
        output = output.widened_to(max(map(shift_safe_scale, largest.tolist(), each_scale)))
        if output.bits == 16 or spec.target.bounds_int8_multipliers:
            output = output.widened_to(max(each_scale) / 127)
        if aligns(spec):
            ratio, wanted = input_scale / output.scale, rows
            was_aligned = aligns_in_training(
                spec._replace(weight_bits=quantizer.bits), rows.shape[1]
            )
            if quantizer.bits < 8 and not (was_aligned and spec.weight_bits < 8):
                if was_aligned:
                    scales = nearest_scales(scales, ratio)
                    levels = quantizer.integers(rows, scales)
                levels, scales = held_as_int8(levels, scales, largest)
                quantizer, wanted = WeightQuantizer(8), levels * scales[:, None]
            levels, scales = aligned_weights(spec, quantizer, wanted, levels, scales, ratio)
            scales = scales.float().double()
            sum_scales = scales * input_scale
        if centers is not None:  # so that the weights' rounding errors meet centered values
            bias = bias + ((rows - levels * scales[:, None]) * centers).sum(1)
        bias = round_away(bias / sum_scales)
        rows, bias = levels.to(torch.int8), bias.long() if output.bits == 16 else bias.int()
        if len(scales) > 1:
            scales, sum_scales = (s.repeat_interleave(repeats) for s in (scales, sum_scales))
        weight_qparams = QuantParams(tuple(scales.tolist()), axis=channel_axis)
        bias_qparams = QuantParams(tuple(sum_scales.tolist()))
    else:
        rows, bias = rows.float(), bias.float()
    weights, bits = to_layout(rows.reshape(original.shape)), max(quantizer.bits, spec.weight_bits)
    return (
        builder.weights(f"{builder.scope}.weight", weights, weight_qparams, bits),
        builder.constant(f"{builder.scope}.bias", bias.repeat_interleave(repeats), bias_qparams),
        output,
    )
