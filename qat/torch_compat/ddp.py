"""Running code at the end of the `DistributedDataParallel` call that is under way."""

import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from qat.torch_compat.dynamo import run_eagerly_after_graph_break
from qat.torch_compat.versions import private

_FEATURE = "sharing ranges under DistributedDataParallel"


@private(_FEATURE)
def running_wrapper() -> DistributedDataParallel | None:
    has_ranks = dist.is_available() and dist.is_initialized()
    return DistributedDataParallel._active_ddp_module if has_ranks else None


@private(_FEATURE)
def wrapper_with_hooks_on(model: nn.Module) -> DistributedDataParallel | None:
    """With the Python reducer, a wrapper does not say that it runs. Its gradient hooks hold it."""
    for x in model.parameters() if dist.is_available() and dist.is_initialized() else ():
        for hook in (x._post_accumulate_grad_hooks or {}).values():
            if isinstance(hook, functools.partial) and inspect.isfunction(hook.func):
                for cell in hook.func.__closure__ or ():
                    if isinstance(cell.cell_contents, DistributedDataParallel):
                        return cell.cell_contents
    return None


@private(_FEATURE)
def wrapped_module(wrapper: DistributedDataParallel) -> nn.Module:
    """The composable `replicate` gives its wrapper only a list of the module's parameters."""
    if isinstance(wrapper.module, nn.ParameterList):
        for state in gc.get_objects():
            if type(state).__name__ == "_ReplicateState" and vars(state).get("_ddp") is wrapper:
                return state.module
    return wrapper.module


@private(_FEATURE)
def is_compiled_whole(wrapper: DistributedDataParallel) -> bool:
    """Whether `torch.compile` would trace the wrapper's own code too."""
    return wrapper._use_python_reducer


@private(_FEATURE)
def has_callback(wrapper: DistributedDataParallel) -> bool:
    return isinstance(wrapper._post_forward, _PostForward)


def call_after_forward(wrapper: DistributedDataParallel, callback: Callable[[], None]) -> None:
    """A forward hook would miss the call that is under way."""
    run_eagerly_after_graph_break(_PostForward.__call__)
    vars(wrapper)["_post_forward"] = _PostForward(wrapper, callback)


def call_after_join(
    wrapper: DistributedDataParallel, callback: Callable[[Callable[[], None]], None]
) -> None:
    """When all ranks have joined, `callback` gets the function that makes their weights equal."""
    vars(wrapper)["_sync_final_model"] = _SyncFinalModel(wrapper, callback)


@private(_FEATURE)
def is_joining(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable)


@private(_FEATURE)
def broadcast_buffers(wrapper: DistributedDataParallel) -> list[Tensor]:
    """The buffers that the wrapper takes from rank 0."""
    broadcasts = getattr(wrapper, "forward_sync_buffers", wrapper.broadcast_buffers)
    return wrapper.modules_buffers if broadcasts else []


class _PostForward:
    def __init__(self, wrapper: DistributedDataParallel, callback: Callable[[], None]) -> None:
        self.wrapper, self.callback = wrapper, callback

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the wrapper gets PyTorch's method back, and a new callback when it is called.
        return functools.partial, (DistributedDataParallel._post_forward, self.wrapper)

    def __call__(self, output: Any) -> Any:
        self.callback()
        return type(self.wrapper)._post_forward(self.wrapper, output)


class _SyncFinalModel:
    def __init__(
        self, wrapper: DistributedDataParallel, callback: Callable[[Callable[[], None]], None]
    ) -> None:
        self.wrapper, self.callback = wrapper, callback

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (DistributedDataParallel._sync_final_model, self.wrapper)

    def __call__(self, is_last_joiner: bool) -> None:
        self.callback(lambda: type(self.wrapper)._sync_final_model(self.wrapper, is_last_joiner))
