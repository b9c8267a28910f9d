"""`[renamed_tables]`."""

import os
import signal
import subprocess
import sys
import threading
import time
from itertools import count as numbers

import pytest
from support import count, kafka_engine, let_workers_read_the_settings, lines, produce, wait_for, write_project

import rollhouse

SCHEMA = """
CREATE TABLE {events} (id UInt32, at DateTime, n UInt32) ENGINE = MergeTree ORDER BY id TTL at + INTERVAL 30 DAY;
CREATE TABLE {daily} (day Date, n UInt64) ENGINE = SummingMergeTree ORDER BY day;
CREATE MATERIALIZED VIEW {daily}_view TO {daily} AS SELECT toDate(at) AS day, sum(n) AS n FROM {events} GROUP BY day;"""
SOURCE = "[sources.{}]\nunique = {{ key = 'id' }}\nfields = {{ n = 'amount' }}\n"
OLD, NEW = SCHEMA.format(events="events", daily="daily"), SCHEMA.format(events="raw", daily="days")
RENAMED = "[renamed_tables]\nraw = 'events'\ndays = 'daily'\ndays_view = 'daily_view'\n"
KILLED = """
import os, sys, rollhouse
house, left = rollhouse.open("."), int(sys.argv[1])
house.sql("SELECT 1")
target = house._access.owner.target
run = target._run_or_substitute
def run_and_die(ddl):
    global left
    run(ddl)
    if not (left := left - 1):
        os.kill(os.getpid(), 9)
target._run_or_substitute = run_and_die
house.apply()
"""


def event(id, days_ago=0):
    return {"id": id, "at": int(time.time()) - days_ago * 86400, "amount": id}


def total(house, table):
    return house.sql(f"SELECT sum(n) FROM {table}").rows[0][0]


@pytest.mark.parametrize("statements", range(1, 10) if os.environ.get("KILL_STRIDE") == "1" else [4])
def test_a_rename_that_is_killed_keeps_rows_keys_files_and_history(deploy, tmp_path, statements):
    (file := tmp_path / "a.jsonl").write_bytes(b"\n".join([*lines([event(1), event(100, days_ago=90)]), b"broken"]))
    with deploy(OLD, SOURCE.format("events")) as house:
        house.load("events", file)
        house.sql("OPTIMIZE TABLE events FINAL")
        write_project(tmp_path, NEW, SOURCE.format("raw") + RENAMED)
        assert house.insert("events", [event(1), event(2)]).duplicates == 1
        assert [step.action for step in house.plan().steps] == ["rename"] * 3
    assert subprocess.run([sys.executable, "-c", KILLED, str(statements)], cwd=tmp_path).returncode == -signal.SIGKILL
    with rollhouse.open(tmp_path) as house:
        assert house.apply().steps == ()
        assert house.load("raw", file).already_loaded
        assert house.insert("events", [event(2), event(4)]).duplicates == 1
        assert (total(house, "raw"), total(house, "days")) == (7, 107)
        assert ([each.source for each in house.dead_letters()], house.verify().ok) == (["raw"], True)


def test_mistakes_are_refused_and_a_warehouse_may_be_two_renames_behind(deploy, tmp_path):
    def write(name, entries, more=""):
        sql = f"CREATE TABLE {name} (n UInt8) ENGINE = MergeTree ORDER BY n; {more}"
        write_project(tmp_path, sql, f"[renamed_tables]\n{entries}")

    house = deploy(
        "CREATE TABLE events (n UInt8) ENGINE = MergeTree ORDER BY n; CREATE TABLE other (x UInt8) ENGINE = Null"
    )
    house.insert("events", [{"n": 5}])
    for name, entries, more, words in [
        ("raw", "", "", r'write raw = "events" under \[renamed_tables\]'),
        ("raw", "raw = 'evnets'", "", "did you mean default.events"),
        ("raw", "events = 'raw'", "", "no file declares default.events; write new = 'old'"),
        ("raw", "raw = 'events'\nevents = 'raw'", "", "in a circle"),
        ("raw", "raw = 'events'\nx = 'events'", "", "has two new names"),
        ("raw", "raw = 'events'", "CREATE TABLE events (n UInt8) ENGINE = Null", "events is still declared"),
        ("other", "other = 'events'", "", "both default.events and default.other exist"),
    ]:
        write(name, entries, more)
        with pytest.raises(rollhouse.RollhouseError, match=words):
            house.apply()
    write("events", "", "ALTER TABLE events MODIFY TTL toDate('2100-01-01') + n")
    house.apply()
    write("shop.last", "raw = 'events'\nshop.last = 'raw'", "CREATE VIEW events AS SELECT n FROM shop.last")
    house.apply()
    assert (total(house, "shop.last"), total(house, "events"), house.plan().steps) == (5, 5, ())
    assert {name[:10] for (name,) in house.sql("SHOW TABLES FROM rollhouse_replaced")} == {"shop_last_"}


def test_a_rename_while_events_come_by_every_way(serve, broker, tmp_path):
    def write(queue, events, renamed=""):
        sql = f"""{SCHEMA.format(events=events, daily="daily")}
            CREATE TABLE {queue} (id UInt32, at DateTime, amount UInt32) {kafka_engine()};
            CREATE MATERIALIZED VIEW feed TO {events} AS SELECT id, at, amount AS n FROM {queue}"""
        return sql, f"[sources.{events}]\nfields = {{ n = 'amount' }}\nfiles = 'in/*'\n[renamed_tables]\n{renamed}"

    def post(id, path="events/rows?wait=false"):
        return run.http.post(f"/v1/tables/{path}", content=lines([event(id)])[0], headers={"Idempotency-Key": str(id)})

    def send():
        for id in numbers(10, 3):
            produce(broker, "events", lines([event(id)]))
            with (tmp_path / "in/log.jsonl").open("ab") as file:
                file.write(lines([event(id + 1)])[0] + b"\n")
            wait_for(lambda id=id: post(id + 2).status_code, 202)
            sent.extend([id, id + 1, id + 2])
            if stop.wait(0.05):
                return

    broker.create_topic("events", 2)
    (tmp_path / "in").mkdir()
    run, house = serve(*write("queue", "events"), broker=broker)
    first = post(1, "events/rows").request
    sent, stop = [1], threading.Event()
    (sender := threading.Thread(target=send)).start()
    try:
        wait_for(lambda: count(house, "events") > 4, True)
        write_project(tmp_path, *write("topic", "raw", "raw = 'events'\ntopic = 'queue'"))
        let_workers_read_the_settings()
        assert {step.action for step in house.apply().steps} == {"rename"}
    finally:
        stop.set()
        sender.join()
    again = {"content": first.content, "headers": {"Idempotency-Key": "1"}}
    wait_for(lambda: run.http.post("/v1/tables/raw/rows", **again).status_code, 200)
    produce(broker, "events", lines([event(2)]))
    with (tmp_path / "in/log.jsonl").open("ab") as file:
        file.write(lines([event(3)])[0] + b"\n")
    wait_for(lambda: house.sql("SELECT id, n FROM raw ORDER BY id").rows, [(id, id) for id in sorted([*sent, 2, 3])])
    assert total(house, "daily") == sum(sent) + 5
    run.stop()
