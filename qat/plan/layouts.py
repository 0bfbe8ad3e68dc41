"""Channels-last inside a call, and PyTorch's usual order wherever the user's code could tell."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.plan.deferring import READS_NO_VALUES
from qat.plan.structure import tensors_in

_BUILT_IN, _HOLDERS = frozenset(vars(nn.Module())), {Tensor, list, dict}
_IGNORES_LAYOUT = {
    *READS_NO_VALUES,
    *(F.dropout, F.dropout2d, torch.dropout, Tensor.to, Tensor.float, Tensor.type_as),
}


def has_hooks_inside(modules: Mapping[str, nn.Module], path: str) -> bool:
    """Whether a hook can see a tensor of the call of module `path`, other than its result."""
    return bool(nn.modules.module._has_any_global_hook()) or any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for name, m in modules.items()
        if name != path
    )


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def is_safe_channels_last(weight_shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether the CPU's backward pass of a convolution, transposed or not, can be trusted so.

    For a strided 1x1 kernel with fewer channels than a vector has lanes, oneDNN writes outside its
    buffer: below 8 with AVX2, and below 16 with AVX-512. The limit here allows for 2,048 bits.
    """
    _, channels, *kernel = weight_shape
    return channels >= 64 or max(kernel) > 1 or max(stride) == 1


def restore(tensors: Iterable[Tensor]) -> None:
    """Each stays the same tensor, for autograd and for writes through its views."""
    for x in tensors:
        is_ours = type(x) is Tensor and x.dim() == 4 and x.layout == torch.strided
        if is_ours and is_channels_last(x) and not x._is_view():
            x.data = x.data.contiguous()


def restore_for(function: Any, arguments: Any) -> None:
    if function not in _IGNORES_LAYOUT:
        restore(tensors_in(arguments))


def kept_by(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The tensors in the modules' own attributes."""
    return [
        x
        for module in modules
        for name in vars(module).keys() - _BUILT_IN
        if type(value := vars(module)[name]) in _HOLDERS
        for x in tensors_in(value)
    ]
