"""Averaged copies: a deep copy whose weights are written from outside follows its source's ranges.

`AveragedModel` and its hand-written kin update parameters and buffers, and the ranges are neither.
Nothing announces such an update, and one through `.data` leaves no trace but the values. So the
values are what tells an average from a snapshot, which must stay as it is.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qat.intercept.forward import Arguments
from qat.model.recent import RecentCalls
from qat.quantizers.observer import Observer
from qat.torch_compat.dynamo import graph_break

_TYPES = torch.float32, torch.float16, torch.bfloat16


@dataclass(eq=False)
class Observed:
    """What a model has learned from its calls. A copy holds this, and lets the model itself go."""

    observer: Observer
    arguments: Arguments | None = None  # the latest, with meta tensors
    recent: RecentCalls = field(default_factory=RecentCalls)


class Follower:
    def __init__(self, source: Observed, model: nn.Module) -> None:
        self.source = source
        self.mark(model)

    def mark(self, model: nn.Module) -> None:
        """Take the weights, and the source's ranges, as they are now for unchanged."""
        self.sums = _checksums(model, _TYPES)
        self.table = self.source.observer.table.clone()

    def catch_up(self, model: nn.Module, own: Observed) -> None:
        """If both the weights and the source's ranges have changed, take those ranges."""
        source = self.source.observer
        if torch.compiler.is_compiling():
            self._catch_up_on_the_device(model, own.observer)
            return
        if source.table.is_meta or self.table.is_meta:
            return
        if source.table.equal(self.table.to(source.table.device)) or not self._written(model):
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
        due = self._written(model).to(device) & (table != before).any()
        observer.table.copy_(table.where(due & (table[:, 2:] > 0), observer.table))
        self.table, sums = table.where(due, before), _checksums(model, _TYPES).to(device)
        self.sums = sums.where(due, self.sums.to(device)) if len(sums) == len(self.sums) else sums

    def _written(self, model: nn.Module) -> Tensor:
        """Whether any weight differs by more than a cast to another type."""
        sums = _checksums(model, _TYPES[:1])
        if len(sums) != len(self.sums):
            return sums.new_ones((), dtype=torch.bool)
        return (sums != self.sums.to(sums.device)).all(dim=1).any()


def _checksums(model: nn.Module, types: tuple[torch.dtype, ...]) -> Tensor:
    """[parameter, type]: sums of bit patterns, the same in any order and on any device."""
    sums = [
        weight.detach().to(dtype).float().view(torch.int32).sum()
        for weight in model.parameters()
        if not isinstance(weight, nn.UninitializedParameter)
        and weight.is_floating_point()
        and not weight.is_meta
        for dtype in types
    ]
    if not sums:
        return torch.zeros(0, len(types), dtype=torch.int64, device="cpu")
    return torch.stack([x.to(sums[0].device) for x in sums]).view(-1, len(types))
