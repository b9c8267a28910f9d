"""Write a backup: take one moment between two batches, and copy what is new in it while events flow."""

import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from rollhouse.backup import definitions
from rollhouse.backup.contents import Contents
from rollhouse.backup.manifest import FILE_BYTES, ROW_FORMAT, File, Manifest, Part, Piece, Put, Rows, put_lines
from rollhouse.backup.records import RecordsCopy
from rollhouse.backup.relocation import STAND_IN, Relocation
from rollhouse.backup.report import report_on
from rollhouse.backup.snapshot import Snapshot, StoredPart, snapshot_of
from rollhouse.errors import ChangeRefusedError, InputError, WarehouseError
from rollhouse.ingest.sources.request_log import RequestLog
from rollhouse.model.pipeline import Table, stores_seen_keys
from rollhouse.project.project import Project
from rollhouse.reports import BackupReport, Progress
from rollhouse.sql.quoting import literal, quote
from rollhouse.state.records import Mark
from rollhouse.state.values import Staleness
from rollhouse.targets.target import Target
from rollhouse.verify.stale import combined, stale_marks, stale_tables


@dataclass(frozen=True)
class Destination:
    """The methods of a `Repository`, which may be in another process."""

    place: str
    begin: Callable[[], Manifest | None]
    has: Callable[[File], bool]
    put: Put
    finish: Callable[[Manifest], int]


def back_up(target: Target, project: Project, request_log: Path, to: Destination, progress: Progress) -> BackupReport:
    """Changes and other backups wait until it ends."""
    journal, settings = target.journal, project.settings
    if not journal.managed.all():
        raise InputError("nothing is deployed in this warehouse, so there is nothing to back up")
    with target.change_lock, snapshot_of(target) as snapshot:
        earlier, identity = to.begin(), _identity(target)
        restored = journal.restored.get()
        if earlier and earlier.warehouse != identity and not (restored and restored.backup == earlier.id):
            raise ChangeRefusedError(
                f"{to.place} holds the backup of another warehouse, which this one would replace; use another place"
            )
        progress("taking a snapshot", 0, 1)
        snapshot.prepare(Contents.of(target, settings).tables)
        moved = Relocation(settings.database, STAND_IN)
        with ExitStack() as stack:
            log = stack.enter_context(closing(RequestLog(request_log, fsync=True))) if request_log.exists() else None
            with target.between_batches():
                contents, moment = Contents.of(target, settings), time.time()
                snapshot.take(contents.tables)
                marks = stack.enter_context(journal.frozen())
                logged = stack.enter_context(log.frozen()) if log else None
            records = _records(target, project, marks)
            waiting = logged(records.request_logs.all()) if logged else ()
            requests = put_lines(to.put, map(moved.in_request, waiting))
        records.relocate(moved, {*contents.definitions, *records.managed.all(), *records.activity.all()})
        manifest = Manifest(
            id=uuid.uuid4().hex,
            warehouse=identity,
            moment=moment,
            timezone=target.engine.timezone,
            definitions=definitions.to_store(target.engine, project, contents.definitions, contents.paused),
            functions=definitions.functions_to_store(target, project),
            rows=_RowCopier(target, snapshot, to, earlier, moved).copy(contents.tables, progress),
            journal=put_lines(to.put, records),
            requests=requests,
            notes=contents.notes,
        )
        copied = to.finish(manifest)
        target.retrying(lambda: target.commit([journal.last_backup.set((moment, to.place))]))
    return report_on(manifest, to.place, copied)


def _identity(target: Target) -> str:
    """Return the warehouse's id, and give it one if it has none."""
    with target.between_batches():
        if not (identity := target.journal.identity.get()):
            target.journal.commit([target.journal.identity.set(identity := uuid.uuid4().hex)])
    return identity


def _records(target: Target, project: Project, marks: Iterable[Mark]) -> RecordsCopy:
    """Copy the journal. The fence does not stop other writers, so what their rows feed may not agree with them."""
    records, pipeline = RecordsCopy(marks), target.deployed()
    below = pipeline.below(target.written_by_others(project.settings))
    fed = (name for name in below if pipeline.views_into(name) and not stores_seen_keys(name))
    unsure = dict.fromkeys(fed, Staleness("others wrote to the tables above it during the backup"))
    records.commit(stale_marks(records, pipeline, combined(stale_tables(records, pipeline), unsure)))
    return records


class _RowCopier:
    def __init__(
        self, target: Target, snapshot: Snapshot, to: Destination, earlier: Manifest | None, moved: Relocation
    ) -> None:
        self._engine, self._snapshot, self._to, self._moved = target.engine, snapshot, to, moved
        self._retrying = target.retrying
        self._known = {part.key: part for each in (earlier.rows if earlier else ()) for part in each.parts}

    def copy(self, tables: dict[Table, Rows], progress: Progress) -> list[Rows]:
        """Return the entries of `tables` with their parts."""
        stored = self._snapshot.parts(table.name for table in tables)
        done, total, found = 0, sum(part.rows for parts in stored.values() for part in parts), []
        for table, entry in tables.items():
            parts, name = [], f"copying {table.name.table if entry.of == 'table' else entry.of}"
            for part in stored[table.name]:
                key, pieces = _key(table, part), list[Piece]()
                known = self._known.get(key)
                is_there = known and all(self._to.has(piece.file) for piece in known.pieces)
                for piece in known.pieces if known and is_there else self._pieces(table, entry, part):
                    pieces.append(piece)
                    progress(name, done := done + piece.rows, total)
                parts.append(Part(key=key, pieces=pieces))
            found.append(entry.model_copy(update={"parts": parts}))
        if self._snapshot.parts(stored) != stored:
            raise WarehouseError("the snapshot changed while it was copied, so no backup was made; run it again")
        return found

    def _pieces(self, table: Table, entry: Rows, part: StoredPart) -> Iterator[Piece]:
        """Cut at a power of two, so that a part which a merge has only made longer starts with the same pieces."""
        step = 1 << (max(1, FILE_BYTES * part.rows // max(part.size, part.rows)).bit_length() - 1)
        columns = (quote(name) for name, _ in entry.columns)
        values = [self._moved.in_sql(c) if (entry.of, c) == ("dead letters", "`source`") else c for c in columns]
        for start in range(0, part.rows, step):
            rows = (
                f"FROM {self._snapshot.copy_of(table.name).sql} WHERE _part = {literal(part.name)} "
                f"AND _part_offset >= {start} AND _part_offset < {start + step}"
            )
            count = (
                self._engine.value(f"SELECT count() {rows}") if part.has_masked_rows else min(step, part.rows - start)
            )
            if count:
                yield self._piece(f"SELECT {', '.join(values)} {rows} SETTINGS max_threads = 1", entry, count)

    def _piece(self, query: str, entry: Rows, count: int) -> Piece:
        """Store the result of `query`, once it has proved to read back as `count` rows."""
        data, local = self._retrying(lambda: self._engine.output(query, ROW_FORMAT)), self._engine.local
        with local.file(data) as path:
            found = local.value(f"SELECT count() FROM file({path}, {ROW_FORMAT}, {literal(entry.structure)})")
        if found != count:
            raise WarehouseError(f"a part gave {found:,} of its {count:,} rows, so no backup was made; run it again")
        return Piece(file=self._to.put(data), rows=count)


def _key(table: Table, part: StoredPart) -> str:
    """The columns' declarations count, since a part gives the DEFAULT of a column that it lacks."""
    return hashlib.sha256(json.dumps([part.checksum, part.rows, table.definition.outline.columns]).encode()).hexdigest()
