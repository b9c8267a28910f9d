"""The values that the journal stores. Their fields, and the order of a tuple's, are part of the stored format."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired, TypedDict

from rollhouse.model.coverage import NEVER, Span
from rollhouse.sql.quoting import Name

DIFFERED = "it differed from its rows when it was last verified"
"""The reason that is recorded when `verify` finds that a table differs."""

_SAMPLE_SECONDS, _RATE_SECONDS = 5, 60


@dataclass(frozen=True)
class Activity:
    """How many events a source has taken, and how fast."""

    stored: int = 0
    rejected: int = 0
    duplicates: int = 0
    last_commit: float = 0
    recent: list[list[float]] = field(default_factory=list)
    """For each few seconds of the last minute, the time of their first commit and their number of events."""

    @property
    def rate(self) -> float:
        """Events a second, over the last minute or since they began."""
        now = time.time()
        recent = [each for each in self.recent if each[0] > now - _RATE_SECONDS]
        return sum(count for _, count in recent) / max(_SAMPLE_SECONDS, now - recent[0][0]) if recent else 0

    def plus(self, stored: int, rejected: int, duplicates: int) -> "Activity":
        """Return the activity after one more commit. One without events, as of an empty file, does not end silence."""
        if not (stored or rejected or duplicates):
            return self
        now = time.time()
        recent = [list(each) for each in self.recent if each[0] > now - _RATE_SECONDS]
        if not recent or recent[-1][0] < now - _SAMPLE_SECONDS:
            recent.append([now, 0])
        recent[-1][1] += stored + rejected + duplicates
        return Activity(self.stored + stored, self.rejected + rejected, self.duplicates + duplicates, now, recent)


class Fault(NamedTuple):
    """What last kept a source from taking events."""

    at: float
    message: str


class Snapshot(NamedTuple):
    """The last snapshot whose rows came as change events."""

    position: int = 0
    """Where it was taken in PostgreSQL's log."""
    began: int = 0
    """When, in milliseconds. 0 for an incremental one, which is taken while changes stream."""


class Partition(NamedTuple):
    """A Kafka partition, as one source reads it."""

    source: Name
    topic: str
    number: int


class TopicId(NamedTuple):
    """What tells a Kafka topic from another of the same name. A part that the broker does not give is empty."""

    cluster: str
    topic: str


class EarlyEnd(NamedTuple):
    """The end of a partition that was found before its checkpoint, and the ids of the topic that it was found in."""

    offset: int
    cluster: str
    topic: str


class LogPosition(NamedTuple):
    """In the log of requests, those for a table that have this layout and at most this number are committed."""

    layout: str
    number: int
    received: float
    """When the request of that number came. A log that was restored from a copy gives the number to another."""


class MessageCounts(NamedTuple):
    messages: int = 0
    tombstones: int = 0


class FileProgress(TypedDict):
    """That a whole file has been loaded. The first release also stored how far a load had got."""

    messages: NotRequired[int]
    layout: NotRequired[str]
    done: bool


class Prefix(NamedTuple):
    """The fingerprint of a file's first bytes, after decompression."""

    length: int
    lines: int
    crc: int
    tail: str
    """A hash of its last bytes."""
    marks: str
    """The CRC at the ends of some of its lines, in hex."""


class Unfinished(NamedTuple):
    """The part at the end of a prefix that takes several batches, and how many of its messages are committed."""

    start: int
    lines: int
    """Those before it."""
    messages: int
    layout: str
    goes_on: bool
    """Whether it follows earlier records, and so has no header."""


@dataclass(frozen=True)
class TakenFile:
    """A prefix that a table has taken, and the file in which it was last seen."""

    prefix: Prefix
    heads: list[str]
    """Hashes of its first lines, by which it is looked up."""
    place: str
    inode: int
    layout: str
    encoding: str
    rest: Unfinished | None = None
    open_line: int = 0
    """If its last line may go on, one more than the position of that line."""
    is_open_line_stored: bool = True

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "TakenFile":
        typed = {"prefix": Prefix(*stored["prefix"]), "rest": stored["rest"] and Unfinished(*stored["rest"])}
        return cls(**{**stored, **typed})


class SeenFile(NamedTuple):
    """A followed file as it was last looked at. While it stays so, it is not opened again."""

    size: int
    version: str
    inode: int
    bytes_left: int


class AnsweredRequest(TypedDict):
    """An HTTP request that had an Idempotency-Key: a hash of its body, and the reply to give again."""

    digest: str
    reply: dict[str, int]


class OpenCommit(NamedTuple):
    """A batch on a server that is committed, and may not have reached all of its tables."""

    stage: str
    """The database that holds its rows."""
    id: str
    moves: Sequence[tuple[str, str, str]]
    """Each is a table of the stage, its destination as SQL, and a partition's id."""
    inserts: Sequence[tuple[str, str, str]]
    """Each is a table of the stage, the table to insert its rows into, and their columns; all as SQL."""


class DdlPosition(NamedTuple):
    """The pending DDL statement that was about to run."""

    number: int
    before: dict[str, str]
    """A hash of its subject on each node, which tells afterwards whether it took effect."""


class Claim(TypedDict):
    """What an `apply` is about to create or adopt on a server."""

    objects: list[tuple[str, str]]
    functions: list[str]


class BegunChange(TypedDict):
    """A change whose tables are being filled."""

    fingerprint: str
    facts: dict[str, Any]
    """The answers that its plan was made from, so that it resumes with the same plan."""
    tables: list[str]


class BegunReplay(NamedTuple):
    source: str
    newest_dead_letter: int
    """The id of the last one before it began."""


class TopicsReplay(TypedDict):
    """What a replay has to read of Kafka topics, and how far it has got."""

    partitions: list[tuple[str, int, int | None, int, int | None]]
    """Each has its topic and number, the first offset that must be there, its end, and the next offset to replay."""
    topic_ids: dict[str, tuple[str, str]]
    messages: int
    """How many it has to find."""
    replayed: int


class BackfillPosition(NamedTuple):
    """The number of chunks that a backfill has committed, and the limits by which it cuts them."""

    chunks: int
    most_rows: int
    most_bytes: int


class RestorePosition(NamedTuple):
    """The id of a backup, and how many steps of its restore are done."""

    backup: str
    steps: int
    requests: Sequence[float] = ()
    """Until the restore ends, when the requests came that it may have put into the log."""


class Verdict(NamedTuple):
    status: Any
    """A `TableVerdict`'s status."""
    at: float


class VerdictExtent(NamedTuple):
    """How much of a table a `Verdict` is about."""

    at: float
    """That of the verdict."""
    keys: int
    compared_with: list[str]
    is_whole: bool
    notes: list[str]


@dataclass(frozen=True)
class Staleness:
    """Why a table is stale, and for which time."""

    reason: str
    span: Span = NEVER
    """The time of the events that it concerns. Empty if that was not recorded."""
    has_own_rows: bool = False
    """Rows were inserted into the table with `sql`."""
    had_every_row: bool = False
    """No TTL had taken a row from above the table, so it has no history of its own."""
    raised: float = field(default_factory=time.time)

    def __or__(self, other: "Staleness") -> "Staleness":
        """Combine two causes. The earlier reason stays, unless it is only that `verify` found a difference."""
        reason = other.reason if self.reason == DIFFERED else self.reason
        has_own_rows = self.has_own_rows or other.has_own_rows
        return Staleness(reason, self.span | other.span, has_own_rows, self.had_every_row and other.had_every_row)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Staleness":
        return cls(**{**stored, "span": Span(*stored["span"])})


class QueryCost(NamedTuple):
    """What the slow queries of one shape have taken together, and when the last was."""

    queries: int
    seconds: float
    last: float


class ErasedColumn(NamedTuple):
    """A column of which some values have been erased."""

    salt: str
    names: list[str]
    """Its name, and those that it has been given since."""
    serial: int
    """It grows whenever its erased values change."""


class Played(TypedDict):
    """The migrations at the last `apply`."""

    files: list[str]
    renames: dict[str, str]
    """The id of each of their renames that needs no more work, with its file."""
    earlier: list[list[str]]
    """The same for those of earlier files."""
