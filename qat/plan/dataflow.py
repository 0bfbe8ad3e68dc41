"""Following values through a call: a label per tensor, and which ops pass values on."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from qat.plan.structure import tensors_in

Label = TypeVar("Label")

RANDOM = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.poisson),
    *(torch.rand_like, torch.randn_like, torch.randint_like, torch.bernoulli, torch.multinomial),
    *(Tensor.bernoulli, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_, Tensor.random_),
    *(Tensor.exponential_, Tensor.multinomial),
}
_READS_NO_VALUES = {
    *(torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full),
}


def values_read(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> list[Tensor]:
    """The arguments whose values, rather than shape or type, may reach the result."""
    if function in _READS_NO_VALUES:
        return []
    if function is Tensor.expand_as:
        return tensors_in(args[0])
    return tensors_in(args[1:] if function is Tensor.new_tensor else args) + tensors_in(kwargs)


class Labels(Generic[Label]):
    """A label for each tensor, kept beside it so that nothing shows on the user's tensors."""

    def __init__(self) -> None:
        self._tracing = torch.compiler.is_compiling()
        self._labels: dict[Any, Any] = {}

    def get(self, tensor: Tensor) -> Label | None:
        if self._tracing:
            return self._labels.get(tensor)
        reference, label = self._labels.get(id(tensor), (None, None))
        return label if reference and reference() is tensor else None

    def alive(self) -> list[Tensor]:
        return [x for reference, _ in self._labels.values() if (x := reference()) is not None]

    def set(self, tensor: Tensor, label: Label) -> None:
        if self._tracing:
            self._labels[tensor] = label
        else:  # weakly, or no activation would be freed before the call ends
            self._labels[id(tensor)] = weakref.ref(tensor), label
