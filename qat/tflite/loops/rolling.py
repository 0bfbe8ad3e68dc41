"""Writes the turns of a Python loop once, as the body of a WHILE. No integer changes."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch

from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.costs import LOOP_COPIES, OP_BYTES
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.layout import Shape
from qat.tflite.loops.loop import Loop
from qat.tflite.loops.ordering import by_turns, with_flat_joins
from qat.tflite.loops.runs import Link, Repeats, Run
from qat.tflite.ops.movement import MAX_CONCATENATION_INPUTS
from qat.tflite.simplify import simplify


class Rolling(NamedTuple):
    """Which runs of equal turns become a WHILE."""

    least_turns: int
    must_pay: bool  # only those that then take fewer bytes of file and arena together


def roll_loops(builder: Builder, rolling: Rolling) -> None:
    """For a simplified graph. One loop at a time, since the next may read that one's results."""
    graph = builder.graph
    while nodes := _with_one_rolled(builder, *rolling):
        graph.nodes = [new for node in nodes for new in _within_limits(builder, node)]
        simplify(graph)


def _with_one_rolled(builder: Builder, least_turns: int, must_pay: bool) -> list[Node] | None:
    graph = replace(builder.graph, nodes=with_flat_joins(builder.graph))
    graph.nodes = by_turns(graph, least_turns)
    repeats = Repeats(graph.nodes)
    for run in sorted(repeats.runs(least_turns), key=lambda run: -run.period * (run.turns - 1)):
        rolled = Graph(_Roller(builder, graph, repeats, run).rolled())
        lacks_kernels = any(_is_unfit(node) for node in rolled.walk())
        if _cost(rolled, must_pay) < _cost(graph, must_pay) and not lacks_kernels:
            return rolled.nodes
    return None


def _cost(graph: Graph, with_copies: bool) -> int:
    """In bytes, of the ops and of the further copies that loops make of what they carry."""
    nodes = list(graph.walk())
    carried = [t for node in nodes if with_copies and node.subgraphs for t in node.outputs]
    copies = sum(t.size * getattr(torch, t.dtype).itemsize for t in carried)
    return OP_BYTES * len(nodes) + (LOOP_COPIES - 1) * copies


def _is_unfit(node: Node) -> bool:
    return isinstance(node.operator, ops.UpdateSlice) and node.output.dtype == "bool"


def _within_limits(builder: Builder, node: Node) -> list[Node]:
    """A flat join as a tree again, in a body too."""
    for graph in node.subgraphs:
        graph.nodes = [new for inner in graph.nodes for new in _within_limits(builder, inner)]
    operator = node.operator
    if not isinstance(operator, ops.Concatenation):
        return [node]
    if 1 < len(node.inputs) <= MAX_CONCATENATION_INPUTS:
        return [node]
    inner = builder.subgraph("joined")
    inner.scope = node.output.name
    if inner.concatenate(node.inputs, operator.axis) is node.inputs[0]:
        inner.copy(node.inputs[0], node.output.shape)
    inner.graph.nodes[-1].outputs = node.outputs
    return inner.graph.nodes


class _Roller:
    """The first turn becomes the body. The given graph and its nodes stay as they are."""

    def __init__(self, builder: Builder, graph: Graph, repeats: Repeats, run: Run) -> None:
        self.graph, self.repeats, self.run = graph, repeats, run
        self.builder = builder.subgraph("loop")
        self.builder.scope = f"{graph.nodes[run.start].output.name}/loop"
        self.loop = Loop(self.builder, run.turns)
        self._inner: dict[Tensor, Tensor] = {}  # for each of the first turn, or carried into it
        self._unchanged: dict[Tensor, Tensor] = {}

    def rolled(self) -> list[Node]:
        nodes, run, loop = self.graph.nodes, self.run, self.loop
        for position in range(run.start, run.start + run.period):
            self._add_to_body(position)
        finals = self._close_carried()
        joined: dict[Tensor, Tensor] = {}
        later = [self._with_turns_joined(node, joined) for node in nodes[run.stop :]]
        read = [*(t for node in later for t in node.inputs), *self.graph.outputs.values()]
        others = [
            t for t in dict.fromkeys(read) if self._turn_of(t) is not None and t not in finals
        ]
        stacks = {
            first: self._collect([first], 0)
            for first in dict.fromkeys(map(self._in_first_turn, others))
        }

        results = loop.finish()
        for tensor, inner in (*finals.items(), *joined.items()):
            self._copy(results[inner], tensor)
        for tensor in others:
            stack, turn = results[stacks[self._in_first_turn(tensor)]], self._turn_of(tensor) or 0
            size = stack.shape[1] // run.turns
            spans = [range(1), range(turn * size, (turn + 1) * size), range(stack.shape[2])]
            self._copy(self.builder.slice(stack, spans), tensor)
        return [*nodes[: run.start], *self.builder.graph.nodes, *later]

    def _add_to_body(self, position: int) -> None:
        node, loop = self.graph.nodes[position], self.loop
        links, inputs = self.repeats.links(position, self.run.period) or (), []
        for tensor, link in zip(node.inputs, links, strict=True):
            if tensor.data is not None:
                advances = isinstance(link, tuple) and loop.counter(
                    tuple(tensor.data.tolist()), link
                )
                inputs.append(advances or tensor)
                continue
            known = self._unchanged if link is Link.SAME else self._inner
            if tensor not in known:
                known[tensor] = loop.carry(tensor)
            inputs.append(known[tensor])
        outputs = [replace(t, name=self.builder.unique(t.name)) for t in node.outputs]
        self._inner.update(zip(node.outputs, outputs, strict=True))
        loop.body.graph.nodes.append(replace(node, inputs=inputs, outputs=outputs, memo=None))

    def _close_carried(self) -> dict[Tensor, Tensor]:
        """Gives each its next value. Returns them by the tensors that they are in the end."""
        finals, (start, period, turns) = {}, self.run
        pending = [tensor for tensor in self._inner if self.repeats.places[tensor][0] < start]
        while pending:
            tensor = pending.pop()
            if (following := self.repeats.shifted(tensor, period)) not in self._inner:
                self._inner[following] = self.loop.carry(following)  # for more than one turn
                pending.append(following)
            self.loop.update(self._inner[tensor], self._inner[following])
            last = self.repeats.shifted(tensor, period * turns)
            if self._turn_of(last) is not None:
                finals[last] = self._inner[tensor]
        return finals

    def _with_turns_joined(self, node: Node, joined: dict[Tensor, Tensor]) -> Node:
        """A join of every turn's results, in their order or its reverse, takes them as one."""
        if not isinstance(node.operator, ops.Concatenation):
            return node
        indices, axis = defaultdict(list), node.operator.axis
        for index, tensor in enumerate(node.inputs):
            if (turn := self._turn_of(tensor)) is not None:
                indices[turn].append(index)
        if len(indices) < self.run.turns:
            return node
        parts = [self._in_first_turn(node.inputs[index]) for index in indices[0]]
        first, is_reversed = min(map(min, indices.values())), indices[0] > indices[1]
        turns = range(self.run.turns)[:: -1 if is_reversed else 1]
        expected = [
            self.repeats.shifted(t, turn * self.run.period) for turn in turns for t in parts
        ]
        if node.inputs[first : first + len(expected)] != expected:
            return node
        shape, name = list(node.output.shape), self.builder.unique(f"{self.builder.scope}/turns")
        shape[axis] = sum(tensor.shape[axis] for tensor in expected)
        whole = replace(node.output, name=name, shape=tuple(shape))
        joined[whole] = self._collect(parts, axis, is_reversed)
        return replace(
            node, inputs=[*node.inputs[:first], whole, *node.inputs[first + len(expected) :]]
        )

    def _collect(self, parts: list[Tensor], axis: int, is_reversed: bool = False) -> Tensor:
        """On three axes, which every runtime takes."""
        body = self.loop.body
        pieces = [body.reshape(self._inner[t], _around(t.shape, axis)) for t in parts]
        return self.loop.collect(body.concatenate(pieces, 1), 1, is_reversed)

    def _copy(self, source: Tensor, result: Tensor) -> None:
        self.builder.add(
            ops.Reshape(), [source, self.builder.indices("shape", result.shape)], [result]
        )

    def _turn_of(self, tensor: Tensor) -> int | None:
        position, _ = self.repeats.places.get(tensor, (-1, 0))
        is_inside = self.run.start <= position < self.run.stop
        return (position - self.run.start) // self.run.period if is_inside else None

    def _in_first_turn(self, tensor: Tensor) -> Tensor:
        return self.repeats.shifted(tensor, -(self._turn_of(tensor) or 0) * self.run.period)


def _around(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), math.prod(shape[axis : axis + 1]), math.prod(shape[axis + 1 :])
