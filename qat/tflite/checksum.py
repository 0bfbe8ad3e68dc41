"""A file's last eight bytes, which hold its length and the CRC-32 of all the others.

A flatbuffer has no check of its own, and a changed weight or loop count leaves it well formed.
"""

import struct
import zlib
from collections.abc import Iterable, Sequence

from qat.tflite.graph import Tensor

_TAIL = struct.Struct("<II")
CHECKSUM_BYTES = _TAIL.size
Wiring = tuple[str, Sequence[Tensor], Sequence[Tensor]]  # an operator's code, inputs and outputs


def with_checksum(content: bytes | bytearray) -> bytes:
    """The file with its last bytes, which must be spare, replaced."""
    body = memoryview(content)[: -_TAIL.size]
    return b"".join([body, _TAIL.pack(len(content), zlib.crc32(body))])


def is_intact(content: bytes) -> bool | None:
    """None if there is no checksum: another program has written the file, or rewritten it."""
    length, checksum = _TAIL.unpack(content[-_TAIL.size :].rjust(_TAIL.size))
    if length != len(content):
        return None
    return checksum == zlib.crc32(memoryview(content)[: -_TAIL.size])


def fingerprint(tensors: Iterable[tuple[Tensor, bytes]], operators: Iterable[Wiring]) -> int:
    """A CRC-32 of what a file holds, which stays when another program adds metadata to it."""
    total = 0
    for tensor, content in tensors:
        q = tensor.quantization
        described = (
            tensor.name,
            tensor.dtype,
            [*map(int, tensor.shape)],
            q and (q.zero_point, q.axis),
        )
        total = zlib.crc32(repr(described).encode(), zlib.crc32(content, total))
        total = zlib.crc32(struct.pack(f"<{len(q.scales)}f", *q.scales) if q else b"", total)
    for code, *ends in operators:
        total = zlib.crc32(
            repr([code, [sorted(t.name for t in end) for end in ends]]).encode(), total
        )
    return total
