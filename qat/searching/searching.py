"""`search`: estimates put the choices in order, and a few real trials find the bounds."""

import functools
import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from qat.config import Config
from qat.errors import ForwardError, QatError
from qat.model.install import unwrapped
from qat.model.sharded import with_whole_weights
from qat.searching.choosing import Point, first_within, frontier
from qat.searching.trials import Choice, Trials

_PLAIN = Choice()


@with_whole_weights
def search(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_bytes: int | None = None,
    min_snr_db: float | None = None,
    config: Config | None = None,
    streaming: bool = False,
) -> Config:
    """Find mixed precisions that meet a bound on the file's size, on its error, or on both.

    See docs/accuracy.md#fitting-a-size-or-an-error.

    Args:
        model: A float or prepared model. It does not change.
        batches: An iterable of a few real batches, which are held in memory.
        max_bytes: The most that the file may take, at batch 1. int4 weights go where they add the
            least error.
        min_snr_db: The least signal-to-noise ratio of the worst output against float. As few
            modules as that takes get int16 activations. With this bound alone, what is left of it
            goes to int4 weights.
        config: The other settings, if not those of the prepared model. A rule's own `weights` and
            `activations` stay.
        streaming: Whether the size is that of a streaming file.

    Returns:
        A `Config`. A float model that is prepared with it, and calibrated on `batches`, meets the
        bounds.

    Raises:
        QatError: No bound is given, or one is out of reach. The message then has the best figure
            that was found.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> config = qat.search(model, [torch.randn(16, 64)], max_bytes=6000)
        >>> model = qat.prepare(model, config=config)
    """
    if max_bytes is None and min_snr_db is None:
        raise QatError("search needs a bound. Pass max_bytes, min_snr_db or both.")
    if max_bytes is not None and not (_is_number(max_bytes) and max_bytes > 0):
        raise QatError(f"max_bytes must be a number above zero, not {max_bytes!r}")
    if min_snr_db is not None and not (_is_number(min_snr_db) and abs(min_snr_db) < 1000):
        raise QatError(f"min_snr_db must be a number of decibels, not {min_snr_db!r}")
    if not isinstance(model, nn.Module):
        raise QatError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(config, (Config, type(None))):
        raise QatError(f"config must be a qat.Config, not {type(config).__name__}")
    with torch.inference_mode(False):
        try:
            trials = Trials(unwrapped(model), batches, config, streaming)
            trials.file(_PLAIN)
        except ForwardError as failure:
            raise QatError(f"forward fails on the batches, or at batch 1: {failure}") from failure
        return trials.config(_Search(trials, max_bytes, min_snr_db).best())


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class _Search:
    def __init__(self, trials: Trials, max_bytes: int | None, min_snr_db: float | None) -> None:
        self.trials, self.min_snr_db = trials, min_snr_db
        self.max_bytes = math.inf if max_bytes is None else max_bytes
        self.refused: set[Choice] = set()

    def best(self) -> Choice:
        trials = self.trials
        choice = self._fitting(frozenset())
        if (size := trials.file(choice).size) > self.max_bytes:
            raise QatError(
                f"the smallest file, with int4 weights in {len(choice.narrow)} of "
                f"{len(set(trials.leaders.values()))} layers, has {size:,} bytes. Raise max_bytes, "
                "or make the model smaller."
            )
        if self.min_snr_db is None:
            return choice
        if trials.snr_db(choice) is None:
            raise QatError("no output is a float tensor with any signal, so min_snr_db has no use")
        bound = _power(self.min_snr_db)
        if self._noise(choice) > bound:
            choice = self._widened(bound)
        if self._noise(choice) > bound:
            raise self._out_of_reach(choice)
        if self.max_bytes < math.inf:
            return choice
        points = self._points[::-1]
        row = [choice._replace(narrow=point.members) for point in points]
        found = _first(bound, self._noise, row, [point.cost for point in points])
        return min(choice, found, key=self._size)

    def _fitting(self, wide: frozenset[str]) -> Choice:
        """With the int4 weights that add the least error and fit, or else with the fewest bytes."""
        if self.max_bytes == math.inf or self._size(Choice(wide=wide)) <= self.max_bytes:
            return Choice(wide=wide)
        row = [Choice(point.members, wide) for point in self._points]
        found = _first(self.max_bytes, self._size, row, [-point.saving for point in self._points])
        if wide or self._size(found) <= self.max_bytes:
            return found
        # A layer that seemed to save nothing may yet save a few bytes.
        return min(found, Choice(frozenset(self.trials.narrow)), key=self._size)

    def _widened(self, bound: float) -> Choice:
        """With int16 in the modules where it takes away the most noise."""
        trials = self.trials
        noise = trials.noise(_PLAIN)
        widest = Choice(wide=frozenset(trials.wide))
        left = trials.noise(widest) if self._size(widest) < math.inf else {}
        gains = {path: max(noise.get(path, 0) - left.get(path, 0), 0) for path in trials.wide}
        order = sorted((path for path in gains if path in noise), key=lambda path: -gains[path])
        estimates = [0, *itertools.accumulate(-gains[path] for path in order)]

        @functools.cache
        def choice(count: int) -> Choice:
            return self._fitting(frozenset(order[:count]))

        return choice(first_within(bound, lambda count: self._noise(choice(count)), estimates))

    @functools.cached_property
    def _points(self) -> list[Point]:
        """The sets of int4 layers that are worth their error, from none to all that save bytes."""
        trials, narrowest = self.trials, Choice(frozenset(self.trials.narrow))
        costs, savings = defaultdict[str, float](float), defaultdict[str, float](float)
        for choice, sign in (_PLAIN, 1), (narrowest, -1):
            noise, shares = trials.noise(choice), trials.file(choice).shares
            for path, leader in trials.leaders.items():
                costs[leader] -= sign * noise.get(path, 0)
                savings[leader] += sign * shares.get(path, 0)
        useful = {path: n for path, n in savings.items() if n > 0 and path in trials.narrow}
        # No layer is free, or the set of none would be beaten.
        return frontier({path: max(costs[path], 1e-12) for path in useful}, useful)

    def _size(self, choice: Choice) -> float:
        """Infinite if the target cannot mix the types so."""
        try:
            return math.inf if choice in self.refused else self.trials.file(choice).size
        except QatError:
            self.refused.add(choice)
            return math.inf

    def _noise(self, choice: Choice) -> float:
        """Over the signal's power. Infinite for a choice that has no file, or too large a one."""
        if (size := self._size(choice)) == math.inf or size > self.max_bytes:
            return math.inf
        snr_db = self.trials.snr_db(choice)
        return math.inf if snr_db is None else _power(snr_db)

    def _out_of_reach(self, best: Choice) -> QatError:
        snr_db, is_bounded = self.trials.snr_db(best), self.max_bytes < math.inf
        assert snr_db is not None
        return QatError(
            f"the best choice{f' within {self.max_bytes:,} bytes' if is_bounded else ''}, with "
            f"int4 weights in {len(best.narrow)} layers and int16 activations in {len(best.wide)} "
            f"modules, is {math.floor(10 * snr_db) / 10} dB from float. Lower min_snr_db"
            f"{', raise max_bytes' if is_bounded else ''}, or go on from there with qat.tune."
        )


def _first(
    bound: float, measure: Callable[[Choice], float], row: list[Choice], estimates: Sequence[float]
) -> Choice:
    return row[first_within(bound, lambda index: measure(row[index]), estimates)]


def _power(snr_db: float) -> float:
    return 10 ** (-snr_db / 10)
