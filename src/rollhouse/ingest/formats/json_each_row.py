"""JSON: one object to a line, pretty-printed objects, an array, or one object that wraps an array."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from rollhouse.errors import InputError
from rollhouse.ingest.batch import MAX_EVENT_BYTES, Batch, Layout
from rollhouse.ingest.field_matching import Matcher, Path, Shape
from rollhouse.ingest.formats import json_records, json_scanner, json_spans, json_wrapped
from rollhouse.ingest.formats.base import SAMPLE_BYTES, Chunk, DecodeContext, Format, Input, Unwrapped
from rollhouse.ingest.formats.events import TOO_LARGE
from rollhouse.ingest.formats.json_events import JsonEvents, WholeJsonEvents
from rollhouse.ingest.formats.json_so_far import whole_length
from rollhouse.ingest.formats.lines import Lines
from rollhouse.ingest.formats.text import TextFormat, read_blocks, with_last
from rollhouse.model.pipeline import Table

_FEW_EVENTS = 8 << 10
"""Up to this many bytes, an object for each line costs less than a call of NumPy."""
_VISIBLE = re.compile(r"\S")
# A line that is indented, or closes a bracket, belongs to the pretty-printed event above it.
_EVENT_BREAK = re.compile(rb"\n(?![\s}\]])")
_LAST_EVENT_BREAK = re.compile(rb".*\n(?=[^\s}\]])", re.DOTALL)


class JsonEachRow(TextFormat):
    name = "JSONEachRow"
    file_names = ("json", "jsonl", "ndjson", "jsoneachrow", "jsonlines")
    content_types = ("*json*",)
    kafka_names = ("jsoneachrow", "jsonlines", "ndjson")
    insert_names = (*kafka_names, "jsonl")

    def recognizes(self, head: bytes) -> bool:
        return bool(re.match(rb"\s*(\{|\[\s*[{\]])", head))

    def split_text(self, head: bytes, blocks: Iterator[bytes], input: Input) -> Iterator[Chunk]:
        if records := input.matcher.records or (input.layout and input.layout.records):
            return _wrappers(head, blocks, Layout(records=records))
        return _events(head, blocks, input.matcher, may_be_wrapped=not input.layout)

    def whole_length(self, text: bytes, layout: Layout, matcher: Matcher) -> int:
        return whole_length(text)

    def is_meant(self, sample: bytes, matcher: Matcher) -> bool:
        """Whether a text that starts with `sample` is JSON for the table, and not lines that happen to be JSON."""
        if matcher.records or matcher.has_envelope:
            return True
        text = sample.decode(errors="surrogateescape")
        pieces = list(json_scanner.scan(text, binary=True, goes_on=len(sample) >= SAMPLE_BYTES))
        if len(pieces) == 1 and len(sample) >= SAMPLE_BYTES:
            return True
        events = [text[piece.start : piece.end] for piece in pieces if not piece.fault]
        is_document = text.lstrip().startswith("[") or any("\n" in event for event in events)
        if events and (is_document or (len(pieces) == 1 and json_wrapped.records_in(events[0], 0, matcher))):
            return True
        return any(_fills_a_column(event, matcher) for event in events)

    def decode(self, batch: Batch, context: DecodeContext) -> JsonEvents:
        return JsonEvents.of(batch)


class JsonAsString(Format):
    """Each object goes whole into the table's one column."""

    name = "JSONAsString"
    kafka_names = ("jsonasstring",)

    def decode(self, batch: Batch, context: DecodeContext) -> JsonEvents:
        return WholeJsonEvents.of(batch)

    def check_table(self, table: Table) -> None:
        if [column.type.bare.name for column in table.insertable] != ["String"]:
            raise ValueError("JSONAsString needs a table with one String column")


def _fills_a_column(event: str, matcher: Matcher) -> bool:
    inside: dict[Path, Shape] = {}

    def keys(start: int, path: Path) -> Shape:
        found = json_spans.members(event, start)[0]
        for name, position, _ in found:
            if event[position] == "{" and matcher.columns_inside(inner := (*path, name)):
                inside[inner] = keys(position, inner)
        return tuple(each.name for each in found)

    return bool(matcher.match(keys(0, ()), inside).fields)


class _Start(NamedTuple):
    """The blocks of a text up to the end of the object that it starts with, and where that object is."""

    read: list[bytes]
    text: str
    start: int
    end: int
    """0 if the text starts with anything but a valid object."""

    @classmethod
    def of(cls, head: bytes, blocks: Iterator[bytes], most_bytes: int, advice: str) -> "_Start":
        read, start, end = [head], len(head) - len(head.lstrip()), 0
        text = head.decode(errors="surrogateescape")
        while head.startswith(b"{", start) and not end:
            try:
                end = json_spans.end_of_value(text, start)
            except (json.JSONDecodeError, RecursionError) as error:
                if not (json_scanner.is_cut_off(error) and (more := next(blocks, b""))):
                    break
                if (size := sum(map(len, read))) >= most_bytes:
                    raise InputError(f"this has a JSON object of more than {most_bytes >> 20} MiB; {advice}") from None
                read.append(more)
                # Each attempt parses all of it again, so each has twice as much.
                while sum(map(len, read)) < min(2 * size, most_bytes) and (more := next(blocks, b"")):
                    read.append(more)
                text = b"".join(read).decode(errors="surrogateescape")
        return cls(read, text, start, end)

    def all_blocks(self, others: Iterator[bytes]) -> tuple[Iterator[bytes], bool]:
        """Return the blocks, and whether they have to be scanned, as their line breaks do not show where events end."""
        is_broken_up = bool(self.end and _EVENT_BREAK.search(_encoded(self.text[self.start : self.end])))
        return chain([b"".join(self.read)] if is_broken_up else self.read, others), is_broken_up


def _events(head: bytes, blocks: Iterator[bytes], matcher: Matcher, *, may_be_wrapped: bool) -> Iterator[Chunk]:
    """Cut a text into events. If it `may_be_wrapped`, and is one object around records, those are the events."""
    advice = f"if it wraps the events, name their array with records under {matcher.section} in rollhouse.toml"
    read, text, start, end = first = _Start.of(head, blocks, 4 * MAX_EVENT_BYTES, advice)
    is_alone = may_be_wrapped and bool(end) and not _VISIBLE.search(text, end)
    while is_alone and (more := next(blocks, b"")):
        read.append(more)
        is_alone = more.isspace()
    if is_alone and (array := json_wrapped.records_in(text, start, matcher)):
        records = "\n" * text.count("\n", 0, array.start) + text[array.start : array.end]  # They keep their lines.
        chunks = _chunks(read_blocks(io.BytesIO(_encoded(records)), "utf-8"), True)
        return (Unwrapped(c.layout, c.messages, c.first_line, c.starts, path=".".join(array.path)) for c in chunks)
    return _chunks(*first.all_blocks(blocks))


def _wrappers(head: bytes, blocks: Iterator[bytes], layout: Layout) -> Iterator[Chunk]:
    """Cut a text into wrappers. Those at its start that are larger than an event may be are cut into smaller ones."""
    line = 1
    while True:
        _, text, start, end = first = _Start.of(head, blocks, 16 * MAX_EVENT_BYTES, "send its records in several")
        if not end and first.read[2:]:
            raise InputError(f"the JSON object that starts on line {line} is broken or cut off")
        if end - start <= MAX_EVENT_BYTES // 4:  # A character has up to four bytes.
            break
        yield from json_records.in_parts(text[start:end], layout, line + text.count("\n", 0, start))
        line += text.count("\n", 0, end)
        if (head := _encoded(text[end:]) + next(blocks, b"")).isspace() or not head:
            line, head = line + head.count(b"\n"), next(blocks, b"")
            if not head:
                return
    for chunk in _chunks(*first.all_blocks(blocks)):
        yield replace(chunk, layout=layout, first_line=chunk.first_line + line - 1)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _chunks(blocks: Iterator[bytes], scanning: bool) -> Iterator[Chunk]:
    """Cut blocks into events at line breaks, which is fast, until something shows that they have to be scanned."""
    rest, line, overlong_until = b"", 1, ""
    for block, final in with_last(blocks):
        data = rest + block
        if overlong_until:
            end, is_over = _part_of_overlong(data, overlong_until, final)
            if end:
                yield Chunk(Layout(), [data[:end]], line)
            line += data.count(b"\n", 0, end)
            rest = data = data[end:]
            if not is_over:
                continue
        last = None if final else _LAST_EVENT_BREAK.match(data)
        end = last.end() if last else len(data)
        is_long = len(data) > MAX_EVENT_BYTES and not _EVENT_BREAK.search(data, 0, MAX_EVENT_BYTES)
        scanning = scanning or bool(re.match(rb"\s*\[", data)) or is_long or not (final or last)
        if scanning:
            chunk, rest, overlong_until = _scanned(data, line, final)
        else:
            whole, rest = data[:end] + (b"" if data[end - 1 : end] == b"\n" else b"\n"), data[end:]
            lines = Lines(whole) if len(whole) > _FEW_EVENTS else None
            are_events = lines and lines.all_start_with(b"{")
            chunk = Chunk(Layout(), lines if lines and are_events else _EVENT_BREAK.split(whole[:-1]), line)
        yield chunk
        line += len(lines) if not scanning and lines else data.count(b"\n") - rest.count(b"\n")


def _part_of_overlong(data: bytes, until: str, final: bool) -> tuple[int, bool]:
    """Return how many bytes of an event that is too large to pass on now, and whether the event ends there.

    Each part is too large by itself, so the objects inside it are never taken for events.
    """
    if found := re.search(until.encode(), data):
        return found.start() - data.endswith(b",", 0, found.start()), True
    end = len(data) if final else len(data) - MAX_EVENT_BYTES - 2 * json_scanner.DEEPEST_INDENT
    return end if end > MAX_EVENT_BYTES else 0, False


def _scanned(data: bytes, line: int, final: bool) -> tuple[Chunk, bytes, str]:
    """Cut `data` into events by parsing it, as an array needs. Return a chunk, and the rest that awaits more data.

    If that rest is an event that has already grown too large, the third result is a pattern that finds its end.
    """
    text = data.decode(errors="surrogateescape")
    pieces = json_scanner.scan_message(text, binary=False) if final else list(json_scanner.scan(text, goes_on=True))
    rest = until = ""
    if not final and pieces:
        last = pieces[-1]
        is_cut = last.fault not in ("", TOO_LARGE) and last.end >= len(text.rstrip())
        if is_cut and len(text) - last.start > 2 * MAX_EVENT_BYTES:
            rest, until = text[pieces.pop().start :], json_scanner.end_of_broken(text, last.start)
        elif is_cut or len(text) - last.start <= MAX_EVENT_BYTES:
            pieces.pop()
            rest = text[pieces[-1].end if pieces else 0 :]
    positions = [0, *(piece.start for piece in pieces)]
    starts = [*accumulate(text.count("\n", a, b) for a, b in pairwise(positions))]
    messages = [text[piece.start : piece.end].encode(errors="surrogateescape") for piece in pieces]
    return Chunk(Layout(), messages, line, starts), rest.encode(errors="surrogateescape"), until
