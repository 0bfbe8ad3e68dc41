"""Graphs of one node that run from float to float, with no pass that only converts."""

import itertools
import math
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from qat.kernels.fast_paths import on_gpu
from qat.kernels.integer import integers_of, look_up
from qat.numerics.scales import QuantParams
from qat.tflite.graph import Graph, Node
from qat.tflite.layout import Shape
from qat.tflite.ops import FullyConnected, Pad, Reshape, Transpose
from qat.tflite.ops.weighted import Convolution


class Table:
    """The results of an elementwise node for every input, or for every pair of int8 inputs."""

    def __init__(
        self,
        qparams: Sequence[QuantParams],
        device: torch.device,
        compute: Callable[[Sequence[Tensor]], list[Tensor]],
    ) -> None:
        each = [
            torch.arange(q.limits[0], q.limits[1] + 1, device=device).to(q.dtype) for q in qparams
        ]
        every = [x.flatten() for x in torch.meshgrid(each, indexing="ij")]
        self._qparams, self._entries = qparams, compute(every)[0].contiguous()

    @staticmethod
    def length(operands: Sequence[Tensor], qparams: Sequence[QuantParams | None]) -> int | None:
        """That of their table, if one would pay. On a GPU it always saves launches."""
        first = operands[0]
        if None in qparams or len({(x.shape, x.device) for x in operands}) > 1:
            return None
        length = 2 ** sum(q.bits for q in qparams if q)
        return length if length <= 2**16 and (on_gpu(first) or first.numel() >= length) else None

    def inputs(self, operands: Sequence[Tensor], are_finite: Sequence[bool]) -> list[Tensor | None]:
        return [
            x
            if known and on_gpu(x) and x.dtype == torch.float32
            else integers_of(x, q, bool(known))
            for x, q, known in itertools.zip_longest(operands, self._qparams, are_finite)
        ]

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        return look_up(self._entries, inputs, self._qparams)


class LoneLayer:
    """A convolution or a dense layer, with nothing around it but reshapes and transposes."""

    def __init__(
        self, nodes: Sequence[Node], place: int, shape: Shape, device: torch.device
    ) -> None:
        before, node, after = list(nodes[:place]), nodes[place], nodes[place + 1 :]
        constants = [x.data.to(device) for x in node.inputs[1:] if x.data is not None]
        operator: Any = node.operator
        if before and (padded := _spatial_padding(before[-1], node)):
            self._layer = operator.layer(node, *constants, padded)
            before.pop()
        else:
            self._layer = operator.layer(node, *constants)
        self._before, self._after = list(map(_move, before)), list(map(_move, after))
        if isinstance(operator, FullyConnected):
            # Rows that are not evenly spaced would have to be copied to become one axis.
            is_reshaped = bool(before) and isinstance(before[-1].operator, Reshape)
            source = before[-1].inputs[0] if is_reshaped else node.inputs[0]
            rows = methodcaller("reshape", _as_rows(source.shape, node.inputs[1].shape[1]))
            self._before[len(before) - is_reshaped :] = [rows]
            self._after.insert(0, methodcaller("reshape", node.output.shape))
        if nodes[-1].output.shape != shape:
            self._after.append(methodcaller("reshape", shape))
        self._scale = node.output.q.scale

    @classmethod
    def find(cls, graph: Graph, shape: Shape, device: torch.device) -> "LoneLayer | None":
        """`shape` is that of the result."""
        nodes = graph.nodes
        chain = [*graph.inputs.values(), *(x for node in nodes for x in node.outputs)]
        if len(chain) != len(nodes) + 1 or [*graph.outputs.values()] != chain[-1:]:
            return None
        for node, source in zip(nodes, chain, strict=False):
            is_chained = node.inputs[0] is source and all(
                x.data is not None for x in node.inputs[1:]
            )
            is_usual = node.operator.code not in node.target.kernels and node.output.quantization
            if not (is_chained and is_usual and source.quantization):
                return None
        rest = [
            place
            for place, node in enumerate(nodes)
            if not (_keeps_values(node) or _spatial_padding(node, *nodes[place + 1 : place + 2]))
        ]
        if len(rest) == 1 and isinstance(nodes[rest[0]].operator, (Convolution, FullyConnected)):
            return cls(nodes, rest[0], shape, device)
        return None

    def inputs(self, operands: Sequence[Tensor], are_finite: Sequence[bool]) -> list[Tensor | None]:
        (x,) = operands
        for move in self._before:
            x = move(x)
        return [self._layer.input_of(x, any(are_finite))]

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        y = self._layer(inputs[0], self._scale)
        for move in self._after:
            y = move(y)
        return y


def _keeps_values(node: Node) -> bool:
    return isinstance(node.operator, (Reshape, Transpose)) and node.inputs[0].q == node.output.q


def _move(node: Node) -> Callable[[Tensor], Tensor]:
    if isinstance(node.operator, Reshape):
        return methodcaller("reshape", node.output.shape)
    assert node.inputs[1].data is not None
    return methodcaller("permute", node.inputs[1].data.tolist())


def _spatial_padding(node: Node, reader: Node | None = None) -> list[list[int]] | None:
    """What a PAD adds to the rows and columns, if a convolution reads it and can do that."""
    if type(node.operator) is not Pad or not (reader and isinstance(reader.operator, Convolution)):
        return None
    assert node.inputs[1].data is not None
    images, *spatial, channels = node.inputs[1].data.tolist()
    return None if any(images + channels) else spatial


def _as_rows(shape: Shape, length: int) -> Shape:
    """A shape that ends in this length, and keeps the axes before that if it can."""
    for axis in reversed(range(1, len(shape))):
        if math.prod(shape[axis:]) == length:
            return *shape[:axis], length
    return -1, length
