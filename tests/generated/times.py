"""Time zones, awkward moments, and the functions that put a time in a bucket."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

ZONES = ["UTC", "Asia/Tokyo", "Asia/Kolkata", "Asia/Kathmandu", "Australia/Lord_Howe", "Europe/Berlin", "America/New_York", "America/Santiago"]  # fmt: skip
MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
"""A moment is a number of milliseconds since 1970."""
TTL_DAYS = [3, 7, 30]
_EDGES = [
    "2025-03-30T01:00Z",  # Berlin skips an hour.
    "2025-10-26T01:00Z",  # Berlin repeats one.
    "2025-11-02T06:00Z",  # New York repeats one.
    "2025-04-05T15:00Z",  # Lord Howe repeats half an hour.
    "2025-10-04T15:30Z",  # Lord Howe skips half an hour.
    "2025-09-07T04:00Z",  # Santiago skips midnight.
    "2025-01-01T00:00Z",
    "2024-03-01T00:00Z",
    "2025-06-01T00:00Z",  # A month starts on a Sunday.
    "2025-07-01T00:00Z",
]


def iso(moment):
    return datetime.fromtimestamp(moment / 1000, UTC).isoformat(timespec="milliseconds")


def draw_moments(chance, is_recent):
    """Moments that crowd around a few edges of the calendar, or around now and the ages at which TTLs end."""
    now = int(time.time()) * 1000 // HOUR * HOUR
    if is_recent:
        edges = [now // DAY * DAY - days * DAY for days in [0, 1, *chance.sample([*TTL_DAYS, 12, 45], 2)]]
    else:
        edges = [int(datetime.fromisoformat(each).timestamp()) * 1000 for each in chance.sample(_EDGES, 2)]
    steps = [(250, 4), (15 * MINUTE, 6), (HOUR, 14), (HOUR, 40), (7 * HOUR + 1001, 30)]
    moments = [chance.choice(edges) + size * chance.randint(-most, most) for size, most in chance.choices(steps, k=40)]
    return [min(each, 2 * now - each) for each in moments]


@dataclass(frozen=True)
class Bucket:
    """`template` has a place for the time, and one for the zone's argument."""

    template: str
    type: str
    hours: float
    zone: str | None = None

    def sql(self, time):
        return self.template.format(time, f", '{self.zone}'" if self.zone else "")


_BUCKETS = [
    ("toStartOfMinute({}{})", "DateTime", 0.02),
    ("toStartOfFifteenMinutes({}{})", "DateTime", 0.25),
    ("toStartOfInterval({}, INTERVAL 45 MINUTE{})", "DateTime", 0.75),
    *[("toStartOfHour({}{})", "DateTime", 1)] * 4,
    ("date_trunc('hour', {}{})", "DateTime", 1),
    ("intDiv(toUInt32({}), 3600)", "UInt32", 1),
    ("toDateTime(intDiv(toUInt32({}), 7200) * 7200{})", "DateTime", 2),
    ("toStartOfInterval({}, INTERVAL 5 HOUR{})", "DateTime", 5),
    ("toStartOfInterval({}, INTERVAL 6 HOUR{})", "DateTime", 6),
    *[("toDate({}{})", "Date", 24)] * 4,
    *[("toStartOfDay({}{})", "DateTime", 24)] * 2,
    ("date_trunc('day', {}{})", "DateTime", 24),
    ("toYYYYMMDD({}{})", "UInt32", 24),
    ("toMonday({}{})", "Date", 168),
    ("toStartOfWeek({}, 0{})", "Date", 168),
    ("toStartOfWeek({}, 1{})", "Date", 168),
    ("toStartOfInterval({}, INTERVAL 10 DAY{})", "DateTime", 240),
    *[("toStartOfMonth({}{})", "Date", 720)] * 2,
    ("date_trunc('month', {}{})", "Date", 720),
    ("toYYYYMM({}{})", "UInt32", 720),
    ("toStartOfQuarter({}{})", "Date", 2160),
    ("toStartOfYear({}{})", "Date", 8760),
]


def draw_bucket(chance, of_dates, least_hours=0):
    least_hours = max(least_hours, 24 if of_dates else 0)
    zone = chance.choice(ZONES) if not of_dates and chance.random() < 0.35 else None
    return Bucket(*chance.choice([each for each in _BUCKETS if each[2] >= least_hours]), zone)
