"""Times and ranges that are named from now, such as `now-6h` and `last 7 days`. `now` has the request's zone."""

import re
from datetime import datetime

from rollhouse.query.calendar import Period

_DAY = Period("day")
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_TO_DATE = {"wtd": "week", "mtd": "month", "qtd": "quarter", "ytd": "year"}


def relative_time(text: str, now: datetime) -> datetime | None:
    """
    >>> now = datetime.fromisoformat("2026-03-10T09:30Z")
    >>> [f"{relative_time(each, now):%d %H:%M}" for each in ("yesterday", "-6h", "2 days ago", "now-1d/d")]
    ['09 00:00', '10 03:30', '08 09:30', '09 00:00']
    >>> f"{relative_time('now/6h', now):%H:%M}", relative_time("now/7h", now)
    ('06:00', None)
    >>> f"{relative_time('now/mo/w', now):%m-%d}"
    '02-23'
    """
    text = re.sub(r"(.+) ago", r"-\1", _plain(text))
    found = re.fullmatch(r"(now|yesterday|today|tomorrow)? ?(?:([-+]) ?(\d+ ?[a-z]+))?((?:/\d*[a-z]+)*)", text)
    if not (found and (found[1] or found[2])):
        return None
    origin, sign, length, rounding = found.groups()
    when = _DAY.floor(_DAY.after(now, _DAYS[origin])) if origin in _DAYS else now
    period, units = Period.read(length or "day"), [*map(_grain, rounding.split("/")[1:])]
    if not (period and all(units)):
        return None
    when = period.after(when, int(f"{sign}1")) if sign else when
    for unit in filter(None, units):
        when = unit.floor(when)
    return when


def relative_range(text: str, now: datetime) -> tuple[datetime, datetime] | None:
    """Return whole units of the calendar. With a number, the last of them is the present one.

    >>> now = datetime.fromisoformat("2026-03-10T09:30Z")
    >>> ["{:%m-%d} to {:%m-%d}".format(*relative_range(each, now)) for each in ("last 7 days", "last month", "mtd")]
    ['03-04 to 03-11', '02-01 to 03-01', '03-01 to 03-11']
    """
    text = {"today": "this day", "yesterday": "last day"}.get(text := _plain(text), text)
    if unit := unit_to_date(text):
        return unit.floor(now), _DAY.following(_DAY.floor(now))
    found = re.fullmatch(r"(?:the )?(this |last |past |previous |)(.+)", text)
    if not (found and (period := Period.read(found[2]))):
        return None
    unit, has_number = Period(period.unit), found[2][0].isdecimal()
    start = unit.floor(now)
    if found[1] in ("last ", "previous ") and not has_number:
        return unit.floor(unit.after(start, -1)), start
    if (found[1] == "this " and not has_number) or (has_number and found[1] in ("", "last ", "past ")):
        return unit.floor(unit.after(start, 1 - period.count)), unit.following(start)
    return None


def unit_to_date(text: str) -> Period | None:
    """Read `month to date` or `mtd`, and the like."""
    text = _plain(text).replace("-", " ")
    found = Period.read(_TO_DATE.get(text) or (text.removesuffix(" to date") if text.endswith(" to date") else ""))
    return found if found and found.count == 1 else None


def _grain(text: str) -> Period | None:
    try:
        return Period.read_grain(text if text[0].isdecimal() else f"1{text}")
    except ValueError:
        return None


def _plain(text: str) -> str:
    return " ".join(text.lower().replace("_", " ").split())
