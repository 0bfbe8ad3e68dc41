"""Any elementwise function of one tensor, as a table."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.config import Config
from qat.core.constants import require_finite
from qat.core.op import Call, FakeQuantizer, FusedOpSpec, Lowering, UnsupportedOp
from qat.core.registry import register_op
from qat.core.signatures import Slot, Template
from qat.kernels.fake_quant import straight_through
from qat.ops.arithmetic import MUL
from qat.ops.float_forms import Real
from qat.ops.in_float import AnyFunction, Applied, lower_in_float, require_float_form
from qat.ops.pointwise import RECIPROCAL, RSQRT, SQRT
from qat.ops.tables import tabulate
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_ROUNDING = 0.51  # of a step: how far a level may lie from the value that it stands for


class Table(AnyFunction):
    """Its parameters have one element each, as a learned exponent has."""

    saves_operands = is_elementwise = True

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        if spec.settings and not spec.quantized:
            require_float_form(spec.settings)
        return spec

    def fake_quantize_output(self, call: Call[Applied], quantizer: FakeQuantizer) -> Tensor:
        """Rounding may put an input on a pole, or just outside the function's domain."""
        qparams = quantizer.input_qparams(0)
        if not call.settings.is_singular or qparams is None:
            return super().fake_quantize_output(call, quantizer)
        x, *parameters = (_FiniteGradient.apply(x) for x in (*call.operands, *call.parameters))
        result = call.settings.on([x], parameters)
        with torch.no_grad():
            near = _nearby(call.settings, x, parameters, qparams[0].to(x.device))
        finite = result.where(result.isfinite() | x.isnan(), near)
        rounded = quantizer.fake_quantize(finite, observe=False)  # first: it may start the range
        with torch.no_grad():
            far = result.sign().nan_to_num() * torch.finfo(result.dtype).max
            end, is_infinite = quantizer.fake_quantize(far, observe=False), result.isinf()
        # As for `log`, minus infinity stands for what calibration saw, so the range keeps its end.
        finite = finite.detach()
        quantizer.fake_quantize(finite.where(~result.isneginf(), end.minimum(finite)))
        return straight_through(end.where(is_infinite, rounded.detach()), rounded)

    def lower(self, builder: Builder, job: Lowering[Applied]) -> Value:
        (x,), settings = job.operands, job.settings
        if job.output is None:
            stored = [Real(builder, x.tensor, x.tensor.shape)]
            scalars = [each.reshape(()) for each in job.parameters if each is not None]
            return x.held_in(lower_in_float(builder, settings, stored, scalars).tensor)
        for parameter in job.parameters:
            require_finite(builder, parameter)
        parameters = [
            p.detach().cpu().double().reshape(()) for p in job.parameters if p is not None
        ]

        def function(real: Tensor) -> Tensor:
            result = settings.on([real], parameters)
            if not result.isnan().any():
                return result
            return result.where(
                ~result.isnan(), _nearby(settings, real, parameters, x.tensor.q.scale)
            )

        return x.held_in(tabulate(builder, x.tensor, job.output, function))


def _nearby(settings: Applied, x: Tensor, parameters: Sequence[Tensor], step: Any) -> Tensor:
    """The value half a step to either side, or else at zero, or else zero."""
    result = settings.on([x.new_zeros(())], parameters).nan_to_num(0, 0, 0)
    for side in -_ROUNDING, _ROUNDING:
        moved = settings.on([x + side * step], parameters)
        result = moved.where(moved.isfinite(), result)
    return result


class _FiniteGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0, 0, 0)


class NamedTable(Table):
    """The runtime has float kernels for these, with which `allow_float` may run them."""

    prefers_float = True

    def of(self, function: Any, input: Tensor, *args: Any, is_singular: bool = False) -> Call:
        template = Template((Slot(0), *args), ())
        return self.call(Applied(self.name, function, template, is_singular=is_singular), input)


MISH, SOFTPLUS, POWER = NamedTable("mish"), NamedTable("softplus"), NamedTable("pow")


def _plain(op: NamedTable, input: Tensor) -> Call:
    return op.of(getattr(torch, op.name), input)


for _name in "sin", "cos", "floor", "ceil", "round":
    _functions = [[getattr(o, _name + end) for o in (torch, Tensor)] for end in ("", "_")]
    register_op(*_functions[0], inplace=_functions[1])(functools.partial(_plain, NamedTable(_name)))


@register_op(F.mish)
def _mish(input: Tensor, inplace: bool = False) -> Call:
    return MISH.of(F.mish, input)._replace(inplace=inplace)


@register_op(F.softplus)
def _softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Call:
    return SOFTPLUS.of(F.softplus, input, float(beta), float(threshold))


@register_op(torch.pow, Tensor.pow, Tensor.__pow__, inplace=(Tensor.pow_, Tensor.__ipow__))
def _pow(input: Tensor, exponent: float) -> Call:
    if isinstance(exponent, Tensor) or not isinstance(input, Tensor):
        raise UnsupportedOp("with a tensor as the exponent")
    roots = {0.5: SQRT, -0.5: RSQRT, -1: RECIPROCAL}
    if exponent in roots:
        return Call(roots[exponent], (input,), None)
    if exponent == 2:
        return Call(MUL, (input, input), None)
    is_singular = exponent < 0 or exponent != int(exponent)
    return POWER.of(torch.pow, input, float(exponent), is_singular=is_singular)
