"""Add, sub, mul, maximum and minimum, with broadcasting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.constants import lower_constant
from qat.core.masks import Intent
from qat.core.op import (
    BLOCKING,
    Affine,
    Call,
    Lowering,
    Op,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.numerics.scales import QuantParams, shift_safe_scale
from qat.ops.broadcasting import least_sum_scale, lower_broadcast
from qat.ops.masking import Effect, intent_of, is_gain, masking_call
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value
from qat.tflite.ops import arithmetic as runtime

_NEAR = 0.99, 1.13  # factors by which a scale moves so that runtimes agree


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

    def other_term(self, call: Call[Scalar | None], position: int) -> Tensor | float:
        return call.operands[1 - position] if call.settings is None else call.settings.value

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


class Sum(Binary):
    """Before a softmax, a term of it is a mask or a bias."""

    effect: Effect
    owns_result = True

    def affine_role(self, settings: Scalar | None, position: int) -> str:
        return "offset"

    def mask_operand(
        self, call: Call, from_integers: Sequence[bool | None]
    ) -> tuple[int, Intent] | None:
        if False not in from_integers or call.settings is not None:  # there are no scores
            return None
        for position in self.mask_terms:
            if from_integers[position]:
                return position, Intent.PLAIN
            x = call.operands[position]
            if from_integers[position] is None and x.numel() and not x.is_meta:
                intent = intent_of(-x.float() if self.effect is Effect.SUBTRACTS else x)
                return None if intent is None else (position, intent)
        return None

    def with_mask(self, call: Call, position: int) -> Call:
        return masking_call(call.operands[1 - position], call.operands[position], self.effect)


class Add(Sum):
    operator = runtime.Add()
    mask_terms, effect = (0, 1), Effect.ADDS
    is_sum = True

    def combine(self, first: Any, second: Any) -> Tensor:
        return first + second

    def affine(self, call: Call[Scalar | None], position: int) -> Affine:
        return Affine(offset=self.other_term(call, position))


class Sub(Sum):
    operator = runtime.Sub()
    mask_terms, effect = (1,), Effect.SUBTRACTS

    def combine(self, first: Any, second: Any) -> Tensor:
        return first - second

    def affine(self, call: Call[Scalar | None], position: int) -> Affine:
        is_first = position == 0 if call.settings is None else call.settings.position == 1
        other = self.other_term(call, position)
        return Affine(offset=-1.0 * other) if is_first else Affine(-1.0, other)


class Mul(Binary):
    operator = runtime.Mul()
    saves_operands = owns_result = takes_widened = True

    def combine(self, first: Any, second: Any) -> Tensor:
        return first * second

    def affine_role(self, settings: Scalar | None, position: int) -> str | None:
        return "gain" if settings is None or 0 < abs(settings.value) < math.inf else None

    def affine(self, call: Call[Scalar | None], position: int) -> Affine:
        return Affine(self.other_term(call, position))

    def lower(self, builder: Builder, job: Lowering[Scalar | None]) -> Value:
        """A positive number changes only the scale, also where lowering has moved the operand's."""
        q, planned = job.operands[0].quantization, job.output
        if job.settings is not None and q and planned and planned != builder.pinned:
            scaled = replace(q, scales=(q.scale * job.settings.value,))
            is_alike = (scaled.bits, scaled.zero_point) == (planned.bits, planned.zero_point)
            if is_alike and _NEAR[0] < scaled.scale / planned.scale < _NEAR[1]:
                job = job._replace(output=scaled)
        return super().lower(builder, job)

    def least_scale(self, first: QuantParams, second: QuantParams) -> float:
        return shift_safe_scale(first.max_abs**2, first.scale * second.scale)

    def mask_operand(
        self, call: Call[Scalar | None], from_integers: Sequence[bool | None]
    ) -> tuple[int, Intent] | None:
        if call.settings is not None:
            return (1, Intent.FOLLOWING) if 0 < call.settings.value < math.inf else None
        found = [i for i, x in enumerate(call.operands) if from_integers[i] is None and is_gain(x)]
        return (found[0], Intent.FOLLOWING) if found else None

    def with_mask(self, call: Call[Scalar | None], position: int) -> Call:
        gain = call.operands[position] if call.settings is None else call.settings.value
        return masking_call(call.operands[1 - position], gain, Effect.MULTIPLIES)

    def is_huge(self, settings: Scalar | None) -> bool:
        return settings is not None and -abs(settings.value) <= BLOCKING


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

    def mask_operand(
        self, call: Call, from_integers: Sequence[bool | None]
    ) -> tuple[int, Intent] | None:
        """A floor that keeps masked scores finite, as they already are."""
        if self.name != "maximum" or list(from_integers) != [False, None]:
            return None
        floor = call.operands[1]
        is_blocking = floor.numel() == 1 and not floor.is_meta and bool(floor <= BLOCKING)
        return (1, Intent.FOLLOWING) if is_blocking else None

    def with_mask(self, call: Call, position: int) -> Call:
        return masking_call(call.operands[0], 1.0, Effect.MULTIPLIES)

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
