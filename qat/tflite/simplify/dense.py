"""Transposes next to dense layers go, by reordering their weights.

Sums of integers do not depend on the order of their terms, so no value changes.
"""

from dataclasses import replace

import torch

from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.ops.movement import Concatenation, Reshape, Transpose
from qat.tflite.ops.weighted import FullyConnected


def absorb_transposes(graph: Graph) -> None:
    absorber = _Absorber(graph)
    for node in graph.nodes:
        if isinstance(node.operator, FullyConnected):
            absorber.into_columns(node.inputs[0])
    for node in graph.nodes:
        if isinstance(node.operator, Transpose):
            absorber.into_rows(node)


class _Absorber:
    def __init__(self, graph: Graph) -> None:
        self.readers = graph.readers()
        self.writers = {node.output: node for node in graph.nodes}

    def into_columns(self, tensor: Tensor) -> None:
        """Drop the transposes that lead to `tensor`, if only dense layers read it."""
        dense = [n for n in self.readers[tensor] if n and isinstance(n.operator, FullyConnected)]
        widths = {node.inputs[1].shape[1] for node in dense}
        if len(dense) < len(self.readers[tensor]) or len(widths) > 1:
            return
        transposes: list[Node] = []
        columns = _within_rows(self._places(tensor, transposes), widths.pop())
        if transposes and columns is not None:
            for node in dense:
                node.inputs[1] = _reordered(node.inputs[1], 1, columns.argsort())
            for node in transposes:
                _turn_into_reshape(node)

    def into_rows(self, transpose: Node) -> None:
        """Drop `transpose` if it alone reads what a dense layer wrote."""
        source = self._private_writer(transpose.inputs[0])
        while source and _keeps_order(source):
            source = self._private_writer(source.inputs[0])
        if source and isinstance(source.operator, FullyConnected):
            rows = _within_rows(_transposed_places(transpose), source.inputs[1].shape[0])
            if rows is not None:
                source.inputs[1:] = [_reordered(tensor, 0, rows) for tensor in source.inputs[1:]]
                _turn_into_reshape(transpose)

    def _private_writer(self, tensor: Tensor) -> Node | None:
        return self.writers.get(tensor) if len(self.readers[tensor]) == 1 else None

    def _places(self, tensor: Tensor, transposes: list[Node]) -> torch.Tensor:
        """Where each element would lie if the transposes behind `tensor` moved nothing."""
        places, node = _numbered(tensor), self.writers.get(tensor)
        if node and isinstance(node.operator, Transpose):
            transposes.append(node)
            return _transposed_places(node)
        if node and _keeps_order(node) and self._private_writer(node.inputs[0]):
            return self._places(node.inputs[0], transposes).reshape(tensor.shape)
        if node and isinstance(node.operator, Concatenation):
            axis = node.operator.axis
            slots = places.split([part.shape[axis] for part in node.inputs], axis)
            moved = [
                slot.flatten()[self._places(part, transposes)]
                if self._private_writer(part)
                else slot
                for part, slot in zip(node.inputs, slots, strict=True)
            ]
            return torch.cat(moved, axis)
        return places


def _keeps_order(node: Node) -> bool:
    scalars = node.inputs[1:] and all(t.data is not None and t.size == 1 for t in node.inputs[1:])
    elementwise = node.operator.elementwise and (len(node.inputs) == 1 or bool(scalars))
    return elementwise or isinstance(node.operator, Reshape)


def _numbered(tensor: Tensor) -> torch.Tensor:
    return torch.arange(tensor.size, device="cpu").reshape(tensor.shape)


def _transposed_places(node: Node) -> torch.Tensor:
    source, order = node.inputs
    assert order.data is not None
    return _numbered(source).permute(order.data.tolist())


def _within_rows(places: torch.Tensor, width: int) -> torch.Tensor | None:
    """The permutation that `places` applies to every row of `width` elements, if it is one."""
    rows = places.reshape(-1, width)
    offsets = rows - width * torch.arange(len(rows), device="cpu")[:, None]
    return offsets[0] if (offsets == offsets[0]).all() and offsets.max() < width else None


def _reordered(constant: Tensor, axis: int, order: torch.Tensor) -> Tensor:
    assert constant.data is not None
    data = constant.data.index_select(axis, order.to(constant.data.device))
    quantization = constant.quantization
    if quantization and len(quantization.scales) > 1 and quantization.axis == axis:
        scales = tuple(quantization.scales[index] for index in order.tolist())
        quantization = replace(quantization, scales=scales)
    return replace(constant, data=data, quantization=quantization)


def _turn_into_reshape(node: Node) -> None:
    shape = torch.tensor(node.output.shape, dtype=torch.int32, device="cpu")
    node.operator = Reshape()
    node.inputs[1] = replace(node.inputs[1], data=shape)
