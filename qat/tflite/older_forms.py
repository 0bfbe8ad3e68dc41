"""Rewrites, as in `rewrites.py`, into the kernels that older releases have."""

from dataclasses import replace

import torch

from qat.numerics.scales import INT8_MAX, INT8_MIN
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Node, Operator, Tensor
from qat.tflite.ops.pointwise import Knotted

_SPAN = 128  # int16 levels between two knots


def quantize_from_int32(builder: Builder, node: Node) -> Tensor:
    (x,) = node.inputs
    wide = replace(x, name=builder.unique(f"{builder.scope}/cast"), dtype="int32", free_axes=())
    builder.add(ops.Cast(), [x], [wide])
    return builder.add(node.operator, [wide], [replace(node.output)]).output


def move_as_int32(builder: Builder, node: Node) -> Tensor:
    inputs = [_int32(builder, ops.Cast(), t) if t.quantization else t for t in node.inputs]
    moved = _int32(builder, node.operator, *inputs, like=node.output)
    return builder.add(ops.Cast(), [moved], [replace(node.output)]).output


def int8_function_as_table(builder: Builder, node: Node) -> Tensor:
    every = torch.arange(INT8_MIN, INT8_MAX + 1, dtype=torch.int8, device="cpu")
    return builder.look_up(node.inputs[0], node.run(every)[0].to(torch.int8), node.output.q)


def interpolate_in_int32(builder: Builder, node: Node) -> Tensor:
    """The kernel's own line on each span, with the knots in the file."""
    assert isinstance(node.operator, Knotted)
    knots = node.operator.knots(node)
    starts, slopes = (
        builder.constant(f"{builder.scope}/{name}", values.int())
        for name, values in (("knots", knots[:-1] * _SPAN + _SPAN // 2), ("slopes", knots.diff()))
    )

    def step(operator: Operator, first: Tensor, second: Tensor) -> Tensor:
        return _int32(builder, operator, first, second, like=node.output)

    width = builder.indices("span", [_SPAN])
    x = _int32(builder, ops.Cast(), node.inputs[0])
    x = step(ops.Add(), x, builder.indices("offset", [2**15]))
    span = step(ops.FloorDiv(), x, width)
    rest = step(ops.Sub(), x, step(ops.Mul(), span, width))
    rise = step(ops.Mul(), step(ops.Gather(), slopes, span), rest)
    levels = step(ops.FloorDiv(), step(ops.Add(), step(ops.Gather(), starts, span), rise), width)
    return builder.add(ops.Cast(), [levels], [replace(node.output)]).output


def _int32(
    builder: Builder, operator: Operator, *inputs: Tensor, like: Tensor | None = None
) -> Tensor:
    name, shape = f"{builder.scope}/{operator.code.lower()}", (like or inputs[0]).shape
    return builder.add(operator, inputs, [builder.tensor(name, shape, None, "int32")]).output
