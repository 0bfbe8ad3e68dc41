"""ReLU, ReLU6 and other clamps. They fuse into the op before them wherever they can."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.config import Config
from qat.core.op import (
    Call,
    FakeQuantizer,
    FusedOpSpec,
    Lowering,
    Op,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.numerics.scales import shift_safe_scale
from qat.tflite.builder import Bounds, Builder
from qat.tflite.layout import Shape, Value
from qat.tflite.ops.activations import Relu


def compose(first: Bounds, then: Bounds) -> Bounds:
    """The one clamp that does what two in a row do."""
    low, high = (min(max(bound, then[0]), then[1]) for bound in first)
    return low, high


class ClampSettings(NamedTuple):
    low: float
    high: float


class Clamp(Op):
    saves_operands = is_elementwise = True

    def compute(self, call: Call[ClampSettings]) -> Tensor:
        # Unlike `clamp`, it passes no gradient at the bounds, as ReLU and the fused kernels.
        return F.hardtanh(call.operands[0], call.settings.low, call.settings.high)

    def range_suffix(self, settings: ClampSettings) -> str:
        return f" within {settings.low:g} to {settings.high:g}"

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        return spec._replace(activation_range=spec.settings or spec.activation_range)

    def fuse_into(
        self, producer: FusedOpSpec, settings: ClampSettings, produced: Shape, taken: Shape
    ) -> FusedOpSpec | None:
        if not producer.op.absorbs_clamp:
            return None
        return producer._replace(activation_range=compose(producer.activation_range, settings))

    def fake_quantize_output(self, call: Call[ClampSettings], quantizer: FakeQuantizer) -> Tensor:
        return quantizer.fake_quantize_operand(call.operands[0], call.settings)

    def lower(self, builder: Builder, job: Lowering[ClampSettings]) -> Value:
        (x,) = job.operands
        low, high = job.spec.activation_range
        output = job.output and job.output.widened_to(
            shift_safe_scale(x.tensor.q.max_abs, x.tensor.q.scale)
        )
        if low == 0:
            x, low = x.held_in(builder.emit(Relu(), [x.tensor], x.tensor.shape, output)), -math.inf
            output = x.quantization  # which may have moved
        return x.held_in(builder.clamp(builder.convert(x, output).tensor, (low, high)))


CLAMP = Clamp("clamp")


def _between(input: Tensor, low: float | None, high: float | None, inplace: bool = False) -> Call:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        raise UnsupportedOp("with tensors as bounds")
    high = math.inf if high is None else float(high)
    low = -math.inf if low is None else min(float(low), high)
    return Call(CLAMP, (input,), ClampSettings(low, high), (), inplace)


@register_op(F.relu, torch.relu, Tensor.relu, inplace=(torch.relu_, Tensor.relu_))
def _relu(input: Tensor, inplace: bool = False) -> Call:
    return _between(input, 0, None, inplace)


@register_op(F.relu6)
def _relu6(input: Tensor, inplace: bool = False) -> Call:
    return _between(input, 0, 6, inplace)


@register_op(F.hardtanh, inplace=(F.hardtanh_,))
def _hardtanh(
    input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Call:
    return _between(input, min_val, max_val, inplace)


@register_op(
    *(torch.clamp, torch.clip, Tensor.clamp, Tensor.clip),
    inplace=(torch.clamp_, torch.clip_, Tensor.clamp_, Tensor.clip_),
)
def _clamp(input: Tensor, min: float | None = None, max: float | None = None) -> Call:
    return _between(input, min, max)


@register_op(torch.clamp_min, Tensor.clamp_min, inplace=(torch.clamp_min_, Tensor.clamp_min_))
def _clamp_min(input: Tensor, min: float) -> Call:
    return _between(input, min, None)


@register_op(torch.clamp_max, Tensor.clamp_max, inplace=(torch.clamp_max_, Tensor.clamp_max_))
def _clamp_max(input: Tensor, max: float) -> Call:
    return _between(input, None, max)
