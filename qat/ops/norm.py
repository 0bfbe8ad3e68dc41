"""Batch norm, which exists in a file only as part of the weights before it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.ops.base import Call, Op, spelled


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


BATCH_NORM = BatchNorm("batch_norm")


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
    deviation = (variance + eps).sqrt()
    gain = deviation.reciprocal() if gamma is None else gamma / deviation
    shift = (bias - mean) * gain
    return gain, shift if beta is None else shift + beta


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
