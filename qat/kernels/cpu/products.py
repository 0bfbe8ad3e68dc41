"""Exact int32 sums of products of int16 levels and int8 weights, for Numba kernels.

The innermost loops are written in LLVM's IR, since its vectorizer keeps no sums in registers.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from qat.kernels.cpu.threads import inner

# A tile of sums takes 12 of AVX2's 16 registers.
ROWS, WIDTH = 6, 16
_I16, _I32 = ir.IntType(16), ir.IntType(32)
_SHORTS, _INTS = ir.VectorType(_I16, 16), ir.VectorType(_I32, 8)
_IS_FOR_HOST = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None
_HAS_AVX2 = _IS_FOR_HOST and numba.config.ENABLE_AVX and binding.get_host_cpu_features().get("avx2")


def pack(weights: ndarray) -> ndarray:
    """[outputs, inputs] weights as panels of outputs, with those of two inputs side by side."""
    outputs, inputs = weights.shape
    padded = np.pad(weights.astype(np.int16), ((0, -outputs % WIDTH), (0, inputs % 2)))
    pairs = padded.reshape(len(padded) // WIDTH, WIDTH, -1, 2).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(pairs).reshape(len(pairs), -1, 2 * WIDTH)


@inner
def multiply(sums: ndarray, levels: ndarray, count: int, panels: ndarray, outputs: int) -> None:
    """Fills `count` rows of the flat `sums`, which must have room for whole tiles.

    So must `levels`, whose rows have an even length. The last tile may write `WIDTH` sums more.
    """
    # The last panel spills into the next row, so it goes first.
    for panel in range(len(panels) - 1, -1, -1):
        for row in range(0, count, ROWS):
            _tile(sums[row * outputs + panel * WIDTH :], outputs, levels[row:], panels[panel])


def _arrays(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, value)
        if isinstance(kind, types.Array)
        else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _pointer(builder: Any, array: Any, offset: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(array.data, [offset]), kind.as_pointer())


def _sums_of_pairs(builder: Any, a: Any, b: Any) -> Any:
    if _HAS_AVX2:
        kind = ir.FunctionType(_INTS, [_SHORTS] * 2)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.pmadd.wd")
        return builder.call(function, [a, b])
    wide = ir.VectorType(_I32, 16)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    halves = (_INTS(list(range(first, 16, 2))) for first in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))


@intrinsic
def _tile(_: Any, sums: Any, stride: Any, levels: Any, panel: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> None:
        sums, stride, levels, panel = _arrays(context, builder, signature, arguments)
        index, length = stride.type, builder.extract_value(levels.shape, 1)
        totals = [
            [cgutils.alloca_once_value(builder, _INTS(None)) for _ in range(2)] for _ in range(ROWS)
        ]

        def at(row: Any, length: Any, column: Any) -> Any:
            return builder.add(builder.mul(row, length), column)

        with cgutils.for_range(builder, builder.extract_value(panel.shape, 0)) as loop:
            places = (at(loop.index, index(2 * WIDTH), index(half)) for half in (0, WIDTH))
            weights = [builder.load(_pointer(builder, panel, p, _SHORTS), align=2) for p in places]
            for row, own in enumerate(totals):
                place = at(index(row), length, builder.add(loop.index, loop.index))
                pair = builder.load(_pointer(builder, levels, place, _I32), align=2)
                spread = builder.insert_element(_INTS(None), pair, _I32(0))
                spread = builder.bitcast(
                    builder.shuffle_vector(spread, spread, _INTS(None)), _SHORTS
                )
                for total, weight in zip(own, weights, strict=True):
                    more = _sums_of_pairs(builder, spread, weight)
                    builder.store(builder.add(builder.load(total), more), total)
        for row, own in enumerate(totals):
            for half, total in enumerate(own):
                place = at(index(row), stride, index(8 * half))
                builder.store(builder.load(total), _pointer(builder, sums, place, _INTS), align=4)

    return types.void(sums, types.intp, levels, panel), generate


@intrinsic
def copy_run(_: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    """`target.flat[at:at + count] = source.flat[start:start + count]`, with no checks."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> None:
        target, at, source, start, count = _arrays(context, builder, signature, arguments)
        ends = builder.gep(target.data, [at]), builder.gep(source.data, [start])
        cgutils.raw_memcpy(builder, *ends, count, 2)

    return types.void(target, types.intp, source, types.intp, types.intp), generate


@intrinsic
def sum_taps(
    _: Any, sums: Any, at: Any, levels: Any, weights: Any, taps: Any, count: Any, c: Any
) -> Any:
    """`WIDTH` channels from `c` of a depthwise layer, whose int8 products fit in int16.

    The first `count` rows of `taps` say where each tap's channels start in `levels` and `weights`.
    They start in `sums` at `at`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> None:
        sums, at, levels, weights, taps, count, c = _arrays(context, builder, signature, arguments)
        wide = ir.VectorType(_I32, WIDTH)
        total = cgutils.alloca_once_value(builder, wide(None))
        with cgutils.for_range(builder, count) as loop:
            row, factors = builder.add(loop.index, loop.index), []
            for column, array in enumerate((levels, weights)):
                start = builder.load(builder.gep(taps.data, [builder.add(row, c.type(column))]))
                pointer = _pointer(builder, array, builder.add(start, c), _SHORTS)
                factors.append(builder.load(pointer, align=2))
            products = builder.sext(builder.mul(*factors), wide)
            builder.store(builder.add(builder.load(total), products), total)
        builder.store(
            builder.load(total), _pointer(builder, sums, builder.add(at, c), wide), align=4
        )

    return types.void(sums, types.intp, levels, weights, taps, types.intp, types.intp), generate
