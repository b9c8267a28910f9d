"""Keep a day of each source's rate, lag, commit time and dead letters, in a file on this machine."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollhouse.errors import RollhouseError, WarehouseError
from rollhouse.ingest.commit_times import Commits, CommitTimes
from rollhouse.project.project import Project
from rollhouse.reports import SourceStatus

log = logging.getLogger("rollhouse")

DAY = 86400
_FORMAT_VERSION = 1
_SAMPLE_SECONDS = 10
_STEPS, _MOST_POINTS = (20, 60, 120, 300), 300
_TABLE = """CREATE TABLE IF NOT EXISTS samples (
    at REAL, source TEXT, seconds REAL, events INTEGER, lag INTEGER, lag_seconds REAL, dead_letters INTEGER,
    commits INTEGER, commit_seconds REAL, slowest_commit REAL, PRIMARY KEY (at, source)
) WITHOUT ROWID"""
_POINTS_SQL = """SELECT source, CAST(at / :step AS INTEGER) * :step AS start, sum(events) / sum(seconds), max(lag),
    max(lag_seconds), sum(commit_seconds) / sum(commits), nullif(max(slowest_commit), 0), max(dead_letters)
FROM samples WHERE at >= :since GROUP BY source, start ORDER BY source, start"""


@dataclass(frozen=True)
class Point:
    """One source in one step of time. A step in which `run` did not run has none."""

    start: int
    rate: float
    lag: int | None
    """The most, as for `lag_seconds` and `dead_letters`."""
    lag_seconds: float | None
    commit_seconds: float | None
    """The mean. It includes the wait for other batches."""
    slowest_commit_seconds: float | None
    dead_letters: int


class History:
    """Safe to share between threads."""

    def __init__(
        self, path: Path, project: Project, sources: Callable[[], list[SourceStatus]], commit_times: CommitTimes
    ) -> None:
        self._path, self._project, self._sources, self._commit_times = path, project, sources, commit_times
        self._last: tuple[float, dict[str, int]] | None = None
        """When the last sample was taken, and each source's events until then."""

    def record(self, stop: threading.Event) -> None:
        """Take a sample every few seconds until `stop`. The first ones come sooner, so that charts start at once."""
        pause, has_failed = 1, False
        while not stop.wait(pause):
            pause = min(pause * 2, _SAMPLE_SECONDS)
            try:
                self._sample()
            except Exception as error:
                if not has_failed:
                    log.warning("cannot note the history: %s", error, exc_info=not isinstance(error, RollhouseError))
                self._last, has_failed = None, True
            else:
                has_failed = False

    def read(self, seconds: int) -> tuple[int, dict[str, list[Point]]]:
        """Return the length of a step, and each source's points in the last `seconds`."""
        now, found = time.time(), dict[str, list[Point]]()
        with self._opened() as file:
            [first] = file.execute("SELECT min(at) FROM samples WHERE at >= ?", [now - seconds]).fetchone()
            step = next(each for each in _STEPS if now - (first or now) <= each * _MOST_POINTS)
            for source, *point in file.execute(_POINTS_SQL, {"step": step, "since": now - seconds}):
                found.setdefault(source, []).append(Point(*point))
        return step, found

    def _sample(self) -> None:
        sources, commits, now = self._sources(), self._commit_times.take(), time.time()
        totals = {each.name: each.stored + each.rejected + each.duplicates for each in sources}
        last, self._last = self._last, (now, totals)
        if not last or now <= last[0]:
            return
        rows = [
            (
                *(now, each.name, now - last[0], totals[each.name] - last[1][each.name]),
                *(each.lag, each.lag_seconds, each.dead_letters),
                *commits.get(self._project.settings.name(each.name), Commits()),
            )
            for each in sources
            if totals[each.name] >= last[1].get(each.name, float("inf"))  # Its count is new, or has begun again.
        ]
        with self._opened() as file, file:
            file.executemany(f"INSERT OR REPLACE INTO samples VALUES ({', '.join('?' * 10)})", rows)
            file.execute("DELETE FROM samples WHERE at < ?", [now - DAY])

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path)) as file:
                [version] = file.execute("PRAGMA user_version").fetchone()
                if version > _FORMAT_VERSION:
                    raise WarehouseError(f"{self._path} has format version {version}; upgrade Rollhouse")
                if not version:
                    file.executescript(f"{_TABLE}; PRAGMA user_version = {_FORMAT_VERSION}")
                yield file
        except (sqlite3.Error, OSError) as error:
            raise WarehouseError(f"cannot use {self._path}, which holds only the charts: {error}") from None
