"""What the Warehouse's methods return."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Literal

Progress = Callable[[str, int, int], None]
"""Called with the name of a piece of work, how much of it is done, and its size."""


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What became of the events of one `load`, `insert` or retry."""

    stored: int = 0
    rejected: int = 0
    duplicates: int = 0
    """Events that were dropped because their key had been seen."""
    causes: dict[str, int] = field(default_factory=dict)
    """The rejected events, by cause."""
    examples: dict[str, str] = field(default_factory=dict)
    """For each cause, where its first event was and the full reason."""
    ignored: dict[str, int] = field(default_factory=dict)
    """For each field that no column takes, the events that had it."""
    defaulted: dict[str, int] = field(default_factory=dict)
    """For each column without a DEFAULT, the rows that lacked it and got 0 or ''."""
    already_loaded: bool = False
    notes: tuple[str, ...] = ()
    erased: int = 0
    """Events that were dropped because they have a value that has been erased."""


def total(reports: Iterable[LoadReport]) -> LoadReport:
    stored, causes, ignored, defaulted = 0, Counter[str](), Counter[str](), Counter[str]()
    duplicates, erased, examples = 0, 0, dict[str, str]()
    for report in reports:
        erased += report.erased
        duplicates += report.duplicates
        stored += report.stored
        causes.update(report.causes)
        ignored.update(report.ignored)
        defaulted.update(report.defaulted)
        examples = report.examples | examples
    return LoadReport(
        stored=stored,
        rejected=causes.total(),
        duplicates=duplicates,
        causes=dict(causes.most_common()),
        examples=examples,
        ignored=dict(ignored),
        defaulted=dict(defaulted),
        erased=erased,
    )


@dataclass(frozen=True, kw_only=True)
class Erasure:
    """What `erase` has done, or would do. It never holds the value."""

    column: str
    rows: dict[str, int]
    """For each table that has the value, the rows that are removed."""
    recomputed: tuple[str, ...]
    """The tables in which the buckets of those rows are computed again."""
    dropped: tuple[str, ...]
    """Replaced tables that are dropped, as they cannot be computed again."""
    dead_letters: int
    not_reached: tuple[str, ...]
    """Each place where the value, or a count of it, may remain."""


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """What `load --replace` has done, or would do."""

    table: str
    time: str
    """The column that the range is of."""
    removed: int
    stored: int
    duplicates: int
    erased: int
    recomputed: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class BackupReport:
    """A backup that was written or restored."""

    place: str
    moment: datetime
    """It has every batch that was committed before this, and none after."""
    tables: int
    rows: int
    bytes: int
    copied_bytes: int
    """For `backup`, those that were not in the place already."""
    notes: tuple[str, ...] = ()
    """What it does not hold."""


@dataclass(frozen=True, kw_only=True)
class DeadLetter:
    id: int
    time: datetime
    source: str
    origin: str
    cause: str
    reason: str
    payload: bytes


@dataclass(frozen=True, kw_only=True)
class DeadLetterGroup:
    source: str
    cause: str
    count: int
    latest: datetime
    example: str


@dataclass(frozen=True, kw_only=True)
class Difference:
    key: dict[str, str]
    expected: dict[str, str] | None
    """None if the key should not be there."""
    stored: dict[str, str] | None
    """None if the key is missing."""


@dataclass(frozen=True, kw_only=True)
class TableVerdict:
    table: str
    status: Literal["exact", "differing", "not checkable"]
    compared_with: tuple[str, ...] = ()
    keys: int = 0
    differing_keys: int = 0
    samples: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()
    """The range, tolerances and columns left out; or why the table cannot be checked."""


@dataclass(frozen=True, kw_only=True)
class Verification:
    tables: tuple[TableVerdict, ...]
    repaired: tuple[str, ...] = ()
    """The tables that were rebuilt before these verdicts."""

    @property
    def ok(self) -> bool:
        """Whether no table differs."""
        return all(table.status != "differing" for table in self.tables)


@dataclass(frozen=True, kw_only=True)
class Step:
    action: str
    """create, backfill, alter, rebuild, replace, rename, drop or finish."""
    name: str
    reason: str
    rows: int = 0
    """The stored rows that it reads."""
    sql: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Plan:
    steps: tuple[Step, ...]
    losses: tuple[str, ...] = ()
    """What would be lost. `apply` refuses unless that is allowed."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Finding:
    rule: str
    severity: Literal["error", "warning"]
    file: str
    line: int
    message: str
    fix: str | None = None
    object: str = ""
    """The table or view that it is about, if it is about one."""
    accepted: bool = False
    """Whether `check --accept` has recorded it."""


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """One of a project's own tests."""

    name: str
    failure: str | None = None
    """What went wrong, with a diff of the rows."""
    updated: bool = False


@dataclass(frozen=True, kw_only=True)
class DatasetInfo:
    name: str
    has_time: bool
    scope: tuple[str, ...]
    """The claims that a token needs."""
    measures: dict[str, str]
    dimensions: dict[str, str]
    """Each with its ClickHouse type."""
    masked: tuple[str, ...]
    has_dates: bool = False
    """Whether its time is a date, so that its finest grain is day."""
    windowed: tuple[str, ...] = ()
    """The measures that are over a window."""


@dataclass(frozen=True, kw_only=True)
class PartitionLag:
    topic: str
    partition: int
    events: int
    seconds: float | None
    """The age of the oldest message that waits. None if the broker did not send it in time."""


@dataclass(frozen=True, kw_only=True)
class SourceStatus:
    name: str
    kind: str
    """kafka, engine (the engine's own Kafka reader), files, application, or direct."""
    state: Literal["on", "paused", "failing"]
    error: str | None
    rate: float
    """Events a second, over the last minute."""
    stored: int
    rejected: int
    duplicates: int
    last_commit: datetime | None
    dead_letters: int
    partitions: tuple[PartitionLag, ...]
    last_dead_letter: datetime | None = None
    silence_seconds: float | None = None
    """For how long no event has come. None if the source has no `max_silence`, or is paused."""
    is_silent: bool = False
    """Whether that is longer than `max_silence`."""
    reads: str | None = None
    """Its topics, files or log. None if events are only sent to it."""

    @property
    def lag(self) -> int | None:
        return sum(each.events for each in self.partitions) if self.partitions else None

    @property
    def lag_seconds(self) -> float | None:
        return max((each.seconds for each in self.partitions if each.seconds is not None), default=None)


@dataclass(frozen=True, kw_only=True)
class ViewStatus:
    name: str
    destination: str
    state: Literal["on", "paused", "failing"]
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Compared:
    """How much of a table its last verification was about."""

    keys: int
    compared_with: tuple[str, ...]
    is_whole: bool
    """Whether those were all of its keys. A scheduled check compares only the recent ones."""
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class TableStatus:
    name: str
    rows: int
    """The stored rows, before any that a merge would combine are combined."""
    bytes: int
    parts: int
    newest: datetime | None
    expired_rows: int
    """Rows whose TTL has passed, and that no merge has removed yet."""
    verification: str | None
    verified: datetime | None
    stale: str | None = None
    """Why the table may differ from the rows above it. Datasets do not read it until it is repaired."""
    gaps: tuple[str, ...] = ()
    """The times for which a repair could not settle that. Datasets refuse them."""
    compared: Compared | None = None
    """None if the table has not been verified, or only by a release that did not record this."""
    behind: str | None = None
    """Why new events do not reach it: a view or a source above it is paused or failing."""


@dataclass(frozen=True, kw_only=True)
class BackfillStatus:
    table: str
    done: int
    total: int
    is_running: bool


@dataclass(frozen=True, kw_only=True)
class DiskStatus:
    name: str
    free_bytes: int
    total_bytes: int
    is_low: bool


@dataclass(frozen=True)
class StatusProblem:
    """One of `Status.problems`. Its kind and subject identify it while its text changes."""

    kind: str
    subject: str
    """The source, view, table, disk or file that it is about. Empty if it is about the whole."""
    text: str


@dataclass(frozen=True, kw_only=True)
class Status:
    problems: tuple[str, ...] = ()
    sources: tuple[SourceStatus, ...]
    views: tuple[ViewStatus, ...]
    tables: tuple[TableStatus, ...]
    backfills: tuple[BackfillStatus, ...]
    drift: tuple[str, ...]
    last_backup: datetime | None = None
    """The moment that the last backup holds."""
    disks: tuple[DiskStatus, ...] = ()
    problem_details: tuple[StatusProblem, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        sources = [{**asdict(each), "lag": each.lag, "lag_seconds": each.lag_seconds} for each in self.sources]
        return {"ok": self.ok, **asdict(self), "sources": sources}


@dataclass(frozen=True, kw_only=True)
class TraceStep:
    view: str
    source: str
    destination: str
    rows: list[dict[str, str | None]]
    dropped: str | None
    """Why the view made no row."""


@dataclass(frozen=True, kw_only=True)
class Trace:
    source: str
    rejected: str | None = None
    """Why the event would be a dead letter."""
    rows: list[dict[str, str | None]] = field(default_factory=list)
    ignored: tuple[str, ...] = ()
    steps: tuple[TraceStep, ...] = ()
