"""Files that arrive, grow, rotate and are compressed, while `run` follows them and between two loads."""

import gzip
import hashlib
import io
import os
import random
import shutil
import subprocess
import time

import pyarrow.parquet
import pytest
from support import COMMAND, cli, count, wait_for

import rollhouse
from rollhouse.ingest.formats import text
from rollhouse.ingest.sources import loading
from rollhouse.ingest.sources.files import backlog, survey
from rollhouse.sql.quoting import Name

TABLE = "CREATE TABLE t (n UInt32, note String) ENGINE = MergeTree ORDER BY n"


def stored(house):
    return [n for (n,) in house.sql("SELECT n FROM t ORDER BY n")]


def append(path, data):
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(data if isinstance(data, bytes) else data.encode())


def events(*numbers):
    return "".join(f'{{"n": {n}}}\n' for n in numbers)


@pytest.fixture
def follow(deploy):
    def follow(settings):
        house = deploy(TABLE, f"[sources.t]\n{settings}")
        house.sources = house._access.owner.sources
        house.sources.start()
        return house

    return follow


def lag(house):
    [source] = house.status().sources
    return source.lag


class Log:
    """A log with a header, and the ways in which logrotate treats it."""

    def __init__(self, path, header):
        self.path, self.header, self.written, self.rotations = path, header, 0, 0
        append(path, header)

    def write(self, lines=3):
        numbers = range(self.written, self.written + lines)
        append(self.path, "".join(f'{n},"a\nb"\n' for n in numbers) if self.header else events(*numbers))
        self.written += lines

    def rename(self):
        self.rotations += 1
        self.path.rename(f"{self.path}.{self.rotations}")
        append(self.path, self.header)

    def copy_and_truncate(self):
        self.rotations += 1
        shutil.copy(self.path, f"{self.path}.{self.rotations}")
        self.path.write_text(self.header)

    def compress(self):
        for old in self.path.parent.glob("*.[0-9]"):
            old.with_name(f"{old.name}.gz").write_bytes(gzip.compress(old.read_bytes()))
            old.unlink()


@pytest.mark.parametrize(("pattern", "header"), [("in/*", "n,note\n"), ("in/app.log", "")])
def test_rotation_counts_nothing_twice_and_loses_nothing(follow, tmp_path, pattern, header):
    log, chance = Log(tmp_path / "in" / "app.log", header), random.Random(pattern)
    house = follow(f"files = '{pattern}'")
    log.write()
    for is_down in (False, True, False, True):
        wait_for(lambda: (stored(house), lag(house)), (list(range(log.written)), 0))
        house.sources.stop() if is_down else None
        for step in chance.sample([log.rename, log.copy_and_truncate, log.compress], 3):
            log.write(chance.choice([1, 50]))
            step()
            time.sleep(chance.choice([0, 0.05]))
        log.write()
        house.sources.start()
    wait_for(lambda: (stored(house), lag(house)), (list(range(log.written)), 0))
    assert [*house.dead_letters()] == []


def test_kills_lose_and_repeat_nothing(deploy, start, tmp_path):
    deploy(TABLE, "[sources.t]\nfiles = 'in'").close()
    log = Log(tmp_path / "in" / "app.log", "")
    for rotate in (log.rename, log.copy_and_truncate, log.compress):
        run = start()
        for step in range(25):
            log.write(2000)
            rotate() if step == 12 else time.sleep(0.01)
        run.kill()
    start()
    with rollhouse.open(tmp_path) as house:
        wait_for(lambda: house.sql("SELECT count(), uniqExact(n) FROM t").rows, [(log.written, log.written)])


@pytest.mark.both
def test_what_is_unfinished_waits_and_what_is_damaged_stops_nothing(follow, tmp_path, monkeypatch):
    house, folder = follow("files = 'in/*'"), tmp_path / "in"
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"n": [5]}), parquet)
    whole = {
        "a.csv": b"n\n10\n", "b.json": b'[\n  {"n": 2},\n  {"n": 3}\n]', "c.jsonl.gz": gzip.compress(events(4).encode()),
        "d.parquet": parquet.getvalue(), "e.csv": 'note,n\n"two\nlines",6\n'.encode("utf-16"), "f.log": b'{"n": 7, "x": {"y": 1}}',
    }  # fmt: skip
    cuts = {"a.csv": 3, "b.json": 14, "e.csv": 26, "f.log": -1}
    for name, data in whole.items():
        append(folder / name, data[: cuts.get(name, -9)])
    append(folder / "deeper" / "z.json", events(1, '"bad"'))
    wait_for(lambda: (stored(house), 6 <= lag(house) <= 8), ([1], True))
    [source] = house.status().sources
    assert (source.kind, source.state) == ("files", "on")
    monkeypatch.setattr(backlog, "_DAMAGED_SECONDS", 0)
    wait_for(lambda: "in/c.jsonl.gz: the file is damaged" in str(house.status().problems), True)
    for name, data in whole.items():
        append(folder / name, data[cuts.get(name, -9) :])
    wait_for(lambda: (stored(house), lag(house)), ([1, 2, 3, 4, 5, 6, 7, 10], 0))
    assert [each.origin for each in house.dead_letters()] == ["in/deeper/z.json:2"]


def test_logs_that_begin_alike_are_two_and_a_short_copy_is_none(follow, tmp_path):
    house, folder, banner = follow("files = 'in/*'\nfinished_after = '1s'"), tmp_path / "in", events(*[0] * 40)
    append(folder / "a.log", banner + events(*range(100, 200)))
    wait_for(lambda: count(house, "t"), 140)
    append(folder / "b.log", banner + events(1))
    wait_for(lambda: count(house, "t"), 181)
    house.sources.stop()
    # The last lines were written between the copy and the truncation, by a writer that then keeps its place.
    (folder / "a.log.1").write_text(banner + events(*range(100, 190)))
    (folder / "a.log").write_bytes(bytes((folder / "a.log").stat().st_size) + events(2).encode())
    append(folder / "c.csv.bak", "n\n3\n")
    os.utime(folder / "c.csv.bak", (0, 0))
    append(folder / "c.csv", "n\n3\n4")
    house.sources.start()
    wait_for(lambda: stored(house), [*[0] * 80, 1, 2, 3, 4, *range(100, 200)])
    house.sql("TRUNCATE TABLE t")
    wait_for(lambda: stored(house), [*[0] * 80, 1, 2, 3, 4, *range(100, 190)])


@pytest.mark.parametrize(
    ("name", "parts", "causes"),
    [
        ("a.jsonl", ['{"n": 1}\n', '{"n": 2}', '\n{"n": 3}\n'], []),
        ("a.csv", ["Title\r\nn;note\r\n1;a", "\r\n2;b\r\n", "3;c\r\n"], []),
        ("a.jsonl", ['{"n": 1}\n{"n"', ': 2}\n{"n": 3}\n'], ["the event is not valid JSON"]),
        ("a.csv", ["n\n1\n2", "0\n3\n"], ["a line was stored before it was finished, so its row may be wrong"]),
    ],
)
def test_a_file_that_has_grown_loads_only_its_new_part(deploy, tmp_path, name, parts, causes):
    house = deploy(TABLE)
    for part in parts:
        append(tmp_path / name, part)
        house.load("t", tmp_path / name)
    assert house.load("t", tmp_path / name).already_loaded
    assert (stored(house), [each.cause for each in house.dead_letters()]) == ([1, 2, 3], causes)


def test_a_load_goes_on_from_the_first_releases_records_and_after_an_interruption(deploy, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BATCH_BYTES", 10_000)
    monkeypatch.setattr(survey, "_BLOCK", 3000)
    house, file = deploy(TABLE), tmp_path / "a.csv"
    journal, table, digest = (
        house._access.owner.target.journal,
        Name("default", "t"),
        hashlib.sha256(b"n\n0").hexdigest(),
    )
    journal.commit(
        [journal.files.set((table, digest), {"done": True}), journal.file_hashes.set((table, str(file)), digest)]
    )
    file.write_text("n\n" + "".join(f"{n}\n" for n in range(20_000)))

    def spoil(name, done, size):
        file.write_text(file.read_text().replace("\n19990\n", "\nXXX\n"))

    with pytest.raises(rollhouse.InputError, match="changed while it was read"):
        house.load("t", file, progress=spoil)
    assert 0 < count(house, "t") < 19_990
    file.write_text(file.read_text().replace("XXX", "19990") + "20000\n")
    house.load("t", file)
    assert stored(house) == list(range(1, 20_001))


def test_a_folder_is_loaded_past_a_damaged_file(deploy, tmp_path):
    house = deploy(TABLE)
    for name, data in {
        "a.csv": "n\n1\n",
        "b.gz": gzip.compress(b"n\n2\n")[:-9],
        "sub/c.json": events(3),
        ".hidden": "x",
    }.items():
        (tmp_path / "in").mkdir(exist_ok=True)
        append(tmp_path / "in" / name, data)
    done = cli(tmp_path, "load", "t", "in", expect=2)
    assert ("in/sub/c.json: 1 row stored" in done.stdout, "in/b.gz: the file is damaged" in done.stderr) == (True, True)
    assert stored(house) == [1, 3]


def test_standard_input_streams_and_the_same_content_counts_once(deploy, tmp_path):
    house = deploy(TABLE)
    for _ in range(2):
        with subprocess.Popen(
            [*COMMAND, "load", "t"], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as load:
            load.stdin.write(b"n\n1\n2\n3")
            wait_for(lambda: stored(house)[:2], [1, 2])
            said = load.communicate(b"0\n4")[0]
        assert stored(house) == [1, 2, 4, 30]
    assert b"already loaded" in said


def test_a_long_stream_does_not_fill_the_disk(deploy, monkeypatch):
    house, sizes, give_up = deploy(TABLE), [], loading._give_up_start
    monkeypatch.setattr(loading, "_SPARE_BYTES", 0)
    monkeypatch.setattr(loading, "_ROUND_SECONDS", 0.01)
    monkeypatch.setattr(
        loading, "_give_up_start", lambda copy, n: (give_up(copy, n), sizes.append(os.fstat(copy.fileno())))
    )
    with subprocess.Popen(
        "echo n; seq 1 100000; sleep 1; seq 100001 200000", shell=True, stdout=subprocess.PIPE
    ) as source:
        assert house.load("t", source.stdout).stored == 200_000
    assert house.sql("SELECT count(), uniqExact(n), max(n) FROM t").rows == [(200_000,) * 3]
    assert sizes[-1].st_blocks * 512 < sizes[-1].st_size / 4
