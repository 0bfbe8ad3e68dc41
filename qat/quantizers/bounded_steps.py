"""Limits on what one step of any optimizer may do to the learned scales.

They share the weights' learning rate, and Adam moves a parameter by that rate whatever its
gradient. A scale that has jumped far enough clips or zeroes its tensor, which ends all learning.
"""

import functools
import weakref
from collections.abc import Container
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class Bounded(Protocol):
    @property
    def parameter(self) -> Tensor: ...
    def is_among(self, ids: Container[int]) -> bool: ...
    def bound_step(self, before: Tensor) -> None: ...


_watched: weakref.WeakSet[Bounded] = weakref.WeakSet()
_stepping: weakref.WeakKeyDictionary[Optimizer, list[tuple[Bounded, Tensor]]]
_stepping = weakref.WeakKeyDictionary()


def watch(scales: Bounded) -> None:
    """Call its `bound_step` after each step of an optimizer that holds its parameter."""
    _register_hooks()
    _watched.add(scales)


@functools.cache
def _register_hooks() -> None:
    """They are global, because the model never meets its optimizer."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if _watched:
        held = {id(x) for group in optimizer.param_groups for x in group["params"]}
        own = [scales for scales in list(_watched) if scales.is_among(held)]
        _stepping[optimizer] = [(scales, scales.parameter.detach().clone()) for scales in own]


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for scales, before in _stepping.pop(optimizer, ()):
        scales.bound_step(before)
