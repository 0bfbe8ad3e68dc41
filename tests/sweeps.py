"""Thins out products of parameters. What is left out gets the mark `sweep`, which CI runs."""

from collections import Counter

import pytest

targets_take_turns = pytest.mark.targets_take_turns
RUNTIMES = ["reference", "xnnpack", "micro"]


def in_the_sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def mark_cases_out_of_turn(items):
    """Each case of a test with `targets_take_turns` keeps one value of the `target` fixture.

    Cases with one of the mark's keyword arguments among their parameters keep all.
    """
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker(targets_take_turns.name):
            given = item.callspec.params
            case = seen[key := (item.function, given["target"])]
            seen[key] += 1
            # The order shifts at each round, or a parameter with as many values would keep in step.
            turn = (case + case // len(RUNTIMES)) % len(RUNTIMES)
            if given["target"] != RUNTIMES[turn] and not any(
                given[name] == value for name, value in mark.kwargs.items()
            ):
                item.add_marker(pytest.mark.sweep)
