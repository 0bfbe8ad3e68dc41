"""XNNPACK's arithmetic for int8. Levels are counted from real zero, and ties go to even."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from qat.numerics.scales import INT8_MAX, INT8_MIN, QuantParams
from qat.numerics.tables import exp_in_float64, multiply_add


def ratio(source: float, result: float, factor: float = 1) -> float:
    """`source * factor / result`, with each step in float32."""
    return float(np.float32(source) * np.float32(factor) / np.float32(result))


def levels(real: Tensor, qparams: Tensor) -> Tensor:
    """Its QUANTIZE multiplies by the reciprocal of the scale."""
    scale, lowest, highest = qparams
    return (real.float() * scale.reciprocal()).round().clamp(lowest, highest)


def rescale(sums: Tensor, multiplier: Tensor | float) -> Tensor:
    return (sums.float() * multiplier).round()


def rescale_coarsely(x: Tensor, multiplier: float) -> Tensor:
    """By a multiplier of 8 fraction bits, ties upward."""
    return (x.long() * round(256 * multiplier) + 128) >> 8


def weighted_sum(first: Tensor, second: Tensor, factors: tuple[float, float]) -> Tensor:
    shift = 21 - math.frexp(max(map(abs, factors)))[1]
    a, b = (round(factor * 2**shift) for factor in factors)
    return (first.long() * a + second.long() * b + (1 << (shift - 1))) >> shift


def reduce(
    sums: Tensor,
    count: int,
    share: float,
    source: QuantParams,
    q: QuantParams,
    fused: tuple[bool, bool] = (False, False),
) -> Tensor:
    """Sums of `count` raw values, times `share`, as raw values on `q`.

    `fused` is for the two multiply-adds: that of the offset, and that of each sum.
    """
    scale = ratio(ratio(source.scale, q.scale), 1, share)
    zeros = torch.tensor(-count * source.zero_point, dtype=torch.float32, device="cpu")
    offset = float(multiply_add(zeros, scale, q.zero_point, fused[0]))
    return _saturated(multiply_add(sums.float(), scale, offset, fused[1]))


def table(function: Callable[[Tensor], Tensor], source: QuantParams, q: QuantParams) -> Tensor:
    inputs = source.dequantize(torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu"))
    return _saturated(function(inputs) * ratio(1, q.scale) + q.zero_point)


def logistic(x: Tensor) -> Tensor:
    power = exp_in_float64(x.clamp(-100, 100))
    return (power / (1 + power)).float()


def _saturated(real: Tensor) -> Tensor:
    return real.round().clamp(INT8_MIN, INT8_MAX).to(torch.int8)
