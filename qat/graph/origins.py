"""Which of the model's tensors a constant is made from, and how.

It tells the turns of a loop over layers, each with weights of its own, from those of a loop over
time. Values cannot, since training changes them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import Call
from qat.graph.trace import Address
from qat.intercept.pytrees import leaves, tensors_in
from qat.intercept.tags import TensorTags, name_of, values_read
from qat.tflite.layout import Shape

_EXPANDING = {"expand", "expand_as", "broadcast_to"}
_REPEATING = {"repeat", "repeat_interleave", "tile"}


class _Origin(NamedTuple):
    addresses: frozenset[Address]
    recipe: int  # equal for tensors that the same ops make from the same addresses


class ConstantOrigins:
    def __init__(self, addresses: Mapping[Tensor, Sequence[Address]]) -> None:
        self._addresses = addresses
        self._tags: TensorTags[_Origin] = TensorTags()
        self._sized: TensorTags[bool] = TensorTags()  # to fit the input, perhaps
        self._unexpanded: TensorTags[Shape] = TensorTags()
        self._recipes: dict[Any, int] = {}

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> Any:
        """Note an op on constants alone, and return its result."""
        results = tensors_in(result)
        read = values_read(function, args, kwargs) if results else []
        for tensor in results:
            self._follow_size(name_of(function), read, tensor)
        if origins := [origin for origin in map(self._origin, read) if origin]:
            addresses = frozenset().union(*(origin.addresses for origin in origins))
            indices = [repr(x) for _, x in leaves((args, kwargs)) if _is_index(x)]
            recipe = name_of(function), *origins, *indices
            for position, tensor in enumerate(results):
                self._tags.set(tensor, _Origin(addresses, self._number((*recipe, position))))
        return result

    def _follow_size(self, name: str, read: list[Tensor], result: Tensor) -> None:
        if any(map(torch.nn.parameter.is_lazy, (*read, result))):  # it has no size yet
            return
        is_resized = result.numel() != max((x.numel() for x in read), default=0)
        if any(map(self._sized.get, read)):
            self._sized.set(result, True)
        elif name in _EXPANDING:
            self._sized.set(result, True)
            self._unexpanded.set(result, tuple(read[0].shape))
        elif name in _REPEATING or (is_resized and 1 in result.shape):
            self._sized.set(result, True)

    def own_shape(self, constant: Tensor) -> Shape | None:
        """Its shape before any `expand`. None if that may differ for another batch or length."""
        if self._sized.get(constant):
            return self._unexpanded.get(constant)
        return tuple(constant.shape)

    def of(self, call: Call) -> tuple[Any, ...]:
        """Two keys, both equal for calls with the same weights and constant operands.

        To the first, parts of one operand are the same, as the rows of a table of positions must
        be. The second tells them apart where they act as gains, and not as offsets.
        """
        weights = [None if x is None else self._identity(x) for x in call.parameters]
        operands = [origin and origin.addresses for origin in map(self._origin, call.operands)]
        gains = call.operands if call.op.saves_operands else ()
        return (*weights, *operands), tuple(map(self._origin, gains))

    def _identity(self, tensor: Tensor) -> Any:
        """What comes from no parameter or buffer is not trained, so its values can name it."""
        if (origin := self._origin(tensor)) or tensor.is_meta:
            return origin
        return int(tensor.detach().float().contiguous().view(torch.int32).sum())

    def _origin(self, tensor: Tensor) -> _Origin | None:
        if tensor in self._addresses:
            address = self._addresses[tensor][0]
            return _Origin(frozenset([address]), self._number(address))
        return self._tags.get(tensor)

    def _number(self, recipe: Any) -> int:
        return self._recipes.setdefault(recipe, len(self._recipes))


def _is_index(value: Any) -> bool:
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else (value,)
    return all(isinstance(part, int | str | None) for part in parts)
