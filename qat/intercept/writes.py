"""Which tensors a call of a PyTorch function writes to."""

import functools
from typing import Any

import torch
from torch import Tensor

from qat.intercept.pytrees import tensors_in

RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"}
_LEAVES_VALUES = {"requires_grad_", "detach_", "share_memory_"}
_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_SPECIAL_WRITES = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
# The compiler can look a function up, but cannot read its name.
_COMPILED_NAMES = {
    **{getattr(Tensor, n): n for n in dir(Tensor) if n.endswith("_") and not n.startswith("_")},
    **{getattr(Tensor, name): name for name in _SPECIAL_WRITES},
    **{getattr(torch, name): name for name in ("relu_", "clamp_", "tanh_", "sigmoid_")},
}


def written_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if "out" in kwargs:
        return tensors_in(kwargs["out"])
    is_in_place = _is_in_place if torch.compiler.is_compiling() else _is_known_in_place
    if is_in_place(function) or kwargs.get("inplace"):
        return tensors_in(args[0] if args else kwargs.get("input", kwargs.get("tensor")))
    return []


def name_of_write(function: Any) -> str:
    if torch.compiler.is_compiling():
        return _COMPILED_NAMES.get(function, "")
    return getattr(function, "__name__", "")


def _is_in_place(function: Any) -> bool:
    name = name_of_write(function)
    if not name.endswith("__"):
        return name.endswith("_") and name not in _LEAVES_VALUES
    return name in _SPECIAL_WRITES or (name == "__set__" and function.__self__.__name__ == "data")


_is_known_in_place = functools.lru_cache(maxsize=1024)(_is_in_place)
