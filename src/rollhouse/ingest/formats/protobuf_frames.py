"""What may surround a Protobuf message in Kafka: Confluent's frame, or a length before each of several."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy
import pyarrow as pa
from pyarrow import compute

from rollhouse.ingest.formats.protobuf_texts import Numbers
from rollhouse.ingest.formats.schema_ids import ID_SIZES, SchemaId, schema_id

_DEEPEST = 100
_COMMON_FRAMES = 8
"""So many frames are searched for in all messages at once. The messages that are left are read one by one."""


class Frame(NamedTuple):
    id: SchemaId
    indexes: tuple[int, ...]
    """The position of the message's type in its file, and then among the types nested in that one."""


def sizes(values: pa.Array) -> Numbers:
    found: Numbers = compute.binary_length(values).to_numpy()
    return found


def after(values: pa.Array, size: int) -> pa.Array:
    """Return each of `values` without its first `size` bytes."""
    return compute.binary_replace_slice(values, 0, size, "") if size else values


def have_frames(values: pa.Array) -> Numbers:
    """Tell which of `values` start like a frame. No bare message does, as no field has the number 0."""
    return numpy.isin(_bytes_at(values, 0), list(ID_SIZES))


def by_frame(values: pa.Array) -> Iterator[tuple[Frame | None, int, Numbers]]:
    """Yield each frame, its size, and the positions of the `values` that start with it. None is a broken one."""
    pending = numpy.arange(len(values))
    for _ in range(_COMMON_FRAMES):
        if not (len(pending) and (found := _frame_of(first := values[pending[0]].as_py()))):
            break
        is_same = compute.starts_with(values, first[: found[1]]).to_numpy(zero_copy_only=False)[pending]
        yield *found, pending[is_same]
        pending = pending[~is_same]
    others: dict[tuple[Frame | None, int], list[int]] = defaultdict(list)
    for position, value in zip(pending.tolist(), values.take(pending).to_pylist(), strict=True):
        others[_frame_of(value) or (None, 0)].append(position)
    yield from ((*key, numpy.array(positions)) for key, positions in others.items())


def length_sizes(values: pa.Array) -> Numbers:
    """Return 1 or 2 for each of `values` that is one message after a length of so many bytes, and 0 for the others."""
    first, second, size = _bytes_at(values, 0), _bytes_at(values, 1), sizes(values)
    is_short = (first < 0x80) & (first == size - 1)
    is_longer = (first >= 0x80) & (second < 0x80) & (first - 0x80 + (second << 7) == size - 2)
    return numpy.select([is_short, is_longer], [1, 2], 0)


def _bytes_at(values: pa.Array, position: int) -> Numbers:
    """Return the byte at `position` in each of `values`, or 256 if it has none."""
    _, offsets, data = values.buffers()
    starts = numpy.frombuffer(offsets, "int64")[values.offset : values.offset + len(values)]
    found = numpy.frombuffer(data or b"\0", "uint8").take(starts + position, mode="clip")
    return numpy.where(sizes(values) > position, found.astype("int64"), 256)


def _frame_of(data: bytes) -> tuple[Frame, int] | None:
    """Return the frame that starts `data`, and its size.

    >>> _frame_of(bytes([0, 0, 0, 0, 7, 0, 8])), _frame_of(bytes([0, 0, 0, 0, 7, 4, 2, 0]))
    ((Frame(id=7, indexes=(0,)), 6), (Frame(id=7, indexes=(1, 0)), 8))
    """
    if not (data and (size := ID_SIZES.get(data[0]))):
        return None
    try:
        count, position = _varint(data, size)
        indexes = []
        for _ in range(min(count // 2, _DEEPEST)):
            index, position = _varint(data, position)
            indexes.append(index)
    except IndexError:
        return None
    # The numbers are in zigzag form, in which an odd one is negative.
    if count != 2 * len(indexes) or any(index % 2 for index in indexes):
        return None
    return Frame(schema_id(data[:size]), tuple(index // 2 for index in indexes) or (0,)), position


def delimited(data: bytes) -> list[tuple[int, int, int]] | None:
    """Return where each length in `data` starts, and where its message starts and ends. None if they do not fit."""
    spans, position = [], 0
    try:
        while position < len(data):
            size, start = _varint(data, position)
            spans.append((position, start, position := start + size))
    except IndexError:
        return None
    return spans if position == len(data) else None


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it. Raise IndexError if it has no end."""
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[position] & 0x7F) << shift
        position += 1
        if data[position - 1] < 0x80:
            return number, position
    raise IndexError
