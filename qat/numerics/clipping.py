"""Where to clip values so that quantizing them has the least squared error."""

import torch
from torch import Tensor


def least_error_bound(falling: Tensor, weight: float, other_end: Tensor | float) -> Tensor:
    """The end of each row's range that minimizes clipping error plus uniform rounding error.

    With n values clipped, the error's slope is zero at `(their sum - weight * other_end) /
    (n + weight)`. The true n is the one for which that is greatest.
    """
    clipped = torch.arange(1, falling.shape[1] + 1, device=falling.device)
    return ((falling.cumsum(1) - weight * other_end) / (clipped + weight)).amax(1).clamp(min=0)
