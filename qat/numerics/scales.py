"""From ranges and weights to scales and integers.

A *grid* is the form of a quantization that stays on the device during training: a float32 row of
(scale, lowest level, highest level), with levels counted from real zero. A scale of zero says
that no range is known yet.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from qat.numerics.fixed_point import round_away

INT8_MIN = -128
INT8_MAX = 127
INT8_STEPS = 255

# SOFTMAX aborts the process on an input scale of 2**-26 or less.
ACTIVATION_SCALE_FLOOR = 2.0**-24
# Keeps the bias scale, a product of two scales, far from float32's smallest number.
WEIGHT_SCALE_FLOOR = 2.0**-40
# Rounding at most doubles a weight, so sums within this before rounding fit in int32 after it.
_ACCUMULATOR_BUDGET = 2.0**30 - 2.0**12


@dataclass(frozen=True)
class Quantization:
    """real = scale * (integer - zero_point), with one scale, or one per index of `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0

    def __post_init__(self) -> None:
        # Files hold float32, and all arithmetic must start from what the file holds.
        object.__setattr__(self, "scales", tuple(np.asarray(self.scales, np.float32).tolist()))

    @classmethod
    def from_grid(cls, grid: Sequence[float]) -> Self:
        scale, lowest, _ = grid
        return cls((scale,), INT8_MIN - int(lowest))

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    @property
    def grid(self) -> tuple[float, float, float]:
        return self.scale, float(INT8_MIN - self.zero_point), float(INT8_MAX - self.zero_point)

    def widened_to(self, scale: float) -> Self:
        return self if self.scale >= scale else type(self)((scale,), self.zero_point)

    def level(self, real: float) -> int:
        """The int8 value nearest to `real`."""
        return int(self.quantize(torch.tensor(real, dtype=torch.float32, device="cpu")))

    def quantize(self, real: Tensor) -> Tensor:
        # Dividing by a Python number would multiply by its reciprocal on a GPU.
        scale = torch.tensor(self.scale, dtype=torch.float32, device=real.device)
        steps = (real.float() / scale).clamp_(*self.grid[1:])
        return (round_away(steps) + self.zero_point).to(torch.int8)

    def dequantize(self, integers: Tensor) -> Tensor:
        return (integers.float() - self.zero_point) * self.scale


def activation_grid(low: Tensor, high: Tensor) -> Tensor:
    """The int8 grids, shaped [..., 3], that cover [low, high] and hold zero exactly."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = (high * (1 / INT8_STEPS) - low * (1 / INT8_STEPS)).clamp(min=ACTIVATION_SCALE_FLOOR)
    lowest = (low / scale).round().clamp(min=-INT8_STEPS)
    return torch.stack([scale, lowest, lowest + INT8_STEPS], dim=-1)


def constant_grid(constant: Tensor) -> Tensor:
    """The grid over a constant's own range."""
    return activation_grid(*constant.detach().float().aminmax())


def weight_scales(
    peak: Tensor, mass: Tensor, bias: Tensor, input_scale: Tensor | float, per_channel: bool
) -> Tensor:
    """Symmetric int8 scales, widened until no input can overflow the int32 accumulator.

    `peak` and `mass` are the largest and the sum of each output channel's absolute weights.
    """
    worst_sum = bias.abs() / input_scale + INT8_STEPS * mass
    scales = torch.maximum(peak / INT8_MAX, worst_sum / _ACCUMULATOR_BUDGET)
    scales = scales.clamp(min=WEIGHT_SCALE_FLOOR)
    return scales if per_channel else scales.amax(0, keepdim=True)


def shift_safe_scale(largest_sum: float, sum_scale: float) -> float:
    """The least output scale at which rescaling a sum cannot overflow its 32-bit left shift."""
    return max(largest_sum, 2.0**15) * sum_scale * 2.0**-29
