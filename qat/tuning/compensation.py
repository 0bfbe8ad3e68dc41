"""Rounding a matrix one column at a time, with each error made up for by the columns after it.

The method is GPTQ (Frantar and others, 2022). Tensors are [groups, ...], as in a convolution.
"""

import torch
from torch import Tensor

_DAMPING = 0.01  # of the mean variance
_DAMPING_IF_FEW = 0.6  # more, where there are no more inputs than columns to fit them with
_BLOCK = 128
_SHRINKS = 0.4, 1.0, 13


def least_error_bounds(weights: Tensor, variances: Tensor, limit: int) -> Tensor:
    """The magnitude to clip each row at. An input that varies more makes its column count more."""
    peaks = weights.abs().amax(2, keepdim=True).clamp(min=1e-30)
    bounds = torch.linspace(*_SHRINKS, device=weights.device)[:, None, None, None] * peaks

    def error(bound: Tensor) -> Tensor:
        rounded = (weights * (limit / bound)).round().clamp(-limit, limit) * (bound / limit)
        return (rounded - weights).square() @ variances[..., None]

    return bounds.gather(0, torch.stack(list(map(error, bounds))).argmin(0, keepdim=True))[0]


class Inputs:
    """The second moments of `count` inputs of a matrix, ready to solve with."""

    def __init__(self, moments: Tensor, count: int) -> None:
        self.variances = moments.diagonal(dim1=1, dim2=2)
        self.order = self.variances.sum(0).argsort(descending=True, stable=True)
        share = _DAMPING + _DAMPING_IF_FEW * min(1, len(self.order) / count)
        self.unit = share * self.variances.mean(1)[:, None, None].clamp(min=1e-30)
        damped = moments[:, self.order][:, :, self.order] / self.unit
        damped.diagonal(dim1=1, dim2=2).add_(1)
        self.spread = _inverse_factor(damped)

    def fitted(self, covariances: Tensor) -> Tensor:
        """The weights that best give some outputs, from their covariances with the inputs."""
        ordered = (covariances / self.unit)[:, :, self.order] @ self.spread.mT @ self.spread
        return ordered[:, :, self.order.argsort()]


def rounded_with_compensation(
    weights: Tensor, inputs: Inputs, scales: Tensor, limit: int, pinned_from: float
) -> Tensor:
    """Weights on the levels of `scales`, which is [groups, rows, 1].

    A row's greatest weight goes to the last level if it has at least `pinned_from` steps, so that
    the same scale is found again from the result.
    """
    order, spread = inputs.order, inputs.spread
    steps = (weights / scales)[:, :, order]
    ends, sizes = steps.sign() * limit, steps.abs()
    is_pinned = torch.zeros_like(steps, dtype=torch.bool).scatter(2, sizes.argmax(2, True), True)
    is_pinned &= sizes >= pinned_from
    levels = torch.empty_like(steps)
    for start in range(0, steps.shape[2], _BLOCK):
        stop = start + _BLOCK
        block, own = steps[:, :, start:stop].clone(), spread[:, start:stop, start:stop]
        for index in range(block.shape[2]):
            column, place = block[:, :, index], start + index
            level = ends[:, :, place].where(
                is_pinned[:, :, place], column.round().clamp(-limit, limit)
            )
            levels[:, :, place] = level
            column.sub_(level).div_(own[:, index, index, None])  # from here on, its error
            block[:, :, index + 1 :] -= column[..., None] * own[:, None, index, index + 1 :]
        steps[:, :, stop:] -= block @ spread[:, start:stop, stop:]
    return levels[:, :, order.argsort()] * scales


def _inverse_factor(moments: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, which takes one factorization if done backwards."""
    lower = torch.linalg.cholesky(moments.flip(1, 2))
    identity = torch.eye(lower.shape[1], device=lower.device).expand_as(lower)
    return torch.linalg.solve_triangular(lower, identity, upper=False).flip(1, 2)
