"""The geometry of the report's plots, in percent of the plotting area from its top left."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from qat.diagnosis.history import Series
from qat.diagnosis.statistics import BINS, MARGIN, Statistics

_MOST_POINTS = 120


class Curves(NamedTuple):
    paths: list[str]
    first: int
    last: int
    bottom: float
    top: float


def curves(lines: Sequence[Series], from_zero: bool = False) -> Curves | None:
    lines = [line for line in lines if line]
    if not lines:
        return None
    steps, values = zip(*(point for line in lines for point in line), strict=True)
    first, last, bottom, top = min(steps), max(steps), 0 if from_zero else min(values), max(values)

    def place(step: int, value: float) -> str:
        x = (step - first) / (last - first) if last > first else 0.5
        y = (value - bottom) / (top - bottom) if top > bottom else 0 if from_zero else 0.5
        return f"{100 * x:.1f} {100 - 100 * y:.0f}"

    # "h0" makes a single point show as a dot.
    paths = ["M" + " ".join(place(*point) for point in _thinned(line)) + "h0" for line in lines]
    return Curves(paths, first, last, bottom, top)


def _thinned(line: Series) -> Series:
    """The ends and the extremes of each stretch, so that no spike is lost."""
    size, kept = math.ceil(2 * len(line) / _MOST_POINTS), {line[0], line[-1]}
    for start in range(0, len(line), size):
        stretch = sorted(line[start : start + size], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)


def histogram(layer: Statistics) -> tuple[str, str]:
    """The outlines of the bars inside the range and outside it. Each bar is one unit wide."""
    tops = [f"V{100 - 100 * height:.0f}h1" for height in layer.heights]

    def outline(start: int, stop: int) -> str:
        return f"M{start} 100{''.join(tops[start:stop])}V100z"

    end = MARGIN + BINS
    return outline(MARGIN, end), outline(0, MARGIN) + outline(end, end + MARGIN)
