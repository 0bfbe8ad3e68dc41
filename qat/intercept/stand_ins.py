"""Arguments with other tensors in them, whose changes still reach the caller.

`forward` gets the fake-quantized value of each input, and so a copy of any container around it.
Putting those values into the caller's own container would show them to other threads, and take them
away again before a checkpointed region runs for the second time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qat.intercept.containers import are_same, items_of, refill
from qat.intercept.forward import Arguments, PatchedForward
from qat.intercept.pytrees import Mapper, tensors_in
from qat.intercept.writes import RESHAPES_IN_PLACE, name_of_write, written_by

_FILLS = {"__setitem__": 2, "masked_fill_": 2, "index_fill_": 3}  # the place of the value
_SCATTERS = ("__setitem__", "index_", "masked_", "scatter_", "put_")


@dataclass
class _StandIn:
    original: Tensor
    tensor: Tensor
    is_whole: bool = False  # whether all of it has been written
    # After a write to a part: the values before it, and the elements known to be written.
    partial: tuple[Tensor, Tensor] | None = None
    reshapes: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)


class StandIns:
    """Give `arguments` to `forward`, tell `before_op` of each op, then `write_back`."""

    def __init__(
        self,
        forward: PatchedForward,
        function: Callable[[str, Tensor], Tensor],
        arguments: Arguments,
    ) -> None:
        stand_ins: list[_StandIn] = []

        def replace(name: str, x: Tensor) -> Tensor:
            if (result := function(name, x)) is not x:
                stand_ins.append(_StandIn(x, result))
            return result

        mapper = Mapper(replace)
        self.arguments = forward.map_with(mapper, arguments)
        self._stand_ins = stand_ins
        self._copies = [(original, copy, items_of(copy)) for original, copy in mapper.copies]

    def before_op(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for target in written_by(function, args, kwargs):
            for stand_in in self._stand_ins:
                if _overlaps(target, stand_in.tensor):
                    _note_write(stand_in, target, function, args, kwargs)

    def find_writes(self) -> None:
        """In place of `before_op`, for stand-ins that were only converted to another type."""
        for stand_in in self._stand_ins:
            first, now = stand_in.original.to(stand_in.tensor.dtype), stand_in.tensor
            stand_in.is_whole = not first.nan_to_num().equal(now.nan_to_num())

    def write_back(self) -> None:
        for stand_in in self._stand_ins:
            _write_back(stand_in)
        for original, copy, before in self._copies:
            if not are_same(now := items_of(copy), before):
                refill(original, [(key, self._original_of(value)) for key, value in now])

    def in_callers_containers(self, result: Any) -> Any:
        """A result with the caller's own container for each copy that holds no stand-in by now."""
        if type(result) is tuple:
            return tuple([self.in_callers_containers(each) for each in result])
        for original, copy, _ in self._copies:
            if copy is result:
                held = tensors_in(copy)
                is_rounded = any(x is each.tensor for x in held for each in self._stand_ins)
                return result if is_rounded else original
        return result

    def _original_of(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            pairs = [(each.original, each.tensor) for each in self._stand_ins]
        else:
            pairs = [(original, copy) for original, copy, _ in self._copies]
        for original, copy in pairs:
            if copy is value:
                return original
        if type(value) is tuple:
            return tuple([self._original_of(each) for each in value])
        return value


def call_with_type(
    function: Callable[[Arguments], Any],
    forward: PatchedForward,
    arguments: Arguments,
    dtype: torch.dtype,
) -> Any:
    """`function` on the arguments with every float tensor as `dtype`."""
    typed = StandIns(forward, lambda _, x: x.to(dtype) if x.is_floating_point() else x, arguments)
    result = function(typed.arguments)
    if not torch.compiler.is_compiling():
        typed.find_writes()
    typed.write_back()
    return typed.in_callers_containers(result)


def _overlaps(target: Tensor, x: Tensor) -> bool:
    if target is x or torch.compiler.is_compiling():
        return target is x
    if not all(type(each) is Tensor and each.layout == torch.strided for each in (target, x)):
        return False
    return 0 != target.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()


def _note_write(
    stand_in: _StandIn, target: Tensor, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    x, name = stand_in.tensor, name_of_write(function)
    if name in RESHAPES_IN_PLACE or name == "__set__":  # these leave other views as they are
        if target is x and name in RESHAPES_IN_PLACE:
            stand_in.reshapes.append((function, args[1:], kwargs))
        elif target is x:
            stand_in.is_whole = True
        return
    if stand_in.is_whole or stand_in.reshapes or torch.compiler.is_compiling():
        stand_in.is_whole = True
        return
    is_scatter = name.startswith(_SCATTERS)
    if (target is x and not is_scatter) or target.dtype != x.dtype:
        stand_in.is_whole = True
        return
    if stand_in.partial is None:
        known = torch.empty_strided(x.shape, x.stride(), dtype=torch.bool, device=x.device)
        stand_in.partial = x.detach().clone(), known.fill_(False)
    offset = target.storage_offset() - x.storage_offset()
    region = stand_in.partial[1].as_strided(target.shape, target.stride(), offset)
    if not is_scatter:
        region.fill_(True)
    elif len(args) > _FILLS.get(name, len(args)):
        function(region, *args[1 : _FILLS[name]], True)


def _write_back(stand_in: _StandIn) -> None:
    x, values = stand_in.original, stand_in.tensor
    for function, args, kwargs in stand_in.reshapes:
        function(x, *args, **kwargs)
    if not stand_in.is_whole and stand_in.partial is None:
        return
    if not (stand_in.is_whole or stand_in.reshapes) and stand_in.partial is not None:
        # The rest of the caller's tensor, which may be a data set's, must not come back rounded.
        before, known = stand_in.partial
        values = values.where(known | (values != before), x)
    if x.shape != values.shape:
        x.data = values.detach()
    elif x.requires_grad and x.is_leaf:  # written under `no_grad`, or through `.data`
        x.data.copy_(values.detach())
    else:
        x.copy_(values)
