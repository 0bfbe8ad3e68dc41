"""Reductions along the last axis, as steps of a larger lowering."""

import math
from collections.abc import Callable, Sequence

from qat.numerics.scales import INT8_MAX, QuantParams
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value, cheapest_order, permuted


def as_rows(
    builder: Builder, x: Value, axes: Sequence[int], keepdim: bool
) -> tuple[graph.Tensor, Callable[[graph.Tensor], Value]]:
    """A matrix whose rows run over `axes`, and the way back from one result for each row."""
    stored = cheapest_order([x])
    order = tuple(sorted(stored, key=lambda axis: axis in axes))
    size = math.prod(permuted(x.shape, tuple(axes)))
    rows = builder.reshape(builder.arrange(x, order), (x.tensor.size // size, size))
    whole = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    shape = [n for axis, n in enumerate(whole) if keepdim or axis not in axes]
    return rows, lambda result: Value.held(result, whole, order).reshaped(shape)


def row_means(builder: Builder, x: graph.Tensor, q: QuantParams | None) -> graph.Tensor:
    return reduce_rows(builder, ops.Mean(True), x, q)


def row_maxima(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    if builder.target.has(ops.ReduceMax.code, x.dtype):
        return reduce_rows(builder, ops.ReduceMax(True), x, x.q)
    *rows, size = x.shape
    image, count = builder.reshape(x, (1, math.prod(rows), size, 1)), math.prod(rows)
    pool = ops.MaxPool2d(filter_width=size)
    peaks = builder.emit(pool, [image], (1, count, 1, 1), x.q, helper=True)
    return builder.reshape(peaks, (*rows, 1))


def below_row_maxima(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    """Of an int8 tensor. Every distance has a level, so nothing is rounded."""
    inputs, distances = [x, row_maxima(builder, x)], QuantParams((x.q.scale,), INT8_MAX)
    return builder.emit(ops.Sub(), inputs, x.shape, distances, helper=True)


def reduce_rows(
    builder: Builder, operator: Operator, x: graph.Tensor, q: QuantParams | None
) -> graph.Tensor:
    inputs = [x, builder.indices("axes", [len(x.shape) - 1])]
    return builder.emit(operator, inputs, (*x.shape[:-1], 1), q, helper=True)
