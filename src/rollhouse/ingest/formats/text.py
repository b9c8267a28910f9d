"""The base of formats that are text, which reads a stream in any encoding as blocks of UTF-8."""

import codecs
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO, TypeVar

from rollhouse.errors import InputError
from rollhouse.ingest.batch import BATCH_BYTES, Layout
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats.base import Chunk, Format, Input
from rollhouse.ingest.formats.lines import BOM

_T = TypeVar("_T")


class TextFormat(Format, ABC):
    def split(self, input: Input) -> Iterator[Chunk]:
        blocks = read_blocks(input.stream, input.encoding)
        head = next(blocks, b"").removeprefix(BOM)
        if b"\0" in head[:4] and not input.layout:
            raise InputError("this is not text; if it is UTF-16 without a byte order mark, name its encoding")
        if head and not head.isspace():
            yield from self.split_text(head, blocks, input)

    @abstractmethod
    def split_text(self, head: bytes, blocks: Iterator[bytes], input: Input) -> Iterator[Chunk]:
        """Cut a text into messages, given its first block and the other blocks. A block may end anywhere."""

    def whole_length(self, text: bytes, layout: Layout, matcher: Matcher) -> int:
        """Return how many bytes at the start of `text` are whole records, if more may yet be written after it."""
        return text.rfind(b"\n") + 1

    def recognizes(self, head: bytes) -> bool:
        """Whether a text that starts with `head` is in this format, if nothing names its format."""
        return False


def read_blocks(stream: IO[bytes], encoding: str) -> Iterator[bytes]:
    """Yield text as UTF-8 with Unix line ends. Bytes that do not decode stay as they are, and make a dead letter."""
    try:
        if codecs.lookup(encoding).name == "utf-8":
            while block := stream.read(BATCH_BYTES):
                while block.endswith(b"\r") and (more := stream.read(1)):
                    block += more
                yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
        else:
            text = io.TextIOWrapper(stream, encoding, "surrogateescape")
            while characters := text.read(BATCH_BYTES):
                yield characters.encode(errors="surrogateescape")
    except (LookupError, UnicodeError) as error:
        raise InputError(f"cannot read the text as {encoding}: {error}") from None


def with_last(blocks: Iterator[_T]) -> Iterator[tuple[_T, bool]]:
    """Yield each block, with whether it is the last."""
    block = next(blocks)
    for following in blocks:
        yield block, False
        block = following
    yield block, True
