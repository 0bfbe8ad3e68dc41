"""Sigmoid, tanh and softmax, whose output ranges the runtime fixes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.ops.base import Call, Lowering, Op, ScaleRule, Uncovered, spelled
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, with_last
from qat.tflite.ops import activations as runtime


class FixedRange(Op):
    rule = ScaleRule.FIXED
    absorbs_clamp = False
    # A loss takes the logarithm of a probability, and rounding to 1/256 would wreck its gradient.
    is_probability = True
    operator: runtime.FixedRange

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.fixed = self.operator.output_quantization

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,) = job.operands
        return x.held_in(builder.emit(self.operator, [x.tensor], x.tensor.shape, job.output))


class Sigmoid(FixedRange):
    operator = runtime.Logistic()

    def compute(self, call: Call) -> Tensor:
        return call.operands[0].sigmoid()


class Tanh(FixedRange):
    operator = runtime.Tanh()
    is_probability = False

    def compute(self, call: Call) -> Tensor:
        return call.operands[0].tanh()


class Softmax(FixedRange):
    """The setting is the axis."""

    operator = runtime.Softmax()

    def compute(self, call: Call) -> Tensor:
        return call.operands[0].softmax(call.settings[0])

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,) = job.operands
        order = with_last(job.layer.settings[0], len(x.shape))
        arranged = Value.stored(builder.arrange(x, order), order)
        return super().lower(builder, job._replace(operands=[arranged]))


SIGMOID, TANH, SOFTMAX = Sigmoid("sigmoid"), Tanh("tanh"), Softmax("softmax")


@spelled(
    *(torch.sigmoid, Tensor.sigmoid, F.sigmoid, torch.special.expit),
    inplace=(torch.sigmoid_, Tensor.sigmoid_),
)
def _sigmoid(input: Tensor) -> Call:
    return Call(SIGMOID, (input,))


@spelled(torch.tanh, Tensor.tanh, F.tanh, inplace=(torch.tanh_, Tensor.tanh_))
def _tanh(input: Tensor) -> Call:
    return Call(TANH, (input,))


@spelled(torch.softmax, Tensor.softmax, torch.special.softmax)
def _softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Call:
    if dtype not in (None, torch.float32, input.dtype) or input.dim() == 0:
        raise Uncovered("with dtype=, or of a scalar")
    return Call(SOFTMAX, (input,), (dim % input.dim(),))


@spelled(F.softmax)
def _functional_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None
) -> Call:
    implied = 0 if input.dim() in (0, 1, 3) else 1
    return _softmax(input, implied if dim is None else dim, dtype)
