"""`Warehouse`: the facade under Python programs, the command line and HTTP."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import date
from pathlib import Path
from types import TracebackType
from typing import IO, TYPE_CHECKING, Any, Self

from rollhouse import result
from rollhouse.errors import InputError
from rollhouse.ingest.sources import loading
from rollhouse.ingest.sources.load_options import Load
from rollhouse.reports import (
    BackupReport,
    CaseResult,
    DatasetInfo,
    DeadLetter,
    DeadLetterGroup,
    Erasure,
    Finding,
    LoadReport,
    Plan,
    Progress,
    Replacement,
    Status,
    Trace,
    Verification,
    total,
)
from rollhouse.runtime.access import Access
from rollhouse.runtime.scratch import scratch_owner

if TYPE_CHECKING:
    from rollhouse.runtime.owner import Owner


def open(project: str | os.PathLike[str] = ".", *, target: str | None = None) -> "Warehouse":
    """Open a project's warehouse: embedded, or one of its `targets`. It works while `rollhouse run` is running."""
    return Warehouse(project, target=target)


def _silent(name: str, done: int, size: int) -> None:
    pass


def check_files(
    *paths: str | os.PathLike[str],
    project: str | os.PathLike[str] = ".",
    target: str | None = None,
    prove: bool = False,
    accept: bool = False,
    with_accepted: bool = False,
    progress: Progress = _silent,
) -> list[Finding]:
    """Do what `Warehouse.check` does for any files and folders of SQL. Findings name files from the current folder.

    Placeholders and accepted findings are those beside the nearest `rollhouse.toml` above the first path, or else in
    `project`. No project is needed.
    """
    from rollhouse.project.settings import choose_target
    from rollhouse.project.sql_files import locate

    root, inside = locate([Path(each) for each in paths], Path(project))
    with scratch_owner(root, choose_target(root, target), inside) as scratch:
        found = scratch.check(prove, accept, progress=progress)
    return [replace(each, file=from_here(root / each.file)) for each in found if with_accepted or not each.accepted]


def from_here(path: Path) -> str:
    """Return a path from the current folder if it is inside it, and else from the root."""
    whole = Path(os.path.normpath(path.absolute()))
    return (whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole).as_posix()


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class Warehouse:
    """A project's warehouse. Safe to share between threads. Close it, or use it in a `with` block."""

    def __init__(self, project: str | os.PathLike[str] = ".", *, target: str | None = None) -> None:
        self._access = Access(Path(project), target)
        self._owner = self._access.commands
        self._close = weakref.finalize(self, self._access.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def check(
        self, *, prove: bool = False, accept: bool = False, with_accepted: bool = False, progress: Progress = _silent
    ) -> list[Finding]:
        """Find mistakes in the schema files. With `prove`, also search for rows that show one.

        `accept` records the findings in a file. Those that are recorded are returned only `with_accepted`.
        """
        with self._scratch() as scratch:
            found = scratch.check(prove, accept, progress=progress)
        return [each for each in found if with_accepted or not each.accepted]

    def test(self, names: Sequence[str] = (), *, update: bool = False) -> list[CaseResult]:
        """Run the cases in `tests/`, all by default, in a scratch warehouse."""
        with self._scratch() as scratch:
            return scratch.test(_listed(names), update)

    def plan(self, *, offline: bool = False) -> Plan:
        """Return the steps that `apply` would take; with `offline`, on an empty warehouse."""
        if not offline:
            return self._owner.plan()
        with self._scratch() as scratch:
            return scratch.plan(self._access.target)

    def pull(self, databases: Sequence[str] = ()) -> list[str]:
        """Write the objects of some databases, the project's by default, into `schema/`. Returns the files."""
        return self._owner.pull(_listed(databases))

    def apply(self, *, allow_drop: bool = False, verify: bool = True, progress: Progress = _silent) -> Plan:
        """Make the warehouse match the schema files while events flow, and return the steps taken.

        A change that would lose data is refused unless `allow_drop`.
        """
        return self._owner.apply(allow_drop, verify, progress=progress)

    def pause(self, name: str) -> None:
        """Switch off a materialized view, or the intake of a table."""
        self._owner.switch(name, False)

    def resume(self, name: str) -> None:
        """Switch on what `pause` switched off. A view first takes in the rows that it missed."""
        self._owner.switch(name, True)

    def replay(self, source: str, *, allow_drop: bool = False, progress: Progress = _silent) -> Plan:
        """Rebuild all that a Kafka table or an aggregate feeds from its log. `allow_drop` accepts losing other rows."""
        return self._owner.replay(source, allow_drop, progress=progress)

    def load(
        self,
        table: str,
        file: str | os.PathLike[str] | IO[bytes],
        *,
        format: str | None = None,
        encoding: str | None = None,
        header: bool = True,
        again: bool = False,
        progress: Progress = _silent,
    ) -> LoadReport:
        """Load CSV, TSV, JSON or Parquet from a file, a folder, `s3://` or a binary stream.

        The same content counts once unless `again`, and only the new part of a file that has grown. A load that was
        interrupted goes on where it was. If some files cannot be read, the others are loaded before this raises.
        """
        each_file = self.load_each(
            table, file, format=format, encoding=encoding, header=header, again=again, progress=progress
        )
        found = [each for _, each in each_file]
        reports = [each for each in found if isinstance(each, LoadReport)]
        if len(reports) < len(found):
            raise InputError("\n".join(str(each) for each in found if isinstance(each, InputError)))
        notes = tuple(dict.fromkeys(note for each in reports for note in each.notes))
        return replace(total(reports), already_loaded=all(each.already_loaded for each in reports), notes=notes)

    def load_each(
        self,
        table: str,
        file: str | os.PathLike[str] | IO[bytes],
        *,
        format: str | None = None,
        encoding: str | None = None,
        header: bool = True,
        again: bool = False,
        progress: Progress = _silent,
    ) -> Iterator[tuple[str, LoadReport | InputError]]:
        """Do what `load` does, and yield each file's name with its report, or with the reason why it cannot be read."""
        how = Load(Path(), "", format, encoding, header, again)
        return loading.load_each(lambda load: self._owner.load(table, load, progress=progress), file, how)

    def replace(
        self,
        table: str,
        file: loading.Loadable | Sequence[loading.Loadable],
        *,
        from_: str | date,
        to: str | date,
        time: str | None = None,
        format: str | None = None,
        encoding: str | None = None,
        header: bool = True,
        dry_run: bool = False,
        progress: Progress = _silent,
    ) -> Replacement:
        """Put the rows of one or several files in the place of a range of time, in `table` and all that it feeds.

        `from_` is inclusive and `to` exclusive. `time` names their column, if the table's keys do not. A row that is
        faulty or outside the range raises, and nothing changes. `dry_run` only reports.
        """
        files = file if isinstance(file, Sequence) and not isinstance(file, str) else [file]
        with loading.gathered(files, Load(Path(), "", format, encoding, header)) as loads:
            return self._owner.replace(table, loads, (from_, to), time, dry_run, progress=progress)

    def erase(self, column: str, value: object, *, dry_run: bool = False, progress: Progress = _silent) -> Erasure:
        """Remove from disk the rows with this value, recompute what they touched, and drop later such events."""
        return self._owner.erase(column, str(value), dry_run, progress=progress)

    def allow_again(self, column: str, value: object) -> bool:
        """Take events with an erased value again. Returns whether it had been erased."""
        return self._owner.allow_again(column, str(value))

    def insert(self, table: str, rows: Any) -> LoadReport:
        """Store dicts, a pandas or Polars DataFrame, or an Arrow table, in batches of up to 100,000 rows."""
        from rollhouse.ingest.sources.python import blocks

        reports, first_row = [], 1
        for block in blocks(rows):
            reports.append(self._owner.insert(table, block, first_row))
            first_row += len(block)
        return total(reports)

    def sql(self, query: str, *, use_rollups: bool = False) -> result.Result:
        """Run any ClickHouse statement. With `use_rollups`, rollups answer a SELECT where they give the same result."""
        return result.read_result(self._owner.sql(query, result.FORMAT, result.SETTINGS, use_rollups))

    def export(self, query: str, *, format: str = "CSVWithNames", use_rollups: bool = False) -> bytes:
        """Run a query, and return its result in any ClickHouse output format."""
        return self._owner.sql(query, format, {}, use_rollups)

    def export_to(
        self,
        file: IO[bytes],
        query: str,
        *,
        format: str = "CSVWithNames",
        use_rollups: bool = False,
        explain: bool = False,
    ) -> str | None:
        """Do what `export` does, but write the result to `file` as it is made, so that its size does not matter.

        With `explain`, which needs `use_rollups`, return which tables answered and why others did not.
        """
        if explain and not use_rollups:
            raise InputError("--explain tells which rollups answer, so it needs --use-rollups")

        def write(data: bytes) -> None:
            file.write(data)

        explanation = self._owner.stream_sql(query, format, {}, use_rollups, explain, write=write)
        return explanation if explain else None

    def status(self) -> Status:
        """Report whether the numbers are fresh and right. For a Kafka source, this asks the broker."""
        return self._owner.status()

    def graph(self, *, format: str = "tree") -> str:
        """Draw the pipeline that the files declare, as a tree, `mermaid`, `dot` or `json`."""
        with self._scratch() as scratch:
            return scratch.graph(format)

    def trace(self, event: Mapping[str, Any] | str | bytes, *, table: str | None = None) -> Trace:
        """Show what each view makes of one event, in a scratch copy of the pipeline."""
        from rollhouse.ingest.sources.python import blocks

        text = event.encode(errors="surrogateescape") if isinstance(event, str) else event
        with self._scratch() as scratch:
            return scratch.trace(text if isinstance(text, bytes) else next(blocks(text))[0], table)

    def datasets(self) -> list[DatasetInfo]:
        """List each dataset's measures and dimensions."""
        return self._owner.describe_datasets()

    def query(
        self,
        dataset: str,
        measures: Sequence[str] = (),
        *,
        dimensions: Sequence[str] = (),
        grain: str | None = None,
        from_: str | date | None = None,
        to: str | date | None = None,
        timezone: str | None = None,
        filters: Sequence[Mapping[str, Any] | tuple[str, str, Any]] = (),
        order: Sequence[str | Mapping[str, str]] = (),
        limit: int | None = None,
        fill: bool = False,
        explain: bool = False,
        unmask: bool = False,
        tenant: str | int | None = None,
        owner: str | int | None = None,
        space: str | int | None = None,
        range: str | None = None,
        compare: str | None = None,
        top: int | None = None,
        other: bool = False,
        totals: bool = False,
        offset: int = 0,
    ) -> result.Answer:
        """Ask a dataset, for all of its measures by default. `from_` is inclusive and `to` exclusive."""
        request = {"measures": measures, "dimensions": dimensions, "grain": grain, "from": from_, "to": to}
        options = {"timezone": timezone, "filters": filters, "order": order, "limit": limit}
        given = {"tenant": tenant, "owner": owner, "space": space}
        claims = {name: str(value) for name, value in given.items() if value is not None}
        more = {"range": range, "compare": compare, "top": top, "other": other, "totals": totals, "offset": offset}
        whole = {**request, **options, **more, "fill": fill, "explain": explain}
        return self._owner.query(dataset, whole, claims, unmask)

    def suggest(
        self,
        dataset: str | None = None,
        measures: Sequence[str] = (),
        *,
        dimensions: Sequence[str] = (),
        grains: Sequence[str] = (),
        lookups: Sequence[str] = (),
    ) -> str:
        """Write the DDL of rollups for `grains`, such as `"hour:90d"`, and of projections for `lookups`.

        Without a dataset, write those that would save most on the slow queries so far, and name those that are unread.
        """
        if dataset is None:
            if measures or dimensions or grains or lookups:
                raise InputError("measures, dimensions, grains and lookups are those of a dataset; name one")
            return self._owner.suggest_from_usage()
        with self._scratch() as scratch:
            return scratch.suggest(dataset, *map(_listed, (measures, dimensions, grains, lookups)))

    def verify(self, tables: Sequence[str] = (), *, repair: bool = False, progress: Progress = _silent) -> Verification:
        """Compare tables that views feed, all by default, with a recomputation from the stored rows.

        With `repair`, those that differ are rebuilt, with all below them, and compared again.
        """
        return self._owner.verify(_listed(tables), repair, progress=progress)

    def backup(self, destination: str | os.PathLike[str], *, progress: Progress = _silent) -> BackupReport:
        """Copy one moment to a folder or `s3://` while events flow. Only what is not there already is copied."""
        from rollhouse.backup.repository import Repository

        to = Repository(os.fspath(destination))
        return self._owner.backup(to.place, begin=to.begin, has=to.has, put=to.put, finish=to.finish, progress=progress)

    def restore(self, source: str | os.PathLike[str], *, progress: Progress = _silent) -> BackupReport:
        """Fill this warehouse, which has to be empty, from a backup. If that is interrupted, call it again."""
        from rollhouse.backup.repository import Repository

        stored = Repository(os.fspath(source))
        return self._owner.restore(stored.manifest(), stored.place, get=stored.get, progress=progress)

    def dead_letters(self, *, source: str | None = None, reason: str | None = None) -> Iterator[DeadLetter]:
        """Yield the events that were not stored, oldest first. `reason` is text that the reason contains."""
        after = 0
        while page := self._owner.dead_letters(source, reason, after):
            yield from page
            after = page[-1].id

    def dead_letter_groups(self, *, source: str | None = None, reason: str | None = None) -> list[DeadLetterGroup]:
        """Count the dead letters by source and cause, the largest group first."""
        return self._owner.dead_letter_groups(source, reason)

    def retry_dead_letters(self, *, source: str | None = None, reason: str | None = None) -> LoadReport:
        """Read dead letters again with the present schema and settings. Each is stored at most once."""
        return self._owner.retry_dead_letters(source, reason)

    def purge_dead_letters(self, *, source: str | None = None, reason: str | None = None) -> int:
        """Delete dead letters for good, and return their number."""
        return self._owner.purge_dead_letters(source, reason)

    def _scratch(self) -> "AbstractContextManager[Owner]":
        return scratch_owner(self._access.project, self._access.target)
