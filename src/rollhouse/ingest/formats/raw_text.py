"""Text that goes unparsed into a table's one String column, for views to parse: each line, or each whole message."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain

from rollhouse.errors import InputError
from rollhouse.ingest.batch import MAX_EVENT_BYTES, Batch, Event, Layout
from rollhouse.ingest.field_matching import Matcher, Shape, text_column
from rollhouse.ingest.formats.base import Chunk, DecodeContext, Format, Input, Inserted
from rollhouse.ingest.formats.events import IN_ORDER, NOT_UTF8, TOO_LARGE, EngineInput, Events
from rollhouse.ingest.formats.lines import Lines, is_utf8
from rollhouse.ingest.formats.text import TextFormat, with_last
from rollhouse.model.pipeline import Table
from rollhouse.sql.engine import LocalEngine

_NEEDS = "needs a table with one String column, and a DEFAULT for any other"


class _Raw(Format):
    def kafka_layout(self, settings: Mapping[str, str]) -> Layout:
        return Layout(self.name, binary=True)

    def check_table(self, table: Table) -> None:
        if not text_column(table.insertable):
            raise ValueError(f"{self.name} {_NEEDS}")


class RawBlob(_Raw):
    """Each Kafka message is one event."""

    name = "RawBLOB"
    kafka_names = ("rawblob",)

    def decode(self, batch: Batch, context: DecodeContext) -> Events:
        events = RawEvents.of(batch)
        events.replace({row: [] for row, message in enumerate(batch.messages) if not message})
        return events


class LineAsString(_Raw, TextFormat):
    """Each line is one event. In Kafka messages and INSERTs, every byte but the newline is kept, as in ClickHouse."""

    name = "LineAsString"
    file_names = ("lines", "lineasstring")
    kafka_names = insert_names = ("lineasstring",)

    def split_text(self, head: bytes, blocks: Iterator[bytes], input: Input) -> Iterator[Chunk]:
        self._check(input.matcher)
        rest, line = b"", 1
        for block, final in with_last(chain([head], blocks)):
            data = rest + block
            end = len(data) if final else data.rfind(b"\n") + 1
            whole, rest = data[:end], data[end:]
            if len(rest) > 4 * MAX_EVENT_BYTES:
                raise InputError(f"line {line} is longer than {4 * MAX_EVENT_BYTES >> 20} MiB")
            if whole:
                yield Chunk(Layout(self.name), lines := _lines(whole), line)
                line += len(lines)

    def split_insert(self, inserted: Inserted) -> Iterator[Chunk]:
        self._check(inserted.matcher)
        yield Chunk(Layout(self.name, binary=True, columns=inserted.listed), _lines(inserted.data), 1)

    def decode(self, batch: Batch, context: DecodeContext) -> Events:
        events, changes = RawEvents.of(batch), dict[int, list[bytes]]()
        joined, is_insert = Lines.of(batch.messages), batch.layout.columns is not None
        may_have_blanks = joined.data.startswith(b"\n") or any(end in joined.data for end in (b"\n\n", b" \n", b"\t\n"))
        if len(joined) == len(batch.messages) and (is_insert or not may_have_blanks):
            events.lines = joined
            return events
        for row, message in enumerate(batch.messages):
            if b"\n" in message:
                changes[row] = lines = message.removesuffix(b"\n").split(b"\n")
                events.originals |= {(row, line): Event(row, line, n) for n, line in enumerate(lines)}
            elif not (message if batch.layout.binary else message.strip(b" \t")):
                changes[row] = []
        events.replace(changes)
        return events

    def _check(self, matcher: Matcher) -> None:
        if not matcher.text_field:
            raise InputError(f"{self.name} {_NEEDS}")


class RawEvents(Events):
    """Events that have a single field: all their bytes, which may include newlines."""

    def unnamed_fields(self, matcher: Matcher) -> Shape:
        return (matcher.text_field,) if matcher.text_field else ()

    def validate(self, engine: LocalEngine, positional: Shape) -> None:
        if not positional:  # The table has changed since the events were sent.
            self.remove_rejected(dict.fromkeys(range(len(self.lines)), (f"{self.layout.format} {_NEEDS}", "")))
            return
        joined = Lines.of(self.lines)
        if len(joined) != len(self.lines) or not joined.are_plain or not (self.layout.binary or is_utf8(joined.data)):
            faults = ((row, self._fault(line)) for row, line in enumerate(self.lines))
            self.remove_rejected({row: (fault, "") for row, fault in faults if fault})
        if self.lines:
            self.shapes[positional] = len(self.lines)

    def engine_input(self, fields: Collection[str]) -> EngineInput:
        joined, columns = Lines.of(self.lines), dict.fromkeys(fields, "line")
        if len(joined) == len(self.lines):
            return EngineInput(joined.data, "LineAsString", "line String", columns, IN_ORDER)
        return EngineInput(b"".join(map(_with_length, self.lines)), "RowBinary", "line String", columns, IN_ORDER)

    def empty_line(self) -> bytes:
        return b""

    def _fault(self, line: bytes) -> str:
        if len(line) > MAX_EVENT_BYTES:
            return TOO_LARGE
        return "" if self.layout.binary or is_utf8(line) else NOT_UTF8


def _lines(data: bytes) -> Lines:
    return Lines(data if data.endswith(b"\n") else data + b"\n")


def _with_length(text: bytes) -> bytes:
    """Return a String of RowBinary. Its length always takes four bytes of seven bits, which hold that of any event."""
    size = len(text)
    return bytes([size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21]) + text
