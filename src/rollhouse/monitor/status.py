"""Read the status of a warehouse's sources, views, tables and backfills, and list the problems that they show."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from rollhouse.change.apply import kafka_engine
from rollhouse.errors import RollhouseError, SchemaError
from rollhouse.ingest import dead_letters
from rollhouse.ingest.sources import request_log
from rollhouse.ingest.sources.readers import Sources
from rollhouse.ingest.sources.reporting import Faults
from rollhouse.model.pipeline import Pipeline, declared_name, stores_seen_keys
from rollhouse.monitor.disks import read_disks
from rollhouse.monitor.drift import SchemaFiles
from rollhouse.monitor.graph import Graph
from rollhouse.monitor.problems import problems_in
from rollhouse.monitor.silence import silent_since
from rollhouse.monitor.tables import moment, read_tables
from rollhouse.project.project import Project
from rollhouse.project.schema import EMPTY_SCHEMA, Schema
from rollhouse.query.datasets import Datasets
from rollhouse.reports import (
    BackfillStatus,
    DeadLetterGroup,
    SourceStatus,
    Status,
    StatusProblem,
    ViewStatus,
)
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.state.values import Activity
from rollhouse.targets.target import Target

_FRESH_SECONDS = 1
"""How old a status may be for a caller that accepts a recent one."""
_FAULT_SECONDS = 45
"""A fault that lasts is recorded again within this time, so an older one is over."""


class StatusReader:
    """Reads the status and the graph of what is deployed. Safe to share between threads."""

    def __init__(
        self, target: Target, project: Project, sources: Sources, faults: Faults, datasets: Datasets, requests: Path
    ) -> None:
        """`requests` is the path of the request log."""
        self._requests = requests
        self._target, self._project, self._faults, self._datasets = target, project, faults, datasets
        self._declared_sources = sources.declared
        self._lock = threading.Lock()
        self._last: tuple[float, Status] | None = None
        self._files = SchemaFiles(project)
        self._graph: tuple[Pipeline, Schema | None, Graph] | None = None
        """The last graph, after the pipeline and the schema that it was made from."""
        self.own_checks: dict[str, Callable[[], str | None]] = {}
        """For each kind of problem that only `run` can know of, what returns its text while it lasts."""

    def status(self, *, may_be_recent: bool = False) -> Status:
        """Return the status. With `may_be_recent`, many callers cost the warehouse no more than one."""
        with self._lock:
            if not (may_be_recent and self._last and time.monotonic() - self._last[0] < _FRESH_SECONDS):
                status = self._read()
                found = tuple(self._problems(status))
                status = replace(status, problems=tuple(each.text for each in found), problem_details=found)
                self._last = time.monotonic(), status
            assert self._last
            return self._last[1]

    def sources(self) -> list[SourceStatus]:
        """Return only the sources' part of the status, which reads none of the user's tables."""
        with self._lock:
            pipeline, schema = self._target.deployed(), self._files.read()
        return list(
            self._sources(pipeline, self._project_objects(pipeline, schema), schema, self._dead_letter_groups())
        )

    def graph(self) -> Graph:
        target = self._target
        with self._lock:
            pipeline, schema = target.deployed(), self._files.read()
            if not (self._graph and self._graph[0] is target.pipeline and self._graph[1] is schema):
                definitions = {name: pipeline.definitions[name] for name in self._project_objects(pipeline, schema)}
                ours, database = replace(pipeline, definitions=definitions), self._project.settings.database
                graph = Graph.of(target.engine.parser, ours, database, schema or EMPTY_SCHEMA)
                self._graph = target.pipeline, schema, graph
            return self._graph[2]

    def _project_objects(self, pipeline: Pipeline, schema: Schema | None) -> set[Name]:
        """Return the deployed objects that Rollhouse manages or a file declares."""
        ours = {*self._target.journal.managed.all(), *(schema.pipeline.definitions if schema else ())}
        return {name for name in ours & pipeline.definitions.keys() if not stores_seen_keys(name)}

    def _read(self) -> Status:
        target = self._target
        pipeline, schema = target.deployed(), self._files.read()
        names = self._project_objects(pipeline, schema)
        drift = self._files.describe_drift(pipeline, target.journal.managed.all())
        groups, settings = self._dead_letter_groups(), self._project.settings
        sources = tuple(self._sources(pipeline, names, schema, groups))
        views = tuple(self._views(pipeline, names, groups))
        fed = [(each.name, each.name, each.state) for each in sources]
        fed += [(each.destination, each.name, each.state) for each in views]
        behind = {settings.name(table): f"{feeder} is {state}" for table, feeder, state in fed if state != "on"}
        return Status(
            sources=sources,
            views=views,
            tables=tuple(read_tables(target, pipeline, names, settings.database, behind)),
            backfills=tuple(self._backfills()),
            drift=tuple(drift),
            last_backup=moment((target.journal.last_backup.get() or [0])[0]),
            disks=read_disks(target.engine, self._project.settings.alerts.min_free_disk_mb),
        )

    def _dead_letter_groups(self) -> list[DeadLetterGroup]:
        return dead_letters.groups(self._target.engine, dead_letters.Filter()) if self._target.journal.exists else []

    def _sources(
        self, pipeline: Pipeline, names: set[Name], schema: Schema | None, groups: list[DeadLetterGroup]
    ) -> Iterator[SourceStatus]:
        """Yield each table that no view feeds, or that has been sent events all the same."""
        target, activities = self._target, self._target.journal.activity.all()
        declared = self._declared_sources(schema or EMPTY_SCHEMA)
        fed = {each.destination for each in pipeline.definitions.values()}
        idle = kafka_engine.idle(target, schema) if schema else []
        logged = request_log.lags(self._requests)
        waited_for = {name for name, lag in logged.items() if lag.events}
        settings = self._project.settings
        limits = {settings.name(text): each.max_silence for text, each in settings.sources.items() if each.max_silence}
        for name in sorted(names & pipeline.tables.keys() - (fed - activities.keys() - limits.keys()) | waited_for):
            own = [each for each in declared if each.table == name]
            activity = activities.get(name, Activity())
            fault, since = self._faults.last(name), max(activity.last_commit, time.time() - _FAULT_SECONDS)
            error = fault.message if fault and fault.at > since else None
            partitions = []
            for source in own:
                try:
                    partitions += source.lag()
                except RollhouseError as failure:
                    error = str(failure)
            partitions += [logged[name]] if name in logged else []
            if name not in pipeline.tables:
                error = "requests wait for this table, which is not deployed"
            elif name in idle:
                error = "the engine does not read its topic; `rollhouse apply` starts that"
            is_paused, silence = target.journal.paused_sources.has(name), None
            if name in limits and not is_paused and (last := silent_since(target, settings, name, is_fed=name in fed)):
                silence = round(max(0, time.time() - last), 1)
            letters = [group for group in groups if group.source == str(name)]
            yield SourceStatus(
                name=self._short(name),
                kind=own[0].kind if own else "direct",
                state="paused" if is_paused else "failing" if error else "on",
                error=error,
                rate=round(activity.rate, 2),
                stored=activity.stored,
                rejected=activity.rejected,
                duplicates=activity.duplicates,
                last_commit=moment(activity.last_commit),
                dead_letters=sum(group.count for group in letters),
                partitions=tuple(partitions),
                last_dead_letter=max((group.latest for group in letters), default=None),
                silence_seconds=silence,
                is_silent=silence is not None and silence > limits[name],
                reads="; ".join(each.description for each in own) or None,
            )

    def _views(self, pipeline: Pipeline, names: set[Name], groups: list[DeadLetterGroup]) -> Iterator[ViewStatus]:
        paused = self._target.paused_views()
        failures = {}
        if any(pipeline.definitions[name].kind is Kind.REFRESHABLE for name in names):
            rows = self._target.engine.rows("SELECT database, view, exception FROM system.view_refreshes")
            failures = {Name(database, view): text for database, view, text in rows}
        for name in sorted(names):
            definition = pipeline.definitions[name]
            if definition.kind in (Kind.VIEW, Kind.REFRESHABLE):
                own = (group for group in groups if re.match(rf"the view {re.escape(str(name))} ", group.cause))
                rejected = max(own, key=lambda group: group.latest, default=None)
                yield ViewStatus(
                    name=self._short(declared_name(name)),
                    destination=self._short(definition.destination or name),
                    state="paused" if name in paused else "failing" if failures.get(name) else "on",
                    error=failures.get(name) or (rejected.example if rejected else None),
                )

    def _backfills(self) -> Iterator[BackfillStatus]:
        """Yield the tables of the change that has begun. If nobody holds the change lock, it was interrupted."""
        journal = self._target.journal
        begun = journal.begun_change.get()
        lock = self._target.change_lock
        if is_free := bool(begun) and lock.acquire(blocking=False):
            lock.release()
        for name in (Name.parse(text, "") for text in (begun["tables"] if begun else ())):
            done, total = journal.backfill_rows.get(name, (0, 0))
            yield BackfillStatus(table=self._short(name), done=done, total=total, is_running=not is_free)

    def _problems(self, status: Status) -> Iterator[StatusProblem]:
        replay = self._target.journal.begun_replay.get()
        command = f"replay {self._short(Name.parse(replay.source, ''))}" if replay else "apply"
        yield from problems_in(status, self._project.settings.max_lag_seconds, command)
        begun = self._target.journal.unfinished_erasures.all()
        if begun and (lock := self._target.change_lock).acquire(blocking=False):
            lock.release()
            yield StatusProblem(
                "interrupted_erasure", "", "an erasure was interrupted; run that `rollhouse erase` again"
            )
        for kind, check in list(self.own_checks.items()):
            if text := check():
                yield StatusProblem(kind, "", text)
        try:
            list(self._datasets.all())
        except SchemaError as error:
            yield from () if status.drift else (StatusProblem("dataset", e.file, str(e)) for e in error.problems)

    def _short(self, name: Name) -> str:
        return name.short(self._project.settings.database)
