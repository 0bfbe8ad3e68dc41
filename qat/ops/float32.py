"""Integer layers on float32 tensors, which XNNPACK takes. They need `Config(allow_float=True)`.

They are still exact. IEEE 754 fixes the result of each elementwise op here. A sum, whose order is
the kernel's choice, only ever has whole terms and a total within 2**24, so nothing is rounded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from qat.core.op import UNBOUNDED
from qat.numerics.scales import FLOAT32_WHOLE_MAX, INT16_MIN, QuantParams
from qat.ops.int32 import has_slow_int16
from qat.ops.int32_attention import roots_of_terms
from qat.ops.int32_norm import Settings
from qat.ops.rows import reduce_rows
from qat.tflite import ops
from qat.tflite.agreement.whole_sums import FEWEST_FLOAT_WEIGHTS
from qat.tflite.builder import Bounds, Builder
from qat.tflite.graph import Operator, Tensor

Operand = Tensor | torch.Tensor | float  # a constant lies along the last axis

LONGEST_FLOAT_ROW = 2**13  # in which a term of a sum still has 11 bits
_TINY = 2.0**-6  # of a squared unit, so that an even row divides by no zero
# Each step of an unrolled layer asks about the same weights.
_DROPPED_BITS: WeakKeyDictionary[Tensor, int] = WeakKeyDictionary()


def may_use_float32(builder: Builder) -> bool:
    return builder.allows_float and has_slow_int16(builder)


@dataclass
class _Float32:
    builder: Builder

    def tensor(self, x: Operand) -> Tensor:
        if isinstance(x, Tensor):
            return x
        values = torch.as_tensor(x).to("cpu", torch.float32).reshape(-1)
        return self.builder.constant(f"{self.builder.scope}/numbers", values)

    def emit(self, operator: Operator, *operands: Operand) -> Tensor:
        inputs = list(map(self.tensor, operands))
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in inputs))
        return self.builder.emit(operator, inputs, shape, None, helper=True)

    def plus(self, a: Operand, b: Operand) -> Tensor:
        return self.emit(ops.Add(), a, b)

    def times(self, a: Operand, b: Operand) -> Tensor:
        return self.emit(ops.Mul(), a, b)

    def over(self, a: Operand, b: Tensor) -> Tensor:
        return self.emit(ops.Div(), a, b)

    def whole(self, x: Tensor, low: int, high: int) -> Tensor:
        """The clamp costs XNNPACK nothing, and lets a proof bound the sums that follow."""
        return self.emit(
            ops.Round(), self.emit(ops.Minimum(), self.emit(ops.Maximum(), x, low), high)
        )

    def reduce(self, kind: type[ops.Mean], x: Tensor) -> Tensor:
        return reduce_rows(self.builder, kind(True), x, None)

    def whole_sum(self, x: Tensor) -> Tensor:
        most = FLOAT32_WHOLE_MAX // x.shape[-1]
        return self.reduce(ops.Sum, self.whole(x, -most, most))

    def root(self, x: Tensor, low: float, high: float) -> Tensor:
        """XNNPACK's own is approximate. This is the lowest tangent, and two of Newton's steps."""
        count = math.ceil(math.log(high / low, 4)) + 1
        roots = math.sqrt(low) * 2.0 ** torch.arange(count, dtype=torch.float64, device="cpu")
        rough = self.reduce(ops.ReduceMin, self.plus(self.times(x, 0.5 / roots), roots / 2))
        for _ in range(2):
            rough = self.times(self.plus(self.over(x, rough), rough), 0.5)
        return rough

    def quantize(self, steps: Tensor, q: QuantParams, bounds: Bounds = UNBOUNDED) -> Tensor:
        """Rounded first, since processors differ in how QUANTIZE does."""
        low, high = (q.level(bound) - q.zero_point for bound in bounds)
        real = self.times(self.whole(steps, low, high), q.scale)
        return self.builder.emit(ops.Quantize(), [real], real.shape, q)


def float32_norm(builder: Builder, x: Tensor, settings: Settings, q: QuantParams) -> Tensor:
    """Over the last axis."""
    e, size, (scale, lowest, highest) = _Float32(builder), x.shape[-1], x.q.row
    most = FLOAT32_WHOLE_MAX // size
    # In these units, a whole row's sum just fits.
    unit = max(-lowest, highest) * scale / most
    wide = e.times(builder.requantize(x, None), 1 / unit)
    if settings.centres:
        wide = e.plus(wide, e.times(e.whole_sum(wide), -1 / size))
    squares, eps = e.times(wide, wide), settings.eps / unit**2 + _TINY
    gain = e.over(most, e.plus(e.reduce(ops.ReduceMax, squares), eps))
    total = e.plus(e.whole_sum(e.times(squares, gain)), e.times(gain, eps * size))
    variance = e.over(total, e.times(gain, size))
    normal = e.times(wide, e.over(1, e.root(variance, eps, eps + 4 * most**2)))
    steps = e.plus(e.times(normal, settings.weight / q.scale), settings.bias / q.scale)
    return e.quantize(steps, q)


def float32_softmax(builder: Builder, x: Tensor, q: QuantParams) -> Tensor:
    """Of int8 scores, over the last axis."""
    e, most = _Float32(builder), FLOAT32_WHOLE_MAX // x.shape[-1]
    roots = e.plus(builder.requantize(roots_of_terms(builder, x), None), 1)
    terms = e.times(e.times(roots, roots), most)
    return e.quantize(e.times(terms, e.over(1 / q.scale, e.whole_sum(terms))), q)


def takes_float32_product(builder: Builder, x: Tensor, weights: Tensor) -> bool:
    if not (may_use_float32(builder) and (x.dtype, weights.dtype) == ("int16", "int8")):
        return False
    return weights.size >= FEWEST_FLOAT_WEIGHTS and _dropped_bits(weights) <= 8


def _dropped_bits(weights: Tensor) -> int:
    """Those that an int16 input must lose for its sums to be exact."""
    if weights not in _DROPPED_BITS:
        assert weights.data is not None
        l1_norm = int(weights.data.flatten(1).int().abs().sum(1).max())
        excess = max(l1_norm, 1) * -INT16_MIN / FLOAT32_WHOLE_MAX
        _DROPPED_BITS[weights] = max(0, math.ceil(math.log2(excess)))
    return _DROPPED_BITS[weights]


def float32_product(
    builder: Builder,
    inputs: Sequence[Tensor],
    q: QuantParams,
    bounds: Bounds = UNBOUNDED,
    spare_bits: int = 0,
) -> Tensor:
    """A 1x1 convolution of int16, which may lose its lowest `spare_bits`.

    If it would have to lose more, its high and low bytes are images of their own.
    """
    e, (x, weights, bias) = _Float32(builder), inputs
    assert bias.data is not None
    is_split = (bits := _dropped_bits(weights)) > spare_bits
    step, rows = 2 ** (8 if is_split else bits), (1, 1, x.size // x.shape[3], x.shape[3])
    wide = e.times(builder.requantize(builder.reshape(x, rows), None), 1 / x.q.scale / step)
    if is_split:
        high = e.emit(ops.Round(), wide)
        wide = builder.concatenate([high, e.times(e.emit(ops.Sub(), wide, high), step)], 0)
    wide = e.whole(wide, INT16_MIN // step, -INT16_MIN // step)
    inputs = [wide, builder.whole_numbers(weights), e.tensor(torch.zeros(bias.size))]
    sums = builder.emit(ops.Conv2d(), inputs, (*wide.shape[:3], bias.size), None, helper=True)
    if is_split:
        high, low = builder.split(sums, 0, 2)
        sums = e.plus(high, e.times(low, 1 / step))
    multipliers = torch.tensor(bias.q.scales, dtype=torch.float64, device="cpu") * step / q.scale
    result = e.quantize(e.times(e.plus(sums, bias.data / step), multipliers), q, bounds)
    return builder.reshape(result, (*x.shape[:3], bias.size))
