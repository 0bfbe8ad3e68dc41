"""Ranges that become one while they are alike, as those of a state and of its next value are.

Tensors that only look like such a pair keep their own ranges where one would cost precision.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qat.numerics.scales import QuantParams

_MOST_WIDENING = 3


class Tie(NamedTuple):
    groups: tuple[tuple[str, ...], ...]  # each holds the ranges of tensors that share qparams
    fixed: QuantParams | None = None  # the qparams to take, in place of the groups' union


def union_if_alike(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The row of (min, max, batches seen) that covers `rows`, and whether all should take it."""
    union = torch.cat([rows[:, :1].amin(0), rows[:, 1:].amax(0)])
    return union, _fill(rows, _span(union))


def suits(row: Tensor, fixed: QuantParams) -> Tensor:
    """Whether a range lies within fixed qparams, and uses enough of them."""
    scale, lowest, highest = fixed.row
    is_within = (row[0] >= scale * (lowest - 1)) & (row[1] <= scale * (highest + 1))
    return is_within & _fill(row, scale * (highest - lowest))


def _span(rows: Tensor) -> Tensor:
    return rows[..., 1].clamp(min=0) - rows[..., 0].clamp(max=0)


def _fill(rows: Tensor, span: Tensor | float) -> Tensor:
    """A state that has only been given as zeros fits any range."""
    own = _span(rows)
    return ((own == 0) | (own * _MOST_WIDENING >= span)).all()
