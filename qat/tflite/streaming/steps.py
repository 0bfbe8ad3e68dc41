"""A node of the whole sequence, beside its twin at another length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import torch

from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Graph, Node, Operator, Tensor
from qat.tflite.layout import Shape, layout_of
from qat.tflite.streaming.buffers import Buffers, with_size
from qat.tflite.streaming.values import Fixed, Frames, Moment, NeedsMoreFrames, Obstacle, Scan

WHOLE_SEQUENCE = (
    "it depends on the length of the sequence or on all of its frames, as a mean over time, a "
    "positional encoding or attention does"
)
OTHER_FRAMES = "it combines each frame with the first or last ones of the sequence"


def growing_axes(tensor: Tensor, twin: Tensor) -> list[int]:
    return [a for a, (m, n) in enumerate(zip(tensor.shape, twin.shape, strict=True)) if m != n]


def are_twins(node: Node, twin: Node) -> bool:
    def form(each: Node) -> Iterator[object]:
        yield each.operator
        for tensor in *each.inputs, *each.outputs:
            yield len(tensor.shape), tensor.dtype, tensor.quantization, tensor.data is None

    return list(form(node)) == list(form(twin))


def common_stride(graph: Graph) -> int:
    """A multiple of the strides along any path, on any axis."""
    strides: dict[Tensor, int] = {}
    for node in graph.nodes:
        operator, own = node.operator, 1
        if isinstance(operator, ops.StridedSlice):
            own = math.lcm(*numbers(node.inputs[3]))
        elif hasattr(operator, "stride_h") and not isinstance(operator, ops.TransposeConv):
            own = math.lcm(operator.stride_h, operator.stride_w)  # type: ignore[attr-defined]
        before = math.lcm(*(strides.get(tensor, 1) for tensor in node.inputs))
        strides.update(dict.fromkeys(node.outputs, before * own))
    return math.lcm(*strides.values())


def numbers(constant: Tensor) -> list[int]:
    assert constant.data is not None
    return constant.data.flatten().tolist()


def whole_number(count: Fraction) -> int:
    """The frames of a call, at some rate."""
    if count.denominator > 1:
        raise NeedsMoreFrames(count.denominator)
    return count.numerator


@dataclass
class Step:
    node: Node
    twin: Node
    operands: list[Frames | Fixed]
    buffers: Buffers
    calls: Fraction  # that the sequence takes
    more_calls: Fraction  # that the twin's takes beyond those

    @property
    def builder(self) -> Builder:
        return self.buffers.builder

    @property
    def sequences(self) -> list[Frames]:
        return [x for x in self.operands if isinstance(x, Frames)]

    def time_axis(self, position: int = 0) -> int:
        """Of an output."""
        axes = growing_axes(self.node.outputs[position], self.twin.outputs[position])
        if len(axes) != 1:
            raise Obstacle(WHOLE_SEQUENCE)
        return axes[0]

    def count_by_growth(self, position: int = 0) -> Fraction:
        """What an output gains along its time axis for each further call."""
        axis, own, other = self.time_axis(position), self.node.outputs, self.twin.outputs
        return (other[position].shape[axis] - own[position].shape[axis]) / self.more_calls

    def frames_ahead(self, x: Frames) -> int:
        """How far the calls get beyond the end of the sequence. Negative if they stop short."""
        return math.floor(self.calls) * x.count - x.delay - x.length

    def require_open_end(self, x: Frames) -> None:
        """What follows the end must come after all that the calls put out."""
        if self.frames_ahead(x) > 0:
            raise Obstacle("it replaces the last frames, and a stream has no last frames")

    def fixed_operand(self, position: int, size: int | None = None) -> Tensor:
        """An operand beside a piece of a sequence, whose result has `size` along time."""
        operand, twin = self.operands[position], self.twin.inputs[position]
        if isinstance(operand, Frames) or operand.moment is not Moment.ALWAYS:
            raise Obstacle(OTHER_FRAMES)
        tensor = operand.tensor
        if tensor.data is None or twin.data is None or tensor.data.equal(twin.data):
            return tensor
        axes, data = growing_axes(tensor, twin), None
        whole = self.node.output.shape[self.time_axis()]
        if size and len(axes) == 1 and tensor.shape[axes[0]] == whole:
            frame = tensor.data.narrow(axes[0], 0, 1)
            if all((each == frame).all() for each in (tensor.data, twin.data)):
                data = frame.expand(with_size(tensor.shape, axes[0], size)).contiguous()
        elif size and not axes and tensor.dtype == "int32" and not tensor.quantization:
            differs = tensor.data != twin.data  # a list of sizes
            if (tensor.data[differs] == whole).all():
                data = tensor.data.masked_fill(differs, size)
        if data is None:
            raise Obstacle(WHOLE_SEQUENCE)
        return self.builder.constant(tensor.name, data, tensor.quantization)

    def emit(
        self,
        inputs: Sequence[Tensor],
        shapes: Sequence[Shape],
        operator: Operator | None = None,
        suffix: str = "",
    ) -> list[Tensor]:
        """The node again at the same scales, so that no integer changes."""
        node, builder, operator = self.node, self.builder, operator or self.node.operator
        if isinstance(operator, Scan):
            results = operator.lower(builder, inputs)
            assert [t.quantization for t in results] == [t.quantization for t in node.outputs]
            return results
        if isinstance(operator, ops.Transpose) and _moves_nothing(*inputs):
            operator, inputs = ops.Reshape(), [inputs[0], builder.indices("shape", shapes[0])]
        outputs = [
            replace(t, shape=shape, name=builder.unique(t.name + suffix) if suffix else t.name)
            for t, shape in zip(node.outputs, shapes, strict=True)
        ]
        new = replace(node, operator=operator, inputs=list(inputs), outputs=outputs, memo=None)
        data = [tensor.data for tensor in inputs if tensor.data is not None]
        can_run = operator.only_moves or all(t.quantization for t in outputs)
        if len(data) == len(inputs) and can_run:
            for tensor, value in zip(outputs, new.run(*data), strict=True):
                tensor.data = value.reshape(tensor.shape).to(getattr(torch, tensor.dtype))
        else:
            builder.graph.nodes.append(new)
        return outputs


def _moves_nothing(x: Tensor, order: Tensor) -> bool:
    axes = tuple(numbers(order))
    return len(layout_of(x.shape, axes)) <= 1
