"""The journal of a warehouse on a server, which all workers share.

Each commit is a row that names the commit before it. It counts once the fence's lease has been set to it, which only
the holder can do. Each process keeps the marks in memory, and reads what the others have added.
"""

import json
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from rollhouse.errors import EngineError, WarehouseError
from rollhouse.project.catalog import USER_DATABASES
from rollhouse.retry import retry
from rollhouse.sql.faults import is_transient
from rollhouse.state.journal import FORMAT_VERSION, Journal, refuse_newer
from rollhouse.state.records import Mark
from rollhouse.targets.server.engine import Server
from rollhouse.targets.server.lease import Lease, LeaseLock, LeaseLostError

_LOCKS = ("change", "letters")
_START = "0_0_0"
"""The lease's value: the last commit's number and id, and a count of the changes to the schema."""
SNAPSHOT_EVERY = 1000
_ONE_LONG_ROW = {"input_format_parallel_parsing": 0}
"""Parallel parsing refuses a row of more than 100 MiB, which a snapshot may be."""


class ServerJournal(Journal):
    def __init__(self, engine: Server, lease_seconds: float) -> None:
        super().__init__()
        self._engine = engine
        self._database = engine.places.state
        self._log = f"{self._database}.journal"
        self._fence = Lease(engine, "fence", lease_seconds)
        self.change_lock, self.dead_letter_lock = (
            LeaseLock(Lease(engine, name, lease_seconds), self._create) for name in _LOCKS
        )
        self._holding, self._depth = threading.RLock(), 0
        self._reading = threading.Lock()
        self._marks: defaultdict[str, dict[str, tuple[Any, float]]] = defaultdict(dict)
        self._number, self._id, self._since_snapshot = 0, "0", 0
        self._epoch = 0
        self.exists = self._may_write = False
        self.refresh()

    def close(self) -> None:
        for lease in (self._fence, self.change_lock.lease, self.dead_letter_lock.lease):
            lease.close()

    def read(self, kind: str, key: str) -> Any:
        found = self._marks[kind].get(key)
        return json.loads(found[0]) if found else None

    def read_all(self, kind: str) -> dict[str, Any]:
        return {key: json.loads(value) for key, (value, _) in list(self._marks[kind].items())}

    @contextmanager
    def frozen(self) -> Iterator[Iterable[Mark]]:
        with self._reading:
            kinds = [(kind, keys.copy()) for kind, keys in list(self._marks.items())]
        yield (Mark(kind, key, json.loads(value)) for kind, keys in kinds for key, (value, _) in keys.items())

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
            self._append(row)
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
                yield
            finally:
                self._depth -= 1
                self._epoch += changes_schema
                if not self._depth:
                    self._fence.release(f"{self._fence.value.rpartition('_')[0]}_{self._epoch}")

    def refresh(self) -> object:
        if not self.exists:
            query = f"SELECT comment FROM system.tables WHERE database = '{self._database}' AND name = 'journal'"
            for (comment,) in self._engine.rows(query):
                refuse_newer(f"{self._database} on {self._engine.name}", int(comment.rpartition(":")[2]))
                self.exists = True
        if self.exists and not self._fence.is_held:
            self._read_up_to(self._fence.look()[0].split("-")[1])
        # Others may change tables too, without the fence.
        objects = self._engine.value(
            "SELECT toString(groupBitXor(cityHash64(database, name, uuid, metadata_modification_time))) "
            f"FROM system.tables WHERE {USER_DATABASES}"
        )
        return self._epoch, objects

    def _create(self) -> None:
        """Create the journal's database if it is missing: under another name first, so that it appears whole."""
        if not self._may_write and (lacking := self._engine.lacking_privileges()):
            raise WarehouseError(f"to write to {self._engine.name}, the user needs {', '.join(lacking)} on *.*")
        self._may_write = True
        if self.exists or (self.refresh() and self.exists):
            return
        with self._engine.scratch("Atomic") as draft:
            self._engine.execute(
                f"CREATE TABLE {draft}.journal (number UInt64, id String, parent String, marks String) "
                "ENGINE = MergeTree ORDER BY number SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, "
                "min_rows_to_fsync_after_merge = 1, old_parts_lifetime = 30 "
                f"COMMENT 'rollhouse-format:{FORMAT_VERSION}'"
            )
            for name in ("fence", *_LOCKS):
                self._engine.execute(
                    f"CREATE TABLE {draft}.`{Lease.first_table(name, _START)}` (x UInt8) ENGINE = Null"
                )
            try:
                self._engine.execute(f"RENAME DATABASE {draft} TO {self._database}")
            except EngineError:
                if not (self.refresh() and self.exists):
                    raise
        self.refresh()

    def _append(self, row: tuple[int, str, str, str]) -> None:
        """Insert a commit's row. One that is there twice, or that the lease never names, does no harm."""
        data, columns = json.dumps(row).encode(), "number, id, parent, marks"
        send = partial(self._engine.send_rows, self._log, columns, data, "JSONCompactEachRow", _ONE_LONG_ROW)
        retry(send, self._engine.retry_seconds, is_transient)

    def _read_up_to(self, value: str) -> None:
        number, id, epoch = value.split("_")
        with self._reading:
            self._epoch = max(self._epoch, int(epoch))
            if int(number) <= self._number:
                return
            snapshot = f"SELECT max(number) FROM {self._log} WHERE parent = '' AND number < {int(number) - 1}"
            found = self._engine.rows(
                f"SELECT * FROM {self._log} WHERE number > {self._number} AND number >= ({snapshot})"
            )
            rows, chain = {row[1]: row for row in found}, []
            while id not in (self._id, ""):
                if id not in rows:
                    raise WarehouseError(f"{self._log} lacks a commit; restore {self._database} from a backup")
                chain.append(rows[id])
                id = rows[id][2]
            for row in reversed(chain):
                self._take_in(*row)

    def _take_in(self, number: int, id: str, parent: str, changes: str) -> None:
        marks = self._marks if parent else defaultdict(dict)
        for kind, key, value, written in json.loads(changes):
            if value is None:
                marks[kind].pop(key, None)
            else:
                marks[kind][key] = value, written
        self._marks, self._number, self._id = marks, number, id
        self._since_snapshot = self._since_snapshot + 1 if parent else 0
