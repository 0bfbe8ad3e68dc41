"""Any function of whole numbers as a sum of ramps, each of which is flat outside its own span."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

# A kernel's multiplier has 15 bits, so a ramp this high is off by under a quarter of a step. Its
# line also stays within 30 bits over all of int16.
MOST_RISE = 2**13
_FIRST_REACH = 64


class Ramp(NamedTuple):
    """From zero at the index `start`, to `rise` at `start + width`."""

    start: int
    width: int
    rise: int


def fit_ramps(levels: Tensor, tolerance: float, most: int) -> list[Ramp] | None:
    """Those that lead from the rounded first level to within `tolerance` of every other.

    Each is as wide as it can be, and ends on a rounded level. None if more than `most` are needed.
    """
    y, ramps, start = levels.double().numpy(), list[Ramp](), 0
    while start < len(y) - 1:
        width = _widest(y[start:], tolerance)
        rise = int(np.rint(y[start + width]) - np.rint(y[start]))
        while rise:  # a jump may take several
            ramps.append(Ramp(start, width, max(-MOST_RISE, min(rise, MOST_RISE))))
            rise -= ramps[-1].rise
        if len(ramps) > most:
            return None
        start += width
    return ramps


def _widest(y: np.ndarray, tolerance: float, reach: int = _FIRST_REACH) -> int:
    """A chord fits if its slope is between the bounds that the levels on the way allow."""
    rises = y[1 : reach + 1] - np.rint(y[0])
    widths = np.arange(1, len(rises) + 1)
    least = np.maximum.accumulate((rises - tolerance) / widths)
    greatest = np.minimum.accumulate((rises + tolerance) / widths)
    if least[-1] <= greatest[-1] and reach < len(y) - 1:
        return _widest(y, tolerance, 4 * reach)
    slopes = np.rint(rises) / widths
    fits = (least <= slopes) & (slopes <= greatest) & (np.abs(np.rint(rises)) <= MOST_RISE)
    return int(widths[fits].max(initial=1))
