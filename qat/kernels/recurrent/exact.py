"""Whole sequences of the plain integer cells, each in one kernel. The executor is the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.kernels.fast_paths import gpu_integer, on_cpu, on_gpu
from qat.kernels.integer import Rescaling

_MOST_CPU_UNITS = 2**24 // (255 * 128)  # whose products float32 sums exactly


def serves(h: Tensor) -> bool:
    if on_gpu(h):
        return h.shape[-1] <= gpu_integer().MOST_UNITS
    return on_cpu(h) and h.shape[-1] <= _MOST_CPU_UNITS


class Lstm:
    """`rescalings` are of the recurrent product and the output. `tables` are the gates' sigmoid,
    and the candidate's and the cell's tanh.
    """

    def __init__(
        self,
        weights: Tensor,
        rescalings: Sequence[Rescaling],
        tables: Sequence[Tensor],
        clip: int,
        cell_bits: int,
        rounds_twice: bool,
    ) -> None:
        recurrent, output = rescalings
        self._constants = _constants(weights, rescalings, tables)
        max_abs = recurrent.limits[1] + 1
        self._numbers = output.zero_point, max_abs, clip or 2**15, cell_bits, int(rounds_twice)

    def __call__(self, sums: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the last cell, from the input's [time, batch, 4 * units] int16 sums."""
        ys = _room(sums, h)
        if on_gpu(h):
            cells = _room(sums, c.short())
            gpu_integer().integer_lstm(sums.contiguous(), ys, cells, self._constants, self._numbers)
            return ys[1:], cells[-1]
        from qat.kernels.recurrent import cpu_exact  # here, because Numba is slow to import

        cells = c.short().clone()
        buffers = sums.numpy(), ys.numpy(), cells.numpy(), *self._constants
        cpu_exact.lstm(4 * sums.numel(), buffers, self._numbers)
        return ys[1:], cells


class Gru:
    """`tables` are the sigmoid and the tanh."""

    def __init__(self, weights: Tensor, recurrent: Rescaling, tables: Sequence[Tensor]) -> None:
        self._constants = _constants(weights, [recurrent], tables)

    def __call__(self, sums: Tensor, h: Tensor) -> Tensor:
        """The outputs, at a scale of 2**-15."""
        ys = _room(sums, h)
        if on_gpu(h):
            gpu_integer().integer_gru(sums.contiguous(), ys, self._constants)
            return ys[1:]
        from qat.kernels.recurrent import cpu_exact

        cpu_exact.gru(4 * sums.numel(), sums.numpy(), ys.numpy(), *self._constants)
        return ys[1:]


def _room(sums: Tensor, state: Tensor) -> Tensor:
    states = state.new_empty(len(sums) + 1, *state.shape)
    states[0] = state
    return states


def _constants(
    weights: Tensor, rescalings: Sequence[Rescaling], tables: Sequence[Tensor]
) -> tuple[Any, ...]:
    """As the back end for the device of `weights` takes them."""
    rest = *(each.terms for each in rescalings), torch.stack([table.short() for table in tables])
    if on_gpu(weights):
        return weights.to(torch.int8).T.contiguous(), *(x.to(weights.device) for x in rest)
    from qat.kernels.recurrent.cpu_math import pack

    return pack(weights.float().contiguous().numpy(), True), *(x.numpy() for x in rest)
