"""The journal: a small transactional store, whose commit is a batch's commit. This is every record that it has."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rollhouse.errors import WarehouseError
from rollhouse.model.coverage import FormerTtl, Span
from rollhouse.sql.quoting import Name
from rollhouse.state.records import BY_TABLE, BY_TEXT, Keys, Mark, Names, Record, Records, Storage
from rollhouse.state.values import (
    Activity,
    AnsweredRequest,
    BackfillPosition,
    BegunChange,
    BegunReplay,
    Claim,
    DdlPosition,
    EarlyEnd,
    ErasedColumn,
    Fault,
    FileProgress,
    LogPosition,
    MessageCounts,
    OpenCommit,
    Partition,
    Played,
    QueryCost,
    RestorePosition,
    SeenFile,
    Snapshot,
    Staleness,
    TakenFile,
    TopicId,
    TopicsReplay,
    Verdict,
    VerdictExtent,
)

FORMAT_VERSION = 1
"""Covers all that is stored: the journal, the names of waiting parts and Rollhouse's own tables."""

_T = TypeVar("_T")


def refuse_newer(place: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise WarehouseError(
            f"{place} has format version {version}, and this Rollhouse reads up to {FORMAT_VERSION}; upgrade Rollhouse"
        )


class Journal(Storage):
    """Each attribute is one sort of record, and the text beside it is its stored name. A target adds the storage."""

    exists = True
    """False on a server that Rollhouse has never written to."""

    def __init__(self) -> None:
        # The warehouse
        self.timezone = Record[str](self, "warehouse", "timezone")
        self.database = Record[str](self, "warehouse", "database")
        self.managed = Names(self, "object")
        """The objects that Rollhouse created or adopted. It changes no others."""
        self.functions = Records[str, bool](self, "function", BY_TEXT)
        """The same for the functions of CREATE FUNCTION."""
        self.claim = Record[Claim](self, "warehouse", "claim")
        """It keeps other projects on the server from taking the same names meanwhile."""
        self.played = Record[Played](self, "warehouse", "played")
        self.applied = Record[tuple[str, str]](self, "warehouse", "applied", tuple)
        """The fingerprints of the statements that were last applied, and of the definitions that came of them."""

        # Commits
        self.last_part = Record[int](self, "parts", "committed")
        """On the embedded engine, the serial number of the last part that is committed."""
        self.open_commit = Record(self, "stage", "open", _fields(OpenCommit))
        self.attempts = Records[str, float](self, "attempt", BY_TEXT)
        """On a server, when each recent batch was committed, for a worker that got no answer."""
        self.pending_ddl = Record[list[tuple[str, str, str]]](self, "script", "statements")
        """Statements that must run before the next batch, each after its subject's database and table."""
        self.ddl_position = Record(self, "script", "at", _fields(DdlPosition))

        # Sources
        self.activity = Records(self, "activity", BY_TABLE, lambda value: Activity(**value))
        self.faults = Records(self, "fault", BY_TABLE, _fields(Fault))
        self.paused_sources = Records[Name, bool](self, "paused source", BY_TABLE)
        self.replaying = Records[Name, bool](self, "replaying", BY_TABLE)
        """The sources that take no events until their replay has ended."""
        self.offsets = Records[Partition, int](self, "offset", _BY_PARTITION)
        """The next offset to read."""
        self.first_offsets = Records[Partition, int](self, "first offset", _BY_PARTITION)
        self.group_starts = Records[Partition, int](self, "group start", _BY_PARTITION)
        """The group's offset for a partition that had no checkpoint, or -1 if it had none."""
        self.topic_ids = Records(self, "topic id", _BY_TABLE_AND_TEXT, _fields(TopicId))
        """By table and topic name, the topic that the offsets belong to. The first release stored none."""
        self.early_ends = Records(self, "early end", _BY_PARTITION, _fields(EarlyEnd))
        """Kept until the user has decided, for new messages would soon hide that the partition was ever too short."""
        self.message_counts = Records(self, "messages", BY_TABLE, _fields(MessageCounts))
        self.notifications = Records[Name, int](self, "notification", BY_TABLE)
        """The last position that was read in an application's notification log."""
        self.snapshots = Records(self, "snapshot", BY_TABLE, _fields(Snapshot))
        self.files = Records[tuple[Name, str], FileProgress](self, "file", _BY_TABLE_AND_TEXT)
        """By table and the hash of the file's content."""
        self.file_hashes = Records[tuple[Name, str], str](self, "file name", _BY_TABLE_AND_TEXT)
        """By table and path, the hash of the content that was last loaded."""
        self.taken_files = Records(self, "taken file", _BY_TABLE_AND_TEXT, TakenFile.from_json)
        """By table and an id."""
        self.file_ledgers = Records[Name, str](self, "file ledger", BY_TABLE)
        """A text that changes whenever one of the table's `taken_files` gets another prefix or place."""
        self.seen_files = Records(self, "seen file", _BY_TABLE_AND_PLACE, _fields(SeenFile))
        self.requests = Records[str, AnsweredRequest](self, "request", BY_TEXT)
        self.request_logs = Records(self, "request log", _BY_TABLE_AND_TEXT, _fields(LogPosition))
        """By table and the id of a log, how far its last batch reached."""

        # Changes
        self.begun_change = Record[BegunChange](self, "change", "begun")
        self.backfills = Records(self, "change", BY_TABLE, _fields(BackfillPosition), "chunks ")
        self.backfill_rows = Records[Name, tuple[int, int]](self, "change", BY_TABLE, tuple, "progress ")
        """The rows that a backfill has read, and all that it has to."""
        self.finished_backfills = Records[Name, bool](self, "change", BY_TABLE, prefix="frozen ")
        """The backfills that have ended, and whose result has a snapshot."""
        self.begun_replay = Record(self, "change", "replay", _fields(BegunReplay))
        """Set if `begun_change` is a replay."""
        self.replayed_topics = Record[TopicsReplay](self, "change", "replayed topics")
        self.replayed_notification = Record[int](self, "change", "replayed notification")
        self.populating = Record(self, "change", "populating", _list_of(Name))
        """The objects that are being created and filled below a table with other writers."""
        self.pending_mutations = Records(self, "chore", BY_TEXT, _fields(Name))
        """Each ALTER that has yet to rewrite stored parts, with its table."""
        self.paused_views = Records[Name, str](self, "paused view", BY_TABLE)
        """The CREATE statement of each."""

        self.erased_columns = Records(self, "erased column", BY_TEXT, _fields(ErasedColumn))
        self.erased_values = Records[str, int](self, "erased value", BY_TEXT)
        """By a column's salt and the salted hash of a value, the length of that value."""
        self.unfinished_erasures = Records[str, float](self, "erasing", BY_TEXT)
        """By the same key, when an erasure began that has not ended."""

        # What a table's rows can be trusted for
        self.written_directly = Names(self, "written directly")
        """Tables with rows that came neither from a view nor from a log that can be replayed."""
        self.leftover_rows = Names(self, "leftover rows")
        """Tables with rows from a view that is gone."""
        self.rows_removed = Records[Name, float | bool](self, "rows removed", BY_TABLE)
        """When a statement last removed rows from a table. The first release stored True."""
        self.coverage_starts = Records[Name, dict[str, int]](self, "whole from", BY_TABLE)
        """For a table that lacks early events, the second from which each column has all. "" means every column."""
        self.former_ttls = Records(self, "former horizons", BY_TABLE, _list_of(FormerTtl))
        self.row_surplus = Records[Name, int](self, "row surplus", BY_TABLE)
        """A table's rows less the events of its source, as long as every write to it has been counted."""
        self.stale = Records(self, "stale", BY_TABLE, Staleness.from_json)
        self.running_statements = Records(self, "statement", BY_TEXT, _staleness_by_table)
        """For each user's statement that has begun, the tables that are stale if it is cut short."""
        self._own_statements: set[str] = set()
        self.gaps = Records(self, "gaps", BY_TABLE, _list_of(Span))
        """The spans of time for which a table may be wrong, and cannot be computed again."""
        self.verdicts = Records(self, "verification", BY_TABLE, _fields(Verdict))
        self.verdict_extents = Records(self, "verified extent", BY_TABLE, _fields(VerdictExtent))
        self.last_scheduled_verify = Record[float](self, "warehouse", "verified")

        self.unverified = Names(self, "unverified")
        """The tables that views had filled before Rollhouse managed them, until `verify` finds them exact."""

        # Queries
        self.query_shapes = Records(self, "query shape", BY_TEXT, _fields(QueryCost))
        self.last_reads = Records[Name, float](self, "last read", BY_TABLE)
        self.reads_noted_from = Record[float](self, "warehouse", "reads noted from")

        # Operation
        self.alerts = Records[str, dict[str, Any]](self, "alert", BY_TEXT)
        """The problems whose start or end a webhook has been, or has yet to be, told of."""
        self.last_backup = Record[tuple[float, str]](self, "warehouse", "backed up", tuple)
        """The moment that the last backup holds, and where it went."""
        self.restoring = Record[str](self, "warehouse", "restoring")
        """The id of a backup that has not been restored to its end. The warehouse is of no use until it is."""
        self.restored = Record(self, "warehouse", "restored", _fields(RestorePosition))
        self.restored_tables = Names(self, "restored table")
        """Their consumer groups may have read on after the backup."""
        self.identity = Record[str](self, "warehouse", "id")
        """It keeps another warehouse from replacing this one's backup. A restored warehouse gets its own."""

    def refresh(self) -> object:
        """Read what other processes have committed. The result changes when they may have changed the schema."""
        return None

    def positions(self, kind: str) -> Records[Name, Any]:
        """Return the checkpoints of one kind of `PolledSource`."""
        return Records(self, "position", BY_TABLE, prefix=f"{kind} ")

    @property
    def own_statements(self) -> set[str]:
        """The keys of `running_statements` that this process is running. They are not stored."""
        return self._own_statements

    def without_change(self) -> list[Mark]:
        """Return the marks that forget the change in progress."""
        return [Mark("change", key, None) for key in self.read_all("change")]

    def renamed(self, new_names: Mapping[Name, Name]) -> list[Mark]:
        """Return the marks that move the records of each object to its new name, and clear that name's old ones."""
        cleared, moved = [], []
        kinds = {key.partition(" ")[0] for key in self.read_all("position")}
        for records in (*vars(self).values(), *map(self.positions, kinds)):
            if isinstance(records, Names):
                cleared += [records.remove(name) for name in records.all() & {*new_names, *new_names.values()}]
                moved += [records.add(new_names[name]) for name in records.all() & new_names.keys()]
            elif isinstance(records, Records) and records.keys is not BY_TEXT and records is not self.request_logs:
                for key, value in records.all().items():
                    table = key if isinstance(key, Name) else key[0]
                    if table in new_names or table in new_names.values():
                        cleared.append(records.remove(key))
                    if new := new_names.get(table):
                        moved.append(records.set(_with_table(key, new), value))
        for key, answer in self.requests.all().items():
            if (new_key := renamed_request_key(key, new_names)) != key:
                cleared.append(self.requests.remove(key))
                moved.append(self.requests.set(new_key, answer))
        return list({(mark.kind, mark.key): mark for mark in (*cleared, *moved)}.values())

    def without_files(self, table: Name) -> list[Mark]:
        """Return the marks after which each file that was loaded into `table` loads again."""
        kinds: list[Records[tuple[Name, str], Any]] = [self.files, self.taken_files, self.seen_files]
        marks = [each.remove(key) for each in kinds for key in each.all() if str(key[0]) == str(table)]
        return [*marks, self.file_ledgers.remove(table)]


def request_key(table: Name, claims: Mapping[str, str], key: str) -> str:
    """Return the key in `requests` of an Idempotency-Key, which counts for one table and sender."""
    return json.dumps([str(table), claims, key])


def renamed_request_key(key: str, new_names: Mapping[Name, Name]) -> str:
    """Return the key in `requests` that the same request has once the tables are renamed."""
    for old, new in new_names.items():
        if key.startswith(start := f"[{json.dumps(str(old))}, "):
            return f"[{json.dumps(str(new))}, {key.removeprefix(start)}"
    return key


def _with_table(key: Any, table: Name) -> Any:
    """Return a key that is a table, or starts with one, for another table."""
    return (
        table
        if isinstance(key, Name)
        else key._replace(source=table)
        if isinstance(key, Partition)
        else (table, *key[1:])
    )


def _fields(kind: Callable[..., _T]) -> Callable[[Any], _T]:
    return lambda value: kind(*value)


def _list_of(kind: Callable[..., _T]) -> Callable[[Any], list[_T]]:
    return lambda values: [kind(*value) for value in values]


def _staleness_by_table(stored: dict[str, Any]) -> dict[Name, Staleness]:
    return {BY_TABLE.read(name): Staleness.from_json(each) for name, each in stored.items()}


def _read_partition(text: str) -> Partition:
    table, topic, number = json.loads(text)
    return Partition(BY_TABLE.read(table), topic, number)


def _read_table_and_text(text: str) -> tuple[Name, str]:
    table, _, rest = text.rpartition(" ")
    return BY_TABLE.read(table), rest


def _read_table_and_place(text: str) -> tuple[Name, str]:
    table, place = json.loads(text)
    return BY_TABLE.read(table), place


_BY_PARTITION = Keys(lambda key: json.dumps([str(key.source), key.topic, key.number]), _read_partition)
_BY_TABLE_AND_TEXT = Keys(lambda key: f"{key[0]} {key[1]}", _read_table_and_text)
_BY_TABLE_AND_PLACE = Keys(lambda key: json.dumps([str(key[0]), key[1]]), _read_table_and_place)
