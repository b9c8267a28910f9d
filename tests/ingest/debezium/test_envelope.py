"""Change events. Those in `sent/` were recorded from Debezium 3.7 on PostgreSQL 15."""

import base64
import json
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import kafka_engine, lines, produce, wait_for, write_project

import rollhouse
from rollhouse.errors import SettingsError

SENT = Path(__file__).parent / "sent"
DEBEZIUM = '[sources.t]\nenvelope = "debezium"\n'
ORDERS = "id UInt64, status Enum8('new' = 1, 'paid', 'shipped'), amount Decimal(12, 2), placed Date, created DateTime64(6), ref UUID"
KINDS = {
    "bigint": ("Int64", "9007199254740993", "-9223372036854775808"),
    "double": ("Float64", "0.1", "nan"),
    "bool": ("Bool", "true", "false"),
    "numeric_12_2": ("Decimal(18, 4)", "1234.56", "-1234.56"),
    "numeric_38_10": ("Decimal(38, 10)", "1234567890123456789012345678.0123456789", "-0.0000000001"),
    "numeric": ("Decimal(38, 5)", "3.14159", "-12345678901234567890.5"),
    "money": ("String", "12.34", "-1234.56"),
    "date": ("Date32", "2024-02-29", "1960-03-04"),
    "time3": ("String", "12:34:56.789", "23:59:59.999"),
    "ts0": ("DateTime64(0)", "2024-02-29 12:34:56", "1960-03-04 05:06:07"),
    "ts3": ("DateTime64(3, 'Asia/Tokyo')", "2024-02-29 12:34:56.789", "1960-03-04 05:06:07.123"),
    "ts6": ("DateTime64(6)", "2024-02-29 12:34:56.789012", "1960-03-04 05:06:07.123456"),
    "tstz": ("DateTime64(6, 'Asia/Tokyo')", "2024-02-29 19:34:56.789012", "1960-03-04 22:06:07.000000"),
    "interval": ("Int64", "37091106789000", "-86400000001"),
    "json": ("String", '{"b": 1,  "a": [true, null]}', "null"),
    "texts": ("Array(Nullable(String))", "['a','b']", "['',NULL,'é,\"x']"),
    "numerics": ("Array(Nullable(Decimal(12, 2)))", "[1.50,1234.56]", "[-1.50,NULL]"),
    "dates": ("Array(Nullable(Date32))", "['2024-02-29']", "['1960-03-04',NULL]"),
    "bit10": ("UInt16", "515", "0"),
}
"""For each column of the recorded table, its type here, and PostgreSQL's own values in two rows."""


def table(columns, key="id"):
    return f"CREATE TABLE t ({columns}, _version UInt64, _deleted UInt8) ENGINE = ReplacingMergeTree(_version, _deleted) ORDER BY {key};"


def kinds(names):
    return table(", ".join(["id UInt8", *(f"c_{name} {KINDS[name][0]}" for name in names)]))


def stored(house, names):
    return house.sql(f"SELECT {', '.join(f'toString(c_{name})' for name in names)} FROM t FINAL ORDER BY id").rows


def event(op, lsn, row, before=None, /, **source):
    images = {"before": row, "after": None} if op == "d" else {"before": before, "after": row}
    return {"op": op, **images, "source": {"lsn": lsn, **source}}


def load(house, tmp_path, lines):
    (file := tmp_path / f"{abs(hash(tuple(lines)))}.jsonl").write_text("".join(lines))
    return house.load("t", file)


def recorded(name):
    return (SENT / f"{name}.jsonl").read_text().splitlines(keepends=True)


def causes(house):
    return [each.cause for each in house.dead_letters()]


@pytest.mark.both
def test_each_type_arrives_as_the_database_has_it(deploy):
    house = deploy(kinds(KINDS).replace("id UInt8", "id UInt8, c_bytea String"), DEBEZIUM)
    house.load("t", SENT / "kinds-default.jsonl")
    assert stored(house, KINDS) == [tuple(each[n] for each in KINDS.values()) for n in (1, 2)]
    assert house.sql("SELECT hex(c_bytea) FROM t ORDER BY id").rows == [("DEADBEEF00FF",), ("",)]
    assert causes(house) == [
        "c_date is out of range, or not in its encoding",
        "c_bytea is an unchanged TOAST value, which the event lacks",
    ]
    assert [each.payload.decode() + "\n" for each in house.dead_letters()] == recorded("kinds-default")[2:]


def test_the_connectors_other_modes_give_the_same_values_in_one_batch(deploy, tmp_path):
    names = ["numeric_12_2", "numeric", "date", "ts0", "ts3", "numerics", "dates"]
    house, modes = deploy(kinds(names), DEBEZIUM), ["connect", "nanoseconds", "isostring", "string"]
    lines = [recorded(f"kinds-{mode}")[0].replace('"id":12', f'"id":{n}') for n, mode in enumerate(modes)]
    assert load(house, tmp_path, lines).rejected == 0
    assert stored(house, names) == [tuple(KINDS[name][2] for name in names)] * len(modes)


@pytest.mark.parametrize(
    "column", ["jsonb String", "hstore String", "texts Array(String)", "ints Array(Int32)", "uuids Array(UUID)"]
)
def test_no_placeholder_for_a_toast_value_is_stored(deploy, tmp_path, column):
    house = deploy(table(f"id UInt8, c_{column}"), DEBEZIUM)
    assert load(house, tmp_path, recorded("kinds-default")[-1:]).stored == 0
    assert "TOAST" in causes(house)[0]


def test_without_a_schema_an_ambiguous_value_waits_for_its_setting(deploy, tmp_path):
    house = deploy(table(ORDERS), DEBEZIUM)
    report = load(house, tmp_path, recorded("orders"))
    assert (report.stored, report.rejected) == (3, 12)
    assert 'set encodings.amount to "decimal(2)"' in next(house.dead_letters()).reason
    for encodings, cause in [
        ('amount = "Decimal (2)"', "created is ambiguous without a schema"),
        ('amount = "decimal(2)", created = "microseconds"', None),
    ]:
        (tmp_path / "rollhouse.toml").write_text(f"{DEBEZIUM}encodings = {{ {encodings} }}")
        house.retry_dead_letters()
        assert set(causes(house)) == {cause, "the table was truncated in its database, and its rows are still here"} - {
            None
        }
    assert house.sql(
        "SELECT id, status, amount, toString(placed), toString(created) FROM t FINAL ORDER BY id"
    ).rows == [
        (id, status, Decimal(amount), "2024-02-29", "2024-02-29 12:34:56.789012")
        for id, status, amount in [(1, "paid", "-5.50"), (30, "new", "30.25"), (40, "shipped", "40.25")]
    ]
    advice = next(house.dead_letters()).reason.partition(", run ")[2]
    house.sql(advice.replace(" T ", " t ").replace(" T.", " t."))
    assert house.sql("SELECT count() FROM t FINAL").rows == [(0,)]


@pytest.mark.parametrize("cut", [0, 3, 5])
def test_a_transaction_that_was_open_during_the_snapshot_is_newer_than_it(deploy, tmp_path, cut):
    house, lines = deploy(table("id UInt8, v String"), DEBEZIUM), recorded("race")
    for part in filter(None, [lines[:cut], lines[cut:]]):
        load(house, tmp_path, part)
    assert house.sql("SELECT v FROM t FINAL ORDER BY id").rows == [("C2",), ("D1",), ("E",)]


def test_a_new_snapshot_is_newer_than_the_changes_before_it_even_if_they_come_late(deploy):
    house, hour = deploy(table("id UInt8, v String"), DEBEZIUM), 3_600_000
    house.insert("t", [event("r", 800, {"id": n, "v": "new"}, ts_ms=9 * hour, snapshot="true") for n in (1, 2)])
    late = [('[null,"160"]', 1), ('["80","160"]', 2)]
    house.insert("t", [event("u", 160, {"id": n, "v": "old"}, ts_ms=hour, sequence=each) for each, n in late])
    assert house.sql("SELECT v FROM t FINAL").rows == [("new",), ("new",)]


def test_mysqls_position_orders_files_events_and_rows(deploy):
    house = deploy(table("id UInt8, version UInt8"), DEBEZIUM)
    places = [("mysql-bin.000010", 4, 1), ("mysql-bin.000010", 4, 0), ("mysql-bin.000009", 4_000_000_000, 7)]
    events = [event("u", None, {"id": 1, "version": n}, file=f, pos=p, row=r) for n, (f, p, r) in enumerate(places)]
    house.insert("t", [*events, event("u", None, {"id": 1, "version": 9}, scn="5")])
    assert (house.sql("SELECT version FROM t FINAL").rows, causes(house)) == ([(0,)], ["the event has no log position"])


def test_a_decimal_in_base64_keeps_every_digit(deploy):
    house = deploy(table("id UInt8, x Decimal(76, 20)"), DEBEZIUM)

    @settings(max_examples=10)
    @given(st.lists(st.tuples(st.integers(-(10**50), 10**50), st.integers(-3, 20)), min_size=10, max_size=30))
    def check(numbers):
        house.sql("TRUNCATE TABLE t")
        encoded = [base64.b64encode(n.to_bytes((n.bit_length() + 8) // 8, signed=True)).decode() for n, _ in numbers]
        rows = [{"id": id, "x": {"scale": numbers[id][1], "value": each}} for id, each in enumerate(encoded)]
        house.insert("t", [event("c", 8, row) for row in rows])
        assert house.sql("SELECT x FROM t ORDER BY id").rows == [(Decimal(f"{n}e{-scale}"),) for n, scale in numbers]

    check()


def test_a_sorting_key_beyond_the_primary_key_needs_the_old_row(deploy):
    house = deploy(table("id UInt8, day Date, n UInt8", "(day, id)"), DEBEZIUM)
    old, new = {"id": 0, "day": 20000, "n": 1}, {"id": 0, "day": 20001, "n": 2}
    house.insert("t", [event("c", 8, old), event("u", 16, new, old), event("d", 24, {"id": 0, "day": 0, "n": 0})])
    assert house.sql("SELECT n FROM t FINAL").rows == [(2,)]
    assert causes(house) == ["the event lacks day, a part of the sorting key"]
    house.insert("t", [event("d", 32, new)])
    assert house.sql("SELECT n FROM t FINAL").rows == []


def test_an_update_within_one_sorting_key_keeps_its_row(deploy):
    house = deploy(
        table("id UInt8, at DateTime, s Nullable(String) DEFAULT 'x'", "(toDate(at), id) PARTITION BY toHour(at)"),
        DEBEZIUM,
    )
    old, new = ({"id": 1, "at": f"2024-02-29T{hour}:00:00Z", "s": None} for hour in (12, 11))
    house.insert(
        "t", [event("c", 8, old), event("u", 16, new, old), event("d", 24, old | {"at": "1970-01-01T00:00:00.000000Z"})]
    )
    assert house.sql("SELECT toHour(at), s FROM t FINAL").rows == [(11, None)]
    assert causes(house) == ["the event lacks at, a part of the sorting key"]
    assert "(at, id) is taken to be the primary key" in house.plan().notes[0]


@pytest.mark.parametrize(
    ("key", "primary", "expected"),
    [
        (
            "(shop, id)",
            ["id"],
            [
                "the update lacks the old shop, a part of the sorting key",
                "the event lacks shop, a part of the sorting key",
            ],
        ),
        ("id", ["shop", "id"], ["the sorting key lacks shop, a part of the primary key"] * 3),
        ("(shop, id)", ["shop", "id"], []),
    ],
)
def test_a_sorting_key_that_is_not_the_primary_key_is_noticed(deploy, key, primary, expected):
    house = deploy(table("id UInt8, shop UInt8", key), DEBEZIUM + f"primary_key = {json.dumps(primary)}")
    house.insert("t", [event(op, 8 * n, {"id": 1, "shop": 0}) for n, op in enumerate("cud", 1)])
    assert causes(house) == expected


def test_a_messages_key_names_the_primary_key(serve, broker):
    broker.create_topic("events", 1)
    events = [event(op, 8 * n, {"id": 1, "shop": n}) for n, op in enumerate("cu", 1)]
    produce(broker, "events", lines(events), key=json.dumps({"schema": {}, "payload": {"id": 1}}))
    sql = f"""CREATE TABLE t (id UInt8, shop UInt8, _version UInt64, _deleted UInt8) {kafka_engine()};
    CREATE MATERIALIZED VIEW r ENGINE = ReplacingMergeTree(_version, _deleted) ORDER BY (shop, id) AS SELECT * FROM t"""
    _, house = serve(sql, DEBEZIUM, broker=broker)
    wait_for(lambda: causes(house), ["the update lacks the old shop, a part of the sorting key"])


def test_a_broken_envelope_holds_up_no_other_and_replaces_no_row(deploy, tmp_path):
    house = deploy(table("id UInt8, x Decimal(9, 2)"), DEBEZIUM)
    far = {
        "field": "x",
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": "-2000000"},
    }
    bad = [
        '{"op":"c","op":"d"}',
        '{"op":"c","after":{"id":9,"other":1e999},"source":{"lsn":9}}',
        *(
            json.dumps(event("c", 9, row))
            for row in ["{oops", {}, {"x": 1}, '{"id":0,"x":"AAAA"}', {"id": 0, "x": {"value": "B8Y="}}]
        ),
        json.dumps(event("d", 9, '{"id":0}')),
        json.dumps(
            {
                "schema": {"fields": [{"field": "after", "fields": [far]}]},
                "payload": event("c", 9, {"id": 0, "x": "B8Y="}),
            }
        ),
    ]
    load(house, tmp_path, [f"{each}\n" for each in [json.dumps(event("c", 8, {"id": 0, "x": 1.5})), *bad]])
    assert house.sql("SELECT id, x FROM t FINAL").rows == [(0, Decimal("1.5"))]
    assert [each.payload.decode() for each in house.dead_letters()] == bad


@pytest.mark.embedded
def test_other_messages_are_dead_letters_as_they_were_sent(serve):
    run, house = serve(
        table("id UInt8, at DateTime, Ref UUID"), 'timezone = "Asia/Tokyo"\n' + DEBEZIUM + 'fields = { at = "created" }'
    )
    bad = [
        {"id": 1},
        {"op": "m", "source": 5},
        {"schema": 1, "payload": [2]},
        event("c", 8, {"id": 300}),
        event("u", 8, [1]),
    ]
    good = [{"schema": {"fields": 1}, "payload": event("d", 8, {"id": 2})}, event("d", 8, {"id": 3, "ref": ""})]
    body = "\n".join(map(json.dumps, [*bad, None, {"schema": None, "payload": None}, *good]))
    answer = run.post("t", body, content_type="application/json").json()
    assert (answer["accepted"], answer["rejected"]) == (2, 5)
    assert [json.loads(each.payload) for each in house.dead_letters()] == bad
    assert house.sql("SELECT id, _deleted FROM t ORDER BY id").rows == [(2, 1), (3, 1)]


@pytest.mark.parametrize(
    ("columns", "toml", "complaint"),
    [
        ("_version UInt64", DEBEZIUM, "needs the columns"),
        ("_version UInt64, _deleted UInt8", DEBEZIUM + 'encodings = { id = "base64" }', "not an encoding"),
        ("_version UInt64, _deleted UInt8", DEBEZIUM + 'encodings = { x = "days" }', "has no column 'x'"),
        ("_version UInt64", '[sources.t]\nencodings = { id = "days" }', "no effect"),
        ("_version UInt64, _deleted UInt8", DEBEZIUM + 'fields = { id = "after.id" }', "the row alone"),
        ("_version UInt64, _deleted UInt8", DEBEZIUM + 'unique = { key = "id" }', "would drop"),
    ],
)
def test_a_wrong_setting_is_refused(tmp_path, columns, toml, complaint):
    write_project(tmp_path, f"CREATE TABLE t (id UInt8, {columns}) ENGINE = MergeTree ORDER BY id", toml)
    with pytest.raises(SettingsError, match=complaint), rollhouse.open(tmp_path) as house:
        house.apply()
