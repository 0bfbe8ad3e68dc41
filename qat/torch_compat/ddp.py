"""Running code at the end of the `DistributedDataParallel` call that is under way."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from qat.torch_compat.dynamo import run_eagerly_after_graph_break
from qat.torch_compat.versions import private

_FEATURE = "sharing ranges under DistributedDataParallel"


@private(_FEATURE)
def running_wrapper() -> DistributedDataParallel | None:
    has_ranks = dist.is_available() and dist.is_initialized()
    return DistributedDataParallel._active_ddp_module if has_ranks else None


@private(_FEATURE)
def has_callback(wrapper: DistributedDataParallel) -> bool:
    return isinstance(wrapper._post_forward, _PostForward)


def call_after_forward(wrapper: DistributedDataParallel, callback: Callable[[], None]) -> None:
    """A forward hook would miss the call that is under way."""
    run_eagerly_after_graph_break(_PostForward.__call__)
    vars(wrapper)["_post_forward"] = _PostForward(wrapper, callback)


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
