"""FSDP2: finding what `fully_shard` manages, and setting it aside for a while.

A unit is a module that `fully_shard` was called on. Its hooks gather its parameters before its
`forward` and free them afterwards. At other times a parameter is a `DTensor` with this rank's part.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qat.torch_compat.modules import parameter_table
from qat.torch_compat.versions import private

_FEATURE, _PACKAGE = "FSDP2", "torch.distributed.fsdp"


def _is_unit(module: nn.Module) -> bool:
    return _PACKAGE in sys.modules and isinstance(module, sys.modules[_PACKAGE].FSDPModule)


def _has_ranks() -> bool:
    return _PACKAGE in sys.modules and torch.distributed.is_initialized()


def to_numpy(x: Tensor) -> np.ndarray:
    """A view. `x.numpy()` would fix the size of its storage, which FSDP2 frees by resizing."""
    if _has_ranks() and x.is_cpu:
        x = torch.from_dlpack(x.detach().resolve_neg())
    return x.numpy(force=True)


def has_units(modules: Iterable[nn.Module]) -> bool:
    return _has_ranks() and any(map(_is_unit, modules))


def is_sharded(model: nn.Module) -> bool:
    return _has_ranks() and any(
        _is_unit(module) or any(map(_is_part, parameter_table(module).values()))
        for module in model.modules()
    )


def _is_part(x: Any) -> bool:
    return type(x).__name__ == "DTensor"


def whole(x: Any) -> Any:
    """`x` itself, or if it is sharded its full value, for which every rank must ask."""
    return x.full_tensor() if _is_part(x) else x


@private(_FEATURE)
def enclosing_unit(model: nn.Module) -> nn.Module | None:
    """The model if it holds or is a unit, or else the smallest unit that holds it."""
    if _PACKAGE not in sys.modules:
        return None
    if any(map(_is_unit, model.modules())):
        return model
    if not any(getattr(m, "_is_fsdp_managed_module", False) for m in model.modules()):
        return None
    known = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    holders = [unit for unit in known if _is_unit(unit) and model in unit.modules()]
    return min(holders, key=lambda unit: len(list(unit.modules())), default=None)


@private(_FEATURE)
def shards(model: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """The units' parameters as they are between calls, by module and name."""
    found = {}
    units: list[Any] = list(filter(_is_unit, model.modules()))
    for state in (unit._get_fsdp_state() for unit in units):
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            for x in group.fsdp_params:
                found[x._module_info.module, x._module_info.param_name] = x.sharded_param
    return found


def local_parameters(model: nn.Module) -> Iterator[Tensor]:
    """What this rank's optimizer updates, whether or not the parameters are gathered now."""
    if torch.compiler.is_compiling() or not _has_ranks():
        return model.parameters()
    unit = enclosing_unit(model)
    if not (parts := {} if unit is None else shards(unit)):
        return model.parameters()
    own = set(model.modules())
    return (x.to_local() for (module, _), x in parts.items() if module in own)


@private(_FEATURE)
def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """An ordinary model with the whole weights. Every rank must enter."""
    for module in model.modules():
        if _is_unit(module):
            module.reshard()  # type: ignore[operator]
    with _set_aside(model, whole):
        yield


@contextmanager
def with_stand_ins(model: nn.Module) -> Iterator[torch.dtype | None]:
    """An ordinary model with weights of the right shapes, for which no other rank is needed.

    It yields the type that floating inputs must have, or None if the model is not sharded.
    """
    if not is_sharded(model):
        yield None
        return
    dtype = next(local_parameters(model), torch.empty(0)).dtype

    def stand_in(x: Tensor) -> Tensor:
        if _is_part(x):
            x = torch.full(x.shape, 0.01, dtype=x.dtype, device=x.device_mesh.device_type)  # type: ignore[attr-defined]
        return x.to(dtype) if x.is_floating_point() else x  # mixed precision may have cast it

    with _set_aside(model, stand_in):
        yield dtype


@contextmanager
def _set_aside(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        plain = {x: nn.Parameter(replace(x), x.requires_grad) for x in model.parameters()}
    with ExitStack() as undo:
        for module in model.modules():
            table = parameter_table(module)
            undo.callback(table.update, table.copy())
            table.update({name: plain[x] for name, x in table.items() if x is not None})
            if _is_unit(module):
                _make_ordinary(module, undo)
        yield


@private(_FEATURE)
def _make_ordinary(unit: nn.Module, undo: ExitStack) -> None:
    """Take away its hooks, and the class and the state that forbid a deep copy."""
    attributes = vars(unit)
    for key in "_forward_pre_hooks", "_forward_hooks":
        hooks = attributes[key]
        undo.callback(attributes.update, {key: hooks})
        attributes[key] = type(hooks)(item for item in hooks.items() if not _is_own(item[1]))
    for key in [key for key in attributes if key.startswith("__composable_api")]:
        undo.callback(attributes.update, {key: attributes.pop(key)})
    undo.callback(setattr, unit, "__class__", type(unit))
    unit.__class__ = type(unit).__bases__[-1]


def _is_own(hook: Any) -> bool:
    return str(getattr(inspect.unwrap(hook), "__module__", "")).startswith(_PACKAGE)
