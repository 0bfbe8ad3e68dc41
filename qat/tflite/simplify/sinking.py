"""A RESHAPE or TRANSPOSE moves past elementwise ops, to meet the next one or to join its twin.

The two nodes swap their places, and their tensors are equally large, so the peak stays.
"""

from dataclasses import replace

from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.layout import inverse
from qat.tflite.ops.movement import Transpose
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.editing import MOST_AXES, Links, has_variables, is_move, numbers


def sink_moves(graph: Graph, constraints: Constraints) -> None:
    links = Links(graph)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        moves = _moves_before(node, links)
        if not moves or (len(moves) == 1 and not _leads_to_a_move(node, links)):
            continue
        *twins, move = sorted(moves, key=positions.__getitem__)
        if (sunk := _before(node, move, moves)) and constraints.allow(sunk, node):
            # The layer's name stays with the node that computes it.
            result = node.output
            result.name = move.output.name
            links.update(
                move, replace(move, inputs=[sunk.output, move.inputs[1]], outputs=[result])
            )
            links.update(node, sunk)
            for twin in twins:
                links.remove(twin)
            positions[move], positions[node] = positions[node], positions[move]
    graph.nodes.sort(key=positions.__getitem__)
    graph.drop_unused_nodes()


def _can_be_passed(node: Node, links: Links) -> bool:
    if not (node.operator.elementwise and node.outputs) or has_variables(node):
        return False
    form = node.output.shape, node.output.dtype
    is_alike = all((t.shape, t.dtype) == form for t in node.computed_inputs)
    return is_alike and not links.is_output(node.output)


def _moves_before(node: Node, links: Links) -> list[Node]:
    """Those of all its computed inputs, if they are alike and serve it alone."""
    if not _can_be_passed(node, links):
        return []
    writers = [links.writers.get(tensor) for tensor in node.computed_inputs]
    moves = [n for n in writers if n and is_move(n) and links.only_reader(n.output)]
    kinds = {(n.operator, n.inputs[0].shape, numbers(n.inputs[1])) for n in moves}
    return moves if len(moves) == len(writers) and len(kinds) == 1 else []


def _leads_to_a_move(node: Node, links: Links) -> bool:
    while (reader := links.only_reader(node.output)) and not is_move(reader):
        if not (_can_be_passed(reader, links) and len(reader.computed_inputs) == 1):
            return False
        node = reader
    return reader is not None


def _before(node: Node, move: Node, moves: list[Node]) -> Node | None:
    """The node on the tensors that the moves read."""
    sources, shape = {each.output: each.inputs[0] for each in moves}, move.inputs[0].shape
    found = [sources.get(tensor) or _moved_back(tensor, move) for tensor in node.inputs]
    if None in found or not 0 < len(shape) <= MOST_AXES:
        return None
    output = replace(node.output, shape=shape)
    return replace(node, inputs=list(filter(None, found)), outputs=[output], memo=None)


def _moved_back(constant: Tensor, move: Node) -> Tensor | None:
    assert constant.data is not None
    source, rank = move.inputs[0].shape, len(move.output.shape)
    if constant.size == 1:
        data = constant.data.reshape(1)
    elif isinstance(move.operator, Transpose):
        shape = (1,) * (rank - len(constant.shape)) + constant.shape
        data = constant.data.reshape(shape).permute(inverse(numbers(move.inputs[1]))).contiguous()
    elif (constant.size,) == constant.shape[-1:] == source[-1:]:
        data = constant.data.flatten()
    else:
        return None
    if tuple(data.shape) == constant.shape and constant.size == 1:
        return constant
    return replace(constant, name=f"{constant.name}/moved", shape=tuple(data.shape), data=data)
