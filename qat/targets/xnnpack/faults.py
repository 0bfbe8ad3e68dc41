"""Nodes that XNNPACK gets wrong, each with a way round that gives the integers it should have."""

import itertools
import math

from qat.tflite.builder import Builder
from qat.tflite.graph import Node, Tensor
from qat.tflite.target import Fault

_LONGEST_RUN = 4096  # that the int16 accumulators of its SSSE3 kernel hold; AVX2's hold twice that


def _reduced_axes(node: Node) -> set[int]:
    x, axes = node.inputs
    assert axes.data is not None
    return {axis % len(x.shape) for axis in axes.data.flatten().tolist()}


def _sums_a_long_run(node: Node) -> bool:
    if (x := node.inputs[0]).dtype != "int8":
        return False
    reduced = _reduced_axes(node)
    last = itertools.takewhile(
        lambda axis: axis in reduced or x.shape[axis] == 1, reversed(range(len(x.shape)))
    )
    return math.prod(x.shape[axis] for axis in last) > _LONGEST_RUN


def _down_columns(builder: Builder, node: Node) -> Tensor:
    """With a second column, the terms are no longer next to each other, and another kernel runs."""
    x, reduced = node.inputs[0], _reduced_axes(node)
    runs = itertools.groupby(range(len(x.shape)), reduced.__contains__)
    merged = [(is_reduced, math.prod(x.shape[axis] for axis in run)) for is_reduced, run in runs]
    x = builder.reshape(x, (*(size for _, size in merged), 1))
    x = builder.pad(x, [*[(0, 0)] * len(merged), (0, 1)])
    places = builder.indices("axes", [axis for axis, each in enumerate(merged) if each[0]])
    shape = (*(size for is_reduced, size in merged if not is_reduced), 2)
    pairs = builder.tensor(f"{builder.scope}/pairs", shape, node.output.q)
    builder.add(type(node.operator)(), [x, places], [pairs])
    return builder.slice(pairs, [*map(range, shape[:-1]), range(1)])


_OVERFLOWS = "on x86-64, the sum of a long run of elements overflows"
FAULTS = (Fault(("MEAN", "SUM"), _sums_a_long_run, _OVERFLOWS, _down_columns),)
