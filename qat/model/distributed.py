"""Data parallelism: every rank leaves a training call with the same ranges.

Each rank moves its own ranges, and they are joined when the wrapper's `forward` ends. That is one
exchange however often, and in whichever parts, the model ran, and it is outside compiled code.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from qat.errors import QatError, QatWarning
from qat.model.state import ModelState, patched_forward
from qat.quantizers.observer import Observer
from qat.torch_compat import ddp, fsdp
from qat.torch_compat.dynamo import run_while_tracing
from qat.torch_compat.functions import copy_all
from qat.torch_compat.modules import keeps_statistics

_sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # modules that have their hook


def share_after_this_call(model: nn.Module) -> None:
    """Does nothing unless `DistributedDataParallel`, `replicate` or FSDP2 holds the model."""
    if dist.is_available() and dist.is_initialized():
        _enlist(model, id(ddp.running_wrapper()))


@run_while_tracing
def _enlist(model: nn.Module, _: int) -> bool:
    """The second argument makes the compiler trace again for a new wrapper."""
    if model in _sharded:
        return True
    if wrapper := ddp.running_wrapper() or ddp.wrapper_with_hooks_on(model):
        if not ddp.has_callback(wrapper):
            ddp.call_after_forward(wrapper, _Replicas(wrapper))
    elif (unit := fsdp.enclosing_unit(model)) is not None:
        if unit not in _sharded:
            _share_after_each_call(unit)
        _sharded.update([model, unit])
    return True


def share_now(model: nn.Module) -> None:
    """For a sharded model. Calibration and training in evaluation mode leave each rank its own."""
    unit = fsdp.enclosing_unit(model)
    if unit is not None and (exchange := _over_mesh(unit)) is not None:
        for state in exchange.states().values():
            state.catch_up()
        exchange(unit.buffers())


def _over_mesh(unit: nn.Module) -> "_Exchange | None":
    if (shard := next(iter(fsdp.shards(unit).values()), None)) is None:
        return None
    mesh = shard.device_mesh
    exchange = _Exchange(unit, mesh.get_all_groups(), torch.device(mesh.device_type))
    if any(state.observer.learns_scales for state in exchange.states().values()):
        raise QatError(
            "learned scales cannot be sharded by FSDP2. Use another range_estimator, or "
            "DistributedDataParallel."
        )
    return exchange


def _share_after_each_call(unit: nn.Module) -> None:
    if (exchange := _over_mesh(unit)) is None:
        return

    def hook(module: nn.Module, *_: Any) -> None:
        # Not for a deep copy, nor for a checkpointed call that the backward pass repeats.
        if module is unit and exchange.is_training() and not fsdp.is_in_backward():
            exchange(unit.buffers())

    unit.register_forward_hook(torch.compiler.disable(hook))


class _Replicas:
    """Says when the ranks of one wrapper exchange their ranges."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper
        self.exchange = _Exchange(
            ddp.wrapped_module(wrapper), [wrapper.process_group], wrapper.device
        )
        self.has_run = False  # since the optimizer's last step
        _count_wrappers(wrapper, wrapper.process_group.rank(), 1)
        ddp.call_after_join(wrapper, self._after_join)
        if ddp.is_compiled_whole(wrapper):
            _call_after_steps(self)

    def __call__(self) -> None:
        """At the end of each `forward`. Inside `join()`, ranks make different numbers of calls."""
        if torch.compiler.is_compiling() and ddp.is_compiled_whole(self.wrapper):
            return
        self.has_run = True
        if self.exchange.is_training() and not ddp.is_joining(self.wrapper):
            self.exchange(ddp.broadcast_buffers(self.wrapper))

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An exchange would break the graph of a wrapper that is compiled whole, so it waits."""
        stepped = {x for group in optimizer.param_groups for x in group["params"]}
        if not stepped.isdisjoint(self.wrapper.parameters()):
            if not self.has_run:
                self()
            self.has_run = False

    def _after_join(self, finish: Callable[[], None]) -> None:
        # No rank gets past `finish` until all have read the counts, so they read the same.
        ranks = range(self.wrapper.process_group.size())
        has_everyone = len({_count_wrappers(self.wrapper, rank) for rank in ranks}) == 1
        finish()
        if has_everyone:
            self.exchange.has_news = torch.ones((), device="cpu")  # there may be no later call
            self.exchange(())
        else:
            warnings.warn(
                "ranges are not shared, since a rank made no training call inside "
                "DistributedDataParallel.join(). Export on a rank that did.",
                QatWarning,
                stacklevel=2,
            )


def _count_wrappers(wrapper: DistributedDataParallel, rank: int, more: int = 0) -> int:
    """How many a rank has enlisted. One with no data knows of none, and would never answer."""
    return wrapper.process_group.get_group_store().add(f"qat/wrappers/{rank}", more)


def _call_after_steps(replicas: _Replicas) -> None:
    reference = weakref.ref(replicas)  # the hook is global, and must let the model go

    def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if (alive := reference()) is not None:
            alive.after_step(optimizer)

    register_optimizer_step_post_hook(torch.compiler.disable(hook))


class _Exchange:
    """Joins the ranges of the prepared models in `module`, over each of `groups` in turn."""

    def __init__(self, module: nn.Module, groups: Sequence[Any], device: torch.device) -> None:
        self.module, self.groups, self.device = module, groups, device
        # Each model's rows in the order that the ranks have agreed on, by the model's path.
        self.order: dict[str, Tensor] = {}
        self.names: dict[str, list[str]] = {}
        self.layouts: dict[str, dict[str, int]] = {}  # loading a checkpoint may renumber the rows
        self.before = {path: _state_of(own) for path, own in self._observers().items()}
        # Whether any rank has ranges outside that order. It is read a call later, so as not to
        # wait for the device.
        self.has_news = torch.ones((), device="cpu")
        self.arrival: torch.Event | None = None

    def __call__(self, shared_buffers: Iterable[Tensor]) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._share_ranges(self._observers())
            self._share_statistics({id(buffer) for buffer in shared_buffers})

    def is_training(self) -> bool:
        return any(state.model.training for state in self.states().values())

    def states(self) -> dict[str, ModelState]:
        forwards = {path: patched_forward(m) for path, m in self.module.named_modules()}
        owners = {path: own.owner for path, own in forwards.items() if own and not own.path}
        return {path: owner for path, owner in owners.items() if isinstance(owner, ModelState)}

    def _observers(self) -> dict[str, Observer]:
        return {path: state.observer for path, state in self.states().items()}

    def _agree(self, models: dict[str, Observer]) -> None:
        """Ranks may have taken different paths through `forward`, and in a different order."""
        everyone = [{path: list(observer.rows) for path, observer in models.items()}]
        for group in self.groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, everyone, group)
            everyone = [rank for part in parts for rank in part]
        for path, observer in models.items():
            names = sorted({name for rank in everyone for name in rank.get(path, ())})
            observer.add(names)
            self.names[path] = names
            self._find_rows(path, observer)

    def _find_rows(self, path: str, observer: Observer) -> None:
        rows = [observer.rows[name] for name in self.names[path]]
        self.order[path] = torch.tensor(rows, dtype=torch.int64, device=self.device)
        self.layouts[path] = observer.rows

    def _share_ranges(self, models: dict[str, Observer]) -> None:
        if self.arrival is not None:
            self.arrival.synchronize()
        if self.has_news:
            self._agree(models)
        device = self.device
        agreed = {path: observer for path, observer in models.items() if path in self.order}
        offers = []
        for path, observer in agreed.items():
            observer.move_to(device)
            if self.layouts[path] is not observer.rows:
                observer.add(self.names[path])
                self._find_rows(path, observer)
                self.before.pop(path, None)
            state = _state_of(observer)
            before = self.before.get(path, state[:0]).to(device)
            offers.append(_offer(state, before)[self.order[path]])
        has_news = sum(len(r.rows) for r in models.values()) > sum(map(len, offers))
        joined = torch.cat([*offers, torch.full((1, 2, 5), float(has_news), device=device)])
        for group in self.groups:
            dist.all_reduce(joined, dist.ReduceOp.MAX, group)

        parts = joined[:-1].split([len(offer) for offer in offers])
        for (path, observer), part in zip(agreed.items(), parts, strict=True):
            order = self.order[path]
            observer.table[order], observer.windows[order] = _settled(part).unbind(1)
            observer.has_data = True
            self.before[path] = _state_of(observer)
        self.has_news = joined[-1, 0, 0].to("cpu", non_blocking=True)
        if device.type != "cpu":
            self.arrival = torch.Event(device)
            self.arrival.record(torch.accelerator.current_stream(device))

    def _share_statistics(self, shared: set[int]) -> None:
        """Batch norm's are in the file. The wrapper would send rank 0's only with the next call."""
        statistics = [
            buffer.data  # autograd has saved the buffer itself, and would object
            for module in self.module.modules()
            if keeps_statistics(module)
            for buffer in (module.running_mean, module.running_var)
            if isinstance(buffer, Tensor) and id(buffer) in shared
        ]
        if statistics:
            joined = torch.cat(statistics)
            for group in self.groups:
                dist.broadcast(joined, dist.get_global_rank(group, 0), group)
            copy_all(statistics, list(joined.split([len(x) for x in statistics])))


def _state_of(observer: Observer) -> Tensor:
    """[ranges, 2, 3]: each range and its window, which are joined alike."""
    return torch.stack([observer.table, observer.windows], dim=1)


def _offer(state: Tensor, before: Tensor) -> Tensor:
    """(-low, high) if it has moved, the same if it is known, and the count. A maximum joins these.

    A rank that skipped a block, or met NaN, must not keep the others from narrowing a range.
    """
    before = torch.cat([before, torch.zeros_like(state)])[: len(state)]
    low, high, count = state.split(1, dim=2)
    known = torch.cat([-low, high], dim=2).where(count > 0, -torch.inf)
    moved = known.where((state != before).any(dim=2, keepdim=True), -torch.inf)
    return torch.cat([moved, known, count], dim=2)


def _settled(offers: Tensor) -> Tensor:
    moved, known, count = offers.split([2, 2, 1], dim=2)
    negated_low, high = moved.where(moved.isfinite(), known).split(1, dim=2)
    return torch.cat([-negated_low, high, count], dim=2).where(count > 0, 0)
