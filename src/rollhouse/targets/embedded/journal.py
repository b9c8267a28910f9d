"""The journal of an embedded warehouse: one SQLite file."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rollhouse.errors import WarehouseError
from rollhouse.state.journal import FORMAT_VERSION, Journal, refuse_newer
from rollhouse.state.records import Mark


class FileJournal(Journal):
    def __init__(self, path: Path, *, fsync: bool) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._path = path
        self._db = sqlite3.connect(path, check_same_thread=False)
        with self._use() as db:
            refuse_newer(path.parent, db.execute("PRAGMA user_version").fetchone()[0])
            db.executescript(f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = {"FULL" if fsync else "NORMAL"};
                CREATE TABLE IF NOT EXISTS marks (
                    kind TEXT, key TEXT, value TEXT NOT NULL, written REAL NOT NULL, PRIMARY KEY (kind, key)
                ) WITHOUT ROWID;
                CREATE INDEX IF NOT EXISTS marks_by_age ON marks (kind, written);
                PRAGMA user_version = {FORMAT_VERSION};
            """)

    def close(self) -> None:
        self._db.close()

    def read(self, kind: str, key: str) -> Any:
        with self._use() as db:
            row = db.execute("SELECT value FROM marks WHERE kind = ? AND key = ?", (kind, key)).fetchone()
        return json.loads(row[0]) if row else None

    def read_all(self, kind: str) -> dict[str, Any]:
        with self._use() as db:
            rows = db.execute("SELECT key, value FROM marks WHERE kind = ?", (kind,)).fetchall()
        return {key: json.loads(value) for key, value in rows}

    @contextmanager
    def frozen(self) -> Iterator[Iterable[Mark]]:
        """A statement that has begun keeps its view of the file, so this one has a connection of its own."""
        with closing(sqlite3.connect(self._path)) as db:
            rows = db.execute("SELECT kind, key, value FROM marks")
            yield (Mark(kind, key, json.loads(value)) for kind, key, value in rows)

    def commit(self, marks: Iterable[Mark]) -> None:
        with self._use() as db:
            for kind, key, value in marks:
                if value is None:
                    db.execute("DELETE FROM marks WHERE kind = ? AND key = ?", (kind, key))
                else:
                    db.execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", (kind, key, json.dumps(value), time.time()))

    def forget(self, kind: str, *, older_than: float) -> None:
        with self._use() as db:
            db.execute("DELETE FROM marks WHERE kind = ? AND written < ?", (kind, time.time() - older_than))

    @contextmanager
    def _use(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise WarehouseError(f"cannot use {self._path}: {error}") from None
