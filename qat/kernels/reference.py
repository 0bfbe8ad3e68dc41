"""The plain PyTorch back end: the definition of each kernel, and what other devices run."""

import torch
from torch import Tensor

from qat.numerics.fixed_point import round_away


def fake_quantize(
    x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor, Tensor]:
    """See `qat.kernels.fake_quant.fake_quantize`. Also returns where the gradient passes."""
    shape = [-1 if dim == axis else 1 for dim in range(x.dim())]
    scale, lowest, highest = (column.reshape(shape) for column in qparams.unbind(1))

    wide = x.float()
    clamped = wide.clamp(low, high)
    level = round_away(clamped / scale).where((clamped / scale).isfinite(), clamped / scale)
    kept = level.clamp(lowest, highest)
    untouched = ~clamped.isfinite() | (scale == 0)
    result = torch.where(untouched, clamped, kept * scale)
    passes = (wide > low) & (wide < high) & (untouched | (kept == level))

    rows = clamped.reshape(1, -1) if axis is None else clamped.movedim(axis, 0)
    rows = rows.reshape(len(qparams), -1)
    min_max = torch.stack(rows.aminmax(dim=1), dim=1)
    min_max = min_max.where(min_max.isfinite().all(dim=1, keepdim=True), torch.nan)
    return (
        torch.empty_like(x).copy_(result),
        torch.empty_like(x, dtype=torch.bool).copy_(passes),
        min_max,
    )


def mask_gradient(gradient: Tensor, passes: Tensor) -> Tensor:
    return torch.empty_like(gradient).copy_(gradient.where(passes, 0))


def scale_gradient(
    gradient: Tensor, x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of the logarithm of the scales.

    Inside the range, the result moves with the scale by its rounding error; outside, as a whole.
    """
    result, passes, _ = fake_quantize(x.float(), qparams, axis, low, high)
    clamped = x.float().clamp(low, high)
    inside = fake_quantize(clamped, qparams, axis, -torch.inf, torch.inf)[1]
    slope = (result - clamped * inside).where(clamped.isfinite(), 0)
    return torch.empty_like(x).copy_(gradient.where(passes, 0)), (gradient.float() * slope).sum()
