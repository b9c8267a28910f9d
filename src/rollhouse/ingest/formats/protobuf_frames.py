"""What may surround a Protobuf message in Kafka: Confluent's frame, or a length before each of several."""

from typing import NamedTuple

from rollhouse.ingest.formats.schema_ids import ID_SIZES, SchemaId, schema_id

_DEEPEST = 100


class Frame(NamedTuple):
    id: SchemaId
    indexes: tuple[int, ...]
    """The position of the message's type in its file, and then among the types nested in that one."""


def frame_of(data: bytes) -> tuple[Frame, int] | None:
    """Return the frame that starts `data`, and its size. No bare message starts so, as no field has the number 0.

    >>> frame_of(bytes([0, 0, 0, 0, 7, 0, 8])), frame_of(bytes([0, 0, 0, 0, 7, 4, 2, 0]))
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
