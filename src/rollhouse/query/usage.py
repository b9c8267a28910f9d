"""What has been asked of a warehouse: which tables were read, and the shapes of the slow queries.

The texts of queries wait in memory. Only their shapes, which have no literal, are saved to the journal.
"""

import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from rollhouse.errors import RollhouseError
from rollhouse.query.client_sql.shapes import without_numbers
from rollhouse.query.query_shapes import shape_of
from rollhouse.query.rewriting import Rewriter
from rollhouse.sql.quoting import Name
from rollhouse.sql.stream import Reading
from rollhouse.state.records import Mark
from rollhouse.state.values import QueryCost
from rollhouse.targets.target import Target

SLOW_SECONDS = 0.02
_MOST_WAITING, _MOST_SHAPES, _LONGEST = 500, 200, 16 << 10
_SAVE_EVERY, _READ_EVERY = 60, 86400
_FORGOTTEN_AFTER = 30 * 86400


class Usage:
    """Safe to share between threads."""

    def __init__(self, target: Target, rewriter: Rewriter) -> None:
        self._target, self._rewriter, self._lock = target, rewriter, threading.Lock()
        self._tables: set[Name] = set()
        self._slow: dict[str, tuple[Reading, int, float]] = {}
        self._saved = time.monotonic()

    def note_tables(self, tables: Iterable[Name]) -> None:
        with self._lock:
            self._tables.update(tables)

    def note_query(self, reading: Reading, seconds: float) -> None:
        """An object counts as read if the query has its name anywhere."""
        unread = self._target.journal.managed.all() - self._tables
        self.note_tables([each for each in unread if each.table in reading.sql and _has_word(reading.sql, each.table)])
        if seconds >= SLOW_SECONDS and len(reading.sql) <= _LONGEST:
            with self._lock:
                _, count, total = self._slow.get(key := without_numbers(reading.sql), (reading, 0, 0.0))
                if count or len(self._slow) < _MOST_WAITING:
                    self._slow[key] = reading, count + 1, total + seconds

    def save(self, *, only_if_due: bool = False) -> None:
        """What cannot be saved is dropped, as for a user who may only read."""
        with self._lock:
            if only_if_due and time.monotonic() - self._saved < _SAVE_EVERY:
                return
            tables, slow, self._tables, self._slow = self._tables, self._slow, set(), {}
            self._saved = time.monotonic()
        journal = self._target.journal
        with suppress(RollhouseError, OSError):
            if (tables or slow) and journal.exists:
                marks = [*self._read_marks(tables), *self._shape_marks(slow.values())]
                journal.commit(marks) if marks else None

    def _read_marks(self, tables: set[Name]) -> Iterator[Mark]:
        journal, now = self._target.journal, time.time()
        known, objects = journal.last_reads.all(), journal.managed.all()
        yield from (journal.last_reads.set(name, now) for name in tables if now - known.get(name, 0) > _READ_EVERY)
        yield from map(journal.last_reads.remove, known.keys() - objects - tables)
        yield from () if journal.reads_noted_from.get() else [journal.reads_noted_from.set(now)]

    def _shape_marks(self, slow: Iterable[tuple[Reading, int, float]]) -> Iterator[Mark]:
        """Keep the shapes that have cost most, and forget one that has not been asked for a month."""
        records, now = self._target.journal.query_shapes, time.time()
        known = records.all()
        costs = {key: each for key, each in known.items() if now - each.last < _FORGOTTEN_AFTER}
        for reading, count, seconds in slow:
            with suppress(RollhouseError, RecursionError):
                shapes = [*filter(None, map(shape_of, self._rewriter.aggregate_selects(reading)))]
                for key in (each.text for each in shapes):
                    before = costs.get(key, QueryCost(0, 0, now))
                    costs[key] = QueryCost(before.queries + count, before.seconds + seconds / len(shapes), now)
        kept = sorted(costs, key=lambda key: -costs[key].seconds)[:_MOST_SHAPES]
        yield from (records.set(key, costs[key]) for key in kept if costs[key] != known.get(key))
        yield from map(records.remove, known.keys() - {*kept})


def _has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))
