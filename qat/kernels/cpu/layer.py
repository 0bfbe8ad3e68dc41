"""The Numba back end of `kernels/layer.py`: a few pixels at a time go from levels to results."""

from typing import NamedTuple

import numba
import numpy as np
from numpy import float32, int16, int32, int64, ndarray, uint64

from qat.kernels.cpu.integer import dequantize_run, rescale_row, round_twice
from qat.kernels.cpu.products import ROWS, WIDTH, copy_run, multiply, pack, sum_taps
from qat.kernels.cpu.threads import allocating, inner, share, threaded

LEAST_DEPTHWISE = WIDTH  # channels
_PIXELS = 8 * ROWS
_LEAST_RUN = 512  # sums that are rescaled by one loop


class Constants(NamedTuple):
    weights: ndarray  # panels, or [1, taps, channels] for a depthwise layer
    multipliers: ndarray  # these and the terms are repeated to fill a run
    terms: ndarray
    narrow_terms: ndarray


def constants(ohwi: ndarray, is_depthwise: bool, multipliers: ndarray, terms: ndarray) -> Constants:
    """`terms` are rows of bias, mantissa and exponent."""
    rows = ohwi.reshape(len(ohwi), -1)
    weights = np.ascontiguousarray(rows.T[None], int16) if is_depthwise else pack(rows)
    times = -(-_LEAST_RUN // len(rows)) * len(rows) // len(multipliers)
    bias, mantissas, exponents = terms = np.tile(terms, times)
    left, right = exponents.clip(0, 32), (-exponents).clip(0)
    narrow = np.stack([bias, mantissas, 1 << left, right, (1 << right) - 1]).astype(int32)
    return Constants(weights, np.tile(multipliers, times), terms, narrow)


@inner
def _pair(row: ndarray) -> tuple[int, int]:
    return row[0], row[1]


@inner
def _sum_pixels(
    sums: ndarray,
    windows: ndarray,
    taps: ndarray,
    start: int,
    count: int,
    levels: ndarray,
    weights: ndarray,
    geometry: ndarray,
) -> None:
    """All in one function, since a call for each pixel would cost as much as its arithmetic."""
    sizes, (height, width), kernel = _pair(geometry[0]), _pair(geometry[1]), _pair(geometry[2])
    padding, strides, dilations = _pair(geometry[3]), _pair(geometry[4]), _pair(geometry[5])
    steps, (image_step, channel_step) = _pair(geometry[6]), _pair(geometry[7])
    inputs, outputs = _pair(geometry[8])
    image, y, x = start // (height * width), start // width % height, start % width
    are_adjacent = inputs > 0 and channel_step == 1 and steps[1] * dilations[1] == inputs
    for pixel in range(count):
        top, left = y * strides[0] - padding[0], x * strides[1] - padding[1]
        first, stop = 0, kernel[1]  # the columns of taps that are not padding
        while first < stop and left + first * dilations[1] < 0:
            first += 1
        while first < stop and left + (stop - 1) * dilations[1] >= sizes[1]:
            stop -= 1
        is_inside = top >= 0 and top + (kernel[0] - 1) * dilations[0] < sizes[0]
        if not (is_inside and stop - first == kernel[1]):
            for k in range(windows.shape[1]):
                windows[pixel, k] = 0
        found, at_once = 0, max(1, stop - first) if are_adjacent else 1
        for i in range(kernel[0]):
            row, j = top + i * dilations[0], first
            while j < stop and 0 <= row < sizes[0]:
                source = image * image_step + row * steps[0] + (left + j * dilations[1]) * steps[1]
                tap = i * kernel[1] + j
                if not inputs:
                    taps[uint64(found), 0], taps[uint64(found), 1] = source, tap * outputs
                    found += 1
                elif channel_step == 1:
                    target = pixel * windows.shape[1] + tap * inputs
                    copy_run(windows, target, levels, source, at_once * inputs)
                else:
                    for c in range(inputs):
                        windows[pixel, tap * inputs + c] = levels[uint64(source + c * channel_step)]
                j += at_once
        for c in range(0, 0 if inputs else outputs, WIDTH):  # the last may overlap the one before
            sum_taps(sums, pixel * outputs, levels, weights, taps, found, min(c, outputs - WIDTH))
        x += 1
        if x == width:
            x, y = 0, y + 1
            if y == height:
                y, image = 0, image + 1
    if inputs:
        multiply(sums, windows, count, weights, outputs)


@inner
def _finish(
    sums: ndarray,
    out: ndarray,
    room: ndarray,
    given: Constants,
    numbers: tuple[int, ...],
    scale: float,
) -> None:
    rounding, gain, low, high, zero = numbers
    for start in range(0, len(out), len(room)):
        end = min(start + len(room), len(out))
        part, levels = sums[start:end], room[: end - start]
        if rounding == 0:
            round_twice(part, levels, given.narrow_terms, int32(0), int32(low), int32(high))
        else:
            rescale_row(
                part, levels, given.multipliers, given.terms, rounding, gain, int64(0), low, high
            )
        dequantize_run(levels, out[start:end], float32(scale), float32(-zero))


@allocating
def _run_pixels(
    first: int,
    stop: int,
    levels: ndarray,
    result: ndarray,
    geometry: ndarray,
    given: Constants,
    numbers: tuple[int, ...],
    scale: float,
) -> None:
    is_depthwise, outputs, weights = geometry[8, 0] == 0, geometry[8, 1], given.weights
    taps = np.empty((geometry[2, 0] * geometry[2, 1], 2), int64)
    windows = np.zeros((_PIXELS, 0 if is_depthwise else 2 * weights.shape[1]), int16)
    sums, room = np.empty(_PIXELS * outputs + WIDTH, int32), np.empty(len(given.multipliers), int32)
    for start in range(first, stop, _PIXELS):
        count = min(_PIXELS, stop - start)
        _sum_pixels(sums, windows, taps, start, count, levels, weights, geometry)
        _finish(
            sums, result[start * outputs : (start + count) * outputs], room, given, numbers, scale
        )


@threaded
def run(
    threads: int,
    levels: ndarray,
    result: ndarray,
    geometry: ndarray,
    given: Constants,
    numbers: tuple[int, ...],
    scale: float,
) -> None:
    """`levels` and the NHWC `result` are flat. That is `scale * (level + zero)`.

    `numbers` are the rounding, the gain, the least and greatest level, and `zero`. The rows of
    `geometry` are, for height and width: the input's size, the result's, the kernel's, the padding
    before, the strides, the dilations, and the input's steps in memory. Then come its steps for
    images and channels, and the counts of input channels, or 0 if depthwise, and of outputs.
    """
    for thread in numba.prange(threads):
        first, stop = share(len(result) // geometry[8, 1], threads, thread, ROWS)
        _run_pixels(first, stop, levels, result, geometry, given, numbers, scale)
