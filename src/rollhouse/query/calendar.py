"""Grains and lengths of time, as a request spells them, and stepping through a zone's calendar with them."""

import calendar
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from rollhouse.model.buckets import GRAINS

_SHORT = {"m": "minute", "min": "minute", "h": "hour", "d": "day", "w": "week", "mo": "month", "q": "quarter"}
_SHORT |= {"y": "year"}
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_DIVIDING = {"minute": 60, "hour": 24}
_LONGEST = 200 * 366 * 86400
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class Period:
    """A number of calendar units. Minutes and hours are counted on the clock of UTC, and the others on the zone's."""

    unit: str
    count: int = 1

    @classmethod
    def read(cls, text: str) -> "Period | None":
        """
        >>> Period.read("7d"), Period.read("3 Months"), Period.read("soon")
        (Period(unit='day', count=7), Period(unit='month', count=3), None)
        """
        if not (found := re.fullmatch(r"([1-9][0-9]{0,4})? ?([a-z]+?)s?", text.strip().lower())):
            return None
        unit = _SHORT.get(found[2], found[2]) if found[1] else found[2]
        period = cls(unit, int(found[1] or 1))
        return period if unit in GRAINS and period.seconds <= _LONGEST else None

    @classmethod
    def read_grain(cls, text: str) -> "Period":
        """Raises ValueError unless each day, or each hour, has whole buckets of it."""
        found = cls.read(text)
        if not found or _DIVIDING.get(found.unit, 1) % found.count:
            sizes = "minutes that divide an hour, as 5m, or hours that divide a day, as 6h"
            raise ValueError(f"{text!r:.60} is not a grain; write one of {', '.join(GRAINS)}, or {sizes}")
        whole = {cls("minute", 60): cls("hour"), cls("hour", 24): cls("day")}
        return whole.get(found, found)

    @property
    def seconds(self) -> int:
        """Roughly the length of the shortest such period."""
        return GRAINS[self.unit][1] * self.count

    @property
    def is_of_days(self) -> bool:
        return self.unit not in _DIVIDING

    def after(self, when: datetime, times: int = 1) -> datetime:
        """Move by so many periods. A day that a shorter month lacks becomes its last."""
        steps = self.count * times
        if not self.is_of_days:
            return (when.astimezone(UTC) + timedelta(seconds=GRAINS[self.unit][1] * steps)).astimezone(when.tzinfo)
        if self.unit not in _MONTHS:
            return _existing(when + timedelta(seconds=GRAINS[self.unit][1] * steps))
        year, month = divmod(when.year * 12 + when.month - 1 + _MONTHS[self.unit] * steps, 12)
        return _existing(when.replace(year, month + 1, min(when.day, calendar.monthrange(year, month + 1)[1])))

    def floor(self, when: datetime) -> datetime:
        """Return the start of the bucket of this grain that has `when`."""
        if self.unit == "minute":
            return datetime.fromtimestamp(when.timestamp() // self.seconds * self.seconds, when.tzinfo)
        if self.unit == "hour":
            hour, fold = when.hour // self.count * self.count, when.fold if self.count == 1 else 0
            return _existing(when.replace(hour=hour, minute=0, second=0, microsecond=0, fold=fold))
        day = when.date() - timedelta(when.weekday() if self.unit == "week" else 0)
        if months := _MONTHS.get(self.unit):
            day = day.replace(month=(day.month - 1) // months * months + 1, day=1)
        return _existing(datetime.combine(day, time(), when.tzinfo))

    def ceil(self, when: datetime) -> datetime:
        return self.following(self.floor((when.astimezone(UTC) - _MICROSECOND).astimezone(when.tzinfo)))

    def following(self, start: datetime) -> datetime:
        """Return the start of the bucket after the one that starts at `start`."""
        middle = start.astimezone(UTC) + timedelta(seconds=self.seconds * 1.5)
        return self.floor(middle.astimezone(start.tzinfo))

    def starts_at(self, when: datetime) -> bool:
        return self.floor(when).timestamp() == when.timestamp()


def start_of(bucket: date, zone: str) -> datetime:
    """Return a bucket as the engine gives it, a date or a time, as its first moment in `zone`."""
    local = bucket if isinstance(bucket, datetime) else _existing(datetime.combine(bucket, time(), ZoneInfo(zone)))
    return local.astimezone(ZoneInfo(zone))


def _existing(when: datetime) -> datetime:
    """A time that the clocks skip becomes a later one."""
    return when.astimezone(UTC).astimezone(when.tzinfo)
