"""Modules that a prepared model shares with other models, which must not notice."""

import copy
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType

from torch import nn

from qat.torch_compat.modules import child_table

PATCHED = ("forward", "_qat")


def own_stateless_modules(model: nn.Module, is_taken: Callable[[nn.Module], bool]) -> None:
    """Give the model its own copy of each shared module that has no tensors, such as an activation.

    Other models can then be compiled, scripted and pickled with no trace of this one.
    """
    modules = list(model.modules())
    common = {id(x) for kind in set(map(type, modules)) for x in _held_by(kind)}
    copies = {
        module: _unpatched_copy(module)
        for module in modules[1:]
        if (id(module) in common or is_taken(module))
        and not any(True for _ in (*module.parameters(), *module.buffers(), *module.children()))
    }
    for table in map(child_table, modules if copies else ()):
        table.update({name: copies[child] for name, child in table.items() if child in copies})


def _held_by(kind: type) -> Iterator[object]:
    """What all instances of a class get: its attributes, and the defaults of its constructor."""
    for base in kind.__mro__:
        constructor = vars(base).get("__init__")
        yield from vars(base).values()
        yield from getattr(constructor, "__defaults__", None) or ()
        yield from (getattr(constructor, "__kwdefaults__", None) or {}).values()


def _unpatched_copy(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    own = vars(twin)
    own.update({key: x.copy() for key, x in own.items() if isinstance(x, (dict, set))})  # hooks
    if patched := own.pop("_qat", None):
        del own["forward"]
        own.update({"forward": patched.inner} if patched.inner else {})
    return twin


def is_called_by_another_model(model: nn.Module, parts: Collection[nn.Module]) -> bool:
    """Whether the part of `model` that is running now was called as a part of some other model.

    A module that wraps `model` is no other model, and nor is a slice such as `model[:2]`.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        caller = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if isinstance(caller, nn.Module) and caller not in parts:
            if model in caller.modules():
                return False
            if not (type(caller) is nn.Sequential and all(x in parts for x in caller)):
                return True
        frame = frame.f_back
    return False
