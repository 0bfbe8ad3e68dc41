"""Softmax on plain int32, and the product of its int16 shares as two int8 ones."""

from qat.numerics.scales import INT8_MAX, INT8_MIN, INT8_STEPS, QuantParams
from qat.ops.int32 import Int32
from qat.ops.rows import below_row_maxima
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Tensor

LONGEST_ROW = 2048  # in which a reciprocal of the sum still has five bits


def int32_softmax(builder: Builder, x: Tensor, output: QuantParams) -> Tensor:
    """Of int8 scores, over the last axis. `output` spans 0 to 1."""
    e = Int32(builder)
    roots = e.minus(builder.raw(roots_of_terms(builder, x)), INT8_MIN)
    terms = e.times(roots, roots)
    bits = 16 if output.bits == 16 else 22  # below a step of the output
    one, half = round(2**bits / output.scale) - 1, 2 ** (bits - 1)
    total = e.reduce(ops.Sum, terms)
    gain = e.plus(e.over(e.minus(one, e.over(total, 2)), total), 1)  # rounded to nearest
    gain = e.emit(ops.Minimum(), gain, (one - half) // INT8_STEPS**2)
    shares = e.plus(e.times(terms, gain), half + output.zero_point * 2**bits)
    if (rest := 32 - output.bits - bits) > 0:
        shares = e.times(shares, 2**rest)
    return e.high_bytes(shares, 32 - output.bits, output)


def roots_of_terms(builder: Builder, x: Tensor) -> Tensor:
    """`exp((x - max) / 2) - 1`. Eight bits of the terms themselves would lose a long tail."""
    below, halved = below_row_maxima(builder, x), QuantParams((x.q.scale / 2,), INT8_MAX)
    inputs = [below, builder.scalar("half", 0.5, QuantParams((0.5,)))]
    below = builder.emit(ops.Mul(), inputs, x.shape, halved, helper=True)
    roots = QuantParams((1 / INT8_STEPS,), INT8_MAX)
    return builder.emit(ops.Elu(), [below], x.shape, roots, helper=True)


def bytes_of(builder: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Two int8 tensors that add up to an int16 one. Where it is not negative, neither are they."""
    e, wide = Int32(builder), builder.raw(x)
    high = e.high_bytes(wide, 8, QuantParams((256 * x.q.scale,)))
    return high, e.high_bytes(e.plus(wide, INT8_MIN), 0, QuantParams((x.q.scale,), INT8_MIN))
