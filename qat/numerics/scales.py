"""From ranges and weights to scales and integers.

`QuantParams` holds a tensor's scale and zero point in Python. In training they stay on the device,
as a *qparams row*: float32 (scale, lowest level, highest level), with levels counted from real
zero. A scale of zero says that no range is known yet.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import numpy as np
import torch
from torch import Tensor

from qat.numerics.fixed_point import round_away

INT8_MIN = -128
INT8_MAX = 127
INT8_STEPS = 255
INT16_MIN = -32768
INT16_MAX = 32767
FLOAT32_WHOLE_MAX = 2**24  # float32 holds every whole number up to this
CELL_FRACTION_BITS = range(9, 16)  # the fused LSTM's limits
FUSED_CELL_LIMIT = 2.0 ** (15 - CELL_FRACTION_BITS[0])

# SOFTMAX aborts the process on an input scale of 2**-26 or less.
ACTIVATION_SCALE_FLOOR = 2.0**-24
# Keeps the bias scale, a product of two scales, far from float32's smallest number.
WEIGHT_SCALE_FLOOR = 2.0**-40
# Rounding at most doubles a weight, so sums within this before rounding fit in int32 after it.
ACCUMULATOR_BUDGET = 2.0**30 - 2.0**12


@dataclass(frozen=True)
class QuantParams:
    """real = scale * (integer - zero_point), with one scale, or one per index of `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0
    bits: int = 8  # of an activation
    is_unsigned: bool = False  # as only an input or output of a file may be

    def __post_init__(self) -> None:
        # Files hold float32, and all arithmetic must start from what the file holds.
        object.__setattr__(self, "scales", tuple(np.asarray(self.scales, np.float32).tolist()))

    @classmethod
    def from_row(cls, row: Sequence[float]) -> Self:
        scale, lowest, highest = row
        if highest - lowest > INT8_STEPS:
            return cls((scale,), bits=16)
        return cls((scale,), INT8_MIN - int(lowest))

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.is_unsigned else torch.int8 if self.bits == 8 else torch.int16

    @property
    def max_abs(self) -> int:
        """The greatest distance from real zero, in steps, at any zero point."""
        return INT8_STEPS if self.bits == 8 else -INT16_MIN

    @property
    def limits(self) -> tuple[int, int]:
        least = 0 if self.is_unsigned else -(2 ** (self.bits - 1))
        return least, least + 2**self.bits - 1

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    @property
    def row(self) -> tuple[float, float, float]:
        least, greatest = self.limits
        return self.scale, float(least - self.zero_point), float(greatest - self.zero_point)

    def with_sign(self, is_unsigned: bool) -> Self:
        """The same levels as int8 or as uint8."""
        shift = INT8_MIN * (self.is_unsigned - is_unsigned)
        return replace(self, zero_point=self.zero_point + shift, is_unsigned=is_unsigned)

    def widened_to(self, scale: float) -> Self:
        return self if self.scale >= scale else replace(self, scales=(scale,))

    def level(self, real: float) -> int:
        """The integer nearest to `real`."""
        return int(self.quantize(torch.tensor(real, dtype=torch.float32, device="cpu")))

    def quantize(self, real: Tensor) -> Tensor:
        """As the reference QUANTIZE rounds."""
        # Dividing by a Python number would multiply by its reciprocal on a GPU.
        scale = real.new_full((), self.scale, dtype=torch.float32)
        levels = (real.float() / scale).clamp_(*self.row[1:])
        return (round_away(levels) + self.zero_point).to(self.dtype)

    def dequantize(self, integers: Tensor) -> Tensor:
        return (integers.float() - self.zero_point) * self.scale


def int8_qparams(low: Tensor, high: Tensor) -> Tensor:
    """The int8 qparams rows, shaped [..., 3], that cover [low, high] and hold zero exactly."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    # Halves cannot overflow, and put a symmetric range's zero exactly between two levels.
    half = (high * 0.5 - low * 0.5).clamp(min=ACTIVATION_SCALE_FLOOR * INT8_STEPS / 2)
    zero_point = round_away(INT8_MIN - low * 0.5 / half * INT8_STEPS)
    scale = (half * (2 / INT8_STEPS)).clamp(min=ACTIVATION_SCALE_FLOOR)
    return torch.stack([scale, INT8_MIN - zero_point, INT8_MAX - zero_point], dim=-1)


WHOLE_INT16 = QuantParams((1.0,), bits=16)  # whose levels are their own values


class QScheme(Enum):
    """How an observed range becomes a scale and a zero point."""

    INT8 = "int8"
    # The same, but never shared with a tensor that is no recurrent state.
    INT8_STATE = "int8 state"
    INT8_BALANCED = "int8 over a range as wide below zero as above"
    INT8_SYMMETRIC = "int8 with a zero point of 0"
    INT16 = "int16"
    INT16_POWER = "int16 at a power of two"
    INT16_CELL = "int16 at a power of two, up to a range of 1024"
    INT16_WIDE_CELL = "int16 at a power of two, for a range from 32 to 1024"

    @staticmethod
    def plain(bits: int) -> "QScheme":
        return QScheme.INT16 if bits == 16 else QScheme.INT8

    @property
    def bits(self) -> int:
        return 16 if self.name.startswith("INT16") else 8

    @property
    def is_cell(self) -> bool:
        return self.name.endswith("CELL")

    @property
    def fraction_bits(self) -> range:
        """Those that it may have, if its scale is a power of two."""
        if self.is_cell:
            return range(5, 11 if self is QScheme.INT16_WIDE_CELL else 16)
        return CELL_FRACTION_BITS if self is QScheme.INT16_POWER else range(0)

    def qparams(self, low: Tensor, high: Tensor) -> Tensor:
        if self in (QScheme.INT8, QScheme.INT8_STATE):
            return int8_qparams(low, high)
        max_abs = torch.maximum(low.abs(), high.abs())
        if self is QScheme.INT8_BALANCED:
            return int8_qparams(-max_abs, max_abs)
        greatest = 2 ** (self.bits - 1) - 1
        scale = (max_abs * (1 / greatest)).clamp(min=ACTIVATION_SCALE_FLOOR)
        if choices := self.fraction_bits:
            scale = torch.full_like(max_abs, 2.0 ** -choices[0])
            for bits in choices[1:]:
                scale = scale.masked_fill(max_abs <= 2.0 ** (15 - bits), 2.0**-bits)
        highest = torch.full_like(scale, greatest)
        return torch.stack([scale, -highest - 1, highest], dim=-1)

    def covering(self, low: float, high: float) -> QuantParams:
        """For a range that the user gives. As in PCM, int16 ends one step short of it."""
        if self is QScheme.INT16:
            scale = max(max(-low, high) / -INT16_MIN, ACTIVATION_SCALE_FLOOR)
            return QuantParams((scale,), bits=16)
        ends = torch.tensor([low, high], dtype=torch.float64, device="cpu")
        return QuantParams.from_row(self.qparams(*ends).tolist())


def constant_qparams(constant: Tensor, bits: int = 8) -> Tensor:
    """The qparams row over a constant's own range."""
    return QScheme.plain(bits).qparams(*constant.detach().float().aminmax())


def weight_limit(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def weight_scales(
    max_abs: Tensor,
    l1_norm: Tensor,
    bias: Tensor,
    input_scale: Tensor | float,
    per_channel: bool,
    bits: int = 8,
) -> Tensor:
    """Symmetric scales, widened until no input can overflow the int32 accumulator.

    `max_abs` and `l1_norm` are those of each output channel's weights. For an int16 input, pass
    the scale that int8 would have: its int64 sums then have room to spare.
    """
    worst_sum = bias.abs() / input_scale + INT8_STEPS * l1_norm
    scales = torch.maximum(max_abs / weight_limit(bits), worst_sum / ACCUMULATOR_BUDGET)
    scales = scales.clamp(min=WEIGHT_SCALE_FLOOR)
    return scales if per_channel else scales.amax(0, keepdim=True)


def shift_safe_scale(largest_sum: float, sum_scale: float) -> float:
    """The least output scale at which rescaling a sum cannot overflow its 32-bit left shift."""
    return max(largest_sum, 2.0**15) * sum_scale * 2.0**-29
