"""The query that the router takes: groups, filters and measures over a dataset's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rollhouse.model.coverage import Span
from rollhouse.model.totals import Total, rewrite
from rollhouse.query.calendar import Period
from rollhouse.query.dataset import Dataset, Field
from rollhouse.query.filters import Condition
from rollhouse.query.request import Order
from rollhouse.query.time_axis import TimeAxis
from rollhouse.sql.expr import Call, Const, Expr, aggregates_of
from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type

_ALWAYS = Span()


@dataclass(frozen=True)
class AggregateQuery:
    """A GROUP BY over a dataset's rows in a span of time, with every name resolved. This is what gets routed."""

    dataset: Dataset
    zone: str
    axis: TimeAxis | None
    span: Span
    groups: Mapping[str, Field]
    """The time bucket, if there is a grain, and the dimensions."""
    conditions: tuple[Condition, ...]
    measures: Mapping[str, Expr]
    """The measures that are selected, filtered on or ordered by."""
    having: tuple[tuple[str, Condition], ...] = ()
    grain: Period | None = None
    order: tuple[Order, ...] = ()
    is_open: bool = False
    """Whether no start was given, so that it starts with the oldest event that any table shows."""
    explain: bool = False
    as_stored: bool = False
    """Whether the answer is that of SQL over the rows which the table has now, and not that of all events."""
    inner: Span = _ALWAYS
    finer: tuple[Expr, ...] = ()
    """For edges within a microsecond: the span that rollups may answer for, and the conditions on raw rows."""
    only: tuple[Total, ...] = ()
    """The totals to route, when they are routed separately. Empty for all of them."""

    @property
    def identity(self) -> tuple[object, ...]:
        """It is equal for two queries of one table that mean the same."""
        dataset, own = self.dataset, dict(vars(self))
        own.pop("totals", None)
        own |= {name: tuple(own[name].items()) for name in ("groups", "measures")}
        own["dataset"] = (dataset.time, dataset.where) if self.as_stored else dataset
        return tuple(own.values())

    def bucket(self, grain: Period) -> Field:
        assert self.axis and self.dataset.time
        return Field(self.axis.bucket(self.dataset.time.expr, grain), Type("Date" if grain.is_of_days else "DateTime"))

    @cached_property
    def totals(self) -> list[Total]:
        needed = (Total.of(call) for expr in self.measures.values() for call in aggregates_of(expr))
        return list(self.only or dict.fromkeys(needed))

    def without_averages(self) -> "AggregateQuery":
        """Return the same query with each average as a sum divided by a count."""

        def as_ratio(expr: Expr) -> Expr | None:
            if not (isinstance(expr, Call) and expr.aggregate):
                return None
            if Total.of(expr).function != "avg":
                return expr
            combinators = expr.aggregate.combinators
            total, count = (
                Call(base + "".join(combinators), expr.args, (), replace(expr.aggregate, base=base))
                for base in ("sum", "count")
            )
            return Call("divide", (Call("toFloat64", (total,)), count))

        return replace(self, measures={name: rewrite(e, as_ratio) or e for name, e in self.measures.items()})

    def computed(self, name: str, values: Sequence[Expr]) -> Expr:
        """Return the expression of a measure, given one for each of `totals`. In a dataset, `x / 0` is NULL."""

        def known(expr: Expr) -> Expr | None:
            if isinstance(expr, Call) and expr.aggregate:
                return values[self.totals.index(Total.of(expr))]
            if isinstance(expr, Call) and expr.name in ("divide", "intDiv", "modulo") and not self.as_stored:
                a, b = (rewrite(arg, known) or arg for arg in expr.args)
                return Call(expr.name, (a, Call("nullIf", (b, Const("0")))))
            return None

        expr = rewrite(self.measures[name], known)
        assert expr
        type = self.dataset.measures[name].type
        if self.as_stored:
            return Call("_CAST", (expr, Const(literal(type.sql))))
        return Call("ifNotFinite", (expr, Const("NULL"))) if type.is_float else expr
