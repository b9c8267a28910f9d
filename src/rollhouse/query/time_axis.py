"""Convert between moments, buckets and SQL for a dataset's time column.

The engine evaluates each bucket's own SQL to find its edges, so time zones and their changes need no model here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy

from rollhouse.errors import EngineError, InputError
from rollhouse.model.buckets import GRAINS, is_monotonic_in
from rollhouse.model.coverage import BEGINNING, END, EPOCH_UNITS, SECOND, Span
from rollhouse.model.pipeline import cast
from rollhouse.query.calendar import Period
from rollhouse.query.request import read_time
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Const, Expr, Ref, substitute
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type
from rollhouse.verify.cutoffs import last_second

MOMENT = Ref("__time")
"""The placeholder for the dataset's time in a bucket's expression."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_BLOCK = 400 * 86400
"""How many seconds are searched in one query. A block is longer than any bucket."""
_BLOCKS = (1 << 32) // _BLOCK
_LAST_PROBED = 62
"""The block that contains 2038. After it, the rules of time zones only repeat."""
_STRIDE = 887
"""The seconds between samples: a prime just under 15 minutes, the least by which two zones' buckets differ."""


def moment_of(when: datetime) -> int:
    return (when - _EPOCH) // timedelta(microseconds=1)


def read_span(start: object, end: object, zone: str) -> Span:
    """Read the ends of a range as a user writes them. One without an offset is in `zone`."""
    try:
        times = [read_time(each) for each in (start, end)]
    except ValueError as error:
        raise InputError(str(error)) from None
    return Span(*(moment_of(each if each.tzinfo else each.replace(tzinfo=ZoneInfo(zone))) for each in times))


def datetime_of(moment: int, zone: str) -> datetime | None:
    """Return None for an open end, and for a moment outside the years 1 to 9999."""
    try:
        return (_EPOCH + timedelta(microseconds=moment)).astimezone(ZoneInfo(zone))
    except OverflowError:
        return None


@dataclass(frozen=True)
class TimeAxis:
    """A dataset's time column, seen in a request's time zone. A date counts as its midnight in that zone."""

    engine: Engine
    type: Type
    zone: str

    @property
    def has_dates(self) -> bool:
        return self.type.name in ("Date", "Date32")

    def bucket(self, time: Expr, grain: Period) -> Expr:
        size = [Call(f"toInterval{grain.unit.capitalize()}", (Const(str(grain.count)),))] if grain.count > 1 else []
        return Call(_function(grain), (time,) if self.has_dates else (time, *size, Const(literal(self.zone))))

    def wraps_around(self, bucket: Expr, grain: Period) -> Expr | None:
        """Return the condition that `bucket` is far from its time, because its type holds fewer years."""
        if self.type.name in ("Date", "DateTime") or not (isinstance(bucket, Call) and bucket.name == _function(grain)):
            return None
        time, zone = bucket.args[0].sql, "" if self.has_dates else f", {literal(self.zone)}"
        start = f"toDate32({bucket.sql}{'' if grain.is_of_days else zone})"
        days = f"toInt32(toDate32({time}{zone})) - toInt32({start})"
        is_far = f"{time} < '1971-01-01' OR {time} >= '2106-01-01'"
        return Const(f"(({is_far}) AND {days} NOT BETWEEN 0 AND {grain.seconds * 9 // 8 // 86400})")

    def rounded(self, bound: datetime) -> int:
        """Round `bound` up to a moment that the column's type can hold."""
        if self.has_dates:
            try:
                local = bound.astimezone(ZoneInfo(self.zone)) - timedelta(microseconds=1)
                bound = datetime.combine(local.date() + timedelta(days=1), time(), local.tzinfo)
            except OverflowError:
                return BEGINNING if bound < _EPOCH else END
        tick = 10 ** max(0, 6 - int(str(self.type.parameters[0]))) if self.type.name == "DateTime64" else SECOND
        moment = -(-moment_of(bound) // tick) * tick
        first, end = self._held
        return BEGINNING if moment <= first else END if moment >= end else moment

    def at(self, expr: Expr, moment: int) -> Expr:
        """Return `expr` with `moment` in the place of MOMENT."""
        if self.type.name == "DateTime64":
            value = f"CAST(fromUnixTimestamp64Micro(toInt64({moment})), {literal(self.type.sql)})"
        elif self._is_far_day(moment) and (local := datetime_of(moment, self.zone)):
            # As a number, for an older server would parse a day that it cannot hold as another.
            value = f"(to{self.type.name}('1970-01-01') + toInt32({(local.date() - _EPOCH.date()).days}))"
        else:
            value = self._value(str(moment // SECOND))
        return substitute(expr, {MOMENT.name: Const(value)})

    def edge(self, bucket: Expr, moment: int) -> Expr:
        """Like `at`, but evaluate a bucket to a cached literal, which is quicker to plan and recurs in requests."""
        value = self.at(bucket, moment)
        return value if bucket == MOMENT else _literal(self.engine, value)

    def whole_buckets(self, bucket: Expr, span: Span) -> Span:
        """Return the largest span inside `span` that consists of whole buckets."""
        if bucket == MOMENT and not self.has_dates:
            return span
        start, end = span
        if start != BEGINNING and not (bucket == MOMENT and self._is_far_day(start)):
            start = next(self._edges_from(bucket, start, 1), END)
        if end != END and not (bucket == MOMENT and self._is_far_day(end)):
            end = next(self._edges_from(bucket, end, -1), BEGINNING)
        return Span(start, end)

    def width(self, bucket: Expr) -> float:
        """Return the average number of seconds in a bucket."""
        return 0 if bucket == MOMENT else _BLOCK / max(1, len(self._edges(bucket, 50)))

    def agree_from(self, a: Expr, b: Expr, span: Span) -> int:
        """Return the moment from which `a` equals `b` for the rest of `span`. A zone's past offsets can part them."""
        first, last = (min(max(1, moment // SECOND // _BLOCK), _LAST_PROBED) for moment in span)
        differ = f"{self.on(a, 'second')} != {self.on(b, 'second')}"
        second = _last_difference(self.engine, differ, first, last)
        return BEGINNING if not second else END if second // _BLOCK >= last else (second + 86400) * SECOND

    def after(self, condition: Expr, now: int) -> int:
        """Return the first moment at which `condition` is false. It has to be true for all earlier moments."""
        last = _last_second(self.engine, self.on(condition, "second"), now)
        return (last + 1) * SECOND if last else BEGINNING

    def epoch(self, time: Expr, column: Column) -> Expr | None:
        """Return the value of the epoch number `column` at MOMENT, if `time` is computed from that column alone."""
        if self.has_dates or not column.type.is_number or not is_monotonic_in(time, column.name):
            return None
        for unit in (int(each) for each in EPOCH_UNITS if each >= 1):
            value = Call("multiply", (Call("toInt64", (Call("toUnixTimestamp", (MOMENT,)),)), Const(str(unit))))
            back = substitute(time, {column.name: cast(value, column.type)})
            if not _last_difference(self.engine, f"toUnixTimestamp({self.on(back, 'second')}) != second", 50, 50):
                return cast(value, column.type)
        return None

    def buckets(self, grain: Period, span: Span) -> str:
        """Return a query that lists the buckets which `span` touches."""
        first, last = span.start // SECOND, (span.end - 1) // SECOND
        step = 43200 if grain.is_of_days else min(grain.seconds, 900)
        second = f"least({first} + toInt64(number) * {step}, {last})"
        bucket = substitute(self.bucket(MOMENT, grain), {MOMENT.name: Const(self._value(second))})
        return f"SELECT DISTINCT {bucket.sql} FROM numbers({(last - first) // step + 2})"

    def on(self, expr: Expr, second: str) -> str:
        """Return the SQL of `expr` at `second`, which is SQL too."""
        return substitute(expr, {MOMENT.name: Const(self._value(second))}).sql

    @property
    def _held(self) -> Span:
        """The moments that the column's type has numbers for."""
        if self.type.name == "DateTime64":
            most = min(END, ((1 << 63) - 1) * SECOND // 10 ** int(str(self.type.parameters[0])))
            return Span(-most, most)
        if self.type.name == "Date":
            return Span(0, moment_of(datetime.combine(_EPOCH.date() + timedelta(1 << 16), time(), ZoneInfo(self.zone))))
        return Span() if self.has_dates else Span(0, SECOND << 32)

    def _is_far_day(self, moment: int) -> bool:
        """Tell whether `moment` is a request's bound on dates, outside the years in which edges are searched."""
        is_early = moment // SECOND < 2 * 86400 and self.type.name == "Date32"
        return is_early or (self.has_dates and moment // SECOND >= _BLOCKS * _BLOCK - 86400)

    def _value(self, second: str) -> str:
        if self.has_dates:
            return f"CAST(toDate(toDateTime({second}, {literal(self.zone)})), {literal(self.type.sql)})"
        moment = f"toDateTime({second}, {literal(self.type.zone)})" if self.type.zone else f"toDateTime({second})"
        return moment if self.type.name == "DateTime" else f"CAST({moment}, {literal(self.type.sql)})"

    def _edges_from(self, bucket: Expr, moment: int, direction: int) -> Iterator[int]:
        second = min(max(0, -(-moment // SECOND) if direction > 0 else moment // SECOND), 1 << 32)
        block = min(second // _BLOCK, _BLOCKS - 1)
        for each in (block, block + direction):
            edges = self._edges(bucket, each) if 0 <= each < _BLOCKS else numpy.empty(0)
            index = numpy.searchsorted(edges, second) if direction > 0 else numpy.searchsorted(edges, second + 1) - 1
            if 0 <= index < len(edges):
                yield int(edges[index]) * SECOND

    def _edges(self, bucket: Expr, block: int) -> "numpy.typing.NDArray[numpy.int64]":
        return _minutes(self.engine, f"{self.on(bucket, 'second')} > {self.on(bucket, 'second - 1')}", block)


def _function(grain: Period) -> str:
    return GRAINS[grain.unit][0] if grain.count == 1 else "toStartOfInterval"


@lru_cache(maxsize=128)
def _minutes(engine: Engine, condition: str, block: int) -> "numpy.typing.NDArray[numpy.int64]":
    """Return the whole minutes in a block that meet `condition`, as seconds since 1970."""
    data = engine.output(
        f"SELECT toInt64({block * _BLOCK} + number * 60) AS second FROM numbers({_BLOCK // 60}) "
        f"WHERE second > 86400 AND {condition} ORDER BY second",
        "RowBinary",
    )
    return numpy.frombuffer(data, numpy.int64)


@lru_cache(maxsize=4096)
def _last_difference(engine: Engine, condition: str, first: int, last: int) -> int:
    """Return the last sampled second in the blocks `first` to `last` that meets `condition`, or 0."""
    end = (last + 1) * _BLOCK - 1
    try:
        found = engine.rows(
            f"SELECT toUInt32({end} - number * {_STRIDE}) AS second FROM numbers({(end - first * _BLOCK) // _STRIDE}) "
            f"WHERE {condition} LIMIT 1 SETTINGS max_threads = 1, max_block_size = 8192"
        )
    except EngineError as error:
        if is_transient(error):
            raise
        return end
    return int(found[0][0]) if found else 0


@lru_cache(maxsize=4096)
def _literal(engine: Engine, value: Expr) -> Expr:
    type, text, number = engine.rows(f"SELECT toTypeName({value.sql} AS v), toString(v), toInt64(v)")[0]
    return Const(literal(text if type in ("Date", "Date32") else number)) if "DateTime64" not in type else value


_last_second = lru_cache(maxsize=256)(last_second)
