"""Answer requests for a project's datasets, following changes to their files and to the warehouse."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time
from functools import lru_cache
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from rollhouse import result
from rollhouse.check.scopes import Scope as ScopeToCheck
from rollhouse.errors import EngineError, ForbiddenError, InputError, SchemaError, UnanswerableError
from rollhouse.model.pipeline import Pipeline
from rollhouse.project.project import Project
from rollhouse.query.dataset import Dataset, Field, bind, declared_scope
from rollhouse.query.declaration import Scope, dataset_files, find_file, read_declaration
from rollhouse.query.plugin import QueryPlugin
from rollhouse.query.request import Request
from rollhouse.query.routing.build_sql import FAR_BUCKET, sql_for_route
from rollhouse.query.routing.candidates import Candidates, TableStates
from rollhouse.query.routing.from_request import resolve_request
from rollhouse.query.routing.router import Route, Router, valid_until
from rollhouse.query.scope import Caller
from rollhouse.query.time_axis import datetime_of
from rollhouse.query.with_fill import fill_buckets
from rollhouse.reports import DatasetInfo
from rollhouse.result import Answer, Explanation, Read
from rollhouse.sql.expr import columns_of
from rollhouse.sql.quoting import Name
from rollhouse.sql.types import Type
from rollhouse.targets.target import Target
from rollhouse.verify.stale import stale_tables
from rollhouse.verify.view_chains import stored_chains

log = logging.getLogger("rollhouse")

_MOST_ROUTES = 1000


class Datasets:
    """All of a project's datasets. Safe to share between threads. An edited file applies from the next request."""

    def __init__(self, target: Target, project: Project, plugin: QueryPlugin) -> None:
        self._target = target
        self._project = project
        self._plugin = plugin
        self._bound = lru_cache(maxsize=256)(self._bind)
        self._routes: dict[tuple[object, ...], tuple[Route, str, dict[str, str]]] = {}
        self._cached_candidates = lru_cache(maxsize=256)(self._find_candidates)

    def all(self) -> Iterator[Dataset]:
        return map(self.named, dataset_files(self._project.folder))

    def scopes(self) -> Iterator[Dataset]:
        """Yield what limits a token's writes: each dataset with a scope, and one for each scope of the plug-in."""
        for name, path in dataset_files(self._project.folder).items():
            if read_declaration(path).scope != Scope():
                yield self.named(name)
        for each in self._plugin.write_scopes(self._project.settings):
            if table := self._target.pipeline.tables.get(each.table):
                scope = {claim: Field(expr, Type("String")) for claim, expr in each.claims.items()}
                yield Dataset(each.name, table, None, frozenset(), scope, {}, {})

    def declared_scopes(self, pipeline: Pipeline) -> Iterator[ScopeToCheck]:
        """Yield the scopes in the datasets' files, over a `pipeline` that need not be deployed."""
        for name, path in dataset_files(self._project.folder).items():
            with suppress(SchemaError, InputError):  # The rule `invalid-dataset` reports it.
                declared = read_declaration(path)
                table = self._project.settings.name(declared.table)
                for claim, expr in declared_scope(self._target.engine, pipeline, table, declared).items():
                    yield ScopeToCheck(name, claim, table, expr)

    def masked_columns(self) -> set[tuple[Name, str]]:
        """Return the columns that a masked dimension reads, and those that the plug-in marks as sensitive."""
        masked = ((each.table.name, field) for each in self.all() for field in each.dimensions.values() if field.mask)
        found = {(table, column) for table, field in masked for column in columns_of(field.expr)}
        return found | self._plugin.sensitive_columns(self._project.settings, self._target.pipeline)

    def named(self, name: str) -> Dataset:
        path = find_file(self._project.folder, name)
        return self._bound(self._target.pipeline, _Same(self._project.settings), path, _Same(read_declaration(path)))

    def candidates(self, dataset: Dataset) -> Candidates:
        """Return the tables that might answer for `dataset`, as the journal has them now."""
        journal = self._target.journal
        paused, had_a_ttl = frozenset(journal.paused_views.all()), frozenset(journal.former_ttls.all())
        direct, leftover = journal.written_directly.all(), journal.leftover_rows.all()
        pipeline = self._target.pipeline
        # A stale table that cannot be repaired has a gap from the start.
        causes = {
            n: each
            for n, each in stale_tables(journal, pipeline).items()
            if stored_chains(pipeline, n) or not each.span
        }
        stale = frozenset((name, each.reason) for name, each in causes.items())
        outliving = frozenset(pipeline.below(name for name, each in causes.items() if not each.had_every_row))
        unsettled = frozenset((name, tuple(spans)) for name, spans in journal.gaps.all().items())
        return self._cached_candidates(
            dataset, TableStates(paused, direct, leftover, had_a_ttl, stale, outliving, unsettled)
        )

    def describe(self, name: str, caller: Caller) -> DatasetInfo:
        dataset = self.named(name)
        caller.within(dataset)
        return DatasetInfo(
            name=name,
            has_time=dataset.time is not None,
            scope=tuple(dataset.scope),
            measures={name: each.type.bare.sql for name, each in dataset.measures.items()},
            dimensions={name: each.type.bare.sql for name, each in dataset.dimensions.items()},
            masked=tuple(name for name, each in dataset.dimensions.items() if each.mask and not caller.may_unmask),
        )

    def describe_all(self, caller: Caller) -> list[DatasetInfo]:
        """Describe the datasets that `caller` may query."""
        found = []
        for name in dataset_files(self._project.folder):
            try:
                found.append(self.describe(name, caller))
            except ForbiddenError:
                continue
            except SchemaError as error:
                log.warning("the dataset %s is left out: %s", name, error)
        return found

    def answer(self, name: str, request: Request, caller: Caller) -> Answer:
        target, settings = self._target, self._project.settings
        if (request.limit or 0) > settings.queries.max_rows:
            raise InputError(f"limit is at most {settings.queries.max_rows:,}")
        while True:
            # A route holds only for the tables that it was made from, and `apply` may swap them meanwhile.
            pipeline = target.pipeline
            try:
                answer = self._answer(self.named(name), request, caller)
            except EngineError:
                if target.pipeline is pipeline:
                    raise
            else:
                if target.pipeline is pipeline:
                    return answer

    def _route(
        self, dataset: Dataset, request: Request, caller: Caller, most: int
    ) -> tuple[Route, str, dict[str, str]]:
        """Return the route, its SQL and its parameters. Dashboards repeat requests, so these are cached while valid."""
        target, settings, candidates = self._target, self._project.settings, self.candidates(dataset)
        until = valid_until(settings.queries.max_seconds)
        key = candidates, until, most, repr((vars(request), caller))
        if found := self._routes.get(key):
            return found
        route = Router(
            target.engine, target.journal, candidates, resolve_request(target.engine, dataset, request, caller), until
        ).route()
        found = route, *sql_for_route(self._target.engine, route, most + 1)
        if len(self._routes) >= _MOST_ROUTES:
            self._routes = {}
        if not route.gaps and len(key[-1]) < 10_000:  # Whether a gap is empty depends on the rows.
            self._routes[key] = found
        return found

    def _answer(self, dataset: Dataset, request: Request, caller: Caller) -> Answer:
        limits = self._project.settings.queries
        most = limits.max_rows if request.limit is None or request.fill else request.limit
        route, sql, parameters = self._route(dataset, request, caller, most)
        query = route.query
        rows = self._run(sql, parameters).rows
        if request.fill and len(rows) <= most:
            rows = fill_buckets(query, rows, self._run, most)
        if len(rows) > limits.max_rows and (request.limit is None or request.fill):
            raise UnanswerableError(f"the answer has more than {limits.max_rows:,} rows; narrow it, or give a limit")
        width, kept = len(query.columns), rows[: request.limit]
        if request.grain:
            kept = [(_local(row[0], query.zone), *row[1:]) for row in kept]
        return Answer(
            tuple(query.columns),
            [row[:width] for row in kept],
            read=self._reads(route),
            truncated=len(kept) < len(rows),
            explanation=Explanation(sql=sql, parameters=dict(parameters), tables=self._verdicts(route))
            if request.explain
            else None,
        )

    def _run(self, sql: str, parameters: dict[str, str]) -> result.Result:
        limits = self._project.settings.queries
        settings = {**limits.settings, "max_execution_time": limits.max_seconds, **result.SETTINGS}
        try:
            return result.read_result(self._target.engine.output(sql, result.FORMAT, parameters, settings))
        except EngineError as error:
            if error.kind == "FUNCTION_THROW_IF_VALUE_IS_NON_ZERO" and str(error).startswith(FAR_BUCKET):
                raise UnanswerableError(FAR_BUCKET) from None
            raise

    def _reads(self, route: Route) -> tuple[Read, ...]:
        database, zone = self._project.settings.database, route.query.zone
        spans = sorted({(span, match.table.name) for match, spans in route.pieces for span in spans})
        return tuple(
            Read(table=name.short(database), from_=datetime_of(span.start, zone), to=datetime_of(span.end, zone))
            for span, name in spans
        )

    def _verdicts(self, route: Route) -> dict[str, str]:
        return {name.short(self._project.settings.database): why for name, why in route.verdicts.items()}

    def _bind(self, pipeline: Pipeline, settings: "_Same", path: Path, declared: "_Same") -> Dataset:
        table = settings.value.name(declared.value.table)
        protection = self._plugin.protection(settings.value, pipeline, table)
        return bind(self._target.engine, pipeline, table, path, declared.value, protection)

    def _find_candidates(self, dataset: Dataset, states: TableStates) -> Candidates:
        return Candidates(self._target.engine, self._target.deployed(), states, dataset.table)


class _Same:
    """A cache key that compares by identity, for an object that is replaced whenever its file changes."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


@lru_cache(maxsize=10_000)
def _local(bucket: Any, zone: str) -> datetime:
    if isinstance(bucket, date) and not isinstance(bucket, datetime):
        # Through UTC, so that a midnight which the clocks skip becomes the day's first moment.
        bucket = datetime.combine(bucket, time(), ZoneInfo(zone)).astimezone(ZoneInfo("UTC"))
    found: datetime = bucket.astimezone(ZoneInfo(zone))
    return found
