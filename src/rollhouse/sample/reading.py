"""Reading a sample, with the readers of `load`, into a table that has the text of every value."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from xopen import xopen

from rollhouse.errors import InputError
from rollhouse.ingest.batch import MAX_EVENT_BYTES, Batch, excerpt
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import Chunk, DecodeContext, Format, Input
from rollhouse.ingest.formats.events import Events
from rollhouse.ingest.formats.lines import BOM, Lines
from rollhouse.ingest.formats.schema_registry import SchemaRegistry
from rollhouse.ingest.formats.text import TextFormat, read_blocks
from rollhouse.ingest.sources.files.survey import Survey, unpacked
from rollhouse.model.pipeline import Table
from rollhouse.project.settings import SourceSettings
from rollhouse.reports import Progress
from rollhouse.sample import cells
from rollhouse.sample.header import find_header
from rollhouse.sample.wrapper import Wrapper, find_wrapper
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.statement import Statement

MOST_FIELDS = 2000
_TOTALS = re.compile(rb'(?i)[\s",;|]*(grand total|totals?|sum|summe|gesamt|celkem|totale?):?"?\s*[,;\t|]')


@dataclass
class Sample:
    """What is known of a sample besides its values, which are in `cells.TABLE`."""

    rows: int = 0
    delimiter: str = ""
    """Empty unless it is CSV or TSV."""
    records: str | None = None
    declared: Mapping[tuple[str, ...], pa.DataType] = field(default_factory=dict)
    """The type of each field, in a file that has types."""


def matcher_for(engine: LocalEngine, columns: Sequence[str], settings: SourceSettings) -> Matcher:
    """Return the matcher of a table that has these columns."""
    declared = ", ".join(f"{quote(name)} String" for name in columns)
    statement = Statement.parse(engine.parser, f"CREATE TABLE sample ({declared}) ENGINE = Null", "default")
    return Matcher(Table.of(statement), settings)


def read_sample(engine: LocalEngine, path: Path, given: SourceSettings, progress: Progress) -> Sample:
    """Fill `cells.TABLE` from the whole file. Raise InputError if any event in it is broken."""
    survey = _survey(path)
    format, size = formats.of_file(path.name, survey.start, None), survey.all.length
    encoding = given.encoding or survey.encoding
    names, wrapper = _look_ahead(path, format, encoding, given.records)
    fields = {f"c{n}": name for n, name in enumerate(filter(None, names))}
    matcher = matcher_for(engine, [*fields] or ["c"], SourceSettings(fields=fields))
    sample, seen, last = (
        Sample(records=wrapper.path if wrapper else None, declared=_declared_types(path)),
        set[str](),
        b"",
    )
    cells.create(engine)
    with io.BytesIO(wrapper.lines) if wrapper else xopen(path, "rb", threads=0) as stream:
        for chunk in format.split(Input(stream, matcher, engine, "utf-8" if wrapper else encoding)):
            events = _events(engine, chunk, matcher)
            seen.update(*events.shapes)
            if len(seen) > MOST_FIELDS:
                raise InputError(f"it has more than {MOST_FIELDS:,} fields; each event should be a row or an object")
            if events.lines:
                _store(engine, events, sample.rows)
                sample.rows += len(events.lines)
                sample.delimiter, last = events.delimiter, events.lines[len(events.lines) - 1]
            progress(path.name, size if stream.closed else min(size, stream.tell()), size)
    if not (sample.rows and seen):
        raise InputError("it has no events to learn from")
    if sample.delimiter and _TOTALS.match(last) and cells.is_rare(engine, _TOTALS.findall(last)[0].decode()):
        raise InputError(f"its last row holds totals, which would count twice; remove {excerpt(last)}")
    cells.unfold(engine)
    return sample


def _survey(path: Path) -> Survey:
    if not path.is_file():
        raise InputError("this is not a file" if path.exists() else "there is no such file")
    with unpacked(path) as stream:
        survey = Survey(path, stream, lambda _: ())
    if survey.start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("this is a zip archive or a workbook; unpack it, or save it as CSV")
    return survey


def _look_ahead(path: Path, format: Format, encoding: str, records: str | None) -> tuple[Sequence[str], Wrapper | None]:
    """Return what a table would tell the reader: the names in a CSV header, or the records that JSON wraps."""
    if not format.is_text:
        return (), None
    with xopen(path, "rb", threads=0) as stream:
        blocks = read_blocks(stream, encoding)
        head = next(blocks, b"").removeprefix(BOM)
        json = formats.named("json")
        if b"\0" in head[:4]:
            raise InputError("this is not text; if it is UTF-16 without a byte order mark, say --encoding utf-16-le")
        if not head.strip():
            return (), None
        if format is not json and not (isinstance(json, TextFormat) and json.recognizes(head)):
            return find_header(head[: 1 << 20].decode(errors="replace")), None
        is_one_object = head.lstrip().startswith(b"{") and not re.search(rb"\}\s*\n\{", head)
        while is_one_object and len(head) <= 4 * MAX_EVENT_BYTES and (block := next(blocks, b"")):
            head += block
    return (), find_wrapper(head.decode(errors="replace") if is_one_object else "", records)


def _declared_types(path: Path) -> dict[tuple[str, ...], pa.DataType]:
    from pyarrow import parquet

    def leaves(fields: Sequence[pa.Field], above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
        for each in fields:
            inner = (*above, each.name)
            yield from leaves(each.type, inner) if pa.types.is_struct(each.type) else [(inner, each.type)]

    with suppress(pa.ArrowException, OSError):
        return dict(leaves(parquet.read_schema(path), ()))
    return {}


def _no_registry() -> SchemaRegistry:
    raise InputError("a file cannot name a schema in a registry")


def _events(engine: LocalEngine, chunk: Chunk, matcher: Matcher) -> Events:
    batch = Batch(Name("default", "sample"), chunk.messages, str, chunk.layout)
    events = formats.of_layout(chunk.layout).decode(batch, DecodeContext(engine, lambda _: {}, _no_registry))
    if events.lines:
        events.validate(engine, matcher.positional)
    if events.rejections:
        first = min(events.rejections, key=lambda each: chunk.line(each.event))
        raise InputError(f"{chunk.unit} {chunk.line(first.event)}: {first.reason}; mend or remove it")
    return events


def _store(engine: LocalEngine, events: Events, rows_before: int) -> None:
    if events.delimiter:
        [header] = events.shapes
        cells.add_records(engine, events.engine_input(header), header)
    else:
        cells.add_objects(engine, Lines.of(events.lines).data, rows_before)
