"""Files that are made of a part of another, since LiteRT shows and times only whole subgraphs."""

import copy
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from qat.tflite.packing import AlignedBuffer, repacked, unpacked
from qat.tflite.reader import StoredModel, StoredOperator

_OFFSET = struct.Struct("<I")
_SUBGRAPHS, _SIGNATURES = 8, 18  # where the schema's `Model` table lists them
_CALLING = "WHILE", "IF", "CALL_ONCE", "CALL", "REDUCE_WINDOW", "STABLEHLO_"


def calls_subgraphs(operator: StoredOperator) -> bool:
    return operator.code.startswith(_CALLING)


def with_first_subgraph(model: StoredModel, number: int) -> bytes:
    """The file with that subgraph in the place of the main one, and with no signatures.

    Only offsets and lengths are overwritten, which takes no longer than a copy.
    """
    content = bytearray(model.content)
    root = flatbuffers.Table(content, _OFFSET.unpack_from(content)[0])
    first = root.Vector(root.Offset(_SUBGRAPHS))
    _OFFSET.pack_into(content, first, root.Indirect(first + number * _OFFSET.size) - first)
    if not any(map(calls_subgraphs, model.subgraphs[number].operators)):
        _OFFSET.pack_into(content, first - _OFFSET.size, 1)  # so that no other one is prepared
    if signatures := root.Offset(_SIGNATURES):
        _OFFSET.pack_into(content, root.Vector(signatures) - _OFFSET.size, 0)
    return bytes(content)


class Cutter:
    """Makes a file of some operators of one subgraph. Tensors are known by their numbers there.

    It trusts the file, so a runtime should have loaded that first.
    """

    def __init__(self, model: StoredModel, number: int) -> None:
        self._stored = model.subgraphs[number]
        self._model = unpacked(model.content)
        self._subgraph = self._model.subgraphs[number]

    def cut(
        self, positions: Sequence[int], inputs: Mapping[int, Sequence[int]], outputs: Sequence[int]
    ) -> bytes:
        """`inputs` has the shape of each."""
        operators = [copy.copy(self._subgraph.operators[i]) for i in positions]
        numbers: dict[int, int] = {}

        def renumbered(tensors: Any) -> list[int]:
            listed = [] if tensors is None else map(int, tensors)
            return [-1 if t < 0 else numbers.setdefault(t, len(numbers)) for t in listed]

        for operator in operators:
            for field in "inputs", "outputs", "intermediates":
                setattr(operator, field, renumbered(getattr(operator, field)))
        main = schema.SubGraphT(
            operators=operators, inputs=renumbered(inputs), outputs=renumbered(outputs)
        )
        main.tensors = [copy.copy(self._subgraph.tensors[t]) for t in numbers]
        for tensor, shape in inputs.items():
            main.tensors[numbers[tensor]].shape = list(shape)
        piece = schema.ModelT(version=self._model.version, operatorCodes=self._model.operatorCodes)
        if any(calls_subgraphs(self._stored.operators[i]) for i in positions):
            piece.subgraphs, piece.buffers = [main, *self._model.subgraphs[1:]], self._model.buffers
        else:
            piece.subgraphs, piece.buffers = [main], [AlignedBuffer(None)]
            for each in main.tensors:
                piece.buffers.append(self._model.buffers[each.buffer])
                each.buffer = len(piece.buffers) - 1
        return repacked(piece)
