"""Picking from a row of choices, with estimates to say which few are worth a trial."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

_MOST_POINTS = 1000
MOST_TRIALS = 5  # between the ends of a row
# The last choice need not be the best. So those that leave these shares of the fall are tried too.
_SHARES = 0.003, 0.03, 0.3


class Point(NamedTuple):
    saving: float
    cost: float
    members: frozenset[str]


def frontier(costs: Mapping[str, float], savings: Mapping[str, float]) -> list[Point]:
    """The knapsack problem: by rising saving, the sets that no other beats in both respects."""
    points: list[tuple[float, float, int]] = [(0, 0, 0)]  # negated saving, cost, a bit for each
    for bit, (name, saving) in enumerate(savings.items()):
        joined = [(s - saving, c + costs[name], bits | 1 << bit) for s, c, bits in points]
        both, points = sorted(points + joined), []
        for point in both:
            if not points or point[1] < points[-1][1]:
                points.append(point)
        if len(points) > _MOST_POINTS:
            points = [*points[:-1:2], points[-1]]
    return [
        Point(-negated, cost, frozenset(name for i, name in enumerate(savings) if bits >> i & 1))
        for negated, cost, bits in reversed(points)
    ]


def first_within(bound: float, measure: Callable[[int], float], estimates: Sequence[float]) -> int:
    """As early an index as a few trials find, at which `measure` is at most `bound`.

    If they find none, it is that of the least figure. `measure` should fall roughly as `estimates`
    does, and is infinite for a choice that cannot be had. It is asked more than once.
    """
    if measure(0) <= bound:
        return 0
    last, span = len(estimates) - 1, estimates[0] - estimates[-1]
    rests = [estimate - estimates[-1] for estimate in estimates]
    ends = [last, *(next(i for i, r in enumerate(rests) if r <= share * span) for share in _SHARES)]
    low, high = 0, next((end for end in ends if measure(end) <= bound), None)
    if high is None:
        return min([0, *ends], key=measure)
    verdicts: list[bool] = []
    while high - low > 1 and len(verdicts) < MOST_TRIALS:
        index = (low + high) // 2
        is_misled = len(verdicts) > 1 and verdicts[-1] == verdicts[-2]
        if not is_misled and math.isfinite(measure(low)) and estimates[low] > estimates[high]:
            share = (bound - measure(high)) / (measure(low) - measure(high))
            wanted = estimates[high] + share * (estimates[low] - estimates[high])
            index = next((i for i in range(low + 1, high) if estimates[i] <= wanted), high - 1)
        verdicts.append(measure(index) <= bound)
        low, high = (low, index) if verdicts[-1] else (index, high)
    return high
