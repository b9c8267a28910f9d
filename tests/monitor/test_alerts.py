"""Silence, low disks, and the webhook that is told of problems."""

import json
import os
import time
from contextlib import closing
from dataclasses import asdict

import pytest
from mock_webhook import Webhook
from support import wait_for, write_dataset

import rollhouse
from rollhouse.monitor.alerts.lifecycle import Alert, Sighting, advance
from rollhouse.monitor.alerts.message import body_of, text_of
from rollhouse.project.service_settings import AlertSettings
from rollhouse.project.settings import read_settings

SQL = """CREATE TABLE pay (card String, n UInt8) ENGINE = MergeTree ORDER BY n;
CREATE TABLE `<!here>` (n UInt8) ENGINE = Null;
CREATE TABLE sums (card String, n UInt64) ENGINE = SummingMergeTree ORDER BY card;
CREATE MATERIALIZED VIEW summing TO sums AS SELECT card, count() AS n FROM pay GROUP BY card"""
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
    assert json.dumps(asdict(Alert("lag", "t", "text", 1.5))) == (
        '{"kind": "lag", "subject": "t", "text": "text", "since": 1.5, "phase": "pending", "told": null, '
        '"gone": null, "newest": null, "claimed_until": 0}'
    ), "this is stored"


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


def test_each_problem_is_told_once_across_restarts_workers_and_a_failing_webhook(deploy, start, tmp_path):
    write_dataset(tmp_path, "pay", 'table = "pay"\nmeasures.n = "count()"\ndimensions.card = { sql = "card", mask = { keep_last = 2 } }')  # fmt: skip
    deploy(SQL, TOML.format("1s", 1 << 40)).close()
    with closing(Webhook()) as hook:

        def workers():
            env = {"ROLLHOUSE_ALERTS_WEBHOOK": hook.url, "no_proxy": "127.0.0.1"}
            return [start(env=env) for _ in range(2 if os.environ.get("ROLLHOUSE_URL") else 1)]

        def problems(run):
            return {(each["kind"], each["subject"]) for each in run.http.get("/v1/status").json()["problem_details"]}

        hook.is_awake.clear()
        first = workers()
        wait_for(lambda: bool(hook.calls), True)
        answer = first[0].post("pay", b'{"card": "4111", "n": 1}\n{"card": "4111", "n": 4111}')
        assert (answer.json(), hook.bodies) == ({"accepted": 1, "rejected": 1}, []), "intake goes on while it hangs"
        hook.status = 500
        hook.is_awake.set()
        wait_for(lambda: ("webhook", "") in problems(first[0]), True)
        assert {("silence", "<!here>"), ("low_disk", "default")} < problems(first[0])
        metrics = first[0].http.get("/metrics").text
        assert 'source_silent{source="<!here>"} 1' in metrics and 'source_silent{source="sums"} 0' in metrics
        for run in first:
            run.stop()

        hook.status = 200
        second = workers()
        told = [("dead_letters", "pay", "ended"), ("dead_letters", "pay", "started")]
        told += [("low_disk", "default", "started"), ("silence", "<!here>", "started")]
        wait_for(hook.told, told)
        for run in second:
            run.stop()

        (tmp_path / "rollhouse.toml").write_text(TOML.format("1s", 0))
        third = workers()
        with rollhouse.open(tmp_path) as house:
            house.pause("<!here>")
            house.sql("ALTER TABLE pay DELETE WHERE card = '4111'")
            told += [("low_disk", "default", "ended"), ("silence", "<!here>", "ended")]
            told += [("paused", "<!here>", "started"), ("stale", "sums", "started")]
            wait_for(hook.told, sorted(told))
        for run in third:
            run.stop()

        assert hook.told() == sorted(told)
        started, ended = (each for each in hook.bodies if each["kind"] == "silence")
        assert started["text"].startswith("Problem in shop: &lt;!here&gt; has had no event for ")
        assert (started["id"], started["ended_at"], ended["event"]) == (ended["id"], None, "ended")
        assert "4111" not in "".join(each["text"] + each["problem"] for each in hook.bodies)
        assert set(hook.calls) == {("/hooks/sword-fish", "Basic Ym90OnNAZmU=")}
        assert not [run.log for run in (*first, *second, *third) if "sword-fish" in run.log]


def test_an_event_ends_silence_and_the_last_backup_is_shown(deploy):
    house = deploy(SQL, 'sources.pay.max_silence = "1s"')
    wait_for(lambda: [(each.kind, each.subject) for each in house.status().problem_details], [("silence", "pay")])
    before = time.time()
    house.insert("pay", [{"n": 1}])
    journal = house._access.owner.target.journal
    journal.commit([journal.last_backup.set((86400.0, "s3://key:secret@bucket/shop"))])
    found = house.status()
    silences = {each.name: each.silence_seconds for each in found.sources}
    assert silences["<!here>"] is None and silences["pay"] <= time.time() - before + 0.1
    assert (f"{found.last_backup.time:%F}", found.last_backup.place) == ("1970-01-02", "s3://bucket/shop")
