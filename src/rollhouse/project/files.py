"""Reading `schema/` into one CREATE statement for each object."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollhouse.errors import InputError, Problem, SchemaError, SettingsError
from rollhouse.model.pipeline import FEEDER_PREFIX, OWN_PREFIX, is_internal
from rollhouse.project import unique
from rollhouse.project.kafka_tables import Subscription, as_null_table
from rollhouse.project.plugin import GeneratedSource
from rollhouse.project.settings import FILE, Settings
from rollhouse.sql.engine import Engine
from rollhouse.sql.parsed import Kind
from rollhouse.sql.parser import ParseError
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.statement import Statement
from rollhouse.text_encoding import read_text

_LINE_END = re.compile(r";[ \t]*(--|#).*")
_SILENCE = re.compile(r"(?:--|/\*|#)\s*rollhouse:\s*ignore +([\w-]+(?: *, *[\w-]+)*)", re.IGNORECASE)


@dataclass(frozen=True)
class Place:
    """Where a statement is in the project's files."""

    file: str
    line: int
    silenced: frozenset[str] = frozenset()
    """The rules that a comment switches off for the statement."""

    def problem(self, message: str) -> Problem:
        return Problem(self.file, self.line, message)


GENERATED = Place(FILE, 1)
"""The place of the objects that settings declare."""


@dataclass
class SchemaFiles:
    """The statements of the files, as they will run on one node. They have been parsed, and not yet tried."""

    statements: dict[Name, Statement] = field(default_factory=dict)
    places: dict[Name, Place] = field(default_factory=dict)
    subscriptions: dict[Name, Subscription] = field(default_factory=dict)
    written: dict[Name, Statement] = field(default_factory=dict)
    """Each statement as it was written, with its ON CLUSTER and its Replicated engine."""


def read_files(engine: Engine, project: Path, settings: Settings, generated: Sequence[GeneratedSource]) -> SchemaFiles:
    """Parse the schema files, and add what the settings declare. Raises SchemaError with every mistake."""
    found = SchemaFiles()
    problems: list[Problem] = []
    if not (project / "schema").is_dir() and not generated:
        raise InputError(f"{project / 'schema'} does not exist; start a project with `rollhouse init`")
    for each in generated:
        add_generated(engine, found, each.statements)
        if each.subscription:
            found.subscriptions[each.table] = each.subscription
    for table in map(settings.name, settings.sources):
        if all(each.table != table for each in generated) and (key := settings.source(table).unique):
            add_generated(engine, found, unique.statements(table, key))
    statements = list(_parse_files(engine, project, settings.database, problems))
    for place, statement in sorted(statements, key=lambda each: each[1].kind is Kind.ALTER):
        try:
            if statement.kind is Kind.ALTER:
                _alter(found, place, statement)
            else:
                _declare(found, place, statement, _is_for_engine(engine, settings, statement))
                local = statement.local_table if statement.kind is Kind.TABLE else None
                if local and not engine.supports("Distributed"):
                    one = f"Merge({literal(local.database)}, {literal(f'^{re.escape(local.table)}$')})"
                    found.statements[statement.name] = found.statements[statement.name].with_engine(one)
        except ValueError as error:
            problems.append(place.problem(str(error)))
    if problems:
        raise SchemaError(sorted(problems, key=lambda problem: (problem.file, problem.line)))
    _guard_final_views(found)
    for name in (name for name, source in found.subscriptions.items() if source.is_for_engine):
        _keep_broken_messages(found, name, settings)
    return found


def _guard_final_views(found: SchemaFiles) -> None:
    plain = {name: each for name, each in found.statements.items() if each.kind is Kind.PLAIN_VIEW}
    views = {name: each for name, each in found.statements.items() if each.kind is Kind.VIEW}
    found.statements |= {name: each.as_deployed(plain.get) for name, each in views.items()}


def _is_for_engine(engine: Engine, settings: Settings, statement: Statement) -> bool:
    is_table = statement.kind is Kind.TABLE
    return engine.supports("Kafka") and is_table and settings.source(statement.name).reader == "engine"


def _keep_broken_messages(found: SchemaFiles, name: Name, settings: Settings) -> None:
    """Let the engine's reader pass on messages that it cannot parse, so that they become dead letters.

    The engine hands such a message to every view as an empty row, so each gets a filter that leaves it out.
    """
    source = found.subscriptions[name]
    assert source.engine_table
    if settings.source(name).unique:
        raise SettingsError(f"{FILE}: sources.{name.table}: `unique` needs Rollhouse's own reader")
    if settings.source(name).dead_letters:
        found.subscriptions[name] = replace(
            source, engine_table=source.engine_table.with_settings({"kafka_handle_error_mode": "stream"})
        )
        for view, each in found.statements.items():
            if each.kind is Kind.VIEW and name in each.reads:
                found.statements[view] = each.filtered(name, "_error = ''")


def add_generated(engine: Engine, found: SchemaFiles, texts: Iterable[str]) -> None:
    """Add CREATE statements that come from the settings."""
    for statement in (Statement.parse(engine.parser, text, "") for text in texts):
        if statement.name in found.statements:
            raise SettingsError(f"{FILE}: two entries declare {statement.name}")
        found.statements[statement.name], found.places[statement.name] = statement, GENERATED


def _parse_files(
    engine: Engine, project: Path, database: str, problems: list[Problem]
) -> Iterator[tuple[Place, Statement]]:
    written = list(_cut_files(engine, project))
    parsed = Statement.parse_all(engine.parser, [(text, database) for _, text in written])
    for (place, _), statement in zip(written, parsed, strict=True):
        if isinstance(statement, ParseError):
            problems.append(Problem(place.file, place.line + statement.line, str(statement)))
        else:
            yield place, statement


def _cut_files(engine: Engine, project: Path) -> Iterator[tuple[Place, str]]:
    """Yield the text of each statement in the schema files."""
    contents = {
        path.relative_to(project).as_posix(): read_text(path)
        for path in sorted((project / "schema").rglob("*"))
        if path.suffix.lower() == ".sql" and not path.name.startswith(".") and path.is_file()
    }
    for (file, content), texts in zip(contents.items(), engine.parser.split_all([*contents.values()]), strict=True):
        end = 0
        for line, text in texts:
            # A statement's comments start where the last one's end, and go to the end of its last line.
            start, end = end, content.index(text, end) + len(text)
            end += len(found[0]) if (found := _LINE_END.match(content, end)) else 0
            silenced = " ".join(_SILENCE.findall(content, start, end)).lower().replace(",", " ").split()
            yield Place(file, line, frozenset(silenced)), text


def _declare(found: SchemaFiles, place: Place, statement: Statement, is_for_engine: bool) -> None:
    if statement.kind is Kind.DATABASE:
        return  # A database is created when an object needs it.
    if statement.kind is Kind.OTHER:
        raise ValueError(
            "a schema file holds CREATE TABLE, VIEW, MATERIALIZED VIEW and DICTIONARY statements; "
            "run anything else with `rollhouse sql`"
        )
    name = statement.name
    if first := found.places.get(name):
        raise ValueError(f"{name} is declared twice; the first is at {first.file}:{first.line}")
    if is_internal(name):
        raise ValueError(f"names that start with {OWN_PREFIX} are kept for Rollhouse's own objects")
    if statement.kind is Kind.TABLE and statement.inserts_rows:
        raise ValueError("this would also copy rows; write EMPTY AS SELECT, or fill the table with a view")
    declared = [statement.for_one_node()]
    if declared[0].engine == "Kafka":
        found.subscriptions[name] = (
            Subscription.for_engine(declared[0]) if is_for_engine else Subscription.of(declared[0])
        )
        declared = [as_null_table(declared[0])]
    elif statement.kind is Kind.VIEW and statement.destination is None:
        declared = [*declared[0].split_off_table(Name(name.database, FEEDER_PREFIX + name.table))]
    found.written[name] = as_null_table(statement) if name in found.subscriptions else statement
    for each in declared:
        found.statements[each.name] = each
        found.places[each.name] = place


def _alter(found: SchemaFiles, place: Place, alter: Statement) -> None:
    table = found.statements.get(alter.name)
    if table is None or table.kind is not Kind.TABLE:
        raise ValueError(f"no file declares a table {alter.name}")
    altered = table.with_additions(alter)
    if altered is None:
        raise ValueError(
            "in a schema file, ALTER can only add a projection, index or constraint to a table that lists "
            "its columns; make other changes in the CREATE TABLE"
        )
    found.statements[alter.name] = altered
