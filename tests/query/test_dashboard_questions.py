"""Windows, comparisons, top groups, relative ranges, fine grains, totals and paging, against plain Python."""

import json
import random
from contextlib import closing
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from support import cli, write_dataset, write_project

import rollhouse

RAW = "CREATE TABLE events (at DateTime, shop UInt8, country Nullable(String), user UInt32, amount UInt32) ENGINE = MergeTree ORDER BY at;"
DATASET = """
table = "events"
time = "at"
scope.tenant = "shop"
[dimensions]
country = "country"
hidden = { sql = "country", mask = { keep_last = 1 } }
[measures]
revenue = "sum(amount)"
average = "avg(amount)"
users = "uniqExact(user)"
weekly = { sql = "uniqExact(user)", window = "7d" }
recent = { sql = "sum(amount)", window = "90m" }
mtd = { sql = "sum(amount)", window = "month to date" }
"""
ZONE = ZoneInfo("America/New_York")
CHANCE = random.Random(1)
EVENTS = [
    {
        "at": datetime(year, 1, 20, tzinfo=UTC) + timedelta(seconds=CHANCE.randrange(80 * 86400)),
        "shop": CHANCE.randrange(2),
        "country": CHANCE.choice(["US"] * 9 + [None] * 6 + ["DE"] * 3 + ["BE", "JP"]),
        "user": CHANCE.randrange(60),
        "amount": CHANCE.randrange(1, 500),
    }
    for year in (2024, 2025) * 500
]
EVENTS = [each for each in EVENTS if not (each["at"].month == 3 and 12 <= each["at"].day <= 22)]


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=ZONE)


def days(first, count):
    return [at(first) + timedelta(n) for n in range(count)]


def among(start, end, keeps=lambda event: True):
    return [each for each in EVENTS if start <= each["at"] < end and keeps(each)]


def revenue(events):
    return sum(each["amount"] for each in events)


def users(events):
    return len({each["user"] for each in events})


@pytest.fixture(scope="module")
def house(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("questions"), RAW, 'timezone = "America/New_York"')
    write_dataset(folder, "d", DATASET)
    with closing(rollhouse.open(folder)) as house:
        write_project(folder, RAW + house.suggest("d", dimensions=["country"], grains=["minute", "day"]))
        house.apply()
        house.insert("events", [*EVENTS, {**EVENTS[0], "at": datetime.now(UTC), "amount": 7}])
        yield house


def ask(house, *measures, **request):
    answer = house.query("d", measures, **request)
    assert "events" not in {each.table for each in answer.read}
    return answer


def test_a_window_reaches_back_before_the_range_and_across_empty_days(house):
    found = ask(house, "weekly", "revenue", "mtd", grain="day", from_="2025-02-26", to="2025-04-03", tenant=1).rows

    def own(start, day):
        return among(start, day + timedelta(1), lambda each: each["shop"] == 1)

    assert found == [
        (day, users(own(day - timedelta(6), day)), revenue(own(day, day)), revenue(own(day.replace(day=1), day)))
        for day in days("2025-02-26", 36)
    ]
    ends = [at("2025-03-01"), at("2025-04-01"), at("2025-04-03")]
    monthly = ask(house, "weekly", grain="month", from_="2025-02-01", to="2025-04-03", totals=True)
    assert [row[1] for row in monthly] == [users(among(end - timedelta(7), end)) for end in ends]
    assert monthly.totals == {"weekly": monthly.rows[-1][1]}
    hours = ask(house, "recent", grain="hour", from_="2025-03-08", to="2025-03-11", fill=True).rows
    starts = [at("2025-03-08").astimezone(UTC) + timedelta(hours=n) for n in range(71)]  # The clocks skip one.
    assert hours == [(each, revenue(among(each - timedelta(minutes=30), each + timedelta(hours=1)))) for each in starts]
    assert ask(house, "weekly", grain="day", to="2024-01-25").rows[-1] == (
        at("2024-01-24"),
        users(among(at("2024-01-18"), at("2024-01-25"))),
    )


def test_a_window_that_reaches_into_expired_rows_is_refused(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(RAW.replace("BY at;", "BY at TTL at + INTERVAL 5 DAY;"))
    assert house.query("d", ["users"], grain="day", range="last 2 days").rows == []
    with pytest.raises(rollhouse.UnanswerableError, match="no table holds"):
        house.query("d", ["weekly"], grain="day", range="last 2 days")


def test_compare_sets_the_previous_period_or_year_beside_each_row(house):
    def of(day):
        return revenue(among(day, day + timedelta(1)))

    week = ask(house, "revenue", grain="day", from_="2025-03-10", to="2025-03-17", compare="previous")
    assert week.columns == ("time", "revenue", "revenue_previous")
    assert week.rows == [(day, of(day), of(day - timedelta(7))) for day in days("2025-03-10", 7)]
    march = ask(house, "revenue", grain="day", from_="2025-03-01", to="2025-04-01", compare="previous", fill=True)
    assert [row[2] for row in march] == [*map(of, days("2025-02-01", 28)), None, None, None]
    year = ask(house, "revenue", grain="day", from_="2025-02-27", to="2025-03-03", compare="year", fill=True)
    assert [row[2] for row in year] == [of(at(f"2024-{day}")) for day in ("02-27", "02-28", "03-01", "03-02")]
    months = ask(house, "users", "weekly", from_="2025-02-01", to="2025-03-01", compare="year").to_dicts()[0]
    assert months["users_previous"] == users(among(at("2024-02-01"), at("2024-03-01")))
    assert months["weekly_previous"] == users(among(at("2024-02-23"), at("2024-03-01")))


def test_the_rest_is_computed_from_states(house):
    span, events = {"from_": "2025-02-01", "to": "2025-04-01"}, among(at("2025-02-01"), at("2025-04-01"))
    groups = {
        "US": lambda e: e["country"] == "US",
        None: lambda e: not e["country"],
        "rest": lambda e: e["country"] in ("DE", "BE", "JP"),
    }
    own = {name: list(filter(keeps, events)) for name, keeps in groups.items()}
    answer = ask(house, "revenue", "average", "users", dimensions=["country"], top=2, other=True, totals=True, **span)
    assert answer.columns == ("country", "other", "revenue", "average", "users")
    assert answer.rows == [
        (
            None if name == "rest" else name,
            name == "rest",
            revenue(each),
            pytest.approx(revenue(each) / len(each)),
            users(each),
        )
        for name, each in own.items()
    ]
    assert answer.totals == {
        "revenue": revenue(events),
        "average": pytest.approx(revenue(events) / len(events)),
        "users": users(events),
    }
    rows = ask(
        house, "revenue", "weekly", dimensions=["country"], grain="month", top=2, other=True, compare="year", **span
    ).rows
    assert rows[-1][3:] == (
        revenue(among(at("2025-03-01"), at("2025-04-01"), groups["rest"])), users(among(at("2025-03-25"), at("2025-04-01"), groups["rest"])),
        revenue(among(at("2024-03-01"), at("2024-04-01"), groups["rest"])), users(among(at("2024-03-25"), at("2024-04-01"), groups["rest"])),
    )  # fmt: skip
    assert [row[0] for row in ask(house, "revenue", dimensions=["hidden"], top=3, **span)] == ["****S", "****", "****E"]


def test_relative_ranges_fine_grains_and_pages(house):
    for request in [
        {"range": "Today"},
        {"range": "last 7 days", "timezone": "Asia/Kolkata"},
        {"from_": "now-1h/h"},
        {"range": "this year"},
    ]:
        assert house.query("d", ["revenue"], **request).rows == [(7,)]
    last_month = house.query("d", ["revenue"], range="last month").read
    assert (last_month[0].from_.day, last_month[-1].to) == (1, at(f"{datetime.now(ZONE):%Y-%m}-01"))
    for grain, floor in [
        ("5m", lambda t: t.replace(minute=t.minute // 5 * 5)),
        ("6H", lambda t: t.replace(hour=t.hour // 6 * 6, minute=0)),
    ]:
        found = ask(house, "revenue", grain=grain, from_="2025-02-01", to="2025-02-08").rows
        events = [
            (floor(each["at"].astimezone(ZONE).replace(second=0)), each["amount"])
            for each in among(at("2025-02-01"), at("2025-02-08"))
        ]
        assert found == [
            (time, sum(amount for own, amount in events if own == time))
            for time in sorted({time for time, _ in events})
        ]
    for request in [{}, {"fill": True}]:
        pages = [
            ask(house, "revenue", grain="month", to="2025-06-01", limit=5, offset=n, **request) for n in range(0, 20, 5)
        ]
        assert [row for page in pages for row in page] == ask(
            house, "revenue", grain="month", to="2025-06-01", **request
        ).rows
        assert (pages[0].truncated, pages[-1].truncated) == (True, False)


def test_what_cannot_be_answered_whole_is_refused(house):
    for request, reason in [
        ({"grain": "7m"}, "is not a grain"),
        ({"range": "soon"}, "is not a range"),
        ({"from_": "last 7 days"}, "give it as the range"),
        ({"from_": "now-99999y"}, "is not a time"),
        ({"compare": "previous", "from_": "2025-01-01"}, "both ends"),
        ({"compare": "previous", "range": "last 10 days", "grain": "week"}, "whole buckets"),
        ({"top": 3}, "top needs a dimension"),
        ({"other": True}, "other needs top"),
    ]:
        with pytest.raises(rollhouse.InputError, match=reason):
            house.query("d", ["revenue"], **request)


def test_the_command_takes_them_all(house):
    options = [
        "-d",
        "country",
        "--top",
        1,
        "--other",
        "--compare",
        "previous",
        "--range",
        "today",
        "--totals",
        "--offset",
        0,
    ]
    found = json.loads(cli(house._access.project, "query", "d", "-m", "revenue", *options, "--json").stdout)
    assert found["rows"] == [{"country": EVENTS[0]["country"], "other": False, "revenue": 7, "revenue_previous": 0}]
    assert found["totals"] == {"revenue": 7, "revenue_previous": 0}


def test_the_windows_of_a_relative_range_end_with_the_present(house):
    assert house.query("d", ["weekly", "recent"], from_="now-40d", to="now+40d").rows == [(1, 7)]
    by_year = house.query("d", ["weekly"], grain="year", range="this year")
    assert [row[1:] for row in by_year.rows] == [(1,)]
