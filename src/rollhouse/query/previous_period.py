"""The period that `compare` sets beside a request's range, and which of its buckets goes with which."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta

from rollhouse.errors import InputError
from rollhouse.model.coverage import BEGINNING, END, Span
from rollhouse.query.calendar import Period, start_of
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.time_axis import datetime_of

SUFFIX = "_previous"
_MONTH, _DAY = Period("month"), Period("day")


@dataclass(frozen=True)
class PreviousPeriod:
    query: AggregateQuery
    """The request's, moved back."""
    distance: Period | timedelta

    @classmethod
    def of(cls, query: AggregateQuery, compare: str) -> "PreviousPeriod":
        start, end = (datetime_of(each, query.zone) for each in query.span)
        if not (query.axis and start and end and query.span.start != BEGINNING and query.span.end != END):
            raise InputError("compare needs a range with both ends")
        grain, distance = query.grain, _length(start, end, query.grain)
        if compare == "year":
            distance = Period("week", 52) if grain == Period("week") else Period("year")
        if grain and not _is_whole(distance, grain):
            raise InputError("to compare with the previous period, the range has to be as long as whole buckets")
        # The end of 28 February in a leap year has no day of its own in the year before.
        ends = _moved(start, distance, -1), _moved(end, distance, -1)
        if isinstance(distance, Period) and distance.unit == "year" and ends[1].day != end.day:
            ends = ends[0], _DAY.following(_DAY.floor(ends[1]))
        return cls(replace(query, span=Span(*map(query.axis.rounded, ends)), having=()), distance)

    def counterpart(self, bucket: date) -> date | None:
        """Return the bucket of the request's range that goes with one of this period. 29 February may have none."""
        start = start_of(bucket, self.query.zone)
        later = _moved(start, self.distance, 1)
        if _moved(later, self.distance, -1).timestamp() != start.timestamp():
            return None
        assert self.query.grain
        if not isinstance(bucket, datetime):
            return later.date()
        return later.astimezone(UTC) if self.query.grain.starts_at(later) else None


def _length(start: datetime, end: datetime, grain: Period | None) -> Period | timedelta:
    """Months and days differ in length, so a range of whole ones is measured in them."""
    if _MONTH.starts_at(start) and _MONTH.starts_at(end) and grain != Period("week"):
        return Period("month", (end.year - start.year) * 12 + end.month - start.month)
    if start.time() == end.time() or (_DAY.starts_at(start) and _DAY.starts_at(end)):
        return Period("day", (end.date() - start.date()).days)
    return end.astimezone(UTC) - start.astimezone(UTC)


def _is_whole(distance: Period | timedelta, grain: Period) -> bool:
    if isinstance(distance, timedelta):
        return not grain.is_of_days and not distance % timedelta(seconds=grain.seconds)
    if grain.seconds <= _DAY.seconds or distance.unit in (grain.unit, "year"):
        return True
    per_bucket = {("day", "week"): 7, ("month", "quarter"): 3, ("month", "year"): 12}.get((distance.unit, grain.unit))
    return bool(per_bucket and distance.count % per_bucket == 0)


def _moved(when: datetime, distance: Period | timedelta, times: int) -> datetime:
    if isinstance(distance, timedelta):
        return (when.astimezone(UTC) + distance * times).astimezone(when.tzinfo)
    moved = distance.after(when, times)
    return _DAY.floor(moved) if _DAY.starts_at(when) else moved
