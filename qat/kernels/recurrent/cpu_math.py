"""Numba building blocks for the steps: a small matrix product, activations and rounding.

Each thread takes some rows of the batch through the whole sequence, so threads never meet. A BLAS
call per step would instead wake them every few microseconds, from a second thread pool.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, ndarray
from torch import Tensor

from qat.kernels.cpu.threads import GRAIN, jit, launch
from qat.torch_compat.fsdp import to_numpy

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
allocating = jit(**_OPTIONS)
parallel = jit(**_OPTIONS, parallel=True)
# With no reference counting, a view of a row is free. Threads would contend for the counts.
# With no entry from Python, they compile much sooner.
_INNER = {**_OPTIONS, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner = jit(**_INNER)
_summing = jit(**{**_INNER, "fastmath": {"contract", "reassoc"}})

# A tile of sums fills the vector registers: 16 of AVX-512's 32, or 12 of AVX2's 16.
_ROWS = 4
_LANES, _VECTORS = (16, 4) if binding.get_host_cpu_features().get("avx512f") else (8, 3)
_WIDTH = _LANES * _VECTORS
ZERO, HALF, ONE = float32(0), float32(0.5), float32(1)


def arrays(buffers: Any) -> Any:
    """A named tuple of tensors as one of arrays."""
    return buffers._make(to_numpy(x) for x in buffers)


def over_batch(
    rows: Callable[..., None], in_parallel: Callable[..., None], sums: Tensor, *arguments: Any
) -> None:
    """Call `rows(start, stop, *arguments)` on the batch, a tile of rows or more to a thread."""
    batch = sums.shape[1]
    elements = min(16 * sums.numel(), GRAIN * (batch // _ROWS))  # each costs about 16 roundings
    launch(functools.partial(rows, 0, batch), in_parallel, elements, *arguments)


@inner
def share(batch: int, threads: int, thread: int) -> tuple[Any, Any]:
    tiles, index = -(-batch // _ROWS), np.int64(thread)
    return tiles * index // threads * _ROWS, min(batch, tiles * (index + 1) // threads * _ROWS)


@allocating
def pack(matrix: ndarray, transposed: bool) -> ndarray:
    """A [K, N] matrix as panels of columns, each of which stays in the first-level cache."""
    depth, columns = matrix.shape[::-1] if transposed else matrix.shape
    panels = np.zeros((-(-columns // _WIDTH), depth, _WIDTH), float32)
    for panel in range(len(panels)):
        start = panel * _WIDTH
        for k in range(depth):
            for j in range(min(_WIDTH, columns - start)):
                panels[panel, k, j] = matrix[start + j, k] if transposed else matrix[k, start + j]
    return panels


@allocating
def room_for(rows: int, panels: ndarray) -> ndarray:
    """Zeros that can take a product with `panels`."""
    return np.zeros((rows, len(panels) * _WIDTH), float32)


@inner
def multiply(out: ndarray, a: ndarray, panels: ndarray, accumulate: bool) -> None:
    """The product of the first K columns of `a` and a packed matrix."""
    for panel in range(len(panels)):
        for row in range(0, len(a), _ROWS):
            _tile(out, a, panels[panel], row, panel * _WIDTH, accumulate)


@intrinsic
def _tile(_: Any, out: Any, a: Any, panel: Any, row: Any, column: Any, accumulate: Any) -> Any:
    """Written in LLVM's IR, since its vectorizer does not keep a tile in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> None:
        out, a, panel = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], arguments, strict=False)
        )
        first, column, accumulate = arguments[3:]
        integer, vector = first.type, ir.VectorType(ir.FloatType(), _LANES)
        kind = ir.FunctionType(vector, [vector] * 3)
        fma = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{_LANES}f32")

        def at(array: Any, row: Any, column: Any) -> Any:
            offset = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
            return builder.gep(array.data, [offset])

        def vectors(start: Any) -> list[Any]:
            places = (builder.gep(start, [integer(v * _LANES)]) for v in range(_VECTORS))
            return [builder.bitcast(place, vector.as_pointer()) for place in places]

        # Rows past the end repeat the last one, and store the same sums again.
        last = builder.sub(builder.extract_value(a.shape, 0), integer(1))
        rows = [builder.add(first, integer(r)) for r in range(_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", r, last), r, last) for r in rows]
        places = [place for r in rows for place in vectors(at(out, r, column))]
        starts = [
            builder.select(accumulate, builder.load(p, align=4), vector(None)) for p in places
        ]
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]

        with cgutils.for_range(builder, builder.extract_value(panel.shape, 0)) as loop:
            weights = [builder.load(p, align=4) for p in vectors(at(panel, loop.index, integer(0)))]
            for r, index in enumerate(rows):
                value = builder.load(at(a, index, loop.index))
                spread = builder.insert_element(vector(None), value, ir.IntType(32)(0))
                everywhere = ir.VectorType(ir.IntType(32), _LANES)(None)
                spread = builder.shuffle_vector(spread, spread, everywhere)
                for v, weight in enumerate(weights):
                    total = sums[r * _VECTORS + v]
                    builder.store(builder.call(fma, [spread, weight, builder.load(total)]), total)
        for total, place in zip(sums, places, strict=True):
            builder.store(builder.load(total), place, align=4)

    return types.void(out, a, panel, types.intp, types.intp, types.boolean), generate


@intrinsic
def _power_of_two(_: Any, shifted: Any) -> Any:
    """2**n, from the float n + 127 + 2**23, whose low bits are the biased exponent."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(32))
        return builder.bitcast(builder.shl(bits, bits.type(23)), ir.FloatType())

    return types.float32(types.float32), generate


@inner
def clamp(x: float32, low: float32, high: float32) -> float32:
    """By comparisons, which keep NaN."""
    x = low if x < low else x
    return high if x > high else x


@inner
def saturate(x: float32, limit: float32) -> float32:
    return clamp(x, -limit, limit)


@inner
def sigmoid(x: float32) -> float32:
    """Within 2e-7, and unlike the C library's exponential, it vectorizes."""
    power = saturate(x, float32(80)) * float32(-1.442695041)
    shifted = power + float32(2**23 + 127)
    r = (power - (shifted - float32(2**23 + 127))) * float32(0.693147181)
    series = float32(1 / 24) + r * (float32(1 / 120) + r * float32(1 / 720))
    series = ONE + r * (ONE + r * (HALF + r * (float32(1 / 6) + r * series)))
    return ONE / (ONE + series * _power_of_two(shifted))


@inner
def tanh(x: float32) -> float32:
    return float32(2) * sigmoid(x + x) - ONE


@inner
def round_into(out: ndarray, raw: ndarray, qparams: ndarray) -> None:
    scale, low, high = qparams[0], qparams[1], qparams[2]
    inverse = ONE / scale
    for j in range(len(out)):
        rounded = np.floor(raw[j] * inverse + HALF) * scale
        out[j] = clamp(rounded if scale > 0 else raw[j], low, high)


@_summing
def total(x: ndarray) -> float32:
    result = ZERO
    for j in range(len(x)):
        result += x[j]
    return result


@_summing
def dot(x: ndarray, y: ndarray) -> float32:
    result = ZERO
    for j in range(len(x)):
        result += x[j] * y[j]
    return result


@inner
def copy(out: ndarray, source: ndarray) -> None:
    for j in range(len(out)):
        out[j] = source[j]


@inner
def clear(out: ndarray) -> None:
    for j in range(len(out)):
        out[j] = ZERO
