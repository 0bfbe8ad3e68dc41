"""A GRU's steps, forward and backward. `qat.kernels.recurrent.buffers` describes the tensors."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import clamp
from qat_triton_kernels.steps import multiply, rounded, saturate, settings, tanh


@triton.jit
def _gate(total: tl.tensor, HARD: tl.constexpr) -> tl.tensor:
    return clamp(total * (1 / 6) + 0.5, 0.0, 1.0) if HARD else tl.sigmoid(total)


@triton.jit
def _slope(value: tl.tensor, HARD: tl.constexpr) -> tl.tensor:
    return tl.where((value > 0) & (value < 1), 1 / 6, 0.0) if HARD else value * (1 - value)


@triton.jit
def _term(pointers: tl.tensor, bias: tl.tensor, inside: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return saturate(tl.load(pointers, inside, other=0.0) + bias, limit)


@triton.jit(do_not_specialize=["steps", "batch"])
def gru_forward_kernel(
    sums: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    actives: tl.tensor,
    qparams: tl.tensor,
    limits: tl.tensor,
    ys: tl.tensor,
    gates: tl.tensor,
    partial: tl.tensor,
    scratch: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    HARD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    b = first + tl.arange(0, ROWS)[:, None]
    j, present = tl.arange(0, BLOCK)[None, :], b < batch
    inside, u_rows, limit = present & (j < H), scratch + b * 3 * H, tl.load(limits)
    products = scratch + first * 3 * H
    STRIDES: tl.constexpr = 3 * H, H, 3 * H
    AT_ONCE: tl.constexpr = 3 * H if RESET_AFTER else 2 * H
    bias_r, bias_z = tl.load(bias + j, j < H, other=0.0), tl.load(bias + H + j, j < H, other=0.0)
    bias_n = tl.load(bias + 2 * H + j, j < H, other=0.0)
    h = tl.load(ys + b * H + j, inside, other=0.0)
    for t in range(steps):
        row, top = t * batch + b, t * batch + first
        active = tl.load(actives + row, present, other=0) != 0
        x, u, out = sums + row * 3 * H + j, u_rows + j, gates + row * 3 * H + j
        multiply(products, ys + top * H, present, weights, (H, AT_ONCE), STRIDES, PRECISION)
        r = _term(x, 0.0, inside, limit) + _term(u, bias_r, inside, limit)
        z = _term(x + H, 0.0, inside, limit) + _term(u + H, bias_z, inside, limit)
        r, z = _gate(saturate(r, limit), HARD), _gate(saturate(z, limit), HARD)
        if RESET_AFTER:
            n = _term(u + 2 * H, bias_n, inside, limit)
            tl.store(partial + row * H + j, tl.where(active, n, 0.0), inside)
            n *= r
        else:
            tl.store(partial + row * H + j, tl.where(active, r * h, 0.0), inside)
            reset = partial + top * H
            multiply(products, reset, present, weights + 2 * H, (H, H), STRIDES, PRECISION)
            n = _term(u, bias_n, inside, limit)
        n = tanh(saturate(_term(x + 2 * H, 0.0, inside, limit) + n, limit))
        tl.store(out, tl.where(active, r, 0.0), inside)
        tl.store(out + H, tl.where(active, z, 0.0), inside)
        tl.store(out + 2 * H, tl.where(active, n, 0.0), inside)
        h = tl.where(active, rounded(n + z * (h - n), qparams), h)
        tl.store(ys + (row + batch) * H + j, h, inside)


@triton.jit(do_not_specialize=["steps", "batch"])
def gru_backward_kernel(
    weights: tl.tensor,
    actives: tl.tensor,
    ys: tl.tensor,
    gates: tl.tensor,
    partial: tl.tensor,
    d_sums: tl.tensor,
    d_h: tl.tensor,
    d_candidate: tl.tensor,
    dy: tl.tensor,
    scratch: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    HARD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    b = first + tl.arange(0, ROWS)[:, None]
    j, present = tl.arange(0, BLOCK)[None, :], b < batch
    inside, back_rows, products = present & (j < H), scratch + b * H, scratch + first * H
    dh = tl.zeros((ROWS, BLOCK), tl.float32)
    for turn in range(steps):
        t = steps - 1 - turn
        row, top = t * batch + b, t * batch + first
        active = tl.load(actives + row, present, other=0) != 0
        gate, out = gates + row * 3 * H + j, d_sums + row * 3 * H + j
        r, z = tl.load(gate, inside, other=0.0), tl.load(gate + H, inside, other=0.0)
        n, h = (
            tl.load(gate + 2 * H, inside, other=0.0),
            tl.load(ys + row * H + j, inside, other=0.0),
        )
        dh += tl.load(dy + row * H + j, inside, other=0.0)
        used = tl.where(active, dh, 0.0)
        dn = used * (1 - z) * (1 - n * n)
        tl.store(out + H, used * (h - n) * _slope(z, HARD), inside)
        tl.store(out + 2 * H, dn, inside)
        tl.store(d_candidate + row * H + j, dn * r if RESET_AFTER else dn, inside)

        d_new, d_gates = d_candidate + top * H, d_sums + top * 3 * H
        multiply(products, d_new, present, weights + 2 * H * H, (H, H), (H, H, H), PRECISION)
        back = tl.load(back_rows + j, inside, other=0.0)
        dr = dn * tl.load(partial + row * H + j, inside, other=0.0) if RESET_AFTER else back * h
        tl.store(out, dr * _slope(r, HARD), inside)
        dh = tl.where(active, dh * z + (back if RESET_AFTER else back * r), dh)
        multiply(products, d_gates, present, weights, (2 * H, H), (H, 3 * H, H), PRECISION)
        dh += tl.load(back_rows + j, inside, other=0.0)
    tl.store(d_h + b * H + j, dh, inside)


def _launch(kernel: Any, given: Any, flags: tuple[bool, ...], *tensors: Tensor) -> None:
    steps, batch, width = given.sums.shape
    grid, options = settings(given.sums, width // 3)
    scratch = given.sums.new_empty(batch, width)
    kernel[grid](*tensors, scratch, steps, batch, width // 3, *flags, **options)


def launch_gru_forward(given: Any, tape: Any, *flags: bool) -> None:
    transposed = given.weights.T.contiguous()
    _launch(gru_forward_kernel, given, flags, given.sums, transposed, *given[3:], *tape)


def launch_gru_backward(given: Any, tape: Any, d: Any, dy: Tensor, *flags: bool) -> None:
    _launch(gru_backward_kernel, given, flags, given.weights, given.active, *tape, *d, dy)
