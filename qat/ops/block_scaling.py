"""Norms and quotients of int16 values that span many octaves.

A square or a reciprocal in int16 keeps only the loudest values. So each row, or each divisor, is
first multiplied by a power of two that brings it near full scale.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import INT8_MIN, INT16_MAX, WHOLE_INT16, QuantParams
from qat.ops.arithmetic import MUL
from qat.ops.broadcasting import lower_broadcast
from qat.ops.rows import row_maxima, row_means
from qat.ops.tables import entries_for, tabulate
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

MOST_TERMS = 2**16  # of a row. MEAN sums them in int32.
_SHORT_ROW = 16


def up_to(max_abs: float) -> QuantParams:
    return QuantParams((max_abs / INT16_MAX,), bits=16)


def as_int16(builder: Builder, x: Value) -> Value:
    q = x.tensor.q
    return x if q.bits == 16 else builder.convert(x, QuantParams((q.scale / 128,), bits=16))


def times(builder: Builder, x: graph.Tensor, y: graph.Tensor, q: QuantParams) -> graph.Tensor:
    shape = tuple(torch.broadcast_shapes(x.shape, y.shape))
    return builder.emit(ops.Mul(), [x, y], shape, q, helper=True)


def squares(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    return times(builder, x, x, up_to((INT16_MAX * x.q.scale) ** 2))


def sizes(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    return builder.emit(ops.Abs(), [x], x.shape, x.q, helper=True)


def _gains(builder: Builder, peaks: graph.Tensor, inverted: bool = False) -> graph.Tensor:
    """For each peak, the greatest power of two up to 256 that leaves it within its type."""
    span = builder.requantize(peaks, QuantParams((128 * peaks.q.scale,), INT8_MIN))
    greatest = 128 * torch.arange(256, device="cpu") + 65  # QUANTIZE rounds twice
    gains = (INT16_MAX / greatest).log2().floor().exp2()
    q = QuantParams((2.0**-14,), bits=16) if inverted else WHOLE_INT16
    return entries_for(builder, span, q.quantize(1 / gains if inverted else gains), q)


def of_row_means(
    builder: Builder, x: graph.Tensor, q: QuantParams, function: Callable[[Tensor], Tensor]
) -> graph.Tensor:
    """A function of the mean of each row, whose terms are not negative and may be mostly small."""
    count, top = x.shape[-1], INT16_MAX * x.q.scale
    if count <= _SHORT_ROW:
        return tabulate(builder, row_means(builder, x, x.q), q, lambda m: function(m.clamp(min=0)))
    # A second mean, which is finer and saturates, gives the small ones half of the table's inputs.
    gain, both = math.sqrt(count), up_to(2 * top)
    fine = row_means(builder, x, up_to(top / gain))
    fine = times(builder, fine, builder.scalar("gain", gain, up_to(gain)), both)
    inputs = [fine, row_means(builder, x, both)]
    total = builder.emit(ops.Add(), inputs, fine.shape, both, helper=True)
    return tabulate(
        builder, total, q, lambda t: function((t / (gain + 1)).maximum(t - top).clamp(min=0))
    )


def row_norms(builder: Builder, x: graph.Tensor, q: QuantParams, share: float = 1) -> graph.Tensor:
    """`sqrt(share * sum(x**2))` along the last axis of a tensor with no negative element."""
    peaks, count = row_maxima(builder, x), share * x.shape[-1]
    terms = squares(builder, times(builder, x, _gains(builder, peaks), x.q))
    loud = QuantParams((x.q.scale * math.sqrt(count),), bits=16)
    norms = of_row_means(builder, terms, loud, lambda m: (count * m).sqrt())
    inverses = _gains(builder, peaks, inverted=True)
    result = times(builder, norms, inverses, q.widened_to(MUL.least_scale(loud, inverses.q)))
    return builder.requantize(result, q)


def unit_rows(builder: Builder, x: graph.Tensor, q: QuantParams) -> graph.Tensor:
    """Each row over its norm."""
    peaks = row_maxima(builder, sizes(builder, x))
    x, count = times(builder, x, _to_full_scale(builder, peaks), x.q), x.shape[-1]
    inverses = up_to(2.1 / (INT16_MAX * x.q.scale))  # a peak is at least half of full scale
    factors = of_row_means(builder, squares(builder, x), inverses, lambda m: (count * m).rsqrt())
    return times(builder, x, factors, q)


def _to_full_scale(builder: Builder, peaks: graph.Tensor) -> graph.Tensor:
    """Gains that bring even a peak of one step to about half of full scale, or more."""
    first = _gains(builder, peaks)
    second = _gains(builder, times(builder, peaks, first, peaks.q))
    return times(builder, first, second, WHOLE_INT16)


def divide(builder: Builder, x: Value, divisor: Value, q: QuantParams) -> Value:
    """Of int16 tensors. A divisor of zero counts as about half a step."""
    source, top = divisor.tensor, INT16_MAX * divisor.tensor.q.scale
    gains, least = _to_full_scale(builder, sizes(builder, source)), top / 2.1
    inverses = tabulate(
        builder,
        times(builder, source, gains, source.q),
        up_to(1 / least),
        lambda y: (1 / y.abs().clamp(min=least)).copysign(y),
    )
    # The least scale at which the product's shift cannot overflow is half that of `x`.
    raised = QuantParams((max(q.scale * top, x.tensor.q.scale / 1.99),), bits=16)
    x = lower_broadcast(builder, ops.Mul(), [x, divisor.held_in(gains)], raised, UNBOUNDED)
    q = q.widened_to(MUL.least_scale(raised, inverses.q))
    return lower_broadcast(builder, ops.Mul(), [x, divisor.held_in(inverses)], q, UNBOUNDED)
