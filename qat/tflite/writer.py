"""A graph to flatbuffer bytes. The same graph always gives the same bytes."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat.errors import QatError
from qat.numerics.scales import QuantParams
from qat.tflite.checksum import CHECKSUM_BYTES, fingerprint, with_checksum
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.metadata import TFLITE_METADATA, Metadata, pack, with_files
from qat.tflite.packing import BUFFER_ALIGNMENT, Packer, repacked, unpacked
from qat.tflite.schema import METADATA_NAME, SIGNATURE, VERSION_NAME
from qat.tflite.stripping import STRIPPED, Stripping, biases_to_strip, stand_in_name
from qat.tflite.validation import validate
from qat.tflite.variables import with_variables

MOST_BYTES = 2**31 - 1  # a flatbuffer's offsets have 32 bits and a sign
_SCHEMA_VERSION = 3
# Codes above this do not fit the schema's original one-byte field.
_LAST_BYTE_CODE = 127


def serialize(
    graph: Graph | Mapping[str, Graph],
    metadata: Mapping[str, Any] | None = None,
    for_tools: Metadata | None = None,
    variables: Mapping[str, str] | None = None,
    stripping: Stripping | None = None,
) -> bytes:
    """One graph, or several by the names of their signatures. `metadata` is for our own use.

    `variables` pairs the inputs and outputs of the states that are to stay inside the file.
    """
    signatures = {SIGNATURE: graph} if isinstance(graph, Graph) else graph
    for each in signatures.values():
        validate(each)
    ends = {t for g in signatures.values() for t in (*g.inputs.values(), *g.outputs.values())}
    if variables:
        signatures = {key: with_variables(each, variables) for key, each in signatures.items()}
    file = _File(signatures, ends, stripping)
    own = {**(metadata or {}), **({STRIPPED: True} if stripping else {})}
    note = json.dumps({**own, "crc": f"{file.fingerprint():08x}"}, sort_keys=True).encode()
    notes = {METADATA_NAME: note + b" " * (-len(note) % BUFFER_ALIGNMENT)}
    if version := own.get(VERSION_NAME):  # also as TensorFlow's converter writes it
        notes[VERSION_NAME] = version.encode().ljust(BUFFER_ALIGNMENT, b"\0")
    if for_tools:
        notes[TFLITE_METADATA] = pack(for_tools)
    content = file.pack(notes)
    if for_tools and for_tools.files:
        return with_checksum(with_files(bytes(content), for_tools.files, CHECKSUM_BYTES))
    return with_checksum(content)


def with_names(content: bytes, names: Mapping[str, str]) -> bytes:
    """A stripped file with `names` for the stand-ins in its first subgraph, to be examined."""
    model = unpacked(content)
    for index, tensor in enumerate(model.subgraphs[0].tensors):
        tensor.name = tensor.name or names.get(stand_in_name(index))
    return repacked(model)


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


class _File:
    """The numbers by which the tables of one file refer to each other, and those tables."""

    def __init__(
        self, signatures: Mapping[str, Graph], ends: set[Tensor], stripping: Stripping | None
    ) -> None:
        self.keys, self.is_stripped = list(signatures), stripping is not None
        self.nodes = [node for each in signatures.values() for node in each.walk()]
        self.graphs = [*signatures.values(), *(g for node in self.nodes for g in node.subgraphs)]
        self.numbers = {id(each): number for number, each in enumerate(self.graphs)}
        self.indices = [{t: i for i, t in enumerate(each.tensors())} for each in self.graphs]
        self.contents = _contents(tensor for index in self.indices for tensor in index)
        self.named = ends if stripping else set(self.contents)
        self.unscaled = biases_to_strip(self.nodes, stripping) if stripping else set()
        # An index of 0 is the default, which takes no room.
        self.codes = [code for code, _ in Counter(map(_code, self.nodes)).most_common()]

    def fingerprint(self) -> int:
        """Of the tensors as the reader will have them."""
        read = [
            {
                t: t if t in self.named else dataclasses.replace(t, name=stand_in_name(i))
                for t, i in index.items()
            }
            for index in self.indices
        ]
        return fingerprint(
            ((twin, self.contents[tensor]) for own in read for tensor, twin in own.items()),
            (
                (node.operator.code, [own[t] for t in node.inputs], [own[t] for t in node.outputs])
                for graph, own in zip(self.graphs, read, strict=True)
                for node in graph.nodes
            ),
        )

    def pack(self, notes: Mapping[str, bytes]) -> bytearray:
        # Buffer 0 is empty by convention. Equal constants share one buffer.
        distinct = dict.fromkeys([b"", *self.contents.values(), *notes.values()])
        buffers = {data: i for i, data in enumerate(distinct)}
        # Ample room for the tables, since the builder grows by doubling.
        tables = sum(1024 + 12 * len(t.q.scales if t.quantization else ()) for t in self.contents)
        size = sum(map(len, buffers)) + tables + 1024 * len(self.nodes)
        require_room(size)
        packer = Packer(size)
        # What is packed first ends the file, and is room for the checksum.
        packed = [packer.buffer(data) for data in (bytes(BUFFER_ALIGNMENT), *reversed(buffers))]
        numbers = range(len(self.graphs))
        return packer.finish(
            packer.table(
                "Model",
                version=_SCHEMA_VERSION,
                description=packer.string("exact-qat"),
                buffers=packer.tables(reversed(packed)),
                operator_codes=packer.tables(_operator_code(packer, *each) for each in self.codes),
                subgraphs=packer.tables(self._subgraph(packer, n, buffers) for n in numbers),
                metadata=packer.tables(
                    packer.table("Metadata", name=packer.string(name), buffer=buffers[data])
                    for name, data in notes.items()
                ),
                signature_defs=packer.tables(
                    self._signature(packer, n) for n in numbers[: len(self.keys)]
                ),
            )
        )

    def _subgraph(self, packer: Packer, number: int, buffers: Mapping[bytes, int]) -> int:
        graph, index = self.graphs[number], self.indices[number]
        has_name = number < len(self.keys) or not self.is_stripped
        return packer.table(
            "SubGraph",
            name=packer.string(graph.name) if has_name else None,
            tensors=packer.tables(
                self._tensor(packer, t, buffers[self.contents[t]]) for t in index
            ),
            inputs=packer.vector(index[tensor] for tensor in graph.inputs.values()),
            outputs=packer.vector(index[tensor] for tensor in graph.outputs.values()),
            operators=packer.tables(self._operator(packer, node, index) for node in graph.nodes),
        )

    def _tensor(self, packer: Packer, tensor: Tensor, buffer: int) -> int:
        sizes = (-1 if axis in tensor.free_axes else n for axis, n in enumerate(tensor.shape))
        q = None if tensor in self.unscaled else tensor.quantization
        return packer.table(
            "Tensor",
            name=packer.string(tensor.name) if tensor in self.named else None,
            shape=packer.vector(tensor.shape),
            shape_signature=packer.vector(sizes) if tensor.free_axes else None,
            quantization=_quantization(packer, q) if q else None,
            buffer=buffer,
            type=getattr(schema.TensorType, tensor.dtype.upper()),
            has_rank=True,
            is_variable=tensor.is_variable,
        )

    def _operator(self, packer: Packer, node: Node, index: Mapping[Tensor, int]) -> int:
        def listed(tensors: Sequence[Tensor]) -> int:
            return packer.vector(index[tensor] for tensor in tensors)

        inputs, kind = node.by_slot([index[t] for t in node.inputs]), node.operator.options_table
        options, slots = dataclasses.asdict(node.operator), node.operator.slot_count or len(inputs)
        if node.subgraphs:
            options = dict(zip(options, (self.numbers[id(g)] for g in node.subgraphs), strict=True))
        return packer.table(
            "Operator",
            opcode_index=self.codes.index(_code(node)),
            inputs=packer.vector(inputs.get(slot, -1) for slot in range(slots)),
            outputs=listed(node.outputs),
            intermediates=listed(node.intermediates) if node.intermediates else None,
            builtin_options=packer.options(kind, **options) if kind else None,
            builtin_options_type=getattr(schema.BuiltinOptions, kind or "NONE"),
        )

    def _signature(self, packer: Packer, number: int) -> int:
        graph, index = self.graphs[number], self.indices[number]
        inputs, outputs = (
            packer.tables(
                packer.table("TensorMap", name=packer.string(name), tensor_index=index[tensor])
                for name, tensor in ends.items()
            )
            for ends in (graph.inputs, graph.outputs)
        )
        key = packer.string(self.keys[number])
        return packer.table(
            "SignatureDef", signature_key=key, inputs=inputs, outputs=outputs, subgraph_index=number
        )


def _code(node: Node) -> tuple[int, int]:
    return getattr(schema.BuiltinOperator, node.operator.code), node.operator.version(node)


def _operator_code(packer: Packer, code: int, version: int) -> int:
    byte = min(code, _LAST_BYTE_CODE)
    return packer.table(
        "OperatorCode", builtin_code=code, version=version, deprecated_builtin_code=byte
    )


def _quantization(packer: Packer, q: QuantParams) -> int:
    return packer.table(
        "QuantizationParameters",
        scale=packer.vector(q.scales, np.float32),
        zero_point=packer.vector([q.zero_point] * len(q.scales), np.int64),
        quantized_dimension=q.axis,
    )
