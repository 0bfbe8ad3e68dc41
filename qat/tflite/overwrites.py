"""Keeps LiteRT from writing a result over a tensor that is still to be read.

It runs some ops in place, if their input and the first tensor in that memory each have one reader.
It overlooks a tensor between those two that has several, of which one is a RESHAPE.
"""

from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.ops.movement import Reshape, Slice
from qat.tflite.simplify.editing import Links, indices

_IN_PLACE = "ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE"


def avoid_overwrites(graph: Graph) -> None:
    """Such an op gets a copy to write over."""
    links, nodes = Links(graph), []
    for node in graph.nodes:
        for inner in node.subgraphs:
            avoid_overwrites(inner)
        for tensor in _writable(node, links):
            if _is_still_needed(tensor, node, links):
                nodes.append(_copy(node, tensor))
                node.inputs = [nodes[-1].output if t is tensor else t for t in node.inputs]
        nodes.append(node)
    graph.nodes = nodes


def _writable(node: Node, links: Links) -> list[Tensor]:
    """The inputs that the node may write its result over."""
    if node.operator.code not in _IN_PLACE or links.is_output(node.output):
        return []
    private = (t for t in node.inputs[:2] if t in links.writers and len(links.readers[t]) == 1)
    return [tensor for tensor in private if tensor.size == node.output.size > 1]


def _reshaped(tensor: Tensor, links: Links) -> Tensor | None:
    """The one whose memory it shares, if it is a RESHAPE's result."""
    node = links.writers.get(tensor)
    if node is None or not isinstance(node.operator, Reshape) or links.is_output(tensor):
        return None
    return node.inputs[0] if node.inputs[0] in links.writers else None


def _is_still_needed(tensor: Tensor, node: Node, links: Links) -> bool:
    """A delegate may change the order, so only what `node` depends on is known to be done."""
    first = tensor
    while source := _reshaped(first, links):
        first = source
    if len(links.readers[first]) > 1 and not _writable(links.writers[first], links):
        return False
    readers, pending = set[Node | None](), [first]
    while pending:
        for reader in links.readers[pending.pop()]:
            if reader and _reshaped(reader.output, links):
                pending.append(reader.output)
            else:
                readers.add(reader)
    return len(readers) > 1 and not readers <= _ancestors(node, links)


def _ancestors(node: Node, links: Links) -> set[Node]:
    """With the node itself."""
    found, pending = {node}, [node]
    while pending:
        writers = {links.writers[t] for t in pending.pop().inputs if t in links.writers} - found
        found |= writers
        pending += writers
    return found


def _copy(reader: Node, x: Tensor) -> Node:
    copy = Tensor(f"{x.name}/copy", x.shape, x.dtype, x.quantization)
    spans = indices(f"{copy.name}/start", [0] * len(x.shape)), indices(f"{copy.name}/size", x.shape)
    return Node(Slice(), [x, *spans], [copy], reader.target)
