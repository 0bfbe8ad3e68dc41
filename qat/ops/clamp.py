"""ReLU, ReLU6 and other clamps. They fuse into the op before them wherever they can."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.scales import shift_safe_scale
from qat.ops.base import Call, Lowering, Op, Uncovered, spelled
from qat.tflite.builder import Bounds, Builder
from qat.tflite.layout import Value
from qat.tflite.ops.activations import Relu


def compose(first: Bounds, then: Bounds) -> Bounds:
    """The one clamp that does what two in a row do."""
    low, high = (min(max(bound, then[0]), then[1]) for bound in first)
    return low, high


class Clamp(Op):
    """Settings are the two bounds."""

    saves_operands = is_elementwise = True

    def compute(self, call: Call) -> Tensor:
        low, high = call.settings
        # Unlike `clamp`, it passes no gradient at the bounds, as ReLU and the fused kernels.
        return F.hardtanh(call.operands[0], low, high)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,) = job.operands
        low, high = job.layer.bounds
        output = job.output and job.output.widened_to(
            shift_safe_scale(x.tensor.q.reach, x.tensor.q.scale)
        )
        if low == 0:
            x, low = x.held_in(builder.emit(Relu(), [x.tensor], x.tensor.shape, output)), -math.inf
        return x.held_in(builder.clamp(builder.convert(x, output).tensor, (low, high)))


CLAMP = Clamp("clamp")


def _between(input: Tensor, low: float | None, high: float | None, inplace: bool = False) -> Call:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        raise Uncovered("with tensors as bounds")
    high = math.inf if high is None else float(high)
    low = -math.inf if low is None else min(float(low), high)
    return Call(CLAMP, (input,), (low, high), (), inplace)


@spelled(F.relu, torch.relu, Tensor.relu, inplace=(torch.relu_, Tensor.relu_))
def _relu(input: Tensor, inplace: bool = False) -> Call:
    return _between(input, 0, None, inplace)


@spelled(F.relu6)
def _relu6(input: Tensor, inplace: bool = False) -> Call:
    return _between(input, 0, 6, inplace)


@spelled(F.hardtanh, inplace=(F.hardtanh_,))
def _hardtanh(
    input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Call:
    return _between(input, min_val, max_val, inplace)


@spelled(
    *(torch.clamp, torch.clip, Tensor.clamp, Tensor.clip),
    inplace=(torch.clamp_, torch.clip_, Tensor.clamp_, Tensor.clip_),
)
def _clamp(input: Tensor, min: float | None = None, max: float | None = None) -> Call:
    return _between(input, min, max)


@spelled(torch.clamp_min, Tensor.clamp_min, inplace=(torch.clamp_min_, Tensor.clamp_min_))
def _clamp_min(input: Tensor, min: float) -> Call:
    return _between(input, min, None)


@spelled(torch.clamp_max, Tensor.clamp_max, inplace=(torch.clamp_max_, Tensor.clamp_max_))
def _clamp_max(input: Tensor, max: float) -> Call:
    return _between(input, None, max)
