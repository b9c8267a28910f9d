import bz2
import gzip
import io
import json
import lzma
import textwrap
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
from support import count, lines, write_project

import rollhouse
from rollhouse.ingest.batch import Event
from rollhouse.ingest.formats import json_each_row, json_scanner, text
from rollhouse.ingest.formats.base import Input

RIDES = """CREATE TABLE rides (rider_id UInt32, at DateTime, dock String, fare Decimal(9, 2))
ENGINE = MergeTree ORDER BY rider_id"""
ROWS = [
    (1, datetime(2026, 3, 25, 10, tzinfo=UTC), "Caf\u00e9, north", Decimal("1.5")),
    (2, datetime(2026, 3, 26, 11, tzinfo=UTC), 'two\n"lines"', Decimal(20)),
]
CSV = 'rider_id,at,dock,fare\n1,2026-03-25 10:00:00,"Caf\u00e9, north",1.5\n2,2026-03-26 11:00:00,"two\n""lines""",20\n'
SEMICOLONS = (
    'Rider ID;AT;Dock;Fare\n1;25.03.2026 10:00;Caf\u00e9, north;"1,5"\n2;26.03.2026 11:00;"two\n""lines""";20\n'
)
EVENTS = [dict(zip(["riderId", "at", "dock", "fare"], [a, f"{b}", c, float(d)], strict=True)) for a, b, c, d in ROWS]
JSON_LINES = b"\n".join(lines(EVENTS))


def parquet(table):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(table, sink)
    return sink.getvalue()


TABLE = pyarrow.table(list(zip(*ROWS, strict=True)), names=["RIDER_ID", "at", "dock", "fare"])
FORMS = {
    "clean.csv": CSV.encode(),
    "no-extension": CSV.encode().rstrip(),
    "semicolons.csv": SEMICOLONS.encode(),
    "pipes.txt": SEMICOLONS.replace(";", "|").encode(),
    "quoted.tsv": SEMICOLONS.replace(";", "\t").encode(),
    "escaped.tsv": 'rider_id\tat\tdock\tfare\n1\t1774432800\tCaf\u00e9, north\t1.5\n2\t1774522800\ttwo\\n"lines"\t20\n'.encode(),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r").encode(),
    "utf16.csv": SEMICOLONS.encode("utf-16"),
    "cp1252.csv": SEMICOLONS.encode("cp1252"),
    "title.csv": f"sep=;\nRides at the dock;;;\n\n{SEMICOLONS}\n;;;\n".encode(),
    "joined.csv": CSV.replace("\n2,", "\nrider_id,at,dock,fare\n\n2,").encode(),
    "trailing.csv": CSV.replace("fare\n", "fare,,\n").replace("1.5", "1.5,,").encode(),
    "spaces.csv": CSV.replace("_id,at,", "_id, at , ").replace(':00,"', ':00 , "').encode(),
    "clean.csv.gz": gzip.compress(CSV.encode()),
    "clean.csv.bz2": bz2.compress(CSV.encode()),
    "clean.csv.zst": pyarrow.compress(CSV.encode(), "zstd", asbytes=True),
    "lines.jsonl": JSON_LINES,
    "lines.xz": lzma.compress(JSON_LINES),
    "windows.json": JSON_LINES.decode().replace("\n", "\r\n\r\n").encode("utf-16"),
    "array.json": json.dumps(EVENTS).encode(),
    "pretty-array.json": json.dumps(EVENTS, indent=2).encode(),
    "pretty.json": "\n".join(json.dumps(event, indent=2) for event in EVENTS).encode(),
    "run-together.json": JSON_LINES.replace(b"}\n", b"}"),
    "indented.json": b"  " + JSON_LINES.replace(b"\n", b",\n  "),
    "rides.parquet": parquet(TABLE),
    "rides.parquet.gz": gzip.compress(parquet(TABLE)),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with rollhouse.open(write_project(tmp_path_factory.mktemp("rides"), RIDES)) as house:
        house.apply()
        yield house


@pytest.fixture
def rides(shared):
    shared.sql("TRUNCATE TABLE rides")
    shared.purge_dead_letters()
    return shared


def load(house, folder, name, data, table="rides", **options):
    (folder / name).write_bytes(data)
    return house.load(table, folder / name, again=True, **options)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_gives_the_same_rows(rides, tmp_path, name):
    report = load(rides, tmp_path, name, FORMS[name])
    assert (report.stored, report.rejected, report.ignored, report.defaulted) == (2, 0, {}, {})
    assert rides.sql("SELECT * FROM rides ORDER BY rider_id").rows == ROWS


@pytest.mark.parametrize("name", ["clean.csv", "lines.jsonl", "array.json", "pretty-array.json", "pretty.json"])
@pytest.mark.parametrize("size", [37, 64, 101])
def test_a_block_may_end_anywhere(rides, tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(text, "BATCH_BYTES", size)
    assert load(rides, tmp_path, name, FORMS[name]).rejected == 0
    assert rides.sql("SELECT * FROM rides ORDER BY rider_id").rows == ROWS


@pytest.mark.parametrize(
    ("name", "data", "origin", "payload"),
    [
        (
            "a.json",
            JSON_LINES.replace(b"\n", b'\n{"riderId": 9, "dock": "cut\n'),
            2,
            b'{"riderId": 9, "dock": "cut',
        ),
        ("a.json", JSON_LINES.replace(b"\n", b'\n\n{"riderId":\n'), 3, b'{"riderId":'),
        ("a.json", b"export of 25 March\n" + JSON_LINES, 1, b"export of 25 March"),
        ("a.json", JSON_LINES + b"\n42", 3, b"42"),
        ("a.json", JSON_LINES + b'\n{"at": 0, "dock": "\\ud83d"}', 3, b'{"at": 0, "dock": "\\ud83d"}'),
        ("a.json", JSON_LINES + b'\n{"at": 0, "fare": 1, "fare": 2}', 3, b'{"at": 0, "fare": 1, "fare": 2}'),
        ("a.json", json.dumps([EVENTS[0], None, EVENTS[1]]).encode(), 1, b"null"),
        (
            "a.json",
            json.dumps([EVENTS[0], {"at": "x"}, EVENTS[1]], indent=1).encode(),
            8,
            b'{\n  "at": "x"\n }',
        ),
        ("a.csv", CSV.replace("\n2,", '\n9,0,"cut\n2,').encode(), 3, b'9,0,"cut'),
        ("a.csv", CSV.encode() + b"9,0,a\n", 5, b"9,0,a"),
        ("a.csv", CSV.encode() + b"9,0,a,1,5\n", 5, b"9,0,a,1,5"),
        ("a.csv", CSV.encode() + b'9,0,"a"b,1\n', 5, b'9,0,"a"b,1'),
        ("a.csv", CSV.encode() + b"9,0,\xff,1\n", 5, b"9,0,\xff,1"),
        ("a.csv", SEMICOLONS.encode() + b"1.000;0;a;1\n", 5, b"1.000;0;a;1"),
    ],
)
def test_one_broken_event_is_one_dead_letter(rides, tmp_path, name, data, origin, payload):
    report = load(rides, tmp_path, name, data)
    assert rides.sql("SELECT * FROM rides ORDER BY rider_id").rows == ROWS
    [letter] = rides.dead_letters()
    assert (letter.origin, letter.payload) == (f"{tmp_path / name}:{origin}", payload)
    assert report.causes == {letter.cause: 1}


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        (
            "a.csv",
            b"sku,price\n1,2\n",
            "the fields are sku, price; the columns of default.rides are rider_id, at",
        ),
        (
            "a.json",
            b'{"before": null, "after": {"at": 0}}',
            "the fields are before, after; .* fields in rollhouse.toml",
        ),
        ("a.csv", b"riderId,rider_id,at\n1,2,0\n", "'riderId' and 'rider_id'"),
        ("a.csv.gz", gzip.compress(CSV.encode() * 50)[:-20], "damaged"),
        ("a.parquet", parquet(TABLE)[:-20], "Parquet"),
        ("a.parquet", CSV.encode(), "not a Parquet file"),
        ("a.xlsx", b"PK\x03\x04....", "save it as CSV"),
        ("a.csv", CSV.encode("utf-16-le"), "name its encoding"),
    ],
)
def test_a_file_that_cannot_be_used_loads_nothing(rides, tmp_path, name, data, words):
    with pytest.raises(rollhouse.InputError, match=words):
        load(rides, tmp_path, name, data)
    assert count(rides, "rides") == count(rides, "rollhouse_dead_letters") == 0


@pytest.mark.parametrize("stray", [b"\xff\xfe", b"\xfe\xff", b"\xe9", b"\x81", b"\xc3\xa9\xff", bytes(range(128, 256))])
@pytest.mark.parametrize("form", ["lines", "array", "csv"])
def test_a_stray_byte_before_all_else_spoils_only_its_event(rides, tmp_path, caplog, stray, form):
    bad, good = b'{"at": 0, "dock": "%s"}' % stray, [json.dumps(each, ensure_ascii=False).encode() for each in EVENTS]
    data = {
        "lines": b"\n".join([bad, *good]),
        "array": b"[%s]" % b",".join([bad, *good]),
        "csv": CSV.encode().replace(b"\n", b"\n9,0,%s,1\n" % stray, 1),
    }[form]
    report = load(rides, tmp_path, "a", data)
    assert (report.causes, report.notes, caplog.text) == ({"the event is not UTF-8 text": 1}, (), "")
    assert rides.sql("SELECT * FROM rides ORDER BY rider_id").rows == ROWS


def test_windows_1252_is_read_though_a_line_of_it_is_also_utf8(rides, tmp_path):
    docks = ["CAF\u00c9\u00a0:", *["\u201eFu\u00df\u201c", "Z\u00fcrich \u20ac"] * 12]
    load(rides, tmp_path, "a.csv", "".join(["at,dock\n", *(f"0,{each}\n" for each in docks)]).encode("cp1252"))
    assert sorted(dock for (dock,) in rides.sql("SELECT dock FROM rides")) == sorted(docks)


def test_parquet_is_not_decoded_as_text(rides, tmp_path, caplog):
    table = TABLE.append_column("blob", [[b"\x81\x8d\xff" * 9] * 2])
    assert (load(rides, tmp_path, "a.parquet", parquet(table)).notes, caplog.text) == ((), "")


WRAPPERS = {
    "data": {"data": EVENTS},
    "feed": {"dock": "all", "links": [{"rel": "next"}], "features": EVENTS, "bbox": [0, 1]},
    "deep": {"result": {"count": 2, "rows": [each | {"stops": [{"at": 0}]} for each in EVENTS]}},
}
LAYOUTS = {
    "one line": json.dumps,
    "indented": lambda value: json.dumps(value, indent=2),
    "not indented": lambda value: json.dumps(value, indent=0),
    "a record to a line": lambda value: json.dumps(value).replace("}, {", "},\n{") + "\n\n",
    "brackets apart": lambda value: json.dumps(value).replace("[{", "[\n{").replace("}, {", "}\n,{"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("layout", "size"), [*((each, 1 << 20) for each in LAYOUTS), ("not indented", 53)])
def test_records_that_one_object_wraps_are_all_stored(rides, tmp_path, monkeypatch, wrapper, layout, size):
    monkeypatch.setattr(text, "BATCH_BYTES", size)
    assert load(rides, tmp_path, "a.json", LAYOUTS[layout](WRAPPERS[wrapper]).encode()).rejected == 0
    assert rides.sql("SELECT * FROM rides ORDER BY rider_id").rows == ROWS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_event_with_objects_inside_stays_one_event(rides, tmp_path, layout):
    event = EVENTS[0] | {"stops": [{"at": 0, "dock": "a"}, {"at": 0, "dock": "b"}]}
    assert load(rides, tmp_path, "a.json", LAYOUTS[layout](event).encode()).rejected == 0
    assert rides.sql("SELECT * FROM rides").rows == ROWS[:1]


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        ({"old": EVENTS, "new": EVENTS}, "'old' wraps records for the table, but so does 'new'"),
        ({"dock": "a", "rides": [{"at": 0, "fare": 1, "riderId": 1}] * 2}, "only the object has dock"),
        ({"at": 0, "dock": "a", "rides": EVENTS}, "the object itself has at, dock"),
        ({"a": EVENTS[0], "b": EVENTS[1]}, "the fields are a, b"),
        ({"data": EVENTS * 50}, "a JSON object of more than"),
    ],
)
def test_a_wrapper_that_is_not_clear_is_refused_whole(rides, tmp_path, monkeypatch, wrapper, words):
    monkeypatch.setattr(text, "BATCH_BYTES", 100)
    monkeypatch.setattr(json_each_row, "MAX_EVENT_BYTES", 1000)
    for layout in LAYOUTS.values():
        with pytest.raises(rollhouse.InputError, match=words):
            load(rides, tmp_path, "a.json", layout(wrapper).encode())
    assert count(rides, "rides") == count(rides, "rollhouse_dead_letters") == 0


def test_a_wrapped_record_is_known_by_its_line(rides, tmp_path):
    load(rides, tmp_path, "a.json", b'{"n": 2,\n"data": [{"at": 0},\n{"at": "x"}]}')
    assert [(each.origin[-2:], each.payload) for each in rides.dead_letters()] == [(":3", b'{"at": "x"}')]


def test_options_for_what_cannot_be_told(rides, tmp_path):
    load(rides, tmp_path, "a", "1;0;\u0159eka;1\n".encode("cp1250"), encoding="cp1250", header=False)
    load(rides, tmp_path, "b.txt", b"rider_id\tat\tdock\n2\t0\tC:\\temp\\new\n")
    assert rides.sql("SELECT dock FROM rides ORDER BY rider_id").rows == [("\u0159eka",), ("C:\\temp\\new",)]


def test_the_report_counts_ignored_fields_and_defaulted_values(rides, tmp_path):
    report = load(rides, tmp_path, "a.csv", b"at,dock,tip\n0,,1\n0,a,1\nx,,1\n")
    assert (report.stored, report.causes) == (2, {"at is not a valid DateTime": 1})
    assert (report.ignored, report.defaulted) == ({"tip": 3}, {"rider_id": 2, "dock": 1, "fare": 2})
    assert report.examples == {"at is not a valid DateTime": f"{tmp_path}/a.csv:4: at is not a valid DateTime: 'x'"}


@pytest.mark.parametrize(
    ("event", "outcome"),
    [
        (b'{"at":0,"tip":1}', {"stored": 1, "ignored": {"tip": 1}}),
        (b'{"at":0,"riderId":1}', {"stored": 1, "ignored": {}}),
        (b'{"at":0,"at":0}', {"causes": {"two fields match the column at": 1}}),
        (b'{"at":0,"dock":"cut}', {"causes": {"the event is not valid JSON": 1}}),
        (b'{"at":0,"dock":cut}', {"causes": {"the event is not valid JSON": 1}}),
        (b'{"at":0,"dock":"\xff"}', {"causes": {"the event is not UTF-8 text": 1}}),
        (b'{"at":0}{"at":0}', {"stored": 2}),
        (b'{}\n{"at":0}', {"causes": {"no field matches a column": 1}}),
    ],
)
def test_an_odd_event_after_a_batch_of_plain_ones(rides, tmp_path, event, outcome):
    rides.insert("rides", [{"at": 0, "dock": "a"}])
    report = load(rides, tmp_path, "a.json", event, encoding="utf-8")
    assert {name: getattr(report, name) for name in outcome} == outcome


def test_limits_of_size_and_nesting(rides, tmp_path):
    def nested(depth):
        return b'{"at": 0, "dock": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"

    def sized(size):
        return b'{"at": 0, "dock": "' + b"x" * (size - 21) + b'"}'

    events = [nested(256), sized(16 << 20), nested(257), nested(100_000), sized((16 << 20) + 1), nested(2)]
    report = load(rides, tmp_path, "a.json", b"\n".join(events))
    assert report.stored == 3
    assert report.causes == {
        "the event is nested deeper than 256 levels": 2,
        "the event is larger than 16 MiB": 1,
    }
    assert [letter.payload for letter in rides.dead_letters()] == events[2:5]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("items", [14, 30, 90])
def test_the_objects_inside_an_overlong_event_are_never_events(monkeypatch, indent, as_array, items):
    events = [{"n": 1}, {"n": 2, "items": [{"n": 7, "pad": "x" * 10}] * items}, {"n": 3}, {"n": 4}]
    texts = [json.dumps(each, indent=indent) for each in events]
    if as_array:
        texts = [textwrap.indent(each, "  ") for each in texts]
    data = "[\n" + ",\n".join(texts) + "\n]" if as_array else "\n".join(texts)
    lines = [data[: data.index(each)].count("\n") + 1 for each in texts]
    monkeypatch.setattr(json_each_row, "MAX_EVENT_BYTES", 400)
    monkeypatch.setattr(json_scanner, "MAX_EVENT_BYTES", 400)
    for size in range(300, 401):
        monkeypatch.setattr(text, "BATCH_BYTES", size)
        found = [
            (chunk.line(Event(n, message)), message)
            for chunk in json_each_row.JsonEachRow().split(
                Input(io.BytesIO(data.encode()), SimpleNamespace(records=None, section=""), None)
            )
            for n, message in enumerate(chunk.messages)
        ]
        within = [(line, json.loads(message)) for line, message in found if len(message) <= 400]
        assert within == [(lines[n], events[n]) for n in (0, 2, 3)]
        past = [(line, message) for line, message in found if len(message) > 400]
        assert (past[0][0], json.loads(b"".join(message for _, message in past))) == (lines[1], events[1])


def test_an_event_that_spans_several_batches_is_kept_and_not_stored(rides, tmp_path):
    item = b'{"at": 7, "dock": "%s"},' % (b"x" * 1002)
    large = b'{"items": ['.ljust(1024) + item * 50 * 1024 + b"{}]}"
    report = load(rides, tmp_path, "a.json", large + b'\n{"at": 0, "dock": "a"}')
    assert (report.stored, list(report.causes)) == (1, ["the event is larger than 16 MiB"])
    assert b"".join(letter.payload for letter in rides.dead_letters()) == large


@pytest.mark.parametrize(
    "rows",
    [
        lambda: (dict(zip(TABLE.column_names, row, strict=True)) for row in ROWS),
        lambda: TABLE,
        lambda: TABLE.to_batches()[0],
        lambda: TABLE.to_pandas().set_index("RIDER_ID"),
        lambda: TABLE.to_pandas().astype({"dock": "category"}).assign(fare=["1.5", 20]),
        lambda: polars.from_arrow(TABLE),
    ],
)
def test_insert_takes_dicts_and_frames(rides, rows):
    assert rides.insert("rides", rows()).stored == 2
    assert rides.sql("SELECT * FROM rides ORDER BY rider_id").rows == ROWS


def test_a_frames_values_are_checked_like_any_other(rides):
    frame = pandas.DataFrame(
        {"rider_id": [1.0, None, -1.0, 4.0], "at": pandas.to_datetime([0, 0, 0, None]), "fare": 1.005}
    )
    assert rides.insert("rides", frame).causes == {"rider_id is not a valid UInt32": 1, "at is missing": 1}
    assert rides.sql("SELECT rider_id, fare FROM rides ORDER BY 1").rows == [
        (0, Decimal("1.01")),
        (1, Decimal("1.01")),
    ]
    assert [letter.origin for letter in rides.dead_letters()] == ["insert, row 3", "insert, row 4"]
