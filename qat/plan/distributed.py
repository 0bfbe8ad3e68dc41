"""`DistributedDataParallel`: every rank leaves a training call with the same ranges.

Each rank moves its own ranges, and they are joined when the wrapper's `forward` ends. That is one
exchange however often, and in whichever parts, the model ran, and it is outside compiled code.
"""

import functools
import warnings
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from qat.errors import QatError, QatWarning
from qat.plan.compiling import eager_unless_inlined
from qat.plan.ranges import Ranges


def share_after_this_call() -> None:
    """Does nothing unless a `DistributedDataParallel` is running."""
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is not None:
        _enlist(id(wrapper))


def _enlist(_: int) -> bool:
    """The compiler runs this as it traces. The argument makes it trace again for a new wrapper."""
    wrapper = DistributedDataParallel._active_ddp_module
    # A forward hook would miss the call that is under way.
    if wrapper is not None and not isinstance(wrapper._post_forward, _Exchange):
        vars(wrapper)["_post_forward"] = _Exchange(wrapper)
    return True


# What `torch.compiler.assume_constant_result` does, without the slow import of the compiler.
vars(_enlist)["_dynamo_marked_constant"] = True


def refuse_replicas() -> NoReturn:
    """Pickled models name this function."""
    raise QatError(
        "nn.DataParallel cannot run a prepared model on several devices, since its replicas would "
        "all call the original. Use DistributedDataParallel."
    )


class _Exchange:
    """Stands in for the last step of one wrapper's `forward`."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper
        # Each model's rows in the order that the ranks have agreed on, by the model's path.
        self.order: dict[str, Tensor] = {}
        self.before = {path: ranges.table.clone() for path, ranges in self._ranges().items()}
        # Whether any rank has ranges outside that order. It is read a call later, so as not to
        # wait for the device.
        self.has_news = torch.ones((), device="cpu")
        self.arrival: torch.Event | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the wrapper gets its own last step back, and is enlisted when it is called.
        return functools.partial, (DistributedDataParallel._post_forward, self.wrapper)

    @eager_unless_inlined
    def __call__(self, output: Any) -> Any:
        if self.wrapper._join_config.enable:
            warnings.warn(
                "ranges are not shared inside DistributedDataParallel.join(), where ranks make "
                "different numbers of calls. Export on one rank.",
                QatWarning,
                stacklevel=2,
            )
        elif any(state.model.training for state in self._states().values()):
            with torch.inference_mode(False), torch.no_grad():
                self._share_ranges(self._ranges())
                self._share_statistics()
        return type(self.wrapper)._post_forward(self.wrapper, output)

    def _states(self) -> dict[str, Any]:
        scopes = {path: vars(m).get("_qat") for path, m in self.wrapper.module.named_modules()}
        return {path: scope.owner for path, scope in scopes.items() if scope and not scope.path}

    def _ranges(self) -> dict[str, Ranges]:
        return {path: state.ranges for path, state in self._states().items()}

    def _agree(self, models: dict[str, Ranges]) -> None:
        """Ranks may have taken different paths through `forward`, and in a different order."""
        group = self.wrapper.process_group
        everyone: list[Any] = [None] * group.size()
        dist.all_gather_object(everyone, {p: list(r.rows) for p, r in models.items()}, group)
        for path, ranges in models.items():
            names = sorted({name for rank in everyone for name in rank.get(path, ())})
            ranges.add(names)
            rows = [ranges.rows[name] for name in names]
            self.order[path] = torch.tensor(rows, dtype=torch.int64, device=self.wrapper.device)

    def _share_ranges(self, models: dict[str, Ranges]) -> None:
        if self.arrival is not None:
            self.arrival.synchronize()
        if self.has_news:
            self._agree(models)
        device = self.wrapper.device
        agreed = {path: ranges for path, ranges in models.items() if path in self.order}
        offers = []
        for path, ranges in agreed.items():
            ranges.move_to(device)
            before = self.before.get(path, ranges.table[:0]).to(device)
            offers.append(_offer(ranges.table, before)[self.order[path]])
        has_news = sum(len(r.rows) for r in models.values()) > sum(map(len, offers))
        joined = torch.cat([*offers, torch.full((1, 5), float(has_news), device=device)])
        dist.all_reduce(joined, dist.ReduceOp.MAX, self.wrapper.process_group)

        parts = joined[:-1].split([len(offer) for offer in offers])
        for (path, ranges), part in zip(agreed.items(), parts, strict=True):
            ranges.table[self.order[path]] = _settled(part)
            ranges.touched = True
            self.before[path] = ranges.table.clone()
        self.has_news = joined[-1, 0].to("cpu", non_blocking=True)
        if device.type != "cpu":
            self.arrival = torch.Event(device)
            self.arrival.record(torch.accelerator.current_stream(device))

    def _share_statistics(self) -> None:
        """Batch norm's are in the file. The wrapper would send rank 0's only with the next call."""
        wrapper = self.wrapper
        if not getattr(wrapper, "forward_sync_buffers", wrapper.broadcast_buffers):
            return
        shared = {id(buffer) for buffer in wrapper.modules_buffers}
        statistics = [
            buffer.data  # autograd has saved the buffer itself, and would object
            for module in wrapper.module.modules()
            if isinstance(module, nn.modules.batchnorm._NormBase)
            for buffer in (module.running_mean, module.running_var)
            if buffer is not None and id(buffer) in shared
        ]
        if statistics:
            joined, group = torch.cat(statistics), wrapper.process_group
            dist.broadcast(joined, dist.get_global_rank(group, 0), group)
            torch._foreach_copy_(statistics, joined.split([len(x) for x in statistics]))


def _offer(table: Tensor, before: Tensor) -> Tensor:
    """(-low, high) if it has moved, the same if it is known, and the count. A maximum joins these.

    A rank that skipped a block, or met NaN, must not keep the others from narrowing a range.
    """
    before = torch.cat([before, before.new_zeros(len(table) - len(before), 3)])
    low, high, count = table.split(1, dim=1)
    known = torch.cat([-low, high], dim=1).where(count > 0, -torch.inf)
    moved = known.where((table != before).any(dim=1, keepdim=True), -torch.inf)
    return torch.cat([moved, known, count], dim=1)


def _settled(offers: Tensor) -> Tensor:
    moved, known, count = offers.split([2, 2, 1], dim=1)
    negated_low, high = moved.where(moved.isfinite(), known).split(1, dim=1)
    return torch.cat([-negated_low, high, count], dim=1).where(count > 0, 0)
