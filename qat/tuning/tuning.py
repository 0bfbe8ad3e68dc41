"""`tune`, which tries each remedy and keeps it only if the outputs come nearer to float."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from qat.checks.distance import describe_distance
from qat.errors import QatError, QatWarning
from qat.graph.naming import split_part_name
from qat.graph.passes.tuned import WIDE
from qat.graph.plan import Tuned
from qat.model.install import prepared_state
from qat.quantizers.observer import union
from qat.training import calibrate
from qat.tuning.rounding import edited_tensors, gather_matrices, round_weights
from qat.tuning.sample import Sample
from qat.tuning.sensitivity import take_survey
from qat.tuning.widths import choices_for, noisiest

# Of the int8 tensors' noise, the share that each trial leaves.
_SHARES = 0.3, 0.1, 0.03, 0.01, 0.0
_WORTH_WIDENING_DB = 1.0

Stage = Callable[[str, int], Callable[[], Any]]  # starts one, and returns what counts its steps


@dataclass(frozen=True)
class TuneReport:
    """The worst output's signal-to-noise ratio against the float model that `tune` was given.

    `before_db` is what calibration alone reaches. The counts are of matrices of int4 weights that
    were rounded, ops that now run in int16, and int8 layers that have gains around them.
    """

    before_db: float
    after_db: float
    rounded: int
    widened: int
    equalized: int

    def __str__(self) -> str:
        return (
            f"calibrated: {describe_distance(self.before_db)}; tuned: "
            f"{describe_distance(self.after_db)}, with {self.rounded} matrices rounded, "
            f"{self.widened} ops in int16 and {self.equalized} layers equalized"
        )


def tune(
    model: nn.Module, batches: Iterable[Any], *, snr_db: float = 25.0, progress: bool = True
) -> TuneReport:
    """Calibrate on `batches`, and then recover what accuracy can be had with no labels.

    int4 weights are rounded in place, so that each layer's errors cancel. While the outputs are
    noisier than `snr_db`, the tensors that cause most of that are kept in int16, with gains that
    even out the channels of the int8 layers around them. A step that does not help is taken back.
    The choices are in `state_dict()`, and training goes on from them.
    """
    prepared = prepared_state(model)
    if isinstance(snr_db, bool) or not isinstance(snr_db, (int, float)) or math.isnan(snr_db):
        raise QatError(f"snr_db must be a number of decibels, not {snr_db!r}")
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise QatError(
            "ranks would each choose otherwise. Tune in one process, and load its state."
        )
    sample, bar = Sample(prepared), tqdm(desc="calibrating", disable=not progress, leave=False)

    def stage(name: str, total: int) -> Callable[[], Any]:
        bar.set_description(name, refresh=False)
        bar.reset(total)
        return bar.update

    with bar, torch.inference_mode(False):
        _calibrate_untuned(sample, batches, bar.update)
        with warnings.catch_warnings(action="ignore", category=QatWarning):
            if (before := sample.snr_db()) is None:
                raise QatError("no output is a float tensor with any signal, so none can be tuned")
            rounded, after = _with_rounded_weights(sample, before, stage)
            # Learned scales are made at `prepare`, so a new tensor could not have one.
            if after < snr_db and not prepared.observer.learns_scales:
                after = _with_wider_tensors(sample, after, snr_db, stage)
    kinds = [split_part_name(key) for key, values in prepared.tuned.items() if values]
    equalized = {name for name, kind in kinds if kind != WIDE}
    return TuneReport(before, after, rounded, sum(k == WIDE for _, k in kinds), len(equalized))


def _calibrate_untuned(sample: Sample, batches: Iterable[Any], tick: Callable[[], Any]) -> None:
    prepared, earlier = sample.prepared, sample.prepared.tuned
    prepared.retune({})
    try:
        calibrate(prepared.model, sample.passing(batches, tick), check=False)
    except BaseException:
        prepared.retune(earlier)
        raise


def _with_rounded_weights(sample: Sample, best: float, stage: Stage) -> tuple[int, float]:
    matrices = gather_matrices(sample, stage("measuring inputs", len(sample)))
    if not matrices:
        return 0, best
    copies = [(x, x.detach().clone()) for x in edited_tensors(matrices)]
    found: float | None = None
    try:
        round_weights(sample, matrices, stage("rounding weights", len(matrices)))
        found = sample.snr_db()
    finally:
        if found is None or not found > best:
            for x, copy in copies:
                x.detach().copy_(copy)
    return (len(matrices), found) if found is not None and found > best else (0, best)


def _with_wider_tensors(sample: Sample, best: float, goal: float, stage: Stage) -> float:
    prepared, observer = sample.prepared, sample.prepared.observer
    survey = take_survey(sample, stage("finding noisy tensors", len(sample)))
    plain = {name: row.clone() for name, row in observer.as_dict().items()}
    kept: tuple[Tuned, dict[str, torch.Tensor]] = {}, plain
    tick, tried = stage("widening tensors", len(_SHARES)), [kept[0]]
    try:
        for share in _SHARES:
            tuned = choices_for(survey, noisiest(survey, share))
            if best < goal and tuned not in tried:
                tried.append(tuned)
                ranges = _try(sample, tuned, plain)
                found = None if ranges is None else sample.snr_db()
                if ranges and found is not None and found >= best + _WORTH_WIDENING_DB:
                    best, kept = found, (tuned, ranges)
            tick()
    finally:
        prepared.retune(kept[0])
        observer.remove(observer.rows.keys() - kept[1].keys())
        observer.load(kept[1])
        prepared.replan()
    return best


def _try(
    sample: Sample, tuned: Tuned, plain: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor] | None:
    """The ranges under these choices. They cover what all batches reached, not just the sample."""
    prepared, observer = sample.prepared, sample.prepared.observer
    prepared.retune(tuned)
    observer.remove(observer.rows.keys() - plain.keys())
    try:
        calibrate(prepared.model, sample.batches(), check=False)
    except QatError:  # the target cannot mix the types so
        return None
    ranges = {name: row.clone() for name, row in observer.as_dict().items()}
    for name, row in plain.items():
        ranges[name][:2] = union(ranges[name][None, :2], row[None, :2])[0]
    observer.load(ranges)
    return ranges
