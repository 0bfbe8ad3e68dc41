"""Add, sub, mul, maximum and minimum, with broadcasting."""

from typing import Any

import torch
from torch import Tensor

from qat.numerics.scales import Quantization, shift_safe_scale
from qat.ops.base import Call, Lowering, Op, ScaleRule, Uncovered, spelled
from qat.ops.constants import lower_constant
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value, cheapest_order, permuted
from qat.tflite.ops import arithmetic as runtime


class Binary(Op):
    """Two operands; or one, with a Python number and its position as the settings."""

    is_elementwise = True
    operator: Operator

    def combine(self, first: Any, second: Any) -> Tensor:
        raise NotImplementedError

    def least_scale(self, first: Quantization, second: Quantization) -> float:
        """The least output scale that the kernel can reach from these inputs."""
        return max(first.scale, second.scale) * 2.0 ** (2 - runtime.ADD_HEADROOM_BITS[first.bits])

    def compute(self, call: Call) -> Tensor:
        terms: list[Any] = list(call.operands)
        if call.settings:
            number, position = call.settings
            terms.insert(position, number)
        return self.combine(*terms)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        terms, output = list(job.operands), job.output
        if job.layer.settings:
            number, position = job.layer.settings
            scalar = torch.tensor(float(number), dtype=torch.float32, device="cpu")
            terms.insert(position, lower_constant(builder, scalar, job.layer))
        if output:
            output = output.widened_to(self.least_scale(*(term.tensor.q for term in terms)))

        shape = tuple(torch.broadcast_shapes(*(term.shape for term in terms)))
        terms = [
            term.reshaped((1,) * (len(shape) - len(term.shape)) + term.shape) for term in terms
        ]
        spread = [term for term in terms if term.tensor.size > 1]
        if len({(term.shape, term.layout) for term in spread}) == 1:
            # Equal layouts and scalars combine as they lie, whatever order that is.
            like = spread[0]
            inputs = [
                builder.reshape(term.tensor, like.tensor.shape if term in spread else (1,))
                for term in terms
            ]
            return like.held_in(
                builder.emit_clamped(
                    self.operator, inputs, like.tensor.shape, output, job.layer.bounds
                )
            )
        order = cheapest_order(terms)
        inputs = [builder.arrange(term, order) for term in terms]
        stored = permuted(shape, order)
        result = builder.emit_clamped(self.operator, inputs, stored, output, job.layer.bounds)
        return Value.stored(result, order)

    def parse(self, input: Any, other: Any, *, alpha: float = 1) -> Call:
        if alpha != 1:
            raise Uncovered("with alpha=")
        if isinstance(input, Tensor) and isinstance(other, Tensor):
            return Call(self, (input, other))
        if isinstance(input, Tensor):
            return Call(self, (input,), (other, 1))
        return Call(self, (other,), (input, 0))


class Add(Binary):
    operator = runtime.Add()

    def combine(self, first: Any, second: Any) -> Tensor:
        return first + second


class Sub(Binary):
    operator = runtime.Sub()

    def combine(self, first: Any, second: Any) -> Tensor:
        return first - second


class Mul(Binary):
    operator = runtime.Mul()
    saves_operands = True

    def combine(self, first: Any, second: Any) -> Tensor:
        return first * second

    def least_scale(self, first: Quantization, second: Quantization) -> float:
        return shift_safe_scale(first.reach**2, first.scale * second.scale)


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

    def least_scale(self, first: Quantization, second: Quantization) -> float:
        return 0

    def lower(self, builder: Builder, job: Lowering) -> Value:
        operands = [builder.convert(x, job.output) for x in job.operands]
        return super().lower(builder, job._replace(operands=operands))


ADD, SUB, MUL = Add("add"), Sub("sub"), Mul("mul")
MAXIMUM, MINIMUM = Extremum("maximum", runtime.Maximum()), Extremum("minimum", runtime.Minimum())
spelled(torch.maximum, Tensor.maximum)(MAXIMUM.parse)
spelled(torch.minimum, Tensor.minimum)(MINIMUM.parse)

spelled(
    *(torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__),
    inplace=(Tensor.add_, Tensor.__iadd__),
)(ADD.parse)
spelled(
    *(torch.sub, torch.subtract, Tensor.sub, Tensor.subtract, Tensor.__sub__),
    inplace=(Tensor.sub_, Tensor.subtract_, Tensor.__isub__),
)(SUB.parse)
spelled(
    *(torch.mul, torch.multiply, Tensor.mul, Tensor.multiply, Tensor.__mul__, Tensor.__rmul__),
    inplace=(Tensor.mul_, Tensor.multiply_, Tensor.__imul__),
)(MUL.parse)


@spelled(torch.rsub, Tensor.__rsub__)
def _reversed_sub(input: Tensor, other: Any, *, alpha: float = 1) -> Call:
    return SUB.parse(other, input, alpha=alpha)
