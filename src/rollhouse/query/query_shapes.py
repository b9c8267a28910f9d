"""`QueryShape`: what a rollup needs in order to answer a query, without any of the query's literals."""

import json
from dataclasses import dataclass

from rollhouse.model.buckets import Bucketing, Unit, time_bucket_of
from rollhouse.model.pipeline import Table
from rollhouse.model.totals import Total
from rollhouse.query.routing.candidates import column_types
from rollhouse.query.routing.from_sql import AggregateSelect
from rollhouse.sql.expr import Call, Const, Expr, Ref, columns_of, is_repeatable, subexpressions
from rollhouse.sql.quoting import Name

SHAPE_GRAINS = ("minute", "hour", "day")
_MINUTE = 60 * 10**9


@dataclass(frozen=True)
class QueryShape:
    table: Name
    time: str
    grain: str
    """Both are empty if the query does not mention a time."""
    keys: frozenset[str]
    """The columns that it groups or filters by."""
    totals: frozenset[str]
    """As SQL."""

    @property
    def text(self) -> str:
        return json.dumps([self.table, self.time, self.grain, sorted(self.keys), sorted(self.totals)])

    @classmethod
    def parse(cls, text: str) -> "QueryShape":
        table, time, grain, keys, totals = json.loads(text)
        return cls(Name(*table), time, grain, frozenset(keys), frozenset(totals))

    def joined(self, other: "QueryShape") -> "QueryShape | None":
        """Return the shape of a rollup that answers both."""
        if self.table != other.table or len({self.time, other.time} - {""}) > 1:
            return None
        grain = min(filter(None, (self.grain, other.grain)), key=SHAPE_GRAINS.index, default="")
        return QueryShape(
            self.table, self.time or other.time, grain, self.keys | other.keys, self.totals | other.totals
        )


def shape_of(select: AggregateSelect) -> QueryShape | None:
    """Return None if no rollup could be written without one of the literals, or would have buckets of a minute."""
    table = select.table
    totals = [Total.of(each).over({}, column_types(table)) for each in select.aggregates if isinstance(each, Call)]
    stored = [
        Total(each.function, each.args, () if each.state[0] == "quantile" else each.parameters) for each in totals
    ]
    if any(
        isinstance(part, Const) or not is_repeatable(part)
        for each in stored
        for arg in each.args
        for part in subexpressions(arg)
    ):
        return None
    if not all(each.sql.isdecimal() and len(each.sql) < 3 for total in stored for each in total.parameters):
        return None  # A short number is the precision of a sketch.
    grouping = [*select.keys, *(each for total in totals for each in total.conditions)]
    columns = frozenset[str]().union(*map(columns_of, (*grouping, *select.where)))
    times = [name for name in sorted(columns) if table.columns[name].type.is_time]
    time = table.time.name if table.time and table.time.name in times else next(iter(times), "")
    grains = [_grain(table, each, time) for each in grouping if time in columns_of(each)]
    if None in grains or (time and table.columns[time].type.nullable):
        return None
    grain = min(["day", *filter(None, grains)], key=SHAPE_GRAINS.index) if time else ""
    return QueryShape(table.name, time, grain, columns - {time}, frozenset(each.call().sql for each in stored))


def _grain(table: Table, expr: Expr, time: str) -> str | None:
    """Return the coarsest grain whose buckets decide `expr`."""
    bucket = time_bucket_of(expr, table)
    if bucket.of != Ref(time):
        parts = [each for each in expr.args if time in columns_of(each)] if isinstance(expr, Call) else []
        grains = [_grain(table, each, time) for each in parts]
        return None if None in grains else min(filter(None, grains), key=SHAPE_GRAINS.index, default=None)
    zone = table.definition.timezone if table.columns[time].type.bare.name.startswith("DateTime") else None
    options = Bucketing(Unit.NANOSECOND, _MINUTE), Bucketing(Unit.HOUR, zone=zone), Bucketing(Unit.DAY, zone=zone)
    fitting = [name for name, each in zip(SHAPE_GRAINS, options, strict=True) if each.lies_inside(bucket.bucketing)]
    return fitting[-1] if fitting else None
