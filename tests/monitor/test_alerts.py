"""Silence, low disks, and the webhook that is told of problems."""

import os
import threading
import time
from contextlib import contextmanager
from dataclasses import asdict

import pytest
from mock_webhook import Webhook
from support import kafka_engine, produce, wait_for

import rollhouse
from rollhouse.monitor.alerts.alerter import Alerter
from rollhouse.monitor.alerts.lifecycle import Alert, Sighting, advance
from rollhouse.monitor.alerts.message import body_of, text_of
from rollhouse.project.service_settings import AlertSettings
from rollhouse.project.settings import read_settings
from rollhouse.running import RunningWarehouse

SQL = """CREATE TABLE pay (card String, n UInt8) ENGINE = MergeTree ORDER BY n;
CREATE TABLE `<!here>` (n UInt8) ENGINE = Null;
CREATE TABLE sums (card String, n UInt64) ENGINE = SummingMergeTree ORDER BY card;
CREATE MATERIALIZED VIEW summing TO sums AS SELECT card, count() AS n FROM pay GROUP BY card"""
TOPIC = f"""; CREATE TABLE topic (n UInt8) {kafka_engine()};
CREATE TABLE kept (n UInt8) ENGINE = MergeTree ORDER BY n;
CREATE MATERIALIZED VIEW keeping TO kept AS SELECT n FROM topic"""
TOML = """sources."<!here>".max_silence = "{}"
sources.pay.max_silence = "1h"
sources.sums.max_silence = "1h"
[alerts]
name = "shop"
start_after_seconds = 0
end_after_seconds = 0.5
min_free_disk_mb = {}
"""


def story(looks, *, is_up=lambda minute: True):
    """Look once a minute. `x` is the problem, a digit its newest dead letter, and `?` a look that cannot tell."""
    alerts, told = {}, []
    for minute, look in enumerate(looks):
        seen = {"k": Sighting("lag", "t", "text", int(look) if look.isdigit() else None)} if look not in ".?" else {}
        changes = advance(alerts, seen, {"k"} if look == "?" else set(), minute * 60, AlertSettings())
        alerts = {key: each for key, each in (alerts | changes).items() if each}
        while is_up(minute) and "k" in alerts and (due := alerts["k"].due):
            told.append(f"{due} {minute}")
            alerts["k"] = Alert(**asdict(alerts["k"]) | {"told": due})
    return told, len(alerts)


def test_what_is_told_of_a_problem_over_time():
    assert story("x.......") == ([], 0)
    assert story("xxx.......") == (["started 1", "ended 8"], 0)
    assert story("x.x..x.x...x.......") == (["started 2", "ended 17"], 0)
    assert story("xx????????x") == (["started 1"], 1)
    assert story("11111111112233333333.") == (["started 0", "ended 6", "started 10", "ended 18"], 0)
    assert story("xx......" * 9, is_up=lambda minute: minute > 70) == (["started 71", "ended 71"], 1)
    assert story("xx......xxxxxx", is_up=lambda minute: minute > 9) == (["started 10", "ended 10", "started 12"], 1)


def test_a_message_quotes_no_masked_value_and_an_error_no_address(tmp_path):
    problem = rollhouse.StatusProblem("failing", "pay", "pay is failing: cannot read\n'4111' @channel <b>")
    assert text_of(problem, hides_events=True) == "pay is failing; see `rollhouse status`"
    alert = Alert("failing", "pay", text_of(problem, hides_events=False), 0, gone=180)
    assert body_of(alert, "ended", "shop")["text"] == (
        "Ended in shop, after 3 min: pay is failing: cannot read '4111' @\u200bchannel &lt;b&gt;"
    )
    (tmp_path / "rollhouse.toml").write_text('alerts.webhook = "hooks.example.com/sword-fish"')
    with pytest.raises(
        rollhouse.SettingsError, match=r"webhook: is not an address that starts with https:// or http://$"
    ):
        read_settings(tmp_path)


@contextmanager
def alerting(house):
    """Alert without reading any source, so that a topic can fall behind."""
    stop, owner = threading.Event(), house._access.owner
    alerter = Alerter(owner.target, owner.project, owner.status_reader.status, lambda: False)
    (thread := threading.Thread(target=alerter.watch, args=[stop])).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def on_a_server():
    return "ROLLHOUSE_URL" in os.environ


def test_each_problem_is_told_once_across_restarts_workers_and_a_failing_webhook(
    deploy, start, broker, tmp_path, monkeypatch, request
):
    request.addfinalizer((hook := Webhook()).close)
    monkeypatch.setenv("ROLLHOUSE_ALERTS_WEBHOOK", hook.url)
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    broker.create_topic("events", 1)
    deploy(SQL + TOPIC, TOML.format("1s", 1 << 40)).close()

    hook.is_awake.clear()
    run = start()
    wait_for(lambda: bool(hook.calls), True)
    answer = run.post("pay", b'{"card": "4111", "n": 1}\n{"card": "4111", "n": 4111}')
    assert (answer.json(), hook.bodies) == ({"accepted": 1, "rejected": 1}, []), "intake goes on while it hangs"
    hook.status = 500
    hook.is_awake.set()
    wait_for(lambda: time.sleep(0.5) or 'problem{kind="webhook",subject=""} 1' in run.http.get("/metrics").text, True)
    metrics = run.http.get("/metrics").text
    assert 'source_silent{source="<!here>"} 1' in metrics and 'source_silent{source="sums"} 0' in metrics
    run.stop() if on_a_server() else run.kill()
    assert "sword-fish" not in run.log and "status 500" in run.log

    hook.status = 200
    produce(broker, "events", [b'{"n": 1}'], timestamp=int(time.time() - 600) * 1000)
    problems = [("differing", "sums"), ("lag", "topic"), ("low_disk", "default"), ("silence", "<!here>")]
    told = [("dead_letters", "pay", "started"), ("dead_letters", "pay", "ended")]
    told += [(*each, "started") for each in problems]
    with rollhouse.open(tmp_path) as house:
        house.sql("INSERT INTO sums VALUES ('4111', 5)")
        house.verify()
        with alerting(house):
            wait_for(hook.told, sorted(told))
        house.verify(repair=True)

    (tmp_path / "rollhouse.toml").write_text(TOML.format("1h", 0))
    with RunningWarehouse(tmp_path, threading.Event()) as house:
        house.take_over()
        hook.status = 500  # Until every worker has started, so that they compete for the messages.
        other = start() if on_a_server() else None
        with house.running():
            hook.status = 200
            wait_for(hook.told, told := sorted(told + [(*each, "ended") for each in problems]))
        if other:
            other.stop()

    assert hook.told() == told
    started, ended = (each for each in hook.bodies if each["kind"] == "silence")
    assert started["text"].startswith("Problem in shop: &lt;!here&gt; has had no event for ")
    assert (started["id"], started["ended_at"], ended["event"]) == (ended["id"], None, "ended")
    assert "4111" not in "".join(each["text"] + each["problem"] for each in hook.bodies)
    assert set(hook.calls) == {("/hooks/sword-fish", "Basic Ym90OnNAZmU=")}


def test_only_an_event_ends_silence(deploy, tmp_path):
    front = "; CREATE TABLE front AS pay ENGINE = Buffer(default, pay, 1, 1, 1, 1, 1, 1, 1)"
    house = deploy(SQL + front, 'sources.pay.max_silence = "1s"\nsources.front.max_silence = "1h"')
    wait_for(lambda: [(each.kind, each.subject) for each in house.status().problem_details], [("silence", "pay")])
    (tmp_path / "empty.csv").write_text("card,n\n")
    house.load("pay", tmp_path / "empty.csv")
    assert [each.name for each in house.status().sources if each.is_silent] == ["pay"]
    before = time.time()
    house.insert("front", [{"n": 1}])
    found = house.status()
    silences = {each.name: each.silence_seconds for each in found.sources}
    assert silences["<!here>"] is None and max(silences["pay"], silences["front"]) <= time.time() - before + 0.1
