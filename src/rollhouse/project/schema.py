"""Turning a project's files into a Pipeline: they are deployed to scratch databases, and read back from there."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from rollhouse.errors import EngineError, Problem, SchemaError, SettingsError
from rollhouse.model.pipeline import Pipeline, Table, creation_order
from rollhouse.project.catalog import build_pipeline, read_definitions, type_over
from rollhouse.project.files import Place, SchemaFiles, add_generated, read_files
from rollhouse.project.kafka_tables import Subscription
from rollhouse.project.plugin import GeneratedSource
from rollhouse.project.settings import DELETED, FILE, VERSION, Settings
from rollhouse.project.ttl_range import wrapping_ttls
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Expr, show
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.sql.types import Type

_SCRIPT, _CONNECTIONS = 16, 4
"""How many CREATE statements share a connection, and how many connections are used at once."""


@dataclass(frozen=True)
class Schema:
    """What a project's files declare."""

    pipeline: Pipeline
    places: Mapping[Name, Place]
    subscriptions: Mapping[Name, Subscription]
    """For each table that gets events from Kafka, its topics."""
    type_of: Callable[[Table, Expr], Type | None]
    """The type of an expression over a table's columns, if they are all that it needs."""

    @property
    def kafka_tables(self) -> list[Name]:
        """The tables that are declared with ENGINE = Kafka."""
        return [name for name in self.subscriptions if self.pipeline.tables[name].is_null]


EMPTY_SCHEMA = Schema(Pipeline({}, {}, {}), {}, {}, lambda *_: None)


def read_schema(engine: Engine, project: Path, settings: Settings, generated: Sequence[GeneratedSource] = ()) -> Schema:
    """Read and check the project's files, without touching what is deployed. Raises SchemaError with every mistake."""
    files = read_files(engine, project, settings, generated)
    pipeline = build_pipeline(_create_in_scratch(engine, files))
    if any(each.is_for_a_cluster for each in files.written.values()):
        pipeline = replace(pipeline, as_written=files.written)
    schema = Schema(pipeline, files.places, files.subscriptions, cache(partial(type_over, engine.local)))
    if problems := [*_unsupported_views(schema), *_unsupported_ttls(engine, schema)]:
        raise SchemaError(problems)
    for text, source in settings.sources.items():
        table = schema.pipeline.tables.get(settings.name(text))
        if table is None:
            raise SettingsError(f"{FILE}: sources.{text}: no file declares a table {settings.name(text)}")
        for setting in ("fields", "encodings", "primary_key"):
            if unknown := [name for name in getattr(source, setting) if name not in table.columns]:
                raise SettingsError(f"{FILE}: sources.{text}.{setting}: {table.name} has no column {unknown[0]!r}")
        taken = {source.fields.get(column.name, column.name) for column in table.insertable}
        if source.envelope != "none" and (lacking := [name for name in (VERSION, DELETED) if name not in taken]):
            raise SettingsError(
                f"{FILE}: sources.{text}.envelope: {table.name} needs the columns {VERSION} UInt64 and "
                f'{DELETED} UInt8; or name another, as in fields = {{ other = "{lacking[0]}" }}'
            )
        if source.unique and schema.pipeline.views_into(table.name):
            raise SettingsError(
                f"{FILE}: sources.{text}.unique: a view feeds {table.name}; set it on that view's source"
            )
    for text, columns in settings.renamed.items():
        table = schema.pipeline.tables.get(settings.name(text))
        if unknown := [name for name in columns if table is None or name not in table.columns]:
            raise SettingsError(f"{FILE}: renamed.{text}: there is no column {unknown[0]!r}; write new = 'old'")
    return schema


def normalize(engine: Engine, texts: Iterable[str]) -> dict[Name, Statement]:
    """Return generated CREATE statements as the engine would store them. The schema files are not read."""
    files = SchemaFiles()
    add_generated(engine, files, texts)
    return _create_in_scratch(engine, files)


def _create_in_scratch(engine: Engine, files: SchemaFiles) -> dict[Name, Statement]:
    """Create the objects in scratch databases, and return the definitions that the engine made, under their names."""
    declared = files.statements
    if not declared:
        return {}
    try:
        order = creation_order(declared)
    except CycleError as error:
        raise SchemaError([_cycle(files.places, error, "need")]) from None
    if not any(_undeclared(engine, each, declared) for each in declared.values()):
        with _rehearsal(engine, declared) as rehearsal:
            if all(_create_side_by_side(engine, rehearsal.statements(wave)) for wave in _waves(order, declared)):
                return rehearsal.definitions(order)
    # The engine does not say which statement failed, and tries none after it. So each now runs by itself.
    problems: dict[Name, Problem | None] = {}
    with _rehearsal(engine, declared) as rehearsal:
        for name, sql in zip(order, rehearsal.statements(order), strict=True):
            statement = declared[name]
            if any(other in problems for other in (*statement.reads, statement.destination)):
                problems[name] = None
            elif mistake := _undeclared(engine, statement, declared) or _create(engine, sql):
                problems[name] = files.places[name].problem(rehearsal.with_real_names(mistake))
        if problems:
            raise SchemaError(sorted(filter(None, problems.values()), key=lambda p: (p.file, p.line)))
        return rehearsal.definitions(order)


class _Rehearsal:
    """The declared objects' way into scratch databases, and back."""

    def __init__(self, engine: Engine, declared: Mapping[Name, Statement], scratch: Mapping[str, str]) -> None:
        """`scratch` has the database that stands for each real one."""
        self._engine, self._declared, self._scratch = engine, declared, scratch
        self._real = {copy: database for database, copy in scratch.items()}

    def statements(self, names: Iterable[Name]) -> list[str]:
        copies = (self._declared[name].renamed(self._to_scratch).without_first_refresh() for name in names)
        return Statement.sql_of_all(self._engine.parser, (each.with_login(self._engine.login) for each in copies))

    def definitions(self, names: Iterable[Name]) -> dict[Name, Statement]:
        made, found = read_definitions(self._engine, self._real), {}
        for name in names:
            each = made[self._to_scratch(name)]
            if each.mentions_hidden and self._engine.hides_secret_in(each.sql):
                each = each.with_secrets_of(self._declared[name])
            found[name] = each.renamed(lambda n: Name(self._real.get(n.database, n.database), n.table))
        return found

    def with_real_names(self, message: str) -> str:
        return re.sub(r"rollhouse_scratch_\w{20}", lambda m: self._real.get(m[0], m[0]), message)

    def _to_scratch(self, name: Name) -> Name:
        return Name(self._scratch[name.database], name.table) if name in self._declared else name


@contextmanager
def _rehearsal(engine: Engine, declared: Mapping[Name, Statement]) -> Iterator[_Rehearsal]:
    with ExitStack() as stack:
        databases = {name.database for name in declared}
        yield _Rehearsal(engine, declared, {each: stack.enter_context(engine.scratch("Atomic")) for each in databases})


def _waves(order: Iterable[Name], declared: Mapping[Name, Statement]) -> Iterator[list[Name]]:
    """Cut an order of creation into runs of objects that do not need each other."""
    wave: dict[Name, None] = {}
    for name in order:
        if any(other in wave for other in (*declared[name].reads, declared[name].destination)):
            yield list(wave)
            wave = {}
        wave[name] = None
    yield list(wave)


def _create_side_by_side(engine: Engine, statements: Sequence[str]) -> bool:
    """Run CREATE statements that do not need each other, and tell whether the engine took them all."""
    scripts = [";\n".join(statements[n : n + _SCRIPT]) for n in range(0, len(statements), _SCRIPT)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _CONNECTIONS)) as pool:
        return not any(pool.map(partial(_create, engine), scripts))


def _create(engine: Engine, sql: str) -> str | None:
    """Run CREATE statements, and return the engine's complaint if it has one."""
    try:
        engine.output_for_user(sql, "Null", "default", {"fsync_metadata": 0, "max_query_size": 1 << 24})
    except EngineError as error:
        if is_transient(error):
            raise
        return re.sub(r"[.:]? [Ii]n scope .*?(?=\. Maybe you meant|$)", "", str(error), flags=re.DOTALL)
    return None


def _undeclared(engine: Engine, statement: Statement, declared: Mapping[Name, Statement]) -> str | None:
    """Complain of an unknown object. A statement may read any that exists, but may write only to a declared one."""
    for name in sorted({n for n in (*statement.reads, statement.destination) if n and n not in declared}):
        if name == statement.destination or not engine.value(f"EXISTS {name.sql}"):
            near = difflib.get_close_matches(str(name), map(str, declared.keys() - {statement.name}), 1, 0.8)
            return f"no file declares {name}" + (f"; did you mean {near[0]}?" if near else "")
    return None


def _unsupported_views(schema: Schema) -> Iterator[Problem]:
    """Find the views whose rows cannot be committed exactly once, and those that feed each other in a circle."""
    pipeline = schema.pipeline
    for view in pipeline.views.values():
        place, destination = schema.places[view.name], pipeline.tables.get(view.destination)
        if view.destination in schema.subscriptions and destination and destination.is_null:
            yield place.problem(f"{view.destination} is a Kafka table; Rollhouse reads topics and writes none")
        elif destination is None or not (destination.has_parts or destination.is_null):
            yield place.problem(
                f"{view.destination} cannot be written exactly once; "
                "a view's destination must be a Null table or of the MergeTree family"
            )
    feeding = {name: [view.source for view in pipeline.views_into(name)] for name in pipeline.tables}
    try:
        TopologicalSorter(feeding).prepare()
    except CycleError as error:
        yield _cycle(schema.places, error, "feed")


def _unsupported_ttls(engine: Engine, schema: Schema) -> Iterator[Problem]:
    for name, table in schema.pipeline.tables.items():
        for ttl in wrapping_ttls(engine, table):
            yield schema.places[name].problem(
                f"the TTL {show(ttl)} ends after the last year of its type, "
                "so this version of ClickHouse would delete new rows at once; shorten it, or remove it"
            )


def _cycle(places: Mapping[Name, Place], error: CycleError, verb: str) -> Problem:
    names = error.args[1]
    return places[names[0]].problem(f"these {verb} each other in a circle: {' -> '.join(map(str, names))}")
