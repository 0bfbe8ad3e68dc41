"""A call's arguments without their values, as nested tuples that can key a cache."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TENSOR = "<a tensor>"
_PLAIN = (
    *(bool, int, float, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class NotRecordable(Exception):
    """A call is not a fixed sequence of operators on its arguments."""


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor. The arguments are numbered first, and then each result."""

    index: int


class Template(NamedTuple):
    """Arguments with a `Slot` for each tensor, and a tuple for each list."""

    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def filled(self, value_of: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        """`value_of` gets each slot, and every other leaf too."""
        kwargs = {name: mapped(value_of, value) for name, value in self.kwargs}
        return mapped(value_of, self.args), kwargs

    def slots(self) -> list[int]:
        found: list[int] = []
        self.filled(lambda x: found.append(x.index) if isinstance(x, Slot) else None)
        return found


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # float32 for any floating type
    is_data: bool  # whether it is real and depends on the model's input


class Signature(NamedTuple):
    function: Callable[..., Any]
    template: Template
    tensors: tuple[TensorType, ...]
    number_types: tuple[bool, ...]  # which leaves are floats, since 2 and 2.0 are one key

    def examples(self) -> list[Tensor]:
        """Floats inside every usual function's domain, and indices that fit any axis."""
        generator = torch.Generator().manual_seed(0)
        return [
            torch.empty(shape, dtype=dtype, device="cpu").uniform_(0.1, 0.9, generator=generator)
            if dtype.is_floating_point
            else torch.zeros(shape, dtype=dtype, device="cpu")
            for shape, dtype, _ in self.tensors
        ]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, (tuple, list)):
        return tuple([mapped(function, item) for item in tree])
    return function(tree)


def template_of(args: Any, kwargs: dict[str, Any], leaf: Callable[[Any], Any]) -> Template:
    return Template(mapped(leaf, args), tuple([(k, mapped(leaf, kwargs[k])) for k in kwargs]))


def tensors_of(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """In the order of their slots."""
    found: list[Tensor] = []
    template_of(args, kwargs, lambda x: found.append(x) if isinstance(x, Tensor) else None)
    return found


def described(args: Any, kwargs: dict[str, Any], is_data: Sequence[bool]) -> tuple[Any, ...] | None:
    """In plain tuples, which the compiler can hash. None unless all is tensors and plain values."""
    tensors: list[Any] = []
    others: list[Any] = []

    def leaf(x: Any) -> Any:
        if not isinstance(x, Tensor):
            others.append(x)
            return x
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        shape = tuple([operator.index(n) for n in x.shape])  # fixes a size that the compiler varies
        tensors.append((shape, dtype, is_data[len(tensors)]))
        return _TENSOR

    template = template_of(args, kwargs, leaf)
    if not all(isinstance(x, _PLAIN) for x in others):
        return None
    return template.args, template.kwargs, tuple(tensors), tuple([type(x) is float for x in others])


def signature_of(function: Callable[..., Any], description: tuple[Any, ...]) -> Signature:
    (args, kwargs, tensors, number_types), slots = description, map(Slot, itertools.count())
    template = template_of(args, dict(kwargs), lambda x: next(slots) if x == _TENSOR else x)
    return Signature(function, template, tuple(TensorType(*x) for x in tensors), number_types)
