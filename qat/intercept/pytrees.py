"""The tensors inside nested arguments and results, each with a name such as `batch.image`."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from qat.intercept.containers import (
    DEEPEST_OBJECT,
    NAMESPACES,
    PLAIN,
    Items,
    is_dataclass,
    is_plain_object,
    is_table,
    items_of,
    set_item,
    shallow_copy,
)

_Owners = tuple[Any, ...]  # the plain objects on the way to a value, which it may point back to


def _children(tree: Any, owners: _Owners) -> tuple[Items | None, _Owners]:
    """None for a leaf."""
    if isinstance(tree, (Tensor, torch.dtype, torch.device)):  # PyTorch 2.11 cannot trace the rest
        return None, owners
    if isinstance(tree, PackedSequence):  # its lengths are no part of a file
        return [("", tree.data)], owners
    if isinstance(tree, (Mapping, list, tuple, deque)):
        return None if len(owners) > 0 and is_table(tree) else items_of(tree), owners
    if is_dataclass(tree):
        fields = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
        if not torch.compiler.is_compiling():
            fields.update({name: x for name, x in items_of(tree) if isinstance(x, Tensor)})
        return list(fields.items()), owners
    if is_plain_object(tree) and len(owners) < DEEPEST_OBJECT:
        is_cycle = any(tree is owner for owner in owners)
        return None if is_cycle else items_of(tree), (*owners, tree)
    return None, owners


def _join(name: str, key: Any) -> str:
    return f"{name}.{key}" if name and key != "" else f"{name}{key}"


def leaves(tree: Any, name: str = "", owners: _Owners = ()) -> list[tuple[str, Any]]:
    """A plain object shows its tensors and switches. With no data, it is a leaf itself.

    Its numbers and strings are left out, since a counter or a file name is new at each call.
    """
    children, inner = _children(tree, owners)
    if children is None or (len(inner) > len(owners) and not _holds_data(tree, owners)):
        is_shown = len(owners) == 0 or type(tree) not in (int, float, str)
        return [(name, tree)] if is_shown and not any(tree is owner for owner in owners) else []
    return [leaf for key, child in children for leaf in leaves(child, _join(name, key), inner)]


def only_tensors(named: Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
    """The tensors among some `leaves`, by name."""
    return {name: x for name, x in named if isinstance(x, Tensor)}


def _holds_data(tree: Any, owners: _Owners) -> bool:
    children, owners = _children(tree, owners)
    is_data = isinstance(tree, (Tensor, np.ndarray))
    return is_data or any(_holds_data(child, owners) for _, child in children or ())


def tensors_in(tree: Any, owners: _Owners = ()) -> list[Tensor]:
    if isinstance(tree, Tensor):  # the usual cases come first
        return [tree]
    if (kind := type(tree)) in PLAIN:
        return []
    if kind in (tuple, list, dict) and len(owners) == 0:
        found = []
        for child in tree.values() if kind is dict else tree:
            if isinstance(child, Tensor):
                found.append(child)
            elif type(child) not in PLAIN:
                found += tensors_in(child)
        return found
    children, owners = _children(tree, owners)
    return [tensor for _, child in children or () for tensor in tensors_in(child, owners)]


def objects_in(tree: Any, owners: _Owners = ()) -> list[Any]:
    """The plain objects, outermost first."""
    children, inner = _children(tree, owners)
    own = [tree] if len(inner) > len(owners) else []
    return own + [each for _, child in children or () for each in objects_in(child, inner)]


def plain_tensors(tree: Any) -> dict[str, Tensor]:
    """The tensors by name, as `map_tensors` shows them with `unpack`."""
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, tree, unpack=True)
    return found


def map_tensors(
    function: Callable[[str, Tensor], Tensor], tree: Any, name: str = "", unpack: bool = False
) -> Any:
    """`tree` with each tensor replaced. Containers that hold no tensor are kept as they are.

    With `unpack`, a packed sequence is shown as [time, batch, ...] and comes back at full length.
    """
    return Mapper(function, unpack).map(tree, name)


class Mapper:
    """`map_tensors`. With `copies_empty`, containers that wait for a tensor are copied too."""

    def __init__(
        self,
        function: Callable[[str, Tensor], Tensor],
        unpack: bool = False,
        copies_empty: bool = False,
        replaced: tuple[Any, Any] | None = None,  # a leaf that is no tensor, and its new value
    ) -> None:
        self.function, self.unpack, self.copies_empty = function, unpack, copies_empty
        self.replaced = replaced
        self.copies: list[tuple[Any, Any]] = []  # each container that may change, and its copy

    def map(self, tree: Any, name: str = "", owners: _Owners = ()) -> Any:
        if isinstance(tree, Tensor):
            return self.function(name, tree)
        if isinstance(tree, PackedSequence):
            return self._map_packed(tree, name)
        if any(tree is owner for owner in owners):
            return next(copy for original, copy in self.copies[::-1] if original is tree)
        children, inner = _children(tree, owners)
        if children is None:
            return self.replaced[1] if self.replaced and tree is self.replaced[0] else tree
        is_due = self.replaced or (self.copies_empty and _has_room(tree, children))
        if not (is_due or tensors_in(tree, owners)):
            return tree
        if type(tree) is dict or isinstance(tree, (list, tuple)):
            values = [self.map(child, _join(name, key), inner) for key, child in children]
            if type(tree) is dict:
                result: Any = dict(zip(tree, values, strict=True))
            else:
                result = type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
            self.copies += [] if isinstance(tree, tuple) else [(tree, result)]
            return result
        result = shallow_copy(tree)
        self.copies.append((tree, result))
        for key, child in children:
            if (value := self.map(child, _join(name, key), inner)) is not child:
                set_item(result, key, value)
        return result

    def _map_packed(self, packed: PackedSequence, name: str) -> PackedSequence:
        if not self.unpack:
            return packed._replace(data=self.function(name, packed.data))
        if packed.data.is_meta:  # its order is on another device, and does not matter
            packed = PackedSequence(packed.data, packed.batch_sizes)
        x = self.function(name, pad_packed_sequence(packed)[0])
        return PackedSequence(x.flatten(0, 1), packed.batch_sizes.new_full((len(x),), x.shape[1]))


def _has_room(container: Any, children: Items) -> bool:
    """Other objects keep their identity, since they may be keys or sentinels."""
    if type(container) in (dict, list, tuple, deque, *NAMESPACES):
        return True
    is_object = not isinstance(container, (Mapping, list, tuple))
    return is_object and any(
        x is None or (isinstance(x, (dict, list, deque)) and not x) for _, x in children
    )
