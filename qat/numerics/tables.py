"""The 256-entry tables behind LiteRT's int8 LOGISTIC and TANH."""

import ctypes
import ctypes.util
import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from qat.numerics.fixed_point import round_away
from qat.numerics.scales import INT8_MAX, INT8_MIN, Quantization


@functools.cache
def _c_function(name: str) -> Callable[[float], float]:
    # The runtime fills its tables from the C library. PyTorch's and NumPy's own float32
    # routines differ from it in the last bit, which now and then changes an entry.
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m"))
    return ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, library))


def _apply(name: str, x: Tensor) -> Tensor:
    return x.new_tensor(list(map(_c_function(name), x.tolist())))


def logistic(x: Tensor) -> Tensor:
    return (1 + _apply("expf", -x)).reciprocal()


def tanh(x: Tensor) -> Tensor:
    return _apply("tanhf", x)


@functools.lru_cache(maxsize=256)
def int8_table(
    function: Callable[[Tensor], Tensor], source: Quantization, result: Quantization
) -> Tensor:
    """`function` of every int8 value from -128 up."""
    inputs = source.dequantize(torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu"))
    levels = round_away(function(inputs) * (1 / result.scale)) + result.zero_point
    return levels.clamp(INT8_MIN, INT8_MAX).to(torch.int8)
