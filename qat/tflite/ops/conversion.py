"""Between float and integer, and from one scale to another."""

from dataclasses import dataclass

import torch

from qat.kernels.expressions import Expression
from qat.numerics.scales import INT8_MIN
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import centered, less_zero_points, rescaling


@dataclass(frozen=True)
class Quantize(Operator):
    code = "QUANTIZE"
    int8_version = 1
    int16_version = 2
    elementwise = True

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        (x,) = values
        if x.is_floating_point():
            return node.target.quantize(x, node.output.q)
        ratio = node.inputs[0].q.scale / node.output.q.scale
        result = rescaling(ratio, node.output.q.with_sign(False))(centered(node, 0, x))
        return (result.int() - INT8_MIN).to(torch.uint8) if node.output.q.is_unsigned else result

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        (x,), q = less_zero_points(node, operands), node.output.q
        return x.rescale(node.inputs[0].q.scale / q.scale, q.zero_point, q.limits)


@dataclass(frozen=True)
class Dequantize(Operator):
    code = "DEQUANTIZE"
    elementwise = True

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return node.inputs[0].q.dequantize(values[0])
