"""Moving staged parts into their tables, all or none, whenever the process dies.

1. Each part is renamed into its table's `detached/` folder, under the next serial number, and fsynced.
2. One journal transaction stores the last serial number and the source's checkpoint. This is the commit.
3. `ATTACH PART` renames each part into the table.

A part is in one place at a time, so after a crash the folders say what is left to do: a waiting part
is attached if the journal covers its number, and deleted if not. Nothing is computed twice, so it does
not matter what a view calls, or what merges have done since.
"""

import logging
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rollhouse.errors import EngineError, RollhouseError
from rollhouse.fsync import sync
from rollhouse.model.pipeline import Pipeline, View
from rollhouse.sql.quoting import Name, literal
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.targets.embedded.engine import Embedded
from rollhouse.targets.stage import Committer, Stage

log = logging.getLogger("rollhouse")

# No table reaches this block number by itself, so a part that a user detached is never taken for ours.
_FIRST_SERIAL = 10**15
_WAITING = re.compile(r"(?:attaching_)?(.+_(\d{16})_\2_0)")
_PARTS_PER_ALTER = 200
_PACKED = "data.packed"
_MOST_LINKED = 100
_PART = re.compile(r"(?!tmp|delete_tmp)[^_]+_\d+_\d+_\d+(_\d+)?")
_SYNC_THREADS = 8
_SYNCERS = ThreadPoolExecutor(_SYNC_THREADS, "rollhouse-fsync")
_DELETER = ThreadPoolExecutor(1, "rollhouse-delete")


class Part(NamedTuple):
    """A directory of rows on its way to a table."""

    table: Name
    directory: Path


class EmbeddedStage(Stage):
    """A stage whose parts are committed by moving their directories."""

    _settings = {"fsync_part_directory": 0}

    def __init__(self, engine: Embedded, pipeline: Pipeline) -> None:
        super().__init__(engine, pipeline, "Memory")
        self._directories: dict[Name, Path] = {}
        self._filled: set[Name] = set()
        self._linked: set[tuple[Name, str]] = set()
        """The parts that were handed over, and are still here as hard links."""
        self._is_whole = True
        """Whether each part that the copies list is still there."""
        self._is_read = False
        """Whether a view names its source twice, and so reads more of it than the rows in hand."""
        self._was_followed = False
        """Whether views with FINAL have read the copies, which must hold only the next batch when they do again."""
        self._deleting: list[Future[None]] = []
        self._embedded, self._failures = engine, engine.disk.failures

    def check_writes(self) -> None:
        """Raise if a write to the disk has failed since the stage was made, for a part may be truncated."""
        if self._embedded.disk.count_failures() != self._failures:
            raise EngineError("not enough space: a write to the disk has failed", "NOT_ENOUGH_SPACE")

    def parts(self) -> list[Part]:
        """Return the parts that have been inserted and not handed over, in order. Those of rollups come first."""
        found = [
            Part(table, directory / name)
            for table, directory in self._directories.items()
            for name in os.listdir(directory)  # noqa: PTH208
            if (table, name) not in self._linked and _PART.fullmatch(name)
        ]
        return sorted(found, key=lambda part: (self._is_raw(part.table), int(part.directory.name.split("_")[1])))

    def hand_over(self, part: Part, path: Path) -> Part:
        """Move `part` to `path`. A small one leaves a hard link, so that its table stays whole and needs no reset."""
        self._filled.add(part.table)
        was_whole, self._is_whole = self._is_whole, False
        part.directory.rename(path)
        if was_whole and [each.name for each in path.iterdir()] == [_PACKED]:
            part.directory.mkdir()
            (part.directory / _PACKED).hardlink_to(path / _PACKED)
            self._linked.add((part.table, part.directory.name))
            self._is_whole = True
        return Part(part.table, path)

    def follow(self, table: Name, views: Sequence[View]) -> None:
        self._was_followed |= bool(views)
        super().follow(table, views)

    def after_commit(self) -> None:
        if self._is_read or self._was_followed or not self._is_whole or len(self._linked) >= _MOST_LINKED:
            self.clear()

    def clear(self) -> None:
        self._filled |= {part.table for part in self.parts()}
        if copies := [self._copy(table).sql for table in self._filled]:
            self._engine.execute("; ".join(f"DETACH TABLE {copy} SYNC" for copy in copies))
            # Deleting a hundred parts takes as long as a commit, so the next one does not wait for it.
            discarded = [
                self._directories[table].rename(self._directories[table].with_name(f"discarded_{uuid.uuid4().hex}"))
                for table in self._filled
            ]
            self._engine.execute("; ".join(f"ATTACH TABLE {copy}" for copy in copies))
            self._deleting = [_DELETER.submit(shutil.rmtree, each) for each in discarded]
        self._linked, self._filled, self._is_whole, self._was_followed = set(), set(), True, False

    def close(self) -> None:
        wait(self._deleting)
        super().close()

    def _is_raw(self, table: Name) -> bool:
        return not self._pipeline.tables[table].is_rollup

    def _copy_from(self, top: Name) -> None:
        super()._copy_from(top)
        views = (view for name in self._copied for view in self._pipeline.views_from(name))
        self._is_read = any(view.definition.references.count(view.source) > 1 for view in views)
        found = self._embedded.table_directories([self._copy(name) for name in self._copied])
        self._directories = {name: found[self._copy(name)] for name in self._copied if self._copy(name) in found}


class EmbeddedCommitter(Committer):
    def __init__(self, engine: Embedded, journal: Journal, *, fsync: bool) -> None:
        self._engine = engine
        self._journal = journal
        self._fsync = fsync
        self._directories: dict[Name, Path] = {}
        self._is_settled = False

    def stage(self, pipeline: Pipeline) -> EmbeddedStage:
        return EmbeddedStage(self._engine, pipeline)

    @property
    def is_settled(self) -> bool:
        return self._is_settled

    def forget_tables(self) -> None:
        self._directories = {}

    def commit(self, stage: Stage | None, marks: Iterable[Mark]) -> None:
        assert stage is None or isinstance(stage, EmbeddedStage)
        parts = stage.parts() if stage else []
        self.settle()
        self._is_settled = False
        if unknown := {part.table for part in parts} - self._directories.keys():
            self._directories |= self._engine.table_directories(list(unknown))
        serial = self._journal.last_part.get() or _FIRST_SERIAL
        waiting = []
        for part in parts:
            assert stage
            serial += 1
            name = f"{part.directory.name.partition('_')[0]}_{serial}_{serial}_0"
            waiting.append(stage.hand_over(part, self._directories[part.table] / "detached" / name))
        with self._syncing(waiting if self._fsync else []):
            if stage and parts:
                stage.check_writes()
        self._journal.commit([*marks, self._journal.last_part.set(serial)])
        try:
            self._attach(waiting)
            self._is_settled = True
        except RollhouseError as error:
            log.error("a committed batch is not visible yet, and will be tried again: %s", error)

    def settle(self) -> None:
        if self._is_settled:
            return
        committed = self._journal.last_part.get() or _FIRST_SERIAL
        waiting = {}
        for database, table, name, path in self._engine.rows(
            "SELECT database, table, name, path FROM system.detached_parts"
        ):
            if found := _WAITING.fullmatch(name):
                directory = Path(path)
                if int(found[2]) > committed:
                    shutil.rmtree(directory)
                    sync([directory.parent])
                else:
                    waiting[found[2]] = Part(Name(database, table), directory.rename(directory.with_name(found[1])))
        self._attach([waiting[serial] for serial in sorted(waiting)])
        self._is_settled = True

    @contextmanager
    def _syncing(self, parts: list[Part]) -> Iterator[None]:
        """Fsync `parts` while the block runs. The file system serves fsyncs that wait together with one write."""
        paths = [
            *(path for part in parts for path in [*part.directory.rglob("*"), part.directory]),
            *{part.directory.parent for part in parts},
        ]
        running = [_SYNCERS.submit(sync, paths[n::_SYNC_THREADS]) for n in range(min(len(paths), _SYNC_THREADS))]
        try:
            yield
        finally:
            wait(running)
        for each in running:
            each.result()

    def _attach(self, parts: list[Part]) -> None:
        commands = defaultdict(list)
        for table, directory in parts:
            commands[table].append(f"ATTACH PART {literal(directory.name)}")
        for table, each in commands.items():
            for start in range(0, len(each), _PARTS_PER_ALTER):
                self._engine.execute(f"ALTER TABLE {table.sql} {', '.join(each[start : start + _PARTS_PER_ALTER])}")
