"""Ranges that give up a few outliers for a finer step. They depend on a tensor's tails alone."""

import torch
from torch import Tensor

from qat.numerics.scales import INT8_STEPS, weight_limit

PERCENTILE_TAIL = 1e-4  # the share left outside at each end
# A learned number counts this many times in the logarithm of its step, so that Adam can move the
# step by a useful factor within a short fine-tuning.
LEARNING_GAIN = 10


def learned_factor(learned: Tensor) -> Tensor:
    # float32's exp can differ in the last bit with an element's position, and scales must not.
    wide = learned.detach().to(torch.float32 if learned.is_mps else torch.float64)
    return (wide * LEARNING_GAIN).clamp(-8, 8).exp().float()


def tails(x: Tensor, bounds: tuple[float, float]) -> Tensor:
    """[2, k]: how far the outermost thousandth of the clamped values reach below and above zero."""
    values, count = x.detach().flatten(), x.numel() // 1000 + 1
    ends = torch.stack([values.topk(count, largest=side).values for side in (False, True)])
    below, above = ends.float().clamp(*bounds)
    return torch.stack([-below, above]).clamp(min=0)


def range_from_tails(estimator: str, reach: Tensor, count: int) -> Tensor:
    """The [1, 2] int8 range for `count` values. Each row of `reach` must be falling."""
    if estimator == "percentile":
        ends = reach[:, int(count * PERCENTILE_TAIL)]
    else:
        ends = _least_error(reach, count / (12 * INT8_STEPS**2), reach[:, :1].flip(0))
    return torch.stack([-ends[0], ends[1]])[None]


def _least_error(falling: Tensor, weight: float, other_end: Tensor | float) -> Tensor:
    """The end of each row's range that minimizes clipping error plus uniform rounding error.

    With n values clipped, the error's slope is zero at `(their sum - weight * other_end) /
    (n + weight)`. The true n is the one for which that is greatest.
    """
    clipped = torch.arange(1, falling.shape[1] + 1, device=falling.device)
    return ((falling.cumsum(1) - weight * other_end) / (clipped + weight)).amax(1).clamp(min=0)


def weight_reach(magnitudes: Tensor, bits: int, clips: bool, learned: Tensor | None) -> Tensor:
    """The value of the greatest level, for each row of absolute weights."""
    if not clips:
        return magnitudes.amax(1)
    count = magnitudes.shape[1]
    falling = magnitudes.topk(count // 2 ** (bits - 1) + 2 if count > 16 else count).values
    reach = _least_error(falling, count / (12 * weight_limit(bits) ** 2), 0)
    return reach if learned is None else reach * learned_factor(learned).to(reach)
