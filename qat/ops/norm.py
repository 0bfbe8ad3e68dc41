"""Batch norm: folded into the weights before it, or else a depthwise convolution of one tap."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.ops.base import Call, Lowering, Op, spelled
from qat.ops.weight_rounding import layer_constants
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, channels_last_order, permuted
from qat.tflite.ops import DepthwiseConv2d


class BatchNorm(Op):
    """Parameters are mean, variance, weight and bias; settings are eps, training and momentum."""

    def site_settings(self, call: Call) -> tuple[Any, ...]:
        return call.settings[:1]

    def frozen(self, call: Call) -> Call:
        """The same call on the running statistics, if it has any."""
        eps, training, momentum = call.settings
        settings = eps, training and call.parameters[0] is None, momentum
        return Call(self, call.operands, settings, call.parameters)

    def compute(self, call: Call) -> Tensor:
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

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), mean = job.operands, job.parameters[0]
        assert mean is not None
        layer, ones = job.layer._replace(norm_eps=job.layer.settings[0]), torch.ones_like(mean)
        folded = job._replace(layer=layer, parameters=[ones[:, None], None, *job.parameters])
        weights, bias, output = layer_constants(
            builder, folded, lambda w: w.reshape(1, 1, 1, -1), 3
        )
        order = channels_last_order(len(x.shape))
        batch, *middle, channels = permuted(x.shape, order)
        shape = batch, math.prod(middle[:-1]), math.prod(middle[-1:]), channels
        image = x.reshaped((batch, channels, *shape[1:3]))
        inputs = [builder.arrange(image, channels_last_order(4)), weights, bias]
        result = builder.emit_clamped(DepthwiseConv2d(), inputs, shape, output, job.layer.bounds)
        return Value.held(result, x.shape, order)


BATCH_NORM = BatchNorm("batch_norm")


@spelled(F.batch_norm)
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
    return Call(BATCH_NORM, (input,), (eps, training, momentum), parameters)


@spelled(torch.batch_norm)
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
