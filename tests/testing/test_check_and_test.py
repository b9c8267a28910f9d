import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from event_sourcing.commits import commit, write_shop
from support import bets_schema, cli, count, despite, write_project

import rollhouse

RIDES = "CREATE TABLE rides (dock String, minutes UInt32) ENGINE = Null;\n"
MEAN = (
    RIDES
    + "CREATE MATERIALIZED VIEW by_dock ENGINE = SummingMergeTree ORDER BY dock AS SELECT dock, avg(minutes) AS mean FROM rides GROUP BY dock"
)
CASE = """# kept
query = "SELECT dock, sum(mean) AS mean FROM by_dock GROUP BY dock"
expect = [{ dock = "a", mean = 15 }]

[insert]
rides = [{ dock = "a", minutes = 10 }, { dock = "a", minutes = 20 }]
"""


def test_an_error_is_reported_with_its_fix_and_refused_by_apply(tmp_path):
    write_project(tmp_path, MEAN)
    finding = json.loads(cli(tmp_path, "check", "--json", expect=1).stdout)["findings"][0]
    assert [finding[key] for key in ("rule", "severity", "file", "line")] == [
        "not-additive",
        "error",
        "schema/main.sql",
        2,
    ]
    assert "avgState(minutes) AS mean, into mean AggregateFunction(avg, UInt32)" in finding["fix"]
    assert not (tmp_path / ".rollhouse").exists()
    with rollhouse.open(tmp_path) as house:
        with pytest.raises(rollhouse.SchemaError, match="ignore not-additive"):
            house.apply()
        write_project(tmp_path, MEAN + " oops oops")
        assert [finding.rule for finding in house.check()] == ["invalid-sql"]


def test_an_error_in_what_is_already_deployed_stops_a_change_and_no_events(tmp_path, start):
    sql = f"""{MEAN};
        CREATE TABLE peaks (byMap Nested(name String, top UInt64)) ENGINE = SummingMergeTree ORDER BY tuple();
        CREATE MATERIALIZED VIEW fill TO peaks AS SELECT [event_name] AS `byMap.name`, [max(version)] AS `byMap.top`
        FROM shop_order_events GROUP BY event_name"""
    events = [{"name": "Paid", "revision": 1, "body": {}}]
    with rollhouse.open(write_shop(tmp_path, sql=despite("not-additive", sql))) as house:
        house.apply()
        write_shop(tmp_path, sql=sql + "; CREATE TABLE more (x UInt8) ENGINE = Null")
        with pytest.raises(rollhouse.SchemaError, match=r"(?s)adds up mean.*adds up byMap\.top"):
            house.apply()
        assert house.insert("rides", [{"dock": "a", "minutes": 1}]).stored == 1
        assert house.load("rides", io.BytesIO(b"dock,minutes\nb,2\n")).stored == 1
        for version in (1, 2):
            assert house.insert("shop_order", [commit(1, version, events=events)]).stored == 1
        house.sql("DROP TABLE shop_order_events")
    run = start()
    assert run.post("rides", b'{"dock": "c", "minutes": 3}').json()["accepted"] == 1
    assert run.post("shop_order_state_events", json.dumps(commit(1, 3, events=events))).json()["accepted"] == 1
    with rollhouse.open(tmp_path) as house:
        assert (count(house, "by_dock"), count(house, "shop_order_events")) == (3, 3)


def test_prove_gives_a_small_counterexample_with_the_right_numbers(tmp_path):
    with rollhouse.open(write_project(tmp_path, MEAN)) as house:
        [message] = [finding.message for finding in house.check(prove=True) if finding.rule == "counterexample"]
    first, second = map(int, re.findall(r"VALUES \('\w', (\d+)\);", message))
    assert f"give mean = {first + second} in by_dock" in message
    assert f"the right answer is mean = {(first + second) / 2:g}\n" in message


def test_prove_finds_what_no_rule_knows_and_nothing_in_a_right_pipeline(tmp_path):
    sql = MEAN.replace("avg(minutes) AS mean", "sum(minutes) / 3 AS mean").replace(
        "minutes UInt32", "minutes Decimal(18, 0)"
    )
    with rollhouse.open(write_project(tmp_path, sql)) as house:
        assert [finding.rule for finding in house.check(prove=True) if finding.severity == "error"] == [
            "counterexample"
        ]
        write_project(tmp_path, bets_schema())
        assert house.check(prove=True) == []


def test_prove_reaches_a_join_behind_filters_and_a_ttl_and_blames_its_view(tmp_path):
    sql = """CREATE TABLE notes (id UInt8, name String, text String, at DateTime) ENGINE = MergeTree ORDER BY id TTL at + 60;
        CREATE TABLE fees (fee Float64, at DateTime DEFAULT now()) ENGINE = MergeTree ORDER BY fee TTL at + 60;
        CREATE MATERIALIZED VIEW joined TO fees AS SELECT toFloat64(text) AS fee FROM notes
            JOIN (SELECT id FROM notes WHERE name LIKE '%paid%') AS paid USING id WHERE startsWith(name, 'fee');
        CREATE MATERIALIZED VIEW plain TO fees AS SELECT 1 AS fee FROM notes WHERE name = 'flat'"""
    with rollhouse.open(write_project(tmp_path, sql)) as house:
        found = [(each.rule, each.line) for each in house.check(prove=True) if each.severity == "error"]
    assert found == [("reads-own-source", 3), ("counterexample", 3)]


def test_a_case_runs_four_ways_and_update_writes_what_they_agree_on(tmp_path):
    write_project(tmp_path, MEAN)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "mean.toml").write_text(CASE)
    said = cli(tmp_path, "test", expect=1).stdout
    assert "as several inserts, before merges" in said
    assert "    - dock = 'a', mean = 15\n    + dock = 'a', mean = 30\n" in said
    with rollhouse.open(tmp_path) as house:
        assert house.test(update=True)[0].failure
        write_project(tmp_path, MEAN.replace("avg", "sum"))
        others = {
            "unmerged": CASE.replace("sum(mean) AS mean FROM by_dock GROUP BY dock", "mean FROM by_dock"),
            "new": CASE.replace("expect =", "# expect ="),
            "rejected": CASE.replace("20 }", "-1 }"),
            "field": CASE.replace("minutes =", "minuets ="),
            "typo": CASE.replace("expect", "expected"),
        }
        for name, text in others.items():
            (tmp_path / "tests" / f"{name}.toml").write_text(text)
        assert "no column takes the field minuets" in house.test(["field"])[0].failure
        assert [result.name for result in house.test(update=True) if result.updated] == ["field", "mean", "new"]
        failures = {result.name: result.failure for result in house.test()}
    assert (failures["mean"], failures["new"]) == (None, None)
    assert "minutes is not a valid UInt32" in failures["rejected"]
    assert "no key 'expected'" in failures["typo"]
    assert (tmp_path / "tests" / "mean.toml").read_text().startswith("# kept")


def test_the_manuals_pytest_example_passes_and_a_wrong_one_fails(tmp_path):
    cli(tmp_path, "init")
    example = re.search(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/guides/test-a-pipeline.md").read_text(), re.DOTALL
    )[1]
    wrong = example.replace("test_revenue", "test_wrong").replace('[{"revenue": 5}]', '[{"revenue": 6}]')
    (tmp_path / "test_it.py").write_text(example + wrong)
    said = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in said
    assert "- revenue = 6" in said
