"""A GRU's steps, forward and backward. `qat.kernels.recurrent.buffers` describes the tensors."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import clamp
from qat_triton_kernels.steps import (
    is_active,
    multiply_row,
    rounded,
    saturate,
    settings,
    tanh,
    unless_empty,
)


@triton.jit
def _gate(total: tl.tensor, HARD: tl.constexpr) -> tl.tensor:
    return clamp(total * (1 / 6) + 0.5, 0.0, 1.0) if HARD else tl.sigmoid(total)


@triton.jit
def _slope(value: tl.tensor, HARD: tl.constexpr) -> tl.tensor:
    return tl.where((value > 0) & (value < 1), 1 / 6, 0.0) if HARD else value * (1 - value)


@triton.jit
def _term(pointers: tl.tensor, bias: tl.tensor, inside: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return saturate(tl.load(pointers, inside, other=0.0) + bias, limit)


@triton.jit(do_not_specialize=["start", "stop", "steps", "batch"])
def gru_forward_kernel(
    sums: tl.tensor,
    first_h: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    actives: tl.tensor,
    qparams: tl.tensor,
    limits: tl.tensor,
    ys: tl.tensor,
    gates: tl.tensor,
    partial: tl.tensor,
    scratch: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    HARD: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    AT_ONCE: tl.constexpr = 3 * H if RESET_AFTER else 2 * H
    b, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, products, limit = j < H, scratch + b * AT_ONCE, tl.load(limits)
    bias_r, bias_z = tl.load(bias + j, inside, other=0.0), tl.load(bias + H + j, inside, other=0.0)
    bias_n = tl.load(bias + 2 * H + j, inside, other=0.0)
    if start == 0:
        h = tl.load(first_h + b * H + j, inside, other=0.0)
        tl.store(ys + b * H + j, h, inside)
    else:
        h = tl.load(ys + (start * batch + b) * H + j, inside, other=0.0)
    for t in range(start, stop):
        row = t * batch + b
        active = is_active(actives, row)
        x, u, out = sums + row * 3 * H + j, products + j, gates + row * 3 * H + j
        if WHOLE:
            multiply_row(products, ys + row * H, 0, weights, H, AT_ONCE, 3 * H)
        r = _term(x, 0.0, inside, limit) + _term(u, bias_r, inside, limit)
        z = _term(x + H, 0.0, inside, limit) + _term(u + H, bias_z, inside, limit)
        r, z = _gate(saturate(r, limit), HARD), _gate(saturate(z, limit), HARD)
        if RESET_AFTER:
            n = _term(u + 2 * H, bias_n, inside, limit)
            tl.store(partial + row * H + j, tl.where(active, n, 0.0), inside)
            n *= r
        else:
            tl.store(partial + row * H + j, tl.where(active, r * h, 0.0), inside)
            multiply_row(products, partial + row * H, 0, weights + 2 * H, H, H, 3 * H)
            n = _term(u, bias_n, inside, limit)
        n = tanh(saturate(_term(x + 2 * H, 0.0, inside, limit) + n, limit))
        tl.store(out, tl.where(active, r, 0.0), inside)
        tl.store(out + H, tl.where(active, z, 0.0), inside)
        tl.store(out + 2 * H, tl.where(active, n, 0.0), inside)
        h = tl.where(active, rounded(n + z * (h - n), qparams), h)
        tl.store(ys + (row + batch) * H + j, h, inside)


@triton.jit(do_not_specialize=["start", "stop", "steps", "batch"])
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
    start: tl.tensor,
    stop: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    HARD: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, products = j < H, scratch + b * H
    dh = tl.load(d_h + b * H + j, inside & (stop < steps), other=0.0)
    for turn in range(stop - start):
        row = (stop - 1 - turn) * batch + b
        active = is_active(actives, row)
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

        back = tl.zeros((BLOCK,), tl.float32)
        if WHOLE or not RESET_AFTER:
            multiply_row(products, d_candidate + row * H, 0, weights + 2 * H * H, H, H, H)
            back = tl.load(products + j, inside, other=0.0)
        dr = dn * tl.load(partial + row * H + j, inside, other=0.0) if RESET_AFTER else back * h
        tl.store(out, dr * _slope(r, HARD), inside)
        dh = tl.where(active, dh * z + (back if RESET_AFTER else back * r), dh)
        if WHOLE:
            multiply_row(products, d_sums + row * 3 * H, 0, weights, 2 * H, H, H)
            dh += tl.load(products + j, inside, other=0.0)
    tl.debug_barrier()  # several threads may hold an element, and all must have read it
    tl.store(d_h + b * H + j, dh, inside)


def launch_gru_forward(given: Any, tape: Any, reset_after: bool, hard: bool) -> None:
    steps, batch, units = tape.partial.shape
    weights, options = given.weights.T.contiguous(), settings(given.weights, batch, units)
    scratch = given.sums.new_empty(batch, (3 if reset_after else 2) * units)
    tensors = *given._replace(weights=weights, active=unless_empty(given.active)), *tape, scratch
    kernel, sizes = gru_forward_kernel[(batch,)], (steps, batch, units, reset_after, hard)
    if options["WHOLE"]:
        kernel(*tensors, 0, steps, *sizes, **options)
        return
    at_once = weights[:, : scratch.shape[1]]
    for t, h in enumerate((given.h, *tape.ys[1:-1])):
        torch.mm(h, at_once, out=scratch)
        kernel(*tensors, t, t + 1, *sizes, **options)


def launch_gru_backward(
    given: Any, tape: Any, d: Any, dy: Tensor, reset_after: bool, hard: bool
) -> None:
    steps, batch, units = dy.shape
    options, scratch = settings(given.weights, batch, units), dy.new_empty(batch, units)
    tensors = given.weights, unless_empty(given.active), *tape, *d, dy, scratch
    kernel, sizes = gru_backward_kernel[(batch,)], (steps, batch, units, reset_after, hard)
    if options["WHOLE"]:
        kernel(*tensors, 0, steps, *sizes, **options)
        return
    (of_gates, of_candidate), d_gates = given.weights.split(2 * units), d.sums[..., : 2 * units]
    for t in reversed(range(steps)):
        kernel(*tensors, t, t + 1, *sizes, **options)
        d.h.addmm_(d_gates[t], of_gates)
        if reset_after:
            d.h.addmm_(d.candidate[t], of_candidate)
