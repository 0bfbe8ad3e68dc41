"""A RESHAPE of a RESHAPE reads the first one's input."""

from qat.tflite.graph import Graph, Tensor
from qat.tflite.ops.movement import Reshape


def merge_reshapes(graph: Graph) -> None:
    sources: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if isinstance(node.operator, Reshape):
            node.inputs[0] = sources[node.output] = sources.get(node.inputs[0], node.inputs[0])
        else:
            node.inputs = [
                sources[t] if t in sources and sources[t].shape == t.shape else t
                for t in node.inputs
            ]
