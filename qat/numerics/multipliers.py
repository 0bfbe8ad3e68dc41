"""Multipliers at which every runtime rounds a sum to the same int8.

Runtimes round `sum * multiplier` once or twice, in fixed point, float32 or float64. They can differ
only where the product is near a half. An *aligned* multiplier is one of two kinds:

- A little above 1/N, with N even. A product is then either just past a half, and all round it away
  from zero, or at least 1/N short of one. That is more than double rounding adds, which is 1/P for
  the next power of two P.
- From a half up, where nothing is rounded twice, a multiple of 1/255. No product is near a half.
"""

import functools

import torch
from torch import Tensor

from qat.numerics.scales import INT8_STEPS

_ULP = 2.0**-24
# A float32 scale misses this by at most one ulp, and a float32 multiplier by two more.
EXCESS = 4.5 * _ULP
_LEAST_EXCESS = 1.25 * _ULP  # so that a float32 product is still past the half
_MOST_EXCESS, _MOST_IN_FLOAT32 = 6.6 * _ULP, 7.6 * _ULP


@functools.cache
def _reciprocals(device: torch.device) -> Tensor:
    """Each 1/N that serves, rising, and then the least of the second kind."""
    evens = range(2**14, 0, -2)
    room = {n: 1 / n - 2.0 ** -(n - 1).bit_length() for n in evens}
    usable = [1 / n for n in evens if room[n] > INT8_STEPS * _MOST_EXCESS]
    with torch.inference_mode(False):
        return torch.tensor([*usable, 128 / INT8_STEPS], dtype=torch.float64, device=device)


def neighbours(multipliers: Tensor) -> tuple[Tensor, Tensor]:
    """The aligned multipliers on both sides, without their excess. None is below the least."""
    table = _reciprocals(multipliers.device).to(multipliers.dtype)
    index = torch.bucketize(multipliers.contiguous(), table)
    below, above = table[(index - 1).clamp(min=0)], table[index.clamp(max=len(table) - 1)]
    steps, is_small = multipliers * INT8_STEPS, multipliers <= table[-1]
    return (
        below.where(is_small, steps.floor() / INT8_STEPS),
        above.where(is_small, steps.ceil() / INT8_STEPS),
    )


def following(multipliers: Tensor, count: int) -> Tensor:
    """The next `count` aligned multipliers up from each, along a new first axis."""
    table, steps = _reciprocals(multipliers.device), torch.arange(count).to(multipliers)[:, None]
    index = torch.bucketize(multipliers.contiguous(), table) + steps.long()
    small = table[index.clamp(max=len(table) - 1)]
    return small.where(
        multipliers <= table[-1], ((multipliers * INT8_STEPS).ceil() + steps) / INT8_STEPS
    )


def nearest(multipliers: Tensor) -> Tensor:
    below, above = neighbours(multipliers)
    return below.where(multipliers * multipliers < below * above, above)


def alignment(multipliers: Tensor, in_float32: bool) -> Tensor:
    """The aligned value that each float64 multiplier rounds like, or NaN if there is none."""
    aligned = nearest(multipliers)
    excess = multipliers / aligned - 1
    most = _MOST_IN_FLOAT32 if in_float32 else _MOST_EXCESS
    return aligned.where((excess >= _LEAST_EXCESS) & (excess <= most), torch.nan)
