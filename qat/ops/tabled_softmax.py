"""Softmax from tables in the file, for long rows, and for runtimes that have no one kernel for it.

A row's sum spans too many octaves for its reciprocal to be precise in int16. So the terms are
multiplied twice by the root of that.
"""

import torch

from qat.numerics.scales import INT8_MAX, INT16_MAX, QuantParams
from qat.ops.block_scaling import MOST_TERMS, of_row_means, times, up_to
from qat.ops.rows import row_maxima
from qat.ops.tables import interpolate, look_up
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.ops.activations import INT16_UNIT

_LEAST_EXPONENT = -11.1  # below which a term rounds to zero
_HEADROOM = 1.1  # for the rounding of the terms


def tabled_softmax(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    """Over the last axis, in int16."""
    count = x.shape[-1]
    terms = _exponentials(builder, x, up_to(_HEADROOM * max(1, count / MOST_TERMS)))
    roots = of_row_means(builder, terms, INT16_UNIT, lambda m: (count * m).clamp(min=1).rsqrt())
    return times(builder, times(builder, terms, roots, INT16_UNIT), roots, INT16_UNIT)


def _exponentials(builder: Builder, x: graph.Tensor, q: QuantParams) -> graph.Tensor:
    inputs = [x, row_maxima(builder, x)]
    if x.dtype == "int8":
        distances = QuantParams((x.q.scale,), INT8_MAX)
        below = builder.emit(ops.Sub(), inputs, x.shape, distances, helper=True)
        return look_up(builder, below, q, torch.exp)
    # A distance may be twice the range. At a finer scale, one that saturates has a term of zero.
    distances = x.q.widened_to(min(2 * x.q.scale, -_LEAST_EXPONENT / INT16_MAX))
    below = builder.emit(ops.Sub(), inputs, x.shape, distances, helper=True)
    below = builder.requantize(below, up_to(-_LEAST_EXPONENT))
    return interpolate(builder, below, q, torch.exp, sign=-1)
