import json
from datetime import UTC, datetime, timedelta

import pytest
import shop
from orders import ORDERS, ROLLUPS, assert_orders_exact, change, current, make_changes
from shop import USERS, assert_exact, assert_verified, meanwhile, purchases, write_events
from support import cli, count, kafka_engine, lines, produce, wait_for, write_project

import rollhouse

PERSON = USERS[3]


def others(events):
    return [each for each in events if each["user_id"] != PERSON]


def files_with(folder, text):
    found = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in found if text.encode() in path.read_bytes()]


@pytest.mark.both
def test_a_person_is_gone_from_every_table_and_does_not_come_back(deploy, tmp_path):
    house, events = deploy(shop.RAW + shop.ROLLUPS), purchases(400)
    house.load("events", file := write_events(tmp_path / "events.jsonl", events))
    broken = [
        json.dumps({**events[0], "user_id": PERSON, "amount": "much"}),
        json.dumps({**events[0], "user_id": USERS[0], "amount": "much"}),
        f'{{"id": 1, "userId": "{PERSON}", ',
    ]
    (bad := tmp_path / "bad.jsonl").write_text("\n".join(broken) + "\n")
    assert house.load("events", bad).rejected == 3
    house.sql("ALTER TABLE daily DELETE WHERE country = 'CZ'; ALTER TABLE by_user DELETE WHERE n > 0")
    house.sql("TRUNCATE TABLE by_country")
    assert len(house.verify(repair=True).repaired) == 4  # That leaves replaced tables.
    theirs = len(events) - len(others(events))
    preview = house.erase("user_id", PERSON, dry_run=True)
    assert (preview.rows["events"], preview.dead_letters, count(house, "events")) == (theirs, 2, 400)

    with pytest.raises(ZeroDivisionError):
        house.erase("user_id", PERSON, progress=lambda *_: 1 / 0)
    assert any("an erasure was interrupted" in each for each in house.status().problems)

    def send():
        events.extend(more := purchases(30, len(events)))
        assert house.insert("events", more).erased == len(more) - len(others(more))

    report = house.erase("user_id", PERSON, progress=meanwhile(send))
    assert (report.rows, report.dead_letters) == ({"events": theirs, "by_user": 1}, 2)
    assert report.recomputed == ("by_country", "daily", "monthly")
    assert len(report.dropped) == 3
    assert PERSON not in repr(report)
    assert not any("interrupted" in each for each in house.status().problems)
    assert_exact(house, others(events))
    assert_verified(house)
    assert [json.loads(each.payload)["user_id"] for each in house.dead_letters()] == [USERS[0]]

    again = house.load("events", file, again=True)
    assert (again.stored, again.erased) == (400 - theirs, theirs)
    again = house.load("events", bad, again=True)
    assert (again.rejected, again.erased) == (1, 2)
    assert files_with(tmp_path / ".rollhouse", PERSON) == []
    assert house.allow_again("user_id", PERSON)
    assert house.insert("events", [{**events[0], "user_id": PERSON}]).stored == 1


@pytest.mark.embedded
def test_replay_leaves_them_out_under_a_new_column_name_and_the_command_asks_first(serve, broker, tmp_path):
    sql = f"""
        CREATE TABLE queue (raw String) {kafka_engine(format="JSONAsString")};
        CREATE TABLE kept (raw String CODEC(NONE)) ENGINE = MergeTree ORDER BY tuple();
        CREATE MATERIALIZED VIEW kept_view TO kept AS SELECT raw FROM queue;
        CREATE TABLE visits (user_id UInt64, page String) ENGINE = MergeTree ORDER BY page;
        CREATE MATERIALIZED VIEW visits_view TO visits AS
        SELECT JSONExtractUInt(raw, 'user') AS user_id, JSONExtractString(raw, 'page') AS page FROM kept;
    """
    broker.create_topic("events", 1)
    produce(broker, "events", lines({"user": 700 + n % 3, "page": f"page of {700 + n % 3}"} for n in range(9)))
    run, house = serve(sql, broker=broker)
    wait_for(lambda: count(house, "visits"), 9)
    assert run.http.post(
        "/v1/tables/queue/rows?wait=false", json={"raw": json.dumps({"user": 701, "page": "page of 701"})}
    ).is_success
    wait_for(lambda: (count(house, "visits"), house.status().sources[0].lag), (10, 0))
    assert files_with(tmp_path / ".rollhouse" / "requests", "page of 701")
    refused = cli(tmp_path, "erase", "user_id=0701", expect=2).stderr
    assert "kept: 4 rows would be removed" in refused
    assert "the Kafka topic events" in refused
    assert json.loads(cli(tmp_path, "erase", "user_id=0701", "--yes", "--json").stdout)["rows"] == {
        "kept": 4,
        "visits": 4,
    }
    write_project(tmp_path, sql.replace("user_id", "uid"), '[renamed.visits]\nuid = "user_id"\n')
    house.apply()
    house.replay("queue", allow_drop=True)
    assert house.sql("SELECT uid, count() FROM visits GROUP BY uid ORDER BY uid").rows == [(700, 3), (702, 3)]
    assert (count(house, "kept"), files_with(tmp_path / ".rollhouse", "page of 701")) == (6, [])
    for column, value, message in [("UID", 1, "did you mean uid"), ("uid", "x", "no value of"), ("uid", "", "give a")]:
        with pytest.raises(rollhouse.InputError, match=message):
            house.erase(column, value)
    run.stop()


def test_buckets_whose_rows_have_expired_keep_their_values_and_are_reported(deploy):
    raw = shop.RAW.replace("(at, id);", "(at, id) TTL at + INTERVAL 10 DAY;")
    house, today = deploy(raw + shop.ROLLUPS), datetime.now(UTC).replace(hour=0, minute=0, second=0)
    old, recent = purchases(100, 0, today - timedelta(30)), purchases(100, 100, today - timedelta(8))
    house.insert("events", old + recent)
    house.sql("OPTIMIZE TABLE events FINAL")
    report = house.erase("user_id", PERSON)
    shop.assert_daily(house, old + others(recent))
    assert PERSON not in {buyer for (buyer,) in house.sql("SELECT buyer FROM by_user")}
    reasons = dict(each.split(": ", 1) for each in report.not_reached)
    assert "buckets whose raw rows are gone" in reasons["daily"]
    assert "still counts them" in reasons["by_country"]
    assert "by_user" not in reasons
    assert house.verify().ok


def test_no_earlier_version_of_their_rows_comes_back(deploy):
    house, changes = (
        deploy(ORDERS + ROLLUPS),
        [*make_changes(150), change(90, 1, "paid"), change(90, 2, "new", month=2)],
    )
    for start in range(0, len(changes), 50):
        house.insert("orders", changes[start : start + 50])
    house.insert("orders", [change(91, 1, "new", month=2), change(91, 2, "paid")])
    changes += [change(91, 2, "paid")]
    kept = [each for each in current(changes) if each["status"] != "new"]

    def send():
        house.insert("orders", more := [change(id, 99 + len(kept), "paid", "7") for id in (len(kept) % 40, 90)])
        kept.extend(more)

    house.erase("status", "new", progress=meanwhile(send))
    assert_orders_exact(house, kept)
    assert_verified(house)


@pytest.mark.embedded
def test_a_value_that_partitions_its_table_leaves_no_empty_part(deploy, tmp_path):
    house = deploy("CREATE TABLE e (u String CODEC(NONE), v UInt8) ENGINE = MergeTree PARTITION BY u ORDER BY v")
    house.insert("e", [{"u": "a secret person", "v": 1}, {"u": "another", "v": 2}])
    assert house.erase("u", "a secret person").rows == {"e": 1}
    assert (files_with(tmp_path, "a secret person"), house.sql("SELECT * FROM e").rows) == ([], [("another", 2)])


def test_the_tables_below_one_that_is_not_reached_are_reported_too(deploy):
    house = deploy("""CREATE TABLE e (at DateTime, u String) ENGINE = MergeTree ORDER BY at TTL at + INTERVAL 30 DAY;
        CREATE MATERIALIZED VIEW d ENGINE = SummingMergeTree ORDER BY day AS SELECT toDate(at) AS day, count() AS n FROM e GROUP BY day;
        CREATE MATERIALIZED VIEW m ENGINE = SummingMergeTree ORDER BY month AS SELECT toStartOfMonth(day) AS month, sum(n) AS n FROM d GROUP BY month""")
    house.insert("e", [{"at": datetime.now(UTC) - timedelta(days), "u": "a"} for days in (1, 200)])
    house.sql("OPTIMIZE TABLE e FINAL")
    assert [each.partition(":")[0] for each in house.erase("u", "a").not_reached][:2] == ["d", "m"]
