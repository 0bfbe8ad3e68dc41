"""Batch norm in Numba, over flat arrays whose channels come last."""

import numba
import numpy as np
from numpy import float32, int32, ndarray

from qat.kernels.cpu.scalars import clamp, finite_range, no_ranks, repeated, rounded, to_rank
from qat.kernels.cpu.threads import allocating, inner, serial, share, threaded

GAIN, SHIFT, MEAN, INVERSE = range(4)  # the rows of a norm's terms
_FLUSH = 32  # rows that are summed in float32 before they go into a float64


@allocating
def _zeros(threads: int, width: int) -> ndarray:
    return np.zeros((threads, 2, width))


@allocating
def _by_channel(sums: ndarray, channels: int) -> ndarray:
    totals = np.zeros((2, channels))
    for thread in range(len(sums)):
        for row in range(2):
            for start in range(0, sums.shape[2], channels):
                for channel in range(channels):
                    totals[row, channel] += sums[thread, row, start + channel]
    return totals


@inner
def _flush(partial: ndarray, sums: ndarray) -> None:
    for row in range(2):
        for j in range(sums.shape[1]):
            sums[row, j] += partial[row, j]
            partial[row, j] = 0


@allocating
def _add_moments(x: ndarray, origin: ndarray, sums: ndarray) -> None:
    partial, width = np.zeros(sums.shape, float32), len(origin)
    first, second = partial[0], partial[1]
    for number, start in enumerate(range(0, len(x), width)):
        row = x[start : start + width]
        for j in range(len(row)):
            value = row[j] - origin[j]
            first[j] += value
            second[j] += value * value
        if number % _FLUSH == 0 or start + width >= len(x):
            _flush(partial, sums)


@threaded
def moments(threads: int, x: ndarray, origin: ndarray) -> ndarray:
    """Sums of the distances from the [1, channels] `origin`, and of their squares."""
    wide = repeated(origin)[0]
    sums = _zeros(threads, len(wide))
    for thread in numba.prange(threads):
        start, stop = share(len(x), threads, thread, len(wide))
        _add_moments(x[start:stop], wide, sums[thread])
    return _by_channel(sums, origin.shape[1])


@serial
def terms_from(
    sums: ndarray,
    origin: ndarray,
    count: int,
    running_mean: ndarray,
    running_variance: ndarray,
    weight: ndarray,
    bias: ndarray,
    momentum: float,
    eps: float,
) -> ndarray:
    """Also moves the running statistics. With a `count` of zero, it uses them instead."""
    terms = np.empty((4, len(weight)), float32)
    for c in range(len(weight)):
        mean, variance = np.float64(running_mean[c]), np.float64(running_variance[c])
        if count:
            offset = sums[0, c] / count
            own, spread = origin[0, c] + offset, abs(sums[1, c] / count - offset * offset)
            if momentum and np.isfinite(own + spread):  # one bad batch must not ruin them
                running_mean[c] = mean + momentum * (own - mean)
                unbiased = spread * count / (count - 1)
                running_variance[c] = variance + momentum * (unbiased - variance)
            mean, variance = own, spread
        inverse = 1 / np.sqrt(variance + eps)
        terms[GAIN, c], terms[SHIFT, c] = weight[c] * inverse, bias[c] - mean * weight[c] * inverse
        terms[MEAN, c], terms[INVERSE, c] = mean, inverse
    return terms


@inner
def _round_rows(
    x: ndarray, result: ndarray, terms: ndarray, qparams: ndarray, low: float32, high: float32
) -> tuple[int32, int32]:
    gain, shift, scale, lowest, highest = (
        terms[GAIN],
        terms[SHIFT],
        qparams[0],
        qparams[1],
        qparams[2],
    )
    least, greatest = int32(2**31 - 1), int32(-(2**31))
    for start in range(0, len(x), len(gain)):
        row, out = x[start : start + len(gain)], result[start : start + len(gain)]
        for j in range(len(row)):
            clamped = clamp(row[j] * gain[j] + shift[j], low, high)
            out[j] = rounded(clamped, scale, lowest, highest)[0]
            rank = to_rank(clamped)
            least, greatest = min(least, rank), max(greatest, rank)
    return least, greatest


@threaded
def forward(
    threads: int,
    x: ndarray,
    result: ndarray,
    terms: ndarray,
    qparams: ndarray,
    low: float,
    high: float,
) -> ndarray:
    wide, ranks = repeated(terms), no_ranks(threads, 1)
    for thread in numba.prange(threads):
        start, stop = share(len(x), threads, thread, wide.shape[1])
        arrays = x[start:stop], result[start:stop], wide, qparams
        ranks[thread, 0, 0], ranks[thread, 0, 1] = _round_rows(*arrays, float32(low), float32(high))
    return finite_range(ranks)


@allocating
def _mask_rows(
    gradient: ndarray,
    x: ndarray,
    result: ndarray,
    terms: ndarray,
    sums: ndarray,
    low: float32,
    high: float32,
) -> None:
    gain, shift, mean, width = terms[GAIN], terms[SHIFT], terms[MEAN], terms.shape[1]
    partial = np.zeros(sums.shape, float32)
    first, second = partial[0], partial[1]
    for number, start in enumerate(range(0, len(x), width)):
        part = slice(start, start + width)
        row, upstream, out = x[part], gradient[part], result[part]
        for j in range(len(row)):
            value, passed = row[j] * gain[j] + shift[j], upstream[j]
            out[j] = passed if (value > low) & (value < high) else float32(0)
        for j in range(len(row)):
            first[j] += out[j]
            second[j] += out[j] * (row[j] - mean[j])
            out[j] *= gain[j]
        if number % _FLUSH == 0 or start + width >= len(x):
            _flush(partial, sums)


@allocating
def _gradients(totals: ndarray, terms: ndarray, count: int) -> ndarray:
    """Rows for the bias and the weight, then the line that the statistics take from each input."""
    rows = np.empty((5, terms.shape[1]), float32)
    for c in range(terms.shape[1]):
        gain, inverse = terms[GAIN, c], terms[INVERSE, c]
        rows[0, c], rows[1, c] = totals[0, c], totals[1, c] * inverse
        rows[2, c], rows[3, c] = totals[0, c] * gain / count, rows[1, c] * inverse * gain / count
        rows[4, c] = terms[MEAN, c]
    return rows


@inner
def _subtract_line(x: ndarray, result: ndarray, rows: ndarray) -> None:
    height, slope, mean = rows[2], rows[3], rows[4]
    for start in range(0, len(x), len(mean)):
        row, out = x[start : start + len(mean)], result[start : start + len(mean)]
        for j in range(len(row)):
            out[j] -= height[j] + slope[j] * (row[j] - mean[j])


@threaded
def backward(
    threads: int,
    gradient: ndarray,
    x: ndarray,
    result: ndarray,
    terms: ndarray,
    low: float,
    high: float,
    training: bool,
) -> ndarray:
    """The gradient passes where the normalized value lies between `low` and `high`."""
    wide, channels = repeated(terms), terms.shape[1]
    sums = _zeros(threads, wide.shape[1])
    for thread in numba.prange(threads):
        start, stop = share(len(x), threads, thread, wide.shape[1])
        arrays = gradient[start:stop], x[start:stop], result[start:stop], wide, sums[thread]
        _mask_rows(*arrays, float32(low), float32(high))
    rows = _gradients(_by_channel(sums, channels), terms, len(x) // channels)
    line = repeated(rows)
    for thread in numba.prange(threads if training else 0):
        start, stop = share(len(x), threads, thread, wide.shape[1])
        _subtract_line(x[start:stop], result[start:stop], line)
    return rows
