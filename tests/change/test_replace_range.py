import json
from datetime import UTC, datetime, timedelta

import pytest
import shop
from shop import START, UNIQUE, assert_exact, assert_verified, meanwhile, purchases, write_events
from support import assert_bets_exact, bets_schema, cli, make_bets

import rollhouse

RANGE = {"from_": "2026-01-31", "to": "2026-02-02"}


def outside(events, start="2026-01-31", end="2026-02-02"):
    return [each for each in events if not start <= each["at"] < end]


@pytest.mark.both
def test_a_range_is_replaced_in_every_table_and_in_the_keys_while_events_arrive(deploy, tmp_path):
    house, events = deploy(shop.RAW + shop.ROLLUPS, UNIQUE), purchases(400)
    house.insert("events", events)
    gone, *inside = (each for each in events if not outside([each]))
    export = [*({**each, "amount": "1.50"} for each in inside), *purchases(20, 5000, START + timedelta(3), 2)]
    file, kept = tmp_path / "export.jsonl", outside(events)
    for rows, message in [
        ([*export, kept[0]], "1 of the export's rows are outside the range"),
        ([*export, {**gone, "amount": "much"}], r"export.jsonl: line \d+: amount"),
        ([*export, {**gone, "id": kept[0]["id"]}], "1 events outside the range have the `unique` key"),
        ([], "no rows"),
    ]:
        with pytest.raises(rollhouse.InputError, match=message):
            house.replace("events", write_events(file, rows), **RANGE)
    write_events(file, [*export, export[0]])
    with pytest.raises(rollhouse.ChangeRefusedError, match="have arrived meanwhile"):
        house.replace("events", file, **RANGE, progress=meanwhile(lambda: house.insert("events", export[-1:])))
    assert_exact(house, [*events, export[-1]])

    def send():
        kept.extend(more := purchases(20, 1000 + len(kept)))
        house.insert("events", more)

    report = house.replace("events", file, **RANGE, progress=meanwhile(send))
    assert (report.removed, report.stored, report.duplicates) == (len(inside) + 2, len(export), 1)
    assert_exact(house, kept + export)
    assert_verified(house)
    assert house.load("events", file).already_loaded
    sent = house.insert("events", [gone, export[0], export[-2], kept[0]])
    assert (sent.stored, sent.duplicates) == (1, 3)


@pytest.mark.embedded
def test_the_command_replaces_through_a_null_table_and_asks_first(deploy, tmp_path):
    house, bets = deploy(bets_schema()), make_bets(300)
    house.insert("bets", bets)
    export = make_bets(40, 1000, datetime(2026, 1, 31, 6, 30, tzinfo=UTC), 1)
    write_events(tmp_path / "export.jsonl", export)
    command = [
        "load",
        "bets",
        "export.jsonl",
        "--replace",
        "--from",
        "2026-01-31 06:30",
        "--to",
        "2026-02-01T08:00+01:00",
    ]
    assert "would be replaced with 40" in cli(tmp_path, *command, expect=2).stderr
    assert_bets_exact(house, bets)
    assert json.loads(cli(tmp_path, *command, "--yes", "--json").stdout)["recomputed"] == ["daily", "hourly"]
    assert_bets_exact(house, outside(bets, "2026-01-31 06:30", "2026-02-01 07:00") + export)
    with pytest.raises(rollhouse.InputError, match=r"is computed from default.hourly"):
        house.replace("daily", tmp_path / "export.jsonl", **RANGE)


def test_whole_buckets_are_replaced_after_their_rows_have_expired(deploy, tmp_path):
    raw = shop.RAW.replace("(at, id);", "(at, id) TTL at + INTERVAL 10 DAY;")
    house = deploy(raw + shop.ROLLUPS.partition("CREATE TABLE by_user")[0])
    start = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(30)
    house.insert("events", events := purchases(300, 0, start, 29))
    house.sql("OPTIMIZE TABLE events FINAL")
    first, end = start + timedelta(2), start + timedelta(5)
    file = write_events(tmp_path / "export.jsonl", export := purchases(10, 1000, first + timedelta(1), 1))
    with pytest.raises(rollhouse.ChangeRefusedError, match=r"a bucket of default.daily has events from outside"):
        house.replace("events", file, from_=first + timedelta(hours=1), to=end)
    house.replace("events", file, from_=first, to=end)
    shop.assert_daily(house, outside(events, f"{first:%F}", f"{end:%F}") + export)


def test_a_repair_finds_the_keys_of_a_time_that_follows_no_column(deploy):
    house = deploy("""CREATE TABLE e (ms UInt64, k Nullable(String)) ENGINE = MergeTree ORDER BY ms;
        CREATE MATERIALIZED VIEW r ENGINE = SummingMergeTree ORDER BY (t, k) SETTINGS allow_nullable_key = 1
        AS SELECT toStartOfDay(toDateTime(intDiv(ms, 1000))) AS t, k, count() AS n FROM e GROUP BY t, k""")
    house.insert("e", [{"ms": n * 50_000_000, "k": [None, "a"][n % 2]} for n in range(20)])
    house.sql("ALTER TABLE r UPDATE n = 7 WHERE t < 200000 SETTINGS mutations_sync = 1")
    phases = set()
    assert house.verify(repair=True, progress=lambda name, *_: phases.add(name)).ok
    assert (house.sql("SELECT sum(n) FROM r").rows, "verifying default.r" in phases) == ([(20,)], False)


@pytest.mark.both
def test_a_repair_rewrites_only_the_parts_with_a_differing_bucket(deploy):
    house, events = (
        deploy(shop.RAW + shop.ROLLUPS.replace("ORDER BY (day", "PARTITION BY day ORDER BY (day")),
        purchases(400),
    )
    house.insert("events", events)
    house.sql("ALTER TABLE events DELETE WHERE toDate(at) IN ('2026-01-29', '2026-02-03') AND id % 2")
    events = [each for each in events if not (each["at"][:10] in ("2026-01-29", "2026-02-03") and each["id"] % 2)]
    query = "SELECT partition, hash_of_all_files FROM system.parts WHERE active AND database = 'default' AND table = 'daily'"
    before, recomputed = set(house.sql(query)), []
    house.verify(repair=True, progress=lambda name, done, size: recomputed.append((name, size)))
    assert {day for day, _ in before ^ set(house.sql(query))} == {"2026-01-29", "2026-02-03"}
    in_two_days = sum(each["at"][:10] in ("2026-01-29", "2026-02-03") for each in events)
    assert ("filling default.daily", in_two_days) in recomputed
    assert_exact(house, events)
    assert_verified(house)


@pytest.mark.parametrize("version", [1, 9])
def test_an_export_may_not_share_a_sorting_key_with_a_row_outside_the_range(deploy, tmp_path, version):
    house = deploy("CREATE TABLE o (id UInt32, ver UInt32, t DateTime) ENGINE = ReplacingMergeTree(ver) ORDER BY id")
    house.insert("o", [{"id": 5, "ver": 5, "t": "2026-06-03 10:00:00"}])
    (export := tmp_path / "export.csv").write_text(f"id,ver,t\n5,{version},2026-06-02 10:00:00\n")
    with pytest.raises(rollhouse.InputError, match="1 of the export's rows have the sorting key"):
        house.replace("o", export, from_="2026-06-02", to="2026-06-03")
    house.replace("o", export, from_="2026-06-02", to="2026-06-04")
    assert house.sql("SELECT id, ver FROM o FINAL").rows == [(5, version)]
