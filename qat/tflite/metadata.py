"""TFLite metadata, which tells Android's tools the labels and how to normalize an input.

It is a flatbuffer of its own schema, `M001`, in a buffer of the model. The labels are text files in
a ZIP archive that follows the model. LiteRT's package lacks that schema, so fields go by number.
"""

import io
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from flatbuffers.number_types import Int8Flags, Uint8Flags
from flatbuffers.table import Table

TFLITE_METADATA = "TFLITE_METADATA"
_IDENTIFIER = b"M001"
_PARSER_VERSION = "1.0.0"
_MOST_ITEMS = 64  # that are read of any list, whatever length a damaged file states

# The fields in use, by table. A union takes two: its member's number, and then the member.
_MODEL_NAME, _MODEL_SUBGRAPHS, _MODEL_PARSER_VERSION = 0, 3, 7
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = 2, 3
_TENSOR_NAME, _TENSOR_CONTENT, _TENSOR_PROCESS_UNITS, _TENSOR_FILES = 0, 3, 4, 6
_FILE_NAME, _FILE_TYPE = 0, 2
_MEAN, _STD = 0, 1
_COLOR_SPACE = 0
_UNION_TYPE, _UNION_VALUE = 0, 1  # of `Content` and of `ProcessUnit`

_FEATURE_PROPERTIES, _IMAGE_PROPERTIES = 1, 2
_NORMALIZATION_OPTIONS = 1
_AXIS_LABELS, _VALUE_LABELS = 2, 3
COLOR_SPACES = {3: 1, 1: 2}  # RGB and GRAYSCALE, by the number of channels


class TensorMetadata(NamedTuple):
    name: str
    color_space: int | None = None  # of an image
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    label_file: str = ""
    labels_values: bool = False  # whether a label names a value, and not a place on the last axis


class Metadata(NamedTuple):
    inputs: Sequence[TensorMetadata]
    outputs: Sequence[TensorMetadata]
    files: Mapping[str, bytes]


class _Byte(int):
    pass


def pack(metadata: Metadata) -> bytes:
    ends = {
        _SUBGRAPH_INPUTS: list(map(_tensor_table, metadata.inputs)),
        _SUBGRAPH_OUTPUTS: list(map(_tensor_table, metadata.outputs)),
    }
    model = {_MODEL_NAME: "model", _MODEL_SUBGRAPHS: [ends], _MODEL_PARSER_VERSION: _PARSER_VERSION}
    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, model), _IDENTIFIER)
    return bytes(builder.Output())


def _tensor_table(tensor: TensorMetadata) -> dict[int, Any]:
    content = _union(_FEATURE_PROPERTIES, {})
    if tensor.color_space:
        content = _union(_IMAGE_PROPERTIES, {_COLOR_SPACE: _Byte(tensor.color_space)})
    table: dict[int, Any] = {_TENSOR_NAME: tensor.name, _TENSOR_CONTENT: content}
    if tensor.mean:
        options = {_MEAN: np.array(tensor.mean, "<f4"), _STD: np.array(tensor.std, "<f4")}
        table[_TENSOR_PROCESS_UNITS] = [_union(_NORMALIZATION_OPTIONS, options)]
    if tensor.label_file:
        kind = _Byte(_VALUE_LABELS if tensor.labels_values else _AXIS_LABELS)
        table[_TENSOR_FILES] = [{_FILE_NAME: tensor.label_file, _FILE_TYPE: kind}]
    return table


def _union(member: int, table: dict[int, Any]) -> dict[int, Any]:
    return {_UNION_TYPE: _Byte(member), _UNION_VALUE: table}


def _write(builder: flatbuffers.Builder, value: Any) -> int:
    """A dict is a table, and a list a vector of tables. Returns the offset."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_write(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    fields = {k: v if isinstance(v, _Byte) else _write(builder, v) for k, v in value.items()}
    builder.StartObject(max(fields, default=-1) + 1)
    for slot, field in fields.items():
        is_byte = isinstance(field, _Byte)
        (builder.PrependUint8Slot if is_byte else builder.PrependUOffsetTRelativeSlot)(
            slot, field, 0
        )
    return builder.EndObject()


def with_files(content: bytes, files: Mapping[str, bytes], spare: int) -> bytes:
    """The model with an archive after it, whose comment is `spare` bytes at the very end."""
    stream = io.BytesIO(content)
    stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(stream, "w") as archive:  # not compressed: the readers map the file
        archive.comment = bytes(spare)
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # with no date, so that the bytes are always the same
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            archive.writestr(entry, data)
    return stream.getvalue()


def unpack(buffer: bytes, content: bytes) -> Metadata:
    """That of the first subgraph, as far as `pack` could have written it. Raises on damage."""
    if buffer[4:8] != _IDENTIFIER:
        raise ValueError("not metadata")
    model = Table(buffer, int.from_bytes(buffer[:4], "little"))
    inputs, outputs = (
        [_tensor(t) for each in _tables(model, _MODEL_SUBGRAPHS)[:1] for t in _tables(each, slot)]
        for slot in (_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS)
    )
    return Metadata(inputs, outputs, _stored_files(content))


def _stored_files(content: bytes) -> dict[str, bytes]:
    """Compressed ones are left out, as they could grow to any size."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            plain = [
                e for e in archive.infolist()[:_MOST_ITEMS] if e.compress_type == zipfile.ZIP_STORED
            ]
            return {entry.filename: archive.read(entry) for entry in plain}
    except (zipfile.BadZipFile, EOFError, OSError, RuntimeError):
        return {}


def _tensor(table: Table) -> TensorMetadata:
    tensor = TensorMetadata(_text(table, _TENSOR_NAME))
    content = _field(table, _TENSOR_CONTENT, _inner)
    if image := content and _member(content, _IMAGE_PROPERTIES):
        tensor = tensor._replace(color_space=image.GetSlot(_place(_COLOR_SPACE), 0, Int8Flags))
    for unit in _tables(table, _TENSOR_PROCESS_UNITS):
        if options := _member(unit, _NORMALIZATION_OPTIONS):
            mean, std = (_field(options, slot, _floats) or () for slot in (_MEAN, _STD))
            tensor = tensor._replace(mean=mean, std=std)
    for file in reversed(_tables(table, _TENSOR_FILES)):
        if (kind := file.GetSlot(_place(_FILE_TYPE), 0, Int8Flags)) in (
            _AXIS_LABELS,
            _VALUE_LABELS,
        ):
            name = _text(file, _FILE_NAME)
            tensor = tensor._replace(label_file=name, labels_values=kind == _VALUE_LABELS)
    return tensor


def _place(slot: int) -> int:
    return 4 + 2 * slot  # in a table's list of offsets


def _field(table: Table, slot: int, read: Callable[[Table, int], Any]) -> Any:
    offset = table.Offset(_place(slot))
    return read(table, offset) if offset else None


def _inner(table: Table, offset: int) -> Table:
    return Table(table.Bytes, table.Indirect(table.Pos + offset))


def _floats(table: Table, offset: int) -> list[float]:
    count = min(table.VectorLen(offset), _MOST_ITEMS)
    return np.frombuffer(table.Bytes, "<f4", count, table.Vector(offset)).tolist()


def _text(table: Table, slot: int) -> str:
    return (_field(table, slot, lambda t, at: t.String(t.Pos + at)) or b"").decode(errors="replace")


def _member(table: Table, member: int) -> Table | None:
    is_it = table.GetSlot(_place(_UNION_TYPE), 0, Uint8Flags) == member
    return _field(table, _UNION_VALUE, _inner) if is_it else None


def _tables(table: Table, slot: int) -> list[Table]:
    def read(_: Table, offset: int) -> list[Table]:
        start, count = table.Vector(offset), min(table.VectorLen(offset), _MOST_ITEMS)
        return [Table(table.Bytes, table.Indirect(start + 4 * i)) for i in range(count)]

    return _field(table, slot, read) or []
