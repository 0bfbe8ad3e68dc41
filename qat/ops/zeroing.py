"""Zeros where a mask says so, as after a softmax or before a sum over time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qat.core.masks import ConstantMasks, Intent, MaskInputs
from qat.core.op import Call, Lowering, Op, ScaleRule
from qat.ops.broadcasting import broadcast_with
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_FAR = 1e30


class ZeroingSettings(NamedTuple):
    true_zeroes: bool
    mask: Any = None
    inputs: MaskInputs | None = None  # at export


class Zeroing(Op):
    rule = ScaleRule.SAME
    dynamic_settings = ("mask",)
    rounds = absorbs_clamp = False
    is_mask = takes_widened = True

    def compute(self, call: Call[ZeroingSettings]) -> Tensor:
        true_zeroes, mask, _ = call.settings
        return call.operands[0].masked_fill(mask if true_zeroes else ~mask, 0)

    def lower(self, builder: Builder, job: Lowering[ZeroingSettings]) -> Value:
        """As a clamp between two bounds, since every runtime has those at every type."""
        true_zeroes, mask, inputs = job.settings
        x = broadcast_with(builder, job.operands[0], mask.shape)
        mask = mask.reshape((1,) * (len(x.shape) - mask.dim()) + mask.shape)
        reach = (~mask if true_zeroes else mask) * _FAR
        q, inputs = x.quantization, inputs or ConstantMasks(builder)
        high, low = inputs.lower(reach, q), inputs.lower(-reach, q)
        capped = builder.emit(ops.Minimum(), [builder.arrange(x), high], x.shape, q, helper=True)
        return Value.stored(builder.emit(ops.Maximum(), [capped, low], x.shape, q))


class SpelledZeroing(Op):
    """The mask is still an operand, so that a result which depends on labels counts as a loss."""

    only_masks = True
    is_listed = False

    def compute(self, call: Call[ZeroingSettings]) -> Tensor:
        return ZEROING.compute(self.with_mask(call, 1))

    def mask_operand(
        self, call: Call, from_integers: Sequence[bool | None]
    ) -> tuple[int, Intent] | None:
        return (1, Intent.PLAIN) if from_integers[0] is False else None

    def with_mask(self, call: Call[ZeroingSettings], position: int) -> Call:
        return Call(ZEROING, call.operands[:1], call.settings._replace(mask=call.operands[1]))


ZEROING, _SPELLED = Zeroing("zero_fill"), SpelledZeroing("fill")


def zeroing_call(x: Tensor, mask: Tensor, value: Any, true_zeroes: bool) -> Call | None:
    """The call, if `value` is the number zero."""
    if isinstance(value, Tensor) or value != 0 or not x.is_floating_point():
        return None
    return Call(_SPELLED, (x, mask), ZeroingSettings(true_zeroes))
