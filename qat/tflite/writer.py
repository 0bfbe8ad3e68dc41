"""A graph to flatbuffer bytes. The same graph always gives the same bytes."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat.errors import QatError
from qat.numerics.scales import QuantParams
from qat.tflite.checksum import CHECKSUM_BYTES, fingerprint, with_checksum
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.metadata import TFLITE_METADATA, Metadata, pack, with_files
from qat.tflite.schema import FILE_IDENTIFIER, METADATA_NAME, SIGNATURE, VERSION_NAME, option_name
from qat.tflite.validation import validate
from qat.tflite.variables import with_variables

BUFFER_ALIGNMENT = 16
MOST_BYTES = 2**31 - 1  # a flatbuffer's offsets have 32 bits and a sign
_SCHEMA_VERSION = 3
# Codes above this do not fit the schema's original one-byte field.
_LAST_BYTE_CODE = 127


def serialize(
    graph: Graph | Mapping[str, Graph],
    metadata: Mapping[str, Any] | None = None,
    for_tools: Metadata | None = None,
    variables: Mapping[str, str] | None = None,
) -> bytes:
    """One graph, or several by the names of their signatures. `metadata` is for our own use.

    `variables` pairs the inputs and outputs of the states that are to stay inside the file.
    """
    signatures = {SIGNATURE: graph} if isinstance(graph, Graph) else graph
    for each in signatures.values():
        validate(each)
    if variables:
        signatures = {key: with_variables(each, variables) for key, each in signatures.items()}
    nodes = [node for each in signatures.values() for node in each.walk()]
    graphs = [*signatures.values(), *(subgraph for node in nodes for subgraph in node.subgraphs)]
    numbers = {id(each): number for number, each in enumerate(graphs)}
    indices = [{tensor: i for i, tensor in enumerate(each.tensors())} for each in graphs]
    # Buffer 0 is empty by convention. Equal constants share one buffer.
    contents = _contents(tensor for index in indices for tensor in index)
    summed = fingerprint(
        ((tensor, contents[tensor]) for index in indices for tensor in index),
        ((n.operator.code, n.inputs, n.outputs) for each in graphs for n in each.nodes),
    )
    note = json.dumps({**(metadata or {}), "crc": f"{summed:08x}"}, sort_keys=True).encode()
    notes = {METADATA_NAME: note + b" " * (-len(note) % BUFFER_ALIGNMENT)}
    if version := (metadata or {}).get(VERSION_NAME):  # also as TensorFlow's converter writes it
        notes[VERSION_NAME] = version.encode().ljust(BUFFER_ALIGNMENT, b"\0")
    if for_tools:
        notes[TFLITE_METADATA] = pack(for_tools)
    distinct = dict.fromkeys([b"", *contents.values(), *notes.values()])
    buffers = {data: i for i, data in enumerate(distinct)}
    codes = list(dict.fromkeys(map(_code, nodes)))

    # Ample room for the tables, since the builder grows by doubling.
    tables = sum(1024 + 12 * len(t.q.scales if t.quantization else ()) for t in contents)
    size = sum(map(len, buffers)) + tables + 1024 * len(nodes)
    require_room(size)
    builder = flatbuffers.Builder(size)
    # A flatbuffer is built back to front. The last buffer is room for the checksum.
    in_order = [*buffers, bytes(BUFFER_ALIGNMENT)]
    packed = [_PackedBuffer(builder, data) for data in reversed(in_order)][::-1]
    vectors: dict[bytes, int] = {}
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        description="exact-qat",
        operatorCodes=[
            schema.OperatorCodeT(
                deprecatedBuiltinCode=min(code, _LAST_BYTE_CODE), builtinCode=code, version=version
            )
            for code, version in codes
        ],
        subgraphs=[
            schema.SubGraphT(
                name=each.name,
                tensors=[_tensor(tensor, buffers[contents[tensor]], vectors) for tensor in index],
                inputs=[index[tensor] for tensor in each.inputs.values()],
                outputs=[index[tensor] for tensor in each.outputs.values()],
                operators=[_operator(n, codes.index(_code(n)), index, numbers) for n in each.nodes],
            )
            for each, index in zip(graphs, indices, strict=True)
        ],
        buffers=packed,
        metadata=[schema.MetadataT(name=name, buffer=buffers[notes[name]]) for name in notes],
        signatureDefs=[
            schema.SignatureDefT(
                signatureKey=key,
                inputs=_signature(each.inputs, indices[number]),
                outputs=_signature(each.outputs, indices[number]),
                subgraphIndex=number,
            )
            for number, (key, each) in enumerate(signatures.items())
        ],
    )
    builder.Finish(model.Pack(builder), FILE_IDENTIFIER)
    if for_tools and for_tools.files:
        return with_checksum(with_files(bytes(builder.Output()), for_tools.files, CHECKSUM_BYTES))
    return with_checksum(builder.Output())


def require_room(size: int) -> None:
    if size > MOST_BYTES:
        raise QatError(
            f"the file would take {size:,} bytes or more, and a flatbuffer holds {MOST_BYTES:,}. "
            "Use int4 weights, or export the model in parts."
        )


def _contents(tensors: Iterable[Tensor]) -> dict[Tensor, bytes]:
    """Each tensor's bytes. Equal ones are held once, and too many are refused on the way."""
    contents, distinct, total = {}, {b"": b""}, 0
    for tensor in tensors:
        data = tensor.content()
        total += 0 if data in distinct else len(data)
        require_room(total)
        contents[tensor] = distinct.setdefault(data, data)
    return contents


class _PackedBuffer:
    """Stands in for the generated buffer class, which does not align its data."""

    def __init__(self, builder: flatbuffers.Builder, data: bytes) -> None:
        builder.Prep(BUFFER_ALIGNMENT, len(data))
        self.vector = builder.CreateByteVector(data) if data else None

    def Pack(self, builder: flatbuffers.Builder) -> int:
        schema.BufferStart(builder)
        if self.vector is not None:
            schema.BufferAddData(builder, self.vector)
        return schema.BufferEnd(builder)


@dataclasses.dataclass
class _PackedQuantization:
    """Shares equal vectors of zero points, which would take 16 bytes for each output channel."""

    q: QuantParams
    vectors: dict[bytes, int]

    def Pack(self, builder: flatbuffers.Builder) -> int:
        zero_points = np.full(len(self.q.scales), self.q.zero_point, np.int64)
        if (key := zero_points.tobytes()) not in self.vectors:
            self.vectors[key] = builder.CreateNumpyVector(zero_points)
        scales = builder.CreateNumpyVector(np.array(self.q.scales, np.float32))
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, scales)
        schema.QuantizationParametersAddZeroPoint(builder, self.vectors[key])
        schema.QuantizationParametersAddQuantizedDimension(builder, self.q.axis)
        return schema.QuantizationParametersEnd(builder)


def _code(node: Node) -> tuple[int, int]:
    return getattr(schema.BuiltinOperator, node.operator.code), node.operator.version(node)


def _tensor(tensor: Tensor, buffer: int, vectors: dict[bytes, int]) -> schema.TensorT:
    result = schema.TensorT(
        name=tensor.name,
        shape=list(tensor.shape),
        type=getattr(schema.TensorType, tensor.dtype.upper()),
        buffer=buffer,
        hasRank=True,
        isVariable=tensor.is_variable,
    )
    if tensor.free_axes:
        result.shapeSignature = [
            -1 if a in tensor.free_axes else n for a, n in enumerate(tensor.shape)
        ]
    if tensor.quantization:
        result.quantization = _PackedQuantization(tensor.q, vectors)
    return result


def _operator(
    node: Node, code: int, index: Mapping[Tensor, int], graph_numbers: Mapping[int, int]
) -> schema.OperatorT:
    inputs = node.by_slot([index[tensor] for tensor in node.inputs])
    result = schema.OperatorT(
        opcodeIndex=code,
        inputs=[inputs.get(slot, -1) for slot in range(node.operator.slot_count or len(inputs))],
        outputs=[index[tensor] for tensor in node.outputs],
        intermediates=[index[tensor] for tensor in node.intermediates] or None,
    )
    if table := node.operator.options_table:
        options = {option_name(k): v for k, v in dataclasses.asdict(node.operator).items()}
        if node.subgraphs:
            numbers = [graph_numbers[id(subgraph)] for subgraph in node.subgraphs]
            options = dict(zip(options, numbers, strict=True))
        result.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        result.builtinOptions = getattr(schema, f"{table}T")(**options)
    return result


def _signature(ends: Mapping[str, Tensor], index: Mapping[Tensor, int]) -> list[schema.TensorMapT]:
    return [schema.TensorMapT(name=name, tensorIndex=index[end]) for name, end in ends.items()]
