"""Modules with a `train` or `eval` method of their own, such as one that merges an adapter.

Clearing `training` does not put those in evaluation mode, and calling `train()` afterwards would
not give the same bits back. So their methods run on copies of the tensors that they touch.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat.intercept.pytrees import map_tensors
from qat.intercept.tags import READS_METADATA
from qat.torch_compat.modules import buffer_table, parameter_table

_LEAVES_VALUES = {
    *READS_METADATA,
    *(Tensor.requires_grad.__get__, Tensor.requires_grad.__set__, Tensor.requires_grad_),  # type: ignore[attr-defined]
}


@contextmanager
def after_own_eval(model: nn.Module) -> Iterator[set[str]]:
    """The model as `model.eval()` would leave it. Yields the modules whose tensors that touches."""
    modules = dict(model.named_modules())
    own = [module for module in modules.values() if _has_own_eval(module)]
    if not (any(module.training for module in own) and all(map(_takes_mode, own))):
        yield set()
        return
    tables = {path: (parameter_table(m), buffer_table(m)) for path, m in modules.items()}
    before = {path: _identities(pair) for path, pair in tables.items()}
    with ExitStack() as undo:
        with _undone_by(undo, model), torch.inference_mode(False), torch.no_grad():
            copying = _CopyOnTouch([table for pair in tables.values() for table in pair])
            with copying:
                model.eval()
        yield {path for path, pair in tables.items() if _identities(pair) != before[path]}


def _has_own_eval(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or type(module).eval is not nn.Module.eval


def _takes_mode(module: nn.Module) -> bool:
    """Some classes use the name `train` for their training loop."""
    first = next(iter(inspect.signature(module.train).parameters.values()), None)
    return first is not None and (
        first.name == "mode" or first.default is True or first.kind is first.VAR_POSITIONAL
    )


@contextmanager
def _undone_by(undo: ExitStack, model: nn.Module) -> Iterator[None]:
    """What the block changes in the modules' attributes, `undo` takes back. Later changes stay."""
    attributes = [vars(module) for module in model.modules()]
    values = [value for table in attributes for value in table.values()]
    tables = [(x, dict(x)) for x in (*attributes, *values) if type(x) in (dict, OrderedDict)]
    lists = [(x, x.copy()) for x in values if type(x) is list]
    trainable = [(x, x.requires_grad) for x in model.parameters()]
    try:
        yield
    finally:
        for table, before in tables:
            for key in table.keys() - before.keys():
                undo.callback(table.pop, key, None)
            if changed := {key: x for key, x in before.items() if table.get(key, table) is not x}:
                undo.callback(table.update, changed)
        for items, earlier in lists:
            if list(map(id, items)) != list(map(id, earlier)):
                undo.callback(items.__setitem__, slice(None), earlier)
        for parameter, requires_grad in trainable:
            if parameter.requires_grad != requires_grad:
                undo.callback(parameter.requires_grad_, requires_grad)


def _identities(tables: tuple[dict[str, Any], ...]) -> list[int]:
    return [id(x) for table in tables for x in table.values()]


class _CopyOnTouch(TorchFunctionMode):
    def __init__(self, tables: list[dict[str, Any]]) -> None:
        super().__init__()
        self._places: dict[int, list[tuple[dict[str, Any], str]]] = {}
        self._copies: dict[int, Tensor] = {}
        for table in tables:
            for name, x in table.items():
                self._places.setdefault(id(x), []).append((table, name))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func not in _LEAVES_VALUES:
            args, kwargs = map_tensors(self._copy, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _copy(self, _: str, x: Tensor) -> Tensor:
        if id(x) in self._places and id(x) not in self._copies:
            copy = x.detach().clone()
            copy = nn.Parameter(copy, x.requires_grad) if isinstance(x, nn.Parameter) else copy
            self._copies[id(x)] = copy
            for table, name in self._places[id(x)]:
                if table.get(name) is x:
                    table[name] = copy
        return self._copies.get(id(x), x)
