"""Fake quantization of a whole tensor in Numba, in place if need be, with a mask of bits.

A block's extremes are found first. Most blocks lie within the range, and need no clamp.
"""

import numba
import numpy as np
import torch
from numpy import float32, int32, ndarray, uint32
from torch import Tensor

from qat.kernels.cpu.scalars import (
    as_array,
    clamp,
    finite_range,
    from_rank,
    include_ranks,
    narrow,
    nearest,
    no_ranks,
    rounded,
    to_rank,
    widen,
)
from qat.kernels.cpu.threads import inner, share, threaded
from qat.kernels.memory import laid_out_as, prefer_huge_pages

# A block is 32 rows of this many elements. Each column has a word, with a bit for each row, so
# that a vector of comparisons goes straight into a vector of words.
_WORDS = 128
_BLOCK = 32 * _WORDS


def fake_quantize(
    x: Tensor, qparams: Tensor, low: float, high: float, in_place: bool
) -> tuple[Tensor, ndarray, bool, Tensor]:
    """The result, where the gradient passes, whether that is everywhere, and the extremes.

    The result of `in_place` is `x` itself unless that has gaps. Autograd does not see the write.
    """
    values = out = as_array(result := x)
    if not in_place or values.flags.owndata:
        result = torch.empty_like(x)
        prefer_huge_pages(result)
        values = values if x.stride() == result.stride() else as_array(laid_out_as(result, x))
        out = as_array(result)
    bits = np.empty(-(-len(out) // _BLOCK) * _WORDS, uint32)
    arrays = values, out, bits, np.array(qparams.tolist(), float32).ravel()
    min_max, all_pass = _quantize(len(out), *arrays, result is x, float(low), float(high))
    return result, bits, all_pass, torch.from_numpy(min_max)


def mask_gradient(gradient: Tensor, bits: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`strides` are those of the tensor that was rounded."""
    result = gradient.new_empty_strided(gradient.shape, strides)
    prefer_huge_pages(result)
    arrays = as_array(laid_out_as(result, gradient)), bits.numpy(), as_array(result)
    _mask(result.numel(), *arrays)
    return result


def unpacked(bits: Tensor, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    rows = torch.arange(32, dtype=torch.int32, device=bits.device)[:, None]
    flat = (bits.view(torch.int32).view(-1, 1, _WORDS) >> rows & 1).bool()
    return flat.as_strided(shape, strides)


@inner
def _all_pass(least: float32, most: float32, qparams: ndarray, low: float32, high: float32) -> bool:
    """Rounding keeps the order of values, so the extremes speak for all."""
    scale = qparams[0]
    is_inside = nearest(least / scale) >= qparams[1] and nearest(most / scale) <= qparams[2]
    return bool(is_inside and scale > 0 and least > low and most < high)


@inner
def _extremes(x: ndarray) -> tuple[float32, float32]:
    least, greatest = int32(2**31 - 1), int32(-(2**31))
    for i in range(len(x)):
        rank = to_rank(widen(x[i]))
        least, greatest = min(least, rank), max(greatest, rank)
    return from_rank(least), from_rank(greatest)


@inner
def _round_block(
    x: ndarray,
    out: ndarray,
    words: ndarray,
    qparams: ndarray,
    in_place: bool,
    low: float32,
    high: float32,
) -> tuple[int32, int32]:
    # The loops below read what they write. With two arrays that overlap they would not vectorize.
    for i in range(0 if in_place else len(x)):
        out[i] = x[i]
    least, most = _extremes(out)
    scale, lowest, highest = qparams[0], qparams[1], qparams[2]
    all_pass = _all_pass(least, most, qparams, low, high)
    for j in range(len(words)):
        words[j] = uint32(2**32 - 1 if all_pass else 0)
    if all_pass:
        for i in range(len(out)):
            out[i] = narrow(nearest(widen(out[i]) / scale) * scale, out)
    else:
        for start in range(0, len(out), _WORDS):
            row, bit = out[start : start + _WORDS], uint32(1 << start // _WORDS)
            for j in range(len(row)):
                value = widen(row[j])
                real, is_inside = rounded(clamp(value, low, high), scale, lowest, highest)
                row[j] = narrow(real, row)
                words[j] |= bit if (value > low) & (value < high) & is_inside else uint32(0)
    return to_rank(clamp(least, low, high)), to_rank(clamp(most, low, high))


@threaded
def _quantize(
    threads: int,
    x: ndarray,
    out: ndarray,
    bits: ndarray,
    qparams: ndarray,
    in_place: bool,
    low: float,
    high: float,
) -> tuple[ndarray, bool]:
    ranks = no_ranks(threads, 1)
    for thread in numba.prange(threads):
        start, stop = share(len(x), threads, thread, _BLOCK)
        while start < stop:
            end, word = start + _BLOCK, start // 32
            arrays = x[start:end], out[start:end], bits[word : word + _WORDS], qparams
            least, greatest = _round_block(*arrays, in_place, float32(low), float32(high))
            include_ranks(ranks[thread, 0], least, greatest)
            start = end
    min_max = finite_range(ranks)
    return min_max, _all_pass(min_max[0, 0], min_max[0, 1], qparams, float32(low), float32(high))


@inner
def _mask_rows(gradient: ndarray, bits: ndarray, result: ndarray, start: int, stop: int) -> None:
    zero = narrow(float32(0), result)
    for first in range(start, stop, _WORDS):
        row, out = gradient[first : first + _WORDS], result[first : first + _WORDS]
        words, bit = bits[first // _BLOCK * _WORDS :], uint32(1 << first // _WORDS % 32)
        for j in range(len(row)):
            value = row[j]
            out[j] = value if words[j] & bit else zero


@threaded
def _mask(threads: int, gradient: ndarray, bits: ndarray, result: ndarray) -> None:
    for thread in numba.prange(threads):
        start, stop = share(len(gradient), threads, thread, _BLOCK)
        _mask_rows(gradient, bits, result, start, stop)
