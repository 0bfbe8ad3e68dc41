"""A file's last eight bytes, which hold its length and the CRC-32 of all the others.

A flatbuffer has no check of its own, and a changed weight or loop count leaves it well formed.
"""

import struct
import zlib

_TAIL = struct.Struct("<II")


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
