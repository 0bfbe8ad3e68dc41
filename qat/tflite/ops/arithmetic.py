"""Elementwise arithmetic on two tensors, and the mean."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from qat.numerics.fixed_point import apply_multiplier, rescale, split_multiplier
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import Fusing, centered, require_one_quantization, to_output

# Inputs are shifted up by this many bits before they are brought to a common scale.
ADD_HEADROOM_BITS = 20


def _common_scale(node: Node) -> float:
    return 2 * max(tensor.q.scale for tensor in node.inputs)


@dataclass(frozen=True, kw_only=True)
class Add(Fusing):
    code = "ADD"
    elementwise = True
    options_table = "AddOptions"
    sign: ClassVar[int] = 1

    def check(self, node: Node) -> None:
        if node.output.quantization:
            fits = _common_scale(node) < 2**ADD_HEADROOM_BITS * node.output.q.scale
            node.require(fits, "an output scale above 2**-19 of its inputs'")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        common = _common_scale(node)
        first, second = (
            rescale(centered(node, i, x) << ADD_HEADROOM_BITS, node.inputs[i].q.scale / common)
            for i, x in enumerate(values)
        )
        multiplier = common / (2**ADD_HEADROOM_BITS * node.output.q.scale)
        return self.activate(node, to_output(node, rescale(first + self.sign * second, multiplier)))


@dataclass(frozen=True, kw_only=True)
class Sub(Add):
    code = "SUB"
    options_table = "SubOptions"
    sign = -1

    def version(self, node: Node) -> int:
        return 3 if len(node.output.shape) > 4 else super().version(node)


@dataclass(frozen=True, kw_only=True)
class Mul(Fusing):
    code = "MUL"
    elementwise = True
    options_table = "MulOptions"

    @staticmethod
    def multiplier(node: Node) -> float:
        return node.inputs[0].q.scale * node.inputs[1].q.scale / node.output.q.scale

    def version(self, node: Node) -> int:
        scales_up = node.output.quantization and self.multiplier(node) >= 1
        return 3 if scales_up else super().version(node)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        product = centered(node, 0, values[0]) * centered(node, 1, values[1])
        return self.activate(node, to_output(node, rescale(product, self.multiplier(node))))


@dataclass(frozen=True)
class Maximum(Operator):
    code = "MAXIMUM"
    elementwise = True

    def version(self, node: Node) -> int:
        return 3 if len(node.output.shape) > 4 else super().version(node)

    def check(self, node: Node) -> None:
        require_one_quantization(node, 2)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return torch.maximum(*values)


@dataclass(frozen=True)
class Minimum(Maximum):
    code = "MINIMUM"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return torch.minimum(*values)


@dataclass(frozen=True)
class Mean(Operator):
    """Inputs are the tensor and the axes. The division is folded into the multiplier."""

    code = "MEAN"
    options_table = "ReducerOptions"

    keep_dims: bool = False

    def operations(self, node: Node) -> int:
        return node.inputs[0].size

    def check(self, node: Node) -> None:
        node.require(node.inputs[0].size <= node.output.size * 2**23, "at most 2**23 terms")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, axes = values
        sums = centered(node, 0, x).sum(dim=axes.reshape(-1).tolist())
        count = x.numel() // sums.numel()
        ratio = x.new_tensor(node.inputs[0].q.scale / node.output.q.scale, dtype=torch.float64)
        mantissa, exponent = split_multiplier(ratio)
        shift = (31 + exponent).clamp(max=min(count.bit_length() - 1, 32))
        levels = apply_multiplier(sums, (mantissa << shift) // count, exponent - shift)
        return to_output(node, levels)
