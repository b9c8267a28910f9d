"""The statements of a change that a database which is not Atomic cannot run, and what to run if one is committed."""

import logging
from collections.abc import Iterable, Mapping

from rollhouse.errors import ChangeRefusedError, EngineError
from rollhouse.model.pipeline import Table, declared_name
from rollhouse.project.catalog import LOCAL_ENGINES, read_definitions
from rollhouse.sql.engine import Engine
from rollhouse.sql.faults import is_transient
from rollhouse.sql.parsed import Kind
from rollhouse.sql.parser import ParseError
from rollhouse.sql.quoting import Name
from rollhouse.sql.secrets import hide_secrets
from rollhouse.sql.statement import Statement
from rollhouse.targets.ddl import Ddl

log = logging.getLogger("rollhouse")

_HOLD_ANY_TABLE = frozenset(LOCAL_ENGINES) - {"Lazy"}
_EXCHANGE_THEIR_OWN_TABLES = frozenset({"Atomic", "Replicated", "Shared"})
_TRADE_TABLES_WITH_ATOMIC = frozenset({"Atomic", "Ordinary"})


def refuse_unsupported(engine: Engine, ddl: Iterable[Ddl]) -> None:
    """Raise ChangeRefusedError for a statement that its database cannot run. Once committed, it would stop intake."""
    engines = _engines(engine)
    for each in ddl:
        if _unsupported(engine, each, engines):
            database = each.subject.database
            how = (
                "declare the object in one, or convert this one with the server's flag convert_ordinary_to_atomic"
                if engines[database] == "Ordinary"
                else "declare the object in one, and drop the old object by hand if there is one"
            )
            raise ChangeRefusedError(
                f"{declared_name(each.subject)} is in a database with the engine {engines[database]}, which cannot "
                f"run this step, so nothing was changed: {hide_secrets(' '.join(each.sql.split()))[:120]}\n"
                f"It needs an Atomic database: {how}"
            )


def substitutes(engine: Engine, ddl: Ddl, error: EngineError) -> list[Ddl] | None:
    """Return statements that do the work of `ddl` in several steps, or None unless its database's engine failed it.

    They are for a change that an earlier release has committed. Between them, a reader may find a table missing or
    incomplete, which is why a new change is refused instead.
    """
    if is_transient(error):
        return None
    engines = _engines(engine)
    is_forgetful = engines.get(ddl.subject.database) == "Memory"  # It loses its tables at a restart.
    if is_forgetful and error.kind == "UNKNOWN_TABLE":
        return _leave_out(ddl)
    statement = _unsupported(engine, ddl, engines)
    if statement is None or statement.cluster:
        return None
    if statement.moves:
        [(first, second)] = statement.moves
        tables = read_definitions(engine, [first.database, second.database])
        if first not in tables or (second in tables) != statement.is_exchange:
            return _leave_out(ddl) if is_forgetful and first not in tables else None
        if not statement.is_exchange:
            return _move(tables[first], first, second)
        aside = Name(engine.places.change, f"old {first}")
        return [
            *_move(tables[first], first, aside),
            *_move(tables[second], second, first),
            *_move(tables[first], aside, second),
        ]
    if statement.is_replace and statement.kind is Kind.DICTIONARY:
        return [_drop(ddl.subject, "DICTIONARY"), Ddl(ddl.subject, statement.for_one_node().sql)]
    return _leave_out(ddl)


def _engines(engine: Engine) -> dict[str, str]:
    return dict(map(tuple, engine.rows("SELECT name, engine FROM system.databases")))


def _unsupported(engine: Engine, ddl: Ddl, engines: Mapping[str, str]) -> Statement | None:
    """Return the parsed statement if the database of its subject cannot run it."""
    database = ddl.subject.database
    if engines.get(database, "Atomic") == "Atomic" or not ddl.subject.table:
        return None
    try:
        statement = Statement.parse(engine.parser, ddl.sql, "")
    except ParseError:
        return None  # It is several statements, from `_move`.
    if engines[database] == "Replicated" and statement.cluster not in ("", database):
        return statement
    if statement.moves:
        able = frozenset({"Atomic"}) if statement.is_exchange else _TRADE_TABLES_WITH_ATOMIC
    elif _exchanges_tables(statement):
        able = _EXCHANGE_THEIR_OWN_TABLES
    elif statement.is_create:
        able = _HOLD_ANY_TABLE - {"Memory"} if statement.engine.endswith("MergeTree") else _HOLD_ANY_TABLE
    else:
        return None
    return None if engines[database] in able else statement


def _exchanges_tables(statement: Statement) -> bool:
    """Tell whether ClickHouse carries out a CREATE by an exchange of tables within the database."""
    if statement.kind is Kind.REFRESHABLE:
        return not statement.appends
    return statement.is_replace and statement.kind is not Kind.PLAIN_VIEW


def _leave_out(ddl: Ddl) -> list[Ddl]:
    log.warning("the change goes on without %s, because of its database's engine; see `rollhouse plan`", ddl.subject)
    return []


def _move(definition: Statement, old: Name, new: Name) -> list[Ddl]:
    """Return the DDL that makes `new` a copy of `old`, by hard links if it has parts, and then drops `old`."""
    ddl, empty = [Ddl(new, f"CREATE TABLE {new.sql} AS {old.sql}")], f"TRUNCATE TABLE {new.sql}"
    if Table.of(definition).has_parts:
        ddl.append(Ddl(old, f"{empty}; ALTER TABLE {new.sql} ATTACH PARTITION ALL FROM {old.sql}"))
    elif definition.engine.endswith("Log") or definition.engine in ("Memory", "Join", "EmbeddedRocksDB"):
        ddl.append(Ddl(old, f"{empty}; INSERT INTO {new.sql} SELECT * FROM {old.sql}"))
    return [*ddl, _drop(old, "TABLE")]


def _drop(name: Name, word: str) -> Ddl:
    return Ddl(name, f"DROP {word} IF EXISTS {name.sql} SYNC SETTINGS check_table_dependencies = 0")
