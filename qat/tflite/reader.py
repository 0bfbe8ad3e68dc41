"""Reads any TFLite file, and turns one whose operators we know into a graph."""

import dataclasses
import json
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from qat.errors import QatError
from qat.numerics.scales import QuantParams
from qat.tflite.c_array import from_source, is_source
from qat.tflite.checksum import fingerprint, is_intact
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.metadata import TFLITE_METADATA, Metadata, unpack
from qat.tflite.ops import OPERATORS, While
from qat.tflite.schema import (
    FILE_IDENTIFIER,
    METADATA_NAME,
    OPERATOR_NAMES,
    TYPE_NAMES,
    option_name,
)
from qat.tflite.stripping import STRIPPED, implied_bias, stand_in_name
from qat.tflite.target import Target
from qat.tflite.variables import CODES, states_of

_RUNNABLE_TYPES = ("bool", "int4", "int8", "uint8", "int16", "int32", "int64", "float32")
# What the generated classes and NumPy raise on bytes that are not what they should be.
_DAMAGE = struct.error, AttributeError, LookupError, RecursionError, TypeError, ValueError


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
class StoredSignature:
    subgraph: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass
class StoredModel:
    content: bytes
    subgraphs: list[StoredSubgraph]
    constants: dict[Tensor, bytes]
    metadata: dict[str, Any]  # our own
    entries: dict[str, bytes]  # of metadata, whoever wrote them
    signatures: dict[str, StoredSignature]

    @property
    def is_as_exported(self) -> bool:
        """Whether `export` wrote it, and no program has done more than add TFLite metadata."""
        if (verdict := is_intact(self.content)) is not None or TFLITE_METADATA not in self.entries:
            return bool(verdict)
        summed = fingerprint(
            ((t, self.constants.get(t, b"")) for each in self.subgraphs for t in each.tensors),
            ((op.code, op.inputs, op.outputs) for each in self.subgraphs for op in each.operators),
        )
        return self.metadata.get("crc") == f"{summed:08x}"

    def for_tools(self) -> Metadata | None:
        """Its TFLite metadata, if it has any that can be read."""
        try:
            return unpack(self.entries[TFLITE_METADATA], self.content)
        except _DAMAGE:
            return None

    def graph(self, target: Target, number: int = 0) -> Graph:
        """A subgraph, by default the main one, ready for the executor.

        Its resource variables become its last inputs and outputs.
        """
        try:
            return self._graph(target, number)
        except _DAMAGE as error:
            raise QatError("the file is damaged: its options or constants do not fit") from error

    def _graph(self, target: Target, number: int) -> Graph:
        stored = self.subgraphs[number]
        states = states_of(stored.operators)
        graph = Graph(
            [
                _node(operator, target)
                for operator in stored.operators
                if operator.code not in CODES
            ],
            {tensor.name: tensor for tensor in (*stored.inputs, *(old for old, _ in states))},
            {tensor.name: tensor for tensor in (*stored.outputs, *(new for _, new in states))},
            stored.name,
        )
        for node in graph.nodes:
            if isinstance(node.operator, While):
                called = dataclasses.astuple(node.operator)
                if not all(number < inner < len(self.subgraphs) for inner in called):
                    raise QatError("a WHILE must call subgraphs that come after its own")
                node.subgraphs = [self._graph(target, inner) for inner in called]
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
    """A `.tflite` file, or the C array that `export` has made of one."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(8)  # enough to turn down a file of another kind, however large
            if content[4:] == FILE_IDENTIFIER or is_source(path):
                content += file.read()
    except OSError as error:
        raise QatError(f"cannot read {path}: {error.strerror}") from error
    return parse(from_source(content, str(path)) if is_source(path) else content, str(path))


def parse(content: bytes, name: str = "the model") -> StoredModel:
    if content[4:8] != FILE_IDENTIFIER:
        raise QatError(f"{name} is not a TFLite file, or is truncated: it has no TFL3 header")
    if is_intact(content) is False:
        raise QatError(f"{name} is damaged: it fails its checksum. Export or copy it again.")
    try:
        return _Parser(content).model()
    except _DAMAGE as error:
        raise QatError(
            f"{name} is truncated or damaged: its tables do not fit its {len(content):,} bytes. "
            "Export or copy it again."
        ) from error


class _Parser:
    """Reads table by table, and never much more than the file holds, whatever its lengths say."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._allowance = 16 * len(content)  # a writer may share strings, vectors and tables
        self._quantizations: dict[tuple[int, str], QuantParams | None] = {}  # by place and type
        self._constants: dict[Tensor, bytes] = {}

    def model(self) -> StoredModel:
        model = schema.Model.GetRootAs(self._content)
        buffers = [self._buffer(buffer) for buffer in self._tables(model, "Buffers")]
        codes = [self._code(code) for code in self._tables(model, "OperatorCodes")]
        stored = enumerate(self._tables(model, "Subgraphs"))
        subgraphs = [self._subgraph(each, number, buffers, codes) for number, each in stored]
        notes = {self._text(m.Name()): m.Buffer() for m in self._tables(model, "Metadata")}
        metadata = json.loads(buffers[notes[METADATA_NAME]]) if METADATA_NAME in notes else {}
        if not (subgraphs and isinstance(metadata, dict)):
            raise ValueError("no model")
        if metadata.get(STRIPPED):
            self._restore_bias_scales(subgraphs)
        entries = {name: buffers[number] for name, number in notes.items()}
        signatures = {
            self._text(each.SignatureKey()): self._signature(each, subgraphs)
            for each in self._tables(model, "SignatureDefs")
        }
        return StoredModel(self._content, subgraphs, self._constants, metadata, entries, signatures)

    def _restore_bias_scales(self, subgraphs: list[StoredSubgraph]) -> None:
        for operator in (each for subgraph in subgraphs for each in subgraph.operators):
            is_bare = operator.inputs and operator.inputs[-1].quantization is None
            if is_bare and (implied := implied_bias(operator.code, operator.inputs)):
                bias, quantization = implied
                self._spend(4 * len(quantization.scales))
                bias.quantization = quantization

    def _signature(self, signature: Any, subgraphs: list[StoredSubgraph]) -> StoredSignature:
        tensors = subgraphs[signature.SubgraphIndex()].tensors
        inputs, outputs = (
            {self._text(e.Name()): tensors[e.TensorIndex()] for e in self._tables(signature, field)}
            for field in ("Inputs", "Outputs")
        )
        return StoredSignature(signature.SubgraphIndex(), inputs, outputs)

    def _subgraph(
        self, subgraph: Any, number: int, buffers: list[bytes], codes: list[str]
    ) -> StoredSubgraph:
        tensors = [self._tensor(tensor, buffers) for tensor in self._tables(subgraph, "Tensors")]
        for index, tensor in enumerate(tensors):
            tensor.name = tensor.name or stand_in_name(index)

        def select(table: Any, field: str) -> list[Tensor]:
            return [tensors[i] for i in self._numbers(table, field) if i >= 0]  # -1 is absent

        operators = [
            StoredOperator(
                codes[operator.OpcodeIndex()],
                schema.BuiltinOptionsCreator(
                    operator.BuiltinOptionsType(), operator.BuiltinOptions()
                ),
                select(operator, "Inputs"),
                select(operator, "Outputs"),
                [slot for slot, i in enumerate(self._numbers(operator, "Inputs")) if i >= 0],
                select(operator, "Intermediates"),
            )
            for operator in self._tables(subgraph, "Operators")
        ]
        ends = select(subgraph, "Inputs"), select(subgraph, "Outputs")
        name = self._text(subgraph.Name()) or stand_in_name(number)
        return StoredSubgraph(name, tensors, operators, *ends)

    def _tensor(self, stored: Any, buffers: list[bytes]) -> Tensor:
        dtype = TYPE_NAMES.get(stored.Type(), f"type_{stored.Type()}")
        tensor = Tensor(self._text(stored.Name()), tuple(self._numbers(stored, "Shape")), dtype)
        if len(tensor.shape) > 64:  # NumPy's limit; the product of a million sizes takes minutes
            raise ValueError("too many axes")
        tensor.is_variable = stored.IsVariable()
        free = enumerate(self._numbers(stored, "ShapeSignature"))
        tensor.free_axes = tuple(axis for axis, size in free if size < 0)
        if q := stored.Quantization():
            if (key := (q._tab.Pos, dtype)) not in self._quantizations:
                self._quantizations[key] = self._quantization(q, dtype)
            tensor.quantization = self._quantizations[key]
        if stored.Buffer() and buffers[stored.Buffer()]:
            self._constants[tensor] = buffers[stored.Buffer()]
        return tensor

    def _quantization(self, stored: Any, dtype: str) -> QuantParams | None:
        if not (scales := self._numbers(stored, "Scale")):
            return None
        zero_point, *_ = self._numbers(stored, "ZeroPoint") or [0]
        axis, bits = stored.QuantizedDimension(), 16 if dtype == "int16" else 8
        return QuantParams(tuple(scales), zero_point, axis, bits, dtype == "uint8")

    def _buffer(self, buffer: Any) -> bytes:
        if buffer.Offset() > 1:  # large models keep their constants after the flatbuffer
            self._spend(buffer.Size())
            end = buffer.Offset() + buffer.Size()
            if end > len(self._content):
                raise ValueError("past the end")
            return self._content[buffer.Offset() : end]
        return buffer.DataAsNumpy().tobytes() if self._spend(buffer.DataLength()) else b""

    def _code(self, code: Any) -> str:
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        name = OPERATOR_NAMES.get(number, f"BUILTIN_{number}")
        return f"CUSTOM:{self._text(code.CustomCode())}" if name == "CUSTOM" else name

    def _tables(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        self._spend(8 * count)  # an offset, and the least that a table takes
        return map(getattr(table, field), range(count))

    def _numbers(self, table: Any, field: str) -> list[Any]:
        is_filled = self._spend(4 * getattr(table, f"{field}Length")())
        return getattr(table, f"{field}AsNumpy")().tolist() if is_filled else []

    def _text(self, stored: bytes | None) -> str:
        self._spend(len(stored or b""))
        return (stored or b"").decode(errors="replace")

    def _spend(self, size: int) -> int:
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError("more than the file holds")
        return size


def _node(stored: StoredOperator, target: Target) -> Node:
    if stored.code not in OPERATORS:
        raise QatError(f"the executor has no {stored.code} operator")
    kind = OPERATORS[stored.code]
    fields = dataclasses.fields(kind) if stored.options else ()
    options = {field.name: getattr(stored.options, option_name(field.name)) for field in fields}
    ends = stored.inputs, stored.outputs
    return Node(kind(**options), *ends, target, stored.slots, stored.intermediates)
