"""Add, sub, mul, maximum and minimum, with broadcasting."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.constants import lower_constant
from qat.core.op import (
    BLOCKING,
    Call,
    Lowering,
    Op,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.numerics.scales import QuantParams, shift_safe_scale
from qat.ops.broadcasting import least_sum_scale, lower_broadcast
from qat.ops.masking import MASK, MaskSettings
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value
from qat.tflite.ops import arithmetic as runtime


class Scalar(NamedTuple):
    """A Python number in place of one of two operands."""

    value: float
    position: int


class Binary(Op):
    is_elementwise = True
    operator: Operator

    def combine(self, first: Any, second: Any) -> Tensor:
        raise NotImplementedError

    def least_scale(self, first: QuantParams, second: QuantParams) -> float:
        """The least output scale that the kernel can reach from these inputs."""
        return least_sum_scale(first, second)

    def compute(self, call: Call[Scalar | None]) -> Tensor:
        terms: list[Any] = list(call.operands)
        if call.settings is not None:
            terms.insert(call.settings.position, call.settings.value)
        return self.combine(*terms)

    def lower(self, builder: Builder, job: Lowering[Scalar | None]) -> Value:
        terms, output = list(job.operands), job.output
        if job.settings is not None:
            scalar = torch.tensor(float(job.settings.value), dtype=torch.float32, device="cpu")
            constant = lower_constant(builder, scalar, job.spec.constant_bits)
            terms.insert(job.settings.position, constant)
        if output:
            output = output.widened_to(self.least_scale(*(term.tensor.q for term in terms)))
        return lower_broadcast(builder, self.operator, terms, output, job.spec.activation_range)

    def parse(self, input: Any, other: Any, *, alpha: float = 1) -> Call:
        if alpha != 1:
            raise UnsupportedOp("with alpha=")
        if isinstance(input, Tensor) and isinstance(other, Tensor):
            return Call(self, (input, other), None)
        if isinstance(input, Tensor):
            return Call(self, (input,), Scalar(other, 1))
        return Call(self, (other,), Scalar(input, 0))


class Add(Binary):
    operator = runtime.Add()

    def combine(self, first: Any, second: Any) -> Tensor:
        return first + second

    def mask_position(self, call: Call, from_integers: Sequence[bool | None]) -> int | None:
        if False not in from_integers:  # there are no scores
            return None
        for position, (x, is_mask) in enumerate(zip(call.operands, from_integers, strict=True)):
            if x.is_floating_point() and ((x <= BLOCKING).any() if is_mask is None else is_mask):
                return position
        return None

    def with_mask(self, call: Call, position: int) -> Call:
        scores, mask = call.operands[1 - position], call.operands[position]
        return Call(MASK, (scores,), MaskSettings(True, mask))


class Sub(Binary):
    operator = runtime.Sub()

    def combine(self, first: Any, second: Any) -> Tensor:
        return first - second


class Mul(Binary):
    operator = runtime.Mul()
    saves_operands = True

    def combine(self, first: Any, second: Any) -> Tensor:
        return first * second

    def least_scale(self, first: QuantParams, second: QuantParams) -> float:
        return shift_safe_scale(first.max_abs**2, first.scale * second.scale)


class Extremum(Binary):
    """The runtime compares raw values, so both operands are brought to the output's scale."""

    rule = ScaleRule.SAME
    rounds = False
    saves_operands = True

    def __init__(self, name: str, operator: Operator) -> None:
        super().__init__(name)
        self.operator = operator

    def combine(self, first: Any, second: Any) -> Tensor:
        return getattr(torch, self.name)(first, second)

    def least_scale(self, first: QuantParams, second: QuantParams) -> float:
        return 0

    def lower(self, builder: Builder, job: Lowering) -> Value:
        operands = [builder.convert(x, job.output) for x in job.operands]
        return super().lower(builder, job._replace(operands=operands))


ADD, SUB, MUL = Add("add"), Sub("sub"), Mul("mul")
MAXIMUM, MINIMUM = Extremum("maximum", runtime.Maximum()), Extremum("minimum", runtime.Minimum())
register_op(torch.maximum, Tensor.maximum)(MAXIMUM.parse)
register_op(torch.minimum, Tensor.minimum)(MINIMUM.parse)

register_op(
    *(torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__),
    inplace=(Tensor.add_, Tensor.__iadd__),
)(ADD.parse)
register_op(
    *(torch.sub, torch.subtract, Tensor.sub, Tensor.subtract, Tensor.__sub__),
    inplace=(Tensor.sub_, Tensor.subtract_, Tensor.__isub__),
)(SUB.parse)
register_op(
    *(torch.mul, torch.multiply, Tensor.mul, Tensor.multiply, Tensor.__mul__, Tensor.__rmul__),
    inplace=(Tensor.mul_, Tensor.multiply_, Tensor.__imul__),
)(MUL.parse)


@register_op(torch.rsub, Tensor.__rsub__)
def _reversed_sub(input: Tensor, other: Any, *, alpha: float = 1) -> Call:
    return SUB.parse(other, input, alpha=alpha)
