"""Reading, copying and refilling the containers and plain objects that hold a program's tensors."""

import argparse
import copy
import enum
import sys
import types
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

Items = list[tuple[Any, Any]]

PLAIN = (type(None), bool, int, float, str)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
DEEPEST_OBJECT = 3  # past it lie a trainer and its loggers, and no longer the model's data
_LONGEST_TABLE = 256

# A class that is made at run time claims to be from "abc", "builtins" or "types".
_LIBRARIES = frozenset(
    {*sys.stdlib_module_names, "numpy", "torch", "qat"} - {"abc", "builtins", "types"}
)
_OPAQUE = (
    *(Tensor, nn.Module, Dataset, enum.Enum, BaseException, type, Mapping, list, tuple),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType),
    *(*PLAIN, slice, type(...)),
)


def is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def is_plain_object(value: Any) -> bool:
    """Whether it is a namespace, or an instance of one of the user's classes."""
    if isinstance(value, _OPAQUE):
        return False
    kind = type(value)
    if kind in NAMESPACES:
        return True
    if kind.__module__.partition(".")[0] in _LIBRARIES or hasattr(kind, "__del__"):
        return False
    return hasattr(value, "__dict__") or hasattr(kind, "__slots__")


def is_table(value: Any) -> bool:
    """Whether it is long and starts with plain values, as a vocabulary does."""
    if not isinstance(value, (list, tuple, dict)) or len(value) <= _LONGEST_TABLE:
        return False
    return isinstance(next(iter(value.values() if isinstance(value, dict) else value)), PLAIN)


def items_of(container: Any) -> Items:
    """The entries of a mapping or a sequence, or the attributes of an object."""
    if isinstance(container, Mapping):
        return list(container.items())
    if isinstance(container, (list, tuple, deque)):
        keys = getattr(container, "_fields", range(len(container)))
        return list(zip(keys, container, strict=True))
    names = list(getattr(container, "__dict__", ()))
    for kind in type(container).__mro__:
        if hasattr(kind, "__slots__"):
            slots = (n for n, x in vars(kind).items() if isinstance(x, types.MemberDescriptorType))
            names += [name for name in slots if hasattr(container, name)]
    return [(name, getattr(container, name)) for name in names]


def are_same(first: Items, second: Items) -> bool:
    if len(first) != len(second):
        return False
    pairs = zip(first, second, strict=True)
    return all(a == b and (x == y if _both_plain(x, y) else x is y) for (a, x), (b, y) in pairs)


def _both_plain(first: Any, second: Any) -> bool:
    return type(first) is type(second) and type(first) in (int, str)


def shallow_copy(container: Any) -> Any:
    if isinstance(container, (Mapping, deque)) or is_dataclass(container):
        return copy.copy(container)
    if type(container) in NAMESPACES:
        return type(container)(**vars(container))
    # `copy.copy` would run the class's own pickling code, and any `__getattr__` too early.
    kind: Any = type(container)
    result = object.__new__(kind) if kind.__new__ is object.__new__ else copy.copy(container)
    for name, value in items_of(container):
        set_item(result, name, value)
    return result


def set_item(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, (Mapping, list, deque)):
        container[key] = value  # type: ignore[index]
    elif type(container) in NAMESPACES:
        setattr(container, key, value)
    else:
        object.__setattr__(container, key, value)


def refill(container: Any, items: Items) -> None:
    """Make `items` all that the container holds."""
    if isinstance(container, (list, deque)):
        container.clear()
        container.extend([value for _, value in items])
        return
    wanted, present = dict(items), dict(items_of(container))
    for key in present:
        if key not in wanted and isinstance(container, MutableMapping):
            del container[key]
        elif key not in wanted:
            object.__delattr__(container, key)
    for key, value in items:
        if key not in present or present[key] is not value:
            set_item(container, key, value)
