"""A layer's weights in Numba: each row is measured and rounded while it is in the cache."""

import numba
import numpy as np
from numpy import float32, ndarray

from qat.kernels.cpu.scalars import rounded
from qat.kernels.cpu.threads import allocating, inner, serial, share, summing, threaded
from qat.numerics.scales import ACCUMULATOR_BUDGET, INT8_STEPS, WEIGHT_SCALE_FLOOR


@summing
def _max_abs_and_l1_norm(row: ndarray) -> tuple[float32, float32]:
    max_abs, l1_norm = np.int32(0), float32(0)
    for j in range(len(row)):
        magnitude = abs(row[j])
        max_abs, l1_norm = max(max_abs, float32(magnitude).view(np.int32)), l1_norm + magnitude
    return np.int32(max_abs).view(float32), l1_norm


@inner
def _scale(row: ndarray, gain: float32, bias: float32, limit: float32, folds: bool) -> float32:
    """As `WeightQuantizer.scales`. `bias` is divided by the input's scale."""
    max_abs, l1_norm = _max_abs_and_l1_norm(row)
    worst = (bias + float32(INT8_STEPS) * (l1_norm * gain)) / float32(ACCUMULATOR_BUDGET)
    scale = max(max_abs * gain / limit, worst, float32(WEIGHT_SCALE_FLOOR)) / gain
    return scale if not folds or scale <= float32(2) * max_abs else max_abs / limit


@serial
def fold(bias: ndarray, norm: tuple[ndarray, ...], eps: float) -> tuple[ndarray, ndarray]:
    """As `fold_terms`."""
    gains, shifts = np.empty_like(bias), np.empty_like(bias)
    for c in range(len(bias)):
        gains[c] = norm[2][c] * (float32(1) / np.sqrt(norm[1][c] + float32(eps)))
        shifts[c] = (bias[c] - norm[0][c]) * gains[c] + norm[3][c]
    return gains, shifts


@inner
def _transpose(source: ndarray, out: ndarray, columns: int) -> None:
    rows = len(source) // columns
    for column in range(columns):
        part = out[column * rows : (column + 1) * rows]
        for row in range(rows):
            part[row] = source[np.uint64(row * columns + column)]


@allocating
def _round_row(row: ndarray, out: ndarray, scale: float32, limit: float32, taps: int) -> None:
    plain = out if taps == 1 else np.empty_like(row)
    for j in range(len(row)):
        plain[j] = rounded(row[j], scale, -limit, limit)[0]
    if taps > 1:
        _transpose(plain, out, taps)


@threaded
def round_rows(
    threads: int,
    rows: ndarray,
    result: ndarray,
    scales: ndarray,
    gains: ndarray,
    shifts: ndarray,
    input_scale: float,
    limit: float,
    taps: int,
) -> None:
    """Finds the `scales` that are NaN. With `taps`, each row goes from [n, taps] to [taps, n]."""
    for thread in numba.prange(threads):
        start, stop = share(len(rows), threads, thread)
        for c in range(start, stop):
            if np.isnan(scales[c]):
                bias, folds = abs(shifts[c]) / float32(input_scale), len(gains) > 0
                gain = abs(gains[c]) if folds else float32(1)
                scales[c] = _scale(rows[c], gain, bias, float32(limit), folds)
            _round_row(rows[c], result[c], scales[c], float32(limit), taps)


@threaded
def transpose_rows(threads: int, rows: ndarray, result: ndarray, columns: int) -> None:
    for thread in numba.prange(threads):
        start, stop = share(len(rows), threads, thread)
        for c in range(start, stop):
            _transpose(rows[c], result[c], columns)
