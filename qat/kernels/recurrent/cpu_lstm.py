"""The LSTM in Numba. Loops are kept short and plain, so that each one vectorizes."""

import numba
import numpy as np
from numpy import float32, ndarray
from torch import Tensor

from qat.kernels.recurrent import cpu_math as m
from qat.kernels.recurrent.buffers import (
    ACTIVATION_LIMIT,
    CELL,
    HIDDEN,
    NORM_EPS,
    RECURRENT_LIMIT,
    UNPROJECTED,
    LstmGradients,
    LstmInputs,
    LstmTape,
)
from qat.kernels.recurrent.cpu_math import ONE, ZERO


def lstm_forward(given: LstmInputs, tape: LstmTape) -> None:
    tape.ys[0], tape.cells[0] = given.h, given.c
    inputs = m.arrays(given)
    panels = m.pack(inputs.weights, True), m.pack(inputs.projection, True)
    m.over_batch(_forward, _forward_in_parallel, given.sums, inputs, m.arrays(tape), *panels)


def lstm_backward(
    given: LstmInputs, tape: LstmTape, d: LstmGradients, dy: Tensor, dc: Tensor
) -> None:
    d.c[:] = dc if len(dc) else 0
    inputs = m.arrays(given)
    panels = m.pack(inputs.weights, False), m.pack(inputs.projection, False)
    buffers = inputs, m.arrays(tape), m.arrays(d), dy.numpy(force=True)
    m.over_batch(_backward, _backward_in_parallel, given.sums, *buffers, *panels)


@m.inner
def _gate(
    given: LstmInputs, tape: LstmTape, t: int, b: int, gate: int, u: ndarray, c: ndarray
) -> None:
    size = len(c)
    part = slice(gate * size, (gate + 1) * size)
    x, recurrent, out = given.sums[t, b][part], u[part], tape.gates[t, b][part]
    limit, recurrent_limit = given.limits[gate], given.limits[RECURRENT_LIMIT]
    for j in range(size):
        out[j] = m.saturate(x[j], limit) + m.saturate(recurrent[j], recurrent_limit)
    if len(given.peepholes) and gate != 2:
        peephole = given.peepholes[min(gate, 2)]
        for j in range(size):
            out[j] = m.saturate(out[j], limit) + peephole[j] * c[j]
    if len(given.norm):
        m.copy(tape.raw_sums[t, b][part], out)
        normalized, weight, bias = (
            tape.normalized[t, b][part],
            given.norm[0][part],
            given.norm[1][part],
        )
        for j in range(size):
            out[j] = m.saturate(out[j], limit)
        mean = m.total(out) / float32(size)
        for j in range(size):
            out[j] -= mean
        inverse = ONE / np.sqrt(m.dot(out, out) / float32(size) + float32(NORM_EPS))
        tape.inverse_deviations[t, b, gate] = inverse
        for j in range(size):
            normalized[j] = out[j] * inverse
            out[j] = normalized[j] * weight[j] + bias[j]
    # tanh(x) is 2 sigmoid(2x) - 1, so one loop serves all four gates.
    limit, gain = given.limits[ACTIVATION_LIMIT], float32(2 if gate == 2 else 1)
    for j in range(size):
        out[j] = gain * m.sigmoid(gain * m.saturate(out[j], limit)) + (ONE - gain)


@m.inner
def _step(given: LstmInputs, tape: LstmTape, t: int, b: int, u: ndarray) -> None:
    before, after, raw_c = tape.cells[t, b], tape.cells[t + 1, b], tape.raw_cells[t, b]
    size, gates, raw_y = len(before), tape.gates[t, b], tape.raw_ys[t, b]
    if not given.active[t, b]:
        m.copy(after, before)
        for unused in (gates, raw_c, raw_y):
            m.clear(unused)
        for optional in (tape.unprojected, tape.raw_sums, tape.normalized):
            if len(optional):
                m.clear(optional[t, b])
        return
    i, f, g, o = gates[:size], gates[size:], gates[2 * size :], gates[3 * size :]
    for gate in range(4):
        if gate == 3:
            for j in range(size):
                raw_c[j] = f[j] * before[j] + i[j] * g[j]
            m.round_into(after, raw_c, given.qparams[CELL])
        _gate(given, tape, t, b, gate, u, after if gate == 3 else before)
    out = tape.unprojected[t, b] if len(given.projection) else raw_y
    for j in range(size):
        out[j] = o[j] * m.tanh(after[j])
    if len(given.projection):
        m.round_into(out, out, given.qparams[UNPROJECTED])


@m.allocating
def _forward(
    start: int, stop: int, given: LstmInputs, tape: LstmTape, weights: ndarray, projection: ndarray
) -> None:
    u, projected = m.room_for(stop - start, weights), m.room_for(stop - start, projection)
    _forward_rows(start, stop, given, tape, weights, projection, u, projected)


@m.inner
def _forward_rows(
    start: int,
    stop: int,
    given: LstmInputs,
    tape: LstmTape,
    weights: ndarray,
    projection: ndarray,
    u: ndarray,
    projected: ndarray,
) -> None:
    for t in range(len(given.sums)):
        m.multiply(u, tape.ys[t][start:stop], weights, False)
        for b in range(start, stop):
            _step(given, tape, t, b, u[b - start])
        if len(given.projection):
            m.multiply(projected, tape.unprojected[t][start:stop], projection, False)
        for b in range(start, stop):
            if len(given.projection):
                m.copy(tape.raw_ys[t, b], projected[b - start])
            if given.active[t, b]:
                m.round_into(tape.ys[t + 1, b], tape.raw_ys[t, b], given.qparams[HIDDEN])
            else:
                m.copy(tape.ys[t + 1, b], tape.ys[t, b])


@m.parallel
def _forward_in_parallel(
    threads: int, given: LstmInputs, tape: LstmTape, weights: ndarray, projection: ndarray
) -> None:
    for thread in numba.prange(threads):
        start, stop = m.share(len(given.h), threads, thread)
        _forward(start, stop, given, tape, weights, projection)


@m.inner
def _gate_backward(
    given: LstmInputs, tape: LstmTape, d: LstmGradients, t: int, b: int, gate: int
) -> None:
    """From the gradient of an activation's argument to those of the gate's sum and the cell."""
    dc = d.c[b]
    size = len(dc)
    part = slice(gate * size, (gate + 1) * size)
    out = d.sums[t, b][part]
    if len(given.norm):
        m.copy(d.norm_outputs[t, b][part], out)
        normalized, weight = tape.normalized[t, b][part], given.norm[0][part]
        for j in range(size):
            out[j] *= weight[j]
        mean, slope = m.total(out) / float32(size), m.dot(out, normalized) / float32(size)
        inverse = tape.inverse_deviations[t, b, gate]
        for j in range(size):
            out[j] = (out[j] - mean - normalized[j] * slope) * inverse
    if len(given.peepholes) and gate != 2:
        peephole = given.peepholes[min(gate, 2)]
        for j in range(size):
            dc[j] += out[j] * peephole[j]


@m.inner
def _step_backward(
    given: LstmInputs, tape: LstmTape, d: LstmGradients, t: int, b: int, dm: ndarray
) -> None:
    gates, out, dc = tape.gates[t, b], d.sums[t, b], d.c[b]
    if not given.active[t, b]:
        m.clear(out)
        if len(given.norm):
            m.clear(d.norm_outputs[t, b])
        return
    size, before, after, raw_c = (
        len(dc),
        tape.cells[t, b],
        tape.cells[t + 1, b],
        tape.raw_cells[t, b],
    )
    i, f, g, o = gates[:size], gates[size:], gates[2 * size :], gates[3 * size :]
    di, df, dg, do = out[:size], out[size:], out[2 * size :], out[3 * size :]
    low, high = given.qparams[CELL, 1], given.qparams[CELL, 2]
    for j in range(size):
        squashed, through = m.tanh(after[j]), dm[j] * o[j]
        do[j] = through * squashed * (ONE - o[j])
        dc[j] += through * (ONE - squashed * squashed)
    for gate in range(3, -1, -1):
        if gate == 2:
            for j in range(size):
                dc[j] = ZERO if (raw_c[j] < low) | (raw_c[j] > high) else dc[j]
            for j in range(size):
                di[j] = dc[j] * g[j] * i[j] * (ONE - i[j])
            for j in range(size):
                dg[j] = dc[j] * i[j] * (ONE - g[j] * g[j])
            for j in range(size):
                dc[j] *= f[j]
                df[j] = dc[j] * before[j] * (ONE - f[j])
        if len(given.norm) or len(given.peepholes):
            _gate_backward(given, tape, d, t, b, gate)


@m.allocating
def _backward(
    start: int,
    stop: int,
    given: LstmInputs,
    tape: LstmTape,
    d: LstmGradients,
    dy: ndarray,
    weights: ndarray,
    projection: ndarray,
) -> None:
    dh, dm = m.room_for(stop - start, weights), m.room_for(stop - start, projection)
    _backward_rows(start, stop, given, tape, d, dy, weights, projection, dh, dm)


@m.inner
def _backward_rows(
    start: int,
    stop: int,
    given: LstmInputs,
    tape: LstmTape,
    d: LstmGradients,
    dy: ndarray,
    weights: ndarray,
    projection: ndarray,
    dh: ndarray,
    dm: ndarray,
) -> None:
    low, high = given.qparams[HIDDEN, 1], given.qparams[HIDDEN, 2]
    for t in range(len(dy) - 1, -1, -1):
        for b in range(start, stop):
            carried, raw, incoming = dh[b - start], tape.raw_ys[t, b], dy[t, b]
            out = d.raw_ys[t, b] if len(given.projection) else dm[b - start]
            active = given.active[t, b] != 0
            for j in range(len(raw)):
                total = carried[j] + incoming[j]
                out[j] = ZERO if (raw[j] < low) | (raw[j] > high) | (not active) else total
                carried[j] = ZERO if active else total
        if len(given.projection):
            m.multiply(dm, d.raw_ys[t][start:stop], projection, False)
        for b in range(start, stop):
            _step_backward(given, tape, d, t, b, dm[b - start])
        m.multiply(dh, d.sums[t][start:stop], weights, True)
    for b in range(start, stop):
        m.copy(d.h[b], dh[b - start])


@m.parallel
def _backward_in_parallel(
    threads: int,
    given: LstmInputs,
    tape: LstmTape,
    d: LstmGradients,
    dy: ndarray,
    weights: ndarray,
    projection: ndarray,
) -> None:
    for thread in numba.prange(threads):
        start, stop = m.share(len(given.h), threads, thread)
        _backward(start, stop, given, tape, d, dy, weights, projection)
