"""Kernels with one multiplier multiply or divide two scales in float32 there, not in float64."""

from typing import Any

import numpy as np
import torch

from qat.kernels.integer import Rounding
from qat.numerics.fixed_point import rescale, split_number
from qat.tflite.agreement.proofs import agree_at_thresholds
from qat.tflite.graph import Node


def depends_on_precision(node: Node) -> bool:
    """Whether that changes the result for any sum."""
    q = node.output.quantization
    if q is None or len(node.inputs[1].q.scales) > 1:
        return False
    first, second = (tensor.q.scale for tensor in node.inputs[:2])
    reals = [first * second / q.scale, float(np.float32(first) * np.float32(second)) / q.scale]
    if q.bits == 16:  # only the upper half of the multiplier is used
        parts = map(split_number, reals)
        return len({(mantissa + 2**15 >> 16) * 2.0**exponent for mantissa, exponent in parts}) > 1
    each = torch.tensor(reals, dtype=torch.float64, device="cpu").split(1)
    return reals[0] != reals[1] and not agree_at_thresholds(
        each, [Rounding.TWICE] * 2, q.zero_point, q.limits
    )


def require_either_precision(node: Node) -> None:
    node.require(not depends_on_precision(node), "scales whose product may be rounded to float32")


def relu_depends_on_precision(node: Node) -> bool:
    """Of a plain or a leaky one."""
    if (q := node.output.quantization) is None:
        return False
    source, slope = node.inputs[0].q, np.float32(getattr(node.operator, "alpha", 0))
    x = torch.arange(source.limits[0], source.limits[1] + 1, device="cpu") - source.zero_point

    def results(real: Any) -> torch.Tensor:
        scale, output = real(source.scale), real(q.scale)
        above, below = (rescale(x, float(scale * real(f) / output)) for f in (1, slope))
        return (above.where(x >= 0, below) + q.zero_point).clamp(*q.limits)

    return not results(np.float64).equal(results(np.float32))


def require_either_ratio(node: Node) -> None:
    """Most int8 scales serve, so one is searched for. An int16 node is rewritten instead."""
    differs = node.output.dtype == "int8" and relu_depends_on_precision(node)
    node.require(not differs, "scales whose ratio may be rounded to float32")
