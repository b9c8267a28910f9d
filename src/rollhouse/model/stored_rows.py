"""SQL for a table's rows: as an insert would store them, and as FINAL shows them."""

from collections.abc import Mapping

from rollhouse.model.keys import is_decided_by
from rollhouse.model.pipeline import Table
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, literal, quote, quote_all


def as_stored(
    table: Table, given: list[str], query: str, types: Mapping[str, str] = {}, *, numbered: bool = False
) -> str:
    """Return a query for all the columns of `table`, as an insert of the `given` columns of `query` would fill them.

    If `numbered`, `query` calls them `__0`, `__1` and so on. `types` overrides the types of some columns. Unlike CAST,
    `_CAST` does not keep a value's time zone.
    """
    values = [
        f"_CAST({f'__{given.index(name)}' if name in given else column.default_or_zero.sql}, "
        f"{literal(types.get(name, column.type.sql))}) AS {quote(name)}"
        for name, column in table.columns.items()
    ]
    if not numbered:
        query = f"SELECT {', '.join(f'{quote(name)} AS __{n}' for n, name in enumerate(given))} FROM ({query})"
    return f"WITH {', '.join(values)} SELECT {quote_all(table.columns)} FROM ({query})"


def final_rows(engine: Engine, table: Table, name: Name) -> str:
    """Return a table expression for `name`, which holds the rows of `table`, with FINAL. Any filter may follow it."""
    if (
        not engine.prunes_before_final
        or table.is_rollup
        or all(is_decided_by(key, table.order_by, table) for key in table.partition_by)
    ):
        return f"{name.sql} FINAL"
    columns = quote_all(column.name for column in table.columns.values() if column.kind != "EPHEMERAL")
    return f"(SELECT {columns} FROM {name.sql} FINAL LIMIT {(1 << 63) - 1})"  # No filter is pushed through a LIMIT.
