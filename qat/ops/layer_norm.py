"""Layer norm and RMS norm. The runtime has no kernel, so they are built from int16 ops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.constants import require_finite
from qat.core.op import (
    Call,
    ChannelGains,
    FusedOpSpec,
    Lowering,
    Op,
)
from qat.core.registry import register_op
from qat.numerics.scales import INT16_MAX, QuantParams
from qat.ops.arithmetic import MUL
from qat.ops.float32 import LONGEST_FLOAT_ROW, float32_norm, may_use_float32
from qat.ops.int32 import has_slow_int16
from qat.ops.int32_norm import Settings, int32_norm
from qat.ops.pointwise import rsqrt
from qat.ops.rows import row_maxima, row_means
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value

# LiteRT's int16 RSQRT is a table with a knot every 128 levels, and is of no use below the first.
_FIRST_KNOT = 128 / INT16_MAX
_HEADROOM = 1.2  # for that table's error near the knot
_LONGEST_SUM = 2**16 - 1  # of int16 terms, in the int32 of MEAN


class LayerNormSettings(NamedTuple):
    axis_count: int  # of the last axes
    eps: float


class LayerNorm(Op):
    """Parameters are the weight and the bias."""

    absorbs_clamp = False
    has_weights = owns_result = True

    def __init__(self, name: str, centres: bool) -> None:
        super().__init__(name)
        self.centres = centres

    def compute(self, call: Call[LayerNormSettings]) -> Tensor:
        (x,), (count, eps), (weight, bias) = call.operands, call.settings, call.parameters
        if self.centres:
            return F.layer_norm(x, x.shape[-count:], weight, bias, eps)
        return F.rms_norm(x, list(x.shape[-count:]), weight, eps)

    def channel_gains(
        self, spec: FusedOpSpec, parameters: Sequence[Tensor | None], rank: int
    ) -> ChannelGains | None:
        weight, bias = parameters
        return None if weight is None or weight.dim() > 1 else ChannelGains(weight, bias, rank - 1)

    def lower(self, builder: Builder, job: Lowering[LayerNormSettings]) -> Value:
        (x,), (count, eps), (weight, bias) = job.operands, job.settings, job.parameters
        size, e = math.prod(x.shape[-count:]), Emitter(builder, job.output is not None)
        source = builder.arrange(x.reshaped((*x.shape[:-count], size)))
        require_finite(builder, weight)
        require_finite(builder, bias)
        weight = torch.ones(1) if weight is None else weight.detach()
        if job.output and has_slow_int16(builder):
            offsets = torch.zeros(1) if bias is None else bias.detach()
            settings = Settings(self.centres, eps, weight, offsets)
            in_float = may_use_float32(builder) and size <= LONGEST_FLOAT_ROW
            form = float32_norm if in_float else int32_norm
            if fast := form(builder, source, settings, job.output):
                return Value.stored(fast).reshaped(x.shape)

        centred, max_abs = e.centred(source, self.centres)
        if job.output:
            result = normalize_integers(e, centred, max_abs, eps)
        else:
            variance = e.plus(e.mean(e.times(centred, centred, 1), 1), eps, 1)
            result = e.times(centred, e.rsqrt(variance, 1), 1)

        max_abs = job.output.scale * job.output.max_abs if job.output else 1
        max_abs += 0 if bias is None else float(bias.abs().max())
        peak = max(float(weight.abs().max()), 2.0**-20)
        result = e.times(result, e.constant("weight", weight, peak), max_abs)
        if bias is not None:
            result = e.emit(ops.Add(), max_abs, result, e.constant("bias", bias, max_abs))
        return builder.convert(Value.stored(result), job.output).reshaped(x.shape)


@dataclass
class Emitter:
    """Each result is int16 up to a given `max_abs`, or else float."""

    builder: Builder
    is_integer: bool

    def up_to(self, max_abs: float) -> QuantParams | None:
        return QuantParams((max_abs / INT16_MAX,), bits=16) if self.is_integer else None

    def emit(self, operator: Operator, max_abs: float, *inputs: graph.Tensor) -> graph.Tensor:
        return self.builder.emit(
            operator, inputs, inputs[0].shape, self.up_to(max_abs), helper=True
        )

    def centred(self, x: graph.Tensor, centres: bool = True) -> tuple[graph.Tensor, float]:
        """Each row less its mean, with room for the input's whole range, and that `max_abs`."""
        max_abs = x.q.scale * 2.0 ** (x.q.bits - 15) * INT16_MAX if self.is_integer else 1
        x = self.builder.requantize(x, self.up_to(max_abs))
        return self.emit(ops.Sub(), max_abs, x, self.mean(x, max_abs)) if centres else x, max_abs

    def constant(
        self, name: str, real: Tensor, max_abs: float, shape: Sequence[int] = (-1,)
    ) -> graph.Tensor:
        real, q = real.detach().float().reshape(shape), self.up_to(max_abs)
        return self.builder.constant(
            f"{self.builder.scope}.{name}", q.quantize(real) if q else real, q
        )

    def times(self, x: graph.Tensor, factor: graph.Tensor, max_abs: float) -> graph.Tensor:
        least = MUL.least_scale(x.q, factor.q) * INT16_MAX if self.is_integer else 0
        return self.emit(ops.Mul(), max(max_abs, least), x, factor)

    def plus(self, x: graph.Tensor, number: float, max_abs: float) -> graph.Tensor:
        term = self.builder.scalar("floor", number, self.up_to(max_abs))
        return self.emit(ops.Add(), max_abs, x, term)

    def mean(self, x: graph.Tensor, max_abs: float) -> graph.Tensor:
        *rows, size = x.shape
        if self.is_integer and (parts := -(-size // _LONGEST_SUM)) > 1:
            # The few zeros that even out the parts move the mean by under a step.
            x = self.builder.pad(x, [*[(0, 0)] * len(rows), (0, -size % parts)])
            x = self.builder.reshape(x, (math.prod(rows), parts, x.shape[-1] // parts))
            means = self.mean(x, min(max_abs * parts, x.q.scale * INT16_MAX))
            x = self.builder.reshape(means, (*rows, parts))
        return row_means(self.builder, x, self.up_to(max_abs))

    def peak(self, x: graph.Tensor) -> graph.Tensor:
        sizes = self.builder.emit(ops.Abs(), [x], x.shape, x.q, helper=True)
        return row_maxima(self.builder, sizes)

    def rsqrt(self, x: graph.Tensor, max_abs: float) -> graph.Tensor:
        return rsqrt(self.builder, x, self.up_to(max_abs), helper=True)

    def rough_rsqrt(self, x: graph.Tensor, floor: float, max_abs: float) -> graph.Tensor:
        """Of `x + floor`, to within a few percent."""
        shifted = self.plus(x, floor, max_abs + floor)
        return self.rsqrt(shifted, math.sqrt(_HEADROOM / floor))


def normalize_integers(
    e: Emitter, x: graph.Tensor, max_abs: float, eps: float, limit: float | None = None
) -> graph.Tensor:
    """Squares of int16 would lose every row that is far quieter than the loudest.

    So each row is first scaled to a peak near 1. That gain may be rough, as the norm undoes it.
    A `limit` on the result is for rows so long that their variance may be far below the peak.
    """
    floor, root_size = max(max_abs * _FIRST_KNOT, math.sqrt(eps)), math.sqrt(x.shape[-1])
    root = e.rough_rsqrt(e.peak(x), floor, max_abs)
    gain = e.times(root, root, _HEADROOM / floor)
    x, most = e.times(x, gain, _HEADROOM), _HEADROOM**2
    squares, has_eps = e.times(x, x, most), eps / floor**2 > 1 / INT16_MAX
    variance = e.mean(squares, most)
    if has_eps:
        weight = e.builder.scalar("eps", eps, e.up_to(eps))
        share = e.times(e.times(gain, gain, most / floor**2), weight, most)
        variance = e.emit(ops.Add(), most, variance, share)
    # The table again, on what its rough first answer leaves, which is near 1.
    first = e.rough_rsqrt(variance, most * _FIRST_KNOT, most)
    if limit is None:
        rest = e.times(e.times(variance, first, most), first, most)
    else:  # the variance has too few levels, so it is taken again
        top, root_size = _HEADROOM / (most * _FIRST_KNOT), min(root_size, limit)
        terms = e.times(squares, e.times(first, first, top), most * min(top, x.shape[-1]))
        rest = e.mean(terms, most)
        if has_eps:
            weight = e.builder.scalar("eps", math.sqrt(eps), e.up_to(math.sqrt(eps)))
            share = e.times(e.times(gain, weight, _HEADROOM), first, _HEADROOM)
            rest = e.emit(ops.Add(), most, rest, e.times(share, share, most))
    inverse = e.times(first, e.rsqrt(rest, 12), 2 * max(root_size, 16))
    return e.times(x, inverse, min(root_size, max_abs / math.sqrt(eps or 1e-30)))


LAYER_NORM, RMS_NORM = LayerNorm("layer_norm", True), LayerNorm("rms_norm", False)


@register_op(F.layer_norm, torch.layer_norm)
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Call:
    return Call(LAYER_NORM, (input,), LayerNormSettings(len(normalized_shape), eps), (weight, bias))


@register_op(F.rms_norm, torch.rms_norm)
def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Call:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return Call(RMS_NORM, (input,), LayerNormSettings(len(normalized_shape), eps), (weight, None))
