"""The steps of the plain integer LSTM and GRU in Numba. The executor is their reference.

Products are summed in int32, which bounds the number of units.
"""

import numba
import numpy as np
from numpy import int16, int32, ndarray

from qat.kernels.cpu.integer import in_32_bits, round_twice
from qat.kernels.cpu.products import ROWS, WIDTH, multiply
from qat.kernels.cpu.threads import allocating, inner, serial, share, threaded


@inner
def _saturated(x: int) -> int32:
    return min(max(int32(x), int32(-32768)), int32(32767))


@inner
def _shifted(x: int, bits: int, twice: bool) -> int32:
    """`x / 2**bits`, as a shift with ties away from zero or as the runtime's product."""
    x, bits = (x + 1) >> 1 if twice else x, bits - twice
    return int32((x + (1 << (bits - 1)) - (x < 0)) >> bits)


@inner
def _look_up(values: ndarray, table: ndarray) -> None:
    for j in range(len(values)):
        values[j] = table[np.uint16(values[j] + 32768)]


@allocating
def _room_for(count: int, panels: ndarray) -> tuple[ndarray, ndarray]:
    """For the levels of so many states, and for their products."""
    rows = -(-count // ROWS) * ROWS
    return np.zeros((rows, 2 * panels.shape[1]), int16), np.empty(rows * len(panels) * WIDTH, int32)


@serial
def _lstm_rows(
    start: int, stop: int, buffers: tuple[ndarray, ...], numbers: tuple[int, ...]
) -> None:
    sums, ys, cells, panels, terms, output_terms, tables = buffers
    zero, max_abs, clip, cell_bits, rounds_twice = numbers
    size, rows, output_rows = cells.shape[1], in_32_bits(terms), in_32_bits(output_terms)
    h, u = _room_for(stop - start, panels)
    gates, twice = np.empty(4 * size, int32), rounds_twice != 0
    i, f, g, o = gates[:size], gates[size:], gates[2 * size :], gates[3 * size :]
    for t in range(len(sums)):
        for b in range(start, stop):
            levels, raw = h[b - start], ys[t, b]
            for j in range(size):
                levels[j] = raw[j] - zero
        multiply(u, h, stop - start, panels, 4 * size)
        for b in range(start, stop):
            x, c = sums[t, b], cells[b]
            own = u[(b - start) * 4 * size :][: 4 * size]
            round_twice(own, gates, rows, int32(0), int32(-max_abs), int32(max_abs - 1))
            for j in range(4 * size):
                gates[j] = _saturated(gates[j] + x[j])
            for gate in range(4):
                _look_up(gates[gate * size : (gate + 1) * size], tables[int(gate == 2)])
            for j in range(size):
                kept = _shifted(f[j] * c[j], 15, twice)
                total = _saturated(kept + _shifted(i[j] * g[j], 30 - cell_bits, twice))
                i[j] = c[j] = min(max(total, -clip), clip)
            _look_up(i, tables[2])
            for j in range(size):
                i[j] *= o[j]
            round_twice(i, ys[t + 1, b], output_rows, int32(zero), int32(-128), int32(127))


@threaded
def lstm(threads: int, buffers: tuple[ndarray, ...], numbers: tuple[int, ...]) -> None:
    for thread in numba.prange(threads):
        start, stop = share(len(buffers[2]), threads, thread, ROWS)
        _lstm_rows(start, stop, buffers, numbers)


@serial
def _gru_rows(
    start: int,
    stop: int,
    sums: ndarray,
    ys: ndarray,
    panels: ndarray,
    terms: ndarray,
    tables: ndarray,
) -> None:
    count, size = stop - start, ys.shape[2]
    states, u = _room_for(count, panels)
    gates, bias, shifts = np.empty(3 * size, int32), terms[0], 15 - terms[2]
    shorts = np.minimum((terms[1] + 2**15) >> 16, 2**15 - 1)
    r, z, n = gates[:size], gates[size:], gates[2 * size :]
    for t in range(len(sums)):
        for b in range(count):
            levels, h = states[b], ys[t, start + b]
            for j in range(size):
                levels[j] = h[j]
        multiply(u, states, count, panels, 3 * size)
        for b in range(count):
            x, h, out = sums[t, start + b], ys[t, start + b], ys[t + 1, start + b]
            own = u[b * 3 * size :]
            for j in range(3 * size):
                total = own[j] + bias[j]
                gates[j] = _saturated((total * shorts[j] + (1 << (shifts[j] - 1))) >> shifts[j])
            for j in range(2 * size):
                gates[j] = _saturated(gates[j] + x[j])
            _look_up(gates[: 2 * size], tables[0])
            for j in range(size):
                n[j] = _saturated(x[2 * size + j] + _saturated(_shifted(r[j] * n[j], 15, True)))
            _look_up(n, tables[1])
            for j in range(size):
                admitted = _saturated(n[j] - _shifted(z[j] * n[j], 15, True))
                out[j] = _saturated(admitted + _shifted(z[j] * h[j], 15, True))


@threaded
def gru(
    threads: int, sums: ndarray, ys: ndarray, panels: ndarray, terms: ndarray, tables: ndarray
) -> None:
    for thread in numba.prange(threads):
        start, stop = share(ys.shape[1], threads, thread, ROWS)
        _gru_rows(start, stop, sums, ys, panels, terms, tables)
