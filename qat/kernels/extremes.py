"""Rows of (min, max) that cover nothing yet, for GPU kernels to widen."""

import torch
from torch import Tensor


def blank_rows(count: int, like: Tensor) -> Tensor:
    rows = like.new_full((count, 2), torch.inf, dtype=torch.float32)
    rows[:, 1].fill_(-torch.inf)
    return rows
