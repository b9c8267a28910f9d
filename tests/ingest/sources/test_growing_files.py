"""A file gives the same rows however it was cut when it was looked at."""

import json
import os
from contextlib import ExitStack, closing

import pytest

from rollhouse.ingest.formats import text
from rollhouse.ingest.sources.files import survey
from rollhouse.ingest.sources.files.backlog import Backlog
from rollhouse.ingest.sources.files.ledger import Ledger
from rollhouse.ingest.sources.files.lineage import File
from rollhouse.ingest.sources.files.taking import CUT_LINE, Options, Taking
from rollhouse.sql.quoting import Name

TABLES = """
CREATE TABLE t (n UInt32, note String) ENGINE = MergeTree ORDER BY n;
CREATE TABLE wrapped (n UInt32, note String) ENGINE = MergeTree ORDER BY n;
CREATE TABLE raw (line String) ENGINE = MergeTree ORDER BY line;
"""


@pytest.fixture
def house(deploy):
    return deploy(TABLES, "[sources.wrapped]\nrecords = 'b'")


def rows(house, table="t"):
    return house.sql(f"SELECT * FROM {table} ORDER BY ALL").rows


def grow(path, part):
    with path.open("ab") as file:
        file.write(part if isinstance(part, bytes) else part.encode())
    return path


def look(house, table, path, *, is_still=False, is_finished=False, most_pieces=None):
    """Take a file as a round of `run` does, and return the notes."""
    owner, name = house._access.owner, Name("default", table)
    ledger = Ledger.of(owner.target.journal, name)
    file = File(str(path), path.name, path, path.stat().st_ino, True, is_still, is_finished)
    with ledger.held(), ExitStack() as cleanup:
        taking = Taking(owner.target, ledger, file, Options(trusts_its_start=True), cleanup)
        pieces = [*taking.pieces(owner.writer.matcher(name))][:most_pieces]
        list(owner.writer.write_all(ledger.batch([each]) for each in pieces))
    ledger.doubt()
    return taking.notes


def test_load_reads_the_rest_as_it_read_the_start(house, tmp_path):
    files = {
        "event.jsonl": ['{"n": 1}\n', '{"n": 2, "items": [{"n": 99, "note": "x"}]}\n'],
        "wrapper.jsonl": ['{"data": [{"n": 3}]}\n', '{"data": [{"n": 4}]}\n{"data": [{"n": 5}]}\n'],
        "array.json": ['[{"n": 6}, {"n"', ': 7}, {"n": 8}', ', {"n": 9}]'],
        "pretty.json": ['{\r\n "n": 10,\r\n', ' "items": [\r\n  {"n": 99}\r\n ]\r\n}\r\n'],
        "mac.csv": ["[Title]\rn,note\r11,\r", "12,\r13,\r"],
    }
    for name, parts in files.items():
        for part in parts:
            house.load("t", grow(tmp_path / name, part))
    assert rows(house) == [(n, "") for n in range(1, 14)]
    assert [each.payload for each in house.dead_letters()] == [b'{"n"', b'{\n "n": 10,']

    assert house.load("t", grow(tmp_path / "short.csv", "n\n20\n21\n22\n")).stored == 3
    assert house.load("t", grow(tmp_path / "short.csv.1", "n\n20\n21\n")).already_loaded
    for part in ("n\n3", "0", "0\n"):
        house.load("t", grow(tmp_path / "cut.csv", part))
    assert rows(house)[-3:] == [(20, ""), (21, ""), (22, "")]
    assert [each.cause for each in house.dead_letters()][2:] == [CUT_LINE] * 2


def test_a_followed_file_waits_for_whole_characters_and_values(house, tmp_path, monkeypatch):
    files = {
        ("t", "cut.csv"): [b"n,note\n1,a\n2,b\n3,\xc3", b"\xa9\n", b"4,\xe9\n"],
        ("t", "joined.log"): ['{"n": 5}{"n"', ": 6}"],
        ("wrapped", "flat.json"): ['{"b": [\n{"n": 1}\n', "]}\n", '{"b": [{"n": 2}]}'],
        ("raw", "brackets.log"): ["[1] {a\n[2", "]\n"],
        ("raw", "pretty.log"): ['{\n "line": "x"\n', "}\n"],
        ("raw", "long.log"): [json.dumps({"pad": "." * 2000, "line": "y"})],
    }
    for (table, name), parts in files.items():
        for part in parts:
            look(house, table, grow(tmp_path / name, part))
    assert rows(house) == [(1, "a"), (2, "b"), (3, "é"), (5, ""), (6, "")]
    assert rows(house, "raw") == [("[1] {a",), ("[2]",), ("x",), ("y",)]
    assert [each.origin for each in house.dead_letters()] == ["cut.csv:5"]

    monkeypatch.setattr(survey, "_BLOCK", 4)
    for part in ('{"b": [\n{"n": 3},\n{"n": 4},\n{"n": 5}\n', "]}\n"):
        look(house, "wrapped", grow(tmp_path / "large.json", part))
    assert rows(house, "wrapped") == [(n, "") for n in range(1, 6)]


def test_copies_and_files_that_are_written_again(house, tmp_path, monkeypatch):
    first, second = '{"n": 1}\n', '{"n": 2}\n'
    look(house, "t", grow(tmp_path / "a.log", first + second))
    look(house, "t", grow(tmp_path / "copy.log", first + second[:3]))
    (tmp_path / "a.log").write_text(first + second.replace("\n", "\r\n"))
    assert "count twice" in look(house, "t", tmp_path / "a.log")[0]
    for content in ("n\n3\n4\n", "n\n5"):
        (tmp_path / "latest.csv").write_text(content)
        look(house, "t", tmp_path / "latest.csv", is_finished=True)

    # It is copied, grows, is taken in part, and is truncated.
    monkeypatch.setattr(text, "BATCH_BYTES", 8)
    copy, log = grow(tmp_path / "b.csv.1", "n\n10\n11\n12\n13\n"), grow(tmp_path / "b.csv", "n\n10\n11\n12\n13\n14\n")
    look(house, "t", log, most_pieces=1)
    log.write_text("")
    look(house, "t", copy, is_still=True)
    assert [n for n, _ in rows(house)] == [1, 1, 2, 2, 3, 4, 5, 10, 11, 12, 13]

    def skips(patterns):
        with closing(Backlog(house._access.owner.target.journal, Name("default", "t"), patterns, tmp_path)) as backlog:
            backlog.begin()
            return {os.path.basename(p): backlog.was_rotated_before_following(p, each) for p, each in backlog.due()}  # noqa: PTH119

    os.utime(copy, (0, 0))
    assert skips(["b.csv"]) == {"b.csv.1": True}
    [since] = house._access.owner.target.journal.positions("files").get(Name("default", "t")).values()
    os.utime(copy, (since + 0.001,) * 2)
    assert skips(["b.csv", "other/*"]) == {"b.csv.1": False}
