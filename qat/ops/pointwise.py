"""Functions of one element whose output range is observed."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.constants import lower_constant
from qat.core.op import (
    Call,
    FakeQuantizer,
    FusedOpSpec,
    Lowering,
    Op,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.kernels.fake_quant import straight_through
from qat.numerics.scales import INT8_STEPS, QuantParams, shift_safe_scale
from qat.ops.activations import HARD_SIGMOID, SIGMOID, within_kernel_range
from qat.ops.arithmetic import MUL
from qat.ops.gates import gated
from qat.ops.tables import interpolate, look_up, tabulate
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value
from qat.tflite.ops.pointwise import FLOAT_ONLY, Knotted, Tabulated
from qat.tflite.target import Kernel


class GeluSettings(NamedTuple):
    approximate: bool


class LeakyReluSettings(NamedTuple):
    negative_slope: float


class Pointwise(Op):
    """Any settings are the function's other arguments, and also the operator's options."""

    absorbs_clamp = False
    saves_operands = is_elementwise = True

    def __init__(
        self,
        name: str,
        function: Callable[..., Tensor],
        operator: type[Operator] | None,
        activation_bits: tuple[int, ...],
    ) -> None:
        super().__init__(name)
        self.function, self.operator, self.activation_bits = function, operator, activation_bits

    def compute(self, call: Call) -> Tensor:
        return self.function(call.operands[0], *(call.settings or ()))

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        in_float = not spec.quantized  # for integers, a table can stand in
        return [Kernel(self.operator.code, spec.dtype)] if self.operator and in_float else []

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,) = job.operands
        return x.held_in(self.emit(builder, x.tensor, job.output, *(job.settings or ())))

    def emit(
        self, builder: Builder, x: graph.Tensor, output: QuantParams | None, *settings: Any
    ) -> graph.Tensor:
        assert self.operator is not None
        operator = self.operator(*settings)
        is_int8_only = isinstance(operator, Tabulated) and not isinstance(operator, Knotted)
        has_kernel = builder.target.has(operator.code, x.dtype)
        is_avoided = not has_kernel or builder.target.is_slow(operator.code, x.dtype)
        if output and is_avoided and (result := gated(builder, x, operator, output)):
            return result
        if output and (not has_kernel or (is_int8_only and output.bits == 16)):
            return tabulate(builder, x, output, lambda real: self.function(real, *settings))
        if output and isinstance(operator, ops.HardSwish):
            if output.bits == 16:  # the kernel is for int8 alone
                gate = HARD_SIGMOID.emit(builder, x, HARD_SIGMOID.fixed_at(16))
                output = output.widened_to(MUL.least_scale(x.q, gate.q))
                return builder.emit(ops.Mul(), [x, gate], x.shape, output)
            if not ops.HardSwish.fits_its_shifts(x.q.scale / 2, output.scale):  # with room to move
                return look_up(builder, x, output, self.function)
            output = output.widened_to(x.q.scale / 127)
        elif output and _is_steep_on_a_microcontroller(builder, operator, output):
            slope = lower_constant(builder, torch.tensor(settings[0], device="cpu"), 16).tensor
            return _int16_prelu(builder, x, slope, output, settings[0] <= 1)
        elif output and not isinstance(operator, Tabulated):
            output = output.widened_to(shift_safe_scale(x.q.max_abs, x.q.scale))
        return builder.emit(operator, [x], x.shape, output)


def _is_steep_on_a_microcontroller(builder: Builder, operator: Operator, q: QuantParams) -> bool:
    """CMSIS-NN rounds an int16 leaky ReLU otherwise, and only a gentle one can be rewritten."""
    is_steep = isinstance(operator, ops.LeakyRelu) and not 0 <= operator.alpha <= 0.5
    return is_steep and q.bits == 16 and builder.target.embedded_runtime is not None


def moved_off_zero(call: Call, quantizer: FakeQuantizer, share: float) -> Call:
    """The call with the zeros of its last operand raised by `share` of a step."""
    *others, x = call.operands
    if (qparams := quantizer.input_qparams(len(others))) is None:
        return call
    nudge = qparams[0].to(x.device) * share
    return call._replace(operands=(*others, x + (nudge * (x == 0)).to(x.dtype)))


class Singular(Pointwise):
    """Its value or slope is infinite at zero, where rounding puts many small inputs."""

    def fake_quantize_output(self, call: Call, quantizer: FakeQuantizer) -> Tensor:
        """At zero, the gradient is that of half a step, and the value is the range's end."""
        if self.function is torch.sqrt:  # it is finite at zero, so its input need hardly move
            return super().fake_quantize_output(moved_off_zero(call, quantizer, 2**-10), quantizer)
        is_zero, is_log = call.operands[0] == 0, self.function is torch.log
        moved = self.compute_safely(moved_off_zero(call, quantizer, 0.5))
        result = quantizer.fake_quantize(moved, observe=not is_log)
        far = torch.full_like(moved, torch.finfo(moved.dtype).max * (-1 if is_log else 1))
        end = quantizer.fake_quantize(far, observe=False).detach()
        if is_log:
            # Zero stands for what calibration saw, such as the 1e-6 of `log(x + 1e-6)`, so the
            # range keeps its end. A reciprocal's range could not afford to.
            quantizer.fake_quantize(moved.detach().where(~is_zero, end.minimum(moved.detach())))
        return straight_through(end.where(is_zero, result.detach()), result)


def rsqrt(
    builder: Builder, x: graph.Tensor, output: QuantParams | None, helper: bool = False
) -> graph.Tensor:
    """Of a tensor with no negative element."""
    if output and not builder.target.has(ops.Rsqrt.code, x.dtype):
        return interpolate(builder, x, output, lambda real: real.clamp(min=0).rsqrt(), sign=1)
    return builder.emit(ops.Rsqrt(), [x], x.shape, output, helper=helper)


class Root(Singular):
    def emit(
        self, builder: Builder, x: graph.Tensor, output: QuantParams | None, *settings: Any
    ) -> graph.Tensor:
        if self.operator is ops.Rsqrt and x.dtype != "int16":  # whose kernel is coarse near zero
            return rsqrt(builder, builder.clamp(x, (0, math.inf)), output)
        if output:  # SQRT truncates, and DIV is wrong for small numerators
            return tabulate(builder, x, output, self.function)
        if self.operator is None:
            return builder.emit(
                FLOAT_ONLY["DIV"](), [builder.scalar("one", 1, None), x], x.shape, None
            )
        return builder.emit(self.operator(), [x], x.shape, None)


class Silu(Pointwise):
    def emit(
        self, builder: Builder, x: graph.Tensor, output: QuantParams | None, *settings: Any
    ) -> graph.Tensor:
        inputs, unit = [within_kernel_range(builder, x)], output and SIGMOID.fixed_at(output.bits)
        gate = builder.emit(ops.Logistic(), inputs, x.shape, unit, helper=True)
        output = output and output.widened_to(MUL.least_scale(x.q, gate.q))
        return builder.emit(ops.Mul(), [x, gate], x.shape, output)


class Prelu(Op):
    """The parameter holds one slope, or one for each channel."""

    absorbs_clamp = False

    def compute(self, call: Call[None]) -> Tensor:
        assert call.parameters[0] is not None
        return F.prelu(call.operands[0], call.parameters[0])

    def lower(self, builder: Builder, job: Lowering[None]) -> Value:
        (x,), (weight,) = job.operands, job.parameters
        assert weight is not None
        order = x.nearest_order()
        source = builder.arrange(x, order)
        shape = [weight.numel() if axis == 1 else 1 for axis in order]
        slopes = lower_constant(builder, weight.reshape(shape), job.spec.constant_bits).tensor
        if job.output and job.output.bits == 16:
            is_gentle = bool((weight <= 1).all())
            return Value.stored(_int16_prelu(builder, source, slopes, job.output, is_gentle), order)
        output = job.output and job.output.widened_to(
            shift_safe_scale(INT8_STEPS**2, source.q.scale * max(slopes.q.scale, 1 / INT8_STEPS))
        )
        return Value.stored(
            builder.emit(ops.Prelu(), [source, slopes], source.shape, output), order
        )


def _int16_prelu(
    builder: Builder, x: graph.Tensor, slopes: graph.Tensor, output: QuantParams, is_gentle: bool
) -> graph.Tensor:
    """The kernel is for int8 alone. With no slope above 1, the result is the greater line."""
    output = output.widened_to(MUL.least_scale(x.q, slopes.q))
    sides = (x, x) if is_gentle else [builder.clamp(x, b) for b in ((-math.inf, 0), (0, math.inf))]
    below = builder.emit(ops.Mul(), [sides[0], slopes], x.shape, output, helper=True)
    above = builder.requantize(sides[1], output)
    return builder.emit(ops.Maximum() if is_gentle else ops.Add(), [below, above], x.shape, output)


def _gelu(x: Tensor, approximate: bool) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


def _plain(op: Op) -> Callable[..., Call]:
    def parse(input: Tensor, inplace: bool = False) -> Call:
        return Call(op, (input,), None, (), inplace)

    return parse


def _named(op: Pointwise, *functions: Any) -> Pointwise:
    """Register the function and the method of the op's name, and their in-place forms."""
    found = {
        end: [
            getattr(owner, op.name + end)
            for owner in (torch, Tensor)
            if hasattr(owner, op.name + end)
        ]
        for end in ("", "_")
    }
    register_op(*found[""], *functions, inplace=found["_"])(_plain(op))
    return op


_BOTH = 8, 16
_named(Pointwise("abs", torch.abs, ops.Abs, _BOTH), Tensor.__abs__)
SQRT = _named(Root("sqrt", torch.sqrt, FLOAT_ONLY["SQRT"], _BOTH))
RSQRT = _named(Root("rsqrt", torch.rsqrt, ops.Rsqrt, _BOTH))
RECIPROCAL = _named(Root("reciprocal", torch.reciprocal, None, _BOTH))
_named(Pointwise("exp", torch.exp, ops.Exp, _BOTH))
_named(Singular("log", torch.log, ops.Log, _BOTH))
_named(Pointwise("hardswish", F.hardswish, ops.HardSwish, _BOTH), F.hardswish)
_named(Silu("silu", F.silu, None, _BOTH), F.silu)
ELU, GELU = Pointwise("elu", F.elu, ops.Elu, _BOTH), Pointwise("gelu", _gelu, ops.Gelu, _BOTH)
LEAKY_RELU, PRELU = Pointwise("leaky_relu", F.leaky_relu, ops.LeakyRelu, _BOTH), Prelu("prelu")


@register_op(F.elu, inplace=(F.elu_,))
def _elu(input: Tensor, alpha: float = 1, inplace: bool = False) -> Call:
    if alpha != 1:
        raise UnsupportedOp("with alpha")
    return Call(ELU, (input,), None, (), inplace)


@register_op(F.gelu)
def _parse_gelu(input: Tensor, approximate: str = "none") -> Call:
    return Call(GELU, (input,), GeluSettings(approximate == "tanh"))


@register_op(F.leaky_relu, inplace=(F.leaky_relu_,))
def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Call:
    if not 0 <= negative_slope <= 1:
        raise UnsupportedOp("with a slope outside 0 to 1")
    return Call(LEAKY_RELU, (input,), LeakyReluSettings(float(negative_slope)), (), inplace)


@register_op(F.prelu, Tensor.prelu)
def _prelu(input: Tensor, weight: Tensor) -> Call:
    return Call(PRELU, (input,), None, (weight,))


@register_op(torch.square, Tensor.square, inplace=(torch.square_, Tensor.square_))
def _square(input: Tensor) -> Call:
    return Call(MUL, (input, input), None)


@register_op(
    torch.neg, torch.negative, Tensor.neg, Tensor.__neg__, inplace=(torch.neg_, Tensor.neg_)
)
def _neg(input: Tensor) -> Call:
    return MUL.parse(input, -1)
