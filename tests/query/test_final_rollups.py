"""Datasets over rows that change, answered from the rollups that views with FINAL keep."""

import json
from decimal import Decimal

import pytest
from orders import ORDERS, ROLLUPS, by_status, change, current, grouped, make_changes, total
from support import write_dataset, write_project

import rollhouse
from rollhouse.project.template import create_project

DATASET = """
table = "orders"
time = "placed"
{}
[dimensions]
status = "status"
[measures]
orders = "count()"
revenue = "sum(amount)"
mean = "avg(amount)"
most = "max(amount)"
"""


def tables(answer):
    return [each.table for each in answer.read]


@pytest.mark.both
def test_a_group_whose_rows_are_all_gone_is_in_no_answer(deploy, tmp_path):
    write_dataset(tmp_path, "all", DATASET.format(""))
    write_dataset(tmp_path, "placed", DATASET.format("where = \"status != 'draft'\""))
    write_dataset(tmp_path, "stored", 'table = "by_status"\n[dimensions]\nstatus = "status"\n[measures]\nn = "sum(n)"')
    house, sent = deploy(ORDERS + ROLLUPS), make_changes(100)
    house.sql("SYSTEM STOP MERGES")
    for changes in (sent[:], [change(99, 1, "lost", month=5)], [change(99, 2, deleted=1)]):
        house.insert("orders", changes)
    house.sql("SYSTEM START MERGES")
    days = grouped(current(sent), lambda row: row["placed"])

    answer = house.query("placed", measures=["orders", "revenue"], dimensions=["status"])
    assert (answer.rows, tables(answer)) == (by_status(sent), ["by_status"])
    answer = house.query("all", measures=["orders", "mean"], grain="day")
    assert tables(answer) == ["by_day"]
    assert [row[1:] for row in answer.rows] == [(len(x), pytest.approx(float(total(x)) / len(x))) for _, x in days]
    answer = house.query("all", measures=["most"], grain="day")
    assert tables(answer) == ["extremes"]
    assert [row[1] for row in answer.rows] == [max(Decimal(row["amount"]) for row in rows) for _, rows in days]
    assert house.query("stored", dimensions=["status"]).rows == [row[:2] for row in by_status(sent)]


@pytest.mark.both
def test_a_filter_on_time_does_not_bring_back_a_row_that_has_moved_to_another_partition(deploy, tmp_path):
    write_dataset(tmp_path, "all", DATASET.format(""))
    house = deploy(ORDERS.replace("toMonth", "toYYYYMM"))
    house.insert("orders", [change(1, 1), change(2, 1)])
    house.insert("orders", [change(1, 2, month=2)])
    assert house.query("all", measures=["orders"], from_="2026-01-01", to="2026-02-01").rows == [(1,)]


@pytest.mark.parametrize(
    ("measures", "keep"), [(["orders", "revenue"], ""), (["mean"], ""), (["revenue", "most"], ":40y")]
)
def test_a_suggested_rollup_passes_check_and_answers(deploy, tmp_path, measures, keep):
    write_dataset(tmp_path, "all", DATASET.format(""))
    house, sent = deploy(ORDERS), make_changes(100)
    house.insert("orders", sent)
    write_project(
        tmp_path, ORDERS + house.suggest("all", measures, dimensions=["status"], grains=[f"day{keep}", "month"])
    )
    assert [each.rule for each in house.check()] == ["versions-across-partitions"]
    house.apply()
    house.insert("orders", more := make_changes(50, seed=1))
    answer = house.query("all", measures, dimensions=["status"], grain="month")
    values = {
        "orders": len,
        "revenue": total,
        "mean": lambda rows: pytest.approx(float(total(rows)) / len(rows)),
        "most": lambda rows: max(Decimal(row["amount"]) for row in rows),
    }
    groups = grouped(current(sent + more), lambda row: (row["placed"], row["status"]))
    assert [row[2:] for row in answer.rows] == [tuple(values[name](rows) for name in measures) for _, rows in groups]
    assert tables(answer) != ["orders"]


@pytest.mark.parametrize("history", ["true", "false"])
def test_a_rollup_over_the_latest_states_of_aggregates_answers_their_dataset(tmp_path, target, history):
    create_project(tmp_path, "shop")
    for name in ("schema/payments.sql", "datasets/payments.toml"):
        (tmp_path / name).unlink()
    with (tmp_path / "rollhouse.toml").open("a") as settings:
        settings.write(f"history = {history}\n")
    commits = (tmp_path / "commits.jsonl").read_text().splitlines()
    with rollhouse.open(tmp_path) as house:
        write_project(tmp_path, house.suggest("sales", ["orders", "revenue"], dimensions=["status"]))
        house.apply()
        for commit in [*commits[::2], *commits[1::2]]:
            house.insert("shop_order", [json.loads(commit)])
        answer = house.query("sales", ["orders", "revenue"], dimensions=["status"])
        assert (answer.rows, house.verify().ok) == ([("cancelled", 1, 0), ("paid", 2, Decimal("61.90"))], True)
        assert tables(answer)[0].startswith("sales_")
