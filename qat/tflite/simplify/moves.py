"""A run of RESHAPE and TRANSPOSE ops is one permutation, which is written in the fewest of them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.layout import (
    Layout,
    Order,
    Shape,
    inverse,
    layout_of,
    permuted,
    plain_order,
    transposed_layout,
)
from qat.tflite.ops.movement import Transpose
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.editing import MOST_AXES, Links, is_move, numbers, reshape, transpose
from qat.tflite.simplify.memory import Memory

Step = tuple[Shape, Order | None]  # the result's shape, and the order of a TRANSPOSE


def shorten_moves(graph: Graph, constraints: Constraints) -> None:
    links, memory = Links(graph), Memory(graph)
    for node in graph.nodes:
        if is_move(node):
            _shorten(node, links, memory, constraints)
    graph.drop_unused_nodes()


def _shorten(last: Node, links: Links, memory: Memory, constraints: Constraints) -> None:
    """The run may begin with moves that others read too, but only its own can go."""
    run, private, result = [last], 1, last.output
    while (earlier := links.writers.get(run[0].inputs[0])) and is_move(earlier):
        private += private == len(run) and links.only_reader(earlier.output) is not None
        run.insert(0, earlier)
    for first in range(len(run)):
        own = run[first:][-private:]
        start = memory.positions[own[0]]
        source, layout = run[first].inputs[0], _layout(run[first:])
        steps = None if layout is None else _fewest_steps(source.shape, layout, result.shape)
        if steps == [] and links.is_output(result):
            steps = [(result.shape, None)]
        if steps is None or _cost(steps) >= _cost(list(map(_step, own))):
            continue
        nodes, until = list(_nodes(source, steps, own)), start if steps else start - 1
        if memory.has_room(source, until) and all(constraints.allow(n, *own) for n in nodes):
            memory.keep(source, until)
            _replace(own, nodes, source, links, memory)
            return


def _replace(
    own: Sequence[Node], nodes: Sequence[Node], source: Tensor, links: Links, memory: Memory
) -> None:
    if not nodes:
        memory.hand_over(own[-1].output, source)
        links.redirect(own[-1].output, source)
    for old, new in itertools.zip_longest(own, nodes):
        if new is None:
            links.remove(old)
        else:
            memory.hand_over(old.output, new.output)
            links.update(old, new)


def _step(node: Node) -> Step:
    order = numbers(node.inputs[1]) if isinstance(node.operator, Transpose) else None
    return node.output.shape, order


def _cost(steps: Sequence[Step]) -> tuple[int, int]:
    return len(steps), sum(order is not None for _, order in steps)


def _layout(run: Sequence[Node]) -> Layout | None:
    """Of the run's result, in terms of the order of its input's elements."""
    shape = run[0].inputs[0].shape
    layout: Layout | None = layout_of(shape, plain_order(len(shape)))
    for node in run:
        if (order := _step(node)[1]) is not None and layout is not None:
            layout = transposed_layout(layout, node.inputs[0].shape, order)
    return layout


def _fewest_steps(source: Shape, layout: Layout, result: Shape) -> list[Step] | None:
    if len(layout) <= 1:
        return [] if source == result else [(result, None)]
    axes = sorted(layout, key=lambda axis: -axis[1])
    tries = [(tuple(size for size, _ in axes), tuple(map(axes.index, layout)))]
    tries += [(source, order) for order in _orders(source)]
    tries += [(permuted(result, inverse(order)), order) for order in _orders(result)]
    found = []
    for shape, order in tries:
        if len(shape) <= MOST_AXES and layout_of(shape, order) == layout:
            steps: list[Step] = [] if shape == source else [(shape, None)]
            steps.append((permuted(shape, order), order))
            found.append(steps if steps[-1][0] == result else [*steps, (result, None)])
    return min(found, key=len, default=None)


def _orders(shape: Shape) -> list[Order]:
    fits = len(shape) <= MOST_AXES
    return list(itertools.permutations(range(len(shape)))) if fits else []


def _nodes(x: Tensor, steps: Sequence[Step], own: Sequence[Node]) -> Iterator[Node]:
    for count, ((shape, order), old) in enumerate(zip(steps, own, strict=False), 1):
        y = own[-1].output if count == len(steps) else replace(old.output, shape=shape)
        yield reshape(old, x, y) if order is None else transpose(old, x, order, y)
        x = y
