"""Rows of (min, max) that cover nothing yet, for GPU kernels to widen."""

import torch
from torch import Tensor

from qat.kernels.fast_paths import on_gpu


def blank_rows(count: int, like: Tensor) -> Tensor:
    rows = like.new_full((count, 2), torch.inf, dtype=torch.float32)
    rows[:, 1].fill_(-torch.inf)
    return rows


class Blanks:
    """Rows for a whole call, filled at once. They last for that call only, so a replay of it as a
    CUDA graph fills them again.
    """

    def __init__(self, count: int, like: Tensor) -> None:
        is_needed = not torch.compiler.is_compiling() and count > 0 and on_gpu(like)
        self._rows = list(blank_rows(count, like).split(1)) if is_needed else []

    def take(self, like: Tensor) -> Tensor:
        rows = self._rows
        return rows.pop() if rows and rows[-1].device == like.device else blank_rows(1, like)
