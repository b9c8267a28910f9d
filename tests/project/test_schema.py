from decimal import Decimal

import pytest
from support import cli, count, kafka_engine, write_project

import rollhouse

EVERYTHING = f"""
CREATE MATERIALIZED VIEW by_sport_view ON CLUSTER main TO shop.by_sport POPULATE AS
SELECT dictGet('sport_names', 'name', sport) AS name, uniqState(rider) AS riders, sumState(amount) AS total
FROM raw GROUP BY name;
CREATE VIEW totals AS SELECT name, uniqMerge(riders) AS riders, sumMerge(total) AS total FROM shop.by_sport GROUP BY name;
ALTER TABLE raw ADD PROJECTION by_rider (SELECT * ORDER BY rider);
ALTER TABLE raw MATERIALIZE PROJECTION by_rider;
CREATE TABLE IF NOT EXISTS shop.by_sport (
    name String, riders AggregateFunction(uniq, UInt32), total AggregateFunction(sum, Decimal(9, 2))
) ENGINE = ReplicatedAggregatingMergeTree ORDER BY name;
CREATE DICTIONARY sport_names (id UInt64, name String) PRIMARY KEY id
SOURCE(CLICKHOUSE(TABLE 'sports')) LAYOUT(FLAT()) LIFETIME(3600);
CREATE TABLE sports (id UInt64, name String) ENGINE = MergeTree ORDER BY id;
CREATE MATERIALIZED VIEW latest ENGINE = ReplacingMergeTree ORDER BY rider AS SELECT rider, amount FROM raw;
CREATE MATERIALIZED VIEW latest_count ENGINE = SummingMergeTree ORDER BY tuple() AS
-- rollhouse: ignore counts-replaced-rows
SELECT count() AS n FROM latest;
CREATE MATERIALIZED VIEW nightly REFRESH EVERY 1 DAY ENGINE = Memory AS SELECT count() AS n FROM raw;
CREATE MATERIALIZED VIEW raw_view TO raw AS SELECT * FROM queue;
CREATE TABLE raw ON CLUSTER main (at DateTime DEFAULT now(), rider UInt32, sport UInt64, amount Decimal(9, 2))
ENGINE = ReplicatedMergeTree('/tables/{{shard}}/raw', '{{replica}}') ORDER BY at TTL at + INTERVAL 7 DAY;
CREATE TABLE queue (rider UInt32, sport UInt64, amount Decimal(9, 2)) {kafka_engine()};
CREATE DATABASE shop;
"""


@pytest.mark.both
def test_every_kind_of_object_works_in_any_order_and_after_reopening(deploy, tmp_path):
    house = deploy(EVERYTHING)
    house.insert("sports", [{"id": 1, "name": "golf"}])
    house.insert("queue", [{"rider": 1, "sport": 1, "amount": 2}, {"rider": 1, "sport": 1, "amount": 3}])
    house.insert("sports", [{"id": 2, "name": "polo"}])
    house.close()
    with rollhouse.open(tmp_path) as house:
        house.insert("queue", [{"rider": 2, "sport": 2, "amount": 1.5}])
        house.sql("INSERT INTO queue VALUES (3, 2, 1)")
        assert sorted(house.sql("SELECT * FROM totals")) == [
            ("golf", 1, Decimal(5)),
            ("polo", 2, Decimal("2.5")),
        ]
        assert house.sql("SELECT amount FROM latest FINAL WHERE rider = 1").rows == [(3,)]
        assert house.sql("SELECT sum(n) FROM latest_count").rows[0][0] >= 3
        house.sql("SYSTEM REFRESH VIEW nightly; SYSTEM WAIT VIEW nightly")
        assert house.sql("SELECT n FROM nightly").rows == [(4,)]
        assert count(house, "system.projection_parts WHERE active AND table = 'raw'") > 0
        assert house.plan().steps == ()


def test_a_dictionary_follows_its_table(deploy):
    house = deploy(EVERYTHING)
    for number, name in enumerate(["golf", "polo"]):
        house.insert("sports", [{"id": number, "name": name}])
        assert house.sql(f"SELECT dictGet('sport_names', 'name', {number})").rows == [(name,)]


GOOD = "CREATE TABLE a (x UInt8) ENGINE = MergeTree ORDER BY x;\n"


@pytest.mark.parametrize(
    ("sql", "line", "words"),
    [
        ("CREATE TABLE b (\n  x UInt8,\n  y\n) ENGINE = Null", 5, "syntax error at ')'"),
        ("CREATE TABLE b (x UInt8) ENGINE = Null\nCREATE TABLE c (x UInt8) ENGINE = Null", 3, "semicolon"),
        ("-- \u017elu\u0165\n\nCREATE TABLE b (x Whole) ENGINE = Null", 4, "Whole"),
        ("CREATE VIEW v AS SELECT y FROM a", 2, "`y`"),
        ("CREATE VIEW v AS SELECT x FROM aa", 2, "did you mean default.a?"),
        ("CREATE MATERIALIZED VIEW v TO nowhere AS SELECT x FROM a", 2, "no file declares default.nowhere"),
        ("CREATE MATERIALIZED VIEW v TO a AS SELECT x FROM a", 1, "circle"),
        ("CREATE VIEW v AS SELECT * FROM w; CREATE VIEW w AS SELECT * FROM v", 2, "circle"),
        ("CREATE TABLE a (y UInt8) ENGINE = Null", 2, "declared twice"),
        ("INSERT INTO a VALUES (1)\nCREATE TABLE b (x UInt8) ENGINE = Null", 3, "semicolon"),
        ("ALTER TABLE a DROP COLUMN y", 2, "no column y"),
        ("CREATE TABLE rollhouse_b (x UInt8) ENGINE = Null", 2, "rollhouse_"),
        ("CREATE MATERIALIZED VIEW v ENGINE = Memory AS SELECT x FROM a", 2, "exactly once"),
        ("CREATE TABLE q (x UInt8) ENGINE = Kafka SETTINGS kafka_format = 'CSV'", 2, "kafka_topic_list"),
        ("CREATE TABLE q (x UInt8) ENGINE = Kafka('127.0.0.1:1', 'a, ^b(', 'g', 'CSV')", 2, "not a regular expression"),
        (f"CREATE TABLE q (x UInt8) {kafka_engine(format='Protobuf')}", 2, "Protobuf"),
        (f"CREATE TABLE q (x UInt8) {kafka_engine(format='JSONAsString')}", 2, "one String column"),
        (
            "CREATE TABLE q (x UInt8) ENGINE = Kafka SETTINGS a b, kafka_sasl_password = 'hunter2'",
            2,
            "syntax",
        ),
    ],
)
def test_a_mistake_has_its_line_and_nothing_is_created(tmp_path, sql, line, words):
    with rollhouse.open(write_project(tmp_path, GOOD + sql)) as house:
        with pytest.raises(rollhouse.SchemaError) as caught:
            house.apply()
        assert house.sql("EXISTS a").rows == [(0,)]
    [problem] = caught.value.problems
    assert (problem.file, problem.line) == ("schema/main.sql", line)
    assert words in problem.message
    assert "hunter2" not in problem.message
    assert "scratch" not in problem.message


@pytest.mark.parametrize(("mistake", "words"), [("x", "syntax error"), ("x Whole", "Whole")])
def test_each_mistake_among_many_statements_has_its_file_and_line(tmp_path, mistake, words):
    wrong = [(0, 0), (1, 17), (1, 18), (2, 49)]
    write_project(tmp_path, "-- Nothing yet.")
    for file in range(3):
        columns = (mistake if (file, n) in wrong else "x UInt8" for n in range(50))
        sql = (f"CREATE TABLE t{file}_{n} ({each}) ENGINE = Null;" for n, each in enumerate(columns))
        (tmp_path / "schema" / f"{file}.sql").write_text("\n".join(sql))
    found = rollhouse.open(tmp_path).check()
    assert [(each.file, each.line) for each in found] == [(f"schema/{file}.sql", n + 1) for file, n in wrong]
    assert all(words in each.message for each in found)


def test_a_statements_settings_do_not_reach_the_next(tmp_path):
    table = "CREATE TABLE {} (x UInt8) ENGINE = MergeTree ORDER BY x"
    sql = f"{table.format('b')};\n{table.format('a')} SETTINGS data_type_default_nullable = 1;\n{table.format('c')}"
    [finding] = rollhouse.open(write_project(tmp_path, sql)).check()
    assert (finding.rule, finding.line) == ("invalid-sql", 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them_give_the_same_schema(deploy, tmp_path, encoding):
    house = deploy("CREATE TABLE a (x UInt8, s String DEFAULT 'caf\u00e9;') ENGINE = MergeTree ORDER BY toDate(x)")
    (tmp_path / "schema" / "main.sql").unlink()
    (tmp_path / "schema" / "more").mkdir()
    typed = "/* ; */;\r\n\r\ncreate table a (x uint8, s string default 'caf\u00e9;')\r\nengine=mergetree order by TODATE(x);;"
    (tmp_path / "schema" / "more" / "A.SQL").write_bytes(typed.encode(encoding))
    (tmp_path / "rollhouse.toml").write_bytes(
        "# caf\u00e9\r\nTimeZone = 'utc'\r\n[Sources.a]\r\nDate-Order = 'DMY'".encode(encoding)
    )
    assert house.plan().steps == ()


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("timzone = 'UTC'", "did you mean timezone?"),
        ("timezone = 'Mars'", "not a time zone"),
        ("timezone = \u201cUTC\u201d", "straight quotes"),
        ("[sources.b]\ndate_order = 'dmy'", "no file declares a table default.b"),
        ("[sources.a]\nfields = { y = 'z' }", "no column 'y'"),
        ("[sources.a]\ndate_order = 'ydm'", "sources.a.date_order"),
    ],
)
def test_a_wrong_setting_is_named(deploy, toml, words):
    with pytest.raises(rollhouse.SettingsError, match=words):
        deploy(GOOD, toml)


def test_names_live_in_the_projects_database(deploy):
    sql = (
        GOOD
        + "CREATE TABLE `other db`.`it's` (x UInt8) ENGINE = Null; CREATE MATERIALIZED VIEW v TO a AS SELECT x FROM `other db`.`it's`"
    )
    house = deploy(sql, "database = 'shop'\n[sources.'other db'.\"it's\"]\nfields = { x = 'y' }")
    house.insert("other db.it's", [{"y": 4}])
    assert house.sql("SELECT x, currentDatabase() FROM shop.a").rows == [(4, "shop")]


def test_days_follow_the_projects_zone_and_not_the_machines(tmp_path):
    sql = "CREATE TABLE a (at DateTime, day Date MATERIALIZED toDate(at)) ENGINE = MergeTree ORDER BY at"
    write_project(tmp_path, sql, "timezone = 'Asia/Tokyo'")
    machine = {"TZ": "America/Lima"}
    cli(tmp_path, "apply", env=machine)
    cli(tmp_path, "load", "a", stdin=b'{"at": "2026-03-01T16:00:00Z"}', env=machine)
    assert cli(tmp_path, "sql", "SELECT day FROM a", "--format", "TSV").stdout == "2026-03-02\n"
    (tmp_path / "rollhouse.toml").write_text("timezone = 'UTC'")
    assert "days are in Asia/Tokyo" in cli(tmp_path, "apply", expect=2).stderr


def test_an_alias_or_a_cte_may_have_a_tables_name(deploy):
    house = deploy(f"""{GOOD}
        CREATE MATERIALIZED VIEW v ENGINE = MergeTree ORDER BY a AS SELECT x AS a FROM a;
        CREATE VIEW w AS WITH a AS (SELECT x + 1 AS x FROM a) SELECT x FROM a;
        CREATE VIEW r AS WITH RECURSIVE c AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM c WHERE n < 3) SELECT max(n) FROM c""")
    house.insert("a", [{"x": 1}])
    assert [house.sql(f"SELECT * FROM {name}").rows for name in "vwr"] == [[(1,)], [(2,)], [(3,)]]


def test_a_setting_without_effect_is_reported(deploy):
    house = deploy(f"CREATE TABLE q (x UInt8) {kafka_engine(more=', kafka_num_consumers = 4')}")
    assert [note for note in house.plan().notes if "kafka_num_consumers has no effect" in note]
