"""`tune`, which tries each remedy and keeps it only if the outputs come nearer to float."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from qat.checks.distance import describe_distance
from qat.config import assign_rules
from qat.errors import QatError, QatWarning
from qat.graph.naming import split_part_name
from qat.graph.passes.tuned import INPUT_GAINS, INT8_WEIGHTS, OUTPUT_GAINS, WIDE
from qat.graph.plan import Tuned
from qat.model.install import prepared_state
from qat.model.prepared import Prepared
from qat.quantizers.observer import union
from qat.training import calibrate
from qat.tuning.balancing import Link, balance, find_links
from qat.tuning.float_function import FloatFunction
from qat.tuning.matrices import find_matrices
from qat.tuning.rounding import edited_tensors, round_weights
from qat.tuning.sample import Sample
from qat.tuning.saved import Saved
from qat.tuning.sensitivity import Survey, take_survey
from qat.tuning.widths import choices_for, noisiest, with_int8_weights, worth_int8

# Of the int8 tensors' noise, the share that each trial leaves.
_SHARES = 0.3, 0.1, 0.03, 0.01, 0.0
_MOST_MISJUDGED = 4  # times, by the estimates
_WORTH_WIDENING_DB, _WORTH_BALANCING_DB = 1.0, 0.5

Stage = Callable[[str, int], Callable[..., Any]]  # starts one, and returns what counts its steps


@dataclass(frozen=True)
class TuneReport:
    """What `tune` changed, and how near that brought the model to the float one that it was given.

    Attributes:
        before_db: The worst output's signal-to-noise ratio after calibration alone.
        after_db: The same after tuning.
        rounded: How many matrices of int4 weights were rounded.
        widened: How many ops now run in int16.
        equalized: How many tensors and layers had their channels evened out.
        int8_layers: How many layers have int8 weights in place of int4.
    """

    before_db: float
    after_db: float
    rounded: int = 0
    widened: int = 0
    equalized: int = 0
    int8_layers: int = 0

    def __str__(self) -> str:
        counts = {
            "matrices rounded": self.rounded,
            "layers with int8 weights in place of int4": self.int8_layers,
            "ops in int16": self.widened,
            "layers equalized": self.equalized,
        }
        changes = ", ".join(f"{what}: {count}" for what, count in counts.items() if count)
        return (
            f"calibrated: {describe_distance(self.before_db)}; tuned: "
            f"{describe_distance(self.after_db)} ({changes or 'nothing changed'})"
        )


def tune(
    model: nn.Module, batches: Iterable[Any], *, snr_db: float = 25.0, progress: bool = True
) -> TuneReport:
    """Calibrate, and then recover what accuracy can be had with no labels and no training.

    It edits the parameters, to even out loud channels and to round int4 weights so that their
    errors cancel. A step that does not help is taken back. The choices are in `state_dict()`, and
    training goes on from them. See docs/tuning.md.

    Args:
        model: A prepared model.
        batches: An iterable of real batches, with a few hundred shuffled examples in all.
        snr_db: The signal-to-noise ratio to aim for. While an output is noisier, the tensors that
            cause most of that are kept in int16, and up to a twelfth of the int4 weights in int8. 0
            keeps every type.
        progress: Whether to show progress bars.

    Returns:
        A `TuneReport`.

    Raises:
        QatError: The model is not prepared, no output is a float tensor with any signal, or several
            ranks are running.

    Example:
        >>> model = qat.prepare(nn.Linear(32, 4), config=qat.Config(weights="int4"))
        >>> tuned = qat.tune(model, [torch.randn(64, 32)], progress=False)
        >>> tuned.after_db >= tuned.before_db
        True
    """
    if isinstance(snr_db, bool) or not isinstance(snr_db, (int, float)) or math.isnan(snr_db):
        raise QatError(f"snr_db must be a number of decibels, not {snr_db!r}")
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise QatError(
            "tune cannot run on several processes, since ranks would each choose otherwise. Tune "
            "in one process, and load its state."
        )
    return tune_alone(model, batches, snr_db, progress)


def tune_alone(
    model: nn.Module, batches: Iterable[Any], snr_db: float, progress: bool
) -> TuneReport:
    """For a caller that hands the result to any other ranks."""
    prepared = prepared_state(model)
    sample, bar = Sample(prepared), tqdm(desc="calibrating", disable=not progress, leave=False)

    def stage(name: str, total: int) -> Callable[..., Any]:
        bar.set_description(name, refresh=False)
        bar.reset(total)
        return bar.update

    with bar, torch.inference_mode(False), _taken_back_on_failure(prepared):
        prepared.follower = None  # the ranges of a copy's source will not suit the edited weights
        _calibrate_untuned(sample, batches, bar.update)
        with warnings.catch_warnings(action="ignore", category=QatWarning):
            if (before := sample.snr_db()) is None:
                raise QatError("no output is a float tensor with any signal, so none can be tuned")
            start, report = Saved(sample, _editable(model)), TuneReport(before, before)
            try:
                found = _Tuner(sample, before, snr_db, stage).run()
                report = found if found.after_db > before else report
            finally:
                if report.after_db == before:
                    start.restore()
    return report


def _editable(model: nn.Module) -> list[torch.Tensor]:
    return [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]


@contextlib.contextmanager
def _taken_back_on_failure(prepared: Prepared) -> Iterator[None]:
    stored, follower = copy.deepcopy(prepared.stored()), prepared.follower
    try:
        yield
    except BaseException:
        prepared.restore(stored, prepared.loaded)
        prepared.follower = follower
        raise


def _calibrate_untuned(sample: Sample, batches: Iterable[Any], tick: Callable[[], Any]) -> None:
    prepared, was_tuned = sample.prepared, bool(sample.prepared.tuned)
    prepared.retune({})
    calibrate(prepared.model, sample.passing(batches, tick), check=False)
    if was_tuned:  # the ranges that only the earlier choices needed are of other data and gains
        plans, observer = prepared.plans(), prepared.observer
        unused = observer.rows.keys() - {name for plan in plans for name in plan.observed_ranges}
        of_other_paths = unused.intersection(*(plan.foreign_ranges(unused) for plan in plans))
        observer.remove(unused - of_other_paths)


class _Tuner:
    def __init__(self, sample: Sample, before: float, goal: float, stage: Stage) -> None:
        self.sample, self.prepared, self.stage = sample, sample.prepared, stage
        self.goal = goal or -math.inf  # zero keeps every type, even if the outputs are all noise
        self.before = self.best = before
        self.survey = self._surveyed()

    def run(self) -> TuneReport:
        """Weights come last, since their levels depend on the ranges and gains around them."""
        prepared, survey = self.prepared, self.survey
        # Their noise would hide what the other steps gain, so until then they are int8.
        stand_ins = with_int8_weights(survey.weight_counts)
        self._retune(stand_ins)
        balanced = self._balance(stand_ins)
        # Learned scales are made at `prepare`, so a new tensor could not have one.
        if self.best < self.goal and not prepared.observer.learns_scales:
            self._widen(stand_ins)
        chosen = {key: values for key, values in prepared.tuned.items() if key not in stand_ins}
        self._retune(chosen)
        if self.best < self.goal:
            self._retune({**chosen, **with_int8_weights(worth_int8(survey, self._unruled()))})
        rounded = self._round()
        kinds = [split_part_name(key) for key in prepared.tuned]
        widened, kept = (sum(kind == k for _, kind in kinds) for k in (WIDE, INT8_WEIGHTS))
        equalized = len({name for name, kind in kinds if kind in (INPUT_GAINS, OUTPUT_GAINS)})
        return TuneReport(self.before, self.best, rounded, widened, balanced + equalized, kept)

    def _surveyed(self) -> Survey:
        return take_survey(self.sample, self.stage("finding noisy tensors", len(self.sample)))

    def _measured(self) -> float:
        found = self.sample.snr_db()
        return -math.inf if found is None or math.isnan(found) else found

    def _retune(self, tuned: Tuned) -> None:
        if tuned != self.prepared.tuned:
            self.sample.retune(tuned)
            self.best = self._measured()

    def _keep_if_better(self, saved: Saved, by_db: float) -> bool:
        if is_better := (found := self._measured()) > self.best + by_db:
            self.best = found
        else:
            saved.restore()
        return is_better

    def _unruled(self) -> list[str]:
        """The layers whose int4 weights no rule has asked for."""
        rules = assign_rules(self.prepared.config, self.prepared.modules)
        ruled = {
            node.range_names[0]
            for plan in self.survey.plans.values()
            for node in plan.nodes
            if node.traced and (rule := rules.get(node.traced[0].path)) and rule.weights
        }
        return [name for name in self.survey.weight_counts if name not in ruled]

    def _balance(self, stand_ins: Tuned) -> int:
        links = find_links(self.survey)
        saved = Saved(self.sample, (x for link in links for x in link.tensors))
        count = self._balance_harmless(links, FloatFunction(self.sample)) if links else 0
        if not (count and self._keep_if_better(saved, _WORTH_BALANCING_DB)):
            return 0
        if self.best < self.goal:
            self.sample.retune({})
            self.survey = self._surveyed()
            self.sample.retune(stand_ins)
        return count

    def _balance_harmless(self, links: list[Link], function: FloatFunction) -> int:
        """All at once, or else by halves, to leave out those that change the float model."""
        saved = Saved(self.sample, (x for link in links for x in link.tensors))
        if not (count := balance(links, self.prepared.observer)) or function.is_same():
            return count
        saved.restore()
        halves = (links[: len(links) // 2], links[len(links) // 2 :]) if len(links) > 1 else ()
        return sum(self._balance_harmless(half, function) for half in halves)

    def _widen(self, stand_ins: Tuned) -> None:
        plain, tick = Saved(self.sample).ranges, self.stage("widening tensors", len(_SHARES))
        tried: list[Tuned] = [{}]
        most = _MOST_MISJUDGED * 10 ** ((self.best - self.goal) / 10)  # more would miss the goal
        for share in _SHARES:
            tuned = choices_for(self.survey, noisiest(self.survey, share))
            if self.best < self.goal and share <= max(most, _SHARES[-2]) and tuned not in tried:
                tried.append(tuned)
                saved = Saved(self.sample)
                if _calibrated_under(self.sample, {**stand_ins, **tuned}, plain):
                    self._keep_if_better(saved, _WORTH_WIDENING_DB)
                else:
                    saved.restore()
            tick()

    def _round(self) -> int:
        if not (matrices := find_matrices(self.sample)):
            return 0
        saved = Saved(self.sample, edited_tensors(matrices))
        round_weights(self.sample, matrices, saved, self.stage("rounding weights", len(matrices)))
        return len(matrices) if self._keep_if_better(saved, 0) else 0


def _calibrated_under(sample: Sample, tuned: Tuned, plain: dict[str, torch.Tensor]) -> bool:
    """Whether the target can mix the types so. Ranges still cover what all batches reached."""
    prepared, observer = sample.prepared, sample.prepared.observer
    prepared.retune(tuned)
    observer.remove(observer.rows.keys() - plain.keys())
    try:
        calibrate(prepared.model, sample.batches(), check=False)
    except QatError:
        return False
    ranges = {name: row.clone() for name, row in observer.as_dict().items()}
    for name, row in plain.items():
        ranges[name][:2] = union(ranges[name][None, :2], row[None, :2])[0]
    observer.load(ranges)
    return True
