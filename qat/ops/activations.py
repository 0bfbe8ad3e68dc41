"""Sigmoid, tanh, softmax and their kind, whose output ranges the runtime fixes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    Call,
    FakeQuantizer,
    FusedOpSpec,
    Lowering,
    Op,
    Row,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.kernels.fake_quant import attached
from qat.numerics.scales import ACTIVATION_SCALE_FLOOR, WHOLE_INT16, QuantParams
from qat.ops.block_scaling import of_row_means, unit_rows, up_to
from qat.ops.float32 import float32_softmax, may_use_float32
from qat.ops.int32 import has_slow_int16
from qat.ops.int32_attention import LONGEST_ROW, int32_softmax
from qat.ops.rows import row_maxima
from qat.ops.shape import Dim
from qat.ops.tabled_softmax import long_softmax, short_softmax
from qat.ops.tables import tabulate
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value, with_last
from qat.tflite.ops import activations as runtime
from qat.tflite.target import Kernel

_INT16_LOGARITHMS = QuantParams((2.0**-10,), bits=16)  # down to -32
# In a longer row, an equal share is under four steps of 1/256. The int16 kernel suits no longer one
# either: it gives every entry, even a masked one, at least e**-10 of the greatest.
_LONGEST_SHORT_ROW = 64


class FixedRange(Op):
    rule = ScaleRule.FIXED
    absorbs_clamp = False
    # A loss takes the logarithm of a probability, and rounding to 1/256 would wreck its gradient.
    is_probability = True
    clips = False  # whether the function has values outside the fixed range
    operator: runtime.FixedRange

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.fixed = self.operator.output_quantization

    def fake_quantize_output(self, call: Call, quantizer: FakeQuantizer) -> Tensor:
        result = self.compute_safely(call)
        if quantizer.feeds_only_loss:
            if not quantizer.is_fixed:
                quantizer.fake_quantize(result.detach())  # only to observe it
            return result.clone() if call.inplace else result
        if self.clips or not quantizer.is_fixed:
            return quantizer.fake_quantize(result)
        # Where nothing is clipped, the backward pass needs no mask beside the function's output.
        return attached(quantizer.fake_quantize(result.detach()), result)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,) = job.operands
        result = self.emit(builder, x.tensor, job.output and self.fixed_at(job.output.bits))
        return builder.convert(x.held_in(result), job.output)

    def emit(self, builder: Builder, x: graph.Tensor, output: QuantParams | None) -> graph.Tensor:
        return builder.emit(self.operator, [within_kernel_range(builder, x)], x.shape, output)


def within_kernel_range(builder: Builder, x: graph.Tensor) -> graph.Tensor:
    """The input of a sigmoid or tanh, at a scale where the int16 kernels do not overflow."""
    is_too_wide = x.dtype == "int16" and x.q.scale > 1
    return builder.requantize(x, WHOLE_INT16) if is_too_wide else x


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


class AlongAxis(FixedRange):
    def lower(self, builder: Builder, job: Lowering[Dim]) -> Value:
        (x,) = job.operands
        order = with_last(job.settings.dim, len(x.shape))
        arranged = Value.stored(builder.arrange(x, order), order)
        return super().lower(builder, job._replace(operands=[arranged]))

    def emit(self, builder: Builder, x: graph.Tensor, output: QuantParams | None) -> graph.Tensor:
        return builder.emit(self.operator, [x], x.shape, output)


class Softmax(AlongAxis):
    operator = runtime.Softmax()
    takes_masked_scores = has_small_values = True

    def is_fitted_to_size(self, settings: Dim) -> bool:
        return True  # where it is made of tables

    def compute(self, call: Call[Dim]) -> Tensor:
        return call.operands[0].softmax(call.settings.dim)

    def needs_int16(
        self, settings: Dim, shape: Shape, operands: Sequence[Row | None], own: Row
    ) -> bool:
        return bool(shape[settings.dim] > _LONGEST_SHORT_ROW)

    def emit(self, builder: Builder, x: graph.Tensor, output: QuantParams | None) -> graph.Tensor:
        if output is None:
            return super().emit(builder, x, output)
        count, code = x.shape[-1], self.operator.code
        has_int8 = output.bits == 8 and builder.target.has(code, "int8")
        if has_int8 and count < runtime.SOFTMAX_SUM_LIMIT:
            return super().emit(builder, x, output)
        if x.dtype == "int8" and count <= LONGEST_ROW and has_slow_int16(builder):
            form = float32_softmax if may_use_float32(builder) else int32_softmax
            return form(builder, x, runtime.INT16_UNIT if count > _LONGEST_SHORT_ROW else output)
        if count > _LONGEST_SHORT_ROW:
            return long_softmax(builder, x)
        if not builder.target.has(code, "int16"):
            return short_softmax(builder, x)
        if x.dtype == "int8":
            wide = QuantParams((x.q.scale / 128,), bits=16).widened_to(ACTIVATION_SCALE_FLOOR)
            x, output = builder.requantize(x, wide), self.fixed_at(16)
        return super().emit(builder, x, output)


class LogSoftmax(AlongAxis):
    operator = runtime.LogSoftmax()
    clips = True

    def fixed_at(self, bits: int) -> QuantParams | None:
        return _INT16_LOGARITHMS if bits == 16 else self.fixed

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        return [Kernel(self.operator.code, spec.dtype)]

    def compute(self, call: Call[Dim]) -> Tensor:
        return call.operands[0].log_softmax(call.settings.dim)

    def emit(self, builder: Builder, x: graph.Tensor, output: QuantParams | None) -> graph.Tensor:
        if output is None or output.bits == 8:  # the kernel has no int16 form
            return super().emit(builder, x, output)
        # A distance may be twice the range. At a finer scale, the result would saturate too.
        distances, count = x.q.widened_to(min(2 * x.q.scale, output.scale)), x.shape[-1]
        inputs = [x, row_maxima(builder, x)]
        below = builder.emit(ops.Sub(), inputs, x.shape, distances, helper=True)
        terms = tabulate(builder, below, up_to(1), torch.exp)
        totals = of_row_means(builder, terms, output, lambda m: (count * m).clamp(min=1).log())
        return builder.emit(ops.Sub(), [builder.requantize(below, output), totals], x.shape, output)


class Normalize(AlongAxis):
    operator = runtime.L2Normalization()
    is_probability = False

    def compute(self, call: Call[Dim]) -> Tensor:
        return F.normalize(call.operands[0], dim=call.settings.dim)

    def emit(self, builder: Builder, x: graph.Tensor, output: QuantParams | None) -> graph.Tensor:
        if output and output.bits == 16:
            return unit_rows(builder, x, output)
        if len(x.shape) <= 4:  # the kernel's limit
            return super().emit(builder, x, output)
        rows = builder.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
        return builder.reshape(super().emit(builder, rows, output), x.shape)


class HardSigmoid(Sigmoid):
    saves_operands = True

    def compute(self, call: Call) -> Tensor:
        return F.hardsigmoid(call.operands[0])

    def emit(self, builder: Builder, x: graph.Tensor, output: QuantParams | None) -> graph.Tensor:
        if builder.target.bounds_int8_multipliers and x.dtype == "int8" and x.q.scale > 512:
            # The product's scale would be widened. One step saturates the function either way.
            x = builder.requantize(x, QuantParams((6.0,)))
        elif x.dtype == "int16" and x.q.scale > 6:  # the product's shift would overflow
            x = builder.requantize(x, QuantParams((6.0,), bits=16))
        # At the output's scale and a zero point of 0, x / 6 saturates just where it should.
        centred = output and replace(output, zero_point=0)
        sixth = builder.scalar("sixth", 1 / 6, centred and replace(centred, scales=(1 / 6 / 127,)))
        slope = builder.emit(ops.Mul(), [x, sixth], x.shape, centred, helper=True)
        inputs = [slope, builder.scalar("half", 0.5, output)]
        return builder.emit_clamped(ops.Add(), inputs, x.shape, output, (0, 1))


LOG_SOFTMAX, NORMALIZE = LogSoftmax("log_softmax"), Normalize("normalize")
HARD_SIGMOID = HardSigmoid("hardsigmoid")
SIGMOID, TANH, SOFTMAX = Sigmoid("sigmoid"), Tanh("tanh"), Softmax("softmax")


@register_op(
    *(torch.sigmoid, Tensor.sigmoid, F.sigmoid, torch.special.expit),
    inplace=(torch.sigmoid_, Tensor.sigmoid_),
)
def _sigmoid(input: Tensor) -> Call:
    return Call(SIGMOID, (input,), None)


@register_op(torch.tanh, Tensor.tanh, F.tanh, inplace=(torch.tanh_, Tensor.tanh_))
def _tanh(input: Tensor) -> Call:
    return Call(TANH, (input,), None)


@register_op(torch.softmax, Tensor.softmax, torch.special.softmax)
def _softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Call:
    if dtype not in (None, torch.float32, input.dtype) or input.dim() == 0:
        raise UnsupportedOp("with dtype=, or of a scalar")
    return Call(SOFTMAX, (input,), Dim(dim % input.dim()))


@register_op(F.softmax)
def _functional_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None
) -> Call:
    implied = 0 if input.dim() in (0, 1, 3) else 1
    return _softmax(input, implied if dim is None else dim, dtype)


@register_op(torch.log_softmax, Tensor.log_softmax, torch.special.log_softmax)
def _log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Call:
    return _softmax(input, dim, dtype)._replace(op=LOG_SOFTMAX)


@register_op(F.log_softmax)
def _functional_log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None
) -> Call:
    return _functional_softmax(input, dim, _stacklevel, dtype)._replace(op=LOG_SOFTMAX)


@register_op(F.normalize)
def _normalize(input: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Call:
    if p != 2 or not isinstance(dim, int):
        raise UnsupportedOp("with p other than 2, or over several axes")
    return Call(NORMALIZE, (input,), Dim(dim % input.dim()))


@register_op(F.hardsigmoid)
def _hardsigmoid(input: Tensor, inplace: bool = False) -> Call:
    return Call(HARD_SIGMOID, (input,), None, (), inplace)
