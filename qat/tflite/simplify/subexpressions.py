"""What has been computed once is not computed again, if there is room to keep it."""

from collections.abc import Hashable

from qat.tflite.graph import Graph, Node
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.editing import Links, has_variables
from qat.tflite.simplify.memory import Memory


def share_subexpressions(graph: Graph, _: Constraints) -> None:
    links, memory, known = Links(graph), Memory(graph), dict[Hashable, Node]()
    for position, node in enumerate(graph.nodes):
        # A loop may write into a blank that it is given, which is made from constants alone.
        if node.subgraphs or has_variables(node) or all(t.data is not None for t in node.inputs):
            continue
        forms = ((t.shape, t.dtype, t.quantization) for t in node.outputs)
        key = node.operator, tuple(node.slots), *node.inputs, *forms
        if key in known and _make_room(known[key], node, position, links, memory):
            for own, earlier in zip(node.outputs, known[key].outputs, strict=True):
                links.redirect(own, earlier)
                memory.hand_over(own, earlier)
            links.remove(node)
        else:
            known[key] = node
    graph.drop_unused_nodes()


def _make_room(earlier: Node, node: Node, position: int, links: Links, memory: Memory) -> bool:
    if any(map(links.is_output, node.outputs)):  # each needs memory of its own
        return False
    for tensor in earlier.outputs:
        if not memory.has_room(tensor, position - 1):
            return False
        memory.keep(tensor, position - 1)
    return True
