"""A sum that is divided by a count, as in the mean of a padded sequence.

No one range could hold the sums of both short and long sequences, so the two are one op.
"""

import math

import torch
from torch import Tensor

from qat.core.masks import spread
from qat.core.op import Call, FakeQuantizer, FusedOpSpec, Lowering, Op
from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import INT16_MAX, QuantParams, shift_safe_scale
from qat.ops.broadcasting import lower_broadcast
from qat.ops.reductions import ReductionSettings
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_WEIGHT, _CORRECTION = QuantParams((2.0**-15,), bits=16), QuantParams((2.0**-14,), bits=16)


class MaskedMean(Op):
    """The operands are the terms and the count."""

    absorbs_clamp = False
    most_axes = 8

    def merged(self, first: FusedOpSpec, second: FusedOpSpec, terms: int) -> FusedOpSpec | None:
        if (first.op.name, second.op.name) != ("sum", "div") or terms > INT16_MAX:
            return None
        return first._replace(op=self)

    def merged_call(self, first: Call, second: Call) -> Call:
        return Call(self, (first.operands[0], second.operands[1]), first.settings)

    def data_operands(self, settings: ReductionSettings) -> int:
        return 1

    def is_fitted_to_size(self, settings: ReductionSettings) -> bool:
        return True

    def compute(self, call: Call[ReductionSettings]) -> Tensor:
        x, count = call.operands
        return x.sum(*call.settings) / count

    def fake_quantize_inputs(self, call: Call, quantizer: FakeQuantizer) -> Call:
        return call

    def lower(self, builder: Builder, job: Lowering[ReductionSettings]) -> Value:
        """A product with int16 weights just under 1 / count, and then what those fall short by."""
        (x,), (count,), (summed, keepdim), output = (
            job.operands,
            job.plain,
            job.settings,
            job.output,
        )
        assert output is not None
        kept = [a for a in range(len(x.shape)) if keepdim or a not in summed]
        shape = [1 if axis in summed else x.shape[axis] for axis in kept]
        count = (count.round() if count.is_floating_point() else count).int().expand(shape)
        # The axes along which the count is the same are the product's columns.
        varying = [a for a, n in enumerate(job.masks.least_shape(count)) if n > 1]
        count = count[tuple(slice(None) if a in varying else 0 for a in range(len(shape)))]
        rows = [kept[axis] for axis in varying]
        columns = [axis for axis in kept if axis not in (*rows, *summed)]
        sizes = [math.prod(x.shape[a] for a in axes) for axes in (rows, summed, columns)]

        count = (count + (count == 0).int()).clamp(-INT16_MAX, INT16_MAX).reshape(-1, 1, 1)
        levels = _quotient(INT16_MAX, count)
        correction = _quotient(round(1 / _WEIGHT.scale / _CORRECTION.scale), levels * count)
        weights = spread(builder, job.masks.levels(levels, _WEIGHT), (sizes[0], 1, sizes[1]))

        finer = 128 if output.bits == 8 else 1
        x = builder.convert(x, QuantParams((x.tensor.q.scale / finer,), bits=16))
        terms = builder.reshape(builder.arrange(x, (*rows, *summed, *columns)), tuple(sizes))
        least = shift_safe_scale(terms.q.max_abs**2, terms.q.scale * _WEIGHT.scale)
        wide = QuantParams((max(output.scale / finer, least),), bits=16)
        inputs = [weights.tensor, terms]
        near = builder.emit(ops.BatchMatMul(), inputs, (sizes[0], 1, sizes[2]), wide, helper=True)
        factors = [Value.stored(near), Value.stored(job.masks.levels(correction, _CORRECTION))]
        mean = builder.convert(
            lower_broadcast(builder, ops.Mul(), factors, wide, UNBOUNDED), output
        )
        order = (*rows, *(axis for axis in kept if axis not in rows))
        return Value.held(mean.tensor, tuple(shape), tuple(map(kept.index, order)))


def _quotient(number: int, divisor: Tensor) -> Tensor:
    return torch.div(divisor.new_tensor(number), divisor, rounding_mode="trunc")


MASKED_MEAN = MaskedMean("masked_mean")
