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
from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import QScheme, QuantParams
from qat.ops.arithmetic import MUL, Scalar
from qat.ops.block_scaling import as_int16, divide, up_to
from qat.ops.broadcasting import lower_broadcast
from qat.ops.masking import Effect, is_gain, masking_call
from qat.ops.pointwise import RECIPROCAL, moved_off_zero
from qat.ops.tables import tabulate
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_FEWEST_LEVELS = 32


class Div(Op):
    """The divisor is the last operand. If it is the only one, the settings hold the numerator."""

    saves_operands = is_elementwise = True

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
        return {"reciprocal": QScheme.INT8} if spec.bits == 8 else {}

    def compute_with_inner(self, call: Call[Scalar | None]) -> tuple[Tensor, InnerValues]:
        return self.compute_safely(call), _inner_values(call)

    def fake_quantize_inputs(self, call: Call[Scalar | None], quantizer: FakeQuantizer) -> Call:
        is_whole_step = call.settings is None and quantizer.spec.bits == 8
        call = moved_off_zero(call, quantizer, 1 if is_whole_step else 0.5)
        quantizer.observe_inner(_inner_values(call))
        return call

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        stored = constant.float().reciprocal() if position else constant
        return super().lower_constant(builder, job, position, stored)

    def lower(self, builder: Builder, job: Lowering[Scalar | None]) -> Value:
        (*terms, divisor), output = job.operands, job.output
        source = divisor.tensor
        if source.data is not None:
            return MUL.lower(builder, job)
        inverses = job.inner.get("reciprocal") if output else None
        if output is None or (inverses and _holds_reciprocals(inverses, source.q)):
            inverse = divisor.held_in(RECIPROCAL.emit(builder, source, inverses))
            return MUL.lower(builder, job._replace(operands=[*terms, inverse]))
        if job.settings is not None:
            number, half = job.settings.value, source.q.scale / 2
            result = divisor.held_in(
                tabulate(builder, source, output, lambda x: number / x.where(x != 0, half))
            )
        elif output.bits == 16:
            result = divide(builder, terms[0], divisor, output)
        else:
            result = _divide_int8(builder, terms[0], divisor, output)
        return result.held_in(builder.clamp(result.tensor, job.spec.activation_range))


def _inner_values(call: Call) -> InnerValues:
    return {"reciprocal": [call.operands[-1].detach().reciprocal()]}


def _holds_reciprocals(inverses: QuantParams, divisors: QuantParams) -> bool:
    """Whether the observed int8 range leaves even that of the greatest divisor enough levels."""
    scale, lowest, highest = divisors.row
    return 1 / (scale * max(-lowest, highest)) >= _FEWEST_LEVELS * inverses.scale


def _divide_int8(builder: Builder, x: Value, divisor: Value, output: QuantParams) -> Value:
    """The reciprocals are int16, which holds those of all 255 levels. Zero counts as one step."""
    x, source = as_int16(builder, x), divisor.tensor
    inverses = tabulate(builder, source, up_to(1 / source.q.scale), torch.reciprocal)
    finer = QuantParams(
        (max(output.scale / 128, MUL.least_scale(x.tensor.q, inverses.q)),), bits=16
    )
    terms = [x, divisor.held_in(inverses)]
    return builder.convert(lower_broadcast(builder, MUL.operator, terms, finer, UNBOUNDED), output)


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
