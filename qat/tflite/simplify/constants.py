"""Equal constants become one tensor."""

import functools

from qat.tflite.graph import Graph, Tensor
from qat.tflite.ops.movement import Reshape, Slice
from qat.tflite.ops.weighted import FullyConnected


def share_constants(graph: Graph) -> None:
    """A layer that is called again repeats its weights, and its many scales with them."""
    known: dict[tuple[object, ...], Tensor] = {}

    @functools.cache
    def shared(t: Tensor) -> Tensor:
        if t.data is None:
            return t
        return known.setdefault((t.shape, t.dtype, t.quantization, t.content()), t)

    for node in graph.walk():
        node.inputs = list(map(shared, node.inputs))


def share_constant_nodes(graph: Graph) -> None:
    """What is computed from constants alone, such as unpacked weights, is computed once."""
    first: dict[tuple[object, ...], Tensor] = {}
    shared: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        node.inputs = [shared.get(tensor, tensor) for tensor in node.inputs]
        is_constant = all(tensor.data is not None or tensor in shared for tensor in node.inputs)
        if is_constant and isinstance(node.operator, (FullyConnected, Reshape, Slice)):
            key = node.operator, *node.inputs, node.output.quantization
            shared[node.output] = first.setdefault(key, node.output)
    graph.drop_unused_nodes()
