"""Following values through a call: a tag per tensor, and which ops pass values on."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from qat.intercept.pytrees import tensors_in

Tag = TypeVar("Tag")

RANDOM = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.poisson),
    *(torch.rand_like, torch.randn_like, torch.randint_like, torch.bernoulli, torch.multinomial),
    *(Tensor.bernoulli, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_, Tensor.random_),
    *(Tensor.exponential_, Tensor.multinomial),
}
READS_METADATA = {
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}
_READS_NO_VALUES = {
    *(torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full),
}


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def values_read(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> list[Tensor]:
    """The arguments whose values, rather than shape or type, may reach the result."""
    if function in _READS_NO_VALUES:
        return []
    if function is Tensor.expand_as:
        return tensors_in(args[0])
    return tensors_in(args[1:] if function is Tensor.new_tensor else args) + tensors_in(kwargs)


class TensorTags(Generic[Tag]):
    """A tag for each tensor, kept beside it so that nothing shows on the user's tensors."""

    def __init__(self) -> None:
        self._tracing = torch.compiler.is_compiling()
        self._tags: dict[Any, Any] = {}

    def get(self, tensor: Tensor) -> Tag | None:
        if self._tracing:
            return self._tags.get(tensor)
        reference, tag = self._tags.get(id(tensor), (None, None))
        return tag if reference and reference() is tensor else None

    def alive(self) -> list[Tensor]:
        return [x for reference, _ in self._tags.values() if (x := reference()) is not None]

    def set(self, tensor: Tensor, tag: Tag) -> None:
        if self._tracing:
            self._tags[tensor] = tag
        else:  # weakly, or no activation would be freed before the call ends
            self._tags[id(tensor)] = weakref.ref(tensor), tag
