"""Fill an empty warehouse from a backup.

All is checked first. The work is then a list of steps, each of which commits its own number or may be repeated, so
that a restore which is killed goes on where it was. The views come after the rows, and so never see them. From the
first step to the last, `journal.restoring` keeps everyone else out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rollhouse.backup import definitions, loading
from rollhouse.backup.contents import holds_rows
from rollhouse.backup.creation import Creation, drops
from rollhouse.backup.manifest import Get, Manifest, Piece, Rows, get_lines
from rollhouse.backup.records import RecordsCopy
from rollhouse.backup.relocation import STAND_IN, Relocation
from rollhouse.backup.report import report_on
from rollhouse.change import pause
from rollhouse.change.apply import functions
from rollhouse.errors import ChangeRefusedError, WarehouseError
from rollhouse.ingest.sources.request_log import RequestLog, StoredRequest
from rollhouse.project.catalog import build_pipeline
from rollhouse.project.project import Project
from rollhouse.project.rehearsal import rehearse
from rollhouse.reports import BackupReport, Progress
from rollhouse.sql.quoting import Name
from rollhouse.state.records import Mark
from rollhouse.state.values import RestorePosition
from rollhouse.targets import dictionaries
from rollhouse.targets.stage import Stage
from rollhouse.targets.target import Target

_UNCHANGED = "nothing was changed"


class _Step(NamedTuple):
    name: str
    size: int
    run: Callable[[Sequence[Mark]], None]
    """It commits the marks that it is given, with its work or after it."""


def restore(
    target: Target, project: Project, request_log: Path, manifest: Manifest, place: str, get: Get, progress: Progress
) -> BackupReport:
    with target.restoring():
        restorer = _Restorer(target, project, request_log, manifest, get)
        restorer.check(progress)
        with target.change_lock, restorer.claiming():
            target.retrying(lambda: restorer.run(place, progress))
    return report_on(manifest, place)


class _Restorer:
    def __init__(self, target: Target, project: Project, request_log: Path, manifest: Manifest, get: Get) -> None:
        """Raises ChangeRefusedError if this warehouse cannot take the backup's objects."""
        self._target, self._journal, self._project, self._settings = target, target.journal, project, project.settings
        self._request_log, self._manifest, self._get = request_log, manifest, get
        self._moved = Relocation(STAND_IN, self._settings.database)
        self._paused = [self._moved(each.name) for each in manifest.definitions if each.is_paused]
        self._names = {self._moved(each.name) for each in manifest.definitions}
        self._functions = definitions.functions_to_deploy(target.engine.parser, manifest)
        self._stages: dict[Name, Stage] = {}
        self._refuse_unless_empty()
        self._refuse_unless_fit()
        found, mistakes = rehearse(target.engine, definitions.to_deploy(target.engine, project, manifest))
        if mistakes:
            name, mistake = next(iter(mistakes.items()))
            mistake = mistake.replace("no file declares", "neither the backup nor this warehouse has")
            raise ChangeRefusedError(f"{name} cannot be created here, so {_UNCHANGED}: {mistake}")
        self._wanted = build_pipeline(found)
        self._creation = Creation.of(target, self._wanted)

    # Checking

    def check(self, progress: Progress) -> None:
        """Read every file, and refuse a backup that is damaged or that this warehouse would misread."""
        manifest, engine = self._manifest, self._target.engine
        functions.steps(self._target, self._functions)
        done, total = 0, sum(piece.file.size for each in manifest.rows for piece in each.pieces)
        for file in (*manifest.journal, *manifest.requests):
            self._get(file)
        for entry in manifest.rows:
            table = self._wanted.tables[self._moved(entry.name)] if entry.of == "table" else None
            if table:
                loading.refuse_other_states(engine, entry, table)
            for piece in entry.pieces:
                data = self._get(piece.file)
                if table:
                    loading.refuse_far_dates(engine, entry, table, data)
                progress("checking the backup", done := done + piece.file.size, total)

    def _refuse_unless_empty(self) -> None:
        """Tables that were deployed and have no rows may be there, as may those of a restore that did not end."""
        target, managed = self._target, self._target.managed()
        live = target.pipeline
        if taken := sorted(self._names & live.definitions.keys() - managed.definitions.keys()):
            raise ChangeRefusedError(f"{taken[0]} exists, and was not made by Rollhouse; {_UNCHANGED}")
        if self._journal.restoring.get():
            return
        adopted = {*live.replicated, *live.inner_tables, *target.written_by_others(self._settings)}
        if shared := sorted(adopted & managed.tables.keys()):
            raise ChangeRefusedError(f"{shared[0]} exists, and is not Rollhouse's alone; {_UNCHANGED}")
        letters = {target.places.dead_letters} & live.definitions.keys()
        for name in (*(name for name, table in managed.tables.items() if holds_rows(table)), *letters):
            if target.engine.rows(f"SELECT 1 FROM {name.sql} LIMIT 1"):
                raise ChangeRefusedError(
                    f"a restore fills only an empty warehouse, and {name} has rows; {_UNCHANGED}. "
                    "Restore in another folder or to another target"
                )

    def _refuse_unless_fit(self) -> None:
        target, zone = self._target, self._manifest.timezone
        if zone != target.engine.timezone:
            raise ChangeRefusedError(
                f"the backup's days are in the time zone {zone}, and this warehouse's in {target.engine.timezone}; "
                f"{_UNCHANGED}"
            )
        if target.shards and (len(target.shards.numbers) > 1 or self._project.read_schema().pipeline.as_written):
            raise ChangeRefusedError(
                "a restore cannot put each rollup's rows on the shard of their events, so on a cluster it needs one "
                f"shard, and files that are written for one node; {_UNCHANGED}"
            )
        if self._paused and (target.shards or target.written_by_others(self._settings)):
            raise ChangeRefusedError(
                f"{self._paused[0]} is paused in the backup, and cannot be on this target; {_UNCHANGED}"
            )

    # Writing

    def claiming(self) -> AbstractContextManager[None]:
        return self._target.claiming(self._wanted, [each.name for each in self._functions])

    def run(self, place: str, progress: Progress) -> None:
        target, journal, manifest = self._target, self._journal, self._manifest
        with target.between_batches(changes_schema=True):
            self._refuse_unless_empty()
            if journal.restoring.get() != manifest.id:
                self._begin()
            first = self._position.steps
        steps = list(self._steps())
        done, total = sum(each.size for each in steps[:first]), sum(each.size for each in steps)
        try:
            for number, step in enumerate(steps[first:], first + 1):
                progress(step.name, done, total)
                step.run([journal.restored.set(RestorePosition(manifest.id, number))])
                done += step.size
        finally:
            self._close_stages()
        self._finish(place)

    @property
    def _position(self) -> RestorePosition:
        return self._journal.restored.get() or RestorePosition("", 0)

    def _begin(self) -> None:
        """In one commit, replace whatever is there with the backup's tables, without rows and views."""
        target, journal = self._target, self._journal
        if self._position.requests:
            self._put_requests([])
        marks = [
            *self._without_records(),
            *map(journal.managed.add, self._names),
            *(journal.functions.set(name, True) for name in journal.functions.all()),
            journal.timezone.set(self._manifest.timezone),
            journal.database.set(self._settings.database),
            journal.identity.remove(),
            journal.restoring.set(self._manifest.id),
            journal.restored.set(RestorePosition(self._manifest.id, 0)),
        ]
        ddl = [*drops(target), *self._creation.before_rows]
        target.refuse_hidden_secrets(self._creation.after_rows)
        target.refuse_unless_ready(self._wanted, ddl)
        target.commit(marks, ddl)

    def _steps(self) -> Iterator[_Step]:
        places, rows = self._target.places, self._manifest.rows
        for entry in (each for each in rows if each.of != "paused view"):
            yield from self._filling(self._moved(entry.name) if entry.of == "table" else places.dead_letter_log, entry)
        yield _Step("creating the views", 0, self._create_views)
        yield _Step("creating the views", 0, self._pause_views)
        for entry in (each for each in rows if each.of == "paused view"):
            yield from self._filling(pause.buffer_of(places, self._moved(entry.name)), entry)

    def _filling(self, table: Name, entry: Rows) -> Iterator[_Step]:
        name = f"restoring {table.table if entry.of == 'table' else entry.of}"
        if table in self._wanted.tables and not self._wanted.tables[table].has_parts:
            yield _Step(name, entry.count, partial(self._fill_without_parts, table, entry))
        else:
            yield from (_Step(name, each.rows, partial(self._add_piece, table, entry, each)) for each in entry.pieces)

    def _add_piece(self, table: Name, entry: Rows, piece: Piece, marks: Sequence[Mark]) -> None:
        if table not in self._stages:
            self._close_stages()
            self._stages[table] = self._target.new_stage()
        data = self._get(piece.file)
        loading.commit_piece(self._target, self._stages[table], table, entry, data, self._moved, marks)

    def _fill_without_parts(self, table: Name, entry: Rows, marks: Sequence[Mark]) -> None:
        self._target.engine.execute(f"TRUNCATE TABLE {table.sql}")
        for piece in entry.pieces:
            loading.insert_piece(self._target.engine, table, entry, self._get(piece.file), self._moved)
        self._target.commit(marks)

    def _create_views(self, marks: Sequence[Mark]) -> None:
        """First count the rows of each table that neither merges nor expires any."""
        target = self._target
        for entry in (each for each in self._manifest.rows if each.of == "table"):
            table = self._wanted.tables[self._moved(entry.name)]
            if table.keeps_every_row and not table.ttl_rules and not target.shards:
                found = target.engine.value(f"SELECT count() FROM {table.name.sql}")
                if found != entry.count:
                    raise WarehouseError(
                        f"{table.name} has {found:,} rows, and the backup {entry.count:,}; stop whatever else writes "
                        "to it, and restore into an empty warehouse"
                    )
        with target.between_batches(changes_schema=True):
            dictionaries.reload_loaded(target, self._names)
            target.commit(marks, self._creation.after_rows)

    def _pause_views(self, marks: Sequence[Mark]) -> None:
        for name in self._paused:
            pause.switch(self._target, self._settings, name, on=False)
        self._target.commit(marks)

    def _finish(self, place: str) -> None:
        """Queue the requests, and let the backup's records take the place of the restore's own."""
        target, journal, manifest = self._target, self._journal, self._manifest
        functions.apply(target, self._functions)
        self._put_requests(
            [self._moved.in_request(StoredRequest(*each)) for each in get_lines(self._get, manifest.requests)]
        )
        records = RecordsCopy(Mark(*each) for each in get_lines(self._get, manifest.journal))
        names = {each.name for each in manifest.definitions} | records.managed.all() | records.activity.all().keys()
        records.relocate(self._moved, names)
        with target.between_batches(changes_schema=True):
            marks = [
                *self._without_records(),
                *records,
                *(journal.paused_views.set(name, sql) for name, sql in journal.paused_views.all().items()),
                *map(journal.restored_tables.add, self._wanted.tables),
                journal.last_backup.set((manifest.moment, place)),
                journal.restored.set(self._position._replace(requests=())),
                journal.restoring.remove(),
            ]
            target.commit(marks)

    def _put_requests(self, requests: list[StoredRequest]) -> None:
        """Add `requests` to the log, and take out those that an unfinished restore of another backup has added."""
        if not (requests or self._position.requests):
            return
        with closing(RequestLog(self._request_log, fsync=self._settings.fsync)) as log:
            if requests:
                times = sorted({each.received for each in requests})
                self._target.commit([self._journal.restored.set(self._position._replace(requests=times))])
                log.add_missing(requests)
            else:
                log.remove_received_at(self._position.requests)

    def _without_records(self) -> list[Mark]:
        """Return the marks that remove each record which a backup would hold."""
        with self._journal.frozen() as marks:
            return [mark._replace(value=None) for mark in RecordsCopy(marks)]

    def _close_stages(self) -> None:
        while self._stages:
            self._stages.popitem()[1].close()
