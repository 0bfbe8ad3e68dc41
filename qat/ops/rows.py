"""Reductions along the last axis, as steps of a larger lowering."""

import math

from qat.numerics.scales import QuantParams
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator


def row_means(builder: Builder, x: graph.Tensor, q: QuantParams | None) -> graph.Tensor:
    return _reduce(builder, ops.Mean(True), x, q)


def row_maxima(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    if builder.target.has(ops.ReduceMax.code, x.dtype):
        return _reduce(builder, ops.ReduceMax(True), x, x.q)
    *rows, size = x.shape
    image, count = builder.reshape(x, (1, math.prod(rows), size, 1)), math.prod(rows)
    pool = ops.MaxPool2d(filter_width=size)
    peaks = builder.emit(pool, [image], (1, count, 1, 1), x.q, helper=True)
    return builder.reshape(peaks, (*rows, 1))


def _reduce(
    builder: Builder, operator: Operator, x: graph.Tensor, q: QuantParams | None
) -> graph.Tensor:
    inputs = [x, builder.indices("axes", [len(x.shape) - 1])]
    return builder.emit(operator, inputs, (*x.shape[:-1], 1), q, helper=True)
