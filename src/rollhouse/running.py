"""The `Warehouse` of `rollhouse run`, which this process owns and keeps going. HTTP calls nothing else."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from rollhouse.errors import Problem, RollhouseError, SchemaError, SettingsError
from rollhouse.ingest import dead_letters
from rollhouse.ingest.dead_letters import Filter
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats.base import Chunk, Format
from rollhouse.ingest.sources import dead_letter_retry, http, inserts
from rollhouse.ingest.sources.logged_requests import LoggedRequests
from rollhouse.model.fronts import table_for_inserts
from rollhouse.model.pipeline import is_internal
from rollhouse.monitor import masks, samples
from rollhouse.monitor.alerts.alerter import Alerter
from rollhouse.monitor.alerts.lifecycle import Alert
from rollhouse.monitor.alerts.store import InJournal
from rollhouse.monitor.alerts.webhook import address_of
from rollhouse.monitor.graph import Graph
from rollhouse.monitor.history import History
from rollhouse.monitor.scheduled_verify import verify_on_schedule
from rollhouse.project.settings import FILE, Settings
from rollhouse.query.client_sql.statements import ClientSql, Query
from rollhouse.query.preview import Preview, preview
from rollhouse.query.request import Request
from rollhouse.query.scope import Caller, writable_rows
from rollhouse.query.selects import Output
from rollhouse.reports import DatasetInfo, DeadLetter, LoadReport, Status
from rollhouse.result import Answer
from rollhouse.sql.faults import is_fatal
from rollhouse.sql.insert import Insert
from rollhouse.sql.quoting import Name
from rollhouse.warehouse import Warehouse

log = logging.getLogger("rollhouse")

_UNPACKED = 16
"""The rows of an INSERT may take this many times `http.max_body_mb` once they are read."""
_PASSING_FAILURES = 3
"""Housekeeping has to fail this many times in a row before it is reported."""


class RunningWarehouse(Warehouse):
    """Adds what a server needs: answers limited to a token's `Caller`, and commits that requests share.

    Calls go straight to the owner, which `keep_house` refreshes.
    """

    def __init__(self, project: Path, stop: threading.Event) -> None:
        super().__init__(project)
        self._stop = stop
        self._requests: http.Requests | None = None
        self._logged: LoggedRequests | None = None
        self._settings_saved = self._keys_forgotten = 0.0
        self._housekeeping_failure: str | None = None

    def take_over(self) -> bool:
        """Wait until this process owns the warehouse. Return False if it is told to stop first."""
        if owner := self._access.wait_to_own(self._stop):
            self._owner = owner
            owner.refresh()
        return owner is not None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Read the sources, take requests, verify and alert. At the end, all that was received is committed."""
        owner = self._owner
        alerter = Alerter(owner.target, owner.project, owner.status_reader.status, self._has_masks)
        self.add_check("housekeeping", lambda: self._housekeeping_failure)
        self.add_check("webhook", lambda: alerter.failure)
        with ExitStack() as stack:
            owner.project.plugin.maintain(self.settings)
            owner.sources.start()
            stack.callback(owner.sources.stop)
            self._requests = stack.enter_context(
                closing(http.Requests(owner.writer, owner.target.journal, owner.faults))
            )
            parts = owner.request_log, self.settings, owner.writer, owner.target.journal, owner.faults
            self._logged = stack.enter_context(closing(LoggedRequests(*parts, self._present_name)))
            verify: Callable[[threading.Event], None] = partial(verify_on_schedule, owner.target, owner.project)
            for name, work in {"verify": verify, "alerts": alerter.watch, "history": self.history.record}.items():
                thread = threading.Thread(target=work, args=[self._stop], name=f"rollhouse-{name}")
                thread.start()
                stack.callback(thread.join)
            stack.callback(self._stop.set)
            yield

    def add_check(self, kind: str, check: Callable[[], str | None]) -> None:
        """Have the status show a problem of this kind whenever `check` returns its text."""
        self._owner.status_reader.own_checks[kind] = check

    def keep_house(self, is_serving: Callable[[], bool]) -> None:
        """Do the housekeeping each second until stopped. A lasting failure is logged each minute, and in `status`."""
        failures = 0
        while is_serving() and not self._stop.wait(1):
            try:
                self._reload_settings()
                self._owner.maintain()
                self._maintain_requests()
            except Exception as error:
                if is_fatal(error):
                    log.critical("the embedded engine has crashed; start `rollhouse run` again, and nothing is lost")
                    os._exit(2)  # An orderly stop would wait for commits that cannot be made.
                failures += 1
                if failures % 60 == _PASSING_FAILURES:
                    unexpected = None if isinstance(error, RollhouseError) else error
                    log.error("housekeeping keeps failing, and is tried again: %s", error, exc_info=unexpected)
                    self._housekeeping_failure = f"housekeeping keeps failing: {error}"
            else:
                failures, self._housekeeping_failure = 0, None

    def hurry(self) -> None:
        """Have slow work give up soon, because the process is about to end."""
        self._owner.writer.hurry()

    @property
    def settings(self) -> Settings:
        return self._owner.project.settings

    # Taking events

    def matcher(self, table: Name) -> Matcher:
        """Return what matches fields to the columns of `table`. Raises InputError if it takes no events."""
        return self._owner.writer.matcher(table)

    def known_matcher(self, table: Name) -> Matcher | None:
        """Return what `matcher` would, if that is known without asking the engine."""
        return self._owner.writer.known_matcher(table)

    def split_body(self, matcher: Matcher, format: Format, body: bytes, encoding: str | None) -> list[Chunk]:
        return http.split_body(self._owner.target.engine.local, matcher, format, body, encoding)

    def table_for_inserts(self, name: Name) -> Name:
        return table_for_inserts(self._owner.target.pipeline, self._present_name(name))

    def _present_name(self, name: Name) -> Name:
        return self._owner.project.present_name(name, self._owner.target.pipeline)

    def writable_rows(self, table: Name, caller: Caller) -> str:
        """Return the condition that the caller's rows have to meet. Empty if there is none."""
        return writable_rows(self._owner.target.pipeline, self._owner.datasets.scopes(), table, caller)

    def submit(self, request: http.Request, *, wait: bool) -> None:
        """Queue a request. Its `reply` is set after its commit, or without `wait` once it is in the log."""
        assert self._requests and self._logged
        (self._requests if wait else self._logged).submit(request)

    # ClickHouse's clients

    @property
    def client_sql(self) -> ClientSql:
        return self._owner.client_sql

    def stream(self, query: Query) -> Output:
        """Start a query that `client_sql` has allowed."""
        return self._owner.selects.start(query.reading, use_rollups=query.use_rollups)

    def split_insert(self, insert: Insert) -> list[Chunk]:
        owner, most_bytes = self._owner, _UNPACKED * self.settings.http.max_body_mb << 20
        table = owner.target.pipeline.table(insert.table)
        return inserts.split(owner.writer, owner.target.engine.local, owner.allowlist, table, insert, most_bytes)

    def preview(self, query: str) -> Preview:
        return preview(self.client_sql, self._owner.selects, query, self.settings.database)

    # Datasets

    def datasets_for(self, caller: Caller) -> list[DatasetInfo]:
        return self._owner.datasets.describe_all(caller)

    def dataset_mistakes(self) -> dict[str, tuple[Problem, ...]]:
        return self._owner.datasets.mistakes()

    def dataset_for(self, caller: Caller, name: str) -> DatasetInfo:
        return self._owner.datasets.describe(name, caller)

    def query_for(self, caller: Caller, dataset: str, request: Request) -> Answer:
        return self._owner.datasets.answer(dataset, request, caller)

    # Monitoring

    def recent_status(self) -> Status:
        """Return a status that is at most a second old, so that many callers cost no more than one."""
        return self._owner.status_reader.status(may_be_recent=True)

    def deployed_graph(self) -> Graph:
        return self._owner.status_reader.graph()

    @cached_property
    def history(self) -> History:
        owner = self._owner
        path = owner.request_log.parents[1] / "history" / owner.request_log.name
        return History(path, owner.project, owner.status_reader.sources, owner.writer.commit_times)

    def alerts(self) -> list[Alert] | None:
        """Return the problems that the webhook is told of, or None if there is no webhook."""
        return [*InJournal(self._owner.target).all().values()] if address_of(self.settings.alerts) else None

    def masked_columns(self, caller: Caller) -> masks.Columns:
        """Return the columns whose values the caller may not see."""
        owner = self._owner
        if caller.may_unmask:
            return set()
        return masks.with_related_columns(owner.target.deployed(), owner.datasets.masked_columns())

    def visibility(self, caller: Caller) -> masks.Visibility:
        """Return whose events the caller may see, and so whose errors. That needs `admin`."""
        try:
            masked = self.masked_columns(caller)
        except SchemaError:  # The file that cannot be read may have a mask.
            masked = None
        if masked is None or caller.needs_claims:
            return masks.Visibility(self.settings.database, frozenset())
        visible = masks.without_masked_values(self._owner.target.deployed(), masked) if masked else None
        return masks.Visibility(self.settings.database, visible)

    def has_table(self, name: Name) -> bool:
        """Tell whether the user has a table, view or dictionary of this name."""
        return not is_internal(name) and name in self._owner.target.pipeline.definitions

    def sample(self, table: Name, masked: masks.Columns) -> tuple[list[str], list[list[str | None]]]:
        """Return the columns of `table`, and a few rows as text."""
        return samples.sample(self._owner.target, table, masked)

    # Dead letters

    def count_letters(self, chosen: Filter) -> tuple[int, int]:
        """Return the number of the chosen dead letters, and their greatest id."""
        target = self._owner.target
        return dead_letters.count(target.engine, chosen) if target.journal.exists else (0, 0)

    def newest_letters(self, chosen: Filter, limit: int, offset: int, most_bytes: int) -> list[DeadLetter]:
        target, settings = self._owner.target, self.settings
        found = dead_letters.newest(target.engine, chosen, limit, offset, most_bytes) if target.journal.exists else []
        return [replace(each, source=settings.name(each.source).short(settings.database)) for each in found]

    def retry_letters(self, chosen: Filter) -> LoadReport:
        return dead_letter_retry.retry(self._owner.writer, self._owner.target, chosen)

    def purge_letters(self, chosen: Filter) -> int:
        return dead_letters.purge(self._owner.target, chosen)

    def _has_masks(self) -> bool:
        return self.visibility(Caller()).objects is not None

    def _maintain_requests(self) -> None:
        assert self._logged
        self._logged.follow()
        journal = self._owner.target.journal
        if time.time() - self._keys_forgotten > 600 and journal.exists:
            journal.requests.forget(older_than=http.KEY_LIFETIME)
            self._keys_forgotten = time.time()

    def _reload_settings(self) -> None:
        """Read `rollhouse.toml` again once a change is a second old, since an editor empties it before writing."""
        path = self._owner.project.folder / FILE
        if path.exists() and self._settings_saved != (saved := path.stat().st_mtime) < time.time() - 1:
            try:
                self._owner.refresh()
            except SettingsError as error:
                log.error("the settings stay as they were: %s", error)
            self._settings_saved = saved  # After any other error, such as a server that is down, it is read again.
