"""Everything that a call of a model may advance, so that an extra call can be taken back."""

import functools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qat.intercept.containers import (
    DEEPEST_OBJECT,
    PLAIN,
    Items,
    are_same,
    is_plain_object,
    is_table,
    items_of,
    refill,
)
from qat.intercept.forward import Arguments, PatchedForward
from qat.intercept.pytrees import tensors_in
from qat.torch_compat.modules import buffer_table, child_table, hook_tables, parameter_table

_NOT_STATE = frozenset({*vars(nn.Module()), "forward", "_qat"})
_LARGEST_FROZEN_STATE = 2**16  # elements; a larger frozen parameter is taken for weights

_Undo = Callable[[], bool]  # returns whether there was anything to undo


def module_state(module: nn.Module) -> dict[str, Any]:
    """The buffers, frozen parameters and attributes in which a module may keep something."""
    parameters = parameter_table(module).items()
    frozen = {
        name: x
        for name, x in parameters
        if type(x) is nn.Parameter and not x.requires_grad and x.numel() <= _LARGEST_FROZEN_STATE
    }
    return {**frozen, **buffer_table(module), **_attributes(module)}


class Snapshot:
    """A model's state, that of some arguments, and the global random generators'.

    A module that builds its layers or parameters at its first call stays built, since an optimizer
    may be made next.
    """

    def __init__(self, model: nn.Module | None, arguments: Any = ()) -> None:
        self._seen: dict[int, Any] = {}
        self._devices: set[torch.device] = set()
        self._modules = [
            (module, _structure(module), [*_attribute_undos(module), *self._undos(state, 0)])
            for module in (() if model is None else model.modules())
            for state in [module_state(module)]
        ]
        tables = [table for module, *_ in self._modules for table in hook_tables(module)]
        self._hooks = [(table, set(table)) for table in tables]
        self._arguments = list(self._undos(arguments, 0))
        self._generators = []
        if model is not None:
            self._devices.update(x.device for x in model.parameters())
            self._devices.update(x.device for x in tensors_in(arguments))
            self._generators = _global_generators(self._devices)

    def restore(self) -> bool:
        """Put it all back, and say whether anything had changed."""
        undos, has_built = self._arguments.copy(), False
        for module, structure, own in self._modules:
            if _structure(module) == structure:
                undos += own
            else:
                has_built = True
        undos += [] if has_built else self._generators  # which have initialized the new weights
        has_changed = sum(undo() for undo in undos) > 0
        # An attribute may have said that hooks are installed, and then they would be again.
        for table, before in self._hooks if has_changed and not has_built else ():
            for key in table.keys() - before:
                del table[key]
        return has_changed

    def _undos(self, value: Any, depth: int) -> Iterator[_Undo]:
        if type(value) in PLAIN or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            if _has_own_values(value):
                self._devices.add(value.device)
                yield functools.partial(_restore_tensor, value, value.data, value.detach().clone())
        elif (undo := _opaque_undo(value)) is not None:
            yield undo
        elif isinstance(value, (Mapping, list, tuple, deque)) or (
            depth < DEEPEST_OBJECT and is_plain_object(value)
        ):
            if isinstance(value, (tuple, dict)) and is_table(value):
                return
            items, is_object = items_of(value), is_plain_object(value)
            if is_object or isinstance(value, (MutableMapping, list, deque)):
                yield functools.partial(_restore_items, value, items)
            for _, child in () if is_table(value) else items:
                yield from self._undos(child, depth + is_object)


@contextmanager
def taken_back(model: nn.Module | None, arguments: Any = ()) -> Iterator[None]:
    """After the block, the model's state, the arguments and the generators are as before it."""
    snapshot = Snapshot(model, arguments)
    try:
        yield
    finally:
        snapshot.restore()


@contextmanager
def on_copies(forward: PatchedForward, arguments: Arguments) -> Iterator[Arguments]:
    """Arguments for an extra call. What cannot be copied is put back afterwards."""
    copies = forward.map(lambda _, x: x.clone(), arguments)
    with taken_back(None, [x for _, x in forward.leaves(copies) if not isinstance(x, Tensor)]):
        yield copies


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _NOT_STATE}


def _structure(module: nn.Module) -> tuple[Any, ...]:
    tensors = *parameter_table(module).values(), *buffer_table(module).values()
    members = *parameter_table(module).items(), *child_table(module).items()
    names = {name for name, member in members if member is not None}
    return names, any(map(nn.parameter.is_lazy, tensors))


def _attribute_undos(module: nn.Module) -> list[_Undo]:
    before, buffers = _attributes(module), buffer_table(module)

    def undo() -> bool:
        now = _attributes(module)
        changed = {name: x for name, x in before.items() if now.get(name, now) is not x}
        for name in now.keys() - before.keys():
            del vars(module)[name]
        vars(module).update(changed)
        return bool(changed) or len(now) != len(before)

    return [undo, functools.partial(_restore_items, buffers, items_of(buffers))]


def _restore_items(container: Any, items: Items) -> bool:
    if has_changed := not are_same(items_of(container), items):
        refill(container, items)
    return has_changed


def _has_own_values(x: Tensor) -> bool:
    """Trained weights are no state, and a sharded tensor may have no memory between calls."""
    if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_meta:
        return False
    is_weight = x.requires_grad and (isinstance(x, nn.Parameter) or x.numel() > 2**22)
    return not (is_weight or x.is_nested) and (not x.numel() or x.untyped_storage().size() > 0)


def _restore_tensor(x: Tensor, memory: Tensor, values: Tensor) -> bool:
    if x.device != values.device or x.dtype != values.dtype or not _has_own_values(x):
        return False  # the model was moved or sharded meanwhile
    if x.shape == values.shape and (x.equal(values) or _equal_with_nan(x.detach(), values)):
        return False
    with torch.inference_mode(x.is_inference()):
        x.data = memory.copy_(values)
    return True


def _equal_with_nan(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _opaque_undo(value: Any) -> _Undo | None:
    """For what holds its state in neither entries nor attributes."""
    if isinstance(value, torch.Generator):
        return _undo_by(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _undo_by(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return _undo_by(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _undo_by(lambda: bits.state, functools.partial(setattr, bits, "state"))
    if type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "biuf":
        return _undo_by(value.copy, functools.partial(np.copyto, value))
    if isinstance(value, set):
        return _undo_by(value.copy, lambda before: value.__ixor__(value ^ before))
    return None


def _global_generators(devices: set[torch.device]) -> list[_Undo]:
    backends: dict[torch.device, Any] = {each: getattr(torch, each.type, None) for each in devices}
    on_accelerators = [
        _undo_by(
            functools.partial(backend.get_rng_state, device),
            functools.partial(backend.set_rng_state, device=device),
        )
        for device, backend in backends.items()
        if hasattr(backend, "get_rng_state")
    ]
    return [
        _undo_by(torch.get_rng_state, torch.set_rng_state),
        _undo_by(random.getstate, random.setstate),
        _undo_by(np.random.get_state, np.random.set_state),
        *on_accelerators,
    ]


def _undo_by(read: Callable[[], Any], write: Callable[[Any], Any]) -> _Undo:
    before = read()

    def undo() -> bool:
        if has_changed := not _equal(read(), before):
            write(before)
        return has_changed

    return undo


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return first.equal(second)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    if isinstance(first, dict):
        return all(_equal(first[key], second[key]) for key in first)
    if isinstance(first, tuple) and not is_table(first):
        return all(map(_equal, first, second))
    return bool(first == second)
