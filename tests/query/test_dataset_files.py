"""Declaring a dataset, and `suggest`."""

from datetime import UTC, datetime, timedelta

import pytest
from support import cli, make_bets, write_dataset, write_project

import rollhouse

RAW = """CREATE TABLE bets (id UInt64, at DateTime, sport UInt8, amount Decimal(12, 2), odds Nullable(Float64),
    city Nullable(String)) ENGINE = MergeTree ORDER BY at SETTINGS index_granularity = 16;"""
DATASET = """table = "bets"
time = "at"
scope = { tenant = "sport" }
[dimensions]
id = "id"
size = "if(amount > 500, 'large', 'small')"
city = "city"
[measures]
bets = "count()"
amount = "sum(amount)"
large = "sumIf(amount, amount > 500) / count()"
players = "uniq(id % 50)"
lowest = "min(amount)"
long_shots = "avgIf(odds, odds > 3)"
p90 = "quantileExact(0.9)(amount)"
"""


def test_mistakes_have_their_file_and_line(deploy, tmp_path):
    house = deploy(RAW)
    for old, new, line, words in [
        ('"bets"', '"bet"', 1, "did you mean default.bets?"),
        ('"at"', '"odds"', 2, "never NULL"),
        ("tenant", "tennant", 3, "did you mean tenant?"),
        ('id = "id"', 'id = "sum(id)"', 5, "only a measure"),
        ('id = "id"', 'time = "id"', 1, "cannot be a name"),
        ('id = "id"', "id = \u201cid\u201d", 5, "straight quotes"),
        ('"count()"', '"count() + id"', 9, "aggregates and constants"),
        ('"count()"', '"count(), sum(id)"', 9, "one expression"),
        ('"sum(amount)"', '"sum(amout)"', 10, "amout"),
        ('"sum(amount)"', '"sum(amount"', 10, "amount"),
    ]:
        write_dataset(tmp_path, "bets", DATASET.replace(old, new, 1))
        with pytest.raises(rollhouse.SchemaError) as raised:
            house.query("bets")
        [problem] = raised.value.problems
        assert (problem.file, problem.line, words in problem.message) == ("datasets/bets.toml", line, True), problem
    assert "datasets/bets.toml:10: error [invalid-dataset]" in cli(tmp_path, "check", expect=1).stdout
    typed = DATASET.replace("[measures]", "[Measures]").replace("table", "TABLE").replace("uniq(", "UNIQ(")
    (tmp_path / "datasets" / "bets.toml").write_bytes(typed.replace("\n", "\r\n").encode("utf-16"))
    assert house.query("bets", ["bets", "players", "large"]).rows == [(0, 0, None)]


def test_a_setting_that_would_shorten_answers_is_refused(deploy, tmp_path):
    house = deploy(RAW)
    (tmp_path / "rollhouse.toml").write_text('queries.settings.timeout_overflow_mode = "break"')
    with pytest.raises(rollhouse.SettingsError, match="part of an answer"):
        house.datasets()


def test_what_is_suggested_passes_check_and_answers(deploy, tmp_path):
    house = deploy(RAW)
    write_dataset(tmp_path, "bets", DATASET)
    start = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(70)
    bets = make_bets(600, start=start, days=70)
    house.insert("bets", [bet | {"odds": bet["id"] % 7 or None, "city": ["a", None][bet["id"] % 2]} for bet in bets])
    requests = {
        "bets_by_hour": {"grain": "hour", "from_": start + timedelta(65)},
        "bets_by_day": {
            "grain": "day",
            "dimensions": ["size", "city"],
            "from_": start + timedelta(hours=9, days=1),
            "tenant": 2,
        },
        "bets_by_week": {"grain": "week", "dimensions": ["size"]},
        "bets_by_month": {"grain": "year"},
    }
    raw = {name: house.query("bets", **request).rows for name, request in requests.items()}
    sql = cli(
        tmp_path, "suggest", "bets", "-d", "size,city", "-g", "month,hour:30d,day:10y,week", "--lookup", "id"
    ).stdout
    assert ("AggregatingMergeTree" in sql, "FROM bets_by_week" in sql, sql.count("FROM bets_by_day")) == (
        True,
        False,
        2,
    )
    write_project(tmp_path, RAW + sql)
    assert house.check() == []
    house.apply()
    for name, request in requests.items():
        answer = house.query("bets", **request)
        assert (name in [each.table for each in answer.read], answer.rows) == (True, raw[name])
    lookup = house.query("bets", filters=[("id", "=", 7)], explain=True).explanation.sql.replace("{v0:Int128}", "7")
    assert "by_id" in str(house.sql(f"EXPLAIN {lookup}").rows)


def test_sums_and_counts_get_a_summing_table(deploy, tmp_path):
    house = deploy(RAW)
    write_dataset(tmp_path, "bets", DATASET)
    sql = house.suggest("bets", ["amount", "large"])
    assert "SummingMergeTree" in sql
    write_project(tmp_path, RAW + sql)
    assert house.check() == []
    house.apply()
    assert house.query("bets", ["large"], grain="day", tenant=1).read[0].table == "bets_by_day"
    with pytest.raises(rollhouse.InputError, match="not a retention"):
        house.suggest("bets", grains=["day:6m"])


def test_no_events_have_no_maximum(deploy, tmp_path):
    write_dataset(
        tmp_path, "d", 'table = "t"\ntime = "at"\nmeasures = { n = "count()", last = "max(at)", least = "min(x)" }'
    )
    house = deploy("CREATE TABLE t (at DateTime, x UInt8) ENGINE = MergeTree ORDER BY at")
    house.insert("t", [{"at": "2026-03-01 00:00:00", "x": 0}])
    assert house.query("d", from_="2026-03-02").rows == [(0, None, None)]
    assert house.query("d", ["least"], from_="2026-03-02", filters=[("least", "<", 5)]).rows == []
    assert house.query("d", ["n", "least"]).rows == [(1, 0)]


def test_a_mistake_inside_an_inline_table_has_its_line(deploy, tmp_path):
    house = deploy("CREATE TABLE t (s String) ENGINE = MergeTree ORDER BY s")
    write_dataset(tmp_path, "d", 'table = "t"\nmeasures.n = "count()"\n[dimensions]\ns = { sql = "s", mask = 3 }')
    with pytest.raises(rollhouse.SchemaError, match=r"datasets/d\.toml:4"):
        house.query("d")
