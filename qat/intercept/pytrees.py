"""The tensors inside nested arguments and results, each with a name such as `batch.image`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, (Tensor, torch.dtype, torch.device)):  # PyTorch 2.11 cannot trace the rest
        return None
    if isinstance(tree, PackedSequence):  # its lengths are no part of a file
        return [("", tree.data)]
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, (list, tuple)):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if hasattr(type(tree), "__dataclass_fields__"):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return None


def _join(name: str, key: Any) -> str:
    return f"{name}.{key}" if name and key != "" else f"{name}{key}"


def leaves(tree: Any, name: str = "") -> list[tuple[str, Any]]:
    children = _children(tree)
    if children is None:
        return [(name, tree)]
    return [leaf for key, child in children for leaf in leaves(child, _join(name, key))]


def tensors_in(tree: Any) -> list[Tensor]:
    if type(tree) in (tuple, list):  # this runs for every op, so the usual cases come first
        return [tensor for child in tree for tensor in tensors_in(child)]
    if type(tree) in (int, bool, float, str, type(None)):
        return []
    if isinstance(tree, Tensor):
        return [tree]
    return [tensor for _, child in _children(tree) or () for tensor in tensors_in(child)]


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
    if isinstance(tree, Tensor):
        return function(name, tree)
    if isinstance(tree, PackedSequence):
        if not unpack:
            return tree._replace(data=function(name, tree.data))
        if tree.data.is_meta:  # its order is on another device, and does not matter
            tree = PackedSequence(tree.data, tree.batch_sizes)
        x = function(name, pad_packed_sequence(tree)[0])
        return PackedSequence(x.flatten(0, 1), tree.batch_sizes.new_full((len(x),), x.shape[1]))
    if not tensors_in(tree):
        return tree
    mapped = {k: map_tensors(function, v, _join(name, k), unpack) for k, v in _children(tree) or ()}
    if type(tree) is dict:
        return mapped
    if isinstance(tree, (list, tuple)):
        values = list(mapped.values())
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    result: Any = copy.copy(tree)
    for key, value in mapped.items():
        if isinstance(tree, Mapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result
