"""Group norm, instance norm, variance and the Euclidean norm, in int16 as layer norm is."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.constants import require_finite
from qat.core.fallbacks import register_fallback
from qat.core.op import Call, FusedOpSpec, Lowering, Op
from qat.core.registry import primitive, register_op
from qat.ops.layer_norm import Emitter, normalize_integers
from qat.ops.norm import BatchNorm, BatchNormSettings
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value, permuted, plain_order
from qat.tflite.ops import Add
from qat.tflite.ops.pointwise import FLOAT_ONLY

_LEAST_WEIGHT = 1 / 16  # of the greatest, for which a channel's whole range is kept
Axes = int | Sequence[int] | None


class GroupNormSettings(NamedTuple):
    groups: int
    eps: float


class GroupNorm(Op):
    """Parameters are the weight and the bias."""

    has_weights = True

    def is_fitted_to_size(self, settings: GroupNormSettings) -> bool:
        return True

    def compute(self, call: Call[GroupNormSettings]) -> Tensor:
        (x,), (groups, eps), (weight, bias) = call.operands, call.settings, call.parameters
        return torch.group_norm(x, groups, weight, bias, eps)

    def lower(self, builder: Builder, job: Lowering[GroupNormSettings]) -> Value:
        (x,), (groups, eps), (weight, bias) = job.operands, job.settings, job.parameters
        require_finite(builder, weight)
        require_finite(builder, bias)
        batch, channels = x.shape[:2]
        flat = x.reshaped((batch, channels, math.prod(x.shape[2:])))
        # One group is a whole sample, whichever way that lies.
        order = (0, 2, 1) if groups == 1 and flat.is_in((0, 2, 1)) else plain_order(3)
        size, e = x.tensor.size // (batch * groups), Emitter(builder, job.output is not None)
        centred, max_abs = e.centred(
            builder.reshape(builder.arrange(flat, order), (batch, groups, size))
        )

        reach = job.output.scale * job.output.max_abs if job.output else 1
        reach += 0 if bias is None else float(bias.abs().max())
        weight = torch.ones(1) if weight is None else weight
        peak = max(float(weight.abs().max()), 2.0**-20)
        if job.output:
            limit = reach / max(float(weight.abs().min()), peak * _LEAST_WEIGHT)
            result = normalize_integers(e, centred, max_abs, eps, limit)
        else:
            variance = e.plus(e.mean(e.times(centred, centred, 1), 1), eps, 1)
            result = e.times(centred, e.rsqrt(variance, 1), 1)

        result, per_channel = builder.reshape(result, permuted(flat.shape, order)), (1, -1, 1)
        shape = permuted(per_channel, order)
        result = e.times(result, e.constant("weight", weight, peak, shape), reach)
        if bias is not None:
            result = e.emit(Add(), reach, result, e.constant("bias", bias, reach, shape))
        result = builder.clamp(builder.requantize(result, job.output), job.spec.activation_range)
        return Value.stored(result, order).reshaped(x.shape)


class TrackedInstanceNorm(BatchNorm):
    """With running statistics, it is a batch norm in `eval()`."""

    def fuse_into(
        self, producer: FusedOpSpec, settings: Any, produced: Shape, taken: Shape
    ) -> None:
        return None  # training gives each sample a gain of its own

    def with_frozen_statistics(self, call: Call[BatchNormSettings]) -> Call:
        return call._replace(settings=call.settings._replace(training=False))

    def compute(self, call: Call[BatchNormSettings]) -> Tensor:
        (mean, variance, weight, bias), (eps, training, momentum) = call.parameters, call.settings
        x = call.operands[0]
        return F.instance_norm(x, mean, variance, weight, bias, training, momentum, eps)


class SpreadSettings(NamedTuple):
    dims: tuple[int, ...]
    keepdim: bool
    correction: float = 0


class Spread(Op):
    """A sum of squares along some axes, or its root."""

    saves_operands = True

    def __init__(self, name: str, centres: bool, is_root: bool) -> None:
        super().__init__(name)
        self.centres, self.is_root = centres, is_root

    def is_fitted_to_size(self, settings: SpreadSettings) -> bool:
        return True

    def compute(self, call: Call[SpreadSettings]) -> Tensor:
        (x,), (dims, keepdim, correction) = call.operands, call.settings
        if not self.centres:
            return torch.linalg.vector_norm(x, 2, dims, keepdim)
        return getattr(torch, self.name)(x, dims, correction=correction, keepdim=keepdim)

    def lower(self, builder: Builder, job: Lowering[SpreadSettings]) -> Value:
        (x,), (dims, keepdim, correction) = job.operands, job.settings
        stored, count = x.nearest_order(), math.prod(x.shape[axis] for axis in dims)
        order = (*(a for a in stored if a not in dims), *(a for a in stored if a in dims))
        rows = builder.reshape(builder.arrange(x, order), (x.tensor.size // count, count))
        e = Emitter(builder, job.output is not None)
        centred, max_abs = e.centred(rows, self.centres)
        # The result is `factor` times the mean square, or times its root.
        factor = count / max(count - correction, 1) if self.centres else count
        factor = math.sqrt(factor) if self.is_root else factor
        reach = job.output.scale * job.output.max_abs if job.output else 1
        top = reach / factor

        if self.is_root and job.output:  # as the mean of x times x / root, which keeps quiet rows
            limit = math.sqrt(count)
            other = normalize_integers(e, centred, max_abs, 0, limit)
            mean = e.mean(e.times(centred, other, min(count * top, max_abs * limit)), top)
        else:
            mean = e.mean(e.times(centred, centred, min(count * top, max_abs**2)), top)
            mean = e.emit(FLOAT_ONLY["SQRT"](), 1, mean) if self.is_root else mean
        result = e.times(mean, builder.scalar("factor", factor, e.up_to(factor)), reach)
        result = builder.clamp(builder.requantize(result, job.output), job.spec.activation_range)
        kept = tuple(1 if axis in dims else size for axis, size in enumerate(x.shape))
        shape = kept if keepdim else [n for axis, n in enumerate(x.shape) if axis not in dims]
        return Value.held(result, kept, order).reshaped(shape)


GROUP_NORM, INSTANCE_NORM = GroupNorm("group_norm"), TrackedInstanceNorm("instance_norm")
VAR, STD, NORM = Spread("var", True, False), Spread("std", True, True), Spread("norm", False, True)


@register_op(F.group_norm, torch.group_norm)
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Call:
    return Call(GROUP_NORM, (input,), GroupNormSettings(num_groups, eps), (weight, bias))


@register_op(F.instance_norm)
def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call:
    if running_mean is None:
        return _group_norm(input, input.shape[1], weight, bias, eps)
    settings = BatchNormSettings(eps, use_input_stats, momentum)
    return Call(INSTANCE_NORM, (input,), settings, (running_mean, running_var, weight, bias))


@register_op(torch.instance_norm)
def _native_instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Call:
    return _instance_norm(
        input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


@primitive
def _spread(op: Spread, x: Tensor, dim: Axes, keepdim: bool, correction: float) -> Call:
    axes = [dim] if isinstance(dim, int) else dim or range(x.dim())
    dims = tuple(sorted([axis % x.dim() for axis in axes]))
    return Call(op, (x,), SpreadSettings(dims, bool(keepdim), correction))


def _has_axes(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    return input.dim() > 0 and input.is_floating_point()


def _register_deviation(op: Spread) -> None:
    def moments(
        input: Tensor,
        dim: Axes = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> tuple[Tensor, Any, bool]:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        correction = int(unbiased is not False) if correction is None else correction
        return _spread(op, input, dim, keepdim, correction), dim, keepdim

    @register_fallback(getattr(torch, op.name), getattr(Tensor, op.name), when=_has_axes)
    def alone(*args: Any, **kwargs: Any) -> Tensor:
        return moments(*args, **kwargs)[0]

    @register_fallback(getattr(torch, f"{op.name}_mean"), when=_has_axes)
    def with_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        result, dim, keepdim = moments(input, *args, **kwargs)
        return result, input.mean(dim, keepdim)


_register_deviation(VAR)
_register_deviation(STD)


def _is_euclidean(x: Tensor, ord: float = 2, *args: Any, **kwargs: Any) -> bool:
    return ord == 2 and _has_axes(x)


@register_fallback(torch.linalg.vector_norm, when=_is_euclidean)
def _vector_norm(
    x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """PyTorch's other norms come here by their decompositions."""
    return _spread(NORM, x, dim, keepdim, 0)
