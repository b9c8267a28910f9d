"""Recognise the time buckets that an expression makes, and tell whether one kind of bucket fits inside another."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from enum import IntEnum
from functools import cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from rollhouse.model.pipeline import Table
from rollhouse.sql.expr import Call, Const, Expr, Ref, columns_of

_SECOND = 10**9
_HOUR, _DAY = 3600 * _SECOND, 86400 * _SECOND
_MONDAY, _SUNDAY = 4, 3
"""The number of days from 1 January 1970 to the first Monday, and to the first Sunday."""


class Unit(IntEnum):
    NUMBER = 0
    """For a number that is rounded down, such as epoch milliseconds."""
    NANOSECOND = 1
    """Counted from 1970 in UTC, whatever the time zone. The engine counts seconds and minutes in this way."""
    HOUR = 2
    """Counted in local time, from each midnight."""
    DAY = 3
    MONTH = 4


@dataclass(frozen=True)
class Bucketing:
    """A division of time into buckets of `size` units.

    One of the buckets starts `phase` units after 1970, or, for months, after the year 0.
    """

    unit: Unit
    size: int = 1
    phase: int = 0
    zone: str | None = None
    """None for a date, which has no time zone, and for a time whose zone is unknown."""

    def lies_inside(self, outer: "Bucketing") -> bool:
        """Tell whether each of these buckets lies wholly inside one bucket of `outer`.

        >>> day, week, month = Bucketing(Unit.DAY), Bucketing(Unit.DAY, 7), Bucketing(Unit.MONTH)
        >>> day.lies_inside(month), week.lies_inside(month)
        (True, False)
        """
        if self.unit is outer.unit is Unit.HOUR and _is_same_zone(self.zone, outer.zone):
            # Where the clocks have moved by part of an hour, the engine's functions disagree about that hour.
            is_regular = self.zone is None or len({each % 3600 for each in _offsets(self.zone)}) == 1
            return outer.size >= 24 or (is_regular and outer.size % self.size == 0)
        if self.unit is outer.unit and (self.unit <= Unit.NANOSECOND or _is_same_zone(self.zone, outer.zone)):
            return outer.size % self.size == 0 and (outer.phase - self.phase) % self.size == 0
        if Unit.NUMBER in (self.unit, outer.unit):
            return False
        if Unit.HOUR <= self.unit < outer.unit and _is_same_zone(self.zone, outer.zone):
            return self.unit is Unit.HOUR or self.size == 1
        own, (period, phases) = self._in_utc(), outer._edges()
        return own is not None and period % own.size == 0 and all((p - own.phase) % own.size == 0 for p in phases)

    def _edges(self) -> tuple[int, set[int]]:
        """Return a period and a set of phases, in nanoseconds, such that every bucket starts at one of those phases."""
        if self.unit is Unit.NANOSECOND:
            return self.size, {self.phase}
        period = {Unit.HOUR: math.gcd(self.size, 24) * _HOUR, Unit.DAY: self.size * _DAY}.get(self.unit, _DAY)
        start = self.phase * _DAY if self.unit is Unit.DAY else 0
        return period, {(start - offset * _SECOND) % period for offset in _offsets(self.zone)}

    def _in_utc(self) -> "Bucketing | None":
        """Return evenly spaced buckets in UTC that each contain whole buckets of these, if there are any."""
        period, phases = self._edges()
        is_even = self.unit in (Unit.NANOSECOND, Unit.DAY) or (self.unit is Unit.HOUR and 24 % self.size == 0)
        return Bucketing(Unit.NANOSECOND, period, min(phases)) if is_even and len(phases) == 1 else None


@dataclass(frozen=True)
class Bucket:
    """An expression, described as a function of the time or number `of` that is constant within each bucket."""

    of: Expr
    bucketing: Bucketing
    is_distinct: bool = True
    """Whether each bucket has a value of its own. True for `toStartOfHour`, and false for `toHour`."""
    is_inside: bool = True
    """Whether the value is itself a time, date or number inside the bucket. False for `toYYYYMM`."""
    zone: str | None = None
    """The time zone in which an enclosing function would read the value."""

    def decides(self, other: "Bucket") -> bool:
        """Tell whether rows that agree on this expression also agree on `other`."""
        return self.is_distinct and self.of == other.of and self.bucketing.lies_inside(other.bucketing)


def _seconds(count: float) -> Bucketing:
    return Bucketing(Unit.NANOSECOND, round(count * _SECOND))


_INTERVALS = {
    **{"nanosecond": _seconds(1e-9), "microsecond": _seconds(1e-6), "millisecond": _seconds(1e-3)},
    **{"second": _seconds(1), "minute": _seconds(60), "hour": Bucketing(Unit.HOUR), "day": Bucketing(Unit.DAY)},
    **{"week": Bucketing(Unit.DAY, 7, _MONDAY), "year": Bucketing(Unit.MONTH, 12)},
    **{"month": Bucketing(Unit.MONTH, 1, 1900 * 12), "quarter": Bucketing(Unit.MONTH, 3, 1900 * 12)},
}
_ROUNDING = {
    **{f"toStartOf{unit.capitalize()}": bucketing for unit, bucketing in _INTERVALS.items()},
    **dict.fromkeys(["toStartOfFiveMinutes", "toStartOfFiveMinute"], _seconds(300)),
    **{"toStartOfTenMinutes": _seconds(600), "toStartOfFifteenMinutes": _seconds(900), "timeSlot": _seconds(1800)},
    **dict.fromkeys(["toDate", "toDate32", "DATE"], _INTERVALS["day"]),
    **dict.fromkeys(["toMonday", "toLastDayOfWeek"], _INTERVALS["week"]),
    "toLastDayOfMonth": _INTERVALS["month"],
}
"""Functions that return a time inside the bucket."""
_NUMBERING = {
    **{f"toUnixTimestamp64{unit}": _INTERVALS[f"{unit.lower()}second"] for unit in ("Milli", "Micro", "Nano")},
    **{f"toRelative{unit.capitalize()}Num": _INTERVALS[unit] for unit in ("second", "minute", "day", "month")},
    **{"toUnixTimestamp": _seconds(1), "toYYYYMMDD": _INTERVALS["day"], "toYearWeek": _INTERVALS["week"]},
    **{"toYYYYMM": _INTERVALS["month"], "toYear": _INTERVALS["year"]},
}
"""Functions that give each bucket a number of its own, and a later bucket a greater one."""
_REPEATING = {
    **{"toSecond": _seconds(1), "toMinute": _seconds(60), "toHour": _INTERVALS["hour"]},
    **dict.fromkeys(["toDayOfWeek", "toDayOfMonth", "toDayOfYear", "toWeek"], _INTERVALS["day"]),
    **dict.fromkeys(["toISOWeek", "toISOYear", "toStartOfISOYear"], _INTERVALS["week"]),
    **{"toMonth": _INTERVALS["month"], "monthName": _INTERVALS["month"], "toQuarter": _INTERVALS["quarter"]},
}
"""Functions that are constant within a bucket, but repeat their values in other buckets."""
_WITH_MODE = ("toStartOfWeek", "toLastDayOfWeek", "toYearWeek")
_BY_INTERVAL = ("toStartOfInterval", "date_bin", "time_bucket")
_BY_UNIT = ("dateTrunc", "DATE_TRUNC", "date_trunc")
_CASTS = ("CAST", "_CAST")
_TIME_TYPE = re.compile(r"'(?:\w+\()*(DateTime64|DateTime|Date32|Date)(?:\((\d)?(?:, )?(?:\\'(.+)\\')?\))?\)*'")
_FROM_EPOCH_OR_TEXT = re.compile(r"toDateTime(32|64)?|fromUnixTimestamp(64\w+)?|parseDateTime\w*BestEffort\w*|now(64)?")
_SHIFT = re.compile(r"plus|minus|(add|subtract)[A-Z]\w+s")
_KEEPS_ORDER = re.compile(
    r"toDateTime(32|64)?|toTime[zZ]one|fromUnixTimestamp64\w+|toRelative\w+Num|toStartOfISOYear|tumbleStart"
    r"|toU?Int(32|64|128)|toFloat64|assumeNotNull|floor|toYYYYMMDDhhmmss"
)
_ORDERED_TYPE = re.compile(r"'(\w+\()*(Date|U?Int(32|64|128)|Float64|Decimal).*")

GRAINS = {
    "minute": ("toStartOfMinute", 60),
    "hour": ("toStartOfHour", 3600),
    "day": ("toDate", 86400),
    "week": ("toMonday", 7 * 86400),
    "month": ("toStartOfMonth", 28 * 86400),
    "quarter": ("toStartOfQuarter", 90 * 86400),
    "year": ("toStartOfYear", 365 * 86400),
}
"""The grains that a dataset offers, each with its function and roughly the seconds in its shortest bucket."""


def bucket_of(expr: Expr, table: Table) -> Bucket:
    """Describe `expr`, which is over the columns of `table`. An unknown function is described as a bucket of itself."""
    if isinstance(expr, Ref) and (column := table.columns.get(expr.name)) and column.type.is_time:
        type = column.type.bare
        if type.name in ("Date", "Date32"):
            return Bucket(expr, Bucketing(Unit.DAY))
        scale = int(str(type.parameters[0])) if type.name == "DateTime64" else 0
        return Bucket(expr, _seconds(10**-scale), zone=type.zone or table.definition.timezone)
    found = _of_call(expr, table) if isinstance(expr, Call) and expr.args else None
    return found or Bucket(expr, Bucketing(Unit.NANOSECOND), zone=_zone_of_result(expr, table))


def time_bucket_of(expr: Expr, table: Table) -> Bucket:
    """Like `bucket_of`, but see through a time's seconds since 1970, as in `intDiv(toUInt32(at), 60)`."""
    bucket = bucket_of(expr, table)
    match bucket.of:
        case Call("toUInt32" | "toUInt64" | "toInt64" | "toUnixTimestamp", (time,)):
            inner, is_rounded = bucket_of(time, table), bucket.bucketing.unit is Unit.NUMBER
            seconds = _seconds(bucket.bucketing.size if is_rounded else 1)
            if inner.is_inside and inner.zone and inner.bucketing.lies_inside(_seconds(1)):
                return Bucket(inner.of, seconds, is_inside=False) if is_rounded or bucket.of == expr else bucket
    return bucket


def zone_of(expr: Expr, table: Table) -> str | None:
    """Return the time zone of a time, or the one in which a date was taken from a time. None if it is unknown."""
    return bucket_of(expr, table).zone


def reads_zone(expr: Expr, times: Collection[str]) -> bool:
    """Tell whether `expr` is a call whose value depends on the time zone of one of the columns in `times`."""
    if (
        not isinstance(expr, Call)
        or expr.aggregate
        or not any(isinstance(a, Ref) and a.name in times for a in expr.args)
    ):
        return False
    names_zone = "/" in (last := _text(expr.args[-1]) or "") or last == "UTC"
    return not (names_zone or expr.name.startswith("toUnixTimestamp"))


def is_calendar_function(call: Call) -> bool:
    """Tell whether `call` takes a time as its first argument, and is constant for a minute or longer."""
    bucketing = (_ROUNDING | _NUMBERING | _REPEATING).get(call.name)
    return bucketing is not None and (bucketing.unit > Unit.NANOSECOND or bucketing.size >= 60 * _SECOND)


def is_monotonic_in(expr: Expr, column: str) -> bool:
    """Tell whether `expr` depends on `column` alone, and never decreases as that grows.

    >>> is_monotonic_in(Call("toDate", (Ref("at"),)), "at"), is_monotonic_in(Call("toHour", (Ref("at"),)), "at")
    (True, False)
    """
    match expr:
        case Call("minus", (whole, Call("modulo", (same, Const())))) if whole == same:
            return is_monotonic_in(whole, column)
        case Call("intDiv" | "divide" | "multiply", (whole, factor)) if not columns_of(factor):
            return _is_positive(factor) and is_monotonic_in(whole, column)
        case Call("multiply", (factor, whole)):
            return _is_positive(factor) and is_monotonic_in(whole, column)
        case Call("CAST" | "_CAST", (value, type)):
            return bool(_ORDERED_TYPE.fullmatch(type.sql)) and is_monotonic_in(value, column)
        case Call(name, args):
            varying = [n for n, arg in enumerate(args) if columns_of(arg)]
            keeps_order = name in (*_ROUNDING, *_NUMBERING, *_BY_INTERVAL, *_BY_UNIT) or _KEEPS_ORDER.fullmatch(name)
            is_shift = _SHIFT.fullmatch(name) and (varying == [0] or name == "plus")
            return bool(keeps_order or is_shift) and len(varying) == 1 and is_monotonic_in(args[varying[0]], column)
    return expr == Ref(column)


def _of_call(call: Call, table: Table) -> Bucket | None:
    time, *rest = call.args
    if call.name in ("intDiv", "multiply", "minus"):
        return _of_number(call)
    if call.name in ("assumeNotNull", "toNullable", "materialize", "toLowCardinality"):
        return None if call.name == "assumeNotNull" else bucket_of(time, table)
    if call.name in (*_CASTS, "toDateTime", "toDateTime64", "toTimeZone", "toTimezone"):
        return _converted(call, table)
    bucketing = (_ROUNDING | _NUMBERING | _REPEATING).get(call.name)
    if call.name in _BY_UNIT and rest:
        bucketing, (time, *rest) = _INTERVALS.get((_text(time) or "").lower()), rest
    elif call.name in _BY_INTERVAL and rest:
        bucketing = _interval(rest.pop(0))
    elif call.name in (*_WITH_MODE, "toWeek", "toDayOfWeek"):
        mode = int(rest.pop(0).sql) if rest and rest[0].sql.isdecimal() else 0
        starts_on_monday = mode % 2 or call.name not in _WITH_MODE
        bucketing = bucketing if starts_on_monday else Bucketing(Unit.DAY, 7, _SUNDAY)
    zone = _text(rest.pop()) if rest and _text(rest[-1]) else None
    if bucketing is None or rest:  # Such as an origin for the intervals.
        return None
    bucket = _rounded(time, bucketing, zone, table)
    return bucket and replace(
        bucket,
        is_distinct=bucket.is_distinct and call.name not in _REPEATING,
        is_inside=bucket.is_inside and call.name not in _REPEATING | _NUMBERING,
    )


def _rounded(time: Expr, bucketing: Bucketing, zone: str | None, table: Table) -> Bucket | None:
    """Describe `time`, rounded down. Two roundings count as one if the buckets of either lie inside the other's."""
    inner = bucket_of(time, table)
    is_moved = zone is not None and not _is_same_zone(zone, inner.zone)
    zone = zone or inner.zone
    if bucketing.unit is Unit.NANOSECOND and bucketing.size > _SECOND and any(each % 60 for each in _offsets(zone)):
        return None  # The engine then counts minutes on the zone's clock.
    bucketing = replace(bucketing, zone=zone if bucketing.unit > Unit.NANOSECOND else None)
    if inner.is_inside and not (is_moved and inner.bucketing.unit >= Unit.DAY):
        if inner.bucketing.lies_inside(bucketing):
            return Bucket(inner.of, bucketing, zone=zone)
        if bucketing.lies_inside(inner.bucketing):
            return replace(inner, zone=zone)
    return Bucket(time, bucketing, zone=zone)


def _converted(call: Call, table: Table) -> Bucket | None:
    """Describe a conversion of a time to another type or time zone."""
    time, *rest = call.args
    inner = bucket_of(time, table)
    if call.name in _CASTS:
        if not (found := _TIME_TYPE.fullmatch(rest[0].sql)):
            return None
        kind, scale, zone = found.groups()
        zone = zone or (table.definition.timezone if call.name == "_CAST" else None)  # CAST keeps the value's zone.
    else:
        kind, zone = "DateTime", _text(rest[-1]) if rest else None
        scale = "9" if call.name.lower() == "totimezone" else rest[0].sql if rest and rest[0].sql.isdecimal() else None
    if not inner.is_inside or (inner.zone is None and inner.bucketing.unit <= Unit.NANOSECOND):
        return None  # It may be a number or text.
    if kind in ("Date", "Date32"):
        return _rounded(time, Bucketing(Unit.DAY), None, table)
    if inner.bucketing.unit >= Unit.DAY:
        # A date becomes its midnight in the new zone, which lies in its bucket only if that is the zone it came from.
        zone = zone or table.definition.timezone
        is_same = _is_same_zone(zone, inner.zone)
        return inner if is_same else replace(inner, is_inside=False, zone=zone if call.name == "_CAST" else None)
    return _rounded(time, _seconds(10 ** -int(scale or 0)), zone, table)


def _of_number(expr: Expr) -> Bucket | None:
    match expr:
        case Call("intDiv", (number, Const(size))) if size.isdecimal() and int(size):
            return Bucket(number, Bucketing(Unit.NUMBER, int(size)), is_inside=False)
        case Call("minus", (number, Call("modulo", (same, step)))) if number == same:
            return _of_number(Call("multiply", (Call("intDiv", (number, step)), step)))
        case Call("multiply", (Call("intDiv") as number, Const(factor))) if factor.isdecimal() and int(factor):
            found = _of_number(number)
            return found and replace(found, is_inside=found.bucketing.size == int(factor))
    return None


def _zone_of_result(expr: Expr, table: Table) -> str | None:
    if isinstance(expr, Call) and _FROM_EPOCH_OR_TEXT.fullmatch(expr.name):
        named = next(filter(None, map(_text, expr.args[-1:])), None)
        is_plain = all(isinstance(arg, Ref) or not columns_of(arg) or _is_arithmetic(arg) for arg in expr.args)
        return named or (table.definition.timezone if is_plain else None)
    return zone_of(expr.args[0], table) if isinstance(expr, Call) and _SHIFT.fullmatch(expr.name) else None


def _is_arithmetic(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.name in ("divide", "intDiv", "multiply", "toInt64", "toUInt32", "toUInt64")


def _interval(step: Expr) -> Bucketing | None:
    match step:
        case Call(name, (Const(count),)) if count.strip("'").isdecimal():
            bucketing = _INTERVALS.get(name.removeprefix("toInterval").lower())
            return bucketing and replace(bucketing, size=bucketing.size * int(count.strip("'")))
    return None


def _text(expr: Expr) -> str | None:
    return expr.sql[1:-1] if isinstance(expr, Const) and expr.sql.startswith("'") else None


def _is_positive(constant: Expr) -> bool:
    if isinstance(constant, Call):
        return constant.name in ("multiply", "plus") and all(map(_is_positive, constant.args))
    return bool(re.fullmatch(r"[\d.]*[1-9][\d.e+]*", constant.sql))


@cache
def _is_same_zone(a: str | None, b: str | None) -> bool:
    return a == b or _sampled_offsets(a) == _sampled_offsets(b) != ()


@cache
def _offsets(zone: str | None) -> frozenset[int]:
    """Return the offsets from UTC, in seconds, that a zone has had. An unknown zone may have any quarter hour."""
    return frozenset(_sampled_offsets(zone) or range(0, 86400, 900))


@cache
def _sampled_offsets(zone: str | None) -> tuple[int, ...]:
    """Sample a zone's offset every three days, from 1970 until its rules only repeat. Empty for an unknown zone."""
    try:
        rules = ZoneInfo(zone or "")
    except (ZoneInfoNotFoundError, ValueError):
        return ()
    offsets = (datetime.fromtimestamp(second, rules).utcoffset() for second in range(0, 1 << 31, 3 * 86400 + 3600))
    return tuple(int(each.total_seconds()) for each in offsets if each is not None)
