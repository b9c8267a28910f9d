"""The versions of the format Native that a server writes for `client_protocol_version`. chDB writes only version 0.

They are made from the format Buffers, which has the same bytes for each column, and says how many.
"""

import struct
from collections.abc import Sequence

_BLOCK_INFO = b"\x01\x00\x02\xff\xff\xff\xff\x00"
"""Field 1 says that the block holds no overflow row, field 2 that it is in no bucket, and 0 ends the fields."""
_CUSTOM_SERIALIZATION = 54454
"""From this version on, a byte after each type says whether the column is sparse."""
_NUMBER = struct.Struct("<Q")


class NativeBlocks:
    def __init__(self, columns: Sequence[Sequence[str]], revision: int) -> None:
        """`columns` has the name and the type of each."""
        dense = b"\x00" * (revision >= _CUSTOM_SERIALIZATION)
        self._heads = [_string(name) + _string(type) + dense for name, type in columns]
        self._rest = b""
        """The start of a number that has not arrived whole."""
        self._numbers_read = self._bytes_left = 0

    def feed(self, data: bytes) -> bytes:
        """Return the Native bytes for the next bytes of Buffers. A block has two counts, and each column a size."""
        view, pieces = memoryview(self._rest + data), list[bytes | memoryview]()
        while True:
            pieces.append(values := view[: self._bytes_left])
            view, self._bytes_left = view[len(values) :], self._bytes_left - len(values)
            if len(view) < _NUMBER.size:
                self._rest = bytes(view)
                return b"".join(pieces)
            [number], view = _NUMBER.unpack_from(view), view[_NUMBER.size :]
            place = self._numbers_read % (len(self._heads) + 2)
            self._numbers_read += 1
            if place < 2:
                pieces.append(_BLOCK_INFO * (place == 0) + _varint(number))
            else:
                pieces.append(self._heads[place - 2])
                self._bytes_left = number


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
