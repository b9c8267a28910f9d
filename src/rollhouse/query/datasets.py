"""Answer requests for a project's datasets, following changes to their files and to the warehouse."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollhouse.check.scopes import Scope as ScopeToCheck
from rollhouse.errors import EngineError, ForbiddenError, InputError, Problem, SchemaError
from rollhouse.model.pipeline import Pipeline
from rollhouse.project.project import Project
from rollhouse.query.answering import Answering
from rollhouse.query.dataset import Dataset, Field, bind, declared_scope
from rollhouse.query.declaration import Scope, dataset_files, find_file, read_declaration
from rollhouse.query.plugin import QueryPlugin
from rollhouse.query.request import Request
from rollhouse.query.routing.from_request import resolve_request
from rollhouse.query.routing.rollups import Rollups
from rollhouse.query.scope import Caller
from rollhouse.query.usage import Usage
from rollhouse.reports import DatasetInfo
from rollhouse.result import Answer
from rollhouse.sql.expr import columns_of
from rollhouse.sql.quoting import Name
from rollhouse.sql.types import Type
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")


class Datasets:
    """All of a project's datasets. Safe to share between threads. An edited file applies from the next request."""

    def __init__(self, target: Target, project: Project, plugin: QueryPlugin, rollups: Rollups, usage: Usage) -> None:
        self._target = target
        self._project = project
        self._plugin = plugin
        self._bound = lru_cache(maxsize=256)(self._bind)
        self._rollups, self._usage = rollups, usage
        self._logged: dict[str, str] = {}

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
            has_dates=bool(dataset.time and dataset.time.type.bare.name in ("Date", "Date32")),
            windowed=tuple(dataset.windows),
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
                if self._logged.get(name) != str(error):  # The console asks again every few seconds.
                    self._logged[name] = str(error)
                    log.warning("the dataset %s is left out: %s", name, error)
        return found

    def mistakes(self) -> dict[str, tuple[Problem, ...]]:
        """Return what is wrong in the file of each dataset that cannot be used."""
        found = {}
        for name in dataset_files(self._project.folder):
            try:
                self.named(name)
            except SchemaError as error:
                found[name] = error.problems
        return found

    def answer(self, name: str, request: Request, caller: Caller) -> Answer:
        target, settings = self._target, self._project.settings
        if (request.limit or 0) > settings.queries.max_rows:
            raise InputError(f"limit is at most {settings.queries.max_rows:,}")
        while True:
            # A route holds only for the tables that it was made from, and `apply` may swap them meanwhile.
            pipeline = target.pipeline
            try:
                query = resolve_request(target.engine, self.named(name), request, caller)
                answer = Answering(target.engine, settings, self._rollups, query, request).answer()
            except EngineError:
                if target.pipeline is pipeline:
                    raise
            else:
                if target.pipeline is pipeline:
                    self._usage.note_tables(Name.parse(each.table, settings.database) for each in answer.read)
                    return answer

    def _bind(self, pipeline: Pipeline, settings: "_Same", path: Path, declared: "_Same") -> Dataset:
        table = settings.value.name(declared.value.table)
        protection = self._plugin.protection(settings.value, pipeline, table)
        return bind(self._target.engine, pipeline, table, path, declared.value, protection)


class _Same:
    """A cache key that compares by identity, for an object that is replaced whenever its file changes."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
