"""ReLU, and the activations whose output range the runtime fixes."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from qat.numerics import fixed_point, tables
from qat.numerics.scales import INT8_MIN, Quantization
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import centered, to_output

PROBABILITY = Quantization((1 / 256,), -128)
SIGNED_UNIT = Quantization((1 / 128,), 0)

# SOFTMAX aborts the process when a row's exponentials, the largest being 1, add up to this.
SOFTMAX_SUM_LIMIT = 512


@dataclass(frozen=True)
class Relu(Operator):
    code = "RELU"
    elementwise = True

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        ratio = node.inputs[0].q.scale / node.output.q.scale
        levels = fixed_point.rescale(centered(node, 0, values[0]), ratio)
        return to_output(node, levels.clamp(min=0))


@dataclass(frozen=True)
class FixedRange(Operator):
    output_quantization: ClassVar[Quantization] = PROBABILITY

    def operations(self, node: Node) -> int:
        return 64 * node.output.size  # a conventional price for a transcendental function

    def check(self, node: Node) -> None:
        fixed = node.output.quantization in (None, self.output_quantization)
        node.require(fixed, f"the output {self.output_quantization}")


@dataclass(frozen=True)
class Logistic(FixedRange):
    code = "LOGISTIC"
    elementwise = True
    function = staticmethod(tables.logistic)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        table = tables.int8_table(self.function, node.inputs[0].q, node.output.q)
        return table.to(values[0].device)[values[0].long() - INT8_MIN]


@dataclass(frozen=True)
class Tanh(Logistic):
    code = "TANH"
    output_quantization = SIGNED_UNIT
    function = staticmethod(tables.tanh)


@dataclass(frozen=True)
class Softmax(FixedRange):
    """Over the last axis."""

    code = "SOFTMAX"
    options_table = "SoftmaxOptions"

    beta: float = 1.0

    def check(self, node: Node) -> None:
        super().check(node)
        if node.output.quantization:
            node.require(self.beta * node.inputs[0].q.scale > 2**-26, "an input scale over 2**-26")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        (x,) = values
        below_peak = x.amax(dim=-1, keepdim=True).long() - x
        exponentials = self._exponentials(node.inputs[0].q.scale).to(x.device)[below_peak]
        total = fixed_point.shift_right(exponentials, 12).sum(dim=-1, keepdim=True)
        bits = fixed_point.bit_length(total)
        reciprocal = fixed_point.reciprocal_of_one_plus((total << 32 >> bits) - 2**31)
        shares = fixed_point.high_multiply(exponentials, reciprocal)
        return to_output(node, fixed_point.shift_right(shares, bits + 3))

    def _exponentials(self, scale: float) -> torch.Tensor:
        """exp of each distance below the peak; zero where the kernel drops the entry."""
        distance = torch.arange(256, device="cpu")
        multiplier = min(self.beta * scale * 2**26, fixed_point.INT32_MAX)
        mantissa, exponent = fixed_point.split_multiplier(
            distance.new_tensor(multiplier, dtype=torch.float64)
        )
        kept = distance <= (31 * 2**26) >> exponent
        scaled = fixed_point.apply_multiplier(-distance * kept, mantissa, exponent)
        return fixed_point.exp_of_negative(scaled, 5) * kept
