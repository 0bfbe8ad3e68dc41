"""Proofs that a float sum has nothing to round, and so is the same in any order."""

import math
from collections.abc import Mapping

from qat.numerics.scales import FLOAT32_WHOLE_MAX
from qat.tflite import ops
from qat.tflite.graph import Node, Operator, Tensor

FEWEST_FLOAT_WEIGHTS = 2**10  # of a matrix that is worth such sums, in place of the int16 kernel's

Writers = Mapping[Tensor, Node]


def sums_whole_numbers(node: Node, writers: Writers) -> bool:
    if node.output.dtype != "float32" or not isinstance(node.operator, (ops.Sum, ops.Conv2d)):
        return False
    if isinstance(node.operator, ops.Sum):
        weight: float = node.operator.count(node)
    else:
        weight = _greatest_l1_norm(node.inputs[1], node.inputs[2], writers)
    return _whole_bound(node.inputs[0], writers) * weight <= FLOAT32_WHOLE_MAX


def _written_by(kind: type[Operator], tensor: Tensor | None, writers: Writers) -> list[Tensor]:
    """The inputs of its writer, if that is of this kind."""
    node = writers.get(tensor) if tensor else None
    return node.inputs if node and type(node.operator) is kind else []


def _whole_bound(tensor: Tensor, writers: Writers) -> float:
    """Finite if it has been clamped and then rounded."""
    rounded = _written_by(ops.Round, tensor, writers)
    below = rounded and _written_by(ops.Minimum, rounded[0], writers)
    above = below and _written_by(ops.Maximum, below[0], writers)
    ends = [each[1].data for each in (below, above) if each]
    known = [math.ceil(end.abs().max()) for end in ends if end is not None]
    return max(known) if len(known) == 2 else math.inf


def _greatest_l1_norm(weights: Tensor, bias: Tensor, writers: Writers) -> float:
    levels = next(iter(_written_by(ops.Dequantize, weights, writers)), None)
    if levels is None or levels.data is None or bias.data is None or bias.data.any():
        return math.inf
    is_whole = (levels.q.scales, levels.q.zero_point) == ((1.0,), 0)
    return int(levels.data.flatten(1).int().abs().sum(1).max()) if is_whole else math.inf
