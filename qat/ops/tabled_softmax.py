"""Softmax from tables in the file, for long rows, and for runtimes that have no one kernel for it.

A row's sum spans too many octaves for one reciprocal, so the terms are multiplied twice.
"""

import torch

from qat.numerics.scales import INT8_MIN, INT8_STEPS, INT16_MAX, QuantParams
from qat.ops.block_scaling import MOST_TERMS, of_row_means, times, up_to
from qat.ops.rows import below_row_maxima, row_maxima, row_means
from qat.ops.tables import interpolate, look_up
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.ops.activations import INT16_UNIT

_LEAST_EXPONENT = -11.1  # below which a term rounds to zero
_HEADROOM = 1.1  # for the rounding of the terms


def long_softmax(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    """Over the last axis, in int16. Both factors are the root of the reciprocal."""
    count = x.shape[-1]
    terms = _exponentials(builder, x, up_to(_HEADROOM * max(1, count / MOST_TERMS)))
    roots = of_row_means(builder, terms, INT16_UNIT, lambda m: (count * m).clamp(min=1).rsqrt())
    return times(builder, times(builder, terms, roots, INT16_UNIT), roots, INT16_UNIT)


def short_softmax(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    """With smaller tables. A rough reciprocal brings the sum near 1, and a fine one follows.

    That could not correct shares of a few steps, as those of a long row are.
    """
    count, means = x.shape[-1], QuantParams((1 / INT8_STEPS,), INT8_MIN)
    terms = _exponentials(builder, x, INT16_UNIT if x.dtype == "int8" else up_to(_HEADROOM))
    rough = builder.requantize(row_means(builder, terms, INT16_UNIT), means)
    # The greatest sum that rounds to each level, so that no share passes 1.
    gain = look_up(builder, rough, INT16_UNIT, lambda m: 1 / (count * (m + means.scale / 2)))
    shares = times(builder, terms, gain, INT16_UNIT)
    mean, most = row_means(builder, shares, up_to(_HEADROOM / count)), up_to(3 * _HEADROOM)
    fine = interpolate(builder, mean, most, lambda m: 1 / (count * m.clamp(min=0)), sign=1)
    return times(builder, shares, fine, INT16_UNIT)


def _exponentials(builder: Builder, x: graph.Tensor, q: QuantParams) -> graph.Tensor:
    if x.dtype == "int8":
        return look_up(builder, below_row_maxima(builder, x), q, torch.exp)
    inputs = [x, row_maxima(builder, x)]
    # A distance may be twice the range. At a finer scale, one that saturates has a term of zero.
    distances = x.q.widened_to(min(2 * x.q.scale, -_LEAST_EXPONENT / INT16_MAX))
    below = builder.emit(ops.Sub(), inputs, x.shape, distances, helper=True)
    below = builder.requantize(below, up_to(-_LEAST_EXPONENT))
    return interpolate(builder, below, q, torch.exp, sign=-1)
