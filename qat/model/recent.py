"""A few real rows from the latest training or calibration calls, for checks that need data.

They are kept in memory only, and are no part of a checkpoint or a pickle.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qat.intercept.forward import Arguments, PatchedForward

MOST_CALLS = 4
BYTES_PER_CALL = 2**20  # a larger batch is cut down to this, or to one row
MOST_BYTES = 2**26  # for all calls together
_TRAINING_INTERVAL = 8  # after the first calls, so that copying costs a step next to nothing
FLAG_TYPES = (type(None), bool, int, float, np.generic, str, bytes, slice, range, Enum, PurePath)
_PLAIN = (*FLAG_TYPES, torch.dtype, torch.device, BuiltinFunctionType)


class RecentCalls(NamedTuple):
    calls: tuple[Arguments, ...] = ()  # the newest first
    total: int = 0  # of calls so far, kept or not

    def after_call(
        self,
        root: PatchedForward,
        arguments: Arguments,
        batch_axes: Callable[[], Mapping[str, int]],
        is_training: bool,
    ) -> "RecentCalls":
        is_due = not is_training or self.total < MOST_CALLS or self.total % _TRAINING_INTERVAL == 0
        kept = _copy_of_some_rows(root, arguments, batch_axes) if is_due else None
        calls = self.calls if kept is None else (kept, *self.calls[: MOST_CALLS - 1])
        while kept is not None and sum(_size(root, call) for call in calls) > MOST_BYTES:
            calls = calls[:-1]
        return RecentCalls(calls, self.total + 1)


def first_rows(
    root: PatchedForward, arguments: Arguments, axes: Mapping[str, int], count: int
) -> Arguments:
    """Views of at most `count` rows. A packed sequence is taken at full length."""

    def cut(name: str, x: Tensor) -> Tensor:
        return x.narrow(axes[name], 0, min(count, x.shape[axes[name]])) if name in axes else x

    return root.map(cut, arguments, unpack=True)


def _copy_of_some_rows(
    root: PatchedForward, arguments: Arguments, batch_axes: Callable[[], Mapping[str, int]]
) -> Arguments | None:
    values = [leaf for _, leaf in root.leaves(arguments) if not isinstance(leaf, _PLAIN)]
    if not all(map(_holds_plain_data, values)):
        return None
    if (size := _size(root, arguments)) > BYTES_PER_CALL:
        axes, given = batch_axes(), root.plain_tensors(arguments)
        rows = next((given[name].shape[axis] for name, axis in axes.items()), 1)
        count = max(1, rows * BYTES_PER_CALL // size)
        if size * count > MOST_BYTES * rows:
            return None
        arguments = first_rows(root, arguments, axes, count)
    return root.map(lambda _, x: x.detach().as_subclass(Tensor).clone(), arguments)


def _holds_plain_data(x: Any) -> bool:
    """True of torchvision's `Image`, but not of a sharded or a fake tensor."""
    is_tensor = isinstance(x, Tensor) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_tensor and not (x.is_meta or x.is_nested or x.is_sparse)


def _size(root: PatchedForward, arguments: Arguments) -> int:
    tensors = (x for _, x in root.leaves(arguments) if isinstance(x, Tensor))
    return sum(x.numel() * x.element_size() for x in tensors)
