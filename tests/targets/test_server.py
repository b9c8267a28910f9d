"""Reaching a server, and staying exact when its answers are lost."""

import re
import subprocess
import time
from contextlib import closing
from unittest.mock import Mock

import pytest
from front import Front
from support import assert_bets_exact, bets_schema, cli, count, make_bets, write_project

import rollhouse
from rollhouse.targets.server import engine, journal


def test_a_target_is_chosen_by_name_and_its_password_is_never_printed(front, tmp_path, monkeypatch):
    monkeypatch.delenv("ROLLHOUSE_URL")
    url = front.url.replace("//", "//analytics:in-the-url@")
    write_project(
        tmp_path,
        bets_schema(),
        f'[targets.prod]\nurl = "{url}"\n[targets.down]\nurl = "http://u:in-the-url@127.0.0.1:1"\nretry_seconds = 0',
    )
    front.control(password="s3cret")
    for target, words in [
        ("prod", "refuses the user"),
        ("down", "cannot connect to http://127.0.0.1:1"),
        ("prd", "did you mean prod?"),
    ]:
        said = cli(tmp_path, "plan", "--target", target, expect=2).stderr
        assert (words in said, "in-the-url" in said) == (True, False), said
    cli(tmp_path, "apply", "--target", "prod", env={"ROLLHOUSE_PASSWORD": "s3cret"})
    assert (front.sql("EXISTS daily"), (tmp_path / ".rollhouse").exists()) == ("1\n", False)


def test_version_privileges_and_ownership_are_checked_first(front, tmp_path):
    write_project(tmp_path, bets_schema())
    for state, words in [
        ({"version": "24.8.1.1"}, "runs ClickHouse 24.8.1.1; Rollhouse needs 25.3 or later"),
        # The client cannot even read the settings of this one.
        (
            {"version": "18.16.1", "rules": [["system.settings", "UNKNOWN_IDENTIFIER", 9]]},
            "runs ClickHouse 18.16.1; Rollhouse needs 25.3 or later",
        ),
        ({"denied": True}, "the user needs CREATE DATABASE"),
    ]:
        front.control(**state)
        with rollhouse.open(tmp_path) as house, pytest.raises(rollhouse.WarehouseError, match=words):
            house.apply()
    front.control()
    with rollhouse.open(tmp_path) as house:
        house.apply()
    front.control(denied=True)
    with rollhouse.open(tmp_path) as house, pytest.raises(rollhouse.WarehouseError, match="TRUNCATE"):
        house.insert("bets", make_bets(1))
    front.control()
    with rollhouse.open(tmp_path) as house:
        house.sql("SELECT 1")
        (tmp_path / "rollhouse.toml").write_text('database = "other"')
        with pytest.raises(rollhouse.SettingsError, match="each database is a project of its own"):
            house.apply()


@pytest.mark.server
def test_tls_and_compression(tmp_path, monkeypatch):
    pem = tmp_path / "front.pem"
    subject = ["-subj", "/CN=front", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", pem, "-out", pem, *subject],
        check=True,
        capture_output=True,
    )
    monkeypatch.setattr(engine, "_is_loopback", lambda host: False)
    with closing(Front(tmp_path / "front", pem)) as front:
        write_project(
            tmp_path,
            bets_schema(),
            f'targets.a.url = "{front.url}"\ntargets.b = {{ url = "{front.url}", ca_cert = "front.pem" }}',
        )
        with (
            rollhouse.open(tmp_path, target="a") as house,
            pytest.raises(rollhouse.WarehouseError, match="CERTIFICATE_VERIFY_FAILED"),
        ):
            house.apply()
        with rollhouse.open(tmp_path, target="b") as house:
            house.apply()
            house.insert("bets", bets := make_bets(50))
            assert_bets_exact(house, bets)


def test_each_request_of_a_commit_may_lose_its_answer(front, deploy):
    house, bets = deploy(bets_schema()), []
    steps = [
        "^INSERT INTO .rollhouse_scratch",
        "^INSERT INTO rollhouse_state",
        "^RENAME",
        "MOVE PARTITION",
        "^CREATE",
        "^SELECT",
    ]
    rules = [[[step, fault, 2]] for step in steps for fault in ("lost", "reset")]
    rules += [
        [[steps[0], "TOO_MANY_PARTS", 2]],
        [[steps[3], "MEMORY_LIMIT_EXCEEDED", 2]],
        [[steps[3], "lost", 1], ["^CREATE", "502", 3]],
    ]
    for each in rules:
        before = sum(front.control(rules=[*each, [steps[0], "502", each[0][0] == "^CREATE"]])["faults"].values())
        bets += (more := make_bets(10, len(bets)))
        report = house.insert("bets", [*more, {"at": "never"}])
        assert (report.stored, report.rejected, sum(front.control()["faults"].values()) > before) == (10, 1, True), each
    house.plan()
    assert_bets_exact(house, bets)
    assert count(house, "rollhouse_dead_letters") == len(rules)
    front.control(rules=[[steps[0], "ACCESS_DENIED", 99]])
    with pytest.raises(rollhouse.EngineError, match="says no"):
        house.insert("bets", make_bets(1))


def test_loads_and_a_rebuild_through_random_faults(front, deploy, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SNAPSHOT_EVERY", 5)
    house, bets = deploy(bets_schema()), []

    def send(*_):
        bets.extend(more := make_bets(20, len(bets)))
        assert house.insert("bets", more).stored == 20

    before = sum(front.control(rate=0.02)["faults"].values())
    send()
    write_project(tmp_path, bets_schema().replace("id % 2", "(id + 1) % 2"))
    house.apply(progress=send)
    while sum(front.control(rate=0.02)["faults"].values()) - before < 10:
        send()
    front.control()
    house.close()
    with rollhouse.open(tmp_path) as house:
        assert house.plan().steps == ()
        assert_bets_exact(house, bets)


def test_no_setting_in_a_statement_is_newer_than_the_oldest_server(front, deploy, tmp_path):
    front.control()
    house = deploy(bets_schema())
    house.insert("bets", make_bets(5))
    write_project(
        tmp_path,
        bets_schema().replace("id % 2", "(id + 1) % 2").replace("ORDER BY id", "ORDER BY id TTL at + INTERVAL 9 YEAR"),
    )
    house.apply()
    house.verify()
    clauses = (sql.partition("SETTINGS")[2] for sql in front.control()["statements"])
    servers_own = front.sql("SHOW CREATE TABLE daily")
    used = tuple({name for clause in clauses for name in re.findall(r"(\w+) = ", clause) if name not in servers_own})
    history = "SELECT version, arrayJoin(changes) AS change FROM system.settings_changes"
    is_later = f"arrayMap(n -> toUInt32(n), splitByChar('.', version)) > {list(engine.OLDEST)}"
    assert "check_table_dependencies" in used
    assert (
        house.sql(
            f"SELECT change.name FROM ({history}) WHERE {is_later} AND change.name IN {used} AND change.reason ILIKE '%new%'"
        ).rows
        == []
    )


MIXED = """CREATE TABLE a (id UInt64) ENGINE = MergeTree ORDER BY id;
    CREATE TABLE b_local (id UInt64) ENGINE = MergeTree ORDER BY id SETTINGS non_replicated_deduplication_window = 9;
    CREATE TABLE b AS b_local ENGINE = Distributed(main, default, b_local, id);
    CREATE TABLE anywhere AS b_local ENGINE = Distributed(main, default, b_local, rand());
    CREATE TABLE total (n UInt64) ENGINE = SummingMergeTree ORDER BY tuple();
    CREATE MATERIALIZED VIEW of_a TO total AS SELECT count() AS n FROM a;
    CREATE MATERIALIZED VIEW of_b TO total AS SELECT count() AS n FROM b_local"""


def test_a_distributed_table_is_written_only_if_a_repeated_insert_counts_once(front, tmp_path):
    front.sql(MIXED)
    with rollhouse.open(tmp_path) as house:
        for table, words in [("anywhere", "sharded at random"), ("b", "total would count a repeated insert twice")]:
            with pytest.raises(rollhouse.WarehouseError, match=words):
                house.insert(table, [{"id": 1}])
        house.sql("ALTER TABLE total MODIFY SETTING non_replicated_deduplication_window = 9")
        front.control(rules=[["^INSERT INTO `default`.`b`", "lost", 1]])
        for n, table in enumerate(["a", "a", "b", "a", "b_local"]):
            house.insert(table, [{"id": n}])
        assert (count(house, "a"), count(house, "b"), house.sql("SELECT sum(n) FROM total").rows) == (3, 2, [(5,)])


def test_a_worker_outlives_the_sweep_for_orphaned_stages(front, deploy, monkeypatch):
    house, now = deploy(bets_schema()), time.time
    house.insert("bets", make_bets(1))
    house.insert("bets", make_bets(1, 1))
    monkeypatch.setattr(time, "time", lambda: now() + 25 * 3600)
    assert (house.insert("bets", make_bets(1, 2)).stored, count(house, "archive")) == (1, 3)


def test_a_new_process_knows_a_dead_holder_from_a_live_one(front, deploy, tmp_path):
    house = deploy(bets_schema())
    write_project(tmp_path, bets_schema().replace("id % 2", "(id + 1) % 2"))
    with pytest.raises(KeyboardInterrupt):
        house.apply(progress=Mock(side_effect=KeyboardInterrupt))
    house.close()
    for age, is_running in [(0, True), (60, False)]:
        lock = front.sql("SELECT name FROM system.tables WHERE name LIKE 'change-%'").strip()
        held = f"change-0_0_0-other-{int(time.time() - age) * 1000}-0"
        front.sql(f"RENAME TABLE rollhouse_state.`{lock}` TO rollhouse_state.`{held}`")
        with rollhouse.open(tmp_path) as house:
            assert {each.is_running for each in house.status().backfills} == {is_running}


def test_an_error_is_asked_for_as_plain_text(front, deploy):
    house = deploy(bets_schema())
    assert house.sql(
        "SELECT changed FROM system.settings WHERE name = 'http_write_exception_in_output_format'"
    ).rows == [(1,)]
