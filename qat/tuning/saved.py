"""All that a step of `tune` may change, kept so that the step can be taken back."""

from collections.abc import Iterable
from typing import Any, TypeGuard

from torch import Tensor, nn

from qat.torch_compat.tensors import base_of
from qat.tuning.sample import Sample


def owner(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x` itself."""
    return x if (base := base_of(x)) is None else base


def is_parameter(x: Tensor | None) -> TypeGuard[Tensor]:
    """Whether an edit to it lasts, as one to a computed weight does not."""
    return x is not None and isinstance(owner(x), nn.Parameter)


def place_of(x: Tensor) -> tuple[Any, ...]:
    """The same for each view of the same elements that `forward` makes anew."""
    return x.data_ptr(), x.shape, x.stride()


class Saved:
    """The choices, the ranges and some tensors."""

    def __init__(self, sample: Sample, tensors: Iterable[Tensor] = ()) -> None:
        self.sample, self.tuned, observer = sample, sample.prepared.tuned, sample.prepared.observer
        self.ranges = {name: row.clone() for name, row in observer.as_dict().items()}
        self._copies = {place_of(x): (x, x.detach().clone()) for x in tensors}

    def earlier(self, x: Tensor | None) -> Tensor | None:
        return self._copies[place_of(x)][1] if x is not None and place_of(x) in self._copies else x

    def restore(self) -> None:
        for x, copy in self._copies.values():
            x.detach().copy_(copy)
        observer = self.sample.prepared.observer
        self.sample.retune(self.tuned)
        observer.remove(observer.rows.keys() - self.ranges.keys())
        observer.load(self.ranges)
