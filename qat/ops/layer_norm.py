"""Layer norm and RMS norm. The runtime has no kernel, so they are built from int16 ops."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.scales import INT16_MAX, Format, Quantization, shift_safe_scale
from qat.ops.base import Call, Lowering, Op, spelled
from qat.ops.constants import require_finite
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value

_VARIANCE_HEADROOM = 2  # over the observed greatest, since training does not model its saturation
_LEAST_VARIANCE = 16  # the level below which its inverse root saturates


class LayerNorm(Op):
    """Settings are the count of last axes and epsilon. Parameters are the weight and the bias."""

    absorbs_clamp = False
    has_weights = True
    inner_formats = (Format.INT16,)

    def __init__(self, name: str, centres: bool) -> None:
        super().__init__(name)
        self.centres = centres

    def compute(self, call: Call) -> Tensor:
        (x,), (count, eps), (weight, bias) = call.operands, call.settings, call.parameters
        if self.centres:
            return F.layer_norm(x, x.shape[-count:], weight, bias, eps)
        return F.rms_norm(x, list(x.shape[-count:]), weight, eps)

    def inner_values(self, call: Call) -> list[Tensor]:
        rows, eps = call.operands[0].detach().flatten(-call.settings[0]).float(), call.settings[1]
        centred = rows - rows.mean(-1, keepdim=True) if self.centres else rows
        return [(centred.square().mean(-1) + eps) * _VARIANCE_HEADROOM]

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), (count, eps), is_integer = job.operands, job.layer.settings, job.output is not None
        size = math.prod(x.shape[-count:])
        source = builder.arrange(x.reshaped((*x.shape[:-count], size)))
        column = (*source.shape[:-1], 1)

        def at(scale: float) -> Quantization | None:
            return Quantization((scale,), bits=16) if is_integer else None

        def emit(operator: Operator, scale: float, *inputs: graph.Tensor) -> graph.Tensor:
            shape = column if isinstance(operator, ops.Mean) else inputs[0].shape
            return builder.emit(operator, inputs, shape, at(scale), helper=True)

        def constant(name: str, real: Tensor, scale: float) -> graph.Tensor:
            require_finite(builder, real)
            real, q = real.detach().float().flatten(), at(scale)
            return builder.constant(f"{builder.scope}.{name}", q.quantize(real) if q else real, q)

        # Room for a difference from the mean, which may span the input's whole range.
        step = source.q.scale * 2.0 ** (source.q.bits - 15) if is_integer else 1
        centred = builder.convert(Value.stored(source), at(step)).tensor
        axes = builder.indices("axes", [len(column) - 1])
        if self.centres:
            centred = emit(ops.Sub(), step, centred, emit(ops.Mean(True), step, centred, axes))
        squares = emit(ops.Mul(), step**2 * 2**15, centred, centred)
        least = shift_safe_scale(INT16_MAX * size, step**2 * 2**15 / size)
        unit = max(job.inner[0].scale, least) if is_integer else 1
        variance = emit(ops.Mean(True), unit, squares, axes)
        if not is_integer or eps >= unit / 2:
            variance = emit(ops.Add(), unit, variance, builder.scalar("eps", eps, at(unit)))
        inverse = emit(ops.Rsqrt(), (_LEAST_VARIANCE * unit) ** -0.5 / INT16_MAX, variance)
        result = emit(ops.Mul(), math.sqrt(size) / INT16_MAX, centred, inverse)

        weight, bias = job.parameters
        reach = INT16_MAX if job.output is None else job.output.scale * job.output.reach
        step = (reach + (0 if bias is None else float(bias.abs().max()))) / INT16_MAX
        weight = torch.ones(1) if weight is None else weight
        peak = max(float(weight.abs().max()), 2.0**-20)
        result = emit(ops.Mul(), step, result, constant("weight", weight, peak / INT16_MAX))
        if bias is not None:
            result = emit(ops.Add(), step, result, constant("bias", bias, step))
        return builder.convert(Value.stored(result), job.output).reshaped(x.shape)


LAYER_NORM, RMS_NORM = LayerNorm("layer_norm", True), LayerNorm("rms_norm", False)


@spelled(F.layer_norm, torch.layer_norm)
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Call:
    return Call(LAYER_NORM, (input,), (len(normalized_shape), eps), (weight, bias))


@spelled(F.rms_norm, torch.rms_norm)
def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Call:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return Call(RMS_NORM, (input,), (len(normalized_shape), eps), (weight, None))
