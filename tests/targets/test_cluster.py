"""A cluster of one node. The front parses each statement, and then runs it without ON CLUSTER and replication."""

from unittest.mock import Mock

import pytest
from support import assert_bets_exact, bets_schema, count, emptied, make_bets, write_project

import rollhouse
from rollhouse.sql.quoting import Name
from rollhouse.targets import ddl
from rollhouse.targets.server.cluster import ClusterTarget
from rollhouse.verify.parts import wait_for_mutations

pytestmark = pytest.mark.xdist_group("cluster")
LATEST = """CREATE MATERIALIZED VIEW latest ENGINE = ReplacingMergeTree(at) ORDER BY (game, day) AS
    SELECT sport AS game, toDate(at) AS day, at FROM bets;"""
BY_SPORT = """CREATE MATERIALIZED VIEW by_sport ENGINE = SummingMergeTree ORDER BY sport AS
    SELECT sport, count() AS n FROM archive GROUP BY sport; CREATE VIEW top AS SELECT max(n) AS n FROM by_sport;"""


@pytest.fixture
def house(node, tmp_path, monkeypatch):
    emptied(node.url, monkeypatch)
    node.control()
    write_project(tmp_path, bets_schema() + LATEST, f'targets.c = {{ url = "{node.url}", cluster = "main" }}')
    with rollhouse.open(tmp_path, target="c") as house:
        yield house


def test_the_same_files_become_cluster_ddl_and_stay_exact(house, node, tmp_path):
    offline = " ".join(" ".join(sql for step in house.plan(offline=True).steps for sql in step.sql).split())
    for words in [
        "CREATE TABLE default.latest_local ON CLUSTER main",
        "ENGINE = ReplicatedReplacingMergeTree('/clickhouse/tables/{uuid}/{shard}', '{replica}', at)",
        "Distributed('main', 'default', 'bets_local', cityHash64(toString(tuple(`sport`, toDate(`at`)))))",
        "default.daily_view ON CLUSTER main TO default.daily_local",
        "FROM default.hourly_local",
    ]:
        assert words in offline
    house.apply()
    assert house.plan().steps == ()
    bets = []
    for rule in [["^INSERT INTO `default`.`bets`", fault, 2] for fault in ("lost", "reset", "TABLE_IS_READ_ONLY")]:
        node.control(rules=[rule])
        bets += (more := make_bets(20, len(bets)))
        assert house.insert("bets", [*more, {"at": "never"}]).stored == 20
    house.plan()
    assert node.control()["faults"] == {"lost": 2, "reset": 2, "TABLE_IS_READ_ONLY": 2}
    assert_bets_exact(house, bets)
    assert count(house, "rollhouse_dead_letters") == 3

    changed = bets_schema().replace("id % 2", "(id + 1) % 2").replace("now())", "now(), note String DEFAULT 'x')")
    write_project(tmp_path, changed + BY_SPORT)
    house.apply(allow_drop=True)
    house.insert("bets", more := make_bets(20, len(bets)))
    assert_bets_exact(house, bets + more)
    assert (
        house.plan().steps,
        house.sql("SELECT sum(n) FROM by_sport").rows,
        count(house, "archive WHERE note = 'x'"),
    ) == ((), [(80,)], 80)
    assert count(house, "system.tables WHERE database = 'default' AND name LIKE 'latest%'") == 0
    assert {each.status for each in house.verify(["daily", "hourly", "by_sport"]).tables} == {"exact"}
    node.sql("TRUNCATE TABLE daily_local")
    assert house.verify(repair=True).repaired == ("daily",)
    changes = [
        sql for sql in node.control()["statements"] if sql.startswith(("CREATE", "ALTER", "DROP", "RENAME", "EXCHANGE"))
    ]
    assert [sql for sql in changes if "ON CLUSTER" not in sql and "rollhouse_s" not in sql] == []


def test_a_statement_without_an_answer_waits_for_the_queue_and_runs_once(house, node, tmp_path, monkeypatch):
    house.apply()
    house.insert("bets", bets := make_bets(20))
    write_project(tmp_path, bets_schema().replace("id % 2", "(id + 1) % 2") + LATEST)
    monkeypatch.setattr(house._access.owner.target, "_retry_seconds", 0)
    node.control(rules=[["^EXCHANGE", "lost", 1]], queued=True)
    for words in ["no answer", "some nodes have yet to run it"]:
        with pytest.raises(rollhouse.WarehouseError, match=words):
            house.apply()
    node.control()
    house.apply()
    assert_bets_exact(house, bets)
    assert house.verify().ok


def test_a_statement_that_ran_on_some_nodes_is_neither_skipped_nor_repeated(house):
    house.plan()
    parser = house._access.owner.target.engine.parser
    engine, before = Mock(version=(26, 11), parser=parser), {"1": "old", "2": "old"}
    engine.rows.return_value = [[1], [2]]
    cluster = ClusterTarget(engine, Mock(), "main", fsync=False)
    engine.value.side_effect = lambda sql: 2 * ("system.clusters" in sql)
    name = Name("default", "t")
    for states, sql, has_run in [
        ("old old", "EXCHANGE TABLES a.t AND b.t", False),
        ("new new", "EXCHANGE TABLES a.t AND b.t", True),
        ("new old", "CREATE OR REPLACE VIEW a.t AS SELECT 1", False),
    ]:
        engine.rows.return_value = [*zip("12", states.split(), strict=True)]
        assert cluster._took_effect(ddl.Ddl(name, sql), before) is has_run
    with pytest.raises(rollhouse.EngineError, match="on some nodes only"):
        cluster._took_effect(ddl.Ddl(name, "EXCHANGE TABLES a.t AND b.t"), before)


def test_a_replacing_key_is_never_spread_over_shards(house, tmp_path):
    by_id = "CREATE MATERIALIZED VIEW by_id ENGINE = ReplacingMergeTree ORDER BY id AS SELECT id FROM bets;"
    write_project(tmp_path, bets_schema() + LATEST + by_id)
    with pytest.raises(rollhouse.ChangeRefusedError, match="no expression that keeps each key"):
        house.apply()
    write_project(tmp_path, bets_schema() + LATEST)
    house.apply()
    write_project(tmp_path, bets_schema() + by_id)
    with pytest.raises(rollhouse.ChangeRefusedError, match=r"sharded by sport, toDate\(at\)"):
        house.apply()


def test_ddl_that_is_written_for_a_cluster_is_left_as_it_is(house, node, tmp_path):
    write_project(tmp_path, """
        CREATE TABLE ev_shard ON CLUSTER main (id UInt64) ENGINE = ReplicatedMergeTree('/mine/{shard}', '{replica}') ORDER BY id;
        CREATE TABLE ev ON CLUSTER main AS ev_shard ENGINE = Distributed(main, default, ev_shard, id);""")  # fmt: skip
    assert house.check() == []
    house.apply()
    assert any("ReplicatedMergeTree('/mine/{shard}'" in sql for sql in node.control()["statements"])
    house.insert("ev", [{"id": 1}, {"id": -1}])
    assert (count(house, "ev"), count(house, "system.tables WHERE name LIKE '%_local'"), house.plan().steps) == (
        1,
        0,
        (),
    )


@pytest.mark.parametrize("words", ["a CLONE AS b", "token"])
def test_a_string_that_looks_like_a_keyword_or_a_secret_is_only_a_string(house, tmp_path, words):
    table = f"CREATE TABLE t (id UInt64, kind Enum8('{words}' = 1, 'b' = 2) %s) ENGINE = MergeTree ORDER BY id;"
    for more in ["", f", note String DEFAULT '{words}'"]:
        write_project(tmp_path, table % more)
        assert house.plan().steps[0].sql[0].startswith(("CREATE TABLE default.t_local", "ALTER TABLE default.t_local"))
        house.apply()
        assert house.plan().steps == ()
    house.insert("t", [{"id": 1, "kind": words}])
    assert house.sql("SELECT toString(kind), note FROM t").rows == [(words, words)]


@pytest.mark.parametrize("create", ["CREATE VIEW", "CREATE OR REPLACE VIEW", "CREATE VIEW IF NOT EXISTS"])
def test_a_view_that_is_written_for_a_cluster_is_replaced(house, tmp_path, create):
    for n in (1, 2):
        write_project(tmp_path, f"{create} v ON CLUSTER main AS SELECT {n} AS n;")
        house.apply()
        assert house.sql("SELECT n FROM v").rows == [(n,)]


def test_a_plan_hides_secrets(house, tmp_path):
    source = "CLICKHOUSE(TABLE 't' PASSWORD 'swordfish')"
    write_project(tmp_path, f"""CREATE TABLE t (id UInt64) ENGINE = MergeTree ORDER BY id;
        CREATE DICTIONARY d (id UInt64) PRIMARY KEY id SOURCE({source}) LAYOUT(FLAT()) LIFETIME(0);""")  # fmt: skip
    shown = str(house.plan())
    assert "[HIDDEN]" in shown and "swordfish" not in shown


def test_a_new_table_does_not_expire_until_those_below_it_are_filled(house, node, tmp_path):
    raw = "CREATE TABLE t (at DateTime) ENGINE = MergeTree ORDER BY at;"
    write_project(tmp_path, raw)
    house.apply()
    house.insert("t", [{"at": f"2020-01-0{n} 00:00:00"} for n in range(1, 10)])
    write_project(tmp_path, raw + """
        CREATE MATERIALIZED VIEW hours ENGINE = SummingMergeTree ORDER BY hour TTL hour + INTERVAL 10 DAY
            AS SELECT toStartOfHour(at) AS hour, count() AS n FROM t GROUP BY hour;
        CREATE MATERIALIZED VIEW days ENGINE = SummingMergeTree ORDER BY day AS SELECT toDate(hour) AS day, sum(n) AS n FROM hours GROUP BY day;""")  # fmt: skip
    house.apply()
    assert any("max_number_of_merges_with_ttl_in_pool = 0" in sql for sql in node.control()["statements"])
    assert (house.sql("SELECT sum(n) FROM days").rows, house.plan().steps) == ([(9,)], ())


RAW = "CREATE TABLE t (id UInt64%s) ENGINE = MergeTree ORDER BY id;"
NOTE = ", note String DEFAULT 'x'"


def sent(node):
    return [" ".join(sql.split()) for sql in node.control()["statements"] if "rollhouse_s" not in sql]


def test_an_alter_and_its_mutation_wait_for_every_replica(house, node, tmp_path):
    write_project(tmp_path, RAW % "")
    house.apply()
    write_project(tmp_path, RAW % NOTE)
    node.control(rules=[["(?s)^ALTER.*MATERIALIZE COLUMN", "UNFINISHED", 1]])
    with pytest.raises(rollhouse.EngineError, match="says no"):
        house.apply()
    assert any(sql.startswith("KILL MUTATION ON CLUSTER") for sql in sent(node))
    write_project(tmp_path, RAW % (NOTE + NOTE.replace("note", "other")))
    house.apply()
    alters = [sql.split()[-3:] for sql in sent(node) if sql.startswith("ALTER")]
    assert alters == [["alter_sync", "=", "2"], ["mutations_sync", "=", "2"]]


def test_a_change_is_refused_while_a_node_is_down_and_intake_goes_on(house, node, tmp_path):
    write_project(tmp_path, RAW % "")
    house.apply()
    write_project(tmp_path, RAW % NOTE)
    node.control(rules=[["clusterAllReplicas", "ALL_CONNECTION_TRIES_FAILED", 99]])
    with pytest.raises(rollhouse.ChangeRefusedError, match="one is down"):
        house.apply()
    assert house.insert("t", [{"id": 1}]).stored == 1
    assert [sql for sql in sent(node) if "ON CLUSTER" in sql] == []


def test_a_mutation_of_a_local_table_is_waited_for(house, node, tmp_path):
    write_project(tmp_path, RAW % "")
    house.apply()
    house.insert("t", [{"id": 1}])
    node.sql("SYSTEM STOP MERGES t_local; ALTER TABLE t_local DELETE WHERE 1 SETTINGS mutations_sync = 0")
    assert wait_for_mutations(house._access.owner.target, [Name("default", "t")], 0) == ["t_local"]


def test_a_dictionary_is_reloaded_on_every_node_after_a_batch_and_after_a_rebuild(house, node, tmp_path):
    doubled = """CREATE MATERIALIZED VIEW m ENGINE = MergeTree ORDER BY id AS SELECT id, id * 2 AS n FROM t;
        CREATE DICTIONARY d (id UInt64, n UInt64) PRIMARY KEY id SOURCE(CLICKHOUSE(TABLE 'm')) LAYOUT(FLAT()) LIFETIME(0);"""
    write_project(tmp_path, RAW % "" + doubled)
    house.apply()
    node.control()
    house.insert("t", [{"id": 1}])
    assert [sql for sql in sent(node) if sql.startswith("SYSTEM")] == [
        "SYSTEM SYNC REPLICA ON CLUSTER 'main' `default`.`m_local` LIGHTWEIGHT",
        "SYSTEM RELOAD DICTIONARY ON CLUSTER 'main' `default`.`d`",
    ]
    write_project(tmp_path, RAW % "" + doubled.replace("* 2", "* 3"))
    house.apply()
    assert house.sql("SELECT dictGet('d', 'n', 1)").rows == [(3,)]
