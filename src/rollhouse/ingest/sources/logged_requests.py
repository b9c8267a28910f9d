"""Requests with `wait=false`: they are answered once they are in the log, and the log is committed as a source.

Each commit stores, for its table, the position in the log that it reaches. The requests up to there are removed before
the next batch is taken, so after a crash the position says which of those that are left already count.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from rollhouse.errors import RollhouseError
from rollhouse.ingest.sources.http import KeyReusedError, Request, batch_of
from rollhouse.ingest.sources.reporting import Faults, SourceLogger
from rollhouse.ingest.sources.request_log import RequestLog, lags
from rollhouse.ingest.writer import OvertakenError, Writer
from rollhouse.project.settings import Settings
from rollhouse.retry import waits
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal, renamed_request_key

log = logging.getLogger("rollhouse")

_BETWEEN_COMMITS = 0.1
"""Nobody waits for these commits, so they leave the cores to the requests."""
_LAST_COMMITS = 1.0
"""How long it goes on committing once it is told to stop. The rest waits for the next start."""


class LoggedRequests:
    """One thread appends to the log, with one fsync for all that waited. Each table has a thread that commits."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        writer: Writer,
        journal: Journal,
        faults: Faults,
        present_name: Callable[[Name], Name],
    ) -> None:
        """`present_name` follows a table that has been renamed since a request was logged for it."""
        self._present_name = present_name
        self._path, self._settings, self._writer, self._journal, self._faults = path, settings, writer, journal, faults
        self._log: RequestLog | None = None
        self._lock = threading.Lock()
        self._arrived: SimpleQueue[Request | None] = SimpleQueue()
        self._committers: dict[Name, tuple[threading.Thread, threading.Event]] = {}
        self._closing, self._deadline = threading.Event(), float("inf")
        for other in sorted(set(path.parent.glob("*.db")) - {path}):
            if count := sum(each.events for each in lags(other).values()):
                log.warning(
                    "%d events wait in %s until `run` is started on the target that they were sent to", count, other
                )
        self.follow()
        self._appender = threading.Thread(target=self._append_all, name="rollhouse-log", daemon=True)
        self._appender.start()

    def submit(self, request: Request) -> None:
        """Queue a request for the log. Its `reply` is set once it is there."""
        request.reply.set_running_or_notify_cancel()
        self._arrived.put(request)

    def follow(self) -> None:
        """Take up the requests that another process has left in the log."""
        if self._path.exists():
            for table, lag in self._opened().lags().items():
                if lag.events:
                    self._wake(table)

    def close(self) -> None:
        self._arrived.put(None)
        self._appender.join()
        self._deadline = time.monotonic() + _LAST_COMMITS
        self._closing.set()
        for thread, woken in self._committers.values():
            woken.set()
            thread.join()
        if self._log:
            self._log.close()

    def _opened(self) -> RequestLog:
        with self._lock:
            self._log = self._log or RequestLog(self._path, fsync=self._settings.fsync)
            return self._log

    def _wake(self, table: Name) -> None:
        with self._lock:
            if table not in self._committers:
                thread = threading.Thread(
                    target=self._commit_all, args=[table], name=f"rollhouse-log-{table}", daemon=True
                )
                self._committers[table] = thread, threading.Event()
                thread.start()
            self._committers[table][1].set()

    def _append_all(self) -> None:
        is_open = True
        while is_open:
            taken = [self._arrived.get(), *(self._arrived.get() for _ in range(self._arrived.qsize()))]
            is_open, requests = None not in taken, list(filter(None, taken))
            try:
                refused = self._append(requests) if requests else {}
            except Exception as error:
                refused = dict.fromkeys(requests, error)
            for each in requests:
                if each in refused:
                    each.reply.set_exception(refused[each])
                else:
                    each.reply.set_result({"queued": each.count_records()})

    def _append(self, requests: list[Request]) -> dict[Request, Exception]:
        """Repeats that are not noticed here are dropped by the commit."""
        answered = {}
        with suppress(RollhouseError):
            answered = {
                each: known for each in requests if each.key and (known := self._journal.requests.get(each.key))
            }
        new = [each for each in requests if each.size and each not in answered]
        refused = self._opened().append(new, self._settings.http.max_log_mb << 20)
        for table in {each.table for each in new}:
            self._wake(table)
        return refused | {each: KeyReusedError() for each, known in answered.items() if known["digest"] != each.digest}

    def _commit_all(self, table: Name) -> None:
        woken, logger = self._committers[table][1], SourceLogger(self._faults)
        wait = waits(0.2, 5)
        while time.monotonic() < self._deadline:
            started, is_last = time.monotonic(), self._closing.is_set()
            woken.clear()
            try:
                has_committed = self._commit(table, logger)
            except OvertakenError:  # Another worker shares the log.
                has_committed = True
            except Exception as error:
                logger.fault(table, error)
                if self._closing.wait(next(wait)):
                    return
                continue
            wait = waits(0.2, 5)
            if has_committed:
                self._closing.wait(started + _BETWEEN_COMMITS - time.monotonic())
            elif is_last:
                return
            elif not self._closing.is_set():
                woken.wait()

    def _commit(self, table: Name, logger: SourceLogger) -> bool:
        """Commit one batch. Return False if nothing waits."""
        waiting, journal = self._opened(), self._journal
        place = table, waiting.id
        if before := journal.request_logs.get(place):
            waiting.remove(table, before)
        if not (found := waiting.oldest(table)):
            return False
        fresh, digests, present = [], dict[str, str](), self._present_name(table)
        for each in found[0]:
            if each.key and present != table:
                each.key = renamed_request_key(each.key, {table: present})
            known = journal.requests.get(each.key) if each.key else None
            digest = known["digest"] if known else digests.get(each.key or "")
            if digest is None:
                fresh.append(each)
                digests |= {each.key: each.digest} if each.key else {}
            elif digest != each.digest:  # Two bodies with one key were taken at the same moment. Both were answered.
                fresh.append(replace(each, key=None))
        batch, _ = batch_of(present, found[0][0].layout, fresh, journal)
        marks, expects = [journal.request_logs.set(place, found[1])], journal.request_logs.set(place, before)
        batch = replace(batch, marks=marks, expects=[*batch.expects, expects])
        logger.receipt(batch, self._writer.write(batch))
        waiting.remove(table, found[1])
        return True
