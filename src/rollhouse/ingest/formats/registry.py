"""The list of formats, and finding one by name, file, content type, Kafka table or INSERT."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from rollhouse.errors import EngineError, InputError, WarehouseError
from rollhouse.ingest.batch import Layout
from rollhouse.ingest.field_matching import NO_MATCH
from rollhouse.ingest.formats import (
    arrow_ipc,
    avro,
    delimited,
    json_compact,
    json_each_row,
    native,
    parquet,
    protobuf,
    raw_text,
    values,
)
from rollhouse.ingest.formats.base import SAMPLE_BYTES, Chunk, Format, Input
from rollhouse.ingest.formats.text import TextFormat

FORMATS: list[Format] = [
    json_each_row.JsonEachRow(),
    json_each_row.JsonAsString(),
    delimited.Csv(),
    delimited.Tsv(),
    avro.AvroConfluent(),
    protobuf.ProtobufSingle(),
    protobuf.Protobuf(),
    protobuf.ProtobufConfluent(),
    parquet.Parquet(),
    arrow_ipc.ArrowIpc(),
    native.Native(),
    json_compact.JsonCompactEachRow(),
    values.Values(),
    raw_text.LineAsString(),
    raw_text.RawBlob(),
]


class _UnnamedText(TextFormat):
    """Text whose format nobody has named. The first format that recognizes its start splits it.

    For a table that takes unparsed lines, it is lines unless its fields fit the columns.
    """

    name = "text"

    def split_text(self, head: bytes, blocks: Iterator[bytes], input: Input) -> Iterator[Chunk]:
        found = (each for each in FORMATS if isinstance(each, TextFormat) and each.recognizes(head))
        format = next(found, delimited.Csv())
        if input.matcher.text_field and not _fits(format, head[:SAMPLE_BYTES], input):
            format = raw_text.LineAsString()
        return format.split_text(head, blocks, input)


def _fits(format: TextFormat, sample: bytes, input: Input) -> bool:
    if isinstance(format, json_each_row.JsonEachRow):
        return format.is_meant(sample, input.matcher)
    try:
        next(format.split_text(sample, iter(()), input), None)
    except InputError as error:
        return not str(error).startswith(NO_MATCH)
    return True


def of_layout(layout: Layout) -> Format:
    """Return the format that decodes the messages of a batch."""
    if found := next((each for each in FORMATS if each.name == layout.format), None):
        return found
    raise WarehouseError(f"this version of Rollhouse cannot read the format {layout.format}")


def named(name: str) -> Format:
    """Return the format that `load --format` names."""
    if found := _with_file_name(name):
        return found
    *others, last = (each.file_names[0] for each in FORMATS if each.file_names)
    raise InputError(f"there is no format {name!r}; the formats are {', '.join(others)} and {last}")


def of_file(file_name: str, start: bytes, chosen: Format | None) -> Format:
    """Return a file's format by its first bytes, else the user's choice, else its last two suffixes, else its text."""
    by_magic = (each for each in FORMATS if each.magic and start.startswith(each.magic))
    by_suffix = (_with_file_name(suffix[1:]) for suffix in reversed(Path(file_name).suffixes[-2:]))
    found = next(filter(None, [*by_magic, chosen, *by_suffix]), _UnnamedText())
    if not start.startswith(found.magic):
        raise InputError(f"this is not a {found.name} file")
    return found


def of_content_type(subtype: str, setting: str | None = None) -> Format:
    """Return the format of a request's body by its Content-Type, else the source's `setting`, else its text."""
    found = (each for each in FORMATS if any(fnmatchcase(subtype, pattern) for pattern in each.content_types))
    return next(found, None) or (named(setting) if setting else _UnnamedText())


def of_kafka_table(kafka_format: str) -> Format:
    """Return the format that the setting `kafka_format` names, or raise ValueError."""
    if found := next((each for each in FORMATS if kafka_format.lower() in each.kafka_names), None):
        return found
    known = ", ".join(each.name for each in FORMATS if each.kafka_names)
    raise ValueError(f"Rollhouse cannot read kafka_format {kafka_format!r}; it reads {known}")


def of_insert(name: str) -> Format:
    """Return the format that the FORMAT of an INSERT names, or raise EngineError."""
    if found := next((each for each in FORMATS if name.lower() in each.insert_names), None):
        return found
    known = ", ".join(each.name for each in FORMATS if each.insert_names)
    raise EngineError(f"Rollhouse takes no INSERT in {name[:100]}; it takes {known} and RowBinary", "UNKNOWN_FORMAT")


def _with_file_name(name: str) -> Format | None:
    return next((each for each in FORMATS if name.lower() in each.file_names), None)
