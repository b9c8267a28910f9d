"""What a source hands to the Writer, and what it gets back."""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from rollhouse.reports import LoadReport
from rollhouse.sql.quoting import Name
from rollhouse.state.records import Mark

MAX_EVENT_BYTES = 16 << 20
MAX_NESTING = 256
BATCH_BYTES = 16 << 20

VirtualValues = Callable[[str, Sequence[int]], list[Any]]
"""Given the name of a Kafka virtual column and the numbers of some messages, returns its value for each."""


class _Tombstone(bytes):
    """Python has only one empty object of the type `bytes` itself."""


TOMBSTONE = _Tombstone()
"""A Kafka message without a value. It equals an empty one, and `is` tells them apart."""


@dataclass(frozen=True)
class Layout:
    """How the messages of a batch are written. Dead letters store it, so its fields are a stored format."""

    format: str = "JSONEachRow"
    """The `name` of the format that decodes the messages."""
    delimiter: str = ","
    header: tuple[str, ...] | None = None
    """The field names of a CSV or TSV record. None means the table's columns, in order."""
    binary: bool = False
    """Strings may hold any bytes, as they do in Parquet, Arrow and Avro."""
    within: str = ""
    """An SQL condition that the rows have to meet: the scope of the token that sent them."""
    columns: tuple[str, ...] | None = None
    """For an INSERT, the columns that it lists, or none for all. They go by their own names, and not by `fields`."""
    records: str | None = None
    """If each message is a wrapper, the path of its array of events. Empty leaves that to the setting `records`."""

    @property
    def stored(self) -> dict[str, Any]:
        """The fields that are stored. One that the first release lacked is left out while it is unset."""
        later = "columns", "records"
        return {key: value for key, value in vars(self).items() if value is not None or key not in later}

    @property
    def text(self) -> str:
        return json.dumps(self.stored)

    @staticmethod
    @lru_cache(64)
    def of(text: str) -> "Layout":
        stored = json.loads(text)
        return Layout(**stored | {key: tuple(value) for key, value in stored.items() if isinstance(value, list)})


class Event(NamedTuple):
    """The bytes of one event, and where they are in the batch. A message may hold several events."""

    message: int
    """The position of its message in the batch."""
    data: bytes
    line: int = 0
    """How many lines of the message come before it."""
    layout: Layout | None = None
    """How `data` is written, if that differs from the other events of its batch."""


class Rejection(NamedTuple):
    """An event that becomes a dead letter."""

    event: Event
    cause: str
    """The reason without any value in it, by which dead letters are grouped."""
    detail: str = ""

    @property
    def reason(self) -> str:
        return f"{self.cause}: {self.detail}" if self.detail else self.cause


@dataclass
class Receipt:
    """What became of a batch."""

    messages: Sequence[int] = ()
    """For each stored row, in order, the message that it came from."""
    rejections: list[Rejection] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)
    """For each field that no column takes, how many events had it."""
    defaulted: Counter[str] = field(default_factory=Counter)
    """For each column without a DEFAULT, how many rows lacked it."""
    repeats: Sequence[int] = ()
    """For each row that `unique` dropped, in order, its message."""
    erased: Sequence[int] = ()
    """The same for each event that has an erased value."""

    def tally(self, messages: range) -> dict[str, int]:
        """Count what became of the events in some of the batch's messages. A duplicate counts as accepted."""
        stored, repeats, erased = (
            bisect_left(each, messages.stop) - bisect_left(each, messages.start)
            for each in (self.messages, self.repeats, self.erased)
        )
        rejected = sum(rejection.event.message in messages for rejection in self.rejections)
        return {"accepted": stored + repeats + erased, "rejected": rejected, "duplicates": repeats}


@dataclass(frozen=True)
class Batch:
    """Messages for one table, as they arrived. All of a batch is committed, or none of it."""

    table: Name
    messages: Sequence[bytes]
    origin: Callable[[Event], str]
    """Says where an event came from, such as `rides.csv:12`, for its dead letter."""
    layout: Layout = field(default_factory=Layout)
    marks: Sequence[Mark] = ()
    """The source's checkpoint after this batch."""
    replies: Callable[[Receipt], Iterable[Mark]] = lambda receipt: ()
    """Further marks, which depend on what became of the events."""
    virtual: VirtualValues | None = None
    rejections: Sequence[Rejection] = ()
    """Dead letters that the source found itself."""
    retries: Sequence[int] = ()
    """The ids of the dead letters that this batch retries."""
    expects: Sequence[Mark] = ()
    """What the journal must hold before this batch. If it differs, another worker has written the same events."""
    fit_required: bool = False
    """Raise InputError, and write nothing, if no field of any event matches a column."""
    copy_of: Name | None = None
    """For a replay, which writes to a copy of a source: that source."""

    @property
    def source(self) -> Name:
        """The table whose settings apply."""
        return self.copy_of or self.table


def report_of(batch: Batch, receipt: Receipt) -> LoadReport:
    """Return the user's report on a batch, with one example for each cause of a dead letter."""
    examples: dict[str, str] = {}
    for each in receipt.rejections:
        if each.cause not in examples:
            examples[each.cause] = f"{batch.origin(each.event)}: {each.reason}"
    return LoadReport(
        stored=len(receipt.messages),
        rejected=len(receipt.rejections),
        duplicates=len(receipt.repeats),
        causes=Counter(each.cause for each in receipt.rejections),
        examples=examples,
        ignored=receipt.ignored,
        defaulted=receipt.defaulted,
        erased=len(receipt.erased),
    )


def excerpt(value: str | bytes) -> str:
    """Return the start of `value`, quoted for an error message."""
    text = value if isinstance(value, str) else value[:400].decode(errors="replace")
    return repr(text if len(text) <= 80 else text[:77] + "...")
