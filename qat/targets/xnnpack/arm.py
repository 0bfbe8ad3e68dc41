"""Where the default interpreter's arithmetic on aarch64 differs from that on x86-64."""

from torch import Tensor

from qat.kernels.integer import Rounding
from qat.targets.xnnpack import kernels
from qat.tflite import ops
from qat.tflite.graph import Node


def sum_rounding(node: Node) -> Rounding:
    is_depthwise = isinstance(node.operator, ops.DepthwiseConv2d) and node.output.dtype == "int8"
    if is_depthwise and len(node.inputs[1].q.scales) == 1:
        return Rounding.TIES_UP
    return kernels.sum_rounding(node)


def _mul(node: Node, first: Tensor, second: Tensor) -> Tensor | None:
    if node.output.dtype != "int8":
        return None
    return kernels.mul(node.operator, node, first, second, Rounding.TIES_UP)


KERNELS = {"MUL": _mul}
