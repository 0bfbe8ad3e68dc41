"""`DistributedDataParallel`: every rank leaves a training call with the same ranges.

Each rank moves its own ranges, and they are joined when the wrapper's `forward` ends. That is one
exchange however often, and in whichever parts, the model ran, and it is outside compiled code.
"""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from qat.errors import QatWarning
from qat.model.state import ModelState, patched_forward
from qat.quantizers.observer import Observer
from qat.torch_compat import ddp
from qat.torch_compat.dynamo import run_while_tracing
from qat.torch_compat.functions import copy_all
from qat.torch_compat.modules import keeps_statistics


def share_after_this_call() -> None:
    """Does nothing unless a `DistributedDataParallel` is running."""
    wrapper = ddp.running_wrapper()
    if wrapper is not None:
        _enlist(id(wrapper))


@run_while_tracing
def _enlist(_: int) -> bool:
    """The argument makes the compiler trace again for a new wrapper."""
    wrapper = ddp.running_wrapper()
    if wrapper is not None and not ddp.has_callback(wrapper):
        ddp.call_after_forward(wrapper, _Exchange(wrapper))
    return True


class _Exchange:
    """Runs at the end of each `forward` of one wrapper."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper
        # Each model's rows in the order that the ranks have agreed on, by the model's path.
        self.order: dict[str, Tensor] = {}
        self.names: dict[str, list[str]] = {}
        self.layouts: dict[str, dict[str, int]] = {}  # loading a checkpoint may renumber the rows
        self.before = {path: own.table.clone() for path, own in self._observers().items()}
        # Whether any rank has ranges outside that order. It is read a call later, so as not to
        # wait for the device.
        self.has_news = torch.ones((), device="cpu")
        self.arrival: torch.Event | None = None

    def __call__(self) -> None:
        if ddp.is_joining(self.wrapper):
            warnings.warn(
                "ranges are not shared inside DistributedDataParallel.join(), where ranks make "
                "different numbers of calls. Export on one rank.",
                QatWarning,
                stacklevel=2,
            )
        elif any(state.model.training for state in self._states().values()):
            with torch.inference_mode(False), torch.no_grad():
                self._share_ranges(self._observers())
                self._share_statistics()

    def _states(self) -> dict[str, ModelState]:
        forwards = {path: patched_forward(m) for path, m in self.wrapper.module.named_modules()}
        owners = {path: own.owner for path, own in forwards.items() if own and not own.path}
        return {path: owner for path, owner in owners.items() if isinstance(owner, ModelState)}

    def _observers(self) -> dict[str, Observer]:
        return {path: state.observer for path, state in self._states().items()}

    def _agree(self, models: dict[str, Observer]) -> None:
        """Ranks may have taken different paths through `forward`, and in a different order."""
        group = self.wrapper.process_group
        everyone: list[Any] = [None] * group.size()
        dist.all_gather_object(everyone, {p: list(r.rows) for p, r in models.items()}, group)
        for path, observer in models.items():
            names = sorted({name for rank in everyone for name in rank.get(path, ())})
            observer.add(names)
            self.names[path] = names
            self._find_rows(path, observer)

    def _find_rows(self, path: str, observer: Observer) -> None:
        rows = [observer.rows[name] for name in self.names[path]]
        self.order[path] = torch.tensor(rows, dtype=torch.int64, device=self.wrapper.device)
        self.layouts[path] = observer.rows

    def _share_ranges(self, models: dict[str, Observer]) -> None:
        if self.arrival is not None:
            self.arrival.synchronize()
        if self.has_news:
            self._agree(models)
        device = self.wrapper.device
        agreed = {path: observer for path, observer in models.items() if path in self.order}
        offers = []
        for path, observer in agreed.items():
            observer.move_to(device)
            if self.layouts[path] is not observer.rows:
                observer.add(self.names[path])
                self._find_rows(path, observer)
                self.before.pop(path, None)
            before = self.before.get(path, observer.table[:0]).to(device)
            offers.append(_offer(observer.table, before)[self.order[path]])
        has_news = sum(len(r.rows) for r in models.values()) > sum(map(len, offers))
        joined = torch.cat([*offers, torch.full((1, 5), float(has_news), device=device)])
        dist.all_reduce(joined, dist.ReduceOp.MAX, self.wrapper.process_group)

        parts = joined[:-1].split([len(offer) for offer in offers])
        for (path, observer), part in zip(agreed.items(), parts, strict=True):
            observer.table[self.order[path]] = _settled(part)
            observer.has_data = True
            self.before[path] = observer.table.clone()
        self.has_news = joined[-1, 0].to("cpu", non_blocking=True)
        if device.type != "cpu":
            self.arrival = torch.Event(device)
            self.arrival.record(torch.accelerator.current_stream(device))

    def _share_statistics(self) -> None:
        """Batch norm's are in the file. The wrapper would send rank 0's only with the next call."""
        wrapper = self.wrapper
        shared = {id(buffer) for buffer in ddp.broadcast_buffers(wrapper)}
        statistics = [
            buffer.data  # autograd has saved the buffer itself, and would object
            for module in wrapper.module.modules()
            if keeps_statistics(module)
            for buffer in (module.running_mean, module.running_var)
            if buffer is not None and id(buffer) in shared
        ]
        if statistics:
            joined, group = torch.cat(statistics), wrapper.process_group
            dist.broadcast(joined, dist.get_global_rank(group, 0), group)
            copy_all(statistics, list(joined.split([len(x) for x in statistics])))


def _offer(table: Tensor, before: Tensor) -> Tensor:
    """(-low, high) if it has moved, the same if it is known, and the count. A maximum joins these.

    A rank that skipped a block, or met NaN, must not keep the others from narrowing a range.
    """
    before = torch.cat([before, table.new_zeros(table.shape)])[: len(table)]
    low, high, count = table.split(1, dim=1)
    known = torch.cat([-low, high], dim=1).where(count > 0, -torch.inf)
    moved = known.where((table != before).any(dim=1, keepdim=True), -torch.inf)
    return torch.cat([moved, known, count], dim=1)


def _settled(offers: Tensor) -> Tensor:
    moved, known, count = offers.split([2, 2, 1], dim=1)
    negated_low, high = moved.where(moved.isfinite(), known).split(1, dim=1)
    return torch.cat([-negated_low, high, count], dim=1).where(count > 0, 0)
