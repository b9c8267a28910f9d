"""The journal of a warehouse on a server, which all workers share.

Each commit is a row that names the commit before it. It counts once the fence's lease has been set to it, which only
the holder can do. Each process keeps the marks in memory, and reads what the others have added. The lease's value
is the last commit's number and id, and a count of the changes to the schema.
"""

import json
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rollhouse.errors import EngineError, SettingsError, WarehouseError
from rollhouse.project.catalog import USER_DATABASES
from rollhouse.project.settings import FILE
from rollhouse.retry import retry
from rollhouse.sql.faults import is_transient
from rollhouse.sql.places import Places
from rollhouse.state.journal import FORMAT_VERSION, refuse_newer
from rollhouse.state.records import Mark
from rollhouse.targets.server.commits import Commits, Row
from rollhouse.targets.server.engine import Server
from rollhouse.targets.server.lease import Lease, LeaseLock, LeaseLostError
from rollhouse.targets.server.neighbours import journals

_LOCKS = ("change", "letters")
SNAPSHOT_EVERY = 1000
_ONE_LONG_ROW = {"input_format_parallel_parsing": 0}
"""Parallel parsing refuses a row of more than 100 MiB, which a snapshot may be."""


class ServerJournal(Commits):
    def __init__(self, engine: Server, lease_seconds: float, database: str, *, may_be_plain: bool) -> None:
        """Open the journal of the project with `database`. If it `may_be_plain`, a new one tries the plain names."""
        super().__init__(engine, Places())
        self.project, self._may_be_plain = database, may_be_plain
        """The project's database. Until the journal exists, it may be changed before a `refresh`."""
        self._finding = threading.Lock()
        self._fence = Lease(engine, "fence", lease_seconds)
        self.change_lock, self.dead_letter_lock = (
            LeaseLock(Lease(engine, name, lease_seconds), self._create) for name in _LOCKS
        )
        self._holding, self._depth = threading.RLock(), 0
        self.exists = self._may_write = False
        self.refresh()

    def close(self) -> None:
        for lease in (self._fence, self.change_lock.lease, self.dead_letter_lock.lease):
            lease.close()

    def commit(self, marks: Iterable[Mark]) -> None:
        changes = [(kind, key, None if value is None else json.dumps(value), time.time()) for kind, key, value in marks]
        with self.exclusive():
            if self.change_lock.is_lost:
                raise LeaseLostError("this process was stalled for too long, and another has taken over the change")
            # A commit that changes nothing still has to find out whether this process holds the fence.
            if not (changes := [each for each in changes if each[2] is not None or each[1] in self._marks[each[0]]]):
                return self._fence.set()
            count = sum(map(len, list(self._marks.values())))
            is_snapshot = self._since_snapshot >= max(SNAPSHOT_EVERY, count)
            kinds = list(self._marks.items()) if is_snapshot else []
            whole = [(kind, key, *each) for kind, keys in kinds for key, each in keys.items()]
            number, id = self._number + 1, uuid.uuid4().hex[:16]
            row = number, id, "" if is_snapshot else self._id, json.dumps([*whole, *changes])
            self._append(self._log, row)
            self._fence.set(f"{number}_{id}_{self._epoch}")
            with self._reading:
                if self._number < number:
                    self._take_in(*row)
            if is_snapshot:
                with suppress(EngineError):
                    self._engine.execute(f"ALTER TABLE {self._log} DELETE WHERE number < {number - SNAPSHOT_EVERY}")
        return None

    def forget(self, kind: str, *, older_than: float) -> None:
        old = [key for key, (_, written) in list(self._marks[kind].items()) if written < time.time() - older_than]
        if old:
            self.commit(Mark(kind, key, None) for key in old)

    @contextmanager
    def exclusive(self, *, changes_schema: bool = False) -> Iterator[None]:
        """Keep other processes from committing. Inside, the records are up to date."""
        with self._holding:
            if not self._depth:
                self._create()
                self._fence.acquire()
            self._depth += 1
            try:
                if self._depth == 1:
                    self._read_up_to(self._fence.value)
                    self._epoch += self._fence.was_taken  # The last holder may have died while it changed tables.
                    if self.database.get() is None:  # The first release may have left it open whose journal this is.
                        self.commit([self.database.set(self.project)])
                    self.refuse_other_project(self.project)
                yield
            finally:
                self._depth -= 1
                self._epoch += changes_schema
                if not self._depth:
                    self._fence.release(f"{self._fence.value.rpartition('_')[0]}_{self._epoch}")

    def refresh(self) -> object:
        with self._finding:
            if not self.exists:
                self._find()
        if self.exists and not self._fence.is_held:
            self.catch_up()
        # Others may change tables too, without the fence.
        objects = self._engine.value(
            "SELECT toString(groupBitXor(cityHash64(database, name, uuid, metadata_modification_time))) "
            f"FROM system.tables WHERE {USER_DATABASES}"
        )
        return self._epoch, objects

    def refuse_other_project(self, database: str) -> None:
        if (own := self.database.get() or self.project) != database:
            raise SettingsError(
                f'{FILE}: database is "{database}", and this process has the project with database = "{own}" open. '
                "On a server, each database is a project of its own; set it back, or start Rollhouse again"
            )

    def _find(self) -> None:
        """Choose the project's names: those under which it has state, or else those under which it would get it."""
        found, own, plain = journals(self._engine), Places.of(self.project), Places()
        if own not in found and plain in found:
            self._open(plain, found[plain])
            if self._is_own():
                self._engine.places, self.exists = plain, True
                return
            self._forget_all()
        places = plain if self._may_be_plain and not found.keys() & {own, plain} else own
        self._engine.places = self._places = places
        if places in found:
            self._open(places, found[places])
            self.exists = True

    def _open(self, places: Places, version: int) -> None:
        refuse_newer(f"{places.state} on {self._engine.name}", version)
        self._places = places
        self.catch_up()

    def _is_own(self) -> bool:
        if (database := self.database.get()) is not None:
            return database == self.project
        databases = {name.database for name in self.managed.all()}
        return self.project in databases if databases else self._may_be_plain

    def _create(self) -> None:
        """Create the journal's database if it is missing. Another project may take the plain name first."""
        if not self._may_write and (lacking := self._engine.lacking_privileges()):
            raise WarehouseError(f"to write to {self._engine.name}, the user needs {', '.join(lacking)} on *.*")
        self._may_write = True
        while not (self.exists or (self.refresh() and self.exists)):
            self._create_as(self._places)

    def _create_as(self, places: Places) -> None:
        """Create the database under another name first, so that it appears whole and says whose it is."""
        kind, key, database = self.database.set(self.project)
        id = uuid.uuid4().hex[:16]
        with self._engine.scratch("Atomic") as draft:
            self._engine.execute(
                f"CREATE TABLE {draft}.journal (number UInt64, id String, parent String, marks String) "
                "ENGINE = MergeTree ORDER BY number SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, "
                "min_rows_to_fsync_after_merge = 1, old_parts_lifetime = 30 "
                f"COMMENT 'rollhouse-format:{FORMAT_VERSION}'"
            )
            self._append(f"{draft}.journal", (1, id, "", json.dumps([(kind, key, json.dumps(database), time.time())])))
            for name in ("fence", *_LOCKS):
                self._engine.execute(
                    f"CREATE TABLE {draft}.`{Lease.first_table(name, f'1_{id}_0')}` (x UInt8) ENGINE = Null"
                )
            try:
                self._engine.execute(f"RENAME DATABASE {draft} TO {places.state}")
            except EngineError:
                if places not in journals(self._engine):
                    raise

    def _append(self, log: str, row: Row) -> None:
        """Insert a commit's row. One that is there twice, or that the lease never names, does no harm."""
        data, columns = json.dumps(row).encode(), "number, id, parent, marks"
        send = partial(self._engine.send_rows, log, columns, data, "JSONCompactEachRow", _ONE_LONG_ROW)
        retry(send, self._engine.retry_seconds, is_transient)
