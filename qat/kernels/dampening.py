"""Keeps int4 weights from oscillating between two levels.

With a straight-through gradient, a weight whose best value lies between two levels crosses the
border between them again and again, however low the learning rate. Batch norm's statistics then
describe no one set of levels. So near a border, the gradient also pulls the weight back to its
level. The pull is a share of the gradient's own size, so it suits any loss, and has no state.
"""

from typing import Any

import torch
from torch import Tensor

from qat.numerics.fixed_point import round_away
from qat.numerics.scales import weight_limit

PULL = 0.15  # at a border
# Of the distance from the level. A pull across the whole step slows training from scratch.
_POWER = 7


def dampened(weight: Tensor, scales: Tensor, axis: int, limit: int) -> Tensor:
    """The same values, with the pull added to their gradient. `limit` is the greatest level."""
    if limit > weight_limit(4) or not (weight.requires_grad and torch.is_grad_enabled()):
        return weight
    shape = [-1 if dim == axis else 1 for dim in range(weight.dim())]
    steps = weight.detach().float() / scales.view(shape)
    offsets = (2 * (steps - round_away(steps))).nan_to_num_(0)  # a channel of zeros has no scale
    return _Dampened.apply(weight, offsets.pow_(_POWER).to(weight.dtype))


class _Dampened(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, nearness: Tensor) -> Tensor:
        ctx.save_for_backward(nearness)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.addcmul(gradient.abs(), *ctx.saved_tensors, value=PULL), None
