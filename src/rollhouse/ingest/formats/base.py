"""The interface of a format. To add one, subclass `Format` in a file of its own and list it in `registry`."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import IO

from rollhouse.errors import InputError
from rollhouse.ingest.batch import Batch, Event, Layout
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats.events import Events
from rollhouse.ingest.formats.lines import Lines
from rollhouse.ingest.formats.schema_registry import SchemaRegistry
from rollhouse.model.pipeline import Table
from rollhouse.project.kafka_tables import FormatSettings
from rollhouse.sql.allowlist import Allowlist
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.types import Type

ColumnTypes = Callable[[Sequence[str]], Mapping[tuple[str, ...], Type]]
"""Given the names of an event's fields, returns the type of the column that each field, or path in one, fills."""
SAMPLE_BYTES = 1 << 20
"""So much of a text decides whether it is for the table's columns, or unparsed lines."""


@dataclass(frozen=True)
class Input:
    """A file or the body of a request, already decompressed, with what a format needs to split it."""

    stream: IO[bytes]
    matcher: Matcher
    engine: LocalEngine
    encoding: str = "utf-8"
    has_header: bool = True
    path: Path | None = None
    """A file with exactly the bytes of `stream`, if there is one."""
    layout: Layout | None = None
    """If the stream goes on from an earlier part of a file, the layout that its start gave."""


@dataclass(frozen=True)
class Inserted:
    """The data of an INSERT, with what a format needs to split it. Nothing about it is guessed."""

    data: bytes
    format: str
    """The name that the statement gives it, in lower case."""
    columns: Sequence[Column]
    """Those that the statement lists, or else all that a row without names has."""
    listed: tuple[str, ...]
    settings: Mapping[str, object]
    parameters: Mapping[str, str]
    matcher: Matcher
    engine: LocalEngine
    allowlist: Allowlist
    most_bytes: int
    """How large packed or binary rows may turn out to be."""

    @property
    def header_rows(self) -> int:
        return 2 if self.format.endswith("withnamesandtypes") else int(self.format.endswith("withnames"))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def wants_local_time(self, name: str) -> bool:
        """Tell whether a time for this column keeps the day and the hour of its own zone, as it does in ClickHouse."""
        return any(each.name == name and each.type.bare.name in ("String", "Date", "Date32") for each in self.columns)

    @property
    def too_large(self) -> InputError:
        return InputError(f"unpacked, the rows take more than {self.most_bytes >> 20} MiB; send them in parts")

    def check_header(self, names: Sequence[str], types: Sequence[str] = ()) -> None:
        if fault := self.matcher.match(names).fault:
            raise InputError(": ".join(fault))
        if not all(("type", each.partition("(")[0].lower()) in self.engine.parser.spellings for each in types):
            raise InputError("the second row does not name types")


def with_headers(*names: str) -> tuple[str, ...]:
    """Return the names of formats, and of their variants that start with a header."""
    return tuple(name + suffix for name in names for suffix in ("", "withnames", "withnamesandtypes"))


@dataclass(frozen=True)
class Chunk:
    """Consecutive messages of an `Input`, about as many as make a batch."""

    layout: Layout
    """It names the format that decodes the messages, which need not be the one that split the input."""
    messages: Sequence[bytes]
    first_line: int
    starts: list[int] | None = None
    """For each message, the lines of the chunk before it. Not needed if the messages directly follow one another."""
    unit: str = "line"
    """What `first_line` counts: "line", or "row" in a format that has no lines."""
    done: float | None = None
    """The share of the input that has been read, if the position of its stream does not show that."""

    def line(self, event: Event) -> int:
        """Return the number, in the whole input, of the line on which `event` starts."""
        before = event.message if isinstance(self.messages, Lines) else self._starts[event.message]
        return self.first_line + before + event.line

    @cached_property
    def _starts(self) -> list[int]:
        return self.starts or [0, *accumulate(message.count(b"\n") + 1 for message in self.messages)]


@dataclass(frozen=True)
class Unwrapped(Chunk):
    """Records of the lone wrapper that a text turned out to be."""

    path: str = ""
    """That of their array. Whatever is appended to the text has its records there too."""


@dataclass(frozen=True)
class DecodeContext:
    """What a format may use to decode the messages for one table."""

    engine: LocalEngine
    column_types: ColumnTypes
    schema_registry: Callable[[], SchemaRegistry]
    is_from_connect: bool = False
    """Whether Kafka Connect's names in a schema say what a value means."""
    format_settings: Callable[[], FormatSettings] = FormatSettings
    wanted_fields: Sequence[str] = ()
    """For each column, its name or its entry in the setting `fields`."""


class Format:
    """One way of writing events. It has two steps, and a format implements those that it needs.

    `split` cuts a file or a request into messages; Kafka's arrive cut. `decode` turns a batch of messages into events.
    Dead letters keep the bytes of a message and its `Layout`, and a retry passes both to `decode` again.
    """

    name: str
    """ClickHouse's name for the format. Layouts store it, so it never changes."""
    file_names: tuple[str, ...] = ()
    """What `load --format` or a file's suffix may call it, in lower case. Messages show the first."""
    content_types: tuple[str, ...] = ()
    """The subtypes of Content-Type that mean it, such as `csv`. `*` stands for any text."""
    kafka_names: tuple[str, ...] = ()
    """What `kafka_format` may call it, in lower case."""
    kafka_settings: tuple[str, ...] = ()
    """The settings of a Kafka table that have an effect on it."""
    insert_names: tuple[str, ...] = ()
    """What the FORMAT of an INSERT may call it, in lower case."""
    magic: bytes = b""
    """The bytes that every such file starts with. They win over the file's name."""
    is_text = True
    """Whether it is text in some encoding. `split` of such a format must be quick, and not use the engine."""

    def split(self, input: Input) -> Iterator[Chunk]:
        """Cut `input` into messages. Raise InputError if it cannot be read at all."""
        raise InputError(f"{self.name} cannot be read from a file or a request")

    def split_insert(self, inserted: Inserted) -> Iterator[Chunk]:
        """Cut the data of an INSERT into messages, all of one layout. Raise InputError if it cannot be read whole."""
        for chunk in self.split(Input(io.BytesIO(inserted.data), inserted.matcher, inserted.engine)):
            yield replace(chunk, layout=replace(chunk.layout, columns=inserted.listed))

    def decode(self, batch: Batch, context: DecodeContext) -> Events:
        """Return the events of `batch`. A message that is broken must be rejected, for an error holds up the batch."""
        raise InputError(f"{self.name} cannot be read from single messages")

    def kafka_layout(self, settings: Mapping[str, str]) -> Layout:
        """Return the layout of a topic's messages, given its table's settings. Raise ValueError if one is wrong."""
        return Layout(self.name, "\t", binary=not self.is_text)

    def check_table(self, table: Table) -> None:
        """Raise ValueError if a Kafka table with these columns cannot have this format."""

    def check_settings(self, declared: FormatSettings) -> None:
        """Raise ValueError if a Kafka table names a file that cannot be used, or SchemaError for mistakes in one."""

    def schema_version(self, declared: FormatSettings) -> str:
        """Return a text that changes with the files that a Kafka table names."""
        return ""
