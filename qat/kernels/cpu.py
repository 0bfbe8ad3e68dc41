"""The Numba back end."""

import numba
import numpy as np
import torch
from numpy import float32, int32, ndarray
from torch import Tensor

from qat.kernels.cpu_scalars import as_array, from_rank, narrow, to_rank, widen
from qat.kernels.cpu_threads import launch
from qat.kernels.memory import elementwise_buffers, laid_out_as, prefer_huge_pages

# Python's error model would test every divisor for zero, which stops vectorization.
_serial = numba.njit(cache=True, nogil=True, error_model="numpy")
_parallel = numba.njit(cache=True, nogil=True, error_model="numpy", parallel=True)


def fake_quantize(
    x: Tensor, grids: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, result, passes, run = elementwise_buffers(x, axis)
    prefer_huge_pages(result)
    arrays = as_array(x), as_array(result), as_array(passes), grids.detach().numpy()
    seen = launch(_quantize_all, _quantize_in_parallel, x.numel(), *arrays, run, low, high)
    return result, passes, torch.from_numpy(seen)


def mask_gradient(gradient: Tensor, passes: Tensor) -> Tensor:
    result = torch.empty_like(gradient)
    prefer_huge_pages(result)
    arrays = as_array(gradient), as_array(passes), as_array(result)
    launch(_mask, _mask_in_parallel, gradient.numel(), *arrays)
    return result


def step_gradient(
    gradient: Tensor, x: Tensor, grids: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor]:
    x, result, _, run = elementwise_buffers(x, axis)
    arrays = as_array(laid_out_as(x, gradient)), as_array(x), as_array(result), grids.numpy()
    total = launch(_step_all, _step_in_parallel, x.numel(), *arrays, run, low, high)
    return result, grids.new_tensor(total)


@_serial
def _quantize_run(
    x: ndarray, result: ndarray, passes: ndarray, grid: ndarray, low: float32, high: float32
) -> tuple[int32, int32]:
    scale, lowest, highest = grid[0], grid[1], grid[2]
    least, greatest = int32(2**31 - 1), int32(-(2**31))
    for i in range(len(x)):
        value = widen(x[i])
        clamped = low if value < low else value
        clamped = high if clamped > high else clamped
        steps = clamped / scale
        # Adding the float just below one half rounds ties away from zero, and nothing else wrongly.
        level = np.trunc(steps + np.copysign(float32(0.49999997), steps))
        kept = lowest if level < lowest else level
        kept = highest if kept > highest else kept
        rounds = (abs(clamped) < float32(np.inf)) & (scale != 0)
        result[i] = narrow(kept * scale if rounds else clamped, result)
        passes[i] = (value > low) & (value < high) & ((kept == level) | (not rounds))
        rank = to_rank(clamped)
        least, greatest = min(least, rank), max(greatest, rank)
    return least, greatest


@_serial
def _quantize_span(
    x: ndarray,
    result: ndarray,
    passes: ndarray,
    grids: ndarray,
    run: int,
    low: float,
    high: float,
    start: int,
    stop: int,
    ranks: ndarray,
) -> None:
    ranks[:, 0], ranks[:, 1] = 2**31 - 1, -(2**31)
    while start < stop:
        channel = start // run % len(grids)
        end = min(stop, (start // run + 1) * run)
        part = slice(start, end)
        least, greatest = _quantize_run(
            x[part], result[part], passes[part], grids[channel], float32(low), float32(high)
        )
        ranks[channel, 0] = min(ranks[channel, 0], least)
        ranks[channel, 1] = max(ranks[channel, 1], greatest)
        start = end


@_serial
def _merge(ranks: ndarray) -> ndarray:
    """Each channel's range, from the [threads, channels, 2] ranks that the threads saw."""
    seen = np.empty((ranks.shape[1], 2), float32)
    for channel in range(len(seen)):
        least, greatest = ranks[0, channel, 0], ranks[0, channel, 1]
        for thread in range(1, len(ranks)):
            least = min(least, ranks[thread, channel, 0])
            greatest = max(greatest, ranks[thread, channel, 1])
        low, high = from_rank(least), from_rank(greatest)
        finite = np.isfinite(low) and np.isfinite(high)
        seen[channel, 0] = low if finite else np.nan
        seen[channel, 1] = high if finite else np.nan
    return seen


@_serial
def _quantize_all(
    x: ndarray, result: ndarray, passes: ndarray, grids: ndarray, run: int, low: float, high: float
) -> ndarray:
    ranks = np.empty((1, len(grids), 2), int32)
    _quantize_span(x, result, passes, grids, run, low, high, np.int64(0), len(x), ranks[0])
    return _merge(ranks)


@_parallel
def _quantize_in_parallel(
    threads: int,
    x: ndarray,
    result: ndarray,
    passes: ndarray,
    grids: ndarray,
    run: int,
    low: float,
    high: float,
) -> ndarray:
    ranks = np.empty((threads, len(grids), 2), int32)
    for thread in numba.prange(threads):
        start, stop = _share(len(x), threads, thread)
        _quantize_span(x, result, passes, grids, run, low, high, start, stop, ranks[thread])
    return _merge(ranks)


@_serial
def _mask(gradient: ndarray, passes: ndarray, result: ndarray) -> None:
    zero = narrow(float32(0), result)
    for i in range(len(gradient)):
        value = gradient[i]
        result[i] = value if passes[i] else zero


@_parallel
def _mask_in_parallel(threads: int, gradient: ndarray, passes: ndarray, result: ndarray) -> None:
    for thread in numba.prange(threads):
        start, stop = _share(len(gradient), threads, thread)
        _mask(gradient[start:stop], passes[start:stop], result[start:stop])


@_serial
def _share(count: int, threads: int, thread: int) -> tuple[np.int64, np.int64]:
    index = np.int64(thread)  # prange counts in uint64, which mixes with int64 to give floats
    return count * index // threads, count * (index + 1) // threads


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc"})
def _dot(first: ndarray, second: ndarray) -> float32:
    total = float32(0)
    for i in range(len(second)):
        total += widen(first[i]) * second[i]
    return total


@_serial
def _step_run(
    gradient: ndarray,
    x: ndarray,
    result: ndarray,
    slopes: ndarray,
    grid: ndarray,
    low: float32,
    high: float32,
) -> None:
    scale, lowest, highest = grid[0], grid[1], grid[2]
    zero = narrow(float32(0), result)
    for i in range(len(x)):
        value, upstream = widen(x[i]), gradient[i]
        clamped = low if value < low else value
        clamped = high if clamped > high else clamped
        steps = clamped / scale
        level = np.trunc(steps + np.copysign(float32(0.49999997), steps))
        kept = lowest if level < lowest else level
        kept = highest if kept > highest else kept
        rounds = (abs(clamped) < float32(np.inf)) & (scale != 0)
        passes = (value > low) & (value < high) & ((kept == level) | (not rounds))
        result[i] = upstream if passes else zero
        slope = kept * scale - (clamped if kept == level else float32(0))
        slopes[i] = slope if rounds else float32(0)


@_serial
def _step_span(
    gradient: ndarray,
    x: ndarray,
    result: ndarray,
    grids: ndarray,
    run: int,
    low: float,
    high: float,
    start: int,
    stop: int,
) -> float:
    total, slopes = 0.0, np.empty(2048, float32)  # summed while they are in the cache
    while start < stop:
        end = min(stop, (start // run + 1) * run, start + len(slopes))
        part, grid = slice(start, end), grids[start // run % len(grids)]
        _step_run(gradient[part], x[part], result[part], slopes, grid, float32(low), float32(high))
        total += _dot(gradient[part], slopes[: end - start])
        start = end
    return total


@_serial
def _step_all(
    gradient: ndarray,
    x: ndarray,
    result: ndarray,
    grids: ndarray,
    run: int,
    low: float,
    high: float,
) -> float:
    return _step_span(gradient, x, result, grids, run, low, high, np.int64(0), len(x))


@_parallel
def _step_in_parallel(
    threads: int,
    gradient: ndarray,
    x: ndarray,
    result: ndarray,
    grids: ndarray,
    run: int,
    low: float,
    high: float,
) -> float:
    total = 0.0
    for thread in numba.prange(threads):
        start, stop = _share(len(x), threads, thread)
        total += _step_span(gradient, x, result, grids, run, low, high, start, stop)
    return total
