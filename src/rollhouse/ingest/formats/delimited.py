"""CSV and TSV: finding the header and the records, and checking each record. The engine reads the cells."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain

from rollhouse.errors import InputError
from rollhouse.ingest.batch import MAX_EVENT_BYTES, Batch, Event, Layout, Rejection, excerpt
from rollhouse.ingest.field_matching import NO_MATCH, Matcher, Shape
from rollhouse.ingest.formats.base import Chunk, DecodeContext, Input, Inserted, with_headers
from rollhouse.ingest.formats.events import IN_ORDER, NOT_UTF8, TOO_LARGE, EngineInput, Events
from rollhouse.ingest.formats.lines import BOM, Lines
from rollhouse.ingest.formats.text import TextFormat, with_last
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal

_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_OTHER_ESCAPE = re.compile(rb"\\[^\\tnr0bf'N]")
_SETTINGS = (
    f"{IN_ORDER}, input_format_csv_detect_header = 0, input_format_tsv_detect_header = 0, "
    "format_csv_allow_single_quotes = 0"
)
"""These make every cell arrive as the text that was sent."""


class _Delimited(TextFormat):
    def split_text(self, head: bytes, blocks: Iterator[bytes], input: Input) -> Iterator[Chunk]:
        layout, width, skipped = self._find_layout(head[: 1 << 20], input)
        first, rest, line = b"".join(head.split(b"\n", skipped)[skipped:]), b"", skipped + 1
        for block, final in with_last(chain([first], blocks)):
            data = rest + block
            records, rest = _split_records(data, layout, width, final=final)
            if len(rest) > 4 * MAX_EVENT_BYTES:
                raise InputError(f"line {line} is longer than {4 * MAX_EVENT_BYTES >> 20} MiB")
            yield Chunk(layout, records, line)
            line += data.count(b"\n") - rest.count(b"\n")

    def whole_length(self, text: bytes, layout: Layout, matcher: Matcher) -> int:
        lines = text[: super().whole_length(text, layout, matcher)]
        width = len(layout.header or matcher.positional)
        return len(lines) - len(_split_records(lines, layout, width, final=False)[1] if b'"' in lines else b"")

    def split_insert(self, inserted: Inserted) -> Iterator[Chunk]:
        delimiter = str(inserted.settings.get("format_csv_delimiter", ",")) if self.name == Csv.name else "\t"
        if len(delimiter.encode()) != 1:
            raise InputError("format_csv_delimiter must be one ASCII character")
        data, skipped = inserted.data.removeprefix(BOM), inserted.header_rows
        lines = data[:200_000].split(b"\n", 2)[: max(1, skipped)]
        first, *types = (tuple(_cells(line.removesuffix(b"\r"), delimiter)) for line in lines)
        # As in ClickHouse, a line of the columns' names is a header in any format, unless it could be a row.
        has_only_text = all(each.type.bare.name == "String" for each in inserted.columns)
        if skipped := skipped or int(bool(first) and set(first) <= set(inserted.names) and not has_only_text):
            inserted.check_header(first, *types)
        layout = Layout(
            self.name, delimiter, first if skipped else None, columns=inserted.listed if skipped else inserted.names
        )
        rest = b"".join(data.split(b"\n", skipped)[skipped:])
        yield Chunk(layout, _split_records(rest, layout, len(layout.header or inserted.names))[0], skipped + 1)

    def decode(self, batch: Batch, context: DecodeContext) -> Events:
        return DelimitedEvents.of(batch)

    def _find_layout(self, sample: bytes, input: Input) -> tuple[Layout, int, int]:
        """Return the layout, the number of cells in a record, and the number of lines before the first record."""
        matcher, header = input.matcher, input.has_header
        if input.layout:
            return input.layout, len(input.layout.header or matcher.positional), 0
        lines, width = sample.split(b"\n", 100), len(matcher.positional)
        position, delimiter, names = _find_header(lines, matcher.fits if header else lambda names: len(names) == width)
        if header and (fault := matcher.match(names).fault):
            advice = "; if the first line is not a header, say --no-header" if fault[0] == NO_MATCH else ""
            raise InputError(": ".join(fault) + advice)
        if not header and len(names) != width:
            raise InputError(f"the table takes {width} cells, which no first line has: {excerpt(lines[0])}")
        is_tsv = self.name == Tsv.name and delimiter == "\t" and _uses_escapes(sample)
        while header and not names[-1]:
            names = names[:-1]
        layout = Layout(Tsv.name if is_tsv else Csv.name, delimiter, names if header else None)
        return layout, len(names), position + 1 if header else 0


class Csv(_Delimited):
    """Cells that may be quoted. In a file, the header shows which of four delimiters separates them."""

    name = "CSV"
    file_names = ("csv", "csvwithnames")
    content_types = kafka_names = ("csv",)
    kafka_settings = ("format_csv_delimiter",)
    insert_names = with_headers("csv")

    def kafka_layout(self, settings: Mapping[str, str]) -> Layout:
        delimiter = settings.get("format_csv_delimiter", ",")
        if len(delimiter.encode()) != 1:
            raise ValueError("format_csv_delimiter must be one ASCII character")
        return Layout(self.name, delimiter)


class Tsv(_Delimited):
    """Cells with tabs between them and backslash escapes. A file that has quotes instead is read as CSV."""

    name = "TSV"
    file_names = ("tsv", "tab", "tsvwithnames", "tabseparated", "tabseparatedwithnames")
    content_types = ("tab-separated-values",)
    kafka_names = ("tsv", "tabseparated")
    insert_names = with_headers(*kafka_names)


class DelimitedEvents(Events):
    """Records of CSV or TSV. They all have one shape: the header."""

    @property
    def delimiter(self) -> str:
        return self.layout.delimiter

    def validate(self, engine: LocalEngine, positional: Shape) -> None:
        """The engine matches each line with the pattern of a record. Only the other lines are looked at in Python."""
        layout, header = self.layout, self.layout.header or positional
        delimiter, pattern = _patterns(layout)[0], _record_pattern(layout, len(header))
        # A file has empty rows, and repeats its header where files were joined. In an INSERT, both can be data.
        is_file = layout.columns is None
        empty = rf'^[\s"{delimiter}]*$' if is_file else r"^\r?$" if header[1:] else r"^\b\B"
        is_header = f"startsWith(trimLeft(line, '\"\ufeff'), {literal(header[0])})"
        again = f"OR {is_header}" if is_file and layout.header and header[0] else ""
        with engine.file(self._data_to_validate()) as path:
            unmatched = engine.value(
                f"SELECT groupArray(_row_number) FROM file({path}, LineAsString) WHERE NOT isValidUTF8(line) "
                f"OR NOT match(line, {literal(f'^{pattern}$')}) OR match(line, {literal(empty)}) {again} "
                f"SETTINGS {IN_ORDER}"
            )
        whole, blank = re.compile(f"({pattern}){delimiter}*\r?".encode()), re.compile(empty.encode())
        self.replace({row: [*self._records(row, header, whole, blank)] for row in unmatched})
        if self.lines:
            self.shapes[header] = len(self.lines)

    def engine_input(self, fields: Collection[str]) -> EngineInput:
        [header] = self.shapes
        names = [f"c{n}" for n in range(len(header))]
        return EngineInput(
            Lines.of(self.lines).data,
            self.layout.format,
            ", ".join(f"{name} Nullable(String)" for name in names),
            dict(zip(header, names, strict=True)),
            f"{_SETTINGS}, format_csv_delimiter = {literal(self.delimiter)}, "
            f"input_format_tsv_empty_as_default = {self.layout.columns is None:d}, "
            f"input_format_csv_allow_whitespace_or_tab_as_delimiter = {self.delimiter.isspace():d}",
        )

    def rows_left_empty(self, engine: LocalEngine, field: str) -> list[int]:
        input = self.engine_input([field])
        settings = f"{input.settings}, format_csv_null_representation = '\\0 never'"
        if self.layout.format != Csv.name:
            return []
        with engine.file(input.data) as path:
            source = f"file({path}, CSV, {literal(input.structure)})"
            cells = f"SELECT rowNumberInAllBlocks() AS n, {input.columns[field]} AS cell FROM {source}"
            return list(engine.value(f"SELECT groupArrayIf(n, isNull(cell)) FROM ({cells}) SETTINGS {settings}"))

    def empty_line(self) -> bytes:
        [header] = self.shapes
        return self.delimiter.join(["\\N"] * len(header)).encode()

    def _records(self, row: int, header: Shape, whole: re.Pattern[bytes], blank: re.Pattern[bytes]) -> Iterator[bytes]:
        """Yield the valid records in `row`, skip empty ones and repeats of the header, and reject the others."""
        number = 0
        for record in _split_records(self.lines[row].removeprefix(BOM), self.layout, len(header))[0]:
            event = Event(self.messages[row], record, number)
            number += record.count(b"\n") + 1
            cells = _cells(record, self.delimiter)
            is_header = self.layout.columns is None and tuple(cell.strip() for cell in cells) == header
            if is_header or blank.match(record):
                continue
            if len(record) > MAX_EVENT_BYTES:
                self.rejections.append(Rejection(event, TOO_LARGE))
            elif record.decode(errors="replace").encode() != record:
                self.rejections.append(Rejection(event, NOT_UTF8))
            elif found := whole.fullmatch(record):
                self.originals[event.message, found[1]] = event
                yield found[1]
            elif len(cells) != len(header):
                detail = f"it has {len(cells)} and should have {len(header)}"
                self.rejections.append(Rejection(event, "the row has the wrong number of cells", detail))
            else:
                self.rejections.append(Rejection(event, "the row has a stray quote or backslash"))


def _find_header(lines: Sequence[bytes], fits: Callable[[Sequence[str]], int]) -> tuple[int, str, tuple[str, ...]]:
    """Return the position, delimiter and names of the line that names the most columns. Titles may come before it."""
    candidates = [
        (position, delimiter, tuple(cell.strip() for cell in _cells(line, delimiter)))
        for position, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in _DELIMITERS
    ]
    return max(candidates, key=lambda each: (fits(each[2]), sum(map(bool, each[2])), -each[0]))


def _uses_escapes(sample: bytes) -> bool:
    """Whether tab-separated text is ClickHouse's TSV, with backslashes, and not a spreadsheet's, with quotes."""
    quoted = re.search(rb'(?m)(^|\t)"[^\t]*"(\t|$)|(^|\t)"[^"]*[\t\n][^"]*"(\t|$)', sample)
    return not quoted and not _OTHER_ESCAPE.search(sample.replace(b"\\\\", b""))


def _cells(record: bytes, delimiter: str) -> list[str]:
    text = record[:100_000].decode(errors="replace").replace("\r", " ").replace("\n", " ")
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


def _record_pattern(layout: Layout, width: int) -> str:
    """Return a pattern for a record of `width` cells, in the syntax that both Python and the engine read."""
    delimiter, cell = _patterns(layout)
    return f"{cell}{(delimiter + cell) * (width - 1)}"


def _split_records(data: bytes, layout: Layout, width: int, *, final: bool = True) -> tuple[list[bytes], bytes]:
    """Return the records in `data`, and, unless `final`, the unfinished one at its end.

    A quote opens a cell of several lines only if that makes a whole record. So a line that was cut
    off inside quotes does not swallow the lines after it.
    """
    lines = data.split(b"\n")
    rest = lines.pop() if not final or not lines[-1] else b""
    if layout.format == Tsv.name or b'"' not in data or not any(line.count(b'"') & 1 for line in lines):
        return lines, rest
    whole, unfinished = _multiline_patterns(layout, width)
    records: list[bytes] = []
    start = end = 0
    for line in lines:
        if start >= end:
            end = start + len(line)
            if line.count(b'"') & 1:
                found = whole.match(data, start, start + MAX_EVENT_BYTES)
                end = found.end() if found else end
                may_go_on = end >= len(data) if found else unfinished.match(data, start)
                if not final and may_go_on and len(data) - start < MAX_EVENT_BYTES:
                    return records, data[start:]
            records.append(data[start:end])
            end += 1
        start += len(line) + 1
    return records, rest


def _patterns(layout: Layout) -> tuple[str, str]:
    """Return the patterns of the delimiter and of one cell."""
    delimiter = f"\\x{ord(layout.delimiter):02x}"
    if layout.format == Tsv.name:
        return delimiter, r"(?:[^\t\n\r\\]|\\[^\t\n\rx]|\\x[0-9a-fA-F]{2})*"
    # The engine trims cells, unless the delimiter is itself white space.
    pad, blank = ("", "") if layout.delimiter.isspace() else ("[ \\t]*", " \\t")
    bare = f'[^"{blank}{delimiter}\\r\\n][^{delimiter}\\r\\n]*'
    return delimiter, f'{pad}(?:"[^"]*(?:""[^"]*)*"{pad}|{bare})?'


@lru_cache(maxsize=64)
def _multiline_patterns(layout: Layout, width: int) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    delimiter, cell = _patterns(layout)
    whole = f"{_record_pattern(layout, width)}{delimiter}*\\r?(?=\\n|\\Z)"
    unfinished = f'(?:{cell}{delimiter})* *(?:"[^"]*+(?:""[^"]*+)*+)?[^\\n]*\\Z'
    return re.compile(whole.encode()), re.compile(unfinished.encode())
