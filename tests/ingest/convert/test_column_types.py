"""Every family of column types is read with checks, the same by every route, or is refused by name."""

import csv
import io
import json
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import kafka_engine, lines, produce, wait_for
from versions import is_before, needs_clickhouse

from rollhouse.ingest.convert import families

DEAD = "a dead letter"
PROPS = "JSON(at DateTime, price Decimal(9, 2), `stock.count` UInt8, SKIP secret)"
DAY = {"at": "2026-03-01 00:00:00"}

# For each type, an expression, and what it gives for each value that is sent.
CASES = {
    "JSON": (
        "toJSONString(v) || toString(JSONAllPathsWithTypes(v))",
        [
            ({"a": "2026-03-01 08:00:00"}, """{"a":"2026-03-01 08:00:00"}{'a':'String'}"""),
            ({"a": "2.5"}, """{"a":"2.5"}{'a':'String'}"""),
            ({"a": "2026-04-31"}, """{"a":"2026-04-31"}{'a':'String'}"""),
            ({"a": [0.5]}, """{"a":[0.5]}{'a':'Array(Nullable(Float64))'}"""),
            ({"a": [2]}, """{"a":[2]}{'a':'Array(Nullable(Int64))'}"""),
            ({"a": [2**53 + 1]}, """{"a":[9007199254740993]}{'a':'Array(Nullable(Int64))'}"""),
            ({"a": [True, 1]}, """{"a":[true,1]}{'a':'Array(Dynamic)'}"""),
            ({"a": [0.5, 2**53 + 1]}, DEAD),
            ({"a": 2**64}, DEAD),
            ({"a": [None, [1]]}, DEAD),
            ({"a.b": 1, "a": {"b": 2}}, DEAD),
            ([1], DEAD),
        ],
    ),
    PROPS: (
        "toString((v.at, v.price, v.stock.count, ifNull(v.other.:String, '')))",
        [
            ({"at": 1772359200250, "price": 2.995, "stock": {"count": "3"}}, "('2026-03-01 10:00:00',3,3,'')"),
            (DAY | {"stock.count": 4, "other": "x", "secret": 10**30}, "('2026-03-01 00:00:00',0,4,'x')"),
            ({"at": "2026-04-31 10:00:00"}, DEAD),
            (DAY | {"stock": {"count": 2.5}}, DEAD),
            (DAY | {"stock": {"count": 1}, "stock.count": 2}, DEAD),
            ({"price": 1}, DEAD),
        ],
    ),
    "Dynamic": (
        "toString(dynamicType(v)) || ' ' || if(isNull(v), '', toString(v))",
        [
            (40, "Int64 40"),
            (1.5, "Float64 1.5"),
            (2**64, "Int128 18446744073709551616"),
            (True, "Bool true"),
            ("null", "String null"),
            ("007", "String 007"),
            ("2026-03-01", "String 2026-03-01"),
            ([1], "Array(Nullable(Int64)) [1]"),
            ({"on": "2026-03-01"}, 'JSON {"on":"2026-03-01"}'),
            (None, "None "),
        ],
    ),
    "Variant(Int64, Float64, String, Array(UInt8), Array(String))": (
        "toString(variantType(v)) || ' ' || if(isNull(v), '', toString(v))",
        [
            (7, "Int64 7"),
            (7.0, "Float64 7"),
            ("007", "String 007"),
            ("NULL", "String NULL"),
            ([1], "Array(UInt8) [1]"),
            (["1"], "Array(String) ['1']"),
            (None, "None "),
        ],
    ),
    "Tuple(order_id UInt32, note Nullable(String))": (
        "toString(v)",
        [
            ({"orderId": 7, "NOTE": "x"}, "(7,'x')"),
            ({"orderId": 7, "order_id": 8}, DEAD),
            ({"orderId": -7}, DEAD),
        ],
    ),
    "Nested(sku String, qty UInt8)": (
        "toString((v.sku, v.qty))",
        [
            ([{"sku": "a", "qty": 2}, {"SKU": "b"}], "(['a','b'],[2,0])"),
            ({"sku": ["c", "d"], "qty": [4, 5]}, "(['c','d'],[4,5])"),
            ([], "([],[])"),
            (None, "([],[])"),
            ({"sku": ["c", "d"], "qty": [4]}, DEAD),
            ([{"sku": "a", "qty": 256}], DEAD),
        ],
    ),
    "Nullable(Time)": (
        "toString(v)",
        [("09:15", "09:15:00"), ("9:15:30.75 pm", "21:15:30"), ("-100:00:01", "-100:00:01"), ("", None), (45, DEAD)],
    ),
    "Time64(3)": ("toString(v)", [("09:15:30.25", "09:15:30.250"), ("later", DEAD), (None, DEAD)]),
    "Polygon": (
        "toString(v)",
        [
            ([[[0.5, 1]]], "[[(0.5,1)]]"),
            ("[[(0.5,1)]]", "[[(0.5,1)]]"),
            ({"type": "Polygon", "coordinates": [[[0.5, 1]]]}, "[[(0.5,1)]]"),
            ({"type": "MultiLineString", "coordinates": [[[0.5, 1]]]}, DEAD),
            ([[[0.5, 1, 2]]], DEAD),
        ],
    ),
}
if is_before("25.12"):
    del CASES["Nullable(Time)"], CASES["Time64(3)"]
TYPES = list(CASES)
ROUTES = ["file", "csv", "http", "kafka", "python", "pandas"]


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([json.dumps(v) if isinstance(v, list | dict | bool) else v for v in row] for row in rows)
    return io.BytesIO(text.getvalue().encode())


def as_json(*events):
    return io.BytesIO(b"\n".join(each.encode() if isinstance(each, str) else lines([each])[0] for each in events))


def test_every_route_gives_the_right_value_or_a_dead_letter(serve, broker):
    tables = "".join(
        f"""CREATE TABLE t{n} (n UInt32, v {type}) {kafka_engine(f"t{n}").replace("readers", f"t{n}")};
        CREATE MATERIALIZED VIEW s{n} ENGINE = MergeTree ORDER BY n AS
        SELECT n, {CASES[type][0]} AS shown, _offset AS offset FROM t{n};"""
        for n, type in enumerate(TYPES)
    )
    for n in range(len(TYPES)):
        broker.create_topic(f"t{n}", 1)
    run, house = serve(tables, broker=broker)
    for number, (type, (_, cases)) in enumerate(CASES.items()):
        table = f"t{number}"
        file, cells, http, kafka, python, pandas = (
            [{"n": 100 * route + n, "v": sent} for n, (sent, _) in enumerate(cases)] for route in range(len(ROUTES))
        )
        house.load(table, as_json(*file))
        house.load(table, as_csv([("n", "v"), *(each.values() for each in cells)]))
        assert run.post(table, json.dumps(http)).status_code == 200
        produce(broker, table, lines(kafka))
        house.insert(table, python)
        house.insert(table, pd.DataFrame(pandas, dtype=object))
        count = f"SELECT (SELECT count() FROM s{number}) + count() FROM rollhouse_dead_letters WHERE source LIKE '%.{table}'"
        wait_for(lambda count=count: house.sql(count).rows, [(len(ROUTES) * len(cases),)], 30)
        stored = dict(house.sql(f"SELECT n, shown FROM s{number}").rows)
        for route, name in enumerate(ROUTES):
            found = [(sent, stored.get(100 * route + n, DEAD)) for n, (sent, _) in enumerate(cases)]
            assert found == cases, (type, name)


@pytest.mark.embedded
def test_every_family_that_the_engine_lists_is_decided_on(deploy):
    house = deploy("CREATE TABLE t (a DateTime32, b Decimal32(1), c Decimal64(1), d Decimal128(1), e Decimal256(1), "
                   "f Enum('a')) ENGINE = Null")  # fmt: skip
    listed = {name for (name,) in house.sql("SELECT name FROM system.data_type_families WHERE alias_to = ''")}
    decided = [families.READ, families.WRAPPERS, families.RENAMED, families.REFUSED.keys()]
    assert sorted(listed) == sorted(name for each in decided for name in each)
    renamed = [type.partition("(")[0] for _, type, *_ in house.sql("DESCRIBE t")]
    assert len(renamed) == len(families.RENAMED)
    assert set(renamed) <= families.SCALARS


SAMPLES = {
    "Decimal": ("Decimal(9, 1)", 1),
    "FixedString": ("FixedString(1)", "a"),
    "Enum8": ("Enum8('a' = 1)", "a"),
    "Enum16": ("Enum16('a' = 1)", "a"),
    "Array": ("Array(UInt8)", [1]),
    "Map": ("Map(String, UInt8)", {"a": 1}),
    "Tuple": ("Tuple(UInt8)", [1]),
    "Nested": ("Array(Nested(a UInt8))", [[{"a": 1}]]),
    "QBit": ("QBit(BFloat16, 2)", [1, 2]),
    "Variant": ("Variant(UInt8, Array(UInt8))", 1),
    "DateTime64": ("DateTime64(0)", "2026-03-01 10:00:00"),
    "Time64": ("Time64(0)", "10:00:00"),
} | {
    name: (name, sample)
    for names, sample in [
        ("String", "a"),
        ("Bool", True),
        ("Date Date32", "2026-03-01"),
        ("DateTime", "2026-03-01 10:00:00"),
        ("Time", "10:00:00"),
        ("UUID", "61f0c404-5cb3-11e7-907b-a6006ad3dba0"),
        ("IPv4", "10.0.0.1"),
        ("IPv6", "::1"),
        ("JSON", {"a": 1}),
        ("Point Geometry", [1, 2]),
        ("MultiPoint LineString Ring", [[1, 2]]),
        ("MultiLineString Polygon", [[[1, 2]]]),
        ("MultiPolygon", [[[[1, 2]]]]),
    ]
    for name in names.split()
}


def test_every_family_that_is_read_stores_a_value_and_refuses_nonsense(deploy):
    later = {"Time", "Time64", "QBit", "Geometry", "MultiPoint"} if is_before("25.12") else set()
    samples = {name: SAMPLES.get(name, (name, 1)) for name in sorted(families.READ - later)}
    columns = ", ".join(f"c_{name} {type}" for name, (type, _) in samples.items())
    house = deploy(f"CREATE TABLE t ({columns}) ENGINE = MergeTree ORDER BY tuple()")
    good = {f"c_{name}": sample for name, (_, sample) in samples.items()}
    checked = [name for name in good if name not in ("c_String", "c_Dynamic")]
    report = house.load("t", as_json(good, *(good | {name: "no such value"} for name in checked)))
    assert [cause.split()[0] for cause in report.causes] == checked
    assert json.loads(house.export("SELECT * FROM t", format="JSONEachRow")) == good


@pytest.mark.both
def test_values_keep_their_kind_and_their_digits(deploy):
    house = deploy(
        "CREATE TABLE t (n UInt8, d Dynamic, v Variant(Int64, String), deep Dynamic) ENGINE = MergeTree ORDER BY n",
        '[sources.t]\nfields = { deep = "a.b" }',
    )
    sent = ['"7"', "7", '""', "0.10000000000000001", "0.1234567890123456789012", "1e-400"]
    report = house.load("t", as_json(*(f'{{"n": {n}, "d": {v}, "a": {{"b": {v}}}}}' for n, v in enumerate(sent))))
    assert report.causes == {"d is not a valid Dynamic": 1}
    right = [
        ("String", "7"),
        ("Int64", "7"),
        ("String", ""),
        ("Float64", "0.1"),
        ("Decimal(76, 38)", "0.1234567890123456789012"),
    ]
    for column in ("d", "deep"):
        assert house.sql(f"SELECT dynamicType({column}), toString({column}) FROM t ORDER BY n").rows == right
    house.sql("TRUNCATE TABLE t")
    assert house.load("t", as_json(*({"n": n, "v": v} for n, v in enumerate(["7", "", 2.5, 2**63])))).rejected == 2
    house.load("t", io.BytesIO(b'n,v\n4,""\n5,\n6,2.5\n'))
    assert house.sql("SELECT variantType(v), ifNull(v.String, '') FROM t ORDER BY n").rows == [
        ("String", "7"),
        ("String", ""),
        ("String", ""),
        ("None", ""),
        ("String", "2.5"),
    ]


def test_an_array_in_json_has_its_own_type_whatever_the_events_around_it_hold(deploy):
    """Each event has whole numbers where all before it have fractions, so few can share a block."""
    house = deploy("CREATE TABLE t (n UInt8, v JSON, d Dynamic) ENGINE = MergeTree ORDER BY n")
    sent = [{f"p{k}": [1 if k < n else 0.5] for k in range(10)} for n in range(10)]
    house.load("t", as_json(*({"n": n, "v": each} for n, each in enumerate(sent))))
    types = [{k: f"Array(Nullable({'Int64' if v == [1] else 'Float64'}))" for k, v in each.items()} for each in sent]
    assert [found for (found,) in house.sql("SELECT JSONAllPathsWithTypes(v) FROM t ORDER BY n")] == types
    house.load("t", as_json({"n": 10, "d": [{"a": [0.5]}]}, {"n": 11, "d": [{"a": [2**53 + 1]}]}))
    assert house.sql("SELECT toJSONString(d) FROM t WHERE n = 11").rows == [('[{"a":[9007199254740993]}]',)]


def test_an_array_in_json_keeps_any_two_values_or_is_a_dead_letter(deploy):
    house = deploy("CREATE TABLE t (n UInt16, v JSON, yes Bool) ENGINE = MergeTree ORDER BY n")
    plain = [1, -1, 0.5, 2**64 - 1, True, "a", "1", None, {"k": 1}]
    items = [*plain, [], *([each] for each in plain)]
    sent = [{"a": [one, other]} for one in items for other in items]
    house.load("t", as_json(*({"n": n, "v": each, "yes": True} for n, each in enumerate(sent))))
    stored = dict(
        house.sql("SELECT n, toJSONString(v) FROM t SETTINGS output_format_json_quote_64bit_integers = 0").rows
    )
    assert stored == {n: json.dumps(sent[n], separators=(",", ":")) for n in stored}
    dead = [json.dumps(each) for n, each in enumerate(sent) if n not in stored]
    assert [each for each in dead if "null" not in each and not ("0.5" in each and str(2**64 - 1) in each)] == []


def test_a_point_inside_a_cell_of_json_is_a_decimal_mark(deploy):
    house = deploy(
        "CREATE TABLE t (a Float64, b Point) ENGINE = MergeTree ORDER BY a", '[sources.t]\ndecimal_mark = ","'
    )
    house.load("t", io.BytesIO(b"a;b\n1.234;[1.234, 5]\n"))
    assert house.sql("SELECT a, b.1 FROM t").rows == [(1234, 1.234)]


@needs_clickhouse("25.12", "Time64")
def test_parquet_fills_the_same_columns(deploy, tmp_path):
    house = deploy(
        "CREATE TABLE t (items Nested(sku String, qty UInt8), buyer Tuple(user_id UInt32), place Point, opens Time64(3), "
        "code Variant(Int64, String), amount Dynamic, props JSON(price Decimal(9, 2))) ENGINE = MergeTree ORDER BY tuple()"
    )
    row = {
        "items": [{"sku": "a", "qty": 2}],
        "buyer": {"userId": 7},
        "place": [1.5, 2.5],
        "opens": pd.Timestamp("2026-03-01 11:45:00.250").time(),
        "code": "7",
        "amount": 40,
        "props": {"price": Decimal("1.995"), "due": "2026-04-31"},
    }
    parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    house.load("t", tmp_path / "rows.parquet")
    query = "SELECT items.sku, items.qty, buyer, place, opens, variantType(code), amount.Int64, props FROM t"
    right = """['a']\t[2]\t(7)\t(1.5,2.5)\t11:45:00.250\tString\t40\t{"due":"2026-04-31","price":2}\n"""
    assert house.export(query, format="TSV").decode() == right


ELEMENTS = """CREATE TABLE t (buyer Tuple(id UInt32, tier String, nick Nullable(String)), items Nested(sku String, qty UInt8),
props JSON(size UInt8)) ENGINE = MergeTree ORDER BY tuple()"""
WHOLE = {"buyer": {"id": 1, "tier": "a"}, "items": [{"sku": "a", "qty": 1}], "props": {"size": 1, "free": 1}}
FLAWED = [
    WHOLE | {"buyer": {"id": 1}},
    WHOLE | {"buyer": {"id": 1, "tier": "a", "age": 3}},
    WHOLE | {"items": [{"sku": "a"}, {"sku": "b"}]},
    WHOLE | {"items": [{"sku": "a", "qty": 1, "vat": 1}]},
    WHOLE | {"props": {}},
]


def test_missing_and_unknown_elements_are_reported(deploy):
    report = deploy(ELEMENTS).load("t", as_json(WHOLE, *FLAWED))
    assert report.stored == 6
    assert report.defaulted == {"buyer.tier": 1, "items.qty": 1, "props.size": 1}
    assert report.ignored == {"buyer.age": 1, "items.vat": 1}


def test_missing_and_unknown_elements_can_be_rejected(deploy):
    house = deploy(ELEMENTS, '[sources.t]\nmissing_fields = "reject"\nunknown_fields = "reject"')
    assert house.load("t", as_json(WHOLE, *FLAWED)).stored == 1
    assert [letter.reason.rpartition("; ")[2] for letter in house.dead_letters()] == [
        "buyer.tier is missing",
        "buyer.age matches no element",
        "items.qty is missing",
        "items.vat matches no element",
        "props.size is missing",
    ]


@pytest.mark.both
@pytest.mark.parametrize("flatten", [1, 0])
def test_nested_takes_each_form_in_one_batch(deploy, flatten):
    house = deploy(
        "CREATE TABLE t (n UInt8, items Nested(sku String, qty UInt8)) ENGINE = MergeTree ORDER BY n "
        f"SETTINGS flatten_nested = {flatten}"
    )
    assert len(house.sql("DESCRIBE t").rows) == 2 + flatten
    report = house.load(
        "t",
        as_json(
            {"n": 0, "items": [{"sku": "a", "qty": 1}]},
            {"n": 1, "items": {"sku": ["b"], "qty": [2]}},
            {"n": 2, "items.sku": ["c"], "items.qty": [3]},
            {"n": 3, "items.sku": ["d", "e"]},
            {"n": 4, "items.sku": ["f"], "items.qty": [4, 5]},
            {"n": 5, "items.sku": ["g"], "items": []},
        ),
    )
    assert (report.rejected, report.ignored, report.defaulted) == (2, {}, {"items.qty": 1})
    house.load("t", io.BytesIO(b"n,items.sku,items.qty\n6,['h'],[6]\n"))
    right = [(["a"], [1]), (["b"], [2]), (["c"], [3]), (["d", "e"], [0, 0]), (["h"], [6])]
    assert house.sql("SELECT items.sku, items.qty FROM t ORDER BY n").rows == right


def test_an_array_of_nested_gets_its_default_if_no_item_has_it(deploy):
    house = deploy(
        "CREATE TABLE t (n UInt8, `items.sku` Array(String), "
        "`items.qty` Array(UInt8) DEFAULT arrayMap(s -> 1, items.sku)) ENGINE = MergeTree ORDER BY n"
    )
    sent = [[{"sku": "a", "qty": 0}], [{"sku": "b"}, {"sku": "c"}], [{"sku": "d", "qty": 2}, {"sku": "e"}]]
    assert house.load("t", as_json(*({"n": n, "items": each} for n, each in enumerate(sent)))).rejected == 1
    assert house.sql("SELECT items.qty FROM t ORDER BY n").rows == [([0],), ([1, 1],)]


def test_a_table_with_a_refused_type_takes_the_events_that_leave_it_out(deploy):
    house = deploy("CREATE TABLE other (n UInt8) ENGINE = MergeTree ORDER BY n")
    house.sql(
        "CREATE TABLE t (n UInt64, total AggregateFunction(sum, UInt64), many Array(AggregateFunction(uniq, UInt8)), "
        "own AggregateFunction(sum, UInt64) DEFAULT initializeAggregation('sumState', n)) ENGINE = MergeTree ORDER BY n"
    )
    house.load("t", as_json({"n": 1}, {"n": 2, "total": "12345678"}, {"n": 3, "many": ["x"]}, {"n": 4, "own": None}))
    assert house.sql("SELECT sum(n), sumMerge(total), sumMerge(own) FROM t").rows == [(5, 0, 5)]
    reasons = [letter.reason for letter in house.dead_letters()]
    assert ["events cannot give a value of type AggregateFunction" in each for each in reasons] == [True, True]
