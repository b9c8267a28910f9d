"""Turning a project's files into a Pipeline: they are played, deployed to scratch databases, and read back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from rollhouse.errors import InputError, Problem, SchemaError, SettingsError
from rollhouse.model.pipeline import Pipeline, Table, declared_name
from rollhouse.project import placeholders
from rollhouse.project.catalog import build_pipeline, type_over
from rollhouse.project.files import Orphan, SchemaFiles, add_generated, as_deployed, needs
from rollhouse.project.isolation import isolate
from rollhouse.project.kafka_tables import FormatSettings, Subscription, as_null_table
from rollhouse.project.migrations import Migrations, Removal
from rollhouse.project.overrides import section_of
from rollhouse.project.player import play
from rollhouse.project.plugin import GeneratedSource
from rollhouse.project.rehearsal import circle, exists, fingerprint, rehearse
from rollhouse.project.settings import DELETED, FILE, VERSION, Settings
from rollhouse.project.sql_files import GENERATED, Place, SqlFiles
from rollhouse.project.ttl_range import wrapping_ttls
from rollhouse.project.versions import FormerTable, former_tables
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Expr, show
from rollhouse.sql.functions import Function, inline
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.sql.types import Type


@dataclass(frozen=True)
class Schema:
    """What a project's files declare."""

    pipeline: Pipeline
    places: Mapping[Name, Place]
    subscriptions: Mapping[Name, Subscription]
    """For each table that gets events from Kafka, its topics."""
    type_of: Callable[[Table, Expr], Type | None]
    """The type of an expression over a table's columns, if they are all that it needs."""
    migrations: Migrations
    """How the files came to this."""
    former_tables: Callable[[Name], Sequence[FormerTable]] = lambda _: ()
    problems: Sequence[Problem] = ()
    """The mistakes. The objects that have one are not in `pipeline`."""
    orphans: Sequence[Orphan] = ()
    unchecked: Mapping[Name, tuple[str, list[Name]]] = field(default_factory=dict)
    """What `isolate` has left out."""
    fingerprint: str = ""
    """That of the statements. Empty if they read objects that no file declares, whose columns may change."""
    root: Path = Path()
    """The folder at which the files of `places` start."""

    def format_settings(self, table: Name) -> FormatSettings:
        if table not in self.subscriptions:
            return FormatSettings()
        tops = self.root, (self.root / self.places[table].file).parent
        folders = dict.fromkeys(top.absolute() / inside for top in tops for inside in ("", "format_schemas"))
        return FormatSettings(self.subscriptions[table].settings, tuple(folders))

    @property
    def kafka_tables(self) -> list[Name]:
        """The tables that are declared with ENGINE = Kafka."""
        return [name for name in self.subscriptions if self.pipeline.tables[name].is_null]

    def hiding(self, text: str, *, only_secrets: bool = False) -> str:
        """Return `text` without the values that placeholders took from the environment."""
        return placeholders.hide(text, self.migrations.from_environment, only_secrets=only_secrets)

    @property
    def functions(self) -> list[Function]:
        return [function for function, _ in self.migrations.functions.values()]


KnownDefinitions = Callable[[str], dict[Name, Statement] | None]
"""Returns what the engine makes of the statements with a fingerprint, if that is known without trying them."""

EMPTY_SCHEMA = Schema(Pipeline({}, {}, {}), {}, {}, lambda *_: None, Migrations())


def read_schema(
    engine: Engine,
    sql: SqlFiles,
    settings: Settings,
    generated: Sequence[GeneratedSource] = (),
    *,
    is_isolated: bool = False,
    known: KnownDefinitions = lambda _: None,
) -> Schema:
    """Read and try the project's files, without touching what is deployed.

    If it `is_isolated`, no other system is asked, and what would ask one has a stand-in.
    """
    if sql.missing and not generated:
        raise InputError(f"{sql.missing[0]} does not exist; start a project with `rollhouse init`")
    written = sql.statements(engine.parser, settings.placeholders)
    migrations = play(engine.parser, written, settings.database, partial(_columns_of, engine.local))
    migrations.from_environment = placeholders.from_environment(settings.placeholders)
    files = as_deployed(engine, migrations, settings, generated)
    declared = dict(files.statements)
    unchecked = isolate(files, migrations.database_engines, partial(exists, engine)) if is_isolated else {}
    is_closed = all(needs(each) <= declared.keys() for each in declared.values())
    own = fingerprint(files.statements) if is_closed else ""
    found = known(own) if own else None
    definitions, mistakes = (
        ({name: found[name] for name in declared}, {}) if found else rehearse(engine, files.statements)
    )
    for name, each in definitions.items():
        if each.kind is Kind.DICTIONARY and is_isolated and declared[name].query:
            definitions[name] = each.with_source_of(declared[name])
    pipeline = build_pipeline(definitions)
    if any(each.is_for_a_cluster for each in files.written.values()):
        pipeline = replace(pipeline, as_written=files.written)
    mistakes = {name: each for name, each in mistakes.items() if not _orphan(files, migrations, name)}
    problems = [*files.problems, *(_placed(files, migrations, *each) for each in mistakes.items())]
    problems += [*_unsupported_functions(engine, migrations), *_unsupported_ttls(engine, pipeline, files.places)]
    problems += _unsupported_views(pipeline, files)
    schema = Schema(
        _without_circles(pipeline, files.places, problems),
        files.places,
        {name: each for name, each in files.subscriptions.items() if name in definitions},
        cache(partial(type_over, engine.local)),
        migrations,
        cache(lambda name: list(former_tables(engine.local, migrations, name))),
        sorted(dict.fromkeys(problems), key=lambda problem: (problem.file, problem.line)),
        files.orphans,
        unchecked,
        own,
        sql.root,
    )
    if not (problems or unchecked):
        _check_settings(schema, settings)
    return schema


def normalize(engine: Engine, texts: Iterable[str]) -> dict[Name, Statement]:
    """Return generated CREATE statements as the engine would store them. The schema files are not read."""
    files = SchemaFiles()
    add_generated(engine, files, texts)
    definitions, mistakes = rehearse(engine, files.statements)
    if mistakes:
        raise SchemaError([GENERATED.problem(each) for each in mistakes.values()])
    return definitions


def _check_settings(schema: Schema, settings: Settings) -> None:
    for text, source in settings.sources.items():
        table = schema.pipeline.tables.get(settings.name(text))
        if table is None:
            raise SettingsError(f"{FILE}: {section_of(settings, text)}: no file declares a table {settings.name(text)}")
        if (source.brokers or source.topics or source.group) and table.name not in schema.subscriptions:
            raise SettingsError(
                f"{FILE}: {section_of(settings, text)}: brokers, topics and group have no effect, since {table.name} "
                "is neither a Kafka table nor an aggregate with a topic"
            )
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
    _check_renamed_tables(schema, settings)


def _check_renamed_tables(schema: Schema, settings: Settings) -> None:
    """An old name cannot take events for another table, so each entry is either still to do or done."""
    olds = list(map(settings.name, settings.renamed_tables.values()))
    for text, old in zip(settings.renamed_tables, olds, strict=True):
        new, start = settings.later_names(old)[-1], f"{FILE}: renamed_tables.{text}"
        if olds.count(old) > 1:
            raise SettingsError(f"{start}: {old} has two new names")
        if new in olds:
            raise SettingsError(f"{start}: the names go round in a circle; use EXCHANGE TABLES in a migration")
        if new not in schema.migrations.objects:
            raise SettingsError(f"{start}: no file declares {new}; write new = 'old', and rename it in the SQL too")
        if old in schema.pipeline.tables or old in schema.pipeline.views:
            raise SettingsError(
                f"{start}: {old} is still declared. To use the name again, apply the rename without it, and then "
                "remove this entry"
            )


def _columns_of(engine: Engine, name: Name, declared: Mapping[Name, Statement]) -> Statement | None:
    files = SchemaFiles({key: _for_its_columns(each.for_one_node().unconfigured()) for key, each in declared.items()})
    isolate(files, {}, partial(exists, engine))
    return rehearse(engine, files.statements).definitions.get(name)


def _for_its_columns(statement: Statement) -> Statement:
    """Return a simpler object with the same columns, since the engine may refuse the rest of an old definition."""
    if statement.kind in (Kind.VIEW, Kind.REFRESHABLE):
        return statement.as_plain_view()
    if statement.engine == "Kafka":
        return as_null_table(statement)
    has_columns = statement.column_names or statement.infers_columns
    return statement.as_null_table() if statement.engine in ("MergeTree", "Distributed") and has_columns else statement


def _placed(files: SchemaFiles, migrations: Migrations, name: Name, mistake: str) -> Problem:
    """Place a mistake at the last statement that changed the object, or took away a column that it uses."""
    place, statement = files.places[name], files.statements[name]
    own = migrations.objects.get(declared_name(name))
    changes = [version.place for version in own.versions] if own and statement.kind is Kind.TABLE else []
    changes += [removal.place for _, removal in _lost_columns(migrations, statement, place)]
    last = max([place, *changes], key=lambda each: each.number)
    if last == place:
        return place.problem(mistake)
    return last.problem(f"{declared_name(name)}, from {place.file}:{place.line}, fails after this statement: {mistake}")


def _orphan(files: SchemaFiles, migrations: Migrations, name: Name) -> bool:
    """Make an orphan of a plain view that nothing needs, if it fails since a column has been taken away."""
    statement = files.statements[name]
    if statement.kind is not Kind.PLAIN_VIEW or any(name in needs(each) for each in files.statements.values()):
        return False
    lost = list(_lost_columns(migrations, statement, files.places[name]))[-1:]
    files.orphans += [Orphan(statement, *each) for each in lost]
    return bool(lost)


def _lost_columns(migrations: Migrations, statement: Statement, since: Place) -> Iterator[tuple[Name, Removal]]:
    for other in filter(None, map(migrations.objects.get, sorted(statement.reads))):
        lost, (database, table) = statement.words - set(other.statement.column_names), other.statement.name
        for at, before, _ in other.versions:
            for column in sorted(lost.intersection(before.column_names)) if at.number > since.number else ():
                yield Name(database, f"{table}.{column}"), Removal(at, None, before)


def _unsupported_functions(engine: Engine, migrations: Migrations) -> Iterator[Problem]:
    functions = {name: function for name, (function, _) in migrations.functions.items()}
    for name, (function, place) in migrations.functions.items():
        try:
            if engine.parser.is_built_in(name):
                raise ValueError(f"ClickHouse has a function {name} of its own")
            inline(deepcopy(function.core), functions, "default")
        except ValueError as error:
            yield place.problem(str(error))


def _unsupported_views(pipeline: Pipeline, files: SchemaFiles) -> Iterator[Problem]:
    """Find the views whose rows cannot be committed exactly once."""
    for view in pipeline.views.values():
        place, destination = files.places[view.name], pipeline.tables.get(view.destination)
        if view.destination in files.subscriptions and destination and destination.is_null:
            yield place.problem(f"{view.destination} is a Kafka table; Rollhouse reads topics and writes none")
        elif destination is None or not (destination.has_parts or destination.is_null):
            yield place.problem(
                f"{view.destination} cannot be written exactly once; "
                "a view's destination must be a Null table or of the MergeTree family"
            )


def _without_circles(pipeline: Pipeline, places: Mapping[Name, Place], problems: list[Problem]) -> Pipeline:
    """Return the pipeline without views into other than tables, or that feed each other. Add a problem for a circle."""
    views = {name: view for name, view in pipeline.views.items() if view.destination in pipeline.tables}
    while True:
        try:
            edges = replace(pipeline, views=views).views_into
            TopologicalSorter({name: [view.source for view in edges(name)] for name in pipeline.tables}).prepare()
            break
        except CycleError as error:
            problems.append(places[error.args[1][0]].problem(circle(error, "feed")))
            views = {name: view for name, view in views.items() if view.destination not in error.args[1]}
    gone = pipeline.views.keys() - views.keys()
    kept = {name: each for name, each in pipeline.definitions.items() if name not in gone}
    return replace(pipeline, definitions=kept, views=views) if gone else pipeline


def _unsupported_ttls(engine: Engine, pipeline: Pipeline, places: Mapping[Name, Place]) -> Iterator[Problem]:
    for name, table in pipeline.tables.items():
        for ttl in wrapping_ttls(engine, table):
            yield places[name].problem(
                f"the TTL {show(ttl)} ends after the last year of its type, "
                "so this version of ClickHouse would delete new rows at once; shorten it, or remove it"
            )
