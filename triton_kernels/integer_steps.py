"""Whole sequences of the plain integer LSTM and GRU, with a program for each row of the batch.

Weights are int8, transposed. Terms are rows of bias, mantissa and exponent. A table has an int16
entry for each int16. Initial states that are floats are quantized. If there is room for them, the
outputs and the final states are also stored as floats.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.conversion import raw_values, store_raw_values
from qat_triton_kernels.fixed_point import (
    apply_multiplier,
    apply_short_multiplier,
    shift_right,
    within,
)
from qat_triton_kernels.sizes import next_power_of_2
from qat_triton_kernels.steps import WARPS, multiply_row

MOST_UNITS = 2048


@triton.jit
def _saturated(x: tl.tensor) -> tl.tensor:
    return within(x, -32768, 32767)


@triton.jit
def _shifted(x: tl.tensor, bits: tl.tensor, TWICE: tl.constexpr) -> tl.tensor:
    """`x / 2**bits`, as a shift with ties away from zero or as the runtime's product."""
    return shift_right((x + 1) >> 1, bits - 1) if TWICE else shift_right(x, bits)


@triton.jit
def _look_up(tables: tl.tensor, which: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.load(tables + (which * 65536 + 32768) + _saturated(x)).to(tl.int64)


@triton.jit
def _wide(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0).to(tl.int64)


@triton.jit
def _rescaled(
    sums: tl.tensor,
    terms: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    SHORT: tl.constexpr,
) -> tl.tensor:
    total = sums + _wide(terms, inside)
    mantissa, exponent = _wide(terms + WIDTH, inside), _wide(terms + 2 * WIDTH, inside)
    if SHORT:
        return apply_short_multiplier(total, mantissa, exponent)
    else:
        return apply_multiplier(total, mantissa, exponent)


@triton.jit
def _begin(
    state: tl.tensor,
    given: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The barrier before the first product orders this with what reads it."""
    BITS: tl.constexpr = state.dtype.element_ty.primitive_bitwidth
    for start in range(0, H, BLOCK):
        j = start + tl.arange(0, BLOCK)
        tl.store(state + j, raw_values(given + j, j < H, scale, zero_point, BITS), j < H)


@triton.jit
def _lstm_gate(
    pointers: tl.tuple, inside: tl.tensor, max_abs: tl.tensor, GATE: tl.constexpr, H: tl.constexpr
) -> tl.tensor:
    x, u, terms, tables = pointers
    product = _rescaled(_wide(u + GATE * H, inside), terms + GATE * H, inside, 4 * H, False)
    total = within(product, -max_abs, max_abs - 1) + _wide(x + GATE * H, inside)
    return _look_up(tables, 1 if GATE == 2 else 0, total)


@triton.jit(do_not_specialize=["steps", "batch", "zero_point", "max_abs", "clip", "cell_bits"])
def integer_lstm_kernel(
    sums: tl.tensor,
    ys: tl.tensor,
    cells: tl.tensor,
    first_h: tl.tensor,
    first_c: tl.tensor,
    reals: tl.tensor,
    last_h: tl.tensor,
    last_c: tl.tensor,
    weights: tl.tensor,
    terms: tl.tensor,
    output_terms: tl.tensor,
    tables: tl.tensor,
    scratch: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    scale: tl.tensor,
    cell_scale: tl.tensor,
    zero_point: tl.tensor,
    max_abs: tl.tensor,
    clip: tl.tensor,
    cell_bits: tl.tensor,
    TWICE: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    u = scratch + b * 4 * H
    _begin(ys + b * H, first_h + b * H, scale, zero_point, H, BLOCK)
    _begin(cells + b * H, first_c + b * H, cell_scale, 0, H, BLOCK)
    for t in range(steps):
        row = t * batch + b
        multiply_row(u, ys + row * H, zero_point, weights, H, 4 * H, 4 * H)
        for start in range(0, H, BLOCK):
            j = start + tl.arange(0, BLOCK)
            inside, pointers = j < H, (sums + row * 4 * H + j, u + j, terms + j, tables)
            forget = _lstm_gate(pointers, inside, max_abs, 1, H)
            kept = _shifted(forget * _wide(cells + row * H + j, inside), 15, TWICE)
            new = _lstm_gate(pointers, inside, max_abs, 0, H)
            new *= _lstm_gate(pointers, inside, max_abs, 2, H)
            c = within(_saturated(kept + _shifted(new, 30 - cell_bits, TWICE)), -clip, clip)
            tl.store(cells + (row + batch) * H + j, c, inside)
            h = _lstm_gate(pointers, inside, max_abs, 3, H) * _look_up(tables, 2, c)
            h = within(_rescaled(h, output_terms + j, inside, H, False) + zero_point, -128, 127)
            tl.store(ys + (row + batch) * H + j, h, inside)
            if reals is not None:
                is_last = inside & (t == steps - 1)
                store_raw_values(reals + row * H + j, h, inside, scale, zero_point)
                store_raw_values(last_h + b * H + j, h, is_last, scale, zero_point)
                store_raw_values(last_c + b * H + j, c, is_last, cell_scale, 0)


@triton.jit
def _gru_product(
    u: tl.tensor, terms: tl.tensor, column: tl.tensor, inside: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    return _saturated(_rescaled(_wide(u + column, inside), terms + column, inside, 3 * H, True))


@triton.jit(do_not_specialize=["steps", "batch"])
def integer_gru_kernel(
    sums: tl.tensor,
    ys: tl.tensor,
    first_h: tl.tensor,
    reals: tl.tensor,
    last_h: tl.tensor,
    weights: tl.tensor,
    terms: tl.tensor,
    tables: tl.tensor,
    scratch: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    scale: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    u = scratch + b * 3 * H
    _begin(ys + b * H, first_h + b * H, scale, 0, H, BLOCK)
    for t in range(steps):
        row = t * batch + b
        multiply_row(u, ys + row * H, 0, weights, H, 3 * H, 3 * H)
        for start in range(0, H, BLOCK):
            j = start + tl.arange(0, BLOCK)
            inside, x = j < H, sums + row * 3 * H + j
            r = _look_up(tables, 0, _wide(x, inside) + _gru_product(u, terms, j, inside, H))
            z = _look_up(tables, 0, _wide(x + H, inside) + _gru_product(u, terms, H + j, inside, H))
            n = _saturated(_shifted(r * _gru_product(u, terms, 2 * H + j, inside, H), 15, True))
            n = _look_up(tables, 1, _wide(x + 2 * H, inside) + n)
            admitted = _saturated(n - _shifted(z * n, 15, True))
            kept = _shifted(z * _wide(ys + row * H + j, inside), 15, True)
            h = _saturated(admitted + kept)
            tl.store(ys + (row + batch) * H + j, h, inside)
            if reals is not None:
                store_raw_values(reals + row * H + j, h, inside, scale, 0)
                store_raw_values(last_h + b * H + j, h, inside & (t == steps - 1), scale, 0)


def launch_integer_lstm(
    sums: Tensor,
    states: Sequence[Tensor | None],
    constants: Sequence[Tensor],
    numbers: Sequence[float],
) -> None:
    """All are in the kernel's order. `ys` and `cells` have a step more, for the initial states."""
    steps, batch, width = sums.shape
    scratch = sums.new_empty((batch, width), dtype=torch.int32)
    integer_lstm_kernel[(batch,)](
        *(sums, *states, *constants, scratch, steps, batch, *numbers),
        H=width // 4,
        BLOCK=min(32 * WARPS, next_power_of_2(width // 4)),
        num_warps=WARPS,
    )


def launch_integer_gru(
    sums: Tensor, states: Sequence[Tensor | None], constants: Sequence[Tensor], scale: float
) -> None:
    steps, batch, width = sums.shape
    scratch = sums.new_empty((batch, width), dtype=torch.int64)
    integer_gru_kernel[(batch,)](
        *(sums, *states, *constants, scratch, steps, batch, scale),
        H=width // 3,
        BLOCK=min(32 * WARPS, next_power_of_2(width // 3)),
        num_warps=WARPS,
    )
