"""A replay that is interrupted."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from event_sourcing.commits import assert_as_one_clean_pass, make_commits, write_shop
from event_sourcing.test_commit_sources import APPLICATION, TRADE
from support import (
    assert_bets_exact,
    bets_schema,
    count,
    kafka_engine,
    lines,
    make_bets,
    produce,
    wait_for,
)

import rollhouse

KILLED = """
import os, rollhouse
def progress(what, done, total):
    if done >= 50:
        os.kill(os.getpid(), 9)
rollhouse.open(".").replay("bets", progress=progress)
"""


@pytest.fixture(autouse=True)
def topic(broker, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    broker.create_topic("events", 2)


@contextmanager
def reading(house):
    assert house._access.own()
    house._access.owner.sources.start()
    yield
    house._access.owner.sources.stop()


def interrupt(house, source):
    def progress(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        house.replay(source, progress=progress)


def replay(house, source):
    """Return the number of messages that were done after the first batch."""
    seen = []
    house.replay(source, progress=lambda _, done, __: seen.append(done))
    return seen[0]


def test_a_killed_replay_goes_on_after_more_events_have_come(deploy, broker, tmp_path):
    bets = make_bets(70)
    misnamed = lines({"stake" if key == "amount" else key: value for key, value in bet.items()} for bet in bets)
    for partition in (0, 1):
        produce(broker, "events", [b"broken", *misnamed[partition:60:2]], partition=partition)
    with deploy(bets_schema(kafka_engine())) as house, reading(house):
        wait_for(lambda: count(house, "archive"), 60)
    (tmp_path / "rollhouse.toml").write_text("[sources.bets]\nfields = { amount = 'stake' }\nbatch_size = 10")
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path).returncode == -signal.SIGKILL
    with rollhouse.open(tmp_path) as house:
        produce(broker, "events", misnamed[60:])
        with reading(house):
            wait_for(lambda: count(house, "archive"), 70)
        assert count(house, "archive WHERE amount > 0") == 10
        assert [each.source for each in house.dead_letters()] == ["bets"] * 2
        wait_for(
            lambda: house.status().problems[-1], "a change was interrupted; `rollhouse replay bets` goes on with it"
        )
        assert replay(house, "bets") > 10
        assert_bets_exact(house, bets)
        assert [each.source for each in house.dead_letters()] == ["bets"] * 2
        assert (house.verify().ok, house.plan().steps) == (True, ())


@pytest.mark.slow
def test_it_starts_over_if_going_on_would_give_other_rows(deploy, broker, tmp_path):
    bets, toml = make_bets(4), "[sources.bets]\nbatch_size = 2\n"
    produce(broker, "events", lines([*bets[:3], bets[3] | {"more": 1}]), partition=0)
    house = deploy(bets_schema(kafka_engine()), toml + "unknown_fields = 'reject'")
    with reading(house):
        wait_for(lambda: len(list(house.dead_letters())), 1)
    (tmp_path / "rollhouse.toml").write_text(toml + "fields = { amount = 'sport' }")
    interrupt(house, "bets")
    (tmp_path / "rollhouse.toml").write_text(toml)
    interrupt(house, "bets")
    assert count(house, f"rollhouse_change.`new default.archive` WHERE amount = {bets[0]['amount']}") == 1
    assert house.retry_dead_letters().stored == 1
    assert replay(house, "bets") == 2
    assert_bets_exact(house, bets)


@pytest.mark.slow
def test_an_aggregate_goes_on_unless_it_has_taken_commits(broker, tmp_path, target):
    commits, later = make_commits(4), make_commits(1, 500)
    produce(broker, "events", lines(commits))
    size = len(commits) // 2 + 1
    with rollhouse.open(write_shop(tmp_path, f'topic = "events"\nbatch_size = {size}')) as house:
        house.apply()
        interrupt(house, "shop_order")
        assert replay(house, "shop_order") > size
        assert_as_one_clean_pass(house, commits)
        interrupt(house, "shop_order")
        produce(broker, "events", lines(later))
        with reading(house):
            wait_for(lambda: count(house, "shop_order_state_events"), len(commits + later))
        assert replay(house, "shop_order") == size
        assert_as_one_clean_pass(house, commits + later)


@pytest.mark.slow
def test_a_notification_log_goes_on(tmp_path, target, monkeypatch):
    monkeypatch.setenv("PERSISTENCE_MODULE", "eventsourcing.sqlite")
    monkeypatch.setenv("SQLITE_DBNAME", str(tmp_path / "shop.db"))
    (tmp_path / "shop_app.py").write_text(APPLICATION)
    subprocess.run([sys.executable, "-c", TRADE, "0", "6"], cwd=tmp_path, check=True)
    with rollhouse.open(write_shop(tmp_path, 'application = "shop_app:Shop"\nbatch_size = 8')) as house:
        house.apply()
        interrupt(house, "shop_order")
        assert replay(house, "shop_order") > 8
        assert house.sql("SELECT sum(n), sum(cents) FROM paid").rows == [(8, 3)]


@pytest.mark.slow
def test_it_starts_over_if_a_proto_file_is_edited(deploy, broker, tmp_path):
    proto = 'syntax = "proto3"; message M {{ uint32 n = {}; uint32 other = {}; }}'
    (tmp_path / "m.proto").write_text(proto.format(1, 2))
    produce(broker, "events", [b"\x08\x01\x10\x0a"] * 4, partition=0)
    engine = kafka_engine(format="ProtobufSingle", more=", kafka_schema = 'm.proto:M'")
    house = deploy(
        f"CREATE TABLE q (n UInt32) {engine}; CREATE MATERIALIZED VIEW kept ENGINE = MergeTree ORDER BY n AS SELECT n FROM q",
        "[sources.q]\nbatch_size = 2",
    )
    with reading(house):
        wait_for(lambda: count(house, "kept"), 4)
    interrupt(house, "q")
    (tmp_path / "m.proto").write_text(proto.format(2, 1))
    house.replay("q")
    assert house.sql("SELECT n FROM kept").rows == [(10,)] * 4
