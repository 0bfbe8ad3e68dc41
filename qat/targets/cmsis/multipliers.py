"""Kernels with one multiplier take the product of two scales in float32 there, not in float64."""

import numpy as np
import torch

from qat.kernels.integer import Rounding
from qat.numerics.fixed_point import split_number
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
