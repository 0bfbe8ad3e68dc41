"""Builds a flatbuffer that holds each string, vector and table once, however often it is used.

The format lets any number of offsets lead to one object, so no reader can tell.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat.tflite.schema import FILE_IDENTIFIER, option_name

BUFFER_ALIGNMENT = 16


class Packer:
    """Each method returns an offset. A flatbuffer is built back to front."""

    def __init__(self, size: int) -> None:
        self._builder = flatbuffers.Builder(size)
        self._offsets: dict[Hashable, int] = {}

    def string(self, text: str) -> int:
        return self._once(text, lambda: self._builder.CreateString(text))

    def vector(self, values: Iterable[float], dtype: type[np.generic] = np.int32) -> int:
        array = np.fromiter(values, dtype)
        key = array.itemsize, array.tobytes()
        return self._once(key, lambda: self._builder.CreateNumpyVector(array))

    def table(self, kind: str, **fields: int | None) -> int:
        """The fields are numbers or offsets, in snake case. Those of one byte should come last."""

        def build() -> int:
            getattr(schema, f"{kind}Start")(self._builder)
            for name, value in fields.items():
                if value is not None:
                    getattr(schema, option_name(f"{kind}_add_{name}"))(self._builder, value)
            return getattr(schema, f"{kind}End")(self._builder)

        return self._once((kind, *fields.items()), build)

    def tables(self, offsets: Iterable[int]) -> int:
        items = list(offsets)
        self._builder.StartVector(4, len(items), 4)
        for offset in reversed(items):
            self._builder.PrependUOffsetTRelative(offset)
        return self._builder.EndVector()

    def options(self, kind: str, **fields: Any) -> int:
        table = getattr(schema, f"{kind}T")(**{option_name(k): v for k, v in fields.items()})
        return self._once((kind, *fields.items()), lambda: table.Pack(self._builder))

    def buffer(self, data: bytes) -> int:
        """Its table lies right before the data, where aligning the next would often leave a gap."""
        if not data:
            return self.table("Buffer")
        self._builder.Prep(BUFFER_ALIGNMENT, len(data))
        return self.table("Buffer", data=self._builder.CreateByteVector(data))

    def finish(self, root: int) -> bytearray:
        self._builder.Finish(root, FILE_IDENTIFIER)
        return self._builder.Output()

    def _once(self, key: Hashable, build: Callable[[], int]) -> int:
        if key not in self._offsets:
            self._offsets[key] = build()
        return self._offsets[key]


class AlignedBuffer(NamedTuple):
    """Stands in for the generated class, which does not align its data."""

    data: Any

    def Pack(self, builder: flatbuffers.Builder) -> int:
        data = b"" if self.data is None else bytes(self.data)
        builder.Prep(BUFFER_ALIGNMENT, len(data))
        vector = builder.CreateByteVector(data) if data else None
        schema.BufferStart(builder)
        if vector is not None:
            schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def unpacked(content: bytes) -> schema.ModelT:
    """A file as objects to edit, whose constants will be aligned again when it is `repacked`."""
    model = schema.ModelT.InitFromPackedBuf(content)
    model.buffers = [
        # Large models keep their constants after the flatbuffer.
        AlignedBuffer(content[b.offset : b.offset + b.size] if b.offset > 1 else b.data)
        for b in model.buffers
    ]
    return model


def repacked(model: schema.ModelT) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), FILE_IDENTIFIER)
    return bytes(builder.Output())
