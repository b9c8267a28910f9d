"""INSERT over ClickHouse's interface."""

import gzip
import itertools
import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wait_for

from rollhouse.sql.quoting import literal
from rollhouse.web.clickhouse.compression import pack_blocks

pytestmark = pytest.mark.xdist_group("interface")

WITH_HEADERS = ["CSV", "TSV", "TabSeparated", "JSONCompactEachRow", "RowBinary"]
FORMATS = [
    *("JSONEachRow", "Values", "Native", "Parquet", "Arrow", "ArrowStream"),
    *(name + suffix for name in WITH_HEADERS for suffix in ("", "WithNames", "WithNamesAndTypes")),
]
FIRST_IDS = itertools.count(1000, 1000)


def orders(first, count=3):
    return f"""
        SELECT toUInt64({first} + number) AS id, toDateTime(1800000000 + number) AS at, toLowCardinality(['D"E', 'a,\\t\\n''\\\\', ''][number % 3 + 1]) AS country,
               CAST('123456789012345678.91', 'Decimal(20, 2)') AS amount, [NULL, '', 'é'][number % 3 + 1] AS note, range(number % 3)::Array(String) AS tags
        FROM numbers({count})"""


def stored(interface, first, columns="*"):
    return interface.house.sql(
        f"SELECT {columns} FROM orders WHERE id BETWEEN {first} AND {first + 999} ORDER BY id"
    ).rows


def insert(interface, into, format, data, **arguments):
    """The numbers of rows that are stored, and that are dead letters."""
    reply = interface.post(data, query=f"INSERT INTO {into} FORMAT {format}", **arguments)
    assert reply.status_code == 200, reply.text
    return int(json.loads(reply.headers["X-ClickHouse-Summary"])["written_rows"]), int(
        reply.headers["Rollhouse-Rejected"]
    )


def test_each_format_stores_what_the_engine_wrote_in_it(interface):
    house = interface.house
    for format in FORMATS:
        whole, some = orders(first := next(FIRST_IDS)), f"SELECT amount, id FROM ({orders(first + 3, 1)})"
        assert insert(interface, "orders", format, house.export(whole, format=format)) == (3, 0), format
        interface.text(
            f"INSERT INTO default.orders (amount, id) FORMAT {format}\n".encode() + house.export(some, format=format)
        )
        defaults = f"SELECT id, toDateTime(0), '', amount, 'none', [] FROM ({some})"
        assert stored(interface, first) == house.sql(whole).rows + house.sql(defaults).rows, format
    assert house.verify(["totals"]).ok


def test_bad_rows_become_dead_letters_that_can_be_retried(interface):
    house = interface.house
    house.purge_dead_letters()
    first = next(FIRST_IDS)
    for format in ("CSV", "JSONCompactEachRow", "Values", "Native", "RowBinaryWithNamesAndTypes", "ArrowStream"):
        rows = f"SELECT arrayJoin([{next(FIRST_IDS)}, -1, 666]) AS id"
        assert insert(interface, "orders (id)", format, house.export(rows, format=format)) == (1, 2), format
    assert insert(interface, "orders (id)", "RowBinary", struct.pack("<3Q", first, 666, first + 1)) == (2, 1)
    assert insert(interface, "orders (id)", "Values", f"({first + 2}, 1), ({first + 3})") == (1, 1)
    cursed = [each for each in house.dead_letters() if "view" in each.cause]
    assert (len(cursed), cursed[-1].origin, cursed[-1].payload) == (7, "HTTP request, row 2", b'{"id":666}')
    before = sorted(each.cause for each in house.dead_letters())
    assert (house.retry_dead_letters().rejected, sorted(each.cause for each in house.dead_letters())) == (14, before)


def test_bytes_that_their_type_does_not_allow(interface):
    def row(id, e=1, ticks=0, tenths=1, bool=1):
        return struct.pack("<BbqB2sBibBB", id, e, ticks, 1, b"\1k", 1, tenths, -1, 1, bool)

    assert insert(interface, "kinds", "RowBinary", row(1)) == (1, 0)
    assert insert(interface, "kinds", "RowBinary", row(2) + row(3, tenths=10_000)) == (1, 1)
    for bad in (row(5, e=2), row(5, ticks=2**60)):
        assert interface.refusal(row(4) + bad, query="INSERT INTO kinds FORMAT RowBinary") == "INCORRECT_DATA"
    assert interface.text("SELECT * FROM kinds ORDER BY id") == "".join(
        f"{id}\ta\t1970-01-01 09:00:00.000\t{{'k':[0.1]}}\t(-1,NULL)\ttrue\n" for id in (1, 2)
    )


def test_a_body_that_cannot_be_read_as_a_whole_stores_nothing(interface):
    rows = orders(first := next(FIRST_IDS), 900) + " SETTINGS max_block_size = 100"
    for format in (
        "Native",
        "RowBinary",
        "RowBinaryWithNames",
        "Parquet",
        "Arrow",
        "ArrowStream",
        "Values",
        "JSONCompactEachRow",
    ):
        assert (
            interface.refusal(
                interface.house.export(rows, format=format)[:-11], query=f"INSERT INTO orders FORMAT {format}"
            )
            == "INCORRECT_DATA"
        ), format
    csv = b"%d\n" % first
    for kind, body, arguments in [
        ("NO_SUCH_COLUMN_IN_TABLE", b"INSERT INTO orders (nope) FORMAT CSV\n" + csv, {}),
        ("UNKNOWN_FORMAT", b"INSERT INTO orders (id) FORMAT Regexp\n" + csv, {}),
        ("INCORRECT_DATA", b"INSERT INTO orders FORMAT CSVWithNames\n" + csv, {}),
        ("INCORRECT_DATA", b"INSERT INTO orders (id) VALUES (%d), (throwIf(1))" % first, {}),
        (
            "SETTING_CONSTRAINT_VIOLATION",
            b"INSERT INTO orders (id) FORMAT CSV\n" + csv,
            {"format_csv_null_representation": "1"},
        ),
        ("INCORRECT_DATA", b"INSERT INTO orders FORMAT CSVWithNamesAndTypes\nid\n" + csv, {}),
        ("READONLY", b"INSERT INTO orders (id) FORMAT CSV\n" + csv, {"readonly": "1"}),
        ("BAD_ARGUMENTS", pack_blocks(b"INSERT INTO orders (id) FORMAT CSV\n" + csv)[:-1] + b"0", {"decompress": "1"}),
        (
            "BAD_ARGUMENTS",
            zlib.compress(b"INSERT INTO orders (id) FORMAT CSV\n" + csv * 100)[:-6],
            {"headers": {"Content-Encoding": "deflate"}},
        ),
        (
            "QUERY_IS_TOO_LARGE",
            gzip.compress(b"INSERT INTO orders (id) FORMAT CSV\n" + csv * 500_000),
            {"headers": {"Content-Encoding": "gzip"}},
        ),
    ]:
        assert interface.refusal(body, **arguments) == kind
    repeated = "SELECT toLowCardinality(materialize(repeat('a', 100000))) AS word FROM numbers(1000)"
    for format in ("Native", "Parquet"):
        assert (
            "unpacked"
            in interface.post(
                interface.house.export(repeated, format=format), query=f"INSERT INTO words FORMAT {format}"
            ).text
        )
    assert stored(interface, first) == []


def test_an_insert_means_what_it_does_in_clickhouse(interface):
    first = next(FIRST_IDS)
    insert(interface, "orders", "JSONEachRow", f'{{"id": {first}, "note": null}}\n{{"id": {first + 1}}}')
    insert(interface, "orders (id)", "JSONEachRow", f'{{"id": {first + 2}, "note": "not listed"}}')
    insert(
        interface,
        "orders (id, note)",
        "Values",
        f"({first + 3}, DEFAULT), ({first + 4}, NULL), ({first + 5}, {{text:String}}), /* 1 */ ({first + 6}, (1 + 1)),",
        param_text="it's",
    )
    insert(interface, "orders (id, note)", "CSV", f"id;note\r\n{first + 7};a,b\r\n", format_csv_delimiter=";")
    insert(interface, "orders (note, id)", "RowBinaryWithDefaults", struct.pack("<BBQ", 1, 0, first + 8))
    assert stored(interface, first, "note") == [
        (each,) for each in (None, "none", "none", "none", None, "it's", "2", "a,b", "none")
    ]
    insert(
        interface, "orders (id, note)", "Values", ",".join(f"({first + n}, generateUUIDv4())" for n in range(10, 20))
    )
    assert len(set(stored(interface, first + 10, "note"))) == 10
    insert(interface, "orders", "CSV", f'note,amount,id\n,1,{first + 20}\n\\N,2,{first + 21}\n"",3,{first + 22}')
    assert stored(interface, first + 20, "note, amount") == [("none", 1), (None, 2), ("", 3)]
    tokyo = "toDateTime64('2024-01-01 05:00:00', 0, 'Asia/Tokyo')"
    insert(interface, "days", "Values", f"({tokyo})")
    insert(interface, "days", "Native", interface.house.export(f"SELECT {tokyo} AS day", format="Native"))
    assert interface.text("SELECT day FROM days") == "2024-01-01\n" * 2
    assert insert(interface, "words", "TSVWithNames", "word\nword\n\n \n") == (3, 0)
    assert interface.house.sql("SELECT word FROM words ORDER BY word").rows == [("",), (" ",), ("word",)]
    assert insert(interface, "keyed (id)", "RowBinary", struct.pack("<3Q", 1, 2, 1)) == (
        2,
        0,
    )  # `fields` does not apply, and `unique` does.


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.text(), st.decimals(-(10**17), 10**17, places=2), st.lists(st.text("'\"\\[](){},:;- /*\n"))),
        min_size=1,
        max_size=20,
    )
)
def test_values_keep_their_text_and_digits(interface, rows):
    first = next(FIRST_IDS)
    text = ", ".join(
        f"({first + n}, {literal(note)}, {amount}, {literal(tags)})" for n, (note, amount, tags) in enumerate(rows)
    )
    interface.text(f"INSERT INTO orders (id, note, amount, tags) VALUES {text};")
    assert stored(interface, first, "note, amount, tags") == rows


def test_a_token_makes_a_repeat_harmless_with_and_without_waiting(interface):
    for format, arguments in itertools.product(
        ("Native", "CSV"), ({}, {"async_insert": "1", "wait_for_async_insert": "0"})
    ):
        data = interface.house.export(orders(first := next(FIRST_IDS)), format=format)
        arguments = arguments | {
            "query": f"INSERT INTO orders SETTINGS insert_deduplication_token = '{first}' FORMAT {format}"
        }
        for _ in range(2):
            assert ("Rollhouse-Rejected" in interface.post(data, **arguments).raise_for_status().headers) != (
                "async_insert" in arguments
            )
        assert interface.refusal(data + data, **arguments) == "BAD_ARGUMENTS"
        wait_for(lambda first=first: len(stored(interface, first)), 3)
    wait_for(lambda: [each.lag or 0 for each in interface.house.status().sources if each.name == "orders"], [0])
    assert len(stored(interface, first)) == 3


def test_inserts_that_share_a_commit_all_count(interface):
    """Each ends with an empty block, at which the engine's reader stops."""
    first = next(FIRST_IDS)
    bodies = [b"\x01\x01\x02id\x06UInt64" + struct.pack("<Q", first + n) + b"\0\0" for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda body: insert(interface, "orders", "Native", body), bodies)) == {(1, 0)}
    assert stored(interface, first, "id") == [(first + n,) for n in range(16)]


def test_compressed_bodies(interface):
    first = next(FIRST_IDS)
    packers = {"gzip": gzip.compress, "deflate": zlib.compress} | {
        name: lambda data, name=name: pa.compress(data, name.replace("br", "brotli"), asbytes=True)
        for name in ("br", "zstd", "lz4")
    }
    for n, (name, pack) in enumerate(packers.items()):
        insert(
            interface, "orders (id, amount)", "CSV", pack(b"%d,1.5" % (first + n)), headers={"Content-Encoding": name}
        )
    assert stored(interface, first, "amount") == [(Decimal("1.5"),)] * 5


def test_only_a_create_that_does_nothing_passes(interface):
    for sql in (
        "CREATE DATABASE IF NOT EXISTS default",
        "CREATE TABLE IF NOT EXISTS orders (j JSON(a Int8)) ENGINE = Null",
        "CREATE MATERIALIZED VIEW IF NOT EXISTS totals TO t AS SELECT 1",
    ):
        assert interface.text(sql) == ""
    for sql in (
        "CREATE TABLE orders (a Int8) ENGINE = Null",
        "ALTER TABLE orders ADD COLUMN IF NOT EXISTS a Int8",
        "CREATE DATABASE IF NOT EXISTS other",
        "TRUNCATE orders",
    ):
        assert "rollhouse apply" in interface.post(sql).text
    assert "add it to schema/: CREATE DATABASE IF NOT EXISTS other" in interface.run.log
