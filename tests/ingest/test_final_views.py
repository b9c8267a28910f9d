"""Views with FINAL against a computation in Python, whatever the changes and their batches."""

import httpx
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from orders import ORDERS, ROLLUPS, assert_orders_exact, change, empty
from support import write_project

import rollhouse
from rollhouse.errors import EngineError, InputError

CHANGES = st.builds(
    change,
    id=st.integers(0, 3),
    version=st.integers(0, 3),
    status=st.sampled_from(["new", "paid", "draft"]),
    amount=st.sampled_from(["0", "0.01", "-7.50", "19.99"]),
    month=st.sampled_from([1, 2, 10]),
    deleted=st.sampled_from([0, 0, 1]),
)


@pytest.mark.both
def test_any_changes_in_any_batches_leave_each_rollup_equal_to_its_query(deploy):
    house = deploy(ORDERS + ROLLUPS)

    @settings(max_examples=12, phases=[Phase.explicit, Phase.generate])
    @given(st.lists(st.tuples(st.lists(CHANGES, min_size=1, max_size=5), st.booleans()), min_size=2, max_size=4))
    @example([([change(1, 2, deleted=1)], True), ([change(1, 1)], False), ([change(1, 2, "paid")], False)])
    @example([([change(1, 1, month=2)], False), ([change(1, 1, "paid", month=1), change(1, 1, month=10)], False)])
    def check(batches):
        empty(house)
        sent = []
        for changes, merges in batches:
            house.insert("orders", changes)
            sent += changes
            if merges:
                house.sql("OPTIMIZE TABLE orders FINAL")
        assert_orders_exact(house, sent)

    check()
    assert {each.status for each in house.verify().tables} == {"exact"}


@pytest.mark.both
def test_the_states_of_sums_counts_and_averages_are_taken_back_in_every_type(deploy):
    types = ["UInt8", "Int32", "UInt64", "Int128", "UInt256", "Float32", "Decimal(9, 2)", "Decimal(50, 2)"]
    types += ["Nullable(Int32)", "Nullable(Decimal(18, 4))"]
    calls = [
        (f"{function}{form}", f"x{n}" + (", id < 500" if form else ""))
        for n in range(len(types))
        for function, form in [("sum", ""), ("count", ""), ("avg", ""), ("avg", "If"), ("count", "If")]
    ]
    calls += [("count", "toNullable(toString(id))")]
    house = deploy(f"""
        CREATE TABLE t (id UInt32, {", ".join(f"x{n} {type}" for n, type in enumerate(types))})
        ENGINE = ReplacingMergeTree ORDER BY id;
        CREATE MATERIALIZED VIEW states ENGINE = AggregatingMergeTree ORDER BY k AS
        SELECT id % 2 AS k, {", ".join(f"{name}State({args}) AS s{n}" for n, (name, args) in enumerate(calls))}
        FROM t FINAL GROUP BY k""")
    for rows, value in [(600, "number % 7"), (400, "number % 5 + 100"), (1, "NULL"), (1, "3")]:
        house.sql(f"INSERT INTO t SELECT number, {', '.join([value] * len(types))} FROM numbers({rows})")
    values = {id: 3 if id == 0 else id % 5 + 100 if id < 400 else id % 7 for id in range(600)}
    merged = ", ".join(f"toFloat64({name}Merge(s{n}))" for n, (name, _) in enumerate(calls))
    for k, *found in house.sql(f"SELECT k, {merged} FROM states GROUP BY k"):
        every, some = ([value for id, value in values.items() if id % 2 == k and id < end] for end in (600, 500))
        expected = [sum(every), len(every), sum(every) / len(every), sum(some) / len(some), len(some)]
        assert found == pytest.approx([*expected * len(types), len(every)], rel=1e-12)
    assert [each.status for each in house.verify().tables] == ["exact"]


def test_subqueries_arrays_computed_columns_and_null_keys_are_followed(deploy):
    house = deploy("""
        CREATE TABLE carts (shop Nullable(String), id UInt8, items Nested(sku String, qty UInt8), tip Nullable(Int32),
                            pieces UInt64 MATERIALIZED arraySum(items.qty), twice UInt64 ALIAS pieces * 2)
        ENGINE = ReplacingMergeTree ORDER BY (shop, id) SETTINGS allow_nullable_key = 1;
        CREATE TABLE by_sku (sku String, n Int64 DEFAULT 1, qty Int64) ENGINE = SummingMergeTree ORDER BY sku;
        CREATE MATERIALIZED VIEW a TO by_sku AS SELECT items.sku AS sku, items.qty AS qty FROM carts FINAL ARRAY JOIN items;
        CREATE TABLE whole (k UInt8, n Int64, doubled Int64, tips Int64) ENGINE = SummingMergeTree ORDER BY k;
        CREATE VIEW current AS SELECT twice, tip FROM carts FINAL;
        CREATE MATERIALIZED VIEW b TO whole AS WITH c AS (SELECT * FROM current)
        SELECT 0 AS k, count() AS n, sum(c.twice) - count() AS doubled, sum(tip) AS tips FROM c""")

    def cart(shop, tip, **items):
        return {"shop": shop, "id": 1, "tip": tip, "items": [{"sku": k, "qty": v} for k, v in items.items()]}

    for each in [cart(None, 5, a=1, b=2), cart("x", None, a=4), cart(None, None, c=8), cart("x", 2, a=3)]:
        assert house.insert("carts", [each]).stored == 1
    assert house.sql("SELECT * FROM by_sku FINAL WHERE n != 0 ORDER BY sku").rows == [("a", 1, 3), ("c", 1, 8)]
    assert house.sql("SELECT * FROM whole FINAL").rows == [(0, 2, 20, 2)]
    assert {each.status for each in house.verify().tables} == {"exact"}


def test_an_event_that_could_never_be_taken_back_is_a_dead_letter(deploy):
    house = deploy("""
        CREATE TABLE t (id UInt8, x Float64, y UInt8) ENGINE = ReplacingMergeTree ORDER BY id;
        CREATE MATERIALIZED VIEW sums ENGINE = SummingMergeTree ORDER BY k AS
        SELECT 0 AS k, sum(x / y) AS total FROM t FINAL""")
    report = house.insert("t", [{"id": 1, "x": 3, "y": 2}, {"id": 2, "x": 1, "y": 0}, {"id": 1, "x": 5, "y": 2}])
    assert (report.stored, report.rejected) == (2, 1)
    assert "total is infinite" in next(house.dead_letters()).reason
    assert house.sql("SELECT total FROM sums FINAL").rows == [(2.5,)]


@pytest.mark.both
def test_an_insert_with_sql_is_followed_or_stores_nothing(deploy):
    house = deploy(ORDERS + ROLLUPS)
    house.sql("""
        INSERT INTO orders VALUES (1, 'new', 5, '2026-01-01', 1, 0), (2, 'new', 5, '2026-01-01', 1, 0);
        insert into table `default`."orders" SELECT * REPLACE ('paid' AS status, 2 AS _version) FROM orders WHERE id = 1""")
    house.sql('INSERT INTO orders FORMAT CSV\n3,"a;b",5,2026-01-01,1,0')
    with pytest.raises(EngineError, match="oops"):
        house.sql(
            "INSERT INTO orders SELECT number, 'x', throwIf(number = 5, 'oops'), 0, 9, 0 FROM numbers(9) SETTINGS max_block_size = 1, min_insert_block_size_rows = 1"
        )
    with pytest.raises(InputError, match="by itself"):
        house.sql("USE default; INSERT INTO orders (id) VALUES (4)")
    assert_orders_exact(house, [change(1, 2, "paid"), change(2, 1), change(3, 1, "a;b")])
    assert house.status().problems == ()


def test_another_clients_insert_on_a_server_fails_and_names_the_repair(front, tmp_path):
    with rollhouse.open(write_project(tmp_path, ORDERS + ROLLUPS)) as house:
        house.apply()
        answer = httpx.post(
            front.url, content="INSERT INTO orders VALUES (1, 'draft', 5, '2026-01-01', 1, 0)", trust_env=False
        )
        assert answer.is_error and "verify --repair" in answer.text
