import io
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pandas
import pyarrow
import pytest
from ingest.formats.test_file_forms import CSV, FORMS, RIDES, load, parquet
from support import assert_bets_exact, bets_schema, cli, count, lines, make_bets

from rollhouse.ingest.formats import text
from rollhouse.state.records import Mark


def test_typed_values_keep_their_meaning(deploy, tmp_path):
    house = deploy("""CREATE TABLE t (
        naive DateTime('Asia/Tokyo'), day Date32, big Decimal(38, 10), id UUID, raw String, tags Map(String, UInt8)
    ) ENGINE = MergeTree ORDER BY day""")
    big, id = Decimal("1234567890123456789012345678.0123456789"), UUID(int=7)
    row = {"naive": datetime(2026, 3, 1, 9), "day": date(1955, 6, 1), "big": big, "id": id, "tags": {"a": 1}}
    house.insert("t", pandas.DataFrame([row | {"raw": b"\xff\x00"}]))
    load(house, tmp_path, "a", parquet(pyarrow.Table.from_pylist([row | {"raw": b"\xff\x00"}])), "t")
    found = house.sql("SELECT naive, day, big, id, hex(raw), tags FROM t").rows
    assert found == [(datetime(2026, 3, 1, tzinfo=UTC), row["day"], big, id, "FF00", {"a": 1})] * 2


def test_parquets_own_uuids_and_old_timestamps(deploy, tmp_path):
    house = deploy("CREATE TABLE t (id UUID, at Array(String)) ENGINE = MergeTree ORDER BY at")
    ids = pyarrow.array([UUID(int=7).bytes], pyarrow.uuid())
    for at, unit in [("2026-03-01 10:00:00.000000001", "ns"), ("9999-12-31 00:00:00.000001", "us")]:
        table = pyarrow.table({"id": ids, "at": pyarrow.array([[at]]).cast(pyarrow.list_(pyarrow.timestamp(unit)))})
        pyarrow.parquet.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=False)
        house.load("t", tmp_path / "a")
        assert house.sql("SELECT * FROM t ORDER BY at").rows[-1] == (UUID(int=7), [at])


def test_the_same_content_counts_once_unless_again(deploy, tmp_path):
    house = deploy(RIDES)
    for name in ("clean.csv", "clean.csv.gz"):
        (tmp_path / name).write_bytes(FORMS[name])
    assert house.load("rides", tmp_path / "clean.csv").stored == 2
    assert house.load("rides", tmp_path / "clean.csv.gz").already_loaded
    assert house.load("rides", io.BytesIO(CSV.encode())).already_loaded
    assert house.load("rides", tmp_path / "clean.csv", again=True).stored == 2
    (tmp_path / "clean.csv").write_text(CSV.replace("\n1,", "\n4,") + "3,0,a,1\n")
    assert "loaded before with other content" in house.load("rides", tmp_path / "clean.csv").notes[0]
    assert count(house, "rides") == 7


@pytest.mark.embedded
def test_already_loaded_says_if_rows_have_been_deleted_below_the_table(deploy, tmp_path):
    house, file = deploy(bets_schema()), tmp_path / "bets.json"
    file.write_bytes(b"\n".join(lines(make_bets(3))))
    house.load("bets", file)
    assert house.load("bets", file).notes == ()
    house._access.owner.target.journal.commit([Mark("rows removed", "default.archive", 1)])
    said = cli(tmp_path, "load", "bets", file).stdout
    assert "already loaded" in said
    assert said.count("note: rows have been deleted from default.archive since some load; --again") == 1


@pytest.mark.both
def test_an_interrupted_load_resumes(deploy, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BATCH_BYTES", 5000)
    house, bets = deploy(bets_schema()), make_bets(1000)
    (tmp_path / "bets.json").write_bytes(b"\n".join(lines(bets)))

    def interrupt(name, done, size):
        if done > size / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        house.load("bets", tmp_path / "bets.json", progress=interrupt)
    before = count(house, "archive")
    assert 0 < before < 1000
    assert house.load("bets", tmp_path / "bets.json").stored == 1000 - before
    assert_bets_exact(house, bets)


def test_a_batch_may_span_hundreds_of_partitions(deploy):
    house, bets = deploy(bets_schema().replace("toYYYYMM(at)", "toDate(at)")), make_bets(3000, days=450)
    house.insert("bets", bets)
    assert house.sql("SELECT uniqExact(_partition_id) FROM archive").rows[0][0] > 400
    assert_bets_exact(house, bets)


def test_fields_map_names_and_paths(deploy):
    toml = "[sources.rides]\nfields = { at = 'ts', rider_id = 'after.rider.id', fare = 'after.fares.0' }"
    house = deploy(RIDES.replace("(9, 2)", "(38, 2)"), toml)
    long = b'{"TS": 0, "dock": "a", "after": {"rider": {"id": 7}, "fares": [12345678901234567890.12]}}'
    assert house.load("rides", io.BytesIO(long)).stored == 1
    assert house.sql("SELECT rider_id, fare FROM rides").rows == [(7, Decimal("12345678901234567890.12"))]
    [reason] = house.insert("rides", [{"after": None, "op": "d"}]).examples.values()
    assert "nothing at the paths" in reason


@pytest.mark.parametrize(
    ("setting", "cells", "expected"),
    [
        ("date_order = 'mdy'", "at\n03/01/2026 10:00", ("2026-03-01 10:00:00", "0")),
        ("date_order = 'dmy'", "at\n3/1/26", ("2026-01-03 00:00:00", "0")),
        ("date_order = 'dmy'", "at\n3/25/2026", "not a valid DateTime"),
        ("", "at\n03/01/2026 10:00", "set date_order"),
        ("", 'at,fare\n0,"1,234"', "set decimal_mark"),
        ("decimal_mark = '.'", 'at,fare\n0,"1,234"', ("1970-01-01 00:00:00", "1234")),
        ("decimal_mark = ','", 'at,fare\n0,"1,234"', ("1970-01-01 00:00:00", "1.23")),
        ("decimal_mark = ','", "at;fare\n0;1.230", ("1970-01-01 00:00:00", "1230")),
        ("missing_fields = 'reject'", "rider_id,at,dock,fare\n1,0,a,", "fare is missing"),
    ],
)
def test_settings_for_reading(deploy, setting, cells, expected):
    house = deploy(RIDES, f"[sources.rides]\n{setting}")
    report = house.load("rides", io.BytesIO(cells.encode()))
    if isinstance(expected, str):
        assert expected in "".join(report.examples.values())
    else:
        assert house.sql("SELECT toString(at), toString(fare) FROM rides").rows == [expected]


def test_unknown_fields_can_be_refused(deploy):
    house = deploy(RIDES, "[sources.rides]\nunknown_fields = 'reject'")
    report = house.insert("rides", [{"at": 0}, {"at": 0, "tip": 1}, {"x": 1}, {}])
    assert (report.stored, report.causes) == (
        1,
        {"no field matches a column": 2, "a field matches no column": 1},
    )
