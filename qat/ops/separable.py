"""Resampling that the runtime has no kernel for, as a constant matrix along each axis in turn.

The products are in int16, so an int8 result is rounded only once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qat.numerics.scales import QuantParams
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, channels_last_order

_WEIGHTS = QuantParams((2.0**-14,), bits=16)  # in which one is a level, so that a copy is exact
_LEAST_BAND = 32  # outputs that share a matrix


class Taps(NamedTuple):
    """For each output along an axis, the inputs that it sums and their weights."""

    indices: Tensor
    weights: Tensor

    def repeats(self, given: int) -> int | None:
        """How often each input comes in a row, if that is all that they do."""
        count, rest = divmod(len(self.indices), given)
        if rest:
            return None
        sources = torch.arange(given, device="cpu").repeat_interleave(count)
        return count if self.weights.equal((self.indices == sources[:, None]).float()) else None

    def band(self, outputs: slice) -> tuple[range, Tensor]:
        """The inputs that some outputs read, and the matrix for them."""
        indices, weights = self.indices[outputs], self.weights[outputs]
        first, last = map(int, indices[weights != 0].aminmax())
        matrix = weights.new_zeros(len(weights), last + 1 - first)
        return range(first, last + 1), matrix.scatter_add(
            1, indices.clamp(first, last) - first, weights
        )


def resampled(
    builder: Builder, source: Value, taps: Sequence[Taps], output: QuantParams | None
) -> Value:
    """`taps` are for each axis after the channels."""
    order = channels_last_order(len(source.shape))
    x = builder.arrange(source, order)
    shape, overshoots = list(x.shape), any((each.weights < 0).any() for each in taps)
    wide = x.quantization and _with_room(x.q, overshoots)
    for axis, each in enumerate(taps, 1):
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if (count := each.repeats(shape[axis])) != 1:
            x = builder.reshape(x, (before, shape[axis], after))
            x = builder.concatenate([x] * count, 2) if count else _product(builder, x, each, wide)
        shape[axis] = len(each.indices)
    return builder.convert(Value.stored(builder.reshape(x, tuple(shape)), order), output)


def _with_room(q: QuantParams, overshoots: bool) -> QuantParams:
    """Cubic weights can reach 1.9 times the greatest input, over two axes."""
    return QuantParams((q.scale * (1 + overshoots) / (128 if q.bits == 8 else 1),), bits=16)


def _product(builder: Builder, x: graph.Tensor, taps: Taps, q: QuantParams | None) -> graph.Tensor:
    """In bands, since the whole matrix is mostly zeros. Equal bands are stored once."""
    (before, _, after), size, parts = x.shape, len(taps.indices), []
    x, rows = builder.requantize(x, q), max(_LEAST_BAND, 2 ** (size.bit_length() // 2))
    for start in range(0, size, rows):
        span, matrix = taps.band(slice(start, start + rows))
        data = _WEIGHTS.quantize(matrix) if q else matrix
        inputs = [
            builder.constant(f"{builder.scope}/taps", data[None], q and _WEIGHTS),
            builder.slice(x, [range(before), span, range(after)]),
        ]
        shape = before, len(matrix), after
        parts.append(builder.emit(ops.BatchMatMul(), inputs, shape, q, helper=True))
    return builder.concatenate(parts, 1)
