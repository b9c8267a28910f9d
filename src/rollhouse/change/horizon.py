"""How far back a table with a TTL is still whole, and which keys of a table below it that covers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rollhouse.change.feeds import Feed
from rollhouse.engine import Engine
from rollhouse.ingest.journal import Journal, Mark
from rollhouse.model.pipeline import Table
from rollhouse.sql.expr import Const, Expr, columns_of, follows, substitute
from rollhouse.sql.statement import Column
from rollhouse.sql.text import Name, literal

WHOLE_FROM = "whole from"


@dataclass(frozen=True)
class Horizon:
    """Rows whose `column` is at most `value` may have expired. Later ones have not."""

    column: str
    value: Const
    text: str

    def first_whole_second(self, engine: Engine) -> int:
        """After a date, that is the next midnight."""
        return int(engine.value(f"SELECT toUnixTimestamp(toDateTime({self.value.sql} + 1))"))


def time_limits(table: Table, columns: Iterable[str]) -> list[Expr]:
    """When rows of `table` go, or lose the value of one of `columns`."""
    column_limits = (table.columns[name].ttl for name in columns if name in table.columns)
    return [*(expiry.at for expiry in table.expiries), *filter(None, column_limits)]


def find_horizon(engine: Engine, table: Table, limit: Expr, now: int) -> Horizon | None:
    """None if `limit` is not a function of one time column. The engine evaluates it, so any spelling works."""
    names = columns_of(limit)
    column = table.columns.get(next(iter(names))) if len(names) == 1 else None
    if column is None or not (column.type.is_time or column.type.is_integer):
        return None
    at = substitute(limit, {column.name: Const(_moment(column, "second"))})
    last = last_second(engine, f"toDateTime({at.sql}) <= {now}", now)
    if last == 0:
        return None
    value = _moment(column, str(last))
    if column.type.bare.name == "DateTime64":
        value = f"CAST(addNanoseconds(toDateTime64({last}, 9), 999999999), {literal(column.type.bare.sql)})"
    return Horizon(column.name, Const(value), str(engine.value(f"SELECT toString({value})")))


def last_second(engine: Engine, condition: str, now: int) -> int:
    """The last `second`, up to a year from `now`, that meets a condition which all earlier ones meet; or 0."""
    last = 0
    for step in (1 << 16, 1):
        last = engine.value(
            f"SELECT max(second) FROM (SELECT {last} + number * {step} AS second FROM numbers({1 << 16})) "
            f"WHERE second <= {now + 366 * 86400} AND {condition}"
        )
    return last


def horizons(engine: Engine, journal: Journal, table: Table, columns: Iterable[str], now: int) -> list[Horizon | None]:
    """One for each TTL that `table` has, and for each that it had: a longer TTL brings no row back."""
    present = (find_horizon(engine, table, limit, now) for limit in time_limits(table, columns))
    return [*present, *former_horizons(journal, table)]


def whole_from(journal: Journal, table: Name, columns: Iterable[str] = ()) -> int:
    """The second from which `table` has every event, going by what it was filled from. 0 if it lacks none."""
    starts = journal.get(WHOLE_FROM, str(table), {})
    return int(max(starts.get(name, 0) for name in ("", *columns)))


def late_starts(engine: Engine, journal: Journal, feed: Feed, destination: Name) -> list[Horizon | None]:
    """A horizon if the feed's table began later than the destination did, as an archive that was added does."""
    second = whole_from(journal, feed.table.name)
    if feed.is_filled or second <= whole_from(journal, destination):
        return []
    times = (column for column in feed.table.stored if column.type.is_time)
    column = next((each for each in times if any(follows(expr, each.name) for expr in feed.lineage.values())), None)
    return [_at(engine, column, second) if column else None]


def horizon_at(engine: Engine, table: Table, second: int) -> Horizon | None:
    return _at(engine, table.time, second) if table.time else None


def _at(engine: Engine, column: Column, second: int) -> Horizon:
    value = _moment(column, str(second))
    return Horizon(column.name, Const(value), str(engine.value(f"SELECT toString({value})")))


def former_horizons(journal: Journal, table: Table) -> list[Horizon]:
    former = journal.get("former horizons", str(table.name), [])
    return [Horizon(column, Const(value), text) for column, value, text in former if column in table.columns]


def remember_horizons(engine: Engine, journal: Journal, table: Table, now: int) -> Mark:
    """To be committed when the TTL of `table` changes."""
    found = sorted(filter(None, horizons(engine, journal, table, (), now)), key=lambda each: each.text)
    latest = {each.column: [each.column, each.value.sql, each.text] for each in found}
    return Mark("former horizons", str(table.name), list(latest.values()))


def keys_after(
    horizon: Horizon, table: Table, keys: Iterable[Expr], lineage: Mapping[str, Expr], operator: str = ">"
) -> str | None:
    """A condition on the rows of `table` that holds only if all their input is later than `horizon`.

    It leaves out the bucket that the horizon falls in. None if no key follows the horizon's column.
    With `<` it gives the buckets before that one.
    """
    edges: dict[str, Expr] = {}
    for name, expr in lineage.items():
        if name in table.columns and follows(expr, horizon.column):
            edge = substitute(expr, {horizon.column: horizon.value})
            edges[name] = Const(f"CAST({edge.sql}, {literal(table.columns[name].type.bare.sql)})")
    conditions = [
        f"{key.sql} {operator} {substitute(key, edges).sql}"
        for key in keys
        if any(follows(key, name) for name in edges)
    ]
    return f"ifNull({' OR '.join(conditions)}, 0)" if conditions else None


def _moment(column: Column, second: str) -> str:
    return f"CAST(toDateTime({second}), {literal(column.type.bare.sql)})"
