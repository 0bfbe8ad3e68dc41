"""Layer norm and RMS norm on plain int32, which `int32.py` explains."""

import math
from typing import NamedTuple

import torch

from qat.numerics.fixed_point import INT32_MAX
from qat.numerics.scales import INT8_STEPS, INT16_MAX, QuantParams
from qat.ops.int32 import Int32
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Tensor

_SIZES = range(16, 8000)  # a shorter row's root is too coarse, and a longer one's sum too great
_SLACK = 1.25  # for the error of a small root
_LEAST_FRACTION_BITS = {8: 18, 16: 8}
_USUAL_DEVIATION = 32  # of an int8 row, in steps
_LEAST_SUM = 16


class Settings(NamedTuple):
    centres: bool
    eps: float
    weight: torch.Tensor
    bias: torch.Tensor


def int32_norm(builder: Builder, x: Tensor, settings: Settings, q: QuantParams) -> Tensor | None:
    """Over the last axis. None if 32 bits would not be precise enough."""
    size, (least, greatest) = x.shape[-1], q.limits
    # The result is counted in steps, down from the top of its range.
    gains = settings.weight.double().cpu().flatten() / q.scale
    tops = greatest + 0.5 - q.zero_point - settings.bias.double().cpu().flatten() / q.scale
    peak = max(float(gains.abs().max()), 1)
    reach = _SLACK * math.sqrt(size) * peak + float(tops.abs().max()) + 2**q.bits
    bits, eps = int(math.log2(INT32_MAX / reach)), settings.eps / x.q.scale**2
    if size not in _SIZES or bits < _LEAST_FRACTION_BITS[q.bits] or eps > 4 ** (x.q.bits - 4):
        return None
    e = Int32(builder)
    if x.dtype == "int8":
        normal, unit = _normalize_int8(e, x, settings.centres, eps, peak * 2**bits)
    else:
        normal, unit = _normalize_int16(e, x, settings.centres, eps)
    below = e.excess(
        (tops * 2**bits).round() - 1, e.times(normal, (gains * 2**bits / unit).round())
    )
    above = e.excess(2 ** (q.bits + bits) - 1, below)
    levels = e.times(e.plus(above, least * 2**bits), 2 ** (32 - q.bits - bits))
    return e.high_bytes(levels, 32 - q.bits, q)


def _normalize_int8(
    e: Int32, x: Tensor, centres: bool, eps: float, resolution: float
) -> tuple[Tensor, float]:
    """Rows of unit variance, and the integer that stands for 1.

    Each row's gain and each channel's weight share the `resolution` of their product.
    """
    size, spread = x.shape[-1], INT8_STEPS / 2 + 0.5 if centres else INT8_STEPS
    # Room below a step for the mean, as far as the sum of squares allows.
    finer = min(16, int(math.sqrt(INT32_MAX / size / (spread**2 + eps + 1))))
    wide = e.times(e.builder.raw(x), finer)
    wide = e.minus(wide, e.mean(wide) if centres else x.q.zero_point * finer)
    floor = max(round(eps * size * finer**2), _LEAST_SUM)
    total = e.plus(e.reduce(ops.Sum, e.times(wide, wide)), floor)
    unit = math.sqrt(resolution * finer * _USUAL_DEVIATION)
    return e.times(wide, e.over_root(round(unit * math.sqrt(size)), total)), unit


def _normalize_int16(e: Int32, x: Tensor, centres: bool, eps: float) -> tuple[Tensor, float]:
    """Squares of int16 do not fit, so each row is first scaled to a peak near 2**15."""
    size, wide = x.shape[-1], e.builder.raw(x)
    wide = e.minus(wide, e.mean(wide)) if centres else wide
    ends = e.reduce(ops.ReduceMax, wide), e.minus(0, e.reduce(ops.ReduceMin, wide))
    root_eps = math.sqrt(eps)  # which the peak includes, so that it too fits once it is scaled
    gain = e.over(INT16_MAX * 2**16, e.plus(e.emit(ops.Maximum(), *ends), int(root_eps) + 1))
    wide = e.high_half(e.times(wide, gain))
    total = e.reduce(ops.Sum, e.high_half(e.times(wide, wide)))
    if root_eps > 2**-8:
        # Whichever of the two constants is greater loses less to rounding.
        if root_eps > 2**8:
            scaled = e.over(e.times(gain, round(root_eps)), 2**16)
        else:
            scaled = e.over(gain, round(2**16 / root_eps))
        total = e.plus(total, e.over(e.times(e.over(e.times(scaled, scaled), 2**13), size), 8))
    # The sum is about 2**14 or more, and the result at most the root of the size.
    finer = int(math.sqrt(INT32_MAX / (2**15 * size + _LEAST_SUM)))
    total = e.plus(e.times(total, finer**2), _LEAST_SUM)
    numerator = int(INT16_MAX * 2**8 * finer / _SLACK)
    unit = numerator / finer / 2**8 / math.sqrt(size)
    return e.high_half(e.times(wide, e.over_root(numerator, total))), unit
