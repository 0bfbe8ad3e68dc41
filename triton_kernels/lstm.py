"""An LSTM's steps, forward and backward. `qat.kernels.recurrent.buffers` describes the tensors."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.steps import (
    clamped,
    is_active,
    multiply_row,
    rounded,
    saturate,
    settings,
    tanh,
    unless_empty,
)


@triton.jit
def _gate(
    pointers: tl.tuple,
    row: tl.tensor,
    j: tl.tensor,
    inside: tl.tensor,
    active: tl.tensor,
    c: tl.tensor,
    GATE: tl.constexpr,
    H: tl.constexpr,
    PEEPHOLES: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    sums, u, peepholes, norm, limits, gates, raw_sums, normalized, inverse_deviations = pointers
    column = GATE * H + j
    at, limit = row * 4 * H + column, tl.load(limits + GATE)
    total = saturate(tl.load(sums + at, inside, other=0.0), limit)
    total += saturate(tl.load(u + column, inside, other=0.0), tl.load(limits + 4))
    if PEEPHOLES and GATE != 2:
        peephole = tl.load(peepholes + (GATE - GATE // 3) * H + j, inside, other=0.0)
        total = saturate(total, limit) + peephole * c
    if NORM:
        tl.store(raw_sums + at, tl.where(active, total, 0.0), inside)
        total = saturate(total, limit)
        total = tl.where(inside, total - tl.sum(total) / H, 0.0)
        inverse = tl.rsqrt(tl.sum(total * total) / H + 1e-5)
        tl.store(inverse_deviations + row * 4 + GATE, inverse, active)
        tl.store(normalized + at, tl.where(active, total * inverse, 0.0), inside)
        weight = tl.load(norm + column, inside, other=0.0)
        total = total * inverse * weight + tl.load(norm + 4 * H + column, inside, other=0.0)
    total = saturate(total, tl.load(limits + 5))
    value = tl.where(active & inside, tanh(total) if GATE == 2 else tl.sigmoid(total), 0.0)
    tl.store(gates + at, value, inside)
    return value


@triton.jit(do_not_specialize=["start", "stop", "steps", "batch"])
def lstm_forward_kernel(
    sums: tl.tensor,
    first_h: tl.tensor,
    first_c: tl.tensor,
    weights: tl.tensor,
    peepholes: tl.tensor,
    norm: tl.tensor,
    projection: tl.tensor,
    actives: tl.tensor,
    qparams: tl.tensor,
    limits: tl.tensor,
    ys: tl.tensor,
    cells: tl.tensor,
    gates: tl.tensor,
    raw_ys: tl.tensor,
    raw_cells: tl.tensor,
    unprojected: tl.tensor,
    raw_sums: tl.tensor,
    normalized: tl.tensor,
    inverse_deviations: tl.tensor,
    scratch: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    H: tl.constexpr,
    P: tl.constexpr,
    PEEPHOLES: tl.constexpr,
    NORM: tl.constexpr,
    PROJECTS: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, inside_y, u = j < H, j < P, scratch + b * 4 * H
    pointers = (
        sums,
        u,
        peepholes,
        norm,
        limits,
        gates,
        raw_sums,
        normalized,
        inverse_deviations,
    )
    if start == 0:
        h = tl.load(first_h + b * P + j, inside_y, other=0.0)
        c = tl.load(first_c + b * H + j, inside, other=0.0)
        tl.store(ys + b * P + j, h, inside_y)
        tl.store(cells + b * H + j, c, inside)
    else:
        h = tl.load(ys + (start * batch + b) * P + j, inside_y, other=0.0)
        c = tl.load(cells + (start * batch + b) * H + j, inside, other=0.0)
    for t in range(start, stop):
        row = t * batch + b
        active = is_active(actives, row)
        if WHOLE:
            multiply_row(u, ys + row * P, 0, weights, P, 4 * H, 4 * H)
        i = _gate(pointers, row, j, inside, active, c, 0, H, PEEPHOLES, NORM)
        f = _gate(pointers, row, j, inside, active, c, 1, H, PEEPHOLES, NORM)
        g = _gate(pointers, row, j, inside, active, c, 2, H, PEEPHOLES, NORM)
        raw = f * c + i * g
        tl.store(raw_cells + row * H + j, raw, inside)
        c = tl.where(active, rounded(raw, qparams + 3), c)
        tl.store(cells + (row + batch) * H + j, c, inside)
        raw = _gate(pointers, row, j, inside, active, c, 3, H, PEEPHOLES, NORM) * tanh(c)
        if PROJECTS:
            tl.store(unprojected + row * H + j, rounded(raw, qparams + 6), inside)
            multiply_row(raw_ys + row * P, unprojected + row * H, 0, projection, H, P, P)
            raw = tl.load(raw_ys + row * P + j, inside_y, other=0.0)
        else:
            tl.store(raw_ys + row * P + j, raw, inside_y)
        h = tl.where(active, rounded(raw, qparams), h)
        tl.store(ys + (row + batch) * P + j, h, inside_y)


@triton.jit
def _gate_backward(
    pointers: tl.tuple,
    row: tl.tensor,
    j: tl.tensor,
    inside: tl.tensor,
    active: tl.tensor,
    gradient: tl.tensor,
    dc: tl.tensor,
    GATE: tl.constexpr,
    H: tl.constexpr,
    PEEPHOLES: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    """Takes the gradient of an activation's argument, stores the sum's, and returns the cell's."""
    peepholes, norm, normalized, inverse_deviations, d_sums, d_norm_outputs = pointers
    at = row * 4 * H + GATE * H + j
    gradient = tl.where(active & inside, gradient, 0.0)
    if NORM:
        tl.store(d_norm_outputs + at, gradient, inside)
        gradient *= tl.load(norm + GATE * H + j, inside, other=0.0)
        value = tl.load(normalized + at, inside, other=0.0)
        shift = (tl.sum(gradient) + value * tl.sum(gradient * value)) / H
        gradient = (gradient - shift) * tl.load(
            inverse_deviations + row * 4 + GATE, active, other=0.0
        )
    tl.store(d_sums + at, gradient, inside)
    if PEEPHOLES and GATE != 2:
        dc += gradient * tl.load(peepholes + (GATE - GATE // 3) * H + j, inside, other=0.0)
    return dc


@triton.jit(do_not_specialize=["start", "stop", "steps", "batch"])
def lstm_backward_kernel(
    weights: tl.tensor,
    peepholes: tl.tensor,
    norm: tl.tensor,
    projection: tl.tensor,
    actives: tl.tensor,
    qparams: tl.tensor,
    cells: tl.tensor,
    gates: tl.tensor,
    raw_ys: tl.tensor,
    raw_cells: tl.tensor,
    normalized: tl.tensor,
    inverse_deviations: tl.tensor,
    d_sums: tl.tensor,
    d_h: tl.tensor,
    d_c: tl.tensor,
    d_raw_ys: tl.tensor,
    d_norm_outputs: tl.tensor,
    dy: tl.tensor,
    last_dc: tl.tensor,
    scratch: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    H: tl.constexpr,
    P: tl.constexpr,
    PEEPHOLES: tl.constexpr,
    NORM: tl.constexpr,
    PROJECTS: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, inside_y = j < H, j < P
    pointers = peepholes, norm, normalized, inverse_deviations, d_sums, d_norm_outputs
    dh = tl.load(d_h + b * P + j, inside_y & (stop < steps), other=0.0)
    dc = tl.load(d_c + b * H + j, inside & (stop < steps), other=0.0)
    if last_dc is not None:
        dc += tl.load(last_dc + b * H + j, inside & (stop == steps), other=0.0)
    for turn in range(stop - start):
        row = (stop - 1 - turn) * batch + b
        active = is_active(actives, row)
        dh += tl.load(dy + row * P + j, inside_y, other=0.0)
        raw = tl.load(raw_ys + row * P + j, inside_y, other=0.0)
        dm = tl.where(active & ~clamped(raw, qparams), dh, 0.0)
        if PROJECTS:
            tl.store(d_raw_ys + row * P + j, dm, inside_y)
            multiply_row(scratch + b * H, d_raw_ys + row * P, 0, projection, P, H, H)
            dm = tl.load(scratch + b * H + j, inside, other=0.0)

        gate = gates + row * 4 * H + j
        o = tl.load(gate + 3 * H, inside, other=0.0)
        squashed = tanh(tl.load(cells + (row + batch) * H + j, inside, other=0.0))
        new = dc + dm * o * (1 - squashed * squashed)
        do = dm * squashed * o * (1 - o)
        new = _gate_backward(pointers, row, j, inside, active, do, new, 3, H, PEEPHOLES, NORM)
        raw = tl.load(raw_cells + row * H + j, inside, other=0.0)
        new = tl.where(clamped(raw, qparams + 3), 0.0, new)

        i, f = tl.load(gate, inside, other=0.0), tl.load(gate + H, inside, other=0.0)
        g = tl.load(gate + 2 * H, inside, other=0.0)
        di, dg = new * g * i * (1 - i), new * i * (1 - g * g)
        new *= f
        df = new * tl.load(cells + row * H + j, inside, other=0.0) * (1 - f)
        new = _gate_backward(pointers, row, j, inside, active, di, new, 0, H, PEEPHOLES, NORM)
        new = _gate_backward(pointers, row, j, inside, active, df, new, 1, H, PEEPHOLES, NORM)
        new = _gate_backward(pointers, row, j, inside, active, dg, new, 2, H, PEEPHOLES, NORM)
        dc = tl.where(active, new, dc)

        dh = tl.where(active, 0.0, dh)
        if WHOLE:
            multiply_row(d_h + b * P, d_sums + row * 4 * H, 0, weights, 4 * H, P, P)
            dh += tl.load(d_h + b * P + j, inside_y & active, other=0.0)
    tl.debug_barrier()
    tl.store(d_h + b * P + j, dh, inside_y)
    tl.store(d_c + b * H + j, dc, inside)


def _settings(given: Any) -> tuple[Tensor, tuple[int, ...], dict[str, Any]]:
    """Room for a step's products, the kernels' last arguments, and their options."""
    (steps, batch, width), outputs = given.sums.shape, given.h.shape[1]
    features = (len(x) > 0 for x in (given.peepholes, given.norm, given.projection))
    options = settings(given.weights, batch, max(width // 4, outputs))
    sizes = steps, batch, width // 4, outputs, *features
    return given.sums.new_empty(batch, width), sizes, options


def launch_lstm_forward(given: Any, tape: Any) -> None:
    (scratch, sizes, options), weights = _settings(given), given.weights.T
    arguments = given._replace(
        weights=weights.contiguous() if options["WHOLE"] else weights,
        projection=given.projection.T.contiguous(),
        active=unless_empty(given.active),
    )
    kernel, tensors = lstm_forward_kernel[(len(scratch),)], (*arguments, *tape, scratch)
    if options["WHOLE"]:
        kernel(*tensors, 0, len(given.sums), *sizes, **options)
        return
    for t, h in enumerate((given.h, *tape.ys[1:-1])):
        torch.mm(h, weights, out=scratch)
        kernel(*tensors, t, t + 1, *sizes, **options)


def launch_lstm_backward(given: Any, tape: Any, d: Any, dy: Tensor, dc: Tensor) -> None:
    scratch, sizes, options = _settings(given)
    saved = *tape[1:5], tape.normalized, tape.inverse_deviations
    constants = *given[3:7], unless_empty(given.active), given.qparams
    kernel = lstm_backward_kernel[(len(scratch),)]
    tensors = *constants, *saved, *d, dy, unless_empty(dc), scratch
    if options["WHOLE"]:
        kernel(*tensors, 0, len(dy), *sizes, **options)
        return
    for t in reversed(range(len(dy))):
        kernel(*tensors, t, t + 1, *sizes, **options)
        d.h.addmm_(d.sums[t], given.weights)
