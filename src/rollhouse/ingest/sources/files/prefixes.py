"""Fingerprints of the start of a file, which can be extended without reading that start again."""

import hashlib
import zlib
from typing import IO

import numpy

from rollhouse.state.values import Prefix

TAIL_BYTES = 1 << 16
EXACT_LINES = 32
"""A prefix has a mark for each of so many lines, and after them for each power of two."""
_MARK = 8
EMPTY = Prefix(0, 0, 0, "", "")


class Growing:
    """The fingerprint of all the bytes that have been added to it."""

    def __init__(self, prefix: Prefix = EMPTY, tail: bytes = b"") -> None:
        self.length, self.lines, self.crc, _, self._marks = prefix
        self._tail = tail

    @classmethod
    def after(cls, prefix: Prefix, stream: IO[bytes]) -> "Growing | None":
        """Go on from `prefix`, if `stream` has its last bytes at their place. The stream is then at its end."""
        stream.seek(max(0, prefix.length - TAIL_BYTES))
        tail = stream.read(min(prefix.length, TAIL_BYTES))
        return cls(prefix, tail) if _hash(tail) == prefix.tail else None

    @property
    def prefix(self) -> Prefix:
        return Prefix(self.length, self.lines, self.crc, _hash(self._tail), self._marks)

    def add(self, data: bytes) -> "Growing":
        are_ends = numpy.frombuffer(data, numpy.uint8) == ord("\n")
        before, done, view = self.lines, 0, memoryview(data)
        self.lines += int(numpy.count_nonzero(are_ends))
        if self._next_marked_line <= self.lines:
            ends = numpy.flatnonzero(are_ends)
            while (line := self._next_marked_line) <= self.lines:
                end = int(ends[line - before - 1]) + 1
                self.crc, done = zlib.crc32(view[done:end], self.crc), end
                self._marks += f"{self.crc:0{_MARK}x}"
        self.crc, self.length = zlib.crc32(view[done:], self.crc), self.length + len(data)
        self._tail = (self._tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        return self

    @property
    def _next_marked_line(self) -> int:
        count = len(self._marks) // _MARK
        return count + 1 if count < EXACT_LINES else EXACT_LINES << (count - EXACT_LINES + 1)


def may_be_start(short: Prefix, long: Prefix) -> bool:
    """Tell whether the lines of `short` begin `long`. Past EXACT_LINES, up to half of them go unseen."""
    return short.length < long.length and 0 < short.lines <= long.lines and long.marks.startswith(short.marks)


def heads_of(start: bytes) -> list[str]:
    """Return a hash of a text's first line, and one of its first two if it has them. A header alone is often shared."""
    lines = [line.rstrip(b"\r") for line in start[:TAIL_BYTES].split(b"\n", 2)[:2]]
    return [_hash(lines[0]), *([_hash(b"\n".join(lines))] if any(lines[1:]) else [])]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
