"""Changing, pausing, repairing and replaying views with FINAL, while their source changes."""

import pytest
from orders import BY_STATUS, COLUMNS, ORDERS, ROLLUPS, assert_orders_exact, by_status, change, make_changes
from support import cli, kafka_engine, lines, produce, wait_for, write_project

import rollhouse
from rollhouse.errors import ChangeRefusedError

INBOX = f"CREATE TABLE inbox ({COLUMNS}) {{}}; CREATE MATERIALIZED VIEW inbox_mv TO orders AS SELECT * FROM inbox;"
EDITS = {
    "added": (ORDERS, ORDERS + ROLLUPS),
    "given FINAL": (
        ORDERS
        + BY_STATUS.replace("CREATE MAT", "/* rollhouse: ignore counts-replaced-rows */ CREATE MAT").replace(
            " FINAL", ""
        ),
        ORDERS + ROLLUPS,
    ),
    "changed": (ORDERS + ROLLUPS.replace("'draft'", "'paid'").replace("max(", "min("), ORDERS + ROLLUPS),
    "with a new column": (
        ORDERS,
        ORDERS.replace("_deleted UInt8", "_deleted UInt8, gross Decimal(12, 2) DEFAULT amount")
        + ROLLUPS.replace("(amount)", "(gross)"),
    ),
    "with its source rebuilt": (ORDERS.replace("id UInt64", "id UInt32") + ROLLUPS, ORDERS + ROLLUPS),
}


def sending(house, sent, table="orders"):
    """A progress function that sends more changes at each step."""

    def progress(*_):
        sent.extend(changes := make_changes(15, seed=len(sent) % 7 + 1))
        house.insert(table, changes)

    return progress


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_under_load_leaves_each_rollup_equal_to_its_query(deploy, tmp_path, edit):
    before, after = EDITS[edit]
    house, sent = deploy(before), make_changes(100)
    house.insert("orders", sent)
    write_project(tmp_path, after)
    house.apply(progress=sending(house, sent))
    assert len(sent) > 150
    sending(house, sent)()
    assert_orders_exact(house, sent)
    assert house.plan().steps == ()


def test_a_paused_view_catches_up_when_it_is_resumed(deploy):
    house, sent = deploy(ORDERS + ROLLUPS), make_changes(100)
    house.insert("orders", sent)
    before = by_status(sent)
    for name in ("by_status_mv", "extremes_mv", "by_year"):
        house.pause(name)
    sending(house, sent)()
    assert house.sql("SELECT * FROM by_status FINAL WHERE n != 0 ORDER BY status").rows == before != by_status(sent)
    for name in ("by_status_mv", "by_year", "extremes_mv"):
        house.resume(name)
        sending(house, sent)()
    assert_orders_exact(house, sent)
    assert (house.plan().steps, house.status().problems) == ((), ())


def test_a_view_that_could_not_catch_up_is_not_paused(deploy):
    other = "CREATE TABLE more (status String, n Int64) ENGINE = Null; CREATE MATERIALIZED VIEW v TO by_status AS SELECT * FROM more"
    with pytest.raises(ChangeRefusedError, match="could not be resumed"):
        deploy(ORDERS + BY_STATUS + other).pause("by_status_mv")


def test_rows_that_a_statement_removes_leave_the_rollups_stale_until_a_repair(deploy):
    house, sent = deploy(ORDERS + ROLLUPS), make_changes(100)
    house.insert("orders", sent)
    house.sql("DELETE FROM orders WHERE id < 20")
    assert any("by_status" in str(each) for each in house.status().problems)
    assert "by_status" in house.verify(repair=True).repaired
    assert_orders_exact(house, [each for each in sent if each["id"] >= 20])


def test_verify_finds_a_rollup_that_differs(deploy):
    house = deploy(ORDERS + ROLLUPS)
    house.insert("orders", [change(1, 1, month=2), change(2, 1)])
    house.insert("orders", [change(1, 2, "paid")])
    assert {each.status for each in house.verify().tables} == {"exact"}
    house.sql("INSERT INTO by_status VALUES ('gone', 0, 1)")
    house.sql("INSERT INTO by_day (day, n) SELECT '2020-01-01', countState()")
    assert {each.table for each in house.verify().tables if each.status == "differing"} == {"by_status", "by_day"}


def test_a_replay_rebuilds_the_rows_and_their_rollups(broker, serve, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    broker.create_topic("orders", 1)
    sent = make_changes(100)
    produce(broker, "orders", lines(sent))
    _, house = serve(ORDERS + INBOX.format(kafka_engine("orders")) + ROLLUPS, broker=broker)
    wait_for(lambda: house.sql("SELECT count() > 0 FROM orders").rows, [(1,)])

    def progress(*_):
        sent.extend(changes := make_changes(15, seed=len(sent) % 7 + 1))
        produce(broker, "orders", lines(changes))

    house.replay("inbox", progress=progress)
    query = "SELECT * FROM by_status FINAL WHERE n != 0 ORDER BY status"
    wait_for(lambda: house.sql(query).rows, by_status(sent))
    assert_orders_exact(house, sent)


@pytest.mark.parametrize("setting", ["[sources.inbox]\nother_writers = true", "[sources.orders]\nother_writers = true"])
def test_plan_refuses_where_others_write(front, tmp_path, setting):
    write_project(tmp_path, ORDERS + INBOX.format("ENGINE = Null") + BY_STATUS, setting)
    with rollhouse.open(tmp_path) as house:
        for command in (house.plan, house.apply):
            with pytest.raises(ChangeRefusedError, match=r"other applications.*REFRESH EVERY"):
                command()


def test_plan_refuses_on_a_cluster(tmp_path):
    write_project(tmp_path, ORDERS + BY_STATUS, '[targets.big]\nurl = "http://127.0.0.1:1"\ncluster = "main"')
    assert "several nodes" in cli(tmp_path, "plan", "--offline", "--target", "big", expect=None).stderr
