"""Scalar operations for Numba kernels, written so that LLVM vectorizes the loops around them.

Numba has no 16-bit floats: float16 arrays travel as int16 and bfloat16 arrays as uint16.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import float32, int32, ndarray
from torch import Tensor

from qat.kernels.cpu.threads import allocating, inner, serial
from qat.kernels.memory import flat_array

_CARRIERS = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}
_I16, _I32, _HALF, _FLOAT = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()


def as_array(x: Tensor) -> np.ndarray:
    """A dense tensor's memory as a flat array that `widen` and `narrow` understand."""
    x = x.detach().view(_CARRIERS[x.dtype]) if x.dtype in _CARRIERS else x
    return flat_array(x)


@intrinsic
def widen(_: Any, element: Any) -> Any:
    """An array's element as a float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,) = arguments
        if element == types.int16:
            return builder.fpext(builder.bitcast(value, _HALF), _FLOAT)
        if element == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _FLOAT)
        return value

    return types.float32(element), generate


@intrinsic
def narrow(_: Any, real: Any, array: Any) -> Any:
    """A float32 as an element of `array`, rounded to nearest even."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        if array.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(value, _HALF), _I16)
        if array.dtype == types.uint16:
            bits = builder.bitcast(value, _I32)
            odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
            rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
            is_nan = builder.fcmp_unordered("uno", value, value)
            return builder.select(is_nan, _I16(0x7FC0), builder.trunc(rounded, _I16))
        return value

    return array.dtype(types.float32, array), generate


def _flip_negative(builder: Any, bits: Any) -> Any:
    return builder.xor(bits, builder.lshr(builder.ashr(bits, _I32(31)), _I32(1)))


@intrinsic
def to_rank(_: Any, real: Any) -> Any:
    """An int32 that sorts as the float32 does, with NaN beyond the infinities.

    A running minimum of floats vectorizes only under fast-math, which would lose NaN.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _flip_negative(builder, builder.bitcast(arguments[0], _I32))

    return types.int32(types.float32), generate


@intrinsic
def from_rank(_: Any, rank: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(_flip_negative(builder, arguments[0]), _FLOAT)

    return types.float32(types.int32), generate


@intrinsic
def shift_right_32(_: Any, x: Any, bits: Any) -> Any:
    """Numba's own shift is of 64 bits, which AVX2 lacks."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ashr(*arguments)

    return types.int32(types.int32, types.int32), generate


@inner
def clamp(x: Any, low: Any, high: Any) -> Any:
    """By comparisons, which keep NaN."""
    x = low if x < low else x
    return high if x > high else x


@inner
def nearest(x: float32) -> float32:
    """Adding the float just below one half rounds ties away from zero, and nothing else wrongly."""
    return np.trunc(x + np.copysign(float32(0.49999997), x))


@inner
def rounded(
    clamped: float32, scale: float32, lowest: float32, highest: float32
) -> tuple[float32, bool]:
    """The fake-quantized value, and whether it stayed within the range."""
    level = nearest(clamped / scale)
    kept = clamp(level, lowest, highest)
    rounds = abs(clamped) < (float32(np.inf) if scale != 0 else float32(0))
    return kept * scale if rounds else clamped, (kept == level) | (not rounds)


@inner
def is_finite(least: int, greatest: int) -> bool:
    return np.isfinite(from_rank(least)) and np.isfinite(from_rank(greatest))


@allocating
def no_ranks(threads: int, channels: int) -> ndarray:
    """Room for the least and greatest rank that each thread sees in each channel."""
    ranks = np.empty((threads, channels, 2), np.int32)
    for thread in range(threads):
        for channel in range(channels):
            ranks[thread, channel, 0], ranks[thread, channel, 1] = 2**31 - 1, -(2**31)
    return ranks


@inner
def include_ranks(ends: ndarray, least: int32, greatest: int32) -> None:
    """Widens one row of `no_ranks`."""
    ends[0], ends[1] = min(ends[0], least), max(ends[1], greatest)


@allocating
def finite_range(ranks: ndarray) -> ndarray:
    """Each channel's range, or NaN if any of its values was not finite."""
    min_max = np.empty((ranks.shape[1], 2), float32)
    for channel in range(len(min_max)):
        least, greatest = ranks[0, channel, 0], ranks[0, channel, 1]
        for thread in range(1, len(ranks)):
            least = min(least, ranks[thread, channel, 0])
            greatest = max(greatest, ranks[thread, channel, 1])
        low, high, finite = from_rank(least), from_rank(greatest), is_finite(least, greatest)
        min_max[channel, 0] = low if finite else np.nan
        min_max[channel, 1] = high if finite else np.nan
    return min_max


@serial
def repeated(rows: ndarray) -> ndarray:
    """Rows of per-channel values, repeated until a loop along them fills the vector registers."""
    count, channels = rows.shape
    result = np.empty((count, channels * -(-512 // channels)), rows.dtype)
    for row in range(count):
        for start in range(0, result.shape[1], channels):
            for channel in range(channels):
                result[row, start + channel] = rows[row, channel]
    return result
