"""A second byte for the weights of an int16 layer whose sums mostly cancel.

Rounding weights to int8 usually costs 0.7% of a result. If the inputs are large offsets with a
small signal on them, it can cost more than the signal. `calibrate` measures that, and such a layer
then runs twice: with its rounded weights, and with what that rounding has left.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from qat.core.op import Call, Lowering
from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import INT8_MAX, WEIGHT_SCALE_FLOOR
from qat.ops.broadcasting import lower_broadcast
from qat.ops.folding import LOW_BYTES
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

Lower = Callable[[Any, Builder, Lowering], Value]

_FEWEST_VALUES = 256  # of a channel, that tell its spread
_MOST_SHARE = 0.1  # so that one nearly dead channel among many does not decide


def rounding_errors(weight: Tensor) -> Tensor:
    """Of int8 weights with a scale for each index of the first axis."""
    rows = weight.detach().float().flatten(1)
    scales = (rows.abs().amax(1, keepdim=True) / INT8_MAX).clamp(min=WEIGHT_SCALE_FLOOR)
    return (rows - (rows / scales).round() * scales).view(weight.shape).to(weight.dtype)


def noise_share(call: Call, errors: Tensor, result: Tensor, axis: int) -> Tensor | None:
    """What the weights' errors add to the channels along `axis`, over how much each varies."""
    if result.numel() < _FEWEST_VALUES * result.shape[axis]:
        return None
    noise = call.op.compute(call._replace(parameters=(errors, None)))
    noise, signal = (x.detach().movedim(axis, 0).flatten(1).float() for x in (noise, result))
    shares = noise.abs().mean(1) / (signal - signal.mean(1, keepdim=True)).abs().mean(1)
    return shares.nan_to_num(0, 0, 0).clamp(max=_MOST_SHARE).square().mean().sqrt()


def with_low_bytes(lower: Lower) -> Lower:
    """For the `lower` of a layer that gets its weights from `layer_constants`."""

    @functools.wraps(lower)
    def twice(op: Any, builder: Builder, job: Lowering) -> Value:
        spec = job.spec
        if not (job.output and job.input_center is None and job.weight_quantizer.needs_low_byte):
            return lower(op, builder, job)
        plain = spec._replace(activation_range=UNBOUNDED)
        high = lower(op, builder, job._replace(spec=plain))
        rest = job._replace(spec=plain._replace(form=LOW_BYTES), output=high.quantization)
        terms = [high, lower(op, builder, rest)]
        return lower_broadcast(builder, ops.Add(), terms, high.quantization, spec.activation_range)

    return twice
