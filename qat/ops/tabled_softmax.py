"""Softmax from tables in the file, for a target whose runtimes have no one kernel for it.

A row's sum spans too many octaves for one table of reciprocals. So the terms are first scaled by a
rough one, which brings their sum near 1, and then by the fine reciprocal of that.
"""

import torch

from qat.numerics.scales import INT8_MAX, INT8_MIN, INT8_STEPS, INT16_MAX, QuantParams
from qat.ops.rows import row_maxima, row_means
from qat.ops.tables import interpolate, look_up
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.ops.activations import INT16_UNIT

_LEAST_EXPONENT = -11.1  # below which a term rounds to zero
_HEADROOM = 1.1  # for the rounding of the terms


def tabled_softmax(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    """Over the last axis, in int16."""
    count, terms = x.shape[-1], _exponentials(builder, x)

    def times(first: graph.Tensor, second: graph.Tensor) -> graph.Tensor:
        return builder.emit(ops.Mul(), [first, second], x.shape, INT16_UNIT, helper=True)

    means = QuantParams((1 / INT8_STEPS,), INT8_MIN)
    rough = builder.requantize(row_means(builder, terms, INT16_UNIT), means)
    # The greatest sum that rounds to each level, so that no share passes 1.
    gain = look_up(builder, rough, INT16_UNIT, lambda m: 1 / (count * (m + means.scale / 2)))
    shares = times(terms, gain)
    mean = row_means(builder, shares, _up_to(_HEADROOM / count))
    most = _HEADROOM * max(3, count * means.scale / 2)
    fine = interpolate(builder, mean, _up_to(most), lambda m: 1 / (count * m.clamp(min=0)), sign=1)
    return times(shares, fine)


def _exponentials(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    inputs = [x, row_maxima(builder, x)]
    if x.dtype == "int8":
        distances = QuantParams((x.q.scale,), INT8_MAX)
        below = builder.emit(ops.Sub(), inputs, x.shape, distances, helper=True)
        return look_up(builder, below, INT16_UNIT, torch.exp)
    # A distance may be twice the range. At a finer scale, one that saturates has a term of zero.
    distances = x.q.widened_to(min(2 * x.q.scale, -_LEAST_EXPONENT / INT16_MAX))
    below = builder.emit(ops.Sub(), inputs, x.shape, distances, helper=True)
    below = builder.requantize(below, _up_to(-_LEAST_EXPONENT))
    return interpolate(builder, below, _up_to(_HEADROOM), torch.exp, sign=-1)


def _up_to(max_abs: float) -> QuantParams:
    return QuantParams((max_abs / INT16_MAX,), bits=16)
