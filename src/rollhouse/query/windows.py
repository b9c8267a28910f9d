"""Measures over a window: each bucket merges the states of the finer buckets in the window that ends with it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from zoneinfo import ZoneInfo

from rollhouse.errors import InputError, UnanswerableError
from rollhouse.model.coverage import BEGINNING, END, SECOND, Span
from rollhouse.query.calendar import Period, start_of
from rollhouse.query.declaration import TIME, Window
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.build_sql import Regrouping
from rollhouse.query.time_axis import datetime_of, moment_of

_FINER = (Period("day"), Period("hour"), Period("minute"))
_MOST_BUCKETS = 500_000


@dataclass(frozen=True)
class Windowed:
    """A query for the finer buckets, and how its partial results are merged into one for each window."""

    query: AggregateQuery
    regrouping: Regrouping
    """It gives as the time the position of the window's own bucket, among those that were asked for."""


def until_now(query: AggregateQuery, window: Window) -> AggregateQuery:
    """End a range that has the present with it, or the last window of `this month` would be of days yet to come."""
    assert query.axis
    now = datetime.now(ZoneInfo(query.zone))
    if not query.span.start <= moment_of(now) < query.span.end:
        return query
    return replace(query, span=query.span & Span(end=query.axis.rounded(_step(query, window).ceil(now))))


def last_window(query: AggregateQuery, window: Window) -> AggregateQuery:
    """Return a query without a grain, for the window that ends with its range, or else with the present."""
    assert query.axis
    to = datetime_of(query.span.end, query.zone) or datetime.now(ZoneInfo(query.zone))
    end = _step(query, window).ceil(to)
    span = Span(query.axis.rounded(_start(window, end)), min(query.span.end, query.axis.rounded(end)))
    return replace(query, span=span, is_open=False)


def over_windows(
    query: AggregateQuery, window: Window, buckets: Sequence[date], listed: Callable[[str], list[date]]
) -> Windowed:
    """`buckets` are those of the query's grain and range, in order. `listed` runs a query that lists buckets."""
    grain, axis, zone = query.grain, query.axis, query.zone
    assert grain and axis
    step = min(grain, _step(query, window), key=lambda each: each.seconds)
    ends = [*(start_of(each, zone) for each in buckets[1:]), grain.following(start_of(buckets[-1], zone))]
    if query.span.end != END and (to := datetime_of(query.span.end, zone)):
        ends[-1] = min(ends[-1], step.ceil(to), key=moment_of)
    starts = [_start(window, each) for each in ends]
    options = (each for each in (grain, *_FINER) if each.seconds <= grain.seconds)
    fine = next((each for each in options if all(map(each.starts_at, starts))), _FINER[-1])
    firsts, lasts = sorted(map(moment_of, starts)), list(map(moment_of, ends))
    span = Span(firsts[0], min(query.span.end, lasts[-1]))
    if (span.end - span.start) // SECOND // fine.seconds > _MOST_BUCKETS:
        raise UnanswerableError(f"the windows are made of more than {_MOST_BUCKETS:,} buckets; narrow the range")
    sources = listed(axis.buckets(fine, Span(max(0, span.start), span.end)))
    moments = [moment_of(start_of(each, zone)) for each in sources]
    numbers = [
        int(each.timestamp()) if isinstance(each, datetime) else (each - date(1970, 1, 1)).days for each in sources
    ]

    def position(edges: list[int]) -> str:
        positions = [bisect_right(edges, each) for each in moments]
        return f"transform(toInt64({Regrouping.key(0)}), {numbers}, {positions}, toUInt32(0))"

    start = BEGINNING if query.span.start == BEGINNING else axis.rounded(min(starts, key=moment_of))
    groups = {**query.groups, TIME: query.bucket(fine)}
    return Windowed(
        replace(query, grain=fine, groups=groups, span=Span(start, span.end)),
        Regrouping(((TIME, "___window"),), f"ARRAY JOIN range({position(lasts)}, {position(firsts)}) AS ___window"),
    )


def _step(query: AggregateQuery, window: Window) -> Period:
    """Return the unit by which a window moves."""
    assert query.axis
    if query.axis.has_dates and not window.period.is_of_days:
        raise InputError(f"the time of {query.dataset.name} is a date, so its windows are days or longer")
    return _FINER[0] if window.period.is_of_days else Period(window.period.unit)


def _start(window: Window, end: datetime) -> datetime:
    if not window.is_to_date:
        return window.period.after(end, -1)
    return window.period.floor(datetime.fromtimestamp(end.timestamp() - 1, end.tzinfo))
