"""Whether a model's weights have been written. A write through `.data` shows only in the values."""

import torch
from torch import Tensor, nn

from qat.torch_compat.fsdp import local_parameters

_TYPES = torch.float32, torch.float16, torch.bfloat16


def checksums(model: nn.Module, types: tuple[torch.dtype, ...] = _TYPES) -> Tensor:
    """[parameter, type]: sums of bit patterns, the same in any order and on any device."""
    sums = [
        weight.detach().to(dtype).float().view(torch.int32).sum()
        for weight in local_parameters(model)
        if not isinstance(weight, nn.UninitializedParameter)
        and weight.is_floating_point()
        and not weight.is_meta
        for dtype in types
    ]
    if not sums:
        return torch.zeros(0, len(types), dtype=torch.int64, device="cpu")
    return torch.stack([x.to(sums[0].device) for x in sums]).view(-1, len(types))


def differ(model: nn.Module, before: Tensor) -> Tensor:
    """Whether any weight differs by more than a cast to another type."""
    sums = checksums(model, _TYPES[:1])
    if len(sums) != len(before):
        return sums.new_ones((), dtype=torch.bool)
    return (sums != before.to(sums.device)).all(dim=1).any()
