"""Division, as a product with the reciprocal. The runtime's DIV is wrong for small numerators."""

from typing import Any

import torch
from torch import Tensor

from qat.numerics.scales import Format
from qat.ops.arithmetic import MUL
from qat.ops.base import Call, Lowering, Op, Uncovered, spelled
from qat.ops.pointwise import RECIPROCAL
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class Div(Op):
    """The divisor is the last operand. With only one, the setting is the number to divide."""

    saves_operands = is_elementwise = is_singular = True
    int16_targets = ()
    inner_formats = (Format.INT8,)

    def compute(self, call: Call) -> Tensor:
        return (*call.settings, *call.operands)[0] / call.operands[-1]

    def inner_values(self, call: Call) -> list[Tensor]:
        return [call.operands[-1].detach().reciprocal()]

    def constant_operand(self, position: int, constant: Tensor) -> Tensor:
        return constant.float().reciprocal() if position else constant

    def lower(self, builder: Builder, job: Lowering) -> Value:
        *terms, divisor = job.operands
        if divisor.tensor.data is None:
            inner = job.inner[0] if job.output else None
            divisor = divisor.held_in(RECIPROCAL.emit(builder, divisor.tensor, inner))
        layer = job.layer._replace(settings=(*job.layer.settings, 0) if job.layer.settings else ())
        return MUL.lower(builder, job._replace(layer=layer, operands=[*terms, divisor]))


DIV = Div("div")


@spelled(
    *(torch.div, torch.divide, torch.true_divide, Tensor.div, Tensor.divide, Tensor.true_divide),
    Tensor.__truediv__,
    inplace=(Tensor.div_, Tensor.divide_, Tensor.__itruediv__),
)
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Call:
    if rounding_mode is not None or (not isinstance(other, Tensor) and other == 0):
        raise Uncovered("with rounding_mode, or by zero")
    if not isinstance(other, Tensor):
        return MUL.parse(input, 1 / other)
    return Call(DIV, (input, other)) if isinstance(input, Tensor) else Call(DIV, (other,), (input,))


@spelled(Tensor.__rtruediv__)
def _reversed_div(input: Tensor, other: Any) -> Call:
    return _div(other, input)
