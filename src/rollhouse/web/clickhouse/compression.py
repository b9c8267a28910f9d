"""Compression: HTTP's Content-Encoding, and ClickHouse's own blocks for `compress` and `decompress`."""

import io
import struct
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa
from clickhouse_cityhash.cityhash import CityHash128

from rollhouse.web.limits import Unpacker, gunzip, unpack

Packer = Callable[[bytes, bool], bytes]
"""Given the next bytes of a body and whether they are the last, returns all that is to be sent for them."""

_CHECKSUM = struct.Struct("<QQ")
_HEAD = struct.Struct("<BII")
"""A block's method, its size from here on, and its size when unpacked."""
_STORED, _LZ4, _ZSTD = 0x02, 0x82, 0x90
_CODECS = {_LZ4: "lz4_raw", _ZSTD: "zstd"}
_BLOCK = 1 << 20

UNPACKERS: dict[str, Unpacker] = {
    "gzip": gunzip,
    "deflate": partial(unpack, "gzip"),  # Arrow tells the two apart.
    "br": partial(unpack, "brotli"),
    **{name: partial(unpack, name) for name in ("zstd", "lz4", "bz2")},
}


def unpack_blocks(data: bytes, most: int) -> bytes:
    pieces, position, size = [], 0, 0
    while position < len(data):
        start = position + _CHECKSUM.size
        if start + _HEAD.size > len(data):
            raise ValueError
        method, packed_size, plain_size = _HEAD.unpack_from(data, start)
        block = data[start : start + packed_size]
        if packed_size < _HEAD.size or _checksum(block) != data[position:start] or method not in (_STORED, *_CODECS):
            raise ValueError
        if (size := size + plain_size) >= most:
            return bytes(most)
        payload, position = block[_HEAD.size :], start + packed_size
        pieces.append(
            payload if method == _STORED else pa.decompress(payload, plain_size, _CODECS[method], asbytes=True)
        )
    return b"".join(pieces)


def pack_blocks(data: bytes) -> bytes:
    pieces = []
    for start in range(0, len(data), _BLOCK):
        packed = pa.compress(plain := data[start : start + _BLOCK], "lz4_raw", asbytes=True)
        block = _HEAD.pack(_LZ4, _HEAD.size + len(packed), len(plain)) + packed
        pieces += [_checksum(block), block]
    return b"".join(pieces)


def choose_encoding(accepted: str) -> str | None:
    """Return the quickest of the encodings in an Accept-Encoding header."""
    offers = (each.replace(" ", "").lower().partition(";q=") for each in accepted.split(","))
    names = {name for name, has_weight, weight in offers if not has_weight or weight.strip("0.")}
    return next((name for name in ("lz4", "zstd", "gzip", "deflate") if name in names), None)


def packer(encoding: str) -> Packer:
    if encoding in ("gzip", "deflate"):  # Arrow would take the slowest level.
        deflating = zlib.compressobj(1, wbits=zlib.MAX_WBITS + 16 * (encoding == "gzip"))
        return lambda data, is_last: (
            deflating.compress(data) + deflating.flush(zlib.Z_FINISH if is_last else zlib.Z_SYNC_FLUSH)
        )
    sink = _Sink()
    stream = pa.CompressedOutputStream(sink, encoding)

    def pack(data: bytes, is_last: bool) -> bytes:
        stream.write(data)
        stream.close() if is_last else stream.flush()
        packed, sink.pieces = b"".join(sink.pieces), []
        return packed

    return pack


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.pieces.append(bytes(data))
        return len(self.pieces[-1])


def _checksum(block: bytes) -> bytes:
    return _CHECKSUM.pack(*divmod(CityHash128(block), 1 << 64))
