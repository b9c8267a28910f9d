"""Checks against the reference material beside the checkout: the articles' SQL, their data and the pitfalls."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, write_project

import rollhouse

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"

# The first article describes these objects without printing them.
RAW = """CREATE TABLE demo.mv_events (
    event_time DateTime, user_id UInt64, event_type LowCardinality(String), url String,
    duration_ms UInt32, country LowCardinality(String), revenue Decimal(10, 2)
) ENGINE = MergeTree PARTITION BY toDate(event_time) ORDER BY (event_time, user_id);"""
# The Czech article leaves out its source tables.
BETS = """CREATE TABLE bets (user_id UInt64, sport_id UInt8, amount Decimal(18, 2), created_at DateTime)
ENGINE = MergeTree ORDER BY created_at; CREATE TABLE raw_bets AS bets;"""


def statements(file, start="", end=None, terminator=";"):
    text = (SHARED / "background" / file).read_text()
    text = text[text.index(start) : text.index(end) if end else None]
    pattern = rf"^(?:CREATE (?:TABLE|MATERIALIZED VIEW)|ALTER TABLE) .*?(?={terminator})"
    return ";\n".join(re.findall(pattern, text, re.MULTILINE | re.DOTALL)) + ";\n"


FIRST = RAW + statements("views-and-live-aggregates.ru.txt", terminator=";|\n\n")
SCHEMAS = {
    "first": (FIRST, 7),
    "kafka": (statements("kafka-engine.ru.txt"), 3),
    "chains": (BETS + statements("view-patterns.cs.txt", "2. Jednoduch", "6. Vzor Null"), 14),
    "fan-out": (statements("view-patterns.cs.txt", "6. Vzor Null", "7. Probl"), 7),
    "platform": (statements("view-patterns.cs.txt", "9. Re"), 9),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_articles_sql_applies_unchanged(tmp_path, name):
    sql, objects = SCHEMAS[name]
    with rollhouse.open(write_project(tmp_path, sql)) as house:
        assert len(house.apply().steps) == objects
        assert house.plan().steps == ()


def test_the_first_articles_data_gives_its_figures(tmp_path):
    write_project(tmp_path, FIRST)
    cli(tmp_path, "apply")
    assert "1,000,000 rows stored" in cli(tmp_path, "load", "demo.mv_events", SHARED / "data/events.csv.xz").stdout
    query = "SELECT countMerge(count_state), uniqExact(country, hour), sumMerge(revenue_state) FROM demo.mv_events_agg"
    assert cli(tmp_path, "sql", query, "--format", "TSV").stdout.split() == [
        "1000000",
        "42495",
        "13445645.77",
    ]
    [table] = json.loads(cli(tmp_path, "verify", "--json").stdout)["tables"]
    assert (table["status"], table["keys"]) == ("exact", 42495)
    one_row = "country = 'RU' AND hour = '2026-06-03 18:00:00'"
    cli(tmp_path, "sql", f"DELETE FROM demo.mv_events_agg WHERE {one_row}")
    assert "differing in 1 of 42,495 keys" in cli(tmp_path, "verify", expect=1).stdout


@pytest.mark.parametrize("good", sorted((SHARED / "pitfalls").glob("*.good.sql")), ids=lambda path: path.name)
def test_a_pitfall_draws_a_finding_and_its_twin_no_error_and_no_false_alarm(tmp_path, good):
    def sibling(kind):
        return good.with_name(good.name.replace(".good.", f".{kind}.")).read_text()

    with rollhouse.open(write_project(tmp_path, sibling("bad"))) as house:
        bad = {finding.rule for finding in house.check()}
        write_project(tmp_path, good.read_text())
        assert bad - {finding.rule for finding in house.check()} - {"invalid-sql"}
        house.apply()
        for insert in re.findall(r"^INSERT .*?;", sibling("show"), re.MULTILINE | re.DOTALL):
            house.sql(insert)
        assert house.verify().ok


def test_the_betting_platform_is_warned_about_its_duplicates(tmp_path):
    with rollhouse.open(write_project(tmp_path, SCHEMAS["platform"][0])) as house:
        assert ("counts-duplicates", "warning") in {(finding.rule, finding.severity) for finding in house.check()}


def test_a_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "import rollhouse; print(rollhouse.__file__)"]
    assert str(tmp_path) in subprocess.check_output(where, env=environment, cwd=tmp_path, text=True)
    for command in ("init", "apply", "load events sample.csv"):
        cli(tmp_path, *command.split(), env=environment)
    assert "exact, 4 keys" in cli(tmp_path, "verify", env=environment).stdout
