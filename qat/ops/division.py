"""Division, as a product with the reciprocal. The runtime's DIV is wrong for small numerators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qat.core.masks import Intent
from qat.core.op import (
    Affine,
    Call,
    FakeQuantizer,
    FusedOpSpec,
    InnerValues,
    Lowering,
    Op,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.numerics.scales import QScheme
from qat.ops.arithmetic import MUL, Scalar
from qat.ops.masking import Effect, is_gain, masking_call
from qat.ops.pointwise import RECIPROCAL, moved_off_zero
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class Div(Op):
    """The divisor is the last operand. If it is the only one, the settings hold the numerator."""

    saves_operands = is_elementwise = True
    activation_bits = (8,)

    def compute(self, call: Call[Scalar | None]) -> Tensor:
        numerator = call.operands[0] if call.settings is None else call.settings.value
        return numerator / call.operands[-1]

    def mask_operand(
        self, call: Call, from_integers: Sequence[bool | None]
    ) -> tuple[int, Intent] | None:
        is_scaling = list(from_integers) == [False, None] and is_gain(call.operands[1])
        return (1, Intent.FOLLOWING) if is_scaling else None

    def with_mask(self, call: Call, position: int) -> Call:
        return masking_call(call.operands[0], call.operands[1], Effect.DIVIDES)

    def affine_role(self, settings: Scalar | None, position: int) -> str | None:
        return "gain" if settings is None and position == 0 else None

    def affine(self, call: Call[Scalar | None], position: int) -> Affine:
        return Affine(call.operands[1].float().reciprocal())

    def inner_tensors(self, spec: FusedOpSpec) -> Mapping[str, QScheme]:
        return {"reciprocal": QScheme.INT8}

    def compute_with_inner(self, call: Call[Scalar | None]) -> tuple[Tensor, InnerValues]:
        return self.compute_safely(call), _inner_values(call)

    def fake_quantize_inputs(self, call: Call[Scalar | None], quantizer: FakeQuantizer) -> Call:
        call = moved_off_zero(call, quantizer, 0.5)
        quantizer.observe_inner(_inner_values(call))
        return call

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        stored = constant.float().reciprocal() if position else constant
        return super().lower_constant(builder, job, position, stored)

    def lower(self, builder: Builder, job: Lowering[Scalar | None]) -> Value:
        *terms, divisor = job.operands
        if divisor.tensor.data is None:
            inverse = RECIPROCAL.emit(builder, divisor.tensor, job.inner.get("reciprocal"))
            divisor = divisor.held_in(inverse)
        return MUL.lower(builder, job._replace(operands=[*terms, divisor]))


def _inner_values(call: Call) -> InnerValues:
    return {"reciprocal": [call.operands[-1].detach().reciprocal()]}


DIV = Div("div")


@register_op(
    *(torch.div, torch.divide, torch.true_divide, Tensor.div, Tensor.divide, Tensor.true_divide),
    Tensor.__truediv__,
    inplace=(Tensor.div_, Tensor.divide_, Tensor.__itruediv__),
)
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Call:
    if rounding_mode is not None or (not isinstance(other, Tensor) and other == 0):
        raise UnsupportedOp("with rounding_mode, or by zero")
    if not isinstance(other, Tensor):
        return MUL.parse(input, 1 / other)
    if isinstance(input, Tensor):
        return Call(DIV, (input, other), None)
    return Call(DIV, (other,), Scalar(input, 0))


@register_op(Tensor.__rtruediv__)
def _reversed_div(input: Tensor, other: Any) -> Call:
    return _div(other, input)
