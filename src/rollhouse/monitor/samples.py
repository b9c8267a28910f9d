"""Read a few rows of a table for the console, merged as a query with FINAL gives them."""

from rollhouse.model.pipeline import Table
from rollhouse.model.stored_rows import final_rows
from rollhouse.monitor.masks import Columns
from rollhouse.sql.engine import Engine
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, quote
from rollhouse.targets.target import Target

_ROWS = 20
_MOST_SORTED = 5_000_000
"""Finding the newest rows may read a whole table, so a larger one gives any."""
_SETTINGS = "max_execution_time = 10"


def sample(target: Target, name: Name, masked: Columns) -> tuple[list[str], list[list[str | None]]]:
    """Return the names of the columns, and some rows as text. An aggregate's state is shown as its value."""
    definition = target.pipeline.definitions[name]
    columns = {column.name: column.type.name for column in definition.columns if column.kind != "EPHEMERAL"}
    if definition.kind is Kind.DICTIONARY:
        columns = {row[0]: row[1] for row in target.engine.rows(f"DESCRIBE {name.sql}")}

    def shown(column: str, type: str) -> str:
        value = f"finalizeAggregation({quote(column)})" if type == "AggregateFunction" else quote(column)
        return "'****'" if {(name, column), (name, "*")} & masked else f"leftUTF8(toString({value}), 500)"

    names, table = [*columns], target.pipeline.tables.get(name)
    if not columns or (table and table.is_null):
        return names, []
    values = ", ".join(shown(*column) for column in columns.items())
    rows = _current_rows(target.engine, table, masked) if table and table.has_parts else name.sql
    return names, target.engine.rows(f"SELECT {values} FROM {rows} LIMIT {_ROWS} SETTINGS {_SETTINGS}")


def _current_rows(engine: Engine, table: Table, masked: Columns) -> str:
    rows, time = table.name.sql if table.keeps_every_row else final_rows(engine, table, table.name), table.time
    if (
        time
        and (table.name, time.name) not in masked
        and engine.value(f"SELECT count() FROM {table.name.sql}") <= _MOST_SORTED
    ):
        return f"{rows} ORDER BY {quote(time.name)} DESC"
    return rows
