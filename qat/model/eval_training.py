"""Training in evaluation mode, as scripts do that never call `train()` or that fix batch norm so.

Evaluation must move no range, even with gradients for a saliency map or an attack. So what a call
has seen counts only once a backward pass has reached it and the weights have then changed.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qat.execute.observations import Observations
from qat.intercept.pytrees import tensors_in
from qat.model.checksums import checksums, differ
from qat.quantizers.observer import Observer, union
from qat.torch_compat import ddp

Ranges = Mapping[str, Tensor]
_MOST_BATCHES = 64  # that are kept between two steps


class EvalTraining:
    def __init__(self) -> None:
        self.has_stepped = False
        self._batches: list[Ranges] = []
        self._sums: Tensor | None = None  # of the weights that made the batches

    def watch(
        self, model: nn.Module, seen: Observations, result: Any, on_training: Callable[[], None]
    ) -> None:
        """Keep what the call has seen, if a backward pass reaches its result."""
        wrapper, pending = ddp.running_wrapper() or ddp.wrapper_with_hooks_on(model), [seen]
        if wrapper is not None and not wrapper.require_backward_grad_sync:
            return  # only a call whose gradients are exchanged is sure to be made by every rank
        group = None if wrapper is None or ddp.is_joining(wrapper) else wrapper.process_group

        def keep(_: Tensor) -> None:
            if not pending:
                return
            ranges = pending.pop().by_range()
            if not self._batches:
                self._sums = checksums(model)
            self._batches.append(ranges if group is None else _of_all_ranks(ranges, group))
            del self._batches[:-_MOST_BATCHES]
            if self.has_stepped:
                on_training()

        for x in tensors_in(result):
            if x.grad_fn is not None:
                x.register_hook(keep)

    def catch_up(self, model: nn.Module, observer: Observer) -> bool:
        """Move the ranges if the weights have been updated, and say whether they have."""
        if torch.compiler.is_compiling() or not self._batches:
            return False
        assert self._sums is not None
        if not differ(model, self._sums):
            return False
        with torch.inference_mode(False), torch.no_grad():
            for ranges in self._batches:
                observer.add(sorted(ranges))
                observer.update(ranges)
        self._batches, self.has_stepped = [], True
        return True

    def forget(self) -> None:
        """For when the weights or ranges are about to change for another reason."""
        self._batches, self.has_stepped = [], False


def _of_all_ranks(ranges: Ranges, group: dist.ProcessGroup) -> Ranges:
    everyone: list[Any] = [None] * group.size()
    own = {name: x.tolist() for name, x in ranges.items() if x.isfinite().all()}
    dist.all_gather_object(everyone, own, group)
    joined: dict[str, Tensor] = {}
    for name, values in (item for rank in everyone for item in rank.items()):
        extremes = torch.tensor(values, dtype=torch.float32, device="cpu")
        joined[name] = union(joined.get(name, extremes), extremes)
    return joined
