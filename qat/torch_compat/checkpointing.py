"""Activation checkpointing: the second run of a region must repeat the first exactly.

That run happens during the backward pass, outside any call of the model, on tensors that carry no
tags, and after the ranges have moved on. PyTorch has no hook for it. So the first run finds the
open regions on the stack and wraps the function that each one will call again.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.utils.checkpoint

from qat.torch_compat.versions import private


class Region:
    """Stands in for the function that a checkpoint runs again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.rerun: Callable[..., Any] | None = None  # takes the function and its arguments
        self.interpreters: list[Any] = []  # of whole calls of prepared models inside the region

    def __call__(self, *args: Any) -> Any:
        return self.rerun(self.function, *args) if self.rerun else self.function(*args)


def open_regions() -> list[Region]:
    return _regions_on_the_stack() if _may_be_in_a_region() else []


def _may_be_in_a_region() -> bool:
    """Asking is far quicker than walking the stack.

    One kind of region runs inside an autograd function, which turns forward-mode gradients off,
    and the other under hooks on saved tensors.
    """
    if torch.is_inference_mode_enabled():
        return False
    try:
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        return has_hooks or not torch._C._is_fwd_grad_enabled()
    except (AttributeError, TypeError):  # the stack still gives the right answer
        return True


@private("activation checkpointing")
def _regions_on_the_stack() -> list[Region]:
    regions = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
            if frame.f_code is torch.utils.checkpoint.CheckpointFunction.forward.__code__:
                regions.append(_wrap(frame.f_locals["ctx"], "run_function"))
            elif frame.f_code.co_name in ("checkpoint", "_checkpoint_impl"):
                regions += _non_reentrant(frame)
        frame = frame.f_back
    return regions


def _non_reentrant(frame: FrameType) -> list[Region]:
    generator = frame.f_locals.get("gen")
    if generator is None:
        return []
    state = generator.gi_frame.f_locals.get("new_frame")
    if state is None and not torch.is_grad_enabled():
        return []  # nothing will be run again
    return [_wrap(state, "recompute_fn")]


def _wrap(holder: Any, attribute: str) -> Region:
    function = getattr(holder, attribute)
    if not isinstance(function, Region):
        setattr(holder, attribute, Region(function))
    return getattr(holder, attribute)
