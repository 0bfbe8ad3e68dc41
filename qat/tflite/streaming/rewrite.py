"""Streams a graph, from that graph and its twin at a greater length.

Comparing the two shows which tensors grow with time and along which axis, and which constants
depend on the length. Every node keeps its scales, so the frames equal those of the whole sequence.
"""

from collections.abc import Mapping
from fractions import Fraction
from itertools import zip_longest
from typing import NamedTuple

from qat.errors import QatError
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.streaming import rules
from qat.tflite.streaming.buffers import Buffers, with_size
from qat.tflite.streaming.steps import OTHER_FRAMES, WHOLE_SEQUENCE, Step, are_twins, growing_axes
from qat.tflite.streaming.values import Fixed, Frames, Moment, NeedsMoreFrames, Obstacle


class CannotStream(QatError):
    def __init__(self, tensor: Tensor, reason: object) -> None:
        layer = tensor.name.partition("/")[0]
        super().__init__(f"{layer} cannot stream: {str(reason).removesuffix('.')}.")


class Streamed(NamedTuple):
    builder: Builder
    frames: int  # of the inputs, in one call
    states: dict[Tensor, Tensor]  # and the value of each at the next call
    timed: Mapping[str, Frames]  # the outputs that grow with time


Streaming = Frames | Fixed | CannotStream  # an obstacle matters only if it reaches an output


def stream_graph(builder: Builder, twin: Graph, frames: int | None = None) -> Streamed:
    """`builder` holds the shorter graph. With no `frames`, a call takes as few as it can."""
    graph, count = builder.graph, frames or 1
    for each in graph, twin:
        each.drop_unused_nodes()
    for node, other in zip_longest(graph.nodes, twin.nodes):
        if not (node and other and are_twins(node, other)):
            raise CannotStream((node or other).output, WHOLE_SEQUENCE)
    while True:
        try:
            streamed = _Rewriter(builder.sibling(), graph, twin, count).run()
        except NeedsMoreFrames as need:
            count *= need.factor
            continue
        if frames not in (None, count):
            raise QatError(
                f"frames_per_call={frames} does not suit the model's strides over time. "
                f"The nearest multiple of it that does is {count}."
            )
        return streamed


class _Rewriter:
    def __init__(self, builder: Builder, graph: Graph, twin: Graph, frames: int) -> None:
        self.builder, self.graph, self.twin, self.frames = builder, graph, twin, frames
        self.buffers = Buffers(builder)
        self.values: dict[Tensor, Streaming] = {}
        for (name, tensor), other in zip(graph.inputs.items(), twin.inputs.values(), strict=True):
            self.values[tensor], builder.graph.inputs[name] = Fixed(tensor), tensor
            for axis in growing_axes(tensor, other):
                length, shape = tensor.shape[axis], with_size(tensor.shape, axis, frames)
                piece = Tensor(tensor.name, shape, tensor.dtype, tensor.quantization)
                self.values[tensor], builder.graph.inputs[name] = Frames(piece, axis, length), piece
                self.calls = Fraction(length, frames)
                self.more_calls = Fraction(other.shape[axis] - length, frames)

    def run(self) -> Streamed:
        for node, twin in zip(self.graph.nodes, self.twin.nodes, strict=True):
            self.builder.scope = f"{node.output.name}/stream"
            self.values.update(zip(node.outputs, self._results(node, twin), strict=True))
        graph, timed = self.builder.graph, {}
        for name, tensor in self.graph.outputs.items():
            self.builder.scope, value = name, self.values.get(tensor, Fixed(tensor))
            if isinstance(value, CannotStream):
                raise value
            if isinstance(value, Frames):
                if value.repeats > 1:
                    raise CannotStream(tensor, "its result joins time with an earlier axis")
                value = timed[name] = self.buffers.without_head(value)
            elif isinstance(value.moment, int):
                alike = (
                    t
                    for t, x in self.values.items()
                    if isinstance(x, Fixed) and x.moment == value.moment
                )
                raise CannotStream(next(alike), "it takes the first frames of the sequence")
            graph.outputs[name] = value.tensor
        self.buffers.count_calls()
        return Streamed(self.builder, self.frames, _live_states(graph, self.buffers.states), timed)

    def _results(self, node: Node, twin: Node) -> list[Streaming]:
        operands = [self.values.get(tensor, Fixed(tensor)) for tensor in node.inputs]
        if isinstance(node.operator, ops.Concatenation):
            operands = _without_the_end(node, twin, operands)
        if blocked := [x for x in operands if isinstance(x, CannotStream)]:
            return [blocked[0]] * len(node.outputs)
        usable = [x for x in operands if not isinstance(x, CannotStream)]
        step = Step(node, twin, usable, self.buffers, self.calls, self.more_calls)
        grows = any(map(growing_axes, node.outputs, twin.outputs))
        try:
            results = rules.stream(node.operator, step) if grows or step.sequences else _same(step)
            for position, x in enumerate(results):
                if isinstance(x, Frames) and step.count_by_growth(position) != x.count * x.repeats:
                    raise Obstacle(WHOLE_SEQUENCE)
        except Obstacle as obstacle:
            results = [obstacle] * len(node.outputs)
        return [CannotStream(node.output, x) if isinstance(x, Obstacle) else x for x in results]


def _same(step: Step) -> list[Fixed]:
    """A node that time does not pass through."""
    operands = [x for x in step.operands if isinstance(x, Fixed)]
    moments = {x.moment for x in operands} - {Moment.ALWAYS}
    if len(moments) > 1:
        raise Obstacle(OTHER_FRAMES)
    inputs = [
        step.fixed_operand(position) if x.moment is Moment.ALWAYS else x.tensor
        for position, x in enumerate(operands)
    ]
    moment = moments.pop() if moments else Moment.ALWAYS
    return [Fixed(t, moment) for t in step.emit(inputs, [t.shape for t in step.node.outputs])]


def _without_the_end(node: Node, twin: Node, operands: list[Streaming]) -> list[Streaming]:
    """What is joined to the end of a sequence is never reached, so it need not stream."""
    pairs = zip(node.inputs, twin.inputs, strict=True)
    grows = [bool(growing_axes(*pair)) for pair in pairs]
    end = len(grows) - grows[::-1].index(True) if any(grows) else len(grows)
    return [*operands[:end], *map(Fixed, node.inputs[end:])]


def _live_states(graph: Graph, states: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    writers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    pending, live = list(graph.outputs.values()), set()
    while pending:
        if (tensor := pending.pop()) not in live:
            live.add(tensor)
            pending += writers[tensor].inputs if tensor in writers else []
            pending += [states[tensor]] if tensor in states else []
    return {state: new for state, new in states.items() if state in live}
