"""Rewrites, as in `tflite/rewrites.py`, that give the same integers in less time."""

import math
from dataclasses import replace

import torch

from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Node, Operator, Tensor
from qat.tflite.layout import Shape
from qat.tflite.target import Fault

_MOST_TAPS = 25  # of XNNPACK's depthwise kernels
_GROUP = 8  # channels, which its other kernels compute at once


def _by_copying(builder: Builder, node: Node) -> Tensor:
    """Padding moves the wanted bytes of each word to the start of the next, which CAST keeps.

    That takes a quarter of the time of RIGHT_SHIFT.
    """
    assert isinstance(node.operator, ops.ShiftedCast)
    (x,), count, skipped = node.inputs, node.output.size, node.operator.shift // 8
    if not skipped:
        return builder.add(ops.Cast(), [x], [replace(node.output)]).output

    def step(operator: Operator, dtype: str, shape: Shape, *inputs: Tensor) -> Tensor:
        output = builder.tensor(f"{builder.scope}/{operator.code.lower()}", shape, None, dtype)
        return builder.add(operator, inputs, [output]).output

    def reshaped(x: Tensor, *shape: int) -> Tensor:
        return step(ops.Reshape(), x.dtype, shape, x, builder.indices("shape", shape))

    x = reshaped(step(ops.Bitcast(), "int8", (count, 4), reshaped(x, count)), 4 * count)
    padding = builder.indices("padding", [(4 - skipped, skipped)])
    x = reshaped(step(ops.Pad(), "int8", (4 * count + 4,), x, padding), count + 1, 4)
    x = step(ops.Bitcast(), "int32", (count + 1,), x)
    narrow = builder.tensor(f"{builder.scope}/cast", x.shape, node.output.q)
    builder.add(ops.Cast(), [x], [narrow])
    inputs = [narrow, builder.indices("start", [1]), builder.indices("size", [-1])]
    return builder.emit(ops.Slice(), inputs, (count,), node.output.q, helper=True)


def _has_no_depthwise_kernel(node: Node) -> bool:
    x, weights, _ = node.inputs
    _, height, width, channels = weights.shape
    is_plain = channels == x.shape[3] and channels % 2 == 0 and weights.dtype == "int8"
    is_slow = node.target.is_slow(node.operator.code, x.dtype) and height * width > _MOST_TAPS
    return is_slow and is_plain and len(weights.q.scales) > 1


def _in_wider_groups(builder: Builder, node: Node) -> Tensor:
    """A group of one channel takes as long as one of eight, whose other weights are zeros."""
    (x, weights, bias), operator = node.inputs, node.operator
    assert isinstance(operator, ops.DepthwiseConv2d)
    assert weights.data is not None
    channels, options = x.shape[3], vars(operator).copy()
    del options["depth_multiplier"]
    group = math.gcd(channels, _GROUP)
    places = torch.eye(group).repeat(channels // group, 1).to(weights.data)[:, None, None]
    data, q = weights.data.permute(3, 1, 2, 0) * places, replace(weights.q, axis=0)
    inputs = [x, builder.constant(weights.name, data.contiguous(), q), bias]
    return builder.add(ops.Conv2d(**options), inputs, [replace(node.output)]).output


FASTER_FORMS = (
    Fault((ops.ShiftedCast.code,), bool, "no runtime has that operator", _by_copying),
    Fault((ops.DepthwiseConv2d.code,), _has_no_depthwise_kernel, "it is slow", _in_wider_groups),
)
