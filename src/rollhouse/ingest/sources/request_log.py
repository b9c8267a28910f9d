"""The log on disk in which requests with `wait=false` wait for their commit: one SQLite file for each target."""

import base64
import json
import sqlite3
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from rollhouse.errors import WarehouseError
from rollhouse.fsync import sync
from rollhouse.ingest.batch import BATCH_BYTES, Layout
from rollhouse.ingest.formats.base import Chunk
from rollhouse.ingest.sources.http import KeyReusedError, Request
from rollhouse.project.settings import TargetSettings
from rollhouse.reports import PartitionLag
from rollhouse.sql.places import Places
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import FORMAT_VERSION, refuse_newer
from rollhouse.state.values import LogPosition

_MOST_REQUESTS = 5000
"""In one batch."""
_INSERT = "INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_TABLES = """
    CREATE TABLE IF NOT EXISTS log (id TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS requests (
        id INTEGER PRIMARY KEY AUTOINCREMENT, db TEXT, name TEXT, layout TEXT, key TEXT, digest TEXT, received REAL,
        messages INTEGER, chunks TEXT, data BLOB
    );
    CREATE INDEX IF NOT EXISTS by_table ON requests (db, name);
    CREATE INDEX IF NOT EXISTS by_key ON requests (key) WHERE key IS NOT NULL;
    CREATE TABLE IF NOT EXISTS totals (db TEXT, name TEXT, messages INTEGER, bytes INTEGER, PRIMARY KEY (db, name));
    CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON requests BEGIN
        INSERT INTO totals VALUES (new.db, new.name, new.messages, length(new.data))
        ON CONFLICT (db, name) DO UPDATE SET messages = messages + new.messages, bytes = bytes + length(new.data);
    END;
    CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON requests BEGIN
        UPDATE totals SET messages = messages - old.messages, bytes = bytes - length(old.data)
        WHERE db = old.db AND name = old.name;
    END;
"""


class LogFullError(WarehouseError):
    """As much waits for a table as may."""


class StoredRequest(NamedTuple):
    """A row of the log without its number, as a backup holds it."""

    db: str
    name: str
    layout: str
    key: str | None
    digest: str
    received: float
    messages: int
    chunks: str
    data: str
    """In Base64."""


Positions = Mapping[tuple[Name, str], LogPosition]
"""The journal's `request_logs`."""


def log_path(project: Path, target: TargetSettings | None) -> Path:
    """The name has a server's address and database, so that no request reaches another warehouse."""
    place = quote(target.server, safe="") if target else "embedded"
    place += Places.of(target.database).suffix if target and target.database else ""
    return project / ".rollhouse" / "requests" / f"{place}.db"


def lags(path: Path) -> dict[Name, PartitionLag]:
    """Return how many messages wait in the log at `path` for each table that has had one."""
    if not path.exists():
        return {}
    with closing(RequestLog(path, fsync=True)) as log:
        return log.lags()


def scrub(path: Path) -> None:
    """Leave no byte of the requests that have been removed in the files of the log at `path`."""
    if path.exists():
        with closing(RequestLog(path, fsync=True)) as log:
            log.scrub()


class RequestLog:
    """Safe to share between threads, and between the processes of one machine."""

    def __init__(self, path: Path, *, fsync: bool) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            path.parent.parent.mkdir(mode=0o700, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False, isolation_level="IMMEDIATE")
        except (OSError, sqlite3.Error) as error:
            raise WarehouseError(f"cannot open {path}: {error}") from None
        with self._use() as db:
            refuse_newer(path, version := db.execute("PRAGMA user_version").fetchone()[0])
            db.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
            if not version:
                db.executescript(f"""
                    PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {_TABLES}
                    INSERT INTO log SELECT '{uuid.uuid4().hex}' WHERE NOT EXISTS (SELECT * FROM log);
                    PRAGMA user_version = {FORMAT_VERSION}; COMMIT;
                """)
                if fsync:
                    sync([path.parent.parent, path.parent.parent.parent])
            self.id: str = db.execute("SELECT id FROM log").fetchone()[0]
            """It tells this log from an earlier one at the same path, whose requests had the same numbers."""

    def close(self) -> None:
        self._db.close()

    def append(self, requests: Sequence[Request], most_bytes: int) -> dict[Request, Exception]:
        """Store `requests` durably, except repeats of those that wait. Return why each that is refused is so."""
        refused: dict[Request, Exception] = {}
        rows, now = [], time.time()
        with self._use() as db:
            used = {Name(*name): size for *name, size in db.execute("SELECT db, name, bytes FROM totals")}
            digests: dict[str | None, str] = {}
            for each in requests:
                found = each.key and db.execute("SELECT digest FROM requests WHERE key = ?", [each.key]).fetchone()
                if digest := found[0] if found else digests.get(each.key):
                    refused |= {} if digest == each.digest else {each: KeyReusedError()}
                    continue
                chunks, data = _encoded(each.chunks)
                if (size := used.get(each.table, 0)) and size + len(data) > most_bytes:
                    refused[each] = LogFullError(f"the log for {each.table} is full; send this again later")
                    continue
                used[each.table], digests[each.key] = size + len(data), each.digest
                rows.append((*each.table, each.layout.text, each.key, each.digest, now, each.size, chunks, data))
            db.executemany(_INSERT, rows)
        return refused

    def oldest(self, table: Name) -> tuple[list[Request], LogPosition] | None:
        """Return a batch of the oldest request for `table` and those of its layout, and the position after them."""
        requests, size = [], 0
        with self._use() as db:
            where = "FROM requests WHERE db = ?1 AND name = ?2"
            with closing(
                db.execute(
                    f"SELECT id, received, layout, key, digest, chunks, data {where} "
                    f"AND layout = (SELECT layout {where} ORDER BY id LIMIT 1) ORDER BY id LIMIT {_MOST_REQUESTS}",
                    table,
                )
            ) as cursor:
                for id, received, layout, key, digest, chunks, data in cursor:
                    requests.append(Request(table, _decoded(Layout.of(layout), chunks, data), key, digest))
                    position, size = LogPosition(layout, id, received), size + len(data)
                    if size >= BATCH_BYTES:
                        break
        return (requests, position) if requests else None

    def remove(self, table: Name, position: LogPosition) -> None:
        """Durably remove the requests that a commit up to `position` has stored."""
        with self._use() as db:
            if _has_request_at(db, position):
                chosen = "db = ? AND name = ? AND layout = ? AND id <= ?"
                db.execute(f"DELETE FROM requests WHERE {chosen}", (*table, position.layout, position.number))

    @contextmanager
    def frozen(self) -> Iterator[Callable[[Positions], Iterator[StoredRequest]]]:
        """Keep seeing the log as it is now. Yield a function that lists the requests which are past some positions."""
        with self._use() as db:
            db.execute("BEGIN")
            db.execute("SELECT id FROM log").fetchall()

            def waiting(positions: Positions) -> Iterator[StoredRequest]:
                committed = {
                    (*table, at.layout): at.number
                    for (table, id), at in positions.items()
                    if id == self.id and _has_request_at(db, at)
                }
                return (each for number, each in _stored(db) if number > committed.get(each[:3], 0))

            yield waiting

    def add_missing(self, requests: Iterable[StoredRequest]) -> None:
        """Durably store those of a backup's requests that do not wait here already."""
        with self._use() as db:
            db.execute("BEGIN IMMEDIATE")
            present = Counter(each for _, each in _stored(db))
            for each in requests:
                if present[each]:
                    present[each] -= 1
                else:
                    db.execute(_INSERT, (*each[:-1], base64.b64decode(each.data)))

    def remove_received_at(self, times: Iterable[float]) -> None:
        with self._use() as db:
            found, chosen = db.execute("SELECT id, received FROM requests").fetchall(), set(times)
            db.executemany("DELETE FROM requests WHERE id = ?", ([id] for id, at in found if at in chosen))

    def lags(self) -> dict[Name, PartitionLag]:
        oldest = "SELECT received FROM requests WHERE db = totals.db AND name = totals.name ORDER BY id LIMIT 1"
        with self._use() as db:
            rows = db.execute(f"SELECT db, name, messages, ({oldest}) FROM totals").fetchall()
        return {
            Name(database, name): PartitionLag(
                topic="wait=false", partition=0, events=count, seconds=max(0.0, time.time() - at) if at else 0.0
            )
            for database, name, count, at in rows
        }

    def scrub(self) -> None:
        with self._use() as db:
            db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def _use(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except (sqlite3.Error, OSError) as error:
            raise WarehouseError(f"cannot use {self._path}: {error}") from None


def _has_request_at(db: sqlite3.Connection, position: LogPosition) -> bool:
    return bool(db.execute("SELECT 1 FROM requests WHERE id = ? AND received = ?", position[1:]).fetchone())


def _stored(db: sqlite3.Connection) -> Iterator[tuple[int, StoredRequest]]:
    for number, *fields, data in db.execute("SELECT * FROM requests ORDER BY id"):
        yield number, StoredRequest._make([*fields, base64.b64encode(data).decode()])


def _encoded(chunks: Sequence[Chunk]) -> tuple[str, bytes]:
    """Return JSON with each chunk's place in the body and the length of each message, and all messages joined."""
    messages = [list(chunk.messages) for chunk in chunks]
    described = [
        [chunk.first_line, chunk.starts, chunk.unit, list(map(len, own))]
        for chunk, own in zip(chunks, messages, strict=True)
    ]
    return json.dumps(described), b"".join(map(b"".join, messages))


def _decoded(layout: Layout, described: str, data: bytes) -> list[Chunk]:
    chunks, start = [], 0
    for first_line, starts, unit, lengths in json.loads(described):
        ends = list(accumulate(lengths, initial=start))
        chunks.append(Chunk(layout, [data[a:b] for a, b in pairwise(ends)], first_line, starts, unit))
        start = ends[-1]
    return chunks
