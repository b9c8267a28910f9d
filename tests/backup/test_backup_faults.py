"""Second backups, damage, refusals and kills."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition
from support import (
    COMMAND,
    assert_bets_exact,
    bets_schema,
    count,
    kafka_engine,
    lines,
    make_bets,
    produce,
    wait_for,
    write_project,
)
from targets.test_crashes import STRIDE

import rollhouse
from rollhouse.backup import save, snapshot
from rollhouse.backup.manifest import Manifest

BETS = make_bets(90)
# Dies just after its nth call of a method.
DYING = """
import importlib, os, sys, rollhouse.cli
module, kind, method, left = sys.argv.pop(1).split()
kind, left = getattr(importlib.import_module(f"rollhouse.{module}"), kind), int(left)
def dying(*args, real=getattr(kind, method)):
    global left
    result, left = real(*args), left - 1
    return result if left else os.kill(os.getpid(), 9)
setattr(kind, method, dying)
rollhouse.cli.main()
"""


def kill(project, where, *command):
    done = subprocess.run([COMMAND[0], "-c", DYING, where, *map(str, command)], cwd=project, capture_output=True)
    assert done.returncode == -9, done.stderr


def embedded(folder, sql=None, toml="fsync = false"):
    return rollhouse.open(write_project(folder, sql or bets_schema(), toml), target="embedded")


def files(place):
    return {path.name: path.read_bytes() for path in place.rglob("*.*")}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a backup of the first 30 bets, `early`, and one of the first 60, `late`."""
    folder = tmp_path_factory.mktemp("made")
    with embedded(folder) as house:
        house.apply()
        for place, bets in [("early", BETS[:30]), ("late", BETS[30:60])]:
            house.insert("bets", bets)
            house.backup(folder / place)
    return folder


def test_a_second_backup_copies_what_is_new_or_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "FILE_BYTES", 1 << 16)
    place, fill = tmp_path / "backup", "INSERT INTO t SELECT number, sipHash64(number) FROM numbers({})"
    with embedded(tmp_path / "a", sql := "CREATE TABLE t (n UInt64, x UInt64) ENGINE = MergeTree ORDER BY n") as house:
        house.apply()
        house.sql(fill.format(41_000))
        first = house.backup(place)
        (place / "data" / "notes.txt").write_text("not Rollhouse's")
        house.sql(f"{fill.format('41000, 100')}; OPTIMIZE TABLE t FINAL")
        second = house.backup(place)
        assert (first.copied_bytes, second.rows) == (first.bytes, 41_100)
        assert second.copied_bytes < first.bytes / 50
        assert second.bytes == sum(path.stat().st_size for path in place.glob("data/*.zst"))
        largest = max(place.glob("data/*"), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[::-1])
        assert first.bytes / 20 < house.backup(place).copied_bytes < first.bytes / 5
        expected = house.sql("SELECT sum(sipHash64(number, sipHash64(number))) FROM numbers(41100)").rows
    assert (place / "data" / "notes.txt").exists()
    with embedded(tmp_path / "b", sql) as house:
        house.restore(place)
        assert house.sql("SELECT sum(sipHash64(n, x)) FROM t").rows == expected


@pytest.mark.slow
def test_what_changes_while_the_parts_are_linked_is_in_the_backup(tmp_path, monkeypatch):
    sql = "".join(f"CREATE TABLE {t} (p UInt8, n UInt8) ENGINE = MergeTree PARTITION BY p ORDER BY p;" for t in "abc")
    changes = (
        "INSERT INTO a VALUES (0, 7), (9, 9); ALTER TABLE a DROP PARTITION 1; ALTER TABLE b ADD COLUMN m UInt8 DEFAULT 5; "
        "ALTER TABLE c MODIFY SETTING enable_block_number_column = 1, enable_block_offset_column = 1"
    )
    prepare = snapshot.Snapshot.prepare
    with embedded(tmp_path / "a", sql) as house:
        house.apply()
        house.sql("; ".join(f"INSERT INTO {t} SELECT number, number FROM numbers(3)" for t in "abc"))
        monkeypatch.setattr(snapshot.Snapshot, "prepare", lambda *args: (prepare(*args), house.sql(changes)))
        house.backup(tmp_path / "backup")
        changes = "UPDATE c SET n = 8 WHERE p = 2"
        house.backup(tmp_path / "backup")
    with embedded(tmp_path / "b", sql) as house:
        house.restore(tmp_path / "backup")
        assert [sorted(house.sql(f"SELECT * FROM {t}")) for t in "abc"] == [
            [(0, 0), (0, 7), (2, 2), (9, 9)],
            [(0, 0, 5), (1, 1, 5), (2, 2, 5)],
            [(0, 0), (1, 1), (2, 8)],
        ]


def test_what_cannot_be_restored_is_refused_before_anything_is_written(made, front, tmp_path):
    def in_tokyo(data):
        return Manifest.from_bytes(data, "").model_copy(update={"timezone": "Asia/Tokyo"}).to_bytes()

    def damaged(pattern, change):
        shutil.rmtree(place := tmp_path / "damaged", ignore_errors=True)
        path = max(shutil.copytree(made / "late", place).glob(pattern))
        path.write_bytes(change(path.read_bytes())) if change else path.unlink()
        return place

    with rollhouse.open(write_project(tmp_path, bets_schema())) as house:
        for pattern, change, words in [
            ("data/*", None, "is missing"),
            ("data/*", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "does not match its checksum"),
            ("*.json", None, "holds no finished backup"),
            ("*.json", lambda data: data[:-9], "is damaged"),
            ("*.json", lambda data: data.replace(b"% 2", b"% 3"), "is damaged"),
            ("*.json", lambda data: json.dumps(json.loads(data) | {"format": 2}).encode(), "upgrade Rollhouse"),
        ]:
            with pytest.raises(rollhouse.InputError, match=words):
                house.restore(damaged(pattern, change))
        with pytest.raises(rollhouse.ChangeRefusedError, match="time zone Asia/Tokyo"):
            house.restore(damaged("*.json", in_tokyo))
        with pytest.raises(rollhouse.InputError, match="nothing to back up"):
            house.backup(made / "late")
        front.sql("CREATE TABLE daily (x UInt8) ENGINE = Memory")
        with pytest.raises(rollhouse.ChangeRefusedError, match="daily exists, and was not made by Rollhouse"):
            house.restore(made / "late")
    assert (
        front.sql("SELECT name FROM system.tables WHERE database NOT ILIKE '%schema' AND database != 'system'")
        == "daily\n"
    )


def test_neither_rows_nor_a_backup_are_overwritten(made, tmp_path):
    before = files(made / "late")
    with embedded(tmp_path) as house:
        house.apply()
        house.restore(made / "early")
        with pytest.raises(rollhouse.ChangeRefusedError, match="only an empty warehouse"):
            house.restore(made / "late")
        with pytest.raises(rollhouse.ChangeRefusedError, match="the backup of another warehouse"):
            house.backup(made / "late")
        for place, words in [
            (tmp_path / "rollhouse.toml", "cannot read"),
            ("gs://b", "a folder"),
            ("s3://a:b@c", "no login"),
        ]:
            with pytest.raises(rollhouse.InputError, match=words):
                house.backup(place)
        house.backup(shutil.copytree(made / "early", tmp_path / "goes on"))
        assert_bets_exact(house, BETS[:30])
    assert files(made / "late") == before


def test_a_killed_restore_is_of_no_use_until_it_is_run_again(made, target, tmp_path):
    """The first restore is of another backup, so the second starts over. KILL_STRIDE=1 kills more often."""
    url = os.environ.get("ROLLHOUSE_URL")
    name, journal = ("t", "server.journal ServerJournal") if url else ("embedded", "embedded.journal FileJournal")
    write_project(tmp_path, bets_schema(), f'targets.t = {{ url = "{url}", lease_seconds = 1 }}')
    for place, commits in [("early", 3), ("late", 15), *[("late", 1 + n % 2) for n in range(8 * (STRIDE == 1))]]:
        kill(tmp_path, f"targets.{journal} commit {commits}", "restore", made / place, "--target", name)
    with rollhouse.open(tmp_path, target=name) as house:
        for use in (house.apply, house.status, lambda: house.insert("bets", BETS[:1]), lambda: house.sql("SELECT 1")):
            with pytest.raises(rollhouse.WarehouseError, match="only partly restored"):
                use()
        house.restore(made / "late")
        house.insert("bets", BETS[60:])
        assert_bets_exact(house, BETS)


@pytest.mark.slow
def test_a_restore_goes_on_after_each_of_its_commits(made, tmp_path, monkeypatch):
    with embedded(tmp_path) as house:
        house.sql("SELECT 1")
        target, commits = house._access.owner.target, []

        def stopping(*args, real=target.commit, **options):
            commits.append(real(*args, **options))
            raise KeyboardInterrupt

        monkeypatch.setattr(target, "commit", stopping)
        while not commits or target.journal.restoring.get():
            with pytest.raises(KeyboardInterrupt):
                house.restore(made / "early")
        assert len(commits) > 6
        assert_bets_exact(house, BETS[:30])


@pytest.mark.slow
def test_a_killed_backup_leaves_the_earlier_one_and_no_snapshot(made, tmp_path):
    place = shutil.copytree(made / "early", tmp_path / "backup")
    kill(made, "backup.stores _Folder write 2", "backup", place)
    assert files(place).items() > files(made / "early").items()
    with embedded(made) as house:
        assert house.sql("SELECT name FROM system.tables WHERE name LIKE 'backup for%'").rows == []
        assert house.backup(place).copied_bytes > 0
    assert files(place).keys() == files(made / "late").keys()


@pytest.mark.slow
def test_sources_go_on_from_a_backup_that_was_taken_under_run(tmp_path, start, broker):
    """The backup has no checkpoint for the second partition, nor for the second topic. The group has read both since."""
    broker.create_topic("events", 2)
    queue = "CREATE TABLE queue (n UInt8) ENGINE = MergeTree ORDER BY n"
    with embedded(tmp_path, bets_schema(kafka_engine("events,more")) + queue) as house:
        house.apply()
        house.pause("queue")

    def post(run, n, **headers):
        reply = run.http.post("/v1/tables/queue/rows?wait=false", content=f'{{"n": {n}}}', headers=headers)
        assert reply.status_code == 202

    def stored(house, table, column):
        return sorted(value for (value,) in house.sql(f"SELECT {column} FROM {table}"))

    produce(broker, "events", lines(BETS[:30]), partition=0)
    run = start(broker=broker)
    with rollhouse.open(tmp_path, target="embedded") as house:
        post(run, 1), post(run, 1), post(run, 2, **{"Idempotency-Key": "two"})
        wait_for(lambda: len(stored(house, "archive", "id")), 30)
        produce(broker, "events", lines(BETS[30:60]), partition=0)
        house.backup(tmp_path / "backup")
        with pytest.raises(rollhouse.InputError, match="stop it"):
            house.restore(tmp_path / "backup")
        broker.create_topic("more", 1)
        produce(broker, "events", lines(BETS[60:75]), partition=1)
        produce(broker, "more", lines(BETS[75:]))
        wait_for(lambda: len(stored(house, "archive", "id")), 90)
    run.stop()
    with closing(Consumer({"bootstrap.servers": broker.address, "group.id": "readers"})) as other:
        other.commit(offsets=[TopicPartition("events", 1, 15)], asynchronous=False)
    # The log of requests outlives the rest, as it does when a server is lost, but lacks one of the backup's.
    with closing(sqlite3.connect(tmp_path / ".rollhouse/requests/embedded.db")) as log, log:
        log.execute("DELETE FROM requests WHERE id = 1")
    shutil.rmtree(tmp_path / ".rollhouse/engine")
    for path in tmp_path.glob(".rollhouse/journal.db*"):
        path.unlink()
    with rollhouse.open(tmp_path, target="embedded") as house:
        house.restore(tmp_path / "backup")
        house.resume("queue")
    run = start(broker=broker)
    with rollhouse.open(tmp_path, target="embedded") as house:
        post(run, 2, **{"Idempotency-Key": "two"}), post(run, 3)
        wait_for(lambda: stored(house, "queue", "n"), [1, 1, 2, 3])
        wait_for(lambda: len(stored(house, "archive", "id")), 90)
        assert_bets_exact(house, BETS)


@pytest.mark.slow
def test_a_server_sheds_a_killed_backup_and_takes_a_restore_through_faults(made, front, tmp_path, start):
    snapshots = "SELECT count() FROM system.tables WHERE name LIKE 'backup for%'"
    write_project(tmp_path, bets_schema(), f'targets.t = {{ url = "{front.url}", lease_seconds = 1 }}')
    with rollhouse.open(tmp_path, target="t") as house:
        house.apply()
        worker, answers = start(options=["--target", "t"]), set()

        def send(name, *_):
            if name.startswith("restoring"):
                answers.add(worker.post("bets", lines(BETS[-1:])[0]).status_code)

        front.control(rules=[[pattern, "lost", 2] for pattern in ("MOVE PARTITION", "FORMAT Native", "^CREATE MATER")])
        house.restore(made / "late", progress=send)
        assert answers == {503}
        wait_for(lambda: worker.post("bets", b"\n".join(lines(BETS[60:]))).status_code, 200)
        kill(tmp_path, "backup.stores _Folder write 2", "backup", tmp_path / "backup", "--target", "t")
        assert front.sql(snapshots) != "0\n"
        house.backup(tmp_path / "backup")
        assert front.sql(snapshots) == "0\n"
        assert_bets_exact(house, BETS)
        with (tmp_path / "rollhouse.toml").open("a") as settings:
            settings.write("\nsources.bets.other_writers = true")
        assert "others write to bets" in house.backup(tmp_path / "backup").notes[0]
    with embedded(tmp_path / "copy") as house:
        house.restore(tmp_path / "backup")
        assert all(table.stale for table in house.status().tables)


@pytest.mark.slow
def test_idempotency_keys_hold_in_a_database_of_another_name(tmp_path, start):
    def post(run, table, wait):
        reply = run.http.post(f"/v1/tables/{table}/rows?wait={wait}", json={"n": 1}, headers={"Idempotency-Key": "k"})
        assert reply.is_success

    sql = "CREATE TABLE stored (n UInt8) ENGINE = MergeTree ORDER BY n; CREATE TABLE waiting AS stored"
    with embedded(tmp_path, sql) as house:
        house.apply()
        house.pause("waiting")
    post(run := start(), "stored", "true"), post(run, "waiting", "false")
    with embedded(tmp_path, sql) as house:
        house.backup(tmp_path / "backup")
    run.stop()
    shutil.rmtree(tmp_path / ".rollhouse")
    with embedded(tmp_path, sql, 'database = "other"') as house:
        house.restore(tmp_path / "backup")
    post(run := start(), "stored", "true"), post(run, "waiting", "false")
    with rollhouse.open(tmp_path, target="embedded") as house:
        house.resume("waiting")
        wait_for(lambda: house.status().sources[1].lag, 0)
        assert [count(house, table) for table in ("stored", "waiting")] == [1, 1]
