"""An LSTM's steps, forward and backward. `qat.kernels.recurrent.buffers` describes the tensors."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.steps import clamped, multiply, rounded, saturate, settings, tanh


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
    sums, u_rows, peepholes, norm, limits, gates, raw_sums, normalized, inverse_deviations = (
        pointers
    )
    column = GATE * H + j
    at, limit = row * 4 * H + column, tl.load(limits + GATE)
    total = saturate(tl.load(sums + at, inside, other=0.0), limit)
    total += saturate(tl.load(u_rows + column, inside, other=0.0), tl.load(limits + 4))
    if PEEPHOLES and GATE != 2:
        peephole = tl.load(peepholes + (GATE - GATE // 3) * H + j, j < H, other=0.0)
        total = saturate(total, limit) + peephole * c
    if NORM:
        tl.store(raw_sums + at, tl.where(active, total, 0.0), inside)
        total = saturate(total, limit)
        total = tl.where(inside, total - tl.sum(total, 1)[:, None] / H, 0.0)
        inverse = tl.rsqrt(tl.sum(total * total, 1)[:, None] / H + 1e-5)
        tl.store(inverse_deviations + row * 4 + GATE, inverse, active)
        tl.store(normalized + at, tl.where(active, total * inverse, 0.0), inside)
        weight = tl.load(norm + column, j < H, other=0.0)
        total = total * inverse * weight + tl.load(norm + 4 * H + column, j < H, other=0.0)
    total = saturate(total, tl.load(limits + 5))
    value = tl.where(active & inside, tanh(total) if GATE == 2 else tl.sigmoid(total), 0.0)
    tl.store(gates + at, value, inside)
    return value


@triton.jit(do_not_specialize=["steps", "batch"])
def lstm_forward_kernel(
    sums: tl.tensor,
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
    steps: tl.tensor,
    batch: tl.tensor,
    H: tl.constexpr,
    P: tl.constexpr,
    PEEPHOLES: tl.constexpr,
    NORM: tl.constexpr,
    PROJECTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    b = first + tl.arange(0, ROWS)[:, None]
    j, present = tl.arange(0, BLOCK)[None, :], b < batch
    inside, inside_y = present & (j < H), present & (j < P)
    u, u_rows = scratch + first * 4 * H, scratch + b * 4 * H
    pointers = (
        sums,
        u_rows,
        peepholes,
        norm,
        limits,
        gates,
        raw_sums,
        normalized,
        inverse_deviations,
    )
    h = tl.load(ys + b * P + j, inside_y, other=0.0)
    c = tl.load(cells + b * H + j, inside, other=0.0)
    for t in range(steps):
        row, top = t * batch + b, t * batch + first
        active = tl.load(actives + row, present, other=0) != 0
        multiply(u, ys + top * P, present, weights, (P, 4 * H), (4 * H, P, 4 * H), PRECISION)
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
            out, m = raw_ys + top * P, unprojected + top * H
            multiply(out, m, present, projection, (H, P), (P, H, P), PRECISION)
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
        gradient *= tl.load(norm + GATE * H + j, j < H, other=0.0)
        value = tl.load(normalized + at, inside, other=0.0)
        shift = (tl.sum(gradient, 1)[:, None] + value * tl.sum(gradient * value, 1)[:, None]) / H
        gradient = (gradient - shift) * tl.load(
            inverse_deviations + row * 4 + GATE, active, other=0.0
        )
    tl.store(d_sums + at, gradient, inside)
    if PEEPHOLES and GATE != 2:
        dc += gradient * tl.load(peepholes + (GATE - GATE // 3) * H + j, j < H, other=0.0)
    return dc


@triton.jit(do_not_specialize=["steps", "batch"])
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
    scratch: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    H: tl.constexpr,
    P: tl.constexpr,
    PEEPHOLES: tl.constexpr,
    NORM: tl.constexpr,
    PROJECTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    b = first + tl.arange(0, ROWS)[:, None]
    j, present = tl.arange(0, BLOCK)[None, :], b < batch
    inside, inside_y = present & (j < H), present & (j < P)
    pointers = peepholes, norm, normalized, inverse_deviations, d_sums, d_norm_outputs
    dh = tl.zeros((ROWS, BLOCK), tl.float32)
    dc = tl.load(d_c + b * H + j, inside, other=0.0)
    for turn in range(steps):
        t = steps - 1 - turn
        row, top = t * batch + b, t * batch + first
        active = tl.load(actives + row, present, other=0) != 0
        dh += tl.load(dy + row * P + j, inside_y, other=0.0)
        raw = tl.load(raw_ys + row * P + j, inside_y, other=0.0)
        dm = tl.where(active & ~clamped(raw, qparams), dh, 0.0)
        if PROJECTS:
            tl.store(d_raw_ys + row * P + j, dm, inside_y)
            out, d_raw = scratch + first * H, d_raw_ys + top * P
            multiply(out, d_raw, present, projection, (P, H), (H, P, H), PRECISION)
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

        back, d_gates = d_h + first * P, d_sums + top * 4 * H
        multiply(back, d_gates, present, weights, (4 * H, P), (P, 4 * H, P), PRECISION)
        dh = tl.where(active, tl.load(d_h + b * P + j, inside_y, other=0.0), dh)
    tl.debug_barrier()
    tl.store(d_h + b * P + j, dh, inside_y)
    tl.store(d_c + b * H + j, dc, inside)


def _launch(kernel: Any, given: Any, *tensors: Tensor) -> None:
    steps, batch, width = given.sums.shape
    cells, outputs = width // 4, given.h.shape[1]
    features = (len(x) > 0 for x in (given.peepholes, given.norm, given.projection))
    grid, options = settings(given.sums, max(cells, outputs))
    scratch = given.sums.new_empty(batch, width)
    kernel[grid](*tensors, scratch, steps, batch, cells, outputs, *features, **options)


def launch_lstm_forward(given: Any, tape: Any) -> None:
    weights, projection = given.weights.T.contiguous(), given.projection.T.contiguous()
    transposed = given._replace(weights=weights, projection=projection)
    _launch(lstm_forward_kernel, given, given.sums, *transposed[3:], *tape)


def launch_lstm_backward(given: Any, tape: Any, d: Any, dy: Tensor) -> None:
    saved = *tape[1:5], tape.normalized, tape.inverse_deviations
    _launch(lstm_backward_kernel, given, *given[3:9], *saved, *d, dy)
