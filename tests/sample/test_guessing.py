"""What is guessed from a sample, up to the design of the table and the dataset."""

import gzip
import json
from contextlib import closing, suppress
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from rollhouse.errors import EngineError, InputError
from rollhouse.project.settings import SourceSettings
from rollhouse.sample import cells
from rollhouse.sample.design import design
from rollhouse.sample.fields import find_fields
from rollhouse.sample.reading import read_sample
from rollhouse.targets.embedded.engine import Embedded

pytestmark = pytest.mark.embedded

LOW, MONEY = "LowCardinality(String)", "Decimal(18, 2)"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with closing(Embedded(tmp_path_factory.mktemp("guessing"), fsync=False)) as engine:
        yield engine


@pytest.fixture
def guess(engine, tmp_path):
    def guess(name, content, **settings):
        path, given = tmp_path / name, SourceSettings(**settings)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            fields = find_fields(engine, read_sample(engine, path, given, lambda *_: None), given)
        finally:
            with suppress(EngineError):
                cells.drop(engine)
        return design("rides", fields), fields

    return guess


def types(found):
    return {column.name: column.guess.type for column in found.columns}


# A field, its three values, its column's name and type, and the functions of its measures.
FIELDS = [
    ("updatedAt", [1772359200250, 1772359200000, 1772359201000], "updated_at", "DateTime64(3)", ""),
    ("pickupAt", ["2026-03-01T10:00:00+02:00", "2026-03-02T10:00:00Z", "2026-03-02 11:00"], "pickup_at", "DateTime", ""),
    ("seen_ts", [1772359200, None, 1772359300], "seen_ts", "Nullable(DateTime)", ""),
    ("birth_date", ["1990-01-31", "Jan 1 2000", "1985-05-05"], "birth_date", "Date32", ""),
    ("due_date", ["2026-03-01", "soon", "2026-03-02"], "due_date", "String", ""),
    ("fare", [10, 19.9, 0.1 + 0.2], "fare", MONEY, "sum avg"),
    ("Tip (EUR)", [1, None, 2], "tip_eur", f"Nullable({MONEY})", "sum avg"),
    ("unit_price", [1.239, 2, 3], "unit_price", "Decimal(18, 4)", "avg"),
    ("cost", ["$1,200.50", "$5", "$7.25"], "cost", MONEY, "sum avg"),
    ("tax_rate", [0.19, 0.07, 0.21], "tax_rate", "Float64", "avg"),
    ("discount", [0.1, 0.25, 0], "discount", "Float64", "avg"),
    ("lat", [50.08, 50.11, 49.95], "lat", "Float64", ""),
    ("distance_km", [1, 2, 3], "distance_km", "Float64", "sum avg"),
    ("total_items", [1, 2, 3], "total_items", "Int64", "sum avg"),
    ("stock", [1, "NA", 3], "stock", "Nullable(Int64)", "sum avg"),
    ("bytes", [1772359200, 1772359300, 5], "bytes", "Int64", "sum avg"),
    ("userID", [1, 2, 2], "user_id", "UInt64", "uniqExact"),
    ("customer", [7, 8, 9], "customer", "UInt64", ""),
    ("status_code", [200, 404, 200], "status_code", "Int64", ""),
    ("year", [2024, 2025, 2026], "year", "Int64", ""),
    ("area", ["01067", "10115", "80331"], "area", "String", ""),
    ("zip", [10115, 80331, 20095], "zip", "String", ""),
    ("huge", [10**22, 1, 2], "huge", "String", ""),
    ("release", ["1.2.10", "1.3.11", "2.1.12"], "release", "String", ""),
    ("shared", [True, False, None], "shared", "Nullable(Bool)", ""),
    ("smoker", ["Yes", "no", "no"], "smoker", "Bool", ""),
    ("sex", ["F", "F", "F"], "sex", LOW, ""),
    ("trace", [f"00000000-0000-4000-8000-00000000000{n}" for n in range(3)], "trace", "UUID", ""),
    ("client_ip", ["192.168.100.200", "10.0.0.1", "10.0.0.2"], "client_ip", "IPv4", ""),
    ("peer", ["10.0.0.1", "::1", "::2"], "peer", "IPv6", ""),
    ("mixed", [1, "a", [2]], "mixed", "String", ""),
    ("nothing", [None, None, None], "nothing", "String", ""),
    ("legs", [[1, None], [], [3]], "legs", "Array(Nullable(Int64))", ""),
    ("stops", [[{"a": 1}], [], []], "stops", "String", ""),
    ("driver", [{"id": 1}, None, {"id": 2}], "driver_id", "Nullable(UInt64)", "uniqExact"),
    ("by_hour", [{"1": 2}, {"2": 3}, {}], "by_hour", "String", ""),
    ("Größe", ["S", "S", "L"], "grosse", LOW, ""),
    ("from", ["a", "b", "c"], "from_", "String", ""),
]  # fmt: skip


def test_each_field_gets_its_type_and_only_amounts_are_summed(guess):
    events = [{name: values[n] for name, values, *_ in FIELDS} for n in range(3)]
    found, _ = guess("rides.jsonl", "\n".join(map(json.dumps, events)))
    assert types(found) == {name: type for *_, name, type, _ in FIELDS} | {
        "cost_text": "String",
        "stock_text": "String",
    }
    functions = {
        name: " ".join(each.function for each in found.measures if each.column and each.column.name == name)
        for *_, name, _, _ in FIELDS
    }
    assert functions == {name: expected for *_, name, _, expected in FIELDS}
    assert found.time.name == "pickup_at"
    assert found.warnings == ["due_date: mostly times, but 'soon' is not one, so it is text"]


CLEAN = "Time,City,Postcode,Fare\n2026-03-25 10:00:00,Köln,01067,1234.5\n2026-03-01 10:00:00,Köln,10115,9.99\n"
GERMAN = "Rides, March;;;\r\nSaved;25.03.2026;;\r\n\r\nTime;City;Postcode;Fare\r\n25/03/2026 10:00;Köln;01067;1.234,50\r\n01/03/2026 10:00;Köln;10115;9,99\r\n"
ROWS = [
    {"Time": datetime(2026, 3, 25, 10), "City": "Köln", "Postcode": "01067", "Fare": Decimal("1234.50")},
    {"Time": datetime(2026, 3, 1, 10), "City": "Köln", "Postcode": "10115", "Fare": Decimal("9.99")},
]


def as_parquet():
    parquet.write_table(pa.Table.from_pylist(ROWS), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


SAVED = {
    "clean.csv.gz": (gzip.compress(CLEAN.encode()), "unset", "unset"),
    "german.csv": (GERMAN.encode("cp1252"), "dmy", ","),
    "unicode.txt": (CLEAN.replace(",", "\t").encode("utf-16"), "unset", "unset"),
    "wrapped.json": (json.dumps({"count": 2, "data": ROWS}, default=str, indent=2), "unset", "unset"),
    "typed.parquet": (as_parquet(), "unset", "unset"),
}


@pytest.mark.parametrize("name", SAVED)
def test_other_ways_to_save_a_file_give_the_same_table(guess, name):
    content, *conventions = SAVED[name]
    found, fields = guess(name, content)
    assert [*types(found).items()] == [("time", "DateTime"), ("city", LOW), ("postcode", "String"), ("fare", MONEY)]
    assert [fields.date_order.value, fields.decimal_mark.value] == conventions
    assert fields.all[3].numbers.highest == 1234.5


def test_a_time_that_no_bucket_holds_is_not_the_time_of_the_events(guess):
    found, _ = guess("old.csv", "date,amount,currency\n1854-04-01,1,EUR\n2026-03-01,2,USD\n")
    assert (found.time.name, found.time.default, types(found)["date"]) == ("loaded_at", "DEFAULT now()", "Date32")
    assert [each.partition(":")[0] for each in found.warnings] == ["loaded_at", "currency", "date"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "date,n\n01/03/2026,1\n", "'01/03/2026' in 'date' may start .* --date-order"),
        ("a.csv", "a,b\n25/03/2026,03/25/2026\n", "starts with the day, but .* with the month"),
        ("a.csv", "n;amount\n1;1.234\n", "'1.234' in 'amount' may be .* --decimal-mark"),
        ("a.csv", 'n,amount\n1,"1,234"\n', "'1,234' in 'amount' may be .* --decimal-mark"),
        ("a.csv", "2026-03-01,a,1\n2026-03-02,b,2\n", "no line names the fields"),
        ("a.csv", "a,a\n1,2\n", "the header has 'a' twice"),
        ("a.csv", "a,,b,,c\n1,2,3,4,5\n", "several columns have no name"),
        ("a.csv", "a,b\n1,2\n3\n4,5\n", "line 3: the row has the wrong number of cells"),
        ("a.csv", "city,fare\nRome,1\nOslo,2\nTotal,3\n", "last row holds totals"),
        ("a.csv", "a,b\n", "no events"),
        ("a.csv", "", "no events"),
        ("a.csv", b"PK\x03\x04", "zip archive"),
        ("a.csv.gz", gzip.compress(b"a,b\n1,2\n", mtime=0)[:-9], "damaged"),
        ("a.jsonl", '{"a": 1}\n{"a":\n{"a": 3}\n', "line 2: the event is not valid JSON"),
        ("a.json", '{"a": [{"n": 1}, {"n": 2}], "b": [{"n": 1}, {"n": 2}]}', "--records"),
    ],
)
def test_a_sample_that_is_broken_or_in_doubt_is_refused_with_the_cause(guess, name, content, message):
    with pytest.raises(InputError, match=message):
        guess(name, content)
