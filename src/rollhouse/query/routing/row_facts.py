"""What only a table's rows can tell: whether they keep to a DEFAULT, and whether rollups hold events elsewhere."""

import threading
import time
from functools import lru_cache

from rollhouse.model.buckets import is_monotonic_in
from rollhouse.model.coverage import BEGINNING, END, SECOND, Span
from rollhouse.model.pipeline import Pipeline, Table, cast
from rollhouse.query.routing.matching import TimeKey
from rollhouse.query.time_axis import MOMENT
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Expr, substitute
from rollhouse.sql.quoting import literal, quote

NEAR = Span(0, 4_260_211_200 * SECOND)
"""From 1970 up to 2105. Outside of it, a bucket that is a Date or a DateTime may wrap around."""
_DAY = 86400
_MOST_DAYS = 20


class RowSearch:
    """Looks for a row that meets a condition. Parts never change, so each is read once. Safe between threads."""

    def __init__(self, engine: Engine, pipeline: Pipeline, table: Table, condition: str) -> None:
        self._engine, self._table, self._condition = engine, table.name, condition
        self._storage = None if table.name in pipeline.sharded else pipeline.storage_table(table.name)
        self._searched: frozenset[str] = frozenset()
        self._last = float("-inf"), False
        self._lock = threading.Lock()

    def finds_any(self, *, within_seconds: float) -> bool:
        """An answer of no may be so many seconds old, and one of yes a minute."""
        with self._lock:
            when, found = self._last
            if (now := time.monotonic()) - when >= (60 if found else within_seconds):
                self._last = now, self._search()
            return self._last[1]

    def _search(self) -> bool:
        parts: frozenset[str] = frozenset()
        if name := self._storage:
            own = f"active AND database = {literal(name.database)} AND table = {literal(name.table)}"
            parts = frozenset(self._engine.value(f"SELECT groupArray(name) FROM system.parts WHERE {own}"))
            if parts <= self._searched:
                return False
        where = f"_part NOT IN {literal(['', *parts & self._searched])} AND ({self._condition})"
        if self._engine.rows(f"SELECT 1 FROM {self._table.sql} WHERE {where} LIMIT 1"):
            return True
        self._searched = parts
        return False


def defaulted_dates(pipeline: Pipeline, table: Table) -> dict[str, str]:
    """Return the times that a DEFAULT derives from another, each with the condition that a row has its own instead."""
    times = [each.name for each in table.stored if each.type.is_time]
    return {
        name: f"NOT ifNull({quote(name)} = {cast(column.default, column.type).sql}, 0)"
        for name, column in table.columns.items()
        if column.kind == "DEFAULT" and column.default and name in times and table.name not in pipeline.sharded
        if any(is_monotonic_in(column.default, each) for each in times)
    }


def is_far(time: Expr) -> str:
    return f"{time.sql} < toDateTime64(0, 0, 'UTC') OR {time.sql} >= toDateTime64({NEAR.end // SECOND}, 0, 'UTC')"


@lru_cache(maxsize=256)
def misplaced(engine: Engine, table: Table, time: Expr, key: TimeKey, minute: int) -> list[Span]:
    """Return the spans whose buckets have rows of `table` from other times, or lack rows of their own."""
    bucket = substitute(key.bucket, {MOMENT.name: time})
    own, stored = (f"toInt64(toDateTime64({each.sql}, 0))" for each in (time, bucket))
    days = engine.rows(
        f"SELECT DISTINCT intDiv({stored}, {_DAY}) FROM {table.name.sql} "
        f"WHERE ({is_far(time)}) AND {own} - {stored} NOT BETWEEN -{31 * _DAY} AND {400 * _DAY} "
        f"OR {own} < 0 AND {stored} >= 0 LIMIT {_MOST_DAYS + 1}"
    )
    if len(days) > _MOST_DAYS:
        return [Span()]
    outside = [Span(BEGINNING, NEAR.start), Span(NEAR.end, END)] if days else []
    return outside + [Span((day - 1) * _DAY * SECOND, (day + 2) * _DAY * SECOND) for (day,) in days]


@lru_cache(maxsize=256)
def outlived_until(engine: Engine, table: Table, time: Expr, rollup: Table, key: TimeKey, minute: int) -> int:
    """Return the moment after the oldest row of `table`, if `rollup` has earlier buckets. Else return BEGINNING."""
    first = f"(SELECT minOrNull({key.stored.sql}) FROM {rollup.name.sql})"
    bucket = substitute(key.bucket, {MOMENT.name: time})
    early = f"(SELECT count() FROM (SELECT 1 FROM {table.name.sql} WHERE {bucket.sql} <= {first} LIMIT 1))"
    if engine.value(f"SELECT isNull({first}) OR {early}"):
        return BEGINNING
    rows, oldest = engine.rows(f"SELECT count(), toInt64(toDateTime64(min({time.sql}), 0)) FROM {table.name.sql}")[0]
    return (int(oldest) + 1) * SECOND if rows else END
