"""How long the commits of this process take."""

import threading
from typing import NamedTuple

from rollhouse.sql.quoting import Name


class Commits(NamedTuple):
    number: int = 0
    seconds: float = 0
    slowest: float = 0


class CommitTimes:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_table: dict[Name, Commits] = {}

    def note(self, table: Name, seconds: float) -> None:
        with self._lock:
            before = self._by_table.get(table, Commits())
            self._by_table[table] = Commits(before.number + 1, before.seconds + seconds, max(before.slowest, seconds))

    def take(self) -> dict[Name, Commits]:
        """Return the commits since the last call."""
        with self._lock:
            found, self._by_table = self._by_table, {}
        return found
