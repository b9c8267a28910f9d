"""From which moment on a table still has every event."""

from collections.abc import Collection

from rollhouse.change.horizon import former_horizons, time_limits, whole_from
from rollhouse.datasets.clock import BEGINNING, MOMENT, SECOND, Clock
from rollhouse.datasets.holdings import Holding, UnusableError
from rollhouse.ingest.journal import Journal
from rollhouse.model.totals import rewrite
from rollhouse.sql.expr import Call, Const, Expr, Ref, columns_of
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
        if column.default and (found := rewrite(column.default, known)) and columns_of(found):
            return found
        # Another time, such as that of arrival, is taken to be no earlier than the dataset's.
        is_early = clock and clock.has_dates and column.type.bare.name.startswith("DateTime")
        moment = Call("minus", (MOMENT, Const("1"))) if is_early else MOMENT
        return Call("CAST", (moment, Const(literal(column.type.bare.sql)))) if column.type.is_time else None

    start = BEGINNING
    for condition in conditions:
        expired = rewrite(condition, known)
        if clock and expired:
            start = max(start, clock.after(expired, now))
        if not (clock and expired) or start > now * SECOND:
            raise UnusableError(f"rows expire from {table.name.table} by something other than the dataset's time")
    return start


def filled_from(journal: Journal, held: Holding, columns: Collection[str]) -> int:
    """By what was left to fill the table from, when it was made or changed."""
    second = whole_from(journal, held.table.name, columns)
    return second * SECOND if second else BEGINNING
