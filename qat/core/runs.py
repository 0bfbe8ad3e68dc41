"""Indices as the slices that they come to."""

from collections.abc import Sequence


def runs_of(numbers: Sequence[int]) -> list[range]:
    """The numbers in their order, as rising ranges."""
    runs: list[range] = []
    for number in numbers:
        step = number - runs[-1][-1] if runs else 0
        if step > 0 and (len(runs[-1]) == 1 or step == runs[-1].step):
            runs[-1] = range(runs[-1].start, number + 1, step)
        else:
            runs.append(range(number, number + 1))
    return runs
