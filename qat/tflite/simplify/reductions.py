"""A reduction reads a transposed copy of its input that is made anyway, if that saves a RESHAPE."""

from dataclasses import replace

from qat.tflite import ops
from qat.tflite.graph import Graph, Node
from qat.tflite.layout import layout_of, permuted, plain_order
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.editing import Links, indices, is_move, numbers
from qat.tflite.simplify.memory import Memory


def reduce_after_transposes(graph: Graph, constraints: Constraints) -> None:
    links = Links(graph)
    for node in list(graph.nodes):
        if not (isinstance(node.operator, ops.Mean) and node.operator.keep_dims):
            continue
        if node.output.dtype == "float32":  # whose sum depends on the order of its terms
            continue
        reshape = links.only_reader(node.output)
        if not (reshape and is_move(reshape) and isinstance(reshape.operator, ops.Reshape)):
            continue
        for transpose in links.readers[node.inputs[0]]:
            new = transpose and _after(transpose, node, reshape)
            if not (transpose and new and constraints.allow(new, node)):
                continue
            nodes = [each for each in graph.nodes if each not in (transpose, reshape)]
            place = min(nodes.index(node), graph.nodes.index(transpose))
            nodes.insert(place, transpose)
            trial = replace(graph, nodes=[new if each is node else each for each in nodes])
            if Memory(trial).peak <= Memory(graph).peak:
                if not links.is_output(new.output):
                    new.output.name = node.output.name
                links.remove(reshape)
                links.update(node, new)
                graph.nodes = nodes
                break


def _after(transpose: Node, node: Node, reshape: Node) -> Node | None:
    """The reduction of the transposed tensor, if its result is that of `reshape`."""
    if not (is_move(transpose) and isinstance(transpose.operator, ops.Transpose)):
        return None
    order, shape = numbers(transpose.inputs[1]), node.output.shape
    keeps_order = layout_of(shape, order) == layout_of(shape, plain_order(len(shape)))
    if not keeps_order or permuted(shape, order) != reshape.output.shape:
        return None
    axes = sorted(order.index(axis % len(shape)) for axis in numbers(node.inputs[1]))
    inputs = [transpose.output, indices(f"{node.output.name}/new_axes", axes)]
    return replace(node, inputs=inputs, outputs=[reshape.output], memo=None)
