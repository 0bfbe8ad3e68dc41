"""The inside of `nn.Module`: hooks, tables of tensors, wrappers and private base classes."""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch import nn

from qat.torch_compat.versions import private

_HOOKS, _KINDS, _TABLES = "finding hooks", "recognizing modules", "finding a module's tensors"


@private(_HOOKS)
def any_has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether a forward or backward hook, of their own or global, applies to any of `modules`."""
    return bool(nn.modules.module._has_any_global_hook()) or any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


@private(_HOOKS)
def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


@private(_HOOKS)
def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@private(_HOOKS)
def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks]


@private(_TABLES)
def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


@private(_TABLES)
def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


@private(_TABLES)
def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


@private(_KINDS)
def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper made by `torch.compile`."""
    return module._modules.get("_orig_mod")


@private(_KINDS)
def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


@private(_KINDS)
def keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


@private(_KINDS)
def any_behaves_as_in_training(modules: Iterable[nn.Module]) -> bool:
    """Whether a batch norm or a dropout among `modules` is in training mode."""
    kinds = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
    return any(module.training and isinstance(module, kinds) for module in modules)


def on_replication(module: nn.Module, function: Callable[[], Any]) -> None:
    """Have `nn.DataParallel` call `function` where it would make a replica of `module`."""
    vars(module)["_replicate_for_data_parallel"] = function


@private("loading checkpoints")
def refuses_unmatched_keys(own_hook: Callable[..., None]) -> bool:
    """Whether the running `load_state_dict` is sure to raise for missing or unexpected keys.

    It tells its hooks that it is strict in any case. And another post-hook may yet forgive them.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    if frame is None or not frame.f_locals["strict"]:
        return False
    modules = frame.f_locals["self"].modules()
    return all(hook is own_hook for m in modules for hook in m._load_state_dict_post_hooks.values())
