"""Averaged copies: a deep copy whose weights are written from outside follows its source's ranges.

`AveragedModel` and its hand-written kin update parameters and buffers, and the ranges are neither.
Nothing announces such an update, and one through `.data` leaves no trace but the values. So the
values are what tells an average from a snapshot, which must stay as it is.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from qat.intercept.forward import Arguments
from qat.model.checksums import checksums, differ
from qat.model.eval_training import EvalTraining
from qat.model.recent import RecentCalls
from qat.quantizers.observer import Observer
from qat.torch_compat.dynamo import graph_break


@dataclass(eq=False)
class Observed:
    """What a model has learned from its calls. A copy holds this, and lets the model itself go."""

    observer: Observer
    arguments: Arguments | None = None  # the latest, with meta tensors
    recent: RecentCalls = field(default_factory=RecentCalls)
    eval_training: EvalTraining = field(default_factory=EvalTraining, init=False)  # no copy has it


class Follower:
    def __init__(self, source: Observed, model: nn.Module) -> None:
        self.source = source
        self.mark(model)

    def mark(self, model: nn.Module) -> None:
        """Take the weights, and the source's ranges, as they are now for unchanged."""
        self.sums = checksums(model)
        self.table = self.source.observer.table.clone()

    def catch_up(self, model: nn.Module, own: Observed) -> None:
        """If both the weights and the source's ranges have changed, take those ranges."""
        source = self.source.observer
        if torch.compiler.is_compiling():
            self._catch_up_on_the_device(model, own.observer)
            return
        if source.table.is_meta or self.table.is_meta:
            return
        if source.table.equal(self.table.to(source.table.device)) or not differ(model, self.sums):
            return
        known = {name: row for name, row in source.as_dict().items() if row[2] > 0}
        own.observer.load({**own.observer.as_dict(), **known})
        own.recent = self.source.recent
        own.arguments = own.arguments or self.source.arguments
        self.mark(model)

    def _catch_up_on_the_device(self, model: nn.Module, observer: Observer) -> None:
        source, device = self.source.observer, observer.table.device
        if not source.has_data:
            return
        is_alike = list(source.rows) == list(observer.rows) and len(self.table) == len(source.table)
        if not (is_alike and observer.has_data):
            graph_break("call the copy of the prepared model once before compiling it")
        table, before = source.table.to(device), self.table.to(device)
        due = differ(model, self.sums).to(device) & (table != before).any()
        observer.table.copy_(table.where(due & (table[:, 2:] > 0), observer.table))
        self.table, sums = table.where(due, before), checksums(model).to(device)
        self.sums = sums.where(due, self.sums.to(device)) if len(sums) == len(self.sums) else sums
