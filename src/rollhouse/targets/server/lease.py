"""A lock that processes share through a ClickHouse server, with a value that only its holder can change.

Both are the name of an empty table: `NAME-VALUE-HOLDER-MOMENT-NONCE`. A RENAME succeeds only from the present name, so
it is a compare-and-swap. A holder that has stalled is replaced, and can then change nothing. MOMENT is when the name
was given, in milliseconds by the server's clock; a wrong one replaces a holder early or late, and breaks nothing.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from rollhouse.errors import EngineError, RollhouseError, WarehouseError
from rollhouse.retry import attempts, retry
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import Name
from rollhouse.targets.server.engine import Server

_FREE = "free"
_POLL = 0.02


class LeaseLostError(WarehouseError):
    pass


class Lease:
    """One process's handle on a lease. For one thread at a time; see `LeaseLock` for more."""

    def __init__(self, engine: Server, name: str, seconds: float) -> None:
        self._engine, self._name, self._seconds = engine, name, seconds
        self._me = uuid.uuid4().hex[:12]
        self._table = ""
        """Its name while this process holds it."""
        self._renaming = threading.Lock()
        self._renewed = self._clock = 0.0
        self._closed = threading.Event()
        self._database = engine.places.state
        self._wanted = Name(self._database, f"wanted_{name}")
        self.value = ""
        self.was_taken = False
        """Whether the last `acquire` replaced a holder."""
        threading.Thread(target=self._renew, name=f"rollhouse-{name}", daemon=True).start()

    @staticmethod
    def first_table(name: str, value: str) -> str:
        return f"{name}-{value}-{_FREE}-0-0"

    def close(self) -> None:
        self._closed.set()

    def look(self) -> tuple[str, bool]:
        """Return the lease's table name, and whether another process waits for it."""
        for _ in attempts(self._engine.retry_seconds):  # A table may be missed while it is being renamed.
            rows = self._engine.rows(
                f"SELECT name, toFloat64(now64()) FROM system.tables WHERE database = '{self._database}'"
            )
            names = [name for name, _ in rows]
            if len(found := [name for name in names if name.startswith(f"{self._name}-")]) == 1:
                self._clock = rows[0][1] - time.monotonic()
                return found[0], self._wanted.table in names
        raise WarehouseError(f"{self._database} has no table {self._name}-..., or several; restore it from a backup")

    def acquire(self, blocking: bool = True) -> bool:
        has_waited = has_yielded = False
        while True:
            table, is_wanted = self.look()
            _, value, holder, moment, _ = table.split("-")
            if holder in (_FREE, self._me) or self._now - int(moment) > 1000 * self._seconds:
                if is_wanted and not has_waited and not has_yielded:
                    has_yielded = True
                    time.sleep(5 * _POLL)
                    continue
                if self._swap(table, value, self._me):
                    break
            elif not blocking:
                return False
            elif not is_wanted:
                self._engine.execute(f"CREATE TABLE IF NOT EXISTS {self._wanted.sql} (x UInt8) ENGINE = Null")
            has_waited = True
            time.sleep(_POLL)
        self.was_taken = holder != _FREE
        if is_wanted:
            with suppress(EngineError):
                self._engine.execute(f"DROP TABLE IF EXISTS {self._wanted.sql}")
        return True

    def set(self, value: str | None = None, *, release: bool = False) -> None:
        """Set the value, or only renew the lease. After LeaseLostError it is unchanged; after others, unknown."""
        with self._renaming:
            if not (self._table and self._swap(self._table, value or self.value, _FREE if release else self._me)):
                self._table = ""
                raise LeaseLostError("this process was stalled for too long, and another has taken over")

    def release(self, value: str | None = None) -> None:
        """Give up the lease. If that fails, it runs out by itself."""
        with suppress(RollhouseError):
            self.set(value, release=True)
        self._table = ""

    @property
    def is_held(self) -> bool:
        return bool(self._table)

    @property
    def _now(self) -> int:
        return int(1000 * (self._clock + time.monotonic()))

    def _swap(self, old: str, value: str, holder: str) -> bool:
        """Rename the lease's table, and tell whether it still had the name `old`."""
        new = f"{self._name}-{value}-{holder}-{self._now}-{uuid.uuid4().hex[:8]}"
        tries = 0

        def rename() -> None:
            nonlocal tries
            tries += 1
            self._engine.execute(f"RENAME TABLE {Name(self._database, old).sql} TO {Name(self._database, new).sql}")

        try:
            retry(rename, self._engine.retry_seconds, is_transient)
        except EngineError as error:
            if error.kind not in ("UNKNOWN_TABLE", "TABLE_ALREADY_EXISTS"):
                if is_transient(error):
                    self._table = ""
                raise
            if tries == 1:
                return False
            if self.look()[0] != new:  # If it is, a try that got no answer took effect.
                if holder != _FREE and old.split("-")[1] != value:
                    self._table = ""
                    raise WarehouseError("the server did not answer, and another process has taken over") from None
                return False
        self._table, self.value, self._renewed = new if holder == self._me else "", value, time.monotonic()
        return True

    def _renew(self) -> None:
        while not self._closed.wait(self._seconds / 8):
            if self._table and time.monotonic() - self._renewed > self._seconds / 4:
                with suppress(RollhouseError):
                    self.set()


class LeaseLock:
    """A Lease that is used like a `threading.Lock`."""

    def __init__(self, lease: Lease, prepare: Callable[[], None]) -> None:
        self.lease, self._prepare, self._lock = lease, prepare, threading.Lock()
        self._is_mine = False

    def acquire(self, blocking: bool = True) -> bool:
        if not self._lock.acquire(blocking):
            return False
        is_held = False
        try:
            self._prepare()
            is_held = self._is_mine = self.lease.acquire(blocking)
        finally:
            if not is_held:
                self._lock.release()
        return is_held

    @property
    def is_lost(self) -> bool:
        return self._is_mine and not self.lease.is_held

    def release(self) -> None:
        self._is_mine = False
        self.lease.release()
        self._lock.release()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
