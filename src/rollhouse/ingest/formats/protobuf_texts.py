"""Writing many values as JSON at once. The result is an Arrow array of texts, in which null means missing."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from rollhouse.ingest.formats.tagged_values import SECONDS

Numbers = NDArray[Any]

_TEXT = pa.large_binary()
_ESCAPED = b'\\"' + bytes(range(0x20))
"""The backslash is first, as the escapes of the others have one."""
_FLOATS = {b"nan": b'"NaN"', b"-nan": b'"NaN"', b"inf": b'"Infinity"', b"-inf": b'"-Infinity"', b"-0": b"-0.0"}
_NANOS = 10**9


def of(values: Sequence[bytes | None]) -> pa.Array:
    return pa.array(values, _TEXT)


def joined(*parts: pa.Array | bytes) -> pa.Array:
    return compute.binary_join_element_wise(*map(_as_arrow, parts), _as_arrow(b""))


def choose(condition: Numbers, then: pa.Array | bytes, otherwise: pa.Array | bytes) -> pa.Array:
    return compute.if_else(pa.array(condition), _as_arrow(then), _as_arrow(otherwise))


def spread(texts: pa.Array, is_present: Numbers) -> pa.Array:
    """Return `texts` in the places where `is_present` is true, and null in the others."""
    return texts if len(texts) == len(is_present) else texts.take(pa.array(is_present.cumsum() - 1, mask=~is_present))


def or_else(texts: pa.Array, other: pa.Array | bytes) -> pa.Array:
    return compute.coalesce(texts, _as_arrow(other)) if texts.null_count else texts


def numbers(values: Numbers) -> pa.Array:
    """A float gets the fewest digits that identify it among those of its width."""
    texts = pa.array(values).cast(pa.large_string()).cast(_TEXT)
    if values.dtype.kind == "f" and not (numpy.isfinite(values) & ~((values == 0) & numpy.signbit(values))).all():
        return or_else(looked_up(texts, _FLOATS), texts)
    return texts


def looked_up(keys: pa.Array | Numbers, texts: Mapping[Any, bytes]) -> pa.Array:
    keys = keys if isinstance(keys, pa.Array) else pa.array(keys)
    return of(list(texts.values())).take(compute.index_in(keys, pa.array(list(texts), keys.type)))


def strings(values: pa.Array) -> pa.Array:
    data = bytes(values.buffers()[2] or b"")
    for byte in _ESCAPED:
        if byte in data:
            values = compute.replace_substring(values, bytes([byte]), json.dumps(chr(byte))[1:-1])
    return joined(b'"', values, b'"')


def timestamps(seconds: Numbers, nanos: Numbers) -> tuple[pa.Array, Numbers]:
    """Also tell which are valid. The others become text that no column reads as a time."""
    is_valid = (seconds >= SECONDS.start) & (seconds < SECONDS.stop) & (nanos >= 0) & (nanos < _NANOS)
    clock = pa.array(seconds * is_valid, pa.timestamp("s")).cast(pa.large_string()).cast(_TEXT)
    texts = joined(b'"', compute.binary_replace_slice(clock, 10, 11, "T"), _fraction(nanos * is_valid), b'Z"')
    return texts if is_valid.all() else choose(is_valid, texts, _out_of_range(seconds, nanos)), is_valid


def durations(seconds: Numbers, nanos: Numbers) -> tuple[pa.Array, Numbers]:
    """Also tell which are valid."""
    is_valid = (abs(nanos) < _NANOS) & (numpy.sign(seconds) * numpy.sign(nanos) >= 0)
    sign = choose((seconds == 0) & (nanos < 0), b'"-', b'"')
    texts = joined(sign, numbers(seconds), _fraction(abs(nanos)), b's"')
    return choose(is_valid, texts, _out_of_range(seconds, nanos)), is_valid


def lists(items: pa.Array, lengths: Numbers, brackets: bytes = b"[]") -> pa.Array:
    offsets = numpy.concatenate([[0], lengths.cumsum()])
    inside = compute.binary_join(pa.LargeListArray.from_arrays(offsets, or_else(items, b"null")), _as_arrow(b","))
    return joined(brackets[:1], inside, brackets[1:])


def objects(members: Mapping[str, pa.Array], count: int, end: bytes = b"") -> pa.Array:
    """Return `count` objects, each with the members that are not missing, and followed by `end`."""
    parts: list[pa.Array | bytes] = []
    for name, texts in members.items():
        key = f",{json.dumps(name)}:".encode()
        if texts.null_count < count:
            parts += [or_else(joined(key, texts), b"")] if texts.null_count else [key, texts]
    if not parts:
        return pa.repeat(_as_arrow(b"{}" + end), count)
    if isinstance(parts[0], bytes):
        return joined(b"{" + parts[0][1:], *parts[1:], b"}" + end)
    return joined(compute.binary_replace_slice(joined(*parts), 0, 1, "{"), b"}" + end)


def concatenated(texts: pa.Array) -> bytes:
    whole = pa.LargeListArray.from_arrays([0, len(texts)], texts)
    data: bytes = compute.binary_join(whole, _as_arrow(b""))[0].as_py()
    return data


def _fraction(nanos: Numbers) -> pa.Array | bytes:
    """Return a point and 3, 6 or 9 digits, or nothing."""
    if not nanos.any():
        return b""
    unit = numpy.select([nanos % 10**6 == 0, nanos % 10**3 == 0], [10**6, 10**3], 1)
    return choose(nanos == 0, b"", compute.binary_replace_slice(numbers((_NANOS + nanos) // unit), 0, 1, "."))


def _out_of_range(seconds: Numbers, nanos: Numbers) -> pa.Array:
    return joined(b'"<value out of range: ', numbers(seconds), b" s, ", numbers(nanos), b' ns>"')


def _as_arrow(text: pa.Array | bytes) -> pa.Array | pa.Scalar:
    return pa.scalar(text, _TEXT) if isinstance(text, bytes) else text
