"""Other ways to write a node, which give the very same integers.

Each is given an empty builder and the node, and returns the tensor that replaces the node's output.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from qat.numerics.scales import QuantParams
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Node, Operator, Tensor
from qat.tflite.layout import Shape
from qat.tflite.ops.common import Activation, Fusing, Padding, same_padding
from qat.tflite.ops.movement import RAW_LEVELS


def dense_on_rows(builder: Builder, node: Node) -> Tensor:
    x, weights, *bias = node.inputs
    assert isinstance(node.operator, ops.FullyConnected)
    rows, (outputs, inputs) = x.size // weights.shape[1], weights.shape
    operator, x = replace(node.operator, keep_num_dims=False), builder.reshape(x, (rows, inputs))
    return _add(builder, node, operator, [x, weights, *bias], (rows, outputs))


def dense_as_convolution(builder: Builder, node: Node) -> Tensor:
    """The same only on a target that rounds both kernels alike."""
    x, weights, bias = node.inputs
    assert isinstance(node.operator, Fusing)
    rows, (outputs, inputs) = x.size // weights.shape[1], weights.shape
    operator = ops.Conv2d(fused_activation_function=node.operator.fused_activation_function)
    x = builder.reshape(x, (1, 1, rows, inputs))
    weights = replace(weights, shape=(outputs, 1, 1, inputs), data=_data(weights)[:, None, None])
    return _add(builder, node, operator, [x, weights, bias], (1, 1, rows, outputs))


def convolution_by_groups(builder: Builder, node: Node) -> Tensor:
    x, weights, bias = node.inputs
    groups = x.shape[3] // weights.shape[3]
    width, parts = bias.size // groups, []
    for group, source in enumerate(builder.split(x, 3, groups)):
        rows = slice(group * width, (group + 1) * width)
        inputs = [source, _channels(builder, weights, rows), _channels(builder, bias, rows)]
        parts.append(_add(builder, node, node.operator, inputs, (*node.output.shape[:3], width)))
    return builder.concatenate(parts, 3)


def convolution_down_a_column(builder: Builder, node: Node) -> Tensor:
    """For an image of one row, which lies in memory as the column does."""
    (x, weights, bias), operator = node.inputs, node.operator
    assert isinstance(operator, ops.Conv2d)
    operator = replace(operator, stride_h=operator.stride_w, stride_w=1, dilation_h_factor=1)
    source, shape = ((t.shape[0], t.shape[2], 1, t.shape[3]) for t in (x, node.output))
    weights = _holding(builder, weights, _data(weights).transpose(1, 2))
    return _add(builder, node, operator, [builder.reshape(x, source), weights, bias], shape)


def with_int8_weights(builder: Builder, node: Node) -> Tensor:
    x, weights, bias = node.inputs
    inputs = [x, replace(weights, dtype="int8"), bias]
    return _add(builder, node, node.operator, inputs, node.output.shape)


def with_unpacked_weights(builder: Builder, node: Node) -> Tensor:
    """The int4 weights stay in the file, and their product with an identity makes them int8."""
    x, weights, bias = node.inputs
    levels, unit = _data(weights).flatten(), RAW_LEVELS
    pairs = F.pad(levels, (0, len(levels) % 2)).view(2, -1).T.contiguous()
    identity = torch.eye(2, dtype=torch.int8, device="cpu")
    factors = [
        builder.constant(f"{builder.scope}/identity", identity, unit),
        builder.weights(weights.name, pairs, unit, 4),
    ]
    rows = builder.tensor(f"{weights.name}/unpacked", (2, len(pairs)), unit)
    builder.add(ops.FullyConnected(), factors, [rows])
    if rows.size > len(levels):
        rows = builder.slice(builder.reshape(rows, (rows.size,)), [range(len(levels))])
    unpacked = builder.tensor(f"{weights.name}/int8", weights.shape, weights.quantization)
    builder.add(ops.Reshape(), [rows, builder.indices("shape", weights.shape)], [unpacked])
    return _add(builder, node, node.operator, [x, unpacked, bias], node.output.shape)


def with_separate_clamp(builder: Builder, node: Node) -> Tensor:
    assert isinstance(node.operator, Fusing)
    q, shape = node.output.q, node.output.shape
    operator = replace(node.operator, fused_activation_function=int(Activation.NONE))
    x = _add(builder, node, operator, node.inputs, shape)
    clamps = ops.Maximum(), ops.Minimum()
    for clamp, level, end in zip(clamps, node.operator.limits(node), q.limits, strict=True):
        if level != end:
            data = torch.tensor([level], dtype=q.dtype, device="cpu")
            bound = builder.constant(f"{builder.scope}/bound", data, q)
            x = _add(builder, node, clamp, [x, bound], shape)
    return x


def relu_as_maximum(builder: Builder, node: Node) -> Tensor:
    """Plain, or leaky with a slope of up to a half, so that rounding cannot swap the two."""
    (x,), shape = node.inputs, node.output.shape or (1,)
    x, below = builder.reshape(x, shape), builder.scalar("zero", 0, node.output.q)
    if slope := getattr(node.operator, "alpha", 0):
        factor = builder.scalar("slope", slope, QuantParams((slope,), bits=x.q.bits))
        below = _add(builder, node, ops.Mul(), [x, factor], shape)
    above = _add(builder, node, ops.Quantize(), [x], shape)
    return _add(builder, node, ops.Maximum(), [above, below], shape)


def transposed_convolution_in_full(builder: Builder, node: Node) -> Tensor:
    """With no padding, and then cropped. Zeros make the kernel cover its stride and the output."""
    (_, weights, x, bias), operator = node.inputs, node.operator
    assert isinstance(operator, ops.TransposeConv)
    spans, sizes, zeros = [], [], []
    for axis, stride in (1, operator.stride_h), (2, operator.stride_w):
        size, taps = node.output.shape[axis], weights.shape[axis]
        start = same_padding(size, taps, stride)[0] if operator.padding == Padding.SAME else 0
        last = (x.shape[axis] - 1) * stride
        spans.append(range(start, start + size))
        sizes.append(max(last + taps, last + stride, start + size))
        zeros.append(sizes[-1] - last - taps)
    weights = _holding(builder, weights, F.pad(_data(weights), (0, 0, 0, zeros[1], 0, zeros[0])))
    shape = (x.shape[0], *sizes, bias.size)
    inputs = [builder.indices("shape", shape), weights, x, bias]
    whole = _add(builder, node, replace(operator, padding=int(Padding.VALID)), inputs, shape)
    return builder.slice(whole, [range(shape[0]), *spans, range(bias.size)])


def transpose_on_four_axes(builder: Builder, node: Node) -> Tensor:
    x, order = node.inputs
    return builder.transpose_in_steps(x, tuple(_data(order).tolist()), most_axes=4)


def transpose_on_three_axes(builder: Builder, node: Node) -> Tensor:
    """For one that swaps the last two axes."""
    *batch, rows, columns = node.inputs[0].shape
    x = builder.reshape(node.inputs[0], (math.prod(batch), rows, columns))
    inputs = [x, builder.indices("order", (0, 2, 1))]
    return _add(builder, node, node.operator, inputs, (x.shape[0], columns, rows))


def pad_axis_by_axis(builder: Builder, node: Node) -> Tensor:
    x, amounts, *fill = node.inputs
    shape = list(x.shape)
    for axis, pair in enumerate(_data(amounts).tolist()):
        if any(pair):
            before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            x = builder.reshape(x, (before, shape[axis], after))
            inputs = [x, builder.indices("padding", [(0, 0), pair, (0, 0)]), *fill]
            shape[axis] += sum(pair)
            x = _add(builder, node, node.operator, inputs, (before, shape[axis], after))
    return x


def elementwise_on_one_axis(builder: Builder, node: Node) -> Tensor:
    spread = (t if t.size == 1 else _repeated(builder, t, node.output.shape) for t in node.inputs)
    inputs = [builder.reshape(t, (t.size,)) for t in spread]
    return _add(builder, node, node.operator, inputs, (node.output.size,))


def matmul_on_three_axes(builder: Builder, node: Node) -> Tensor:
    batch, count = node.output.shape[:-2], math.prod(node.output.shape[:-2])
    spread = (_repeated(builder, t, (*batch, *t.shape[-2:])) for t in node.inputs)
    inputs = [builder.reshape(t, (count, *t.shape[-2:])) for t in spread]
    return _add(builder, node, node.operator, inputs, (count, *node.output.shape[-2:]))


def _add(
    builder: Builder, node: Node, operator: Operator, inputs: list[Tensor], shape: Shape
) -> Tensor:
    """Not `emit`, which may move scales: those of `node` are settled."""
    name = builder.unique(f"{builder.scope}/{operator.code.lower()}")
    return builder.add(operator, inputs, [replace(node.output, name=name, shape=shape)]).output


def _repeated(builder: Builder, tensor: Tensor, shape: Shape) -> Tensor:
    """Broadcast to `shape`."""
    tensor = builder.reshape(tensor, (1,) * (len(shape) - len(tensor.shape)) + tensor.shape)
    for axis, size in enumerate(shape):
        tensor = builder.concatenate([tensor] * (size // tensor.shape[axis]), axis)
    return tensor


def _data(constant: Tensor) -> torch.Tensor:
    assert constant.data is not None
    return constant.data


def _holding(builder: Builder, constant: Tensor, data: torch.Tensor) -> Tensor:
    return replace(constant, name=builder.unique(constant.name), shape=tuple(data.shape), data=data)


def _channels(builder: Builder, constant: Tensor, rows: slice) -> Tensor:
    part = _holding(builder, constant, _data(constant)[rows])
    if len(part.q.scales) > 1:
        part.quantization = replace(part.q, scales=part.q.scales[rows])
    return part
