"""Whole sequences of the plain integer cells, on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qat.kernels.fast_paths import on_cpu
from qat.kernels.integer import Rescaling

_MOST_UNITS = 2**24 // (255 * 128)  # whose products float32 sums exactly


def serves(h: Tensor) -> bool:
    return on_cpu(h) and h.shape[-1] <= _MOST_UNITS


def lstm(
    sums: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Tensor,
    rescalings: Sequence[Rescaling],
    tables: Sequence[Tensor],
    clip: int,
    cell_bits: int,
    rounds_twice: bool,
) -> tuple[Tensor, Tensor]:
    """The outputs and the last cell, from the input's [time, batch, 4 * units] int16 sums.

    `rescalings` are of the recurrent product and the output. `tables` are the gates' sigmoid, and
    the candidate's and the cell's tanh.
    """
    from qat.kernels.recurrent import cpu_exact  # here, because Numba is slow to import

    (recurrent, output), ys, cells = rescalings, _room(sums, h), c.short().clone()
    terms = recurrent.terms.numpy(), output.terms.numpy()
    buffers = sums.numpy(), ys.numpy(), cells.numpy(), _panels(weights), *terms, _stacked(tables)
    numbers = (
        output.zero_point,
        recurrent.limits[1] + 1,
        clip or 2**15,
        cell_bits,
        int(rounds_twice),
    )
    cpu_exact.lstm(4 * sums.numel(), buffers, numbers)
    return ys[1:], cells


def gru(
    sums: Tensor, h: Tensor, weights: Tensor, recurrent: Rescaling, tables: Sequence[Tensor]
) -> Tensor:
    """The outputs, at a scale of 2**-15. `tables` are the sigmoid and the tanh."""
    from qat.kernels.recurrent import cpu_exact

    ys = _room(sums, h)
    buffers = sums.numpy(), ys.numpy(), _panels(weights), recurrent.terms.numpy(), _stacked(tables)
    cpu_exact.gru(4 * sums.numel(), *buffers)
    return ys[1:]


def _room(sums: Tensor, h: Tensor) -> Tensor:
    ys = h.new_empty(len(sums) + 1, *h.shape)
    ys[0] = h
    return ys


def _panels(weights: Tensor) -> np.ndarray:
    from qat.kernels.recurrent.cpu_math import pack

    return pack(weights.float().contiguous().numpy(), True)


def _stacked(tables: Sequence[Tensor]) -> np.ndarray:
    return torch.stack([table.short() for table in tables]).numpy()
