"""Batch norm: folded into the weights before it, or else a depthwise convolution of one tap."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.config import Config
from qat.core.op import (
    Affine,
    Call,
    FusedOpSpec,
    Lowering,
    Op,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.kernels.fake_quant import UNBOUNDED
from qat.ops.folding import fold_terms, layer_constants
from qat.ops.weighted import Weighted
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value, channels_last_order, permuted
from qat.tflite.ops import DepthwiseConv2d


class BatchNormSettings(NamedTuple):
    eps: float
    training: bool
    momentum: float


class BatchNorm(Op):
    """Parameters are the running mean and variance, the weight and the bias."""

    dynamic_settings = "training", "momentum"
    updates_statistics = is_channel_affine = True

    def check_call(self, call: Call[BatchNormSettings], is_constant: Sequence[bool]) -> None:
        if call.settings.training:
            raise UnsupportedOp("batch_norm uses the batch's statistics even in eval mode")

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        return spec._replace(per_channel=config.per_channel_conv)

    def range_suffix(self, settings: BatchNormSettings) -> str:
        return ""

    def with_frozen_statistics(self, call: Call[BatchNormSettings]) -> Call:
        eps, training, momentum = call.settings
        settings = BatchNormSettings(eps, training and call.parameters[0] is None, momentum)
        return Call(self, call.operands, settings, call.parameters)

    def fuse_into(
        self, producer: FusedOpSpec, settings: BatchNormSettings, produced: Shape, taken: Shape
    ) -> FusedOpSpec | None:
        folds = (
            isinstance(producer.op, Weighted)
            and not producer.is_rescaled
            and (producer.norm_eps, producer.activation_range) == (None, UNBOUNDED)
            and producer.op.channel_axis(len(produced)) == 1
            and taken[:2] == produced[:2]
        )
        return producer._replace(norm_eps=settings.eps) if folds else None

    def affine(self, call: Call[BatchNormSettings], position: int) -> Affine:
        mean = call.parameters[0]
        assert mean is not None
        gain, offset = fold_terms(mean.float(), [None, *call.parameters], call.settings.eps)
        assert gain is not None
        return Affine(gain, offset)

    def compute(self, call: Call[BatchNormSettings]) -> Tensor:
        mean, variance, weight, bias = call.parameters
        eps, training, momentum = call.settings
        if mean is None or variance is None:
            return F.batch_norm(call.operands[0], None, None, weight, bias, training, momentum, eps)
        # The statistics end up in the weights' scales, so one bad batch must not ruin them.
        new_mean, new_variance = mean.clone(), variance.clone()
        result = F.batch_norm(
            call.operands[0], new_mean, new_variance, weight, bias, training, momentum, eps
        )
        if training:
            finite = (new_mean + new_variance).isfinite()
            mean.copy_(new_mean.where(finite, mean))
            variance.copy_(new_variance.where(finite, variance))
        return result

    def lower(self, builder: Builder, job: Lowering[BatchNormSettings]) -> Value:
        (x,), mean = job.operands, job.parameters[0]
        assert mean is not None
        spec, ones = job.spec._replace(norm_eps=job.settings.eps), torch.ones_like(mean)
        folded = job._replace(spec=spec, parameters=[ones[:, None], None, *job.parameters])
        weights, bias, output = layer_constants(
            builder, folded, lambda w: w.reshape(1, 1, 1, -1), 3
        )
        order = channels_last_order(len(x.shape))
        batch, *middle, channels = permuted(x.shape, order)
        shape = batch, math.prod(middle[:-1]), math.prod(middle[-1:]), channels
        image = x.reshaped((batch, channels, *shape[1:3]))
        inputs = [builder.arrange(image, channels_last_order(4)), weights, bias]
        result = builder.emit_clamped(
            DepthwiseConv2d(), inputs, shape, output, job.spec.activation_range
        )
        return Value.held(result, x.shape, order)


BATCH_NORM = BatchNorm("batch_norm")


@register_op(F.batch_norm)
def _functional(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call:
    parameters = running_mean, running_var, weight, bias
    return Call(BATCH_NORM, (input,), BatchNormSettings(eps, training, momentum), parameters)


@register_op(torch.batch_norm)
def _native(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: Any,
) -> Call:
    return _functional(input, running_mean, running_var, weight, bias, training, momentum, eps)
