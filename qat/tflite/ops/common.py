"""What several operators share: fused activations and window padding."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F

from qat.kernels.expressions import Expression
from qat.kernels.integer import Rescaling, Rounding
from qat.numerics.fixed_point import INT32_MAX
from qat.numerics.scales import QuantParams
from qat.tflite.graph import Node, Operator


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3


ACTIVATION_BOUNDS = {
    Activation.NONE: (-math.inf, math.inf),
    Activation.RELU: (0.0, math.inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}


class Padding(IntEnum):
    SAME = 0
    VALID = 1


def centered(node: Node, index: int, value: torch.Tensor) -> torch.Tensor:
    """An input, less its zero point, in int32."""
    return value.int() - zero if (zero := node.inputs[index].q.zero_point) else value.int()


def to_output(node: Node, levels: torch.Tensor) -> torch.Tensor:
    """Levels counted from real zero, as the node's output."""
    q = node.output.q
    return (levels + q.zero_point).clamp_(*q.limits).to(q.dtype)


def less_zero_points(node: Node, operands: Sequence[Expression]) -> list[Expression]:
    """`centered`, for expressions."""
    return [x - tensor.q.zero_point for x, tensor in zip(operands, node.inputs, strict=False)]


@functools.lru_cache(maxsize=1024)
def rescaling(
    multiplier: float, q: QuantParams | None, rounding: Rounding = Rounding.TWICE
) -> Rescaling:
    """From integers counted from real zero to raw values on `q`, or else to int32."""
    ends = (q.zero_point, q.limits, q.dtype) if q else (0, (-(2**31), 2**31 - 1), torch.int32)
    real = torch.tensor([multiplier], dtype=torch.float64, device="cpu")
    return Rescaling.make(rounding, real, None, *ends)


def require_one_quantization(node: Node, count: int = 1) -> None:
    same = all(t.quantization == node.output.quantization for t in node.inputs[:count])
    node.require(same, "the same scale and zero point in and out")


def same_padding(size: int, extent: int, stride: int) -> tuple[int, int]:
    """What SAME adds before and after an axis, for a window that spans `extent` elements."""
    total = max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
    return total // 2, total - total // 2


@dataclass(frozen=True, kw_only=True)
class Fusing(Operator):
    """An operator that can apply a clamp to its own output."""

    fused_activation_function: int = Activation.NONE

    def activate(self, node: Node, output: torch.Tensor) -> torch.Tensor:
        if self.fused_activation_function == Activation.NONE:
            return output
        return output.clamp(*self.limits(node))

    def activate_int32(self, node: Node, x: Expression) -> Expression | None:
        """None for narrower plain integers, which wrap sooner than an expression does."""
        if node.output.dtype != "int32":
            return None
        return x.to_levels(0, self.limits(node)) if self.fused_activation_function else x

    def limits(self, node: Node) -> tuple[int, int]:
        node.require(self.fused_activation_function in ACTIVATION_BOUNDS, "a clamp as activation")
        if node.output.quantization and not self.fused_activation_function:
            return node.output.q.limits
        bounds = ACTIVATION_BOUNDS[Activation(self.fused_activation_function)]
        if not node.output.quantization:
            return int(max(bounds[0], -INT32_MAX - 1)), int(min(bounds[1], INT32_MAX))
        return node.output.q.level(bounds[0]), node.output.q.level(bounds[1])


@dataclass(frozen=True, kw_only=True)
class Windowed(Fusing):
    """An operator that slides a window over an NHWC tensor."""

    padding: int = Padding.VALID
    stride_h: int = 1
    stride_w: int = 1

    def pad(self, x: torch.Tensor, height: int, width: int, value: int = 0) -> torch.Tensor:
        if self.padding == Padding.VALID:
            return x
        rows = same_padding(x.shape[1], height, self.stride_h)
        columns = same_padding(x.shape[2], width, self.stride_w)
        return F.pad(x, (0, 0, *columns, *rows), value=value)

    def windows(self, x: torch.Tensor, height: int, width: int, value: int = 0) -> torch.Tensor:
        """A view of every window, shaped [N, H, W, C, height, width]."""
        padded = self.pad(x, height, width, value)
        return padded.unfold(1, height, self.stride_h).unfold(2, width, self.stride_w)
