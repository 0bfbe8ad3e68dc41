"""Channels-last inside a call, and PyTorch's usual order wherever the user's code could tell."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.core.op import Call
from qat.execute.mode import FastPath, Mode
from qat.graph.plan import CallSite
from qat.intercept.forward import PatchedForward
from qat.intercept.pytrees import map_tensors, tensors_in
from qat.intercept.tags import READS_METADATA
from qat.ops.transposed import TransposedConvolution
from qat.ops.weighted import Convolution
from qat.torch_compat.modules import any_has_hooks
from qat.torch_compat.tensors import is_view

_BUILT_IN, _HOLDERS = frozenset(vars(nn.Module())), {Tensor, list, dict}
_IGNORES_LAYOUT = {
    *READS_METADATA,
    *(F.dropout, F.dropout2d, torch.dropout, Tensor.to, Tensor.float, Tensor.type_as),
}


class ChannelsLast(FastPath):
    def __init__(self, mode: Mode, forward: PatchedForward) -> None:
        self.mode, self.forward = mode, forward
        others = (module for path, module in mode.model.modules.items() if path != forward.path)
        # A hook, or the model itself, may read a tensor in a way that is not intercepted.
        self.is_allowed = not (mode.plan.retains_activations or any_has_hooks(others))
        self.is_used = False  # whether a tensor lies otherwise in memory than it would in float

    def adapt(self, site: CallSite, call: Call) -> Call:
        if not isinstance(call.op, (Convolution, TransposedConvolution)):
            return call
        (x,), (weight, _) = call.operands, call.parameters
        assert weight is not None
        if x.is_cpu and not is_safe_channels_last(weight.shape, call.settings.stride):
            # With one channel, `contiguous` would keep strides that PyTorch reads as channels-last.
            x = x.clone(memory_format=torch.contiguous_format) if self.is_used else x
        elif self.is_allowed and isinstance(call.op, Convolution) and x.dim() == weight.dim() == 4:
            # If either lies so already, the user has chosen it.
            self.is_used = self.is_used or not (_is_channels_last(x) or _is_channels_last(weight))
            x = x if _is_channels_last(x) else _to_channels_last(x)
        return call if x is call.operands[0] else call._replace(operands=(x,))

    def before_other(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        if not self.is_used or function in _IGNORES_LAYOUT:
            return args
        if not self.mode.is_checkpointed:  # whose second run needs the same layouts
            _restore(tensors_in((args, kwargs)))
        if function in (Tensor.view, Tensor.view_as) and not args[0].is_contiguous():
            try:
                function(*args, **kwargs)
            except RuntimeError:
                return args[0].contiguous(), *args[1:]
        return args

    def finish(self, result: Any) -> Any:
        if self.is_used and not all(x.is_contiguous() for x in tensors_in(result)):
            return map_tensors(lambda _, x: x.contiguous(), result)
        return result

    def close(self) -> None:
        if self.is_used and self.forward.module.training and not self.mode.is_checkpointed:
            _restore(_attribute_tensors(self.mode.model.modules.values()))


def is_safe_channels_last(weight_shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether the CPU's backward pass of a convolution, transposed or not, can be trusted so.

    For a strided 1x1 kernel with fewer channels than a vector has lanes, oneDNN writes outside its
    buffer: below 8 with AVX2, and below 16 with AVX-512. The limit here allows for 2,048 bits.
    """
    _, channels, *kernel = weight_shape
    return channels >= 64 or max(kernel) > 1 or max(stride) == 1


def _to_channels_last(x: Tensor) -> Tensor:
    if x.shape[1] == 1 and x.is_contiguous():  # only its strides change, which needs no copy
        return x.view(x.shape[0], *x.shape[2:], 1).permute(0, 3, 1, 2)
    return x.to(memory_format=torch.channels_last)


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def _restore(tensors: Iterable[Tensor]) -> None:
    """Each stays the same tensor, for autograd and for writes through its views."""
    for x in tensors:
        is_ours = type(x) is Tensor and x.dim() == 4 and x.layout == torch.strided
        if is_ours and _is_channels_last(x) and not is_view(x):
            x.data = x.data.contiguous()


def _attribute_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    held = [
        value
        for module in modules
        for name, value in vars(module).items()
        if name not in _BUILT_IN and type(value) in _HOLDERS
    ]
    return tensors_in(held)
