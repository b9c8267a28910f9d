"""Reading a Pipeline out of the engine."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from rollhouse.engine import Engine
from rollhouse.engine.embedded import SCRATCH_PREFIX
from rollhouse.project.pipeline import Pipeline, Table, View
from rollhouse.sql.parser import Parser
from rollhouse.sql.statement import Kind, Statement
from rollhouse.sql.text import Name, literal

_USER_DATABASES = (
    "database NOT IN ('', 'system', 'information_schema', 'INFORMATION_SCHEMA') "
    f"AND NOT startsWith(database, '{SCRATCH_PREFIX}')"
)


def read_pipeline(engine: Engine) -> Pipeline:
    """All that is in the warehouse now, whoever created it."""
    return build_pipeline(*_read(engine, _USER_DATABASES))


def read_definitions(engine: Engine, databases: Iterable[str]) -> dict[Name, Statement]:
    return _read(engine, f"has({literal(list(databases))}, database)")[0]


def build_pipeline(definitions: Mapping[Name, Statement], inner: Mapping[Name, Name] = {}) -> Pipeline:
    """`definitions` must be in the engine's own words. `inner` gives the hidden tables of views without TO."""
    tables = {name: Table.of(each) for name, each in definitions.items() if each.kind is Kind.TABLE}
    columns = Pipeline(definitions, tables, {}).starred
    views = {}
    for name, each in definitions.items():
        if each.kind is Kind.VIEW:
            select = each.select(columns)
            if select.source:
                views[name] = View(each, name, select.source, each.destination or inner[name], select)
    return Pipeline(definitions, tables, views)


def _read(engine: Engine, where: str) -> tuple[dict[Name, Statement], dict[Name, Name]]:
    rows = engine.rows(
        f"SELECT database, name, create_table_query, target_database, target_table FROM system.tables "
        f"WHERE {where} AND NOT startsWith(name, '.tmp') AND create_table_query != '' ORDER BY database, name"
    )
    definitions = {Name(database, name): _parse(engine.parser, sql, database) for database, name, sql, *_ in rows}
    return definitions, {Name(*row[:2]): Name(*row[3:]) for row in rows if row[4]}


@lru_cache(maxsize=2048)
def _parse(parser: Parser, sql: str, database: str) -> Statement:
    return Statement.parse(parser, sql, database)
