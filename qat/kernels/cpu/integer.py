"""The Numba back end of `kernels/integer.py`, over flat arrays."""

import numba
import numpy as np
from numpy import float32, int32, int64, ndarray

from qat.kernels.cpu.scalars import clamp, nearest, repeated, shift_right_32
from qat.kernels.cpu.threads import inner, serial, share, threaded


@serial
def in_32_bits(terms: ndarray) -> ndarray:
    """Rows of bias, mantissa, the factor of the left shift, the right shift and its mask."""
    rows = np.empty((5, terms.shape[1]), int32)
    for j in range(terms.shape[1]):
        left, right = max(terms[2, j], 0), max(-terms[2, j], 0)
        rows[0, j], rows[1, j], rows[2, j] = terms[0, j], terms[1, j], 1 << min(left, 32)
        rows[3, j], rows[4, j] = right, (1 << right) - 1
    return rows


@inner
def round_twice(
    sums: ndarray, out: ndarray, rows: ndarray, zero: int32, low: int32, high: int32
) -> None:
    # The casts and masks let the compiler keep all but the product in 32-bit lanes.
    bias, mantissas, factors, shifts, masks = rows[0], rows[1], rows[2], rows[3], rows[4]
    lowest, highest = int32(low - zero), int32(high - zero)
    for j in range(len(sums)):
        total, mask = int32(int32(int32(sums[j]) + bias[j]) * factors[j]), masks[j]
        x = int32((int64(total) * int64(mantissas[j]) + 2**30) >> 31)
        is_over_half = int32(x & mask) > int32(int32(mask >> 1) + (x < 0))
        level = int32(shift_right_32(x, shifts[j]) + is_over_half)
        out[j] = int32(min(max(level, lowest), highest) + zero)


@inner
def rescale_row(
    sums: ndarray,
    out: ndarray,
    multipliers: ndarray,
    terms: ndarray,
    rounding: int,
    gain: int,
    zero: int,
    low: int,
    high: int,
) -> None:
    """`gain` is a factor on sums that are rounded as 64-bit ones."""
    bias, mantissas, exponents = terms[0], terms[1], terms[2]
    if rounding == 1:
        for j in range(len(sums)):
            short, shift = min((mantissas[j] + 2**15) >> 16, 2**15 - 1), 15 - exponents[j]
            level = int32(((int64(sums[j]) * gain + bias[j]) * short + (1 << (shift - 1))) >> shift)
            out[j] = clamp(level + zero, low, high)
    elif rounding == 2:
        for j in range(len(sums)):
            real = (np.float64(sums[j]) + bias[j]) * multipliers[j]
            real = np.trunc(real + np.copysign(0.49999999999999994, real)) + zero
            out[j] = int32(clamp(real, np.float64(low), np.float64(high)))
    else:
        for j in range(len(sums)):
            single = np.rint(float32(int32(int32(sums[j]) + bias[j])) * float32(multipliers[j]))
            out[j] = int32(clamp(single + float32(zero), float32(low), float32(high)))


@threaded
def rescale(
    threads: int,
    sums: ndarray,
    result: ndarray,
    multipliers: ndarray,
    terms: ndarray,
    rounding: int,
    zero: int,
    low: int,
    high: int,
) -> None:
    wide, reals = repeated(terms), repeated(multipliers.reshape(1, -1))[0]
    rows = in_32_bits(wide)
    for thread in numba.prange(threads):
        first, stop = share(len(sums), threads, thread, len(reals))
        for start in range(first, stop, len(reals)):
            end = min(start + len(reals), stop)
            part, out = sums[start:end], result[start:end]
            if rounding == 0:
                round_twice(part, out, rows, int32(zero), int32(low), int32(high))
            else:
                rescale_row(part, out, reals, wide, rounding, int64(1), zero, low, high)


@inner
def _quantize_run(
    x: ndarray, out: ndarray, scale: float32, zero: int, low: int, high: int
) -> int32:
    faults, lowest, highest = int32(0), float32(low - zero), float32(high - zero)
    for j in range(len(x)):
        faults = int32(faults | (not abs(x[j]) < float32(np.inf)))
        out[j] = int32(clamp(nearest(x[j] / scale), lowest, highest) + float32(zero))
    return faults


@threaded
def quantize(
    threads: int, x: ndarray, result: ndarray, scale: float, zero: int, low: int, high: int
) -> int:
    """Returns zero if all of `x` is finite."""
    faults = 0
    for thread in numba.prange(threads):
        start, stop = share(len(x), threads, thread)
        faults += _quantize_run(x[start:stop], result[start:stop], float32(scale), zero, low, high)
    return faults


@inner
def dequantize_run(x: ndarray, out: ndarray, scale: float32, zero: float32) -> None:
    for j in range(len(x)):
        out[j] = (float32(x[j]) - zero) * scale


@threaded
def dequantize(threads: int, x: ndarray, result: ndarray, scale: float, zero: int) -> None:
    for thread in numba.prange(threads):
        start, stop = share(len(x), threads, thread)
        dequantize_run(x[start:stop], result[start:stop], float32(scale), float32(zero))


@inner
def _look_up_run(
    table: ndarray, first: ndarray, second: ndarray, out: ndarray, factor: int, origin: int
) -> None:
    for j in range(len(out)):
        out[j] = table[np.uint64(first[j] * factor + second[j] + origin)]


@threaded
def look_up(
    threads: int,
    table: ndarray,
    first: ndarray,
    second: ndarray,
    result: ndarray,
    factor: int,
    origin: int,
) -> None:
    for thread in numba.prange(threads):
        start, stop = share(len(result), threads, thread)
        parts = first[start:stop], second[start:stop], result[start:stop]
        _look_up_run(table, parts[0], parts[1], parts[2], factor, origin)
