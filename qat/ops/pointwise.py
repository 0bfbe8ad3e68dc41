"""Functions of one element whose output range is observed."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.scales import INT8_MAX, INT8_MIN, INT8_STEPS, Quantization, shift_safe_scale
from qat.ops.activations import HARD_SIGMOID, SIGMOID, off_special_scales
from qat.ops.arithmetic import MUL
from qat.ops.base import LITERT, Call, Lowering, Op, Uncovered, spelled
from qat.ops.constants import lower_constant
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value
from qat.tflite.ops.pointwise import FLOAT_ONLY, Tabulated

_INT16_TARGETS = {
    **dict.fromkeys(("abs", "rsqrt", "hardswish", "silu", "leaky_relu"), Op.targets),
    "gelu": LITERT,
}


class Pointwise(Op):
    """The settings are the function's other arguments, and the operator's options."""

    absorbs_clamp = False
    saves_operands = is_elementwise = True

    def __init__(
        self, name: str, function: Callable[..., Tensor], operator: Callable[..., Operator] | None
    ) -> None:
        super().__init__(name)
        self.int16_targets = _INT16_TARGETS.get(name, ())
        self.function, self.operator = function, operator

    def compute(self, call: Call) -> Tensor:
        return self.function(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,) = job.operands
        return x.held_in(self.emit(builder, x.tensor, job.output, *job.layer.settings))

    def emit(
        self, builder: Builder, x: graph.Tensor, output: Quantization | None, *settings: Any
    ) -> graph.Tensor:
        assert self.operator is not None
        operator = self.operator(*settings)
        if output and isinstance(operator, Tabulated) and builder.target == "micro":
            return look_up(builder, x, output, lambda real: self.function(real, *settings))
        if output and isinstance(operator, ops.HardSwish):
            if output.bits == 16:  # the kernel is for int8 alone
                gate = HARD_SIGMOID.emit(builder, x, HARD_SIGMOID.fixed_at(16))
                output = output.widened_to(MUL.least_scale(x.q, gate.q))
                return builder.emit(ops.Mul(), [x, gate], x.shape, output)
            output = output.widened_to(x.q.scale / 127)
        elif output and not isinstance(operator, Tabulated):
            output = output.widened_to(shift_safe_scale(x.q.reach, x.q.scale))
        return builder.emit(operator, [x], x.shape, output)


def look_up(
    builder: Builder, x: graph.Tensor, output: Quantization, function: Callable[[Tensor], Tensor]
) -> graph.Tensor:
    """Any function of an int8 tensor, as rows of a table. It is rounded once, on every runtime."""
    real = x.q.dequantize(torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu")).double()
    levels = output.quantize(function(real).nan_to_num(function(real * 0)[0].nan_to_num().item()))
    table = builder.constant(f"{builder.scope}/table", levels, output)
    raw = builder.tensor(f"{builder.scope}/cast", x.shape, None, "int32")
    builder.add(ops.Cast(), [x], [raw])
    inputs = [raw, builder.indices("offset", [-INT8_MIN])]
    rows = builder.emit(ops.Add(), inputs, x.shape or (1,), None, helper=True)
    return builder.emit(ops.Gather(), [table, rows], rows.shape, output)


class Root(Pointwise):
    """A power whose value or slope is infinite at zero."""

    is_singular = True

    def emit(
        self, builder: Builder, x: graph.Tensor, output: Quantization | None, *settings: Any
    ) -> graph.Tensor:
        if self.operator is ops.Rsqrt:
            return builder.emit(ops.Rsqrt(), [builder.clamp(x, (0, math.inf))], x.shape, output)
        if output:  # SQRT truncates, and DIV is wrong for small numerators
            return look_up(builder, x, output, self.function)
        if self.operator is None:
            return builder.emit(
                FLOAT_ONLY["DIV"](), [builder.scalar("one", 1, None), x], x.shape, None
            )
        return builder.emit(self.operator(), [x], x.shape, None)


class Silu(Pointwise):
    def emit(
        self, builder: Builder, x: graph.Tensor, output: Quantization | None, *settings: Any
    ) -> graph.Tensor:
        inputs, unit = [off_special_scales(builder, x)], output and SIGMOID.fixed_at(output.bits)
        gate = builder.emit(ops.Logistic(), inputs, x.shape, unit, helper=True)
        output = output and output.widened_to(MUL.least_scale(x.q, gate.q))
        return builder.emit(ops.Mul(), [x, gate], x.shape, output)


class InFloat(Pointwise):
    has_integer_form = False


class Softplus(InFloat):
    """Or Mish, which is built on it."""

    def emit(
        self, builder: Builder, x: graph.Tensor, output: Quantization | None, *settings: Any
    ) -> graph.Tensor:
        def emit(operator: Operator, *inputs: graph.Tensor) -> graph.Tensor:
            return builder.emit(operator, inputs, x.shape, None, helper=True)

        # As relu(x) + log(1 + exp(-|x|)), which cannot overflow.
        small = emit(
            ops.Exp(), emit(ops.Mul(), emit(ops.Abs(), x), builder.scalar("sign", -1, None))
        )
        rest = emit(ops.Log(), emit(ops.Add(), small, builder.scalar("one", 1, None)))
        result = emit(ops.Add(), emit(ops.Relu(), x), rest)
        return (
            result if self.function is F.softplus else emit(ops.Mul(), x, emit(ops.Tanh(), result))
        )


class Power(InFloat):
    targets = LITERT

    def emit(
        self, builder: Builder, x: graph.Tensor, output: Quantization | None, *settings: Any
    ) -> graph.Tensor:
        inputs = [x, builder.scalar("exponent", settings[0], None)]
        return builder.emit(FLOAT_ONLY["POW"](), inputs, x.shape, None)


class Prelu(Op):
    """The parameter holds one slope, or one for each channel."""

    absorbs_clamp = False
    int16_targets = ()

    def compute(self, call: Call) -> Tensor:
        assert call.parameters[0] is not None
        return F.prelu(call.operands[0], call.parameters[0])

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), (weight,) = job.operands, job.parameters
        assert weight is not None
        order = x.nearest_order()
        source = builder.arrange(x, order)
        shape = [weight.numel() if axis == 1 else 1 for axis in order]
        slopes = lower_constant(builder, weight.reshape(shape), job.layer).tensor
        output = job.output and job.output.widened_to(
            shift_safe_scale(INT8_STEPS**2, source.q.scale * max(slopes.q.scale, 1 / INT8_STEPS))
        )
        return Value.stored(
            builder.emit(ops.Prelu(), [source, slopes], source.shape, output), order
        )


def _gelu(x: Tensor, approximate: bool) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


def _plain(op: Op) -> Callable[..., Call]:
    def parse(input: Tensor, inplace: bool = False) -> Call:
        return Call(op, (input,), (), (), inplace)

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
    spelled(*found[""], *functions, inplace=found["_"])(_plain(op))
    return op


_named(Pointwise("abs", torch.abs, ops.Abs), Tensor.__abs__)
SQRT = _named(Root("sqrt", torch.sqrt, FLOAT_ONLY["SQRT"]))
RSQRT = _named(Root("rsqrt", torch.rsqrt, ops.Rsqrt))
RECIPROCAL = _named(Root("reciprocal", torch.reciprocal, None))
_named(Pointwise("exp", torch.exp, ops.Exp))
_named(Pointwise("log", torch.log, ops.Log)).is_singular = True
_named(Pointwise("hardswish", F.hardswish, ops.HardSwish), F.hardswish)
_named(Silu("silu", F.silu, None), F.silu)
for _name in "sin", "cos", "floor", "ceil", "round":
    _named(InFloat(_name, getattr(torch, _name), FLOAT_ONLY[_name.upper()]))
_named(Softplus("mish", F.mish, None), F.mish)
SOFTPLUS, POWER = Softplus("softplus", F.softplus, None), Power("pow", torch.pow, None)
ELU, GELU = Pointwise("elu", F.elu, ops.Elu), Pointwise("gelu", _gelu, ops.Gelu)
LEAKY_RELU, PRELU = Pointwise("leaky_relu", F.leaky_relu, ops.LeakyRelu), Prelu("prelu")


@spelled(F.softplus)
def _softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Call:
    if beta != 1 or threshold < 20:
        raise Uncovered("with beta or a lower threshold")
    return Call(SOFTPLUS, (input,))


@spelled(F.elu, inplace=(F.elu_,))
def _elu(input: Tensor, alpha: float = 1, inplace: bool = False) -> Call:
    if alpha != 1:
        raise Uncovered("with alpha")
    return Call(ELU, (input,), (), (), inplace)


@spelled(F.gelu)
def _parse_gelu(input: Tensor, approximate: str = "none") -> Call:
    return Call(GELU, (input,), (approximate == "tanh",))


@spelled(F.leaky_relu, inplace=(F.leaky_relu_,))
def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Call:
    if not 0 <= negative_slope <= 1:
        raise Uncovered("with a slope outside 0 to 1")
    return Call(LEAKY_RELU, (input,), (float(negative_slope),), (), inplace)


@spelled(F.prelu, Tensor.prelu)
def _prelu(input: Tensor, weight: Tensor) -> Call:
    return Call(PRELU, (input,), (), (weight,))


@spelled(torch.square, Tensor.square, inplace=(torch.square_, Tensor.square_))
def _square(input: Tensor) -> Call:
    return Call(MUL, (input, input))


@spelled(torch.neg, torch.negative, Tensor.neg, Tensor.__neg__, inplace=(torch.neg_, Tensor.neg_))
def _neg(input: Tensor) -> Call:
    return MUL.parse(input, -1)


@spelled(torch.pow, Tensor.pow, Tensor.__pow__, inplace=(Tensor.pow_, Tensor.__ipow__))
def _pow(input: Tensor, exponent: float) -> Call:
    if isinstance(exponent, Tensor) or not isinstance(input, Tensor):
        raise Uncovered("with a tensor as the exponent")
    roots = {0.5: SQRT, -0.5: RSQRT, -1: RECIPROCAL}
    if exponent in roots:
        return Call(roots[exponent], (input,))
    return _square(input) if exponent == 2 else Call(POWER, (input,), (float(exponent),))
