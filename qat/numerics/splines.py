"""Any function of an int16, as lines between which a table chooses.

Inputs share a line in spans of one width. Where no line is close enough, as for a root or a
logarithm near zero, a *window* gives each input an entry of its own.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from qat.numerics.fixed_point import rescale, round_away
from qat.numerics.scales import INT16_MAX, INT16_MIN

_WIDTHS = 1024, 256, 64, 16
_TOLERANCE = 0.5  # of a line, in output steps. Rounding its two terms adds about one more.
_LEAST_SAVING = 512  # of entries, that is worth the ops of a clamp or of another window
_MOST_WINDOWS = 3


class Spline(NamedTuple):
    """`starts[i] + slopes[i] * (x - width * span) / width`, for `x` clamped to `domain`.

    `span` is `x / width` as QUANTIZE rounds it, and `i` is the sum of `span`, `offset`, and `x`
    clamped to each window.
    """

    domain: tuple[int, int]
    width: int
    windows: list[tuple[int, int]]
    offset: int
    starts: Tensor
    slopes: Tensor


def fit_spline(levels: Tensor) -> Spline:
    """The one with the fewest entries. `levels` are unrounded results, the least input first."""
    low, high = _domain(levels)
    x = torch.arange(low, high + 1, device="cpu")
    y = levels[low - INT16_MIN : high + 1 - INT16_MIN]
    best = _with_width(x, y, _WIDTHS[0])
    for width in _WIDTHS[1:]:
        if len(x) // width >= len(best.starts):
            break
        best = min(best, _with_width(x, y, width), key=lambda spline: len(spline.starts))
    return best


def _domain(levels: Tensor) -> tuple[int, int]:
    """The inputs beyond which the result stays as it is."""
    changes = round_away(levels).diff().nonzero().flatten() + INT16_MIN
    if not len(changes):
        return 0, 0
    low, high = int(changes[0]), int(changes[-1]) + 1
    return (
        low if low - INT16_MIN > _LEAST_SAVING else INT16_MIN,
        high if INT16_MAX - high > _LEAST_SAVING else INT16_MAX,
    )


def _with_width(x: Tensor, y: Tensor, width: int) -> Spline:
    span = rescale(x, 1 / width)
    rest = (x - (span * width).clamp(max=INT16_MAX)).double() / width
    index = span - span[0]
    starts, slopes = _lines(index, rest, y)
    missed = (starts[index] + slopes[index] * rest - y).abs() > _TOLERANCE
    windows = _windows(x[torch.isin(index, index[missed])], int(x[0]), int(x[-1]))
    index = sum((x.clamp(*window) for window in windows), span)
    if windows:
        starts, slopes = _lines(index - index[0], rest, y)
    tables = (round_away(table).short() for table in (starts, slopes))
    return Spline((int(x[0]), int(x[-1])), width, windows, -int(index[0]), *tables)


def _lines(index: Tensor, rest: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """By least squares, over the inputs that share an index."""
    counts = index.bincount().clamp(min=1)

    def means(values: Tensor) -> Tensor:
        return index.bincount(values) / counts

    middles, heights = means(rest), means(y)
    across = rest - middles[index]
    slopes = (means(across * y) / means(across * across)).nan_to_num(0, 0, 0)
    slopes = slopes.clamp(INT16_MIN, INT16_MAX)
    return (heights - slopes * middles).clamp(INT16_MIN, INT16_MAX), slopes


def _windows(hard: Tensor, least: int, greatest: int) -> list[tuple[int, int]]:
    """A few intervals that hold the `hard` inputs, and one more input at each end."""
    if not len(hard):
        return []
    gaps = hard.diff()
    widest = gaps.argsort(descending=True, stable=True)[: _MOST_WINDOWS - 1]
    cuts = sorted(int(place) + 1 for place in widest if gaps[place] > _LEAST_SAVING)
    return [
        (max(int(hard[first]) - 1, least), min(int(hard[end - 1]) + 1, greatest))
        for first, end in itertools.pairwise([0, *cuts, len(hard)])
    ]
