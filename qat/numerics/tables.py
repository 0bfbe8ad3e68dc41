"""Functions as tables, with an entry for every input from the least up."""

import ctypes
import ctypes.util
import functools
import math
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from qat.numerics import functions
from qat.numerics.fixed_point import rescale, round_away, shift_right, split_number
from qat.numerics.resident import resident
from qat.numerics.scales import INT8_MAX, INT8_MIN, INT16_MAX, INT16_MIN, QuantParams


def look_up(table: Tensor, x: Tensor) -> Tensor:
    return resident(table, x.device).take(x.long() + len(table) // 2)


@functools.cache
def _c_function(name: str) -> Callable[[float], float]:
    # The runtime fills its tables from the C library. PyTorch's and NumPy's own float32
    # routines differ from it in the last bit, which now and then changes an entry.
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m"))
    return ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, library))


def _apply(name: str, x: Tensor) -> Tensor:
    return x.new_tensor(list(map(_c_function(name), x.tolist())))


def exp_in_float64(x: Tensor) -> Tensor:
    """By the C library too, which `math` calls."""
    return x.new_tensor(list(map(math.exp, x.tolist())), dtype=torch.float64)


def logistic(x: Tensor) -> Tensor:
    return (1 + _apply("expf", -x)).reciprocal()


def tanh(x: Tensor) -> Tensor:
    return _apply("tanhf", x)


def exp(x: Tensor) -> Tensor:
    return _apply("expf", x)


def log(x: Tensor) -> Tensor:
    return _apply("logf", x.clamp(min=0))


def elu(x: Tensor) -> Tensor:
    return _apply("expm1f", x).where(x < 0, x)


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * _apply("erfcf", x * -math.sqrt(0.5))


def tanh_gelu(x: Tensor) -> Tensor:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    return 0.5 * x * (1 + tanh(inner))


@functools.lru_cache(maxsize=256)
def int8_table(
    function: Callable[[Tensor], Tensor], source: QuantParams, result: QuantParams
) -> Tensor:
    """LiteRT's, which it computes in float32."""
    inputs = source.dequantize(torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu"))
    levels = (
        round_away((function(inputs) * (1 / result.scale)).clamp(-512, 512)) + result.zero_point
    )
    return levels.clamp(INT8_MIN, INT8_MAX).to(torch.int8)


@functools.lru_cache(maxsize=256)
def micro_int8_table(is_tanh: bool, source: QuantParams) -> Tensor:
    """TensorFlow Lite Micro's, which it computes in fixed point with four integer bits."""
    a = torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu") - source.zero_point
    multiplier = source.scale * 2**27
    radius = math.floor(15 * 2.0 ** (27 - split_number(multiplier)[1]))
    x = rescale(a * (a.abs() < radius), multiplier)
    if is_tanh:
        levels = shift_right(functions.tanh(x, 4), 24)
    else:
        levels = shift_right(functions.logistic(x, 4), 23) + INT8_MIN
    levels = levels.masked_fill(a >= radius, INT8_MAX).masked_fill(a <= -radius, INT8_MIN)
    return levels.clamp(INT8_MIN, INT8_MAX).to(torch.int8)


def _every_int16() -> Tensor:
    return torch.arange(INT16_MIN, INT16_MAX + 1, device="cpu")


@functools.cache
def series_table(function: Callable[[Tensor, int, int], Tensor], integer_bits: int) -> Tensor:
    """One of `functions` in 16-bit words, as LiteRT's fused LSTM has them."""
    return function(_every_int16(), integer_bits, 16)


def special_scale(scale: float, is_tanh: bool) -> float | None:
    """The power of two that the int16 kernels take a scale close to it for."""
    logf = _c_function("logf")
    exponent = np.float32(logf(scale)) * (1 / np.float32(logf(2)))
    powers = (p for p in (-12, -11)[: 1 + is_tanh] if abs(exponent - p) < 1e-3)
    return next((2.0**power for power in powers), None)


@functools.lru_cache(maxsize=32)
def int16_logistic(scale: float) -> Tensor:
    upper, is_negative = _interpolated_logistic(special_scale(scale, False) or scale, 9)
    upper = ((upper + 512) >> 10).clamp(max=INT16_MAX)
    return upper.where(~is_negative, 32768 - upper)


@functools.lru_cache(maxsize=32)
def int16_tanh(scale: float) -> Tensor:
    upper, is_negative = _interpolated_logistic(special_scale(scale, True) or scale, 8)
    upper = (((upper + 128) >> 8) - 32768).clamp(max=INT16_MAX)
    return upper.where(~is_negative, -upper)


def multiply_add(a: Tensor, b: Tensor | float, c: Tensor | float, fused: bool) -> Tensor:
    """In the type of `a`. Compilers for Arm fuse the two steps, so that they are rounded once."""
    return (a.double() * b + c).to(a.dtype) if fused else a * b + c


def _knots(
    function: Callable[[Tensor], Tensor],
    least: Tensor,
    greatest: Tensor,
    gain: Tensor | float,
    fused: bool = False,
    error: Callable[[Tensor], Tensor] = torch.zeros_like,
) -> Tensor:
    """513 knots in the type of `least`, each moved by half the error at the middle of its span.

    They are as high as they can be if each of the function's values is off by up to `error`, or
    as low if that is negative.
    """
    step = (greatest - least) / 512
    places = multiply_add(torch.arange(513, device="cpu").to(least), step, least, fused)
    values, off, centres = function(places), error(places), places[:-1] + step / 2
    knots = round_away((values + off)[:-1] * gain)
    chords = round_away(multiply_add((values - off)[1:], gain, knots, fused) / 2)
    knots -= round_away((chords - round_away((function(centres) + error(centres)) * gain)) / 2)
    last = round_away((function(greatest[None]) + error(greatest[None])) * gain)
    return torch.cat([knots, last]).clamp(INT16_MIN, INT16_MAX).long()


def _interpolated(knots: Tensor) -> Tensor:
    index, fraction = 256 + (_every_int16() >> 7), _every_int16() & 127
    return knots[index] + (((knots[index + 1] - knots[index]) * fraction + 64) >> 7)


def int16_knots(
    function: Callable[[Tensor], Tensor],
    source: float,
    result: float,
    zero_point: int = 0,
    *,
    fused: bool = False,
    error: Callable[[Tensor], Tensor] = torch.zeros_like,
) -> Tensor:
    """Of a table from one int16 scale to another, made in float32."""
    scales = torch.tensor([source, result], dtype=torch.float32, device="cpu")
    ends = scales.new_tensor([INT16_MIN, INT16_MAX])
    (least, greatest), (lowest, highest) = scales[0] * (ends - zero_point), scales[1] * ends
    gain = scales.new_tensor(65536) / (highest - lowest)
    return _knots(function, least, greatest, gain, fused, error)


@functools.lru_cache(maxsize=128)
def int16_table(function: Callable[[Tensor], Tensor], source: float, result: float) -> Tensor:
    return _interpolated(int16_knots(function, source, result))


@functools.lru_cache(maxsize=64)
def rsqrt_onto(result: float) -> Callable[[Tensor], Tensor]:
    """Up to zero, it gives the greatest value of an int16 at that scale."""

    def rsqrt(x: Tensor) -> Tensor:
        root = _apply("sqrtf", x.clamp(min=0))  # PyTorch's is not always correctly rounded
        return (torch.ones_like(x) / root).where(x > 0, x.new_tensor(result) * INT16_MAX)

    return rsqrt


@functools.cache
def int16_softmax(in_float32: bool) -> tuple[Tensor, Tensor]:
    """exp over -10 to 0, and 1 / (1 + x) over 0 to 1."""

    def reciprocal(x: Tensor) -> Tensor:
        return (1 + x).reciprocal()

    if in_float32:
        first = int16_knots(exp, 10 / 65535, 2 / 65535, INT16_MAX)
        second = int16_knots(reciprocal, 1 / 65535, 2 / 65535, INT16_MIN)
    else:
        least, zero, one = torch.tensor([-10, 0, 1], dtype=torch.float64, device="cpu")
        first = _knots(exp_in_float64, least, zero, 32768)
        second = _knots(reciprocal, zero, one, 32768)
    return _interpolated(first), _interpolated(second)


def _interpolated_logistic(scale: float, bits: int) -> tuple[Tensor, Tensor]:
    """The logistic of each input's magnitude, with `16 + bits` fraction bits, and its sign."""
    shift = 0
    while 12288 * scale * 2**shift <= 16383.5:
        shift += 1
    x = (_every_int16() * math.floor(12288 * scale * 2**shift) + (1 << shift >> 1)) >> shift

    # The second factor offsets half the sag of linear interpolation.
    exact = 1 / (1 + exp_in_float64(torch.arange(256, dtype=torch.float64, device="cpu") / -24))
    knots = (65536 * exact * (1 + (1 - exact) * (2 * exact - 1) / 9216)).round().long()
    knots[255] = 65535
    index, fraction = (x.abs() >> bits).clamp(max=254), x.abs() & (2**bits - 1)
    value = (knots[index] << bits) + fraction * (knots[index + 1] - knots[index])
    return value.masked_fill(x.abs() >> bits >= 255, 65536 << bits), x < 0
