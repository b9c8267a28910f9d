"""The quick way for plain lines gives what the checks in SQL give: the same rows in the same order, and the same report."""

import json
import re
from collections import Counter

import pytest
import re2
from generated.column_types import KINDS
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rollhouse
from rollhouse.ingest.batch import Batch
from rollhouse.ingest.convert.plain import reader, values
from rollhouse.ingest.convert.plain.outline import Outline
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement

pytestmark = pytest.mark.embedded

ZONE = "'America/New_York'"
TYPES = [
    *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64, 256)),
    *("Float32", "Float64", "Decimal(9, 2)", "Decimal(3, 3)", "Decimal(18, 0)", "Decimal(76, 30)", "Bool"),
    *("String", "LowCardinality(Nullable(String))", "FixedString(3)", "Enum8('a' = 1, '' = 2, '1' = 3, 'ü.' = 4)"),
    *("UUID", "IPv4", "IPv6", "Date", "Date32", "DateTime", f"DateTime({ZONE})", "DateTime('Pacific/Kiritimati')"),
    *("DateTime64(0)", "DateTime64(2)", f"DateTime64(3, {ZONE})", "DateTime64(6)", "DateTime64(9)"),
    *("Array(Nullable(Float32))", "Array(String)", "Array(DateTime64(3))", "Map(String, Decimal(9, 2))"),
    *("Tuple(a Nullable(Int64), b Date)", "Tuple(Bool, String)", "Array(Tuple(a UUID, b Array(UInt8)))", "Point"),
]
EDGES = [
    *(str(sign * 2**bits + step) for sign in (1, -1) for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)),
    *("-0", "-0.0", "0.1", "16777217", "9007199254740993", "0.30000000000000004", "1e17", "1e-50", "9999999.99"),
    *(f'"{day}"' for day in ("1900-01-01", "1969-12-31", "1970-01-01", "2000-02-29", "2099-12-31")),
    *(
        f'"{at}"'
        for at in ("1971-01-01T00:00:00+14:00", "1901-01-01 00:00:00.5", "2099-12-31T23:59:59.999999999-14:59")
    ),
    *(
        f'"{at}"'
        for at in ("2026-03-08 02:30:00", "2026-11-01 01:30:00", "2026-11-01T01:30:00.9", "1969-12-31 23:59:59.75")
    ),
]


class Both:
    """Converts a batch for the table `t` both ways."""

    def __init__(self, house):
        self.house = house
        self.ways = Counter()

    def create(self, columns):
        self.house.sql(f"DROP TABLE IF EXISTS t; CREATE TABLE t ({columns}) ENGINE = MergeTree ORDER BY tuple()")

    def compare(self, lines):
        """Returns the number of good rows."""
        quick, checked = (self._outcome([line.encode() for line in lines], each) for each in (False, True))
        cells = zip(*(re.split(rb"[\t\n,]", each[0]) for each in (quick, checked)), strict=False)
        assert [(one, other) for one, other in cells if one != other] == []
        assert quick == checked
        return quick[0].count(b"\n")

    def _outcome(self, lines, check_all):
        owner = self.house._access.owner
        engine, batch = owner.target.engine, Batch(Name("default", "t"), lines, str)
        rows = owner.writer._converters.convert(batch, check_all=check_all).rows
        engine.execute("TRUNCATE TABLE t")
        if rows.good():
            engine.insert("t", *rows.insertion(rows.good()))
        rows.close()
        stored = engine.output("SELECT * FROM t", "TSV", {}, {"date_time_output_format": "iso", "max_threads": 1})
        rejections = sorted((each.event, each.reason) for each in rows.events.rejections)
        return stored, rejections, +rows.ignored, +rows.defaulted, list(rows.good(rows.events.messages))


@pytest.fixture
def both_ways(deploy, monkeypatch):
    def make(columns="n UInt8", toml=None):
        found = Both(deploy(f"CREATE TABLE t ({columns}) ENGINE = MergeTree ORDER BY tuple()", toml))
        run = reader._Reading.run

        def counted(self, virtual):
            try:
                run(self, virtual)
            except rollhouse.RollhouseError as error:
                pytest.fail(str(error))  # The reader would fall back on the checks.
            found.ways.update(plain=self._plain_count, joined=len(self._places))

        monkeypatch.setattr(reader._Reading, "run", counted)
        return found

    return make


def texts_of(pattern):
    drawn = [each for each in EDGES if re2.fullmatch(pattern, each)]

    @settings(max_examples=25, phases=[Phase.generate])
    @given(st.from_regex(re.compile(pattern, re.ASCII), fullmatch=True, alphabet=st.characters(codec="ascii")))
    def draw(text):
        drawn.append(text)

    draw()
    return drawn


def test_whatever_a_types_pattern_takes_is_good_and_is_stored_the_same(both_ways):
    columns = ", ".join(f"c{n} {type}" for n, type in enumerate(TYPES))
    both = both_ways(columns)
    parser = both.house._access.owner.target.engine.parser
    declared = Statement.parse(parser, f"CREATE TABLE t ({columns}) ENGINE = Null", "default").columns
    samples = [texts_of(values.value(column.type, Outline())) for column in declared]
    count = max(map(len, samples))
    lines = [
        "{" + ",".join(f'"c{n}":{each[row % len(each)]}' for n, each in enumerate(samples)) + "}"
        for row in range(count)
    ]
    assert both.compare(lines) == both.ways["plain"] == count


@pytest.mark.parametrize("highest", [127, 128, 255, 1000, 32768, 65535])
def test_the_pattern_for_whole_numbers_takes_just_those(highest):
    pattern = re.compile(values._up_to(highest))
    assert [n for n in range(100_000) if pattern.fullmatch(str(n))] == list(range(highest + 1))
    assert not pattern.fullmatch("01")


def test_generated_types_and_values(both_ways):
    both = both_ways()

    @settings(max_examples=12, phases=[Phase.generate])
    @given(KINDS.flatmap(lambda kind: st.tuples(st.just(kind), st.lists(kind.values, min_size=8, max_size=12))))
    def run(drawn):
        kind, sent = drawn
        try:
            both.create(f"n UInt32, v {kind.sql}")
        except rollhouse.RollhouseError:
            return
        lines = [f'{{"n": {n}, "v": {each.sent}}}' for n, each in enumerate(sent)]
        both.compare([*lines, *(f'{{"n": {n}}}' for n in range(20))])

    run()
    assert both.ways["plain"]


MIXED = """n UInt32, s String, raw String, maybe Nullable(Int8), at DateTime DEFAULT '2020-01-01 00:00:00',
           twice UInt64 DEFAULT n * 2, unsent UInt8, computed UInt64 MATERIALIZED n + 1"""
EVENTS = {
    "flat": (MIXED, None, [{"N": 1, "s": "ä\n😀", "raw": 1.5, "maybe": None, "at": 1772359200, "extra": True}]),
    "optional": (
        MIXED,
        None,
        [{"n": 1, "s": '"x":', "x": 1}, {"n": 2, "maybe": 1}, {"s": "", "n": 3}, {"n": 4, "x": 2}],
    ),
    "unread JSON": (
        MIXED,
        None,
        [{"n": 1, "raw": {"a": [1, {"n": None}]}, "extra": [{"s": []}]}, {"n": 2, "raw": "", "extra": 0}],
    ),
    "envelope": (
        "id UInt8, name Nullable(String), op String",
        "sources.t.fields = { id = 'after.id', name = 'after.who.name' }",
        [{"op": "c", "after": {"id": 1, "x": [1], "who": {"name": name}}} for name in ("a", None)],
    ),
    "swapped": ("a UInt8, b String", "sources.t.fields = { a = 'b', b = 'a' }", [{"a": "x", "b": 1}]),
    "Nested": (
        "n UInt8, items Nested(sku String, qty UInt8)",
        None,
        [{"n": 1, "items": [{"qty": 2, "sku": "a"}] * n} for n in range(3)],
    ),
    "dotted": ("n UInt8, items Nested(sku String, qty UInt8)", None, [{"n": 1, "items.sku": ["a"], "items.qty": [2]}]),
    "JSON": (
        "n UInt8, j JSON",
        None,
        [
            {"n": 1, "j": {"a": 1, "b": {"c": "2026-03-01", "d": ["2026-03-01"]}, "e": [1, -2]}},
            {"n": 2, "j": {"a": 1.0, "b": None, "e": [], "f": True}},
            {"n": 3, "j": {"a": "1", "b": {"d": []}, "f": 0}},
            {"n": 4, "j": {}},
        ],
    ),
}


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", EVENTS)
def test_events_of_each_form_beside_odd_and_bad_ones(both_ways, monkeypatch, name, size):
    columns, toml, events = EVENTS[name]
    both = both_ways(columns, toml)
    if size == "large":
        monkeypatch.setattr(reader, "_PARSED_AHEAD", 0)
    plain = [json.dumps(event) for event in events] * 4
    usual = 12 if name == "optional" else len(plain)  # One event there has its keys in another order.
    assert (both.compare(plain), both.ways["plain"]) == (len(plain), usual)
    first = plain[0]
    bad = [first[:-1], first[:-1] + "," + first[1:], "", "7", '{"zzz": 1}', re.sub(r"(?<=: )1(?=[,}])", "-1", first)]
    assert both.compare([*bad[:2], *plain, *plain, *bad[2:], *plain]) == 3 * len(plain)
    odd = [first.replace(":", " :", 1), re.sub(r"(?<=: )1(?=[,}])", '"01"', first)]
    joined = both.ways["joined"]
    assert both.compare([odd[0], *plain, bad[0], odd[1], *plain]) == 2 * len(plain) + 2
    assert both.ways["joined"] >= joined + 2
    assert both.compare([*plain, first + first, *plain]) == 2 * len(plain) + 2


def test_a_plain_line_that_the_engine_cannot_parse_after_all_is_checked(deploy, monkeypatch):
    house = deploy("CREATE TABLE t (n UInt8) ENGINE = MergeTree ORDER BY n")
    monkeypatch.setattr(values, "value", lambda *_: "[^,}]*")
    assert house.insert("t", [{"n": 1}, {"n": "x"}]).causes == {"n is not a valid UInt8": 1}
    assert house.sql("SELECT n FROM t").rows == [(1,)]


@pytest.mark.parametrize(
    ("columns", "toml", "events", "stored"),
    [
        ("row UInt8, v0 UInt8", None, [{"__row": 77, "__v0": 5}], [(77, 5)]),
        (
            "id UInt8, after_id UInt8, n UInt8",
            "sources.t.fields = { id = 'after.id' }",
            [{"n": 1, "after": {"id": 5}, "after_id": 1}, {"n": 2, "after": {"id": 6}}],
            [(5, 1, 1), (6, 6, 2)],
        ),
        (
            "id UInt8, v UInt8",
            "sources.t = { fields = { v = 'a.null' }, unique = { key = ['id'] } }",
            [{"id": 1, "a": {"null": 2}}],
            [(1, 2)],
        ),
    ],
)
def test_names_that_the_quick_way_must_leave_to_the_checks(deploy, columns, toml, events, stored):
    house = deploy(f"CREATE TABLE t ({columns}) ENGINE = MergeTree ORDER BY tuple()", toml)
    assert house.insert("t", [*events, *events, {}]).rejected == 1
    assert set(stored) <= set(house.sql("SELECT * FROM t").rows)
