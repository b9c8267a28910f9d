"""Status, metrics, the graph, traces and the templates."""

import json
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import jwt
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import (
    bets_schema,
    cli,
    kafka_engine,
    lines,
    make_bets,
    produce,
    wait_for,
    write_dataset,
    write_project,
)

import rollhouse
from rollhouse.project.template import create_project

DOCS = Path(__file__).parents[2] / "docs"
SECRET = "a secret that is long enough for HS256"


def named(items):
    return {each.name: each for each in items}


def bearer(scope, **claims):
    return {"Authorization": "Bearer " + jwt.encode({"scope": scope, "exp": time.time() + 600, **claims}, SECRET)}


def metrics(run):
    families = text_string_to_metric_families(run.http.get("/metrics").text)
    return {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}


@pytest.mark.both
def test_status_names_each_thing_that_is_wrong(deploy, tmp_path):
    house, bets = deploy(bets_schema()), make_bets(50)
    house.insert("bets", bets)
    house.verify()
    found = house.status()
    assert (found.problems, [(each.name, each.stored, each.lag) for each in found.sources]) == (
        (),
        [("bets", 50, None)],
    )
    archive = named(found.tables)["archive"]
    newest = datetime.fromisoformat(max(bet["at"] for bet in bets)).replace(tzinfo=UTC)
    assert (archive.rows, archive.parts, archive.newest, named(found.tables)["daily"].verification) == (
        50,
        2,
        newest,
        "exact",
    )

    house.insert("bets", [{"sport": 300}])
    house.sql("DELETE FROM daily WHERE day = '2026-01-26'")
    house.verify()
    house.pause("hourly_odd")
    write_project(tmp_path, bets_schema().replace("ORDER BY id", "ORDER BY (sport, id)"))
    assert [problem.partition(";")[0] for problem in house.status().problems] == [
        "bets has dead letters (1)",
        "hourly_odd is paused",
        "daily differed from its rows when it was last verified",
        "the warehouse differs from the files: archive differs from its file",
    ]
    write_project(tmp_path, "CREATE TABEL")
    assert "the files cannot be read" in house.status().problems[-1]


def test_status_shows_a_views_error_expired_rows_and_a_backfill(deploy, tmp_path):
    sql = """CREATE TABLE ev (at DateTime, n UInt8) ENGINE = MergeTree ORDER BY at TTL at + INTERVAL 1 DAY;
    CREATE MATERIALIZED VIEW shares ENGINE = MergeTree ORDER BY at AS SELECT at, intDiv(10, n) AS share FROM ev;"""
    house, now = deploy(sql), int(time.time())
    house.sql("SYSTEM STOP MERGES ev")
    house.insert("ev", [{"at": now - 200_000, "n": 1}, {"at": now, "n": 2}, {"at": now, "n": 0}])
    found = house.status()
    assert (named(found.tables)["ev"].expired_rows, "by zero" in named(found.views)["shares"].error) == (1, True)

    def look(name, *_):
        if name == "swapping":
            assert [(each.table, each.done, each.total, each.is_running) for each in house.status().backfills] == [
                ("copy", 2, 2, True)
            ]
            raise KeyboardInterrupt

    write_project(tmp_path, sql + "CREATE MATERIALIZED VIEW copy ENGINE = MergeTree ORDER BY at AS SELECT * FROM ev")
    with pytest.raises(KeyboardInterrupt):
        house.apply(progress=look)
    assert house.status().problems[-1].startswith("a change was interrupted")


def test_lag_metrics_and_scheduled_verification(deploy, start, broker, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    broker.create_topic("events", 2)
    bets = make_bets(7, start=datetime.now(UTC), days=0.001) + make_bets(3, 7)
    produce(broker, "events", lines(bets), partition=1, timestamp=int(time.time() - 600) * 1000)
    deploy(bets_schema(kafka_engine()), 'verify_every = "1s"\nverify_window = "3d"').close()
    [source] = json.loads(cli(tmp_path, "status", "--json", expect=1).stdout)["sources"]
    assert [(each["events"], each["seconds"] // 300) for each in source["partitions"]] == [(0, 0), (10, 2)]

    run = start()
    wait_for(lambda: metrics(run).get(("rollhouse_table_verified_timestamp_seconds", "daily"), 0) > 0, True)
    wait_for(lambda: run.http.get("/v1/status").json()["problems"], [])
    assert cli(tmp_path, "status").stdout.startswith("All is well.")
    found = metrics(run)
    assert (
        found["rollhouse_events_total", "bets", "stored"],
        found["rollhouse_lag_events", "1", "bets", "events"],
    ) == (10, 0)
    exported = set(re.findall(r"# TYPE rollhouse_(\w+)", run.http.get("/metrics").text))
    assert set(re.findall(r"rollhouse_(\w+)", (DOCS / "alerts.yml").read_text())) <= exported
    assert [name for name in exported if f"`{name}`" not in (DOCS / "guides/monitor.md").read_text()] == []

    with rollhouse.open(tmp_path) as house:
        house.sql("DELETE FROM archive WHERE id >= 7")
        before = named(house.status().tables)["hourly"].verified
        wait_for(lambda: (named(house.status().tables)["hourly"].verified - before).total_seconds() > 1.5, True)
        hourly = named(house.status().tables)["hourly"]
        assert (hourly.verification, bool(hourly.stale)) == ("exact", True), (
            "what is older than the window is not compared"
        )
        house.sql("DELETE FROM archive WHERE id = 0")
        wait_for(lambda: metrics(run)["rollhouse_table_differs", "hourly"], 1)
        broker.go_down()
        assert "bets is failing: cannot reach Kafka" in house.status().problems[0]


def test_tokens_and_masks_cover_what_the_console_reads(serve, tmp_path):
    write_dataset(
        tmp_path,
        "pay",
        'table = "pay"\nmeasures.n = "count()"\ndimensions.card = { sql = "card", mask = { keep_last = 2 } }',
    )
    sql = """CREATE TABLE queue (number String, n UInt8) ENGINE = Null;
    CREATE MATERIALIZED VIEW pay ENGINE = MergeTree ORDER BY n AS SELECT number AS card, n FROM queue;
    CREATE MATERIALIZED VIEW other ENGINE = MergeTree ORDER BY n AS SELECT toUInt64(number) + 1 AS next, n FROM queue"""
    run, house = serve(sql, env={"ROLLHOUSE_JWT_SECRET": SECRET})
    house.insert("queue", [{"number": "4111222", "n": 1}, {"number": "4111-333", "n": 2}])
    routes = ["/v1/status", "/metrics", "/v1/pipeline", "/v1/tables/other/sample", "/v1/dead-letters"]
    for headers, statuses in [
        ({}, [401] * 5),
        (bearer("write"), [403] * 5),
        (bearer("admin", tenant="a"), [403] * 5),
        (bearer("read"), [200, 200, 200, 403, 403]),
        (bearer("admin"), [200] * 5),
    ]:
        replies = [run.http.get(route, headers=headers) for route in routes]
        assert [each.status_code for each in replies] == statuses
        assert not re.search("411122|4111-3", "".join(each.text for each in replies))
    status, _, _, sample, dead_letters = (run.http.get(route, headers=bearer("admin unmask")) for route in routes)
    assert (sample.json()["rows"], "4111-333" in status.text, "4111-333" in dead_letters.text) == (
        [["4111223", "1"]],
        True,
        True,
    )
    assert [run.http.get(path).status_code for path in ("/", "/console/app.js", "/console/..%2Fapp.py")] == [
        200,
        200,
        404,
    ]


def test_masks_follow_joins_dictionaries_and_errors(serve, tmp_path):
    mask = 'table = "{}"\nmeasures.n = "count()"\ndimensions.d = {{ sql = "{}", mask = {{ keep_last = 0 }} }}'
    write_dataset(tmp_path, "users", mask.format("users", "email"))
    write_dataset(tmp_path, "calls", mask.format("calls", "tel"))
    sql = """CREATE TABLE users (uid UInt64, email String) ENGINE = MergeTree ORDER BY uid;
    CREATE TABLE phones (id UInt64, phone String) ENGINE = MergeTree ORDER BY id;
    CREATE TABLE `pay.a/b` (payer UInt64, amount UInt8) ENGINE = MergeTree ORDER BY payer;
    CREATE DICTIONARY ud (uid UInt64, email String) PRIMARY KEY uid SOURCE(CLICKHOUSE(TABLE 'users')) LAYOUT(HASHED()) LIFETIME(0);
    CREATE VIEW joined AS SELECT p.amount AS amount, u.email AS contact FROM `pay.a/b` p JOIN users u ON p.payer = u.uid;
    CREATE VIEW looked_up AS SELECT amount, dictGet('ud', 'email', payer) AS contact FROM `pay.a/b`;
    CREATE VIEW nested AS SELECT amount, (SELECT any(email) FROM users) AS contact FROM `pay.a/b`;
    CREATE VIEW united AS SELECT 'a' AS contact FROM `pay.a/b` UNION ALL SELECT email FROM users;
    CREATE VIEW calls AS SELECT f.phone AS tel FROM `pay.a/b` p JOIN phones f ON p.payer = f.id;
    CREATE VIEW failing AS SELECT uid FROM users WHERE toUInt64(email) > 0"""
    run, house = serve(sql)
    house.sql("INSERT INTO users VALUES (1, 'secret'); INSERT INTO phones VALUES (1, 'secret')")
    house.insert("default.pay.a/b", [{"payer": 1, "amount": 7}])
    replies = {
        node["name"]: run.http.get(f"/v1/tables/{node['name']}/sample")
        for node in run.http.get("/v1/pipeline").json()["nodes"]
    }
    assert [name for name, reply in replies.items() if "secret" in reply.text or not reply.is_success] == ["failing"]
    assert ("secret" in replies["failing"].text, replies["joined"].json()["rows"]) == (False, [["7", "****"]])
    assert replies["ud"].json() == {"columns": ["uid", "email"], "rows": [["****", "****"]]}
    write_dataset(tmp_path, "calls", mask.format("calls", "nope"))
    assert house.status().problems[0].startswith("datasets/calls.toml:3")


def test_a_bucket_longer_than_the_window_is_verified(serve):
    sql = """CREATE TABLE ev (at DateTime DEFAULT now(), n UInt8) ENGINE = MergeTree ORDER BY at;
    CREATE MATERIALIZED VIEW years ENGINE = SummingMergeTree ORDER BY year AS SELECT toStartOfYear(at) AS year, count() AS c FROM ev GROUP BY year"""
    _, house = serve(sql, 'verify_every = "1s"')
    house.sql("INSERT INTO years VALUES (toStartOfYear(today()), 5)")
    wait_for(lambda: named(house.status().tables)["years"].verification, "differing")


def test_a_trace_of_odd_events(tmp_path):
    sql = f"""CREATE TABLE q (k String, tags Array(String)) {kafka_engine("orders")};
    CREATE MATERIALIZED VIEW mine ENGINE = MergeTree ORDER BY k AS SELECT k FROM q WHERE _topic = 'orders';
    CREATE MATERIALIZED VIEW tagged ENGINE = MergeTree ORDER BY tag AS SELECT tag FROM q ARRAY JOIN tags AS tag WHERE tag != 'x'"""
    with rollhouse.open(write_project(tmp_path, sql)) as house:
        assert [step.dropped for step in house.trace('[{"k": "a", "tags": []}]').steps] == [
            None,
            "dropped by ARRAY JOIN",
        ]
        with pytest.raises(rollhouse.InputError, match="this has 2"):
            house.trace('{"k": "a"}\n{"tags": 3}')
    assert "No such file" in cli(tmp_path, "graph", "--trace", "nofile.json", expect=2).stderr


def test_the_graph_in_each_format_keeps_names_as_text(tmp_path):
    sql = bets_schema() + 'CREATE VIEW `a"]-->b` AS SELECT * FROM daily'
    with rollhouse.open(write_project(tmp_path, sql)) as house:
        assert house.graph().splitlines() == [
            "bets (Null)",
            "├─ archive (MergeTree) by archive_view",
            "├─ hourly (Summing) by hourly_even",
            "│  └─ daily (Summing) by daily_view",
            '│     └─ a"]-->b (view) reads it',
            "└─ hourly (Summing) by hourly_odd",
        ]
        assert 'n0["a#34;#93;#45;#45;#62;b: view"]' in house.graph(format="mermaid")
        assert '"daily" -> "a\\"]-->b" [label="", style=dashed];' in house.graph(format="DOT")


def test_a_trace_says_what_each_view_made_or_why_not(tmp_path):
    with rollhouse.open(write_project(tmp_path, bets_schema())) as house:
        found = house.trace({"id": 3, "at": "2026-03-01 10:20:00", "sport": 1, "amount": 2.5, "extra": 1})
        assert {step.view: step.dropped or step.rows for step in found.steps if step.view != "archive_view"} == {
            "hourly_even": "dropped by the filter (id % 2) = 0: id is '3'",
            "hourly_odd": [{"hour": "2026-03-01 10:00:00", "sport": "1", "n": "1", "total": "2.5"}],
            "daily_view": [{"day": "2026-03-01", "n": "1", "total": "2.5"}],
        }
        assert (found.ignored, "300" in house.trace('{"at": 1772359200, "sport": 300}').rejected) == (("extra",), True)
    assert not (tmp_path / ".rollhouse" / "engine").exists()


@pytest.mark.parametrize(
    ("template", "loads", "dataset", "measure", "answer"),
    [("analytics", ["page_views"], "traffic", "views", 5), ("betting", ["sports", "tickets"], "bets", "stakes", 35.5)],
)
def test_a_template_is_clean_and_answers_from_a_rollup(tmp_path, template, loads, dataset, measure, answer):
    create_project(tmp_path, template)
    with rollhouse.open(tmp_path) as house:
        assert (house.check(), [case.failure for case in house.test()]) == ([], [None])
        house.apply()
        assert sum(house.load(table, tmp_path / f"{table}.csv").duplicates for table in loads) == 1
        found = house.query(dataset, [measure])
        assert (found.rows, found.read[0].table in ("daily", "bets_by_day"), house.verify().ok) == (
            [(answer,)],
            True,
            True,
        )


def test_the_log_as_json(deploy, start):
    deploy(bets_schema()).close()
    run = start(options=["--json"])
    run.post("bets", b'{"sport": "\\u001b[2J"}')
    run.stop()
    assert [json.loads(line)["level"] for line in run.log.splitlines()] == ["info", "warning"]


@pytest.mark.embedded
def test_housekeeping_that_keeps_failing_is_reported_until_it_works(deploy, start, tmp_path):
    house = deploy("CREATE TABLE t (x UInt8) ENGINE = Null", "keep_replaced_days = 0")
    old = "rollhouse_replaced.t_20200101_000000_000000"
    house.sql(f"""CREATE DATABASE rollhouse_replaced; CREATE TABLE {old} (x UInt64, y UInt8) ENGINE = Log;
        CREATE DICTIONARY holder (x UInt64, y UInt8) PRIMARY KEY x LAYOUT(FLAT()) LIFETIME(0)
        SOURCE(CLICKHOUSE(DB 'rollhouse_replaced' TABLE '{old.partition(".")[2]}'))""")
    house.close()
    run = start()
    with rollhouse.open(tmp_path) as house:
        wait_for(lambda: [each.partition(":")[0] for each in house.status().problems], ["housekeeping keeps failing"])
        assert "housekeeping keeps failing" in run.log
        house.sql("DROP DICTIONARY holder")
        wait_for(lambda: house.status().problems, ())


def test_a_table_with_a_topic_and_files_has_the_lag_of_both(deploy, broker, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    broker.create_topic("events", 1)
    produce(broker, "events", lines(make_bets(3)))
    (tmp_path / "bets.log").write_bytes(lines(make_bets(1))[0])
    [source] = deploy(bets_schema(kafka_engine()), 'sources.bets.files = "bets.log"').status().sources
    assert (source.lag, source.reads) == (4, "events from Kafka; bets.log")
