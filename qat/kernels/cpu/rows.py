"""The Numba back end of `kernels/rows.py`. Each step loops over a few rows, in the cache."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy import int8, int16, int32, int64, ndarray, uint32

from qat.kernels.cpu.scalars import shift_right_32
from qat.kernels.cpu.threads import inner, share, threaded
from qat.kernels.expressions import NUMBERS_PER_STEP, Code

BLOCK_SIZE = 2048


@intrinsic
def _pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Tensors come as addresses, so that one compilation serves all their types."""
    kind = numba.types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(address, dtype), generate


@inner
def _load(address: int, size: int, out: ndarray) -> None:
    if size == 1:
        for j in range(len(out)):
            out[j] = _pointer(address, int8)[j]
    elif size == 2:
        for j in range(len(out)):
            out[j] = _pointer(address, int16)[j]
    else:
        for j in range(len(out)):
            out[j] = _pointer(address, int32)[j]


@inner
def _store(address: int, size: int, x: ndarray) -> None:
    if size == 1:
        for j in range(len(x)):
            _pointer(address, int8)[j] = x[j]
    elif size == 2:
        for j in range(len(x)):
            _pointer(address, int16)[j] = x[j]
    else:
        for j in range(len(x)):
            _pointer(address, int32)[j] = x[j]


@inner
def _along_rows(code: int, a: ndarray, out: ndarray, rows: int, width: int) -> None:
    for row in range(rows):
        start = row * width
        if code == Code.VECTOR:
            part = out[start:]
            for j in range(width):
                part[j] = a[j]
        elif code == Code.SPREAD:
            part, value = out[start:], a[row]
            for j in range(width):
                part[j] = value
        elif code == Code.ROW_SUM:
            part, total = a[start:], int32(0)
            for j in range(width):
                total = int32(total + part[j])
            out[row] = total
        else:
            part, peak = a[start:], a[start]
            for j in range(width):
                peak = max(peak, part[j])
            out[row] = peak


@inner
def _elementwise(
    code: int, a: ndarray, b: ndarray, out: ndarray, numbers: ndarray, tables: ndarray
) -> None:
    # The casts let the compiler keep all but the high products in 32-bit lanes.
    count, low, high, zero = len(out), numbers[0], numbers[1], numbers[2]
    if code == Code.NUMBER:
        for j in range(count):
            out[j] = low
    elif code == Code.ADD:
        for j in range(count):
            out[j] = a[j] + b[j]
    elif code == Code.SUBTRACT:
        for j in range(count):
            out[j] = a[j] - b[j]
    elif code == Code.MULTIPLY:
        for j in range(count):
            out[j] = a[j] * b[j]
    elif code == Code.HIGH_MULTIPLY:
        for j in range(count):
            out[j] = (int64(a[j]) * int64(b[j]) + 2**30) >> 31
    elif code == Code.FLOOR_DIVIDE:
        for j in range(count):
            out[j] = int64(a[j]) // int64(b[j])
    elif code == Code.SHIFT_RIGHT:
        for j in range(count):
            out[j] = shift_right_32(a[j], int32(b[j] & 31))
    elif code == Code.MAXIMUM:
        for j in range(count):
            out[j] = max(a[j], b[j])
    elif code == Code.BIT_LENGTH:
        for j in range(count):
            out[j] = (np.float64(a[j]).view(int64) >> 52) - 1022
    elif code == Code.LOOK_UP:
        first, mask, table = numbers[0], numbers[1], tables[numbers[2] :]
        for j in range(count):
            out[j] = table[uint32((a[j] - first) & mask)]
    elif code == Code.CLAMP:
        for j in range(count):
            out[j] = min(max(a[j], low), high) + zero
    else:
        mantissa, left, right = numbers[3], numbers[4], numbers[5]
        factor, mask = int32(1 << left), int32((1 << right) - 1)
        for j in range(count):
            # Unsigned, since the compiler forgets that a signed mantissa has only 32 bits.
            raised = int64(uint32(a[j] * factor + 2**31))
            x = int32(((raised * (mantissa & 0xFFFFFFFF) + 2**30) >> 31) - mantissa)
            is_over_half = int32(x & mask) > int32(int32(mask >> 1) + (x < 0))
            out[j] = min(max(int32(shift_right_32(x, right) + is_over_half), low), high) + zero


@threaded
def evaluate(
    threads: int,
    addresses: tuple[int, ...],
    sizes: tuple[int, ...],
    steps: ndarray,
    numbers: ndarray,
    tables: ndarray,
    rows: int,
    width: int,
) -> None:
    """`addresses` are those of the inputs and then of the result, whose elements have `sizes`.

    A step is its code, whether it has a value for each element, and the buffers of its two
    operands and its result.
    """
    block = max(BLOCK_SIZE // width, 1)
    room = np.empty((threads, len(steps), block * width + 16), int32)  # so not 4 KiB apart
    for thread in numba.prange(threads):
        begin, end = share(rows, threads, thread)
        for row in range(begin, end, block):
            count, buffers = min(block, end - row), room[thread]
            for index in range(len(steps)):
                code, a, b = steps[index, 0], steps[index, 2], steps[index, 3]
                length, own = width if steps[index, 1] else 1, numbers[NUMBERS_PER_STEP * index :]
                out = buffers[steps[index, 4]][: count * length]
                if code == Code.INPUT:
                    _load(addresses[a] + row * length * sizes[a], sizes[a], out)
                elif Code.VECTOR <= code <= Code.ROW_MAX:
                    source = numbers[own[0] :] if code == Code.VECTOR else buffers[a]
                    _along_rows(code, source, out, count, width)
                else:
                    _elementwise(code, buffers[a], buffers[b], out, own, tables)
                if index == len(steps) - 1:
                    _store(addresses[-1] + row * length * sizes[-1], sizes[-1], out)
