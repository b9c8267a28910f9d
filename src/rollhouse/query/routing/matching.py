"""Match a query against one table: rewrite it over that table's columns, or say why the table cannot answer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations

from rollhouse.errors import EngineError
from rollhouse.model.aggregates import FUNCTIONS
from rollhouse.model.buckets import Unit, is_calendar_function, is_monotonic_in, time_bucket_of
from rollhouse.model.coverage import BEGINNING, END, Span
from rollhouse.model.pipeline import Table
from rollhouse.model.totals import Total, all_of, conjuncts, rewrite
from rollhouse.query.dataset import Field, type_of
from rollhouse.query.filters import Condition
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.candidates import Candidate, Contents, UnusableError
from rollhouse.query.routing.coverage import over_moment
from rollhouse.query.time_axis import MOMENT, TimeAxis
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Const, Expr, Ref, columns_of, show, subexpressions, substitute
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type

_ORDINARY = Span(10**14, 4 * 10**15)
"""From 1973 to 2096, in which no bucket wraps around."""
_MINUTE = 60 * 10**9


@dataclass(frozen=True)
class TimeKey:
    """The expression by which a table's rows are filtered by time."""

    stored: Expr
    bucket: Expr = MOMENT
    """`stored` as a function of the dataset's time. It is the time itself unless the table has buckets."""
    coarser: tuple["TimeKey", ...] = ()
    """Other columns of the table's key that follow the time. A condition on them only lets the engine skip rows."""

    def within(self, axis: TimeAxis, span: Span) -> list[Expr]:
        """Return the conditions that select `span`, which must consist of whole buckets."""
        bounds = (("greaterOrEquals", span.start), ("less", span.end))
        found = [Call(op, (self.stored, axis.edge(self.bucket, at))) for op, at in bounds if at not in (BEGINNING, END)]
        for key in self.coarser if span & _ORDINARY == span else ():
            bounds = (("greaterOrEquals", span.start), ("lessOrEquals", span.end - 1))
            found += [Call(op, (key.stored, axis.at(key.bucket, at))) for op, at in bounds]
        return [*found]


@dataclass(frozen=True)
class TotalSql:
    """The expressions that read one total from one table."""

    value: Expr
    partial: Expr
    """The partial result, to merge with other tables': a number if the total is additive, and otherwise a state."""
    is_own: bool = True
    """False if other tables give this total, and this one only fills its place in the UNION."""


@dataclass(frozen=True)
class Match:
    """A query, rewritten over the columns of one table."""

    candidate: Candidate
    groups: tuple[Expr, ...]
    conditions: tuple[Expr, ...]
    total_sqls: tuple[TotalSql, ...]
    """One for each of the query's totals."""
    time: TimeKey | None
    fits_from: int
    """The moment from which the table's buckets fit inside the query's."""
    caveat: str
    """Why the table may lack a group whose measures are all zero. Empty if it lacks none."""
    having: Expr | None = None
    """The condition that a group has rows left, if rows are taken back from the table."""

    @property
    def table(self) -> Table:
        return self.candidate.contents.table

    @property
    def columns(self) -> frozenset[str]:
        used = (*self.groups, *self.conditions, *(each.value for each in self.total_sqls))
        return frozenset[str]().union(*map(columns_of, used))


@lru_cache(maxsize=1024)
def time_key(candidate: Candidate, time: Field | None, axis: TimeAxis | None) -> TimeKey | None:
    """Return the finest key by which the table can be filtered by time, if it has one."""
    if time is None or axis is None:
        return None
    contents, moment = candidate.contents, substitute(time.expr, candidate.wanted.values)
    over = {
        name: found for name, value in contents.values.items() if (found := over_moment(contents, value, moment, axis))
    }
    buckets = [TimeKey(Ref(name), bucket) for name, bucket in over.items() if is_monotonic_in(bucket, MOMENT.name)]
    exact = time.expr if contents is candidate.wanted else rewrite(moment, contents.readers.get)
    options = [TimeKey(exact)] if exact else [*buckets, *_dates_with_hours(contents, over, axis)]
    if not (key := min(options, key=lambda each: axis.width(each.bucket), default=None)):
        return None
    indexed = {Ref(name) for each in contents.table.key for name in columns_of(each)}
    coarser = (each for each in buckets if each.stored in indexed and each.stored != key.stored)
    return replace(key, coarser=() if key.stored in indexed and contents is candidate.wanted else tuple(coarser))


def _dates_with_hours(contents: Contents, over: Mapping[str, Expr], axis: TimeAxis) -> Iterator[TimeKey]:
    """Yield a key for each date that has its hour beside it. `over` has the columns as functions of MOMENT."""
    for day, hour in permutations(over, 2):
        match over[day], _uncast(over[hour]):
            case Call("toDate", (time, *zone)), Call("toHour", args) if args == (MOMENT, *zone) and time == MOMENT:
                parts = (Call(name, (Ref(day),)) for name in ("toYear", "toMonth", "toDayOfMonth"))
                zone = zone or [Const(literal(axis.type.zone or contents.table.definition.timezone))]
                start = Call("makeDateTime", (*parts, Ref(hour), Const("0"), Const("0"), *zone))
                yield TimeKey(start, substitute(start, over))


def _uncast(hour: Expr) -> Expr:
    """Any type of integer holds an hour."""
    is_cast = isinstance(hour, Call) and hour.name == "_CAST" and "Int" in hour.args[1].sql
    return hour.args[0] if is_cast and isinstance(hour, Call) else hour


def match_table(engine: Engine, query: AggregateQuery, candidate: Candidate) -> Match:
    """Rewrite the query over the candidate's table. Raises UnusableError."""
    return _Matcher(engine, query, candidate).match()


def empty_partial(engine: Engine, query: AggregateQuery, total: Total) -> TotalSql:
    """Return an empty partial result, for a total that other tables give."""
    empty = Call("defaultValueOfTypeName", (Const(literal(partial_type(engine, query.dataset.table, total).sql)),))
    return TotalSql(empty, empty, is_own=False)


def partial_type(engine: Engine, table: Table, total: Total) -> Type:
    """Return the type in which the tables' partial results for `total` are merged."""
    return type_of(engine, table, total.call() if total.is_additive else total.call("State")).plain


class _Matcher:
    def __init__(self, engine: Engine, query: AggregateQuery, candidate: Candidate) -> None:
        self._engine, self._query, self._candidate = engine, query, candidate
        self._contents, self._wanted = candidate.contents, candidate.wanted
        self._time = time_key(candidate, query.dataset.time, query.axis)
        self._fits_from = BEGINNING
        self._caveat = ""
        self._given = frozenset[Expr]().union(
            self._wanted.where,
            *(conjuncts(self._over_base(each)) for each in query.dataset.where),
            (each.spelled(self._over_base(each.field.expr)) for each in query.conditions),
        )
        self._given |= {found for each in self._given if (found := _as_equality(each))}

    def match(self) -> Match:
        query, contents = self._query, self._contents
        if contents is self._wanted:
            groups = [each.expr for each in query.groups.values()]
            conditions = [*query.dataset.where, *query.finer, *self._filters(lambda each: each.field.expr)]
            total_sqls = [self._from_rows(total) for total in query.totals]
            return Match(self._candidate, (*groups,), (*conditions,), (*total_sqls,), self._time, BEGINNING, "")
        if self._time is None and query.span != Span():
            raise UnusableError("it has no key that follows the time")
        fixed = self._wanted.where.union(*(conjuncts(self._over_base(each)) for each in query.dataset.where))
        purpose = "WHERE" if query.as_stored else "the dataset's filter"
        conditions = [self._needed(each, purpose) for each in fixed - contents.where]
        conditions += self._filters(self._subject)
        total_sqls = [self._total_sql(total) for total in query.totals]
        # The grain comes last, since it takes the engine some time to say whether the buckets fit.
        groups = [self._group(name, each) for name, each in reversed([*query.groups.items()])][::-1]
        if contents.may_drop_keys:
            self._caveat = "a Summing table drops a key whose sums are all zero; add a count() to it"
        caveat = self._caveat if groups else ""
        having = self._has_rows() if contents.is_signed and groups else None
        return Match(
            self._candidate, (*groups,), (*conditions,), (*total_sqls,), self._time, self._fits_from, caveat, having
        )

    def _has_rows(self) -> Expr:
        count = Total("count")
        for name, total in (self._contents.totals or {}).items():
            if total == count:
                return Call(
                    "notEquals", (_from_totals(self._contents, name, count, [], Type("UInt64")).value, Const("0"))
                )
        raise UnusableError("it lacks a count(), which tells the groups whose rows are all gone")

    def _over_base(self, expr: Expr) -> Expr:
        return substitute(expr, self._wanted.values)

    def _group(self, name: str, group: Field) -> Expr:
        purpose = "GROUP BY" if self._query.as_stored else "the grain" if name == "time" else f"the dimension {name}"
        found = self._needed(self._over_base(group.expr), purpose)
        is_alike = type_of(self._engine, self._contents.table, found).plain.name == group.type.plain.name
        return found if is_alike else Call("CAST", (found, Const(literal(group.type.plain.sql))))

    def _filters(self, subject: Callable[[Condition], Expr | None]) -> Iterator[Expr]:
        for n, each in enumerate(self._query.conditions):
            if found := subject(each):
                yield each.bound(found, f"v{n}")

    def _subject(self, condition: Condition) -> Expr | None:
        """Return the expression that `condition` tests in this table, or None if all of its rows meet the condition."""
        expr = self._over_base(condition.field.expr)
        if condition.spelled(expr) in self._contents.where:
            return None
        is_scope = any(condition.field is each for each in self._query.dataset.scope.values())
        return self._needed(expr, "the scope" if is_scope else "a filter")

    def _needed(self, expr: Expr, purpose: str) -> Expr:
        if (found := rewrite(expr, self._known)) is None:
            parts = (
                part for part in subexpressions(expr) if not isinstance(part, Call | Const) and not self._known(part)
            )
            raise UnusableError(f"it lacks {show(next(parts, expr))}, for {purpose}")
        return found

    def _known(self, expr: Expr) -> Expr | None:
        if found := self._contents.readers.get(expr):
            return found
        for each in self._contents.where:
            if (
                isinstance(each, Call)
                and each.name == "equals"
                and each.args[0] == expr
                and not columns_of(each.args[1])
            ):
                return self._fixed(expr, each.args[1])
        return self._from_bucket(expr) if isinstance(expr, Call) else None

    def _fixed(self, expr: Expr, value: Expr) -> Expr | None:
        """Return the constant that the view's WHERE has required a column to equal."""
        name = self._wanted.readers.get(expr)
        if not isinstance(name, Ref):
            return None
        return Call("CAST", (value, Const(literal(self._wanted.table.columns[name.name].type.plain.sql))))

    def _from_bucket(self, expr: Call) -> Expr | None:
        """Compute a function of the time from the stored bucket, and record from when the two agree."""
        key, axis, time = self._time, self._query.axis, self._query.dataset.time
        if not (key and axis and time and key.bucket != MOMENT and columns_of(expr)):
            return None
        moment = self._over_base(time.expr)
        if not isinstance(wanted := rewrite(expr, {moment: MOMENT}.get), Call):
            return None
        if found := rewrite(expr, self._contents.readers.get):
            return found
        is_plain = is_calendar_function(wanted) and wanted.args[0] == MOMENT
        bucket = time_bucket_of(expr, self._contents.base)
        is_in_seconds = bucket.bucketing.unit <= Unit.NANOSECOND
        if not is_plain and (bucket.of != moment or (is_in_seconds and bucket.bucketing.size < _MINUTE)):
            return None
        values = {name: self._contents.values[name] for name in sorted(columns_of(key.stored))}
        stored = [time_bucket_of(each, self._contents.base) for each in values.values()]
        start, date_type = self._start_of(key)
        is_of_date = is_plain and wanted.name != "toStartOfDay" and bucket.bucketing.unit >= Unit.DAY
        if date_type and is_of_date:
            found = _of_date(wanted, start, date_type)
        else:
            zone = Const(literal(axis.zone if axis.has_dates else stored[0].zone or axis.zone))
            start = Call("toDateTime", (start, zone)) if date_type else start
            is_alike = type_of(self._engine, self._contents.table, start).bare == axis.type
            found = substitute(wanted, {MOMENT.name: start if is_alike else _cast(start, axis.type)})
        # Samples could miss the few edges of a long interval of seconds, so that has to fit by arithmetic too.
        may_fit = (
            is_plain
            or not is_in_seconds
            or any(e.of == moment and e.bucketing.lies_inside(bucket.bucketing) for e in stored)
        )
        again = rewrite(found, {key.stored: key.bucket}.get)
        fits_from = axis.agree_from(wanted, again, self._query.span) if again and may_fit else END
        if fits_from >= self._query.span.end:
            raise UnusableError(
                f"its buckets, {' and '.join(map(show, values.values()))}, do not fit into {show(expr)}"
            )
        self._fits_from = max(self._fits_from, fits_from)
        return found

    def _start_of(self, key: TimeKey) -> tuple[Expr, str]:
        """Return the start of a row's bucket, and its type if that is one of dates."""
        if isinstance(key.bucket, Call) and key.bucket.name in ("toYYYYMMDD", "toYYYYMM"):
            first = Call("plus", (Call("multiply", (key.stored, Const("100"))), Const("1")))
            return Call("YYYYMMDDToDate", (first if key.bucket.name == "toYYYYMM" else key.stored,)), "Date"
        type = type_of(self._engine, self._contents.table, key.stored).bare.name
        return key.stored, type if type in ("Date", "Date32") else ""

    def _total_sql(self, total: Total) -> TotalSql:
        contents, wanted = self._contents, total.over(self._wanted.values, self._contents.types)
        for each in contents.where - self._given:
            if each in wanted.conditions:
                self._caveat = f"it has no rows for the groups in which no event meets {show(each)}"
            elif not self._is_implied(each):
                raise UnusableError(f"it has only the events that meet {show(each)}")
        conditions = wanted.conditions - contents.where
        partial = partial_type(self._engine, self._query.dataset.table, total)
        # A function that ignores repeats gives the same over a rollup's keys as over the rows.
        own = wanted.traits
        is_of_set = own.ignores_repeats and own.is_repeatable(has_parameters=True) and not own.picks_by
        is_of_keys = is_of_set and wanted.function in FUNCTIONS and not (contents.may_drop_keys or contents.is_signed)
        if (contents.totals is None and not contents.is_signed) or (
            is_of_keys and all(rewrite(each, self._known) for each in (*wanted.args, *conditions))
        ):
            args = tuple(self._needed(arg, str(total)) for arg in wanted.args)
            conditions = frozenset(self._needed(each, str(total)) for each in conditions)
            return self._cast(self._from_rows(replace(wanted, args=args, conditions=conditions)), total, partial)
        for name, stored in (contents.totals or {}).items():
            rest = [rewrite(each, self._known) for each in conditions - stored.conditions]
            if (
                stored.state == wanted.state
                and stored.conditions - contents.where <= conditions | self._given
                and all(rest)
            ):
                total_sql = _from_totals(contents, name, wanted, [*filter(None, rest)], partial)
                return self._cast(total_sql, total, partial)
        raise UnusableError(f"it lacks {total}" + ", in a type that is exact and wide enough" * total.is_additive)

    def _from_rows(self, total: Total) -> TotalSql:
        return TotalSql(total.call(), total.call() if total.is_additive else total.call("State"))

    def _cast(self, total_sql: TotalSql, total: Total, partial: Type) -> TotalSql:
        """Cast the value and the partial result to the types that the dataset's own table would give."""
        result = type_of(self._engine, self._query.dataset.table, total.call()).plain
        try:
            value, state = (
                expr if type_of(self._engine, self._contents.table, expr).plain == type else _cast(expr, type)
                for expr, type in ((total_sql.value, result), (total_sql.partial, partial))
            )
            type_of(self._engine, self._contents.table, state)
        except EngineError as error:
            if is_transient(error):
                raise
            raise UnusableError(f"it has {total} in another type") from None
        return TotalSql(value, state)

    def _is_implied(self, condition: Expr) -> bool:
        """Tell whether a filter of the query leaves only values that meet the view's `condition`."""
        for each in self._query.conditions:
            subject = {self._over_base(each.field.expr): Ref("value")}
            if each.function in ("equals", "in") and (test := rewrite(condition, subject.get)) and columns_of(test):
                return _holds_for(self._engine, test, each.listed, each.type, each.field.type.plain)
        return False


def _as_equality(condition: Expr) -> Expr | None:
    """Superset writes `type = 'sale'` as `type IN ('sale')`."""
    match condition:
        case Call("in", (subject, Const(text) as value)) if text.startswith("'"):
            return Call("equals", (subject, value))
    return None


def _of_date(function: Call, date: Expr, type: str) -> Expr:
    """Apply a calendar function to a date, without the time zone argument, which a date does not take."""
    others = (arg for arg in function.args[1:] if not arg.sql.startswith("'"))
    return date if function.name == f"to{type}" else Call(function.name, (date, *others))


def _from_totals(contents: Contents, name: str, wanted: Total, conditions: list[Expr], partial: Type) -> TotalSql:
    type = contents.table.columns[name].type
    args: tuple[Expr, ...] = (Ref(name), all_of(conditions)) if conditions else (Ref(name),)
    where = "If" * bool(conditions)
    if type.name != "AggregateFunction":
        if wanted.is_additive:
            return TotalSql(Call(f"sum{where}", args), Call(f"sum{where}", args))
        args = (_cast(args[0], partial.inner[1]), *args[1:])
        return TotalSql(Call(wanted.function + where, args), Call(f"{wanted.function}{where}State", args))
    assert type.merged_by
    # The stored function may be the sum of counts, or `quantiles` where one quantile is wanted.
    stored = type.merged_by.name
    merge = (stored if wanted.is_additive else wanted.function + "If" * stored.endswith("If")) + "Merge"
    value = Call(merge + where, args, wanted.parameters)
    return TotalSql(value, value if wanted.is_additive else Call(f"{merge}State{where}", args, wanted.parameters))


def _cast(expr: Expr, type: Type) -> Expr:
    return Call("_CAST" if type.is_time else "CAST", (expr, Const(literal(type.sql))))


@lru_cache(maxsize=1024)
def _holds_for(engine: Engine, test: Expr, values: str, bound: str, type: Type) -> bool:
    query = (
        f"SELECT countIf(NOT ifNull({test.sql}, 0)) FROM "
        f"(SELECT CAST(arrayJoin({{values:Array({bound})}}), {literal(type.sql)}) AS value)"
    )
    try:
        return engine.output(query, "TSV", {"values": values}) == b"0\n"
    except EngineError as error:
        if is_transient(error):
            raise
        return False
