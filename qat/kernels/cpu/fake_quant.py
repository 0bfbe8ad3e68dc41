"""The Numba back end of fake quantization."""

import numba
import numpy as np
import torch
from numpy import float32, int32, ndarray
from torch import Tensor

from qat.kernels.cpu.scalars import (
    as_array,
    clamp,
    finite_range,
    include_ranks,
    is_finite,
    narrow,
    nearest,
    no_ranks,
    rounded,
    to_rank,
    widen,
)
from qat.kernels.cpu.threads import allocating, inner, share, summing, threaded
from qat.kernels.memory import elementwise_buffers, laid_out_as, prefer_huge_pages


def fake_quantize(
    x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, result, passes, run = elementwise_buffers(x, axis)
    prefer_huge_pages(result)
    arrays = as_array(x), as_array(result), as_array(passes), qparams.numpy(force=True)
    return result, passes, torch.from_numpy(_quantize(x.numel(), *arrays, run, low, high))


def mask_gradient(gradient: Tensor, passes: Tensor) -> Tensor:
    result = torch.empty_like(gradient)
    prefer_huge_pages(result)
    _mask(gradient.numel(), as_array(gradient), as_array(passes), as_array(result))
    return result


def scale_gradient(
    gradient: Tensor, x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor]:
    x, result, _, run = elementwise_buffers(x, axis)
    arrays = as_array(laid_out_as(x, gradient)), as_array(x), as_array(result), qparams.numpy()
    return result, qparams.new_tensor(_scale_gradient(x.numel(), *arrays, run, low, high))


@inner
def _quantize_run(
    x: ndarray, result: ndarray, passes: ndarray, qparams: ndarray, low: float32, high: float32
) -> tuple[int32, int32]:
    scale, lowest, highest = qparams[0], qparams[1], qparams[2]
    least, greatest = int32(2**31 - 1), int32(-(2**31))
    for i in range(len(x)):
        value = widen(x[i])
        clamped = clamp(value, low, high)
        level = nearest(clamped / scale)
        kept = clamp(level, lowest, highest)
        result[i] = narrow(kept * scale, result)
        passes[i] = (value > low) & (value < high) & (kept == level)
        rank = to_rank(clamped)
        least, greatest = min(least, rank), max(greatest, rank)
    if scale == 0 or not is_finite(least, greatest):  # too rare for the loop above to provide for
        for i in range(len(x)):
            value = widen(x[i])
            real, is_inside = rounded(clamp(value, low, high), scale, lowest, highest)
            result[i], passes[i] = narrow(real, result), (value > low) & (value < high) & is_inside
    return least, greatest


@threaded
def _quantize(
    threads: int,
    x: ndarray,
    result: ndarray,
    passes: ndarray,
    qparams: ndarray,
    run: int,
    low: float,
    high: float,
) -> ndarray:
    ranks = no_ranks(threads, len(qparams))
    for thread in numba.prange(threads):
        start, stop = share(len(x), threads, thread)
        while start < stop:
            channel, end = start // run % len(qparams), min(stop, (start // run + 1) * run)
            arrays = x[start:end], result[start:end], passes[start:end], qparams[channel]
            least, greatest = _quantize_run(*arrays, float32(low), float32(high))
            include_ranks(ranks[thread, channel], least, greatest)
            start = end
    return finite_range(ranks)


@inner
def _mask_run(gradient: ndarray, passes: ndarray, result: ndarray) -> None:
    zero = narrow(float32(0), result)
    for i in range(len(gradient)):
        value = gradient[i]
        result[i] = value if passes[i] else zero


@threaded
def _mask(threads: int, gradient: ndarray, passes: ndarray, result: ndarray) -> None:
    for thread in numba.prange(threads):
        start, stop = share(len(gradient), threads, thread)
        _mask_run(gradient[start:stop], passes[start:stop], result[start:stop])


@summing
def _dot(first: ndarray, second: ndarray) -> float32:
    total = float32(0)
    for i in range(len(second)):
        total += widen(first[i]) * second[i]
    return total


@allocating
def _step_run(
    gradient: ndarray, x: ndarray, result: ndarray, qparams: ndarray, low: float32, high: float32
) -> float32:
    scale, lowest, highest = qparams[0], qparams[1], qparams[2]
    zero, slopes = narrow(float32(0), result), np.empty(len(x), float32)
    for i in range(len(x)):
        value, upstream = widen(x[i]), gradient[i]
        clamped = clamp(value, low, high)
        real, is_inside = rounded(clamped, scale, lowest, highest)
        result[i] = upstream if (value > low) & (value < high) & is_inside else zero
        slope = real - clamped if is_inside else real
        slopes[i] = slope if abs(clamped) < float32(np.inf) else float32(0)
    return _dot(gradient, slopes)


@threaded
def _scale_gradient(
    threads: int,
    gradient: ndarray,
    x: ndarray,
    result: ndarray,
    qparams: ndarray,
    run: int,
    low: float,
    high: float,
) -> float:
    total = 0.0
    for thread in numba.prange(threads):
        start, stop = share(len(x), threads, thread)
        while start < stop:
            end = min(stop, (start // run + 1) * run, start + 2048)  # summed while in the cache
            arrays = gradient[start:end], x[start:end], result[start:end]
            total += _step_run(
                *arrays, qparams[start // run % len(qparams)], float32(low), float32(high)
            )
            start = end
    return total
