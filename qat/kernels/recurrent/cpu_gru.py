"""The GRU in Numba. `gating` holds the reset and update weights, and `candidate` the rest."""

import numba
from numpy import float32, ndarray
from torch import Tensor

from qat.kernels.recurrent import cpu_math as m
from qat.kernels.recurrent.buffers import HIDDEN, GruGradients, GruInputs, GruTape
from qat.kernels.recurrent.cpu_math import HALF, ONE, ZERO
from qat.torch_compat.fsdp import to_numpy

Pair = tuple[ndarray, ndarray]  # for the gating weights and the candidate's


def gru_forward(given: GruInputs, tape: GruTape, *flags: bool) -> None:
    tape.ys[0] = given.h
    arguments = m.arrays(given), m.arrays(tape), *_panels(given, True), *flags
    m.over_batch(_forward, _forward_in_parallel, given.sums, *arguments)


def gru_backward(
    given: GruInputs, tape: GruTape, d: GruGradients, dy: Tensor, *flags: bool
) -> None:
    buffers = m.arrays(given), m.arrays(tape), m.arrays(d), dy.numpy(force=True)
    arguments = *buffers, *_panels(given, False), *flags
    m.over_batch(_backward, _backward_in_parallel, given.sums, *arguments)


def _panels(given: GruInputs, transposed: bool) -> list[ndarray]:
    parts = given.weights.split(2 * given.h.shape[1])
    return [m.pack(to_numpy(part), transposed) for part in parts]


@m.inner
def _gate(given: GruInputs, tape: GruTape, t: int, b: int, u: ndarray, hard: bool) -> None:
    x, out, bias, limit = given.sums[t, b], tape.gates[t, b], given.bias, given.limits[0]
    count = 2 * given.h.shape[1]
    for j in range(count):
        out[j] = m.saturate(m.saturate(x[j], limit) + m.saturate(u[j] + bias[j], limit), limit)
    if hard:
        for j in range(count):
            out[j] = m.clamp(out[j] * float32(1 / 6) + HALF, ZERO, ONE)
    else:
        for j in range(count):
            out[j] = m.sigmoid(out[j])


@m.inner
def _update(given: GruInputs, tape: GruTape, t: int, b: int, u: ndarray, reset_after: bool) -> None:
    before, after, gates, partial = (
        tape.ys[t, b],
        tape.ys[t + 1, b],
        tape.gates[t, b],
        tape.partial[t, b],
    )
    size, limit = len(before), given.limits[0]
    if not given.active[t, b]:
        m.copy(after, before)
        m.clear(gates)
        m.clear(partial)
        return
    r, z, n = gates[:size], gates[size:], gates[2 * size :]
    x, bias = given.sums[t, b][2 * size :], given.bias[2 * size :]
    for j in range(size):
        n[j] = m.saturate(u[j] + bias[j], limit)
    if reset_after:
        for j in range(size):
            partial[j] = n[j]
            n[j] *= r[j]
    for j in range(size):
        n[j] = m.tanh(m.saturate(m.saturate(x[j], limit) + n[j], limit))
    for j in range(size):
        u[j] = n[j] + z[j] * (before[j] - n[j])
    m.round_into(after, u, given.qparams[HIDDEN])


@m.inner
def _forward_rows(
    start: int,
    stop: int,
    given: GruInputs,
    tape: GruTape,
    weights: Pair,
    u: Pair,
    reset_after: bool,
    hard: bool,
) -> None:
    for t in range(len(given.sums)):
        m.multiply(u[0], tape.ys[t][start:stop], weights[0], False)
        for b in range(start, stop):
            _gate(given, tape, t, b, u[0][b - start], hard)
            if not reset_after:
                partial, r, h = tape.partial[t, b], tape.gates[t, b], tape.ys[t, b]
                for j in range(len(h)):
                    partial[j] = r[j] * h[j]
        source = tape.ys if reset_after else tape.partial
        m.multiply(u[1], source[t][start:stop], weights[1], False)
        for b in range(start, stop):
            _update(given, tape, t, b, u[1][b - start], reset_after)


@m.allocating
def _forward(
    start: int,
    stop: int,
    given: GruInputs,
    tape: GruTape,
    gating: ndarray,
    candidate: ndarray,
    reset_after: bool,
    hard: bool,
) -> None:
    u = m.room_for(stop - start, gating), m.room_for(stop - start, candidate)
    _forward_rows(start, stop, given, tape, (gating, candidate), u, reset_after, hard)


@m.parallel
def _forward_in_parallel(
    threads: int,
    given: GruInputs,
    tape: GruTape,
    gating: ndarray,
    candidate: ndarray,
    reset_after: bool,
    hard: bool,
) -> None:
    for thread in numba.prange(threads):
        start, stop = m.share(len(given.h), threads, thread)
        _forward(start, stop, given, tape, gating, candidate, reset_after, hard)


@m.inner
def _slope(value: float32, hard: bool) -> float32:
    """A gate's derivative, from its value."""
    straight = float32(1 / 6) if (value > 0) & (value < 1) else ZERO
    return straight if hard else value * (ONE - value)


@m.inner
def _backward_rows(
    start: int,
    stop: int,
    given: GruInputs,
    tape: GruTape,
    d: GruGradients,
    dy: ndarray,
    weights: Pair,
    rooms: Pair,
    reset_after: bool,
    hard: bool,
) -> None:
    size, (dh, back) = dy.shape[2], rooms
    for t in range(len(dy) - 1, -1, -1):
        for b in range(start, stop):
            gates, out, du, carried = (
                tape.gates[t, b],
                d.sums[t, b],
                d.candidate[t, b],
                dh[b - start],
            )
            r, z, n, dz, dn = (
                gates[:size],
                gates[size:],
                gates[2 * size :],
                out[size:],
                out[2 * size :],
            )
            h, incoming = tape.ys[t, b], dy[t, b]
            for j in range(size):
                carried[j] += incoming[j]
            if not given.active[t, b]:
                m.clear(out)
                m.clear(du)
                continue
            for j in range(size):
                dz[j] = carried[j] * (h[j] - n[j]) * _slope(z[j], hard)
            for j in range(size):
                dn[j] = carried[j] * (ONE - z[j]) * (ONE - n[j] * n[j])
                carried[j] *= z[j]
            for j in range(size):
                du[j] = dn[j] * r[j] if reset_after else dn[j]
        m.multiply(back, d.candidate[t][start:stop], weights[1], False)
        for b in range(start, stop):
            r, dr, carried, returned = (
                tape.gates[t, b],
                d.sums[t, b],
                dh[b - start],
                back[b - start],
            )
            first = dr[2 * size :] if reset_after else returned
            second = tape.partial[t, b] if reset_after else tape.ys[t, b]
            for j in range(size):
                dr[j] = first[j] * second[j] * _slope(r[j], hard)
            for j in range(size):
                carried[j] += returned[j] if reset_after else returned[j] * r[j]
        m.multiply(dh, d.sums[t][start:stop], weights[0], True)
    for b in range(start, stop):
        m.copy(d.h[b], dh[b - start])


@m.allocating
def _backward(
    start: int,
    stop: int,
    given: GruInputs,
    tape: GruTape,
    d: GruGradients,
    dy: ndarray,
    gating: ndarray,
    candidate: ndarray,
    reset_after: bool,
    hard: bool,
) -> None:
    rooms = m.room_for(stop - start, gating), m.room_for(stop - start, candidate)
    _backward_rows(start, stop, given, tape, d, dy, (gating, candidate), rooms, reset_after, hard)


@m.parallel
def _backward_in_parallel(
    threads: int,
    given: GruInputs,
    tape: GruTape,
    d: GruGradients,
    dy: ndarray,
    gating: ndarray,
    candidate: ndarray,
    reset_after: bool,
    hard: bool,
) -> None:
    for thread in numba.prange(threads):
        start, stop = m.share(len(given.h), threads, thread)
        _backward(start, stop, given, tape, d, dy, gating, candidate, reset_after, hard)
