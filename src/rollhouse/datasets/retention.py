"""From which moment on a table still has every event."""

from collections.abc import Collection

from rollhouse.change.horizon import former_horizons, time_limits
from rollhouse.change.wholeness import whole_from
from rollhouse.datasets.clock import BEGINNING, MOMENT, SECOND, Clock
from rollhouse.datasets.holdings import Holding, UnusableError
from rollhouse.datasets.totals import rewrite
from rollhouse.ingest.journal import Journal
from rollhouse.sql.expr import Call, Const, Expr, Ref, is_volatile
from rollhouse.sql.text import literal


def unexpired_from(
    journal: Journal, held: Holding, time: Expr | None, clock: Clock | None, columns: Collection[str], now: int
) -> int:
    """By the table's TTLs, present and former. Raises UnusableError if one does not follow `time`."""
    table = held.table
    conditions = [
        *(Call("lessOrEquals", (Call("toDateTime", (at,)), Const(str(now)))) for at in time_limits(table, columns)),
        *(Call("lessOrEquals", (Ref(each.column), each.value)) for each in former_horizons(journal, table)),
    ]

    def known(expr: Expr) -> Expr | None:
        if not isinstance(expr, Ref) or expr.name not in table.columns:
            return None
        column, value = table.columns[expr.name], held.values.get(expr.name)
        if value and (found := rewrite(value, lambda part: MOMENT if part == time else None)):
            return found
        if any(is_volatile(each) for each in (value, column.default) if each) and column.type.is_time:
            # The time of arrival. An event is taken to arrive no earlier than it happens.
            return Call("CAST", (MOMENT, Const(literal(column.type.bare.sql))))
        return column.default and rewrite(column.default, known)

    start = BEGINNING
    for condition in conditions:
        if clock is None or (expired := rewrite(condition, known)) is None:
            raise UnusableError(f"rows expire from {table.name.table} by something other than the dataset's time")
        start = max(start, clock.after(expired, now))
    return start


def filled_from(journal: Journal, held: Holding, columns: Collection[str]) -> int:
    """By what was left to fill the table from, when it was made or changed."""
    second = whole_from(journal, held.table.name, columns)
    return second * SECOND if second else BEGINNING
