"""What the passes share. They change a node in place, since `Lowered.nodes` refers to it."""

from collections.abc import Sequence

import torch

from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.ops.movement import Reshape, Transpose

MOST_AXES = 4  # which every runtime's kernels and Vela take


class Links:
    """Each tensor's writer and readers, kept current through the edits below."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers = graph, graph.readers()
        self.writers = {tensor: node for node in graph.nodes for tensor in node.outputs}

    def only_reader(self, tensor: Tensor) -> Node | None:
        readers = set(self.readers[tensor])
        return readers.pop() if len(readers) == 1 and not tensor.is_variable else None

    def is_output(self, tensor: Tensor) -> bool:
        return None in self.readers[tensor]

    def update(self, node: Node, like: Node) -> None:
        self._unlink(node)
        node.operator, node.inputs, node.outputs = like.operator, like.inputs, like.outputs
        node.memo = None
        self.writers.update(dict.fromkeys(node.outputs, node))
        for tensor in node.inputs:
            self.readers[tensor].append(node)

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """The nodes that read `old`, which is no output of the graph, read `new`."""
        for node in self.readers.pop(old, ()):
            assert node is not None
            node.inputs = [new if tensor is old else tensor for tensor in node.inputs]
            self.readers[new].append(node)

    def remove(self, node: Node) -> None:
        """It writes nothing from now on, so `Graph.drop_unused_nodes` will drop it."""
        self._unlink(node)
        node.inputs, node.outputs = [], []

    def _unlink(self, node: Node) -> None:
        for tensor in node.inputs:
            self.readers[tensor].remove(node)
        for tensor in node.outputs:
            if self.writers.get(tensor) is node:
                del self.writers[tensor]


def has_variables(node: Node) -> bool:
    return any(tensor.is_variable for tensor in (*node.inputs, *node.outputs))


def is_move(node: Node) -> bool:
    """Whether it only reshapes or transposes a computed tensor."""
    if not isinstance(node.operator, (Reshape, Transpose)) or not node.inputs:
        return False
    x = node.inputs[0]
    return x.data is None and not x.is_variable and x.quantization == node.output.quantization


def numbers(constant: Tensor) -> tuple[int, ...]:
    assert constant.data is not None
    return tuple(constant.data.flatten().tolist())


def indices(name: str, values: Sequence[object]) -> Tensor:
    data = torch.tensor(values, dtype=torch.int32, device="cpu")
    return Tensor(name, tuple(data.shape), "int32", data=data)


def reshape(like: Node, x: Tensor, result: Tensor) -> Node:
    shape = indices(f"{result.name}/new_shape", result.shape)
    return Node(Reshape(), [x, shape], [result], like.target)


def transpose(like: Node, x: Tensor, order: Sequence[int], result: Tensor) -> Node:
    return Node(Transpose(), [x, indices(f"{result.name}/new_order", order)], [result], like.target)
