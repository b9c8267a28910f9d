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
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rollhouse.engine import Engine
from rollhouse.errors import RollhouseError
from rollhouse.ingest.journal import Journal, Mark
from rollhouse.ingest.stage import Part
from rollhouse.sql.text import Name, literal

log = logging.getLogger("rollhouse")

# No table reaches this block number by itself, so a part that a user detached is never taken for ours.
_FIRST_SERIAL = 10**15
_WAITING = re.compile(r"(?:attaching_)?(.+_(\d{16})_\2_0)")
_PARTS_PER_ALTER = 200


class Committer:
    """For one thread at a time."""

    def __init__(self, engine: Engine, journal: Journal, *, fsync: bool) -> None:
        self._engine = engine
        self._journal = journal
        self._fsync = fsync
        self._directories: dict[Name, Path] = {}
        self.is_settled = False

    def forget_tables(self) -> None:
        self._directories = {}

    def commit(self, parts: list[Part], marks: Iterable[Mark]) -> None:
        """Once this returns, the parts and marks are durable."""
        self.settle()
        self.is_settled = False
        if unknown := {part.table for part in parts} - self._directories.keys():
            self._directories |= self._engine.table_directories(list(unknown))
        serial = self._journal.get("parts", "committed", _FIRST_SERIAL)
        waiting = []
        for table, directory in parts:
            serial += 1
            partition = directory.name.partition("_")[0]
            path = self._directories[table] / "detached" / f"{partition}_{serial}_{serial}_0"
            waiting.append(Part(table, directory.rename(path)))
        if self._fsync:
            _sync(path for part in waiting for path in [*part.directory.rglob("*"), part.directory])
            _sync({part.directory.parent for part in waiting})
        self._journal.commit([*marks, Mark("parts", "committed", serial)])
        try:
            self._attach(waiting)
            self.is_settled = True
        except RollhouseError as error:
            log.error("a committed batch is not visible yet, and will be tried again: %s", error)

    def settle(self) -> None:
        """Finish or undo a commit that was interrupted."""
        if self.is_settled:
            return
        committed = self._journal.get("parts", "committed", _FIRST_SERIAL)
        waiting = {}
        for database, table, name, path in self._engine.rows(
            "SELECT database, table, name, path FROM system.detached_parts"
        ):
            if found := _WAITING.fullmatch(name):
                directory = Path(path)
                if int(found[2]) > committed:
                    shutil.rmtree(directory)
                    _sync([directory.parent])
                else:
                    waiting[found[2]] = Part(Name(database, table), directory.rename(directory.with_name(found[1])))
        self._attach([waiting[serial] for serial in sorted(waiting)])
        self.is_settled = True

    def _attach(self, parts: list[Part]) -> None:
        commands = defaultdict(list)
        for table, directory in parts:
            commands[table].append(f"ATTACH PART {literal(directory.name)}")
        for table, each in commands.items():
            for start in range(0, len(each), _PARTS_PER_ALTER):
                self._engine.execute(f"ALTER TABLE {table.sql} {', '.join(each[start : start + _PARTS_PER_ALTER])}")


def _sync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
