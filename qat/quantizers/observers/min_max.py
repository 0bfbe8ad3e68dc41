"""The extremes of all batches so far."""

from torch import Tensor

from qat.quantizers.observer import Observer, register_observer, union


@register_observer("minmax")
class MinMaxObserver(Observer):
    def blend(self, old: Tensor, batch: Tensor, count: Tensor) -> Tensor:
        return union(old, batch).where(count > 0, batch)
