"""Where the default interpreter's arithmetic on aarch64 differs from that on x86-64."""

import functools

import torch
from torch import Tensor

from qat.kernels.integer import Rounding
from qat.numerics import xnnpack
from qat.numerics.scales import INT8_MAX, INT8_MIN
from qat.targets.xnnpack import kernels
from qat.targets.xnnpack.limits import with_short_scale
from qat.tflite import ops
from qat.tflite.agreement.proofs import reduces_like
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


def _shift_ties_up(x: Tensor, bits: int) -> Tensor:
    return (x + (1 << bits >> 1)) >> bits


def _check_hard_swish(node: Node) -> None:
    """NEON takes blocks of 32 elements, and leaves the rest to the reference kernel."""
    assert isinstance(node.operator, ops.HardSwish)
    if node.output.dtype == "int8":
        every = torch.arange(INT8_MIN, INT8_MAX + 1, dtype=torch.int8, device="cpu")
        in_blocks = node.operator.compute(node, every, _shift_ties_up, "floor")
        node.require(in_blocks.equal(node.run(every)[0]), "scales that leave no tie")


def _check_log_softmax(node: Node) -> None:
    if q := node.inputs[0].quantization:
        node.require(q == with_short_scale(q), "an input scale of 16 significant bits")


def _check_reduction(node: Node) -> None:
    """The kernel fuses its multiply-add, and a compiler may fuse that of its offset too."""
    if node.output.dtype == "int8":
        count = node.inputs[0].size // node.output.size
        share = 1 if isinstance(node.operator, ops.Sum) else xnnpack.ratio(1, count)
        reduce = functools.partial(
            xnnpack.reduce, count=count, share=share, source=node.inputs[0].q, q=node.output.q
        )
        rules = [functools.partial(reduce, fused=(offset, True)) for offset in (False, True)]
        node.require(reduces_like(node, rules), "scales that leave no sum near a half")


KERNELS = {"MUL": _mul}
CHECKS = {
    "HARD_SWISH": _check_hard_swish,
    "LOG_SOFTMAX": _check_log_softmax,
    **dict.fromkeys(("MEAN", "SUM"), _check_reduction),
}
