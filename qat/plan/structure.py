"""The tensors inside nested arguments and results, each with a name such as `batch.image`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, Tensor):
        return None
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, (list, tuple)):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if hasattr(type(tree), "__dataclass_fields__"):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return None


def _join(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else f"{key}"


def leaves(tree: Any, name: str = "") -> list[tuple[str, Any]]:
    children = _children(tree)
    if children is None:
        return [(name, tree)]
    return [leaf for key, child in children for leaf in leaves(child, _join(name, key))]


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [tensor for _, child in _children(tree) or () for tensor in tensors_in(child)]


def map_tensors(function: Callable[[str, Tensor], Tensor], tree: Any, name: str = "") -> Any:
    """`tree` with each tensor replaced. Containers that hold no tensor are kept as they are."""
    if isinstance(tree, Tensor):
        return function(name, tree)
    if not tensors_in(tree):
        return tree
    mapped = {k: map_tensors(function, v, _join(name, k)) for k, v in _children(tree) or ()}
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
