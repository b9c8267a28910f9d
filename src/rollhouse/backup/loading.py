"""Put one piece of a backup into its table, in one commit."""

from collections.abc import Sequence
from dataclasses import replace

from rollhouse.backup.manifest import ROW_FORMAT, Rows
from rollhouse.backup.relocation import Relocation
from rollhouse.errors import ChangeRefusedError
from rollhouse.ingest.convert import narrow_times
from rollhouse.model.pipeline import Table
from rollhouse.project.catalog import read_type
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, literal, quote, quote_all
from rollhouse.sql.types import Type
from rollhouse.state.records import Mark
from rollhouse.targets.stage import Stage
from rollhouse.targets.target import Target


def refuse_other_states(engine: Engine, entry: Rows, table: Table) -> None:
    """Refuse a table in which this version of ClickHouse would read the backup's aggregate states in another way."""
    for name, text in entry.columns:
        stored, wanted = read_type(engine.local, text), table.columns[name].type
        if _without_states(stored) != stored != wanted:
            raise ChangeRefusedError(
                f"{table.name}.{name} is {stored.sql} in the backup, and would be {wanted.sql} on this version of "
                "ClickHouse; nothing was changed"
            )


def refuse_far_dates(engine: Engine, entry: Rows, table: Table, data: bytes) -> None:
    """Refuse a piece with a date that an older server would show as another."""
    for cause, condition in narrow_times.faults(table.stored, engine.narrow_times).items():
        with engine.local.file(data) as path:
            if engine.local.value(f"SELECT countIf({condition}) FROM {_file(entry, path)}"):
                raise ChangeRefusedError(f"{table.name}: {cause}; nothing was changed")


def commit_piece(
    target: Target, stage: Stage, table: Name, entry: Rows, data: bytes, moved: Relocation, marks: Sequence[Mark]
) -> None:
    """Commit the rows in `data` with `marks`. No view may read `table` yet."""
    with target.engine.local.file(data) as path:
        stage.insert(table, _names(entry), _query(target.engine, entry, path, moved), is_local=True)
    target.commit(marks, stage=stage)


def insert_piece(engine: Engine, table: Name, entry: Rows, data: bytes, moved: Relocation) -> None:
    """Insert into a table that has no parts, and so cannot take a commit."""
    with engine.local.file(data) as path:
        engine.insert(table.sql, _names(entry), _query(engine, entry, path, moved))


def _names(entry: Rows) -> str:
    return quote_all(name for name, _ in entry.columns)


def _file(entry: Rows, path: str) -> str:
    return f"file({path}, {ROW_FORMAT}, {literal(entry.structure)})"


def _query(engine: Engine, entry: Rows, path: str, moved: Relocation) -> str:
    """Aggregate states go as strings, which the insert turns back. On its way to a server, Native would change them."""
    values = []
    for name, text in entry.columns:
        value, type = quote(name), read_type(engine.local, text)
        if (plain := _without_states(type)) != type:
            value = f"CAST({value}, {literal(plain.sql)})"
        elif (entry.of, name) == ("dead letters", "source"):
            value = moved.in_sql(value)
        values.append(f"{value} AS {quote(name)}")
    return f"SELECT {', '.join(values)} FROM {_file(entry, path)} SETTINGS max_threads = 1"


def _without_states(type: Type) -> Type:
    if type.name == "AggregateFunction":
        return Type("String")
    return replace(type, inner=tuple(map(_without_states, type.inner)))
