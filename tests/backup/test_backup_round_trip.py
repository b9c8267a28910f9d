"""What a backup holds comes back on every kind of target, and the pipeline goes on from there."""

import json
import os
import socket
from collections import Counter
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from support import add_up, assert_bets_exact, bets_schema, count, emptied, lines, make_bets, write_project

import rollhouse
from rollhouse.backup import save

STATES = """
CREATE TABLE states (
    day Date, ids AggregateFunction(uniqExact, UInt64), sums AggregateFunction(sumMap, Array(UInt8), Array(UInt8))
) ENGINE = AggregatingMergeTree ORDER BY day;
CREATE MATERIALIZED VIEW states_view TO states AS
SELECT toDate(at) AS day, uniqExactState(id) AS ids, sumMapState([sport], [toUInt8(200)]) AS sums FROM bets GROUP BY day;
"""
OTHERS = """
-- rollhouse: ignore unreadable-type
CREATE TABLE odd (
    k UInt8, text String, drawn UInt32 MATERIALIZED rand(), doc JSON,
    nested Array(AggregateFunction(sumMap, Array(UInt8), Array(UInt8)))
) ENGINE = ReplacingMergeTree ORDER BY k;
CREATE TABLE sports (id UInt64, label String) ENGINE = Memory;
ALTER TABLE sports RENAME COLUMN label TO name;
CREATE DICTIONARY sport_names (id UInt64, name String) PRIMARY KEY id
SOURCE(CLICKHOUSE(TABLE 'sports')) LAYOUT(FLAT()) LIFETIME(0);
CREATE TABLE ticks (n UInt8) ENGINE = MergeTree ORDER BY n;
CREATE MATERIALIZED VIEW ticking REFRESH EVERY 1 YEAR APPEND TO ticks AS SELECT 1 AS n;
CREATE FUNCTION doubled AS x -> 2 * x;
"""
SCHEMA = bets_schema().replace("ORDER BY id", "ORDER BY id TTL at + INTERVAL 30 DAY") + STATES + OTHERS
CHECKED = "ALTER TABLE odd ADD CONSTRAINT small CHECK k < 2;"
SETTINGS = '[sources.bets]\nunique = { key = ["id"] }\n'
NOW = datetime.now(UTC)
OLD, RECENT = make_bets(40, start=NOW - timedelta(days=90)), make_bets(60, 40, NOW - timedelta(days=9), 8)
ODD = (
    "SELECT k, hex(text), drawn, toString(doc), arrayMap(s -> toString(finalizeAggregation(s)), nested) FROM odd FINAL"
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A backup of an embedded warehouse with all that one can have, and the rows of `odd`."""
    folder = write_project(tmp_path_factory.mktemp("made"), SCHEMA, f'database = "first"\n{SETTINGS}')
    with rollhouse.open(folder, target="embedded") as house, pytest.MonkeyPatch.context() as patch:
        house.apply()
        house.insert("bets", OLD)
        house.sql("OPTIMIZE TABLE archive FINAL; INSERT INTO sports VALUES (1, 'chess')")
        (folder / "recent.jsonl").write_bytes(b"\n".join([*lines(RECENT[:40]), b'{"id": "bad"}']))
        house.load("bets", folder / "recent.jsonl")
        house.pause("daily_view")
        house.insert("bets", RECENT[40:50])
        state = "[arrayReduce('sumMapState', [[toUInt8(1)], [toUInt8(1)]], [[toUInt8(200)], [toUInt8(200)]])]"
        for n in range(3):
            rows = f"""SELECT number, unhex('FF0{n}'), '{{"a": {{"b": {n}}}}}', {state} FROM numbers({4 - n})"""
            house.sql(f"INSERT INTO odd {rows}")
        house.sql("DELETE FROM odd WHERE k = 3")
        write_project(folder, SCHEMA + CHECKED)
        house.apply()
        house.sql("SYSTEM WAIT VIEW ticking; TRUNCATE ticks; INSERT INTO ticks VALUES (7)")
        patch.setattr(save, "FILE_BYTES", 2000)
        assert house.backup(folder / "backup").notes == ()
        return folder, sorted(house.sql(ODD))


def assert_goes_on(house, made):
    folder, odd = made
    assert [row[:2] for row in odd] == [(0, "FF02"), (1, "FF02"), (2, "FF01")]
    assert sorted(house.sql(ODD)) == odd
    assert house.sql("SELECT dictGet('sport_names', 'name', 1), doubled(2)").rows == [("chess", 4)]
    assert [(each.source, each.payload) for each in house.dead_letters()] == [("bets", b'{"id": "bad"}')]
    assert house.load("bets", folder / "recent.jsonl").already_loaded
    assert house.insert("bets", [*OLD[:5], *RECENT[45:]]).duplicates == 10
    assert [each.name for each in house.status().views if each.state == "paused"] == ["daily_view"]
    house.resume("daily_view")
    bets = OLD + RECENT
    assert [id for (id,) in house.sql("SELECT id FROM archive ORDER BY id")] == [bet["id"] for bet in RECENT]
    daily = house.sql("SELECT toString(day) AS k, sum(n), sum(total) FROM daily GROUP BY k")
    assert sorted(daily) == add_up(bets, lambda bet: bet["at"][:10])
    sums = sorted(Counter(bet["sport"] for bet in bets).items())
    found = house.sql("SELECT uniqExactMerge(ids), sumMapMerge(sums).2 FROM states").rows
    assert found == [(len(bets), [200 * n for _, n in sums])]
    assert (house.sql("SELECT n FROM ticks").rows, house.plan().steps, house.verify().ok) == ([(7,)], (), True)


def test_it_is_restored_into_another_database_and_from_a_server_back(made, target, tmp_path):
    is_server = "ROLLHOUSE_URL" in os.environ
    with rollhouse.open(write_project(tmp_path / "a", SCHEMA + CHECKED, f'database = "second"\n{SETTINGS}')) as house:
        restored = house.restore(made[0] / "backup")
        assert house.status().last_backup == restored.moment
        if is_server:
            house.backup(tmp_path / "backup")
        assert_goes_on(house, made)
    if is_server:
        with rollhouse.open(write_project(tmp_path / "b", SCHEMA + CHECKED, SETTINGS), target="embedded") as house:
            house.restore(tmp_path / "backup")
            assert_goes_on(house, made)


def test_nothing_of_the_target_is_stored(made):
    manifest = json.loads(text := (made[0] / "backup/backup.json").read_text())["backup"]
    [journal] = manifest["journal"]
    records = pa.input_stream(made[0] / f"backup/data/{journal['sha256']}.zst").read().decode()
    assert "archive" in records
    assert not any(word in text + records for word in ("first", "DEFINER", "index_granularity = 8192"))


@pytest.mark.slow
def test_a_cluster_of_one_shard_writes_and_takes_one(node, tmp_path, monkeypatch):
    bets, sql = (
        make_bets(60),
        bets_schema() + "CREATE TABLE last (k UInt8, v UInt8) ENGINE = ReplacingMergeTree ORDER BY k",
    )
    write_project(tmp_path, sql, f'[targets.c]\nurl = "{node.url}"\ncluster = "main"')
    emptied(node.url, monkeypatch)
    with rollhouse.open(tmp_path, target="c") as house:
        house.apply()
        house.insert("bets", bets[:30])
        for n in range(12):
            house.insert("last", [{"k": 1, "v": n}])
        house.backup(tmp_path / "backup")
    emptied(node.url, monkeypatch)
    with rollhouse.open(tmp_path, target="c") as house:
        house.apply()
        house.restore(tmp_path / "backup")
        house.insert("bets", bets[30:])
        assert_bets_exact(house, bets)
        assert (house.sql("SELECT v FROM last FINAL").rows, house.plan().steps) == ([(11,)], ())


def test_secrets_come_from_the_files(tmp_path, monkeypatch, request):
    sql = "CREATE TABLE t (x String, y String DEFAULT hex(SHA256(concat('${SALT}', x)))) ENGINE = MergeTree ORDER BY x;"
    request.addfinalizer((unused := socket.create_server(("127.0.0.1", 0))).close)
    sql += f"CREATE TABLE far (x UInt8) ENGINE = MySQL('127.0.0.1:{unused.getsockname()[1]}', 'db', 't', 'me', 'swordfish')"
    settings = '[placeholders]\n"${SALT}" = { env = "SALT" }'
    monkeypatch.setenv("SALT", "peppercorn")
    with rollhouse.open(write_project(tmp_path / "a", sql, settings)) as house:
        house.apply()
        house.sql("CREATE TABLE mine ENGINE = MergeTree ORDER BY x AS SELECT 7 AS x")
        house.insert("t", [{"x": "a"}])
        [note] = house.backup(tmp_path / "backup").notes
    assert note.startswith("far has the engine MySQL")
    stored = b"".join(pa.input_stream(path).read() for path in (tmp_path / "backup").rglob("*.*"))
    assert b"peppercorn" not in stored
    assert b"swordfish" not in stored
    with rollhouse.open(write_project(tmp_path / "b", sql.replace("SHA256", "MD5"), settings)) as house:
        with pytest.raises(rollhouse.ChangeRefusedError, match=r"default\.t has a secret"):
            house.restore(tmp_path / "backup")
        write_project(tmp_path / "b", sql)
        house.restore(tmp_path / "backup")
        house.insert("t", [{"x": "a"}])
        assert house.sql("SELECT count(), uniqExact(y) FROM t").rows == [(2, 1)]
        assert (count(house, "mine"), house.plan().steps) == (1, ())
