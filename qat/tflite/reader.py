"""Reads any TFLite file, and turns one whose operators we know into a graph."""

import dataclasses
import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from qat.errors import QatError
from qat.numerics.scales import Quantization
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.ops import OPERATORS, While
from qat.tflite.schema import (
    FILE_IDENTIFIER,
    METADATA_NAME,
    OPERATOR_NAMES,
    TYPE_NAMES,
    option_name,
)

_RUNNABLE_TYPES = ("bool", "int4", "int8", "int16", "int32", "int64", "float32")


@dataclass
class StoredOperator:
    code: str
    options: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    slots: list[int]  # the positions of the inputs that are present
    intermediates: list[Tensor]


@dataclass
class StoredSubgraph:
    name: str
    tensors: list[Tensor]
    operators: list[StoredOperator]
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass
class StoredModel:
    content: bytes
    subgraphs: list[StoredSubgraph]
    constants: dict[Tensor, bytes]
    metadata: dict[str, Any]

    def graph(self, target: str = "reference", number: int = 0) -> Graph:
        """A subgraph, by default the main one, ready for the executor."""
        stored = self.subgraphs[number]
        graph = Graph(
            [_node(operator, target) for operator in stored.operators],
            {tensor.name: tensor for tensor in stored.inputs},
            {tensor.name: tensor for tensor in stored.outputs},
            stored.name,
        )
        for node in graph.nodes:
            if isinstance(node.operator, While):
                called = dataclasses.astuple(node.operator)
                if not all(number < inner < len(self.subgraphs) for inner in called):
                    raise QatError("a WHILE must call subgraphs that come after its own")
                node.subgraphs = [self.graph(target, inner) for inner in called]
        for tensor in graph.tensors():
            if tensor.dtype not in _RUNNABLE_TYPES:
                raise QatError(f"tensor {tensor.name!r} is {tensor.dtype}, which cannot be run")
            if tensor in self.constants:
                array = np.frombuffer(self.constants[tensor], tensor.dtype.replace("int4", "int8"))
                if tensor.dtype == "int4":
                    array = np.stack([array << 4 >> 4, array >> 4], axis=1).ravel()[: tensor.size]
                tensor.data = torch.from_numpy(array.reshape(tensor.shape).copy())
        return graph


def read(path: str | os.PathLike[str]) -> StoredModel:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise QatError(f"cannot read {path}: {error.strerror}") from error
    return parse(content, str(path))


def parse(content: bytes, name: str = "the model") -> StoredModel:
    if content[4:8] != FILE_IDENTIFIER:
        raise QatError(f"{name} is not a TFLite file, or is truncated: it has no TFL3 header")
    try:
        return _parse(content)
    except (struct.error, LookupError, TypeError, ValueError) as error:
        raise QatError(
            f"{name} is truncated or damaged: its tables do not fit its {len(content):,} bytes. "
            "Export or copy it again."
        ) from error


def _parse(content: bytes) -> StoredModel:
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    buffers = [_buffer(content, buffer) for buffer in _items(model.buffers)]
    codes = [_operator_name(code) for code in _items(model.operatorCodes)]
    constants: dict[Tensor, bytes] = {}
    subgraphs = []
    for subgraph in model.subgraphs:
        tensors = [_tensor(tensor) for tensor in _items(subgraph.tensors)]
        for tensor, stored in zip(tensors, _items(subgraph.tensors), strict=True):
            if stored.buffer and buffers[stored.buffer]:
                constants[tensor] = buffers[stored.buffer]
        operators = [
            StoredOperator(
                codes[operator.opcodeIndex],
                operator.builtinOptions,
                _select(tensors, operator.inputs),
                _select(tensors, operator.outputs),
                [slot for slot, index in enumerate(_items(operator.inputs)) if index >= 0],
                _select(tensors, operator.intermediates),
            )
            for operator in _items(subgraph.operators)
        ]
        ends = _select(tensors, subgraph.inputs), _select(tensors, subgraph.outputs)
        subgraphs.append(StoredSubgraph(_text(subgraph.name), tensors, operators, *ends))
    notes = [buffers[m.buffer] for m in _items(model.metadata) if _text(m.name) == METADATA_NAME]
    return StoredModel(content, subgraphs, constants, json.loads(notes[0]) if notes else {})


def _items(vector: Any) -> list[Any]:
    return [] if vector is None else list(vector)


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _select(tensors: list[Tensor], indices: Any) -> list[Tensor]:
    return [tensors[index] for index in _items(indices) if index >= 0]  # -1 is an absent input


def _buffer(content: bytes, buffer: schema.BufferT) -> bytes:
    if buffer.offset > 1:  # large models keep their constants after the flatbuffer
        return np.frombuffer(content, np.uint8, buffer.size, buffer.offset).tobytes()
    return b"" if buffer.data is None else buffer.data.tobytes()


def _operator_name(code: schema.OperatorCodeT) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = OPERATOR_NAMES.get(number, f"BUILTIN_{number}")
    return f"CUSTOM:{_text(code.customCode)}" if name == "CUSTOM" else name


def _tensor(stored: schema.TensorT) -> Tensor:
    dtype = TYPE_NAMES.get(stored.type, f"type_{stored.type}")
    tensor = Tensor(_text(stored.name), tuple(map(int, _items(stored.shape))), dtype)
    tensor.is_variable = stored.isVariable
    if stored.quantization and (scales := _items(stored.quantization.scale)):
        zero_point, *_ = _items(stored.quantization.zeroPoint) or [0]
        axis = stored.quantization.quantizedDimension
        bits = 16 if dtype == "int16" else 8
        tensor.quantization = Quantization(tuple(scales), int(zero_point), axis, bits)
    return tensor


def _node(stored: StoredOperator, target: str) -> Node:
    if stored.code not in OPERATORS:
        raise QatError(f"the executor has no {stored.code} operator")
    kind = OPERATORS[stored.code]
    fields = dataclasses.fields(kind) if stored.options else ()
    options = {field.name: getattr(stored.options, option_name(field.name)) for field in fields}
    ends = stored.inputs, stored.outputs
    return Node(kind(**options), *ends, target, stored.slots, stored.intermediates)
