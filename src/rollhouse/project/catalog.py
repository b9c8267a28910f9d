"""Asking the engine what it makes of SQL: the definitions of objects, and the types of expressions."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from rollhouse.errors import EngineError
from rollhouse.model.pipeline import Pipeline, Table, View
from rollhouse.sql.engine import SCRATCH_PREFIX, Engine
from rollhouse.sql.expr import Expr, Opaque, columns_of, subexpressions
from rollhouse.sql.faults import is_transient
from rollhouse.sql.parsed import Kind
from rollhouse.sql.parser import ParseError, Parser
from rollhouse.sql.places import STATE_PREFIX
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.statement import Statement
from rollhouse.sql.types import Type

LOCAL_ENGINES = ("Atomic", "Ordinary", "Memory", "Lazy", "Replicated", "Shared")
"""The engines of databases that keep their own list of tables. The others ask a remote system, which may be down."""
USER_DATABASES = (
    f"database IN (SELECT name FROM system.databases WHERE engine IN {literal(LOCAL_ENGINES)} "
    "AND name NOT IN ('system', 'information_schema', 'INFORMATION_SCHEMA') "
    f"AND NOT startsWith(name, '{SCRATCH_PREFIX}') AND NOT startsWith(name, '{STATE_PREFIX}'))"
)
"""A condition for `system.tables`, which opens every database that no condition on `database` alone rules out."""

_REMEMBERED = 2048
_Text = tuple[str, str]
"""A definition, and its database."""


def read_catalog(engine: Engine) -> tuple[dict[Name, Statement], dict[Name, Name]]:
    """Return every object in the warehouse's local databases, and the name that each one's hidden table would have."""
    return _read(engine, USER_DATABASES)


def read_as_written(engine: Engine, databases: Iterable[str], *, with_secrets: bool) -> dict[Name, Statement]:
    """Return the objects in `databases` without views' hidden tables. A server may hide secrets even `with_secrets`."""
    found = _read(engine, f"has({literal(list(databases))}, database)", with_secrets=with_secrets)[0]
    return {name: each for name, each in found.items() if not name.table.startswith(".inner")}


def read_definitions(engine: Engine, databases: Iterable[str]) -> dict[Name, Statement]:
    return _read(engine, f"has({literal(list(databases))}, database)")[0]


def build_pipeline(definitions: Mapping[Name, Statement], inner: Mapping[Name, Name] = {}) -> Pipeline:
    """Build a Pipeline from definitions as the engine stores them. `inner` has the tables of views without TO."""
    tables = {name: Table.of(each) for name, each in definitions.items() if each.kind is Kind.TABLE}
    columns = Pipeline(definitions, tables, {}).starred
    views = {}
    for name, each in definitions.items():
        if each.kind is Kind.VIEW:
            select = each.select(columns)
            if select.source:
                views[name] = View(each, name, select.source, each.destination or inner[name], select)
    return Pipeline(definitions, tables, views)


def type_over(engine: Engine, table: Table, expr: Expr) -> Type | None:
    """Return the type of `expr` over a table that need not be deployed.

    Return None if it needs more than the table's columns, such as a dictionary or a joined table.
    """
    if any(isinstance(part, Opaque) for part in subexpressions(expr)):
        return None
    read = {part for name in columns_of(expr) for part in (name, name.partition(".")[0])} & table.columns.keys()
    columns = ", ".join(f"{quote(name)} {table.columns[name].type.sql}" for name in sorted(read)) or "x UInt8"
    try:
        return read_type(engine, engine.rows(f"DESCRIBE (SELECT {expr.sql} FROM null({literal(columns)}))")[0][1])
    except EngineError as error:
        if is_transient(error):
            raise
        return None


@lru_cache(maxsize=1024)
def read_type(engine: Engine, text: str) -> Type:
    """Parse the name of a type, as the engine writes it."""
    return Statement.parse(engine.parser, f"CREATE TABLE t (c {text}) ENGINE = Null", "default").columns[0].type


def _read(engine: Engine, where: str, *, with_secrets: bool = True) -> tuple[dict[Name, Statement], dict[Name, Name]]:
    rows = engine.rows(
        f"SELECT database, name, create_table_query, uuid FROM system.tables "
        f"WHERE {where} AND NOT startsWith(name, '.tmp') AND create_table_query != '' ORDER BY database, name"
        + ("" if with_secrets else " SETTINGS format_display_secrets_in_show_and_select = 0")
    )
    parsed = _parse(engine.parser, [(sql, database) for database, _, sql, _ in rows])
    definitions = {Name(database, name): parsed[sql, database] for database, name, sql, _ in rows}
    return definitions, {Name(database, name): _inner_table(database, name, id) for database, name, _, id in rows}


def _inner_table(database: str, view: str, id: str) -> Name:
    """Return the name of a view's hidden table. In an Ordinary or a Memory database, the view's id is all zeros."""
    return Name(database, f".inner_id.{id}" if id.strip("0-") else f".inner.{view}")


def _parse(parser: Parser, texts: list[_Text]) -> dict[_Text, Statement]:
    """Parse the definitions that have not been parsed lately, all at once."""
    remembered = _remembered(parser)
    found = {text: known for text in texts if (known := remembered.get(text))}
    new = [text for text in texts if text not in found]
    for text, statement in zip(new, Statement.parse_all(parser, new), strict=True):
        if isinstance(statement, ParseError):
            raise statement
        found[text] = statement.without_added_login()
    if len(remembered) > _REMEMBERED + len(found):
        remembered.clear()
    remembered.update({text: each for text, each in found.items() if not text[1].startswith(SCRATCH_PREFIX)})
    return found


@lru_cache(maxsize=1)
def _remembered(parser: Parser) -> dict[_Text, Statement]:
    """A process has one parser at a time."""
    return {}
