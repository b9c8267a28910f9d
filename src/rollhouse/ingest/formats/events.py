"""The events of a batch, between a format that decodes them and the converter that types their fields."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy

from rollhouse.ingest.batch import MAX_EVENT_BYTES, Batch, Event, Layout, Rejection
from rollhouse.ingest.field_matching import Matcher, Shape
from rollhouse.ingest.formats.lines import BOM, Lines, as_array, spliced
from rollhouse.sql.engine import LocalEngine

TOO_LARGE = f"the event is larger than {MAX_EVENT_BYTES >> 20} MiB"
NOT_UTF8 = "the event is not UTF-8 text"

IN_ORDER = "max_threads = 1, input_format_parallel_parsing = 0, max_block_size = 8192"
"""Settings for reading a batch. One thread is enough, as batches run in parallel; small blocks fit the CPU's cache."""


class EngineInput(NamedTuple):
    """What the engine's `file` function needs to read each field of some events as the text that was sent."""

    data: bytes
    format: str
    structure: str
    columns: Mapping[str, str]
    """For the name of each field, its column in `structure`."""
    settings: str


@dataclass
class Events(ABC):
    """Events as lines of text that the engine can parse. A subclass knows one syntax, such as JSON.

    `lines` and `messages` are parallel lists, so that a batch of good events costs no Python object for each event.
    A row is a position in them.
    """

    layout: Layout
    lines: Sequence[bytes]
    messages: Sequence[int]
    """For each line, the number of the batch's message that it came from."""
    shapes: Counter[Shape] = field(default_factory=Counter)
    """How many events have each shape. `validate` counts them."""
    rejections: list[Rejection] = field(default_factory=list)
    originals: dict[tuple[int, bytes], Event] = field(default_factory=dict)
    """For a message's number and a line made from it, the event as it was sent, if that differs from the line."""

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """Start with each message of `batch` as a line."""
        return cls(batch.layout, batch.messages, range(len(batch.messages)), rejections=[*batch.rejections])

    @property
    def delimiter(self) -> str:
        """What separates the fields if they are cells, whose text does not show their type. Empty for JSON."""
        return ""

    def unnamed_fields(self, matcher: Matcher) -> Shape:
        """Return the fields that the values of an event stand for, if it does not name them."""
        return matcher.positional

    @abstractmethod
    def validate(self, engine: LocalEngine, positional: Shape) -> None:
        """Leave exactly one well-formed event on each line, reject the rest, and count the shapes.

        `positional` names the fields of events that do not name their own.
        """

    @abstractmethod
    def engine_input(self, fields: Collection[str]) -> EngineInput:
        """Return how the engine reads at least `fields` from the lines."""

    @abstractmethod
    def empty_line(self) -> bytes:
        """Return an event that has no values."""

    def json_lines(self) -> Lines | None:
        """Return the events as one block, if each may be a JSON object whose members fill the columns."""
        return None

    def json_objects(self) -> bytes | None:
        """Return the validated events, one to a line, if they are JSON objects whose fields may hold others."""
        return None

    def rows_with(self, engine: LocalEngine, shapes: Collection[Shape]) -> Iterator[tuple[int, Shape]]:
        """Yield each row that has one of `shapes`, with its shape. Events with several shapes must override this."""
        return ((row, shape) for shape in shapes for row in range(len(self.lines)))

    def rows_left_empty(self, engine: LocalEngine, field: str) -> list[int]:
        """Return the rows that have a place for `field`, but neither a value nor a NULL in it."""
        return []

    def event(self, row: int) -> Event:
        """Return the event in `row` as it was sent."""
        key = self.messages[row], self.lines[row]
        return self.originals.get(key) or Event(*key)

    def only(self, rows: Sequence[int]) -> Self:
        """Return a copy with just `rows`, to be read by themselves."""
        if isinstance(rows, range):
            lines, messages = self.lines[rows.start : rows.stop], self.messages[rows.start : rows.stop]
        else:
            lines, messages = [self.lines[row] for row in rows], [self.messages[row] for row in rows]
        return type(self)(self.layout, lines, messages, self.shapes, originals=self.originals)

    def reject(self, row: int, cause: str, detail: str = "") -> None:
        """Make `row` a dead letter. It keeps its place, so the numbers of other rows do not change."""
        self.rejections.append(Rejection(self.event(row), cause, detail))

    def remove_rejected(self, faults: Mapping[int, tuple[str, str]]) -> None:
        """Reject some rows, each with a cause and a detail, and remove them."""
        for row, fault in faults.items():
            self.reject(row, *fault)
        self.replace({row: [] for row in faults})

    def keep_decoded(self, decoded: Mapping[int, bytes]) -> None:
        """Replace rows by their decoded lines, and remove all other rows. Dead letters still get the bytes as sent."""
        self.originals |= {(self.messages[row], line): self.event(row) for row, line in decoded.items()}
        self.replace({row: [decoded[row]] if row in decoded else [] for row in range(len(self.lines))})

    def replace(self, changes: Mapping[int, list[bytes]]) -> None:
        """Replace each of some rows by any number of lines."""
        if not changes:
            return
        counts = numpy.ones(len(self.lines), numpy.int64)
        counts[list(changes)] = list(map(len, changes.values()))
        self.messages = numpy.repeat(as_array(self.messages), counts).tolist()
        self.lines = spliced(self.lines, changes)

    def _join_lines(self) -> Lines | None:
        """Store the lines as one block of bytes, unless the engine would not find the same lines in it."""
        lines = Lines.of(self.lines)
        if len(lines) != len(self.lines) or not lines.are_plain:
            return None
        self.lines = lines
        return lines

    def _data_to_validate(self) -> bytes:
        """Return a line for each row. It is blank if the row is too large, has several lines or starts with a BOM."""
        if (lines := self._join_lines()) is not None:
            return lines.data
        plain = (
            b"" if len(line) > MAX_EVENT_BYTES or b"\n" in line or line.startswith(BOM) else line for line in self.lines
        )
        return b"\n".join([*plain, b""])
