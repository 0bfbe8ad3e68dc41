"""An ADD takes its shorter branch first.

Vela runs the branch of the second operand first. A shortcut that comes right before a layer leaves
too little time to fetch that layer's weights, which costs ResNet-8 3% of its cycles.
"""

from qat.tflite.graph import Graph, Tensor
from qat.tflite.simplify.constraints import Constraints


def order_operands(graph: Graph, _: Constraints) -> None:
    depths: dict[Tensor, int] = {}
    for node in graph.nodes:
        own = [depths.get(tensor, 0) for tensor in node.inputs]
        depths.update(dict.fromkeys(node.outputs, 1 + max(own, default=0)))
        is_join = node.operator.code == "ADD" and node.inputs[0].shape == node.inputs[1].shape
        if is_join and node.target.embedded_runtime and own[0] > own[1] > 0:
            node.inputs = node.inputs[::-1]
