"""The bytes of the tensors that are alive at each node, as TensorFlow Lite Micro plans them."""

from collections.abc import Collection

import numpy as np

from qat.tflite.graph import Graph, Node, Tensor


def arena_bytes(tensor: Tensor) -> int:
    """A constant is in the file, and a variable tensor is there throughout."""
    if tensor.data is not None or tensor.is_variable:
        return 0
    return tensor.size * np.dtype(tensor.dtype).itemsize


def inner_bytes(node: Node) -> int:
    """What a loop's subgraphs take while it runs."""
    return max((Memory(graph).peak for graph in node.subgraphs), default=0)


class Memory:
    """An input lives from the start and an output to the end, unless it is among `variables`."""

    def __init__(self, graph: Graph, variables: Collection[Tensor] = ()) -> None:
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        first = {tensor: 0 for tensor in graph.inputs.values() if tensor not in variables}
        self._last: dict[Tensor, int] = {}
        for node, position in self.positions.items():
            for tensor in *node.inputs, *node.outputs:
                first.setdefault(tensor, position)
                self._last[tensor] = position
        kept = (tensor for tensor in graph.outputs.values() if tensor not in variables)
        self._last.update(dict.fromkeys(kept, len(graph.nodes) - 1))
        self._bytes = np.array(list(map(inner_bytes, graph.nodes)), np.int64)
        for tensor, last in self._last.items():
            self._bytes[first[tensor] : last + 1] += arena_bytes(tensor)
        self.peak = int(self._bytes.max(initial=0))

    def has_room(self, tensor: Tensor, until: int) -> bool:
        """Whether it can live on through that position without raising the peak."""
        longer = self._bytes[self._last[tensor] + 1 : until + 1]
        return not len(longer) or longer.max() + arena_bytes(tensor) <= self.peak

    def keep(self, tensor: Tensor, until: int) -> None:
        self._bytes[self._last[tensor] + 1 : until + 1] += arena_bytes(tensor)
        self._last[tensor] = max(self._last[tensor], until)

    def hand_over(self, old: Tensor, new: Tensor) -> None:
        """`new` takes the room of `old`, which is as large, for the rest of that one's life."""
        self._last[new] = max(self._last.get(new, 0), self._last[old])
