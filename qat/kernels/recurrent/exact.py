"""Whole sequences of the plain integer cells, each in one kernel. The executor is the reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.kernels.fast_paths import gpu_integer, on_cpu, on_gpu
from qat.kernels.integer import Rescaling, reals_of
from qat.kernels.layer import Layer

_GRU_SCALE = 2.0**-15
_MOST_CPU_UNITS = 2**31 // (2**15 * 127)  # for an int32 to hold the sums of a GRU's int16 state


def serves(h: Tensor) -> bool:
    if on_gpu(h):
        return h.shape[-1] <= gpu_integer().MOST_UNITS
    return on_cpu(h) and h.shape[-1] <= _MOST_CPU_UNITS


class Lstm:
    """`rescalings` are of the recurrent product and the output. `tables` are the gates' sigmoid,
    and the candidate's and the cell's tanh. `scale` is the output's.
    """

    def __init__(
        self,
        weights: Tensor,
        rescalings: Sequence[Rescaling],
        tables: Sequence[Tensor],
        scale: float,
        clip: int,
        cell_bits: int,
        rounds_twice: bool,
    ) -> None:
        recurrent, output = rescalings
        self._constants = _constants(weights, rescalings, tables)
        self._scales = scale, 2.0**-cell_bits
        max_abs = recurrent.limits[1] + 1
        self._numbers = output.zero_point, max_abs, clip or 2**15, cell_bits, int(rounds_twice)

    def __call__(self, sums: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the last cell, from the input's [time, batch, 4 * units] int16 sums."""
        if on_gpu(h):
            return self._on_gpu(sums, h, c, [None] * 3)
        from qat.kernels.recurrent import cpu_exact  # here, because Numba is slow to import

        ys, cells = (
            _room(sums, h),
            c.to(torch.int16, copy=True, memory_format=torch.contiguous_format),
        )
        buffers = sums.numpy(), ys.numpy(), cells.numpy(), *self._constants
        cpu_exact.lstm(4 * sums.numel(), buffers, self._numbers)
        return ys[1:], cells

    def reals(self, sums: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        """The outputs and both final states, in float. On a GPU, the initial ones may be too."""
        if on_gpu(h):
            results = _room_for_reals(sums, h, 2)
            self._on_gpu(sums, h, c, results)
            return results
        ys, c = self(sums, h, c)
        y = reals_of(ys, self._scales[0], self._numbers[0])
        return [y, y[-1].clone(), reals_of(c, self._scales[1], 0)]

    def _on_gpu(
        self, sums: Tensor, h: Tensor, c: Tensor, reals: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        shape = len(sums) + 1, *h.shape
        ys, cells = h.new_empty(shape, dtype=torch.int8), h.new_empty(shape, dtype=torch.int16)
        states, numbers = (ys, cells, h.contiguous(), c.contiguous(), *reals), self._numbers
        gpu_integer().integer_lstm(
            sums.contiguous(), states, self._constants, self._scales + numbers
        )
        return ys[1:], cells[-1]


class Gru:
    """`tables` are the sigmoid and the tanh."""

    def __init__(self, weights: Tensor, recurrent: Rescaling, tables: Sequence[Tensor]) -> None:
        self._constants = _constants(weights, [recurrent], tables)

    def __call__(self, sums: Tensor, h: Tensor) -> Tensor:
        """The outputs, at a scale of 2**-15."""
        if on_gpu(h):
            return self._on_gpu(sums, h, [None] * 2)
        from qat.kernels.recurrent import cpu_exact

        ys = _room(sums, h)
        cpu_exact.gru(4 * sums.numel(), sums.numpy(), ys.numpy(), *self._constants)
        return ys[1:]

    def reals(self, sums: Tensor, h: Tensor) -> list[Tensor]:
        """The outputs and the final state, in float. On a GPU, the initial one may be too."""
        if on_gpu(h):
            results = _room_for_reals(sums, h, 1)
            self._on_gpu(sums, h, results)
            return results
        y = reals_of(self(sums, h), _GRU_SCALE, 0)
        return [y, y[-1].clone()]

    def _on_gpu(self, sums: Tensor, h: Tensor, reals: Sequence[Tensor | None]) -> Tensor:
        ys = h.new_empty((len(sums) + 1, *h.shape), dtype=torch.int16)
        states = ys, h.contiguous(), *reals
        gpu_integer().integer_gru(sums.contiguous(), states, self._constants, _GRU_SCALE)
        return ys[1:]


class WholeLayer(NamedTuple):
    """The products of the input for all steps at once, and then the steps."""

    projection: Layer
    steps: Any  # an `Lstm` or a `Gru`


def _room_for_reals(sums: Tensor, h: Tensor, states: int) -> list[Tensor]:
    shapes = (len(sums), *h.shape), *[h.shape] * states
    return [h.new_empty(shape, dtype=torch.float32) for shape in shapes]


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
    from qat.kernels.cpu.products import pack

    return pack(weights.numpy()), *(x.numpy() for x in rest)
