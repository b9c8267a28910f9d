"""Reading a file to its end before any of it is stored, and then reading just those bytes again."""

import codecs
import hashlib
import io
import lzma
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import IO, Any

from rollhouse.errors import InputError
from rollhouse.ingest.batch import MAX_EVENT_BYTES
from rollhouse.ingest.sources.files.prefixes import TAIL_BYTES, Growing, heads_of
from rollhouse.state.values import Prefix
from rollhouse.text_encoding import encoding_of, encoding_sample

_BLOCK = 1 << 20
_BEYOND_ASCII = bytes(range(128, 256))


class ChangedError(InputError):
    """A file no longer has the bytes that its survey saw."""


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that may be compressed. Any failure to read it becomes an InputError."""
    from xopen import xopen  # Not at the top, for it would delay the start of `run`.

    try:
        with xopen(path, "rb", threads=0) as stream:
            yield stream
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise InputError(getattr(error, "strerror", None) or f"the file is damaged: {error}") from None
    except Exception as error:
        if type(error).__name__ in ("ZstdError", "IsalError", "error"):  # They differ with what xopen has found.
            raise InputError(f"the file is damaged: {error}") from None
        raise


def is_plain(stream: IO[bytes]) -> bool:
    return isinstance(getattr(stream, "raw", None), io.FileIO)


class Survey:
    """What one pass over a file, after decompression, has found."""

    def __init__(
        self,
        path: Path,
        stream: IO[bytes],
        lengths: Callable[[list[str]], Iterable[int]],
        after: Growing | None = None,
        *,
        is_finished: bool = True,
    ) -> None:
        """`lengths` gets the file's `heads`, and says where to take `prefixes`. The pass may start `after` one."""
        self.path, self.is_plain = path, is_plain(stream)
        self.start, self.heads = b"", [""]
        self.zeros = 0
        """How many zero bytes it starts with, as a log does that was truncated under a writer which kept its place."""
        self.prefixes: set[Prefix] = set()
        self._growing, self._digest, self._lengths = after or Growing(), hashlib.sha256(), lengths
        self._checks = [(self._growing.length, self._growing.crc)]
        self._last = deque[tuple[Growing, bytes]](maxlen=2)
        self.is_ascii = True
        """Whether nothing in the pass has shown the encoding."""
        self.encoding = encoding_of(encoding_sample(self._evidence(unread := self._blocks(stream), is_finished)))
        for _ in unread:
            pass
        self.all, self.digest = self._growing.prefix, "" if after else self._digest.hexdigest()
        self.window = b"".join(block for _, block in self._last)
        """Its last megabyte or more, from the start of a line."""
        self.window_start = self.all.length - len(self.window)

    @property
    def ends_inside_a_line(self) -> bool:
        return not self.window.endswith(b"\n")

    def read(self, start: int, end: int) -> bytes:
        with self.between(start, min(end, self.all.length)) as stream:
            return stream.read()

    def prefix_at(self, length: int) -> Prefix:
        """`length` is in the window."""
        if length == self.all.length:
            return self.all
        return copy(self._last[0][0]).add(self.window[: length - self.window_start]).prefix

    @contextmanager
    def between(self, start: int, end: int) -> Iterator[IO[bytes]]:
        """Yield a stream of these bytes. Reading it raises ChangedError sooner than give others."""
        if start >= self.window_start:
            yield io.BytesIO(self.window[start - self.window_start : end - self.window_start])
            return
        with unpacked(self.path) as stream:
            yield io.BufferedReader(_Blocks(self._again(stream, start, end)), 1 << 12)

    def _blocks(self, stream: IO[bytes]) -> Iterator[bytes]:
        growing, stops = self._growing, list[int]()
        while block := stream.read(_BLOCK):
            is_last = len(block) < _BLOCK
            block += b"" if is_last else stream.readline(4 * MAX_EVENT_BYTES)
            if not growing.length:
                self.start, self.heads = block[:TAIL_BYTES], heads_of(block)
                stops = sorted(set(self._lengths(self.heads)), reverse=True)
            if self.zeros == growing.length and block.startswith(b"\0\0\0\0"):
                self.zeros += len(block) - len(block.lstrip(b"\0"))
            self._last.append((copy(growing), block))
            self._digest.update(block)
            first = growing.length
            while stops and stops[-1] <= first + len(block):
                self.prefixes.add(growing.add(block[growing.length - first : stops.pop() - first]).prefix)
            growing.add(block[growing.length - first :])
            self._checks.append((growing.length, growing.crc))
            yield block
            if is_last and self.is_plain:
                break  # A log may never end.

    def _evidence(self, blocks: Iterator[bytes], is_finished: bool) -> Iterator[bytes]:
        """Yield what shows the encoding. The first bytes of a character that is still being written do not."""
        for block in blocks:
            text = block if is_finished else block.rstrip(_BEYOND_ASCII)
            self.is_ascii = self.is_ascii and text.isascii()
            yield text

    def _again(self, stream: IO[bytes], start: int, end: int) -> Iterator[memoryview]:
        first = max(n for n, (length, _) in enumerate(self._checks) if length <= start)
        at, crc = self._checks[first]
        stream.seek(at)
        for length, expected in self._checks[first + 1 :]:
            if (crc := zlib.crc32(block := stream.read(length - at), crc)) != expected:
                raise ChangedError("it changed while it was read")
            yield memoryview(block)[max(0, start - at) : end - at]
            if (at := length) >= end:
                return


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[memoryview]) -> None:
        self._blocks, self._left, self._position = blocks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or next(self._blocks, self._left)
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        self._position += size
        return size


def is_wide(encoding: str) -> bool:
    """Tell whether a line end takes several bytes, as it does in UTF-16."""
    try:
        return b"\0" in codecs.encode("\n", encoding)
    except (LookupError, TypeError) as error:
        raise InputError(f"cannot read the text as {encoding}: {error}") from None


def begins_with(path: Path, other: Path) -> bool:
    """Tell whether the content of `path` starts with all of that of `other`."""
    try:
        with unpacked(path) as long, unpacked(other) as short:
            return all(long.read(len(block)) == block for block in iter(lambda: short.read(_BLOCK), b""))
    except InputError:
        return False


def still_has(path: Path, prefix: Prefix) -> bool:
    try:
        with unpacked(path) as stream:
            return Growing.after(prefix, stream) is not None
    except InputError:
        return False


def length_with_digest(path: Path, digest: str) -> int:
    """Return the length of the whole lines at the start of a file that have this SHA-256, or 0."""
    wanted, so_far, length = bytes.fromhex(digest), hashlib.sha256(), 0
    with unpacked(path) as stream:
        for line in iter(lambda: stream.readline(4 * MAX_EVENT_BYTES), b""):
            for part in (text := line.rstrip(b"\r\n"), line[len(text) :]):
                so_far.update(part)
                length += len(part)
                if so_far.digest() == wanted:
                    return length
    return 0
