"""Sigmoid, tanh, softmax and their kind, whose output ranges the runtime fixes."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.scales import ACTIVATION_SCALE_FLOOR, Quantization
from qat.numerics.tables import special_scale
from qat.ops.base import Call, Lowering, Op, ScaleRule, Uncovered, spelled
from qat.tflite import graph, ops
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
        result = self.emit(builder, x.tensor, job.output and self.fixed_at(job.output.bits))
        return builder.convert(x.held_in(result), job.output)

    def emit(self, builder: Builder, x: graph.Tensor, output: Quantization | None) -> graph.Tensor:
        return builder.emit(self.operator, [off_special_scales(builder, x)], x.shape, output)


def off_special_scales(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    """The input of a sigmoid or tanh, at a scale that the int16 kernels get right."""
    if x.dtype == "int16" and x.q.scale > 1:  # their rescaling would overflow
        return builder.convert(Value.stored(x), Quantization((1.0,), bits=16)).tensor
    # At two scales, the default interpreter has kernels of another kind.
    if builder.target == "xnnpack" and x.dtype == "int16" and special_scale(x.q.scale, True):
        return builder.convert(Value.stored(x), x.q.widened_to(x.q.scale * 1.002)).tensor
    return x


class Sigmoid(FixedRange):
    operator = runtime.Logistic()
    is_elementwise = True

    def compute(self, call: Call) -> Tensor:
        return call.operands[0].sigmoid()


class Tanh(FixedRange):
    operator = runtime.Tanh()
    is_elementwise = True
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

    def emit(self, builder: Builder, x: graph.Tensor, output: Quantization | None) -> graph.Tensor:
        if self is SOFTMAX and builder.target == "xnnpack" and x.dtype == "int8":
            # There, the int8 kernel is another one on each kind of processor.
            wide = Quantization((x.q.scale / 128,), bits=16).widened_to(ACTIVATION_SCALE_FLOOR)
            x, output = builder.convert(Value.stored(x), wide).tensor, self.fixed_at(16)
        if self is NORMALIZE and len(x.shape) > 4:  # the kernel's limit
            rows = builder.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
            return builder.reshape(builder.emit(self.operator, [rows], rows.shape, output), x.shape)
        return builder.emit(self.operator, [x], x.shape, output)


class LogSoftmax(Softmax):
    operator = runtime.LogSoftmax()  # type: ignore[assignment]
    int16_targets = ()

    def compute(self, call: Call) -> Tensor:
        return call.operands[0].log_softmax(call.settings[0])


class Normalize(Softmax):
    operator = runtime.L2Normalization()  # type: ignore[assignment]
    int16_targets = ()
    is_probability = False

    def compute(self, call: Call) -> Tensor:
        return F.normalize(call.operands[0], dim=call.settings[0])


class HardSigmoid(Sigmoid):
    saves_operands = True

    def compute(self, call: Call) -> Tensor:
        return F.hardsigmoid(call.operands[0])

    def emit(self, builder: Builder, x: graph.Tensor, output: Quantization | None) -> graph.Tensor:
        # At the output's scale and a zero point of 0, x / 6 saturates just where it should.
        centred = output and replace(output, zero_point=0)
        sixth = builder.scalar("sixth", 1 / 6, centred and replace(centred, scales=(1 / 6 / 127,)))
        slope = builder.emit(ops.Mul(), [x, sixth], x.shape, centred, helper=True)
        inputs = [slope, builder.scalar("half", 0.5, output)]
        return builder.emit_clamped(ops.Add(), inputs, x.shape, output, (0, 1))


LOG_SOFTMAX, NORMALIZE = LogSoftmax("log_softmax"), Normalize("normalize")
HARD_SIGMOID = HardSigmoid("hardsigmoid")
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


@spelled(torch.log_softmax, Tensor.log_softmax, torch.special.log_softmax)
def _log_softmax(*args: Any, **kwargs: Any) -> Call:
    call = _softmax(*args, **kwargs)
    return Call(LOG_SOFTMAX, call.operands, call.settings)


@spelled(F.log_softmax)
def _functional_log_softmax(*args: Any, **kwargs: Any) -> Call:
    call = _functional_softmax(*args, **kwargs)
    return Call(LOG_SOFTMAX, call.operands, call.settings)


@spelled(F.normalize)
def _normalize(input: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Call:
    if p != 2 or not isinstance(dim, int):
        raise Uncovered("with p other than 2, or over several axes")
    return Call(NORMALIZE, (input,), (dim % input.dim(),))


@spelled(F.hardsigmoid)
def _hardsigmoid(input: Tensor, inplace: bool = False) -> Call:
    return Call(HARD_SIGMOID, (input,), (), (), inplace)
