"""A list of lines that is kept as one block of bytes, so that a batch needs no Python object for each line."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import overload

import numpy

from rollhouse.ingest.batch import MAX_EVENT_BYTES

BOM = b"\xef\xbb\xbf"
_PIECE = 1 << 19


class Lines(Sequence[bytes]):
    """The lines of `data`, each of which ends with a newline."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.array = numpy.frombuffer(data, numpy.uint8)
        ends = (numpy.flatnonzero(piece == ord("\n")) + (start + 1) for start, piece in self.pieces())
        self._starts = numpy.concatenate([[0], *ends])

    @classmethod
    def of(cls, messages: Sequence[bytes]) -> "Lines":
        """Join `messages`. If one of them holds a newline, the result has more lines than there are messages."""
        return messages if isinstance(messages, Lines) else cls(b"\n".join([*messages, b""]))

    def pieces(self) -> Iterator[tuple[int, "numpy.typing.NDArray[numpy.uint8]"]]:
        """Yield the bytes, with their positions, in pieces so small that work on one stays in the CPU's cache."""
        return ((start, self.array[start : start + _PIECE]) for start in range(0, len(self.data), _PIECE))

    def all_start_with(self, prefix: bytes) -> bool:
        return all((self.array.take(self._starts[:-1] + n, mode="clip") == byte).all() for n, byte in enumerate(prefix))

    def numbers_at(self, positions: list[int]) -> list[int]:
        """Return the numbers of the lines that start at `positions`."""
        found: list[int] = numpy.searchsorted(self._starts, positions).tolist()
        return found

    def with_each(self, numbers: list[int], line: bytes) -> bytes:
        """Return the data, with `line` in the place of each line in the ascending `numbers`."""
        if not numbers:
            return self.data
        view, starts = memoryview(self.data), self._starts
        kept = zip(starts[[0, *(n + 1 for n in numbers)]].tolist(), starts[[*numbers, -1]].tolist(), strict=True)
        return (line + b"\n").join([view[start:stop] for start, stop in kept])

    @property
    def are_plain(self) -> bool:
        """Whether no line is too large, and the engine will not take the start for a byte order mark."""
        return numpy.diff(self._starts).max(initial=0) <= MAX_EVENT_BYTES and not self.data.startswith(BOM)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.data.split(b"\n")[:-1])

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | Sequence[bytes]:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self.data[self._starts[chosen] : self._starts[chosen + 1] - 1]
        if len(chosen) == len(self):
            return self
        return Lines(self.between(chosen.start, chosen.stop))

    def between(self, start: int, stop: int) -> bytes:
        return self.data[self._starts[start] : self._starts[stop]]


def spliced(lines: Sequence[bytes], changes: Mapping[int, list[bytes]]) -> Sequence[bytes]:
    """Return `lines`, with each row in `changes` replaced by any number of lines."""
    rows = sorted(changes)
    kept = zip([0, *(row + 1 for row in rows)], [*rows, len(lines)], [*map(changes.get, rows), []], strict=True)
    if isinstance(lines, Lines) and not any(b"\n" in line for each in changes.values() for line in each):
        return Lines(b"".join(lines.between(a, b) + b"\n".join([*(new or ()), b""]) for a, b, new in kept))
    whole = list(lines)
    return list(chain.from_iterable(whole[a:b] + (new or []) for a, b, new in kept))


def is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data


def as_array(numbers: Sequence[int]) -> "numpy.typing.NDArray[numpy.int64]":
    if isinstance(numbers, range):
        return numpy.arange(numbers.start, numbers.stop)
    return numpy.array(numbers, numpy.int64)
