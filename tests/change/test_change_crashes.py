"""Inserts, edits, pauses, restores and kills in any order. Every table ends equal to a recomputation in Python."""

import os
import shutil
import tempfile
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import COMMAND, add_up, lines, make_bets, write_project
from targets.test_crashes import STRIDE, survives

import rollhouse

START = {"factor": 1, "grain": "Hour", "key": "id", "floor": 0, "extra": False}
EDITS = {
    "factor": [1, 2],
    "grain": ["Hour", "Day"],
    "key": ["id", "(sport, id)"],
    "floor": [0, 2],
    "extra": [False, True],
}

# Dies at its nth write to the journal, just before or just after it. Every step of a change has one.
DYING = """
import os, sys, rollhouse.cli, rollhouse.change.apply.backfill
from rollhouse.targets.embedded.journal import FileJournal as Journal
rollhouse.change.apply.backfill.CHUNK_ROWS = 50
left, commit = int(sys.argv.pop(1)), Journal.commit
def tick():
    global left
    left -= 1
    left or os.kill(os.getpid(), 9)
Journal.commit = lambda self, marks: (tick(), commit(self, marks), tick())
rollhouse.cli.main()
"""


def schema(factor, grain, key, floor, extra):
    by_sport = """CREATE MATERIALIZED VIEW by_sport ENGINE = SummingMergeTree ORDER BY sport AS
        SELECT sport, count() AS n, sum(amount) AS total FROM bets GROUP BY sport;"""
    return f"""
        CREATE TABLE bets (id UInt64, at DateTime, sport UInt8, amount Decimal(12, 2)) ENGINE = Null;
        CREATE MATERIALIZED VIEW archive ENGINE = MergeTree ORDER BY {key} AS SELECT * FROM bets;
        CREATE MATERIALIZED VIEW middle ENGINE = SummingMergeTree ORDER BY bucket AS
        SELECT toStartOf{grain}(at) AS bucket, count() AS n, sum(amount * {factor}) AS total FROM bets
        WHERE sport >= {floor} GROUP BY bucket;
        CREATE MATERIALIZED VIEW daily ENGINE = SummingMergeTree ORDER BY day AS
        SELECT toDate(bucket) AS day, sum(n) AS n, sum(total) AS total FROM middle GROUP BY day;
        {by_sport * extra}"""


def assert_exact(house, bets, *, factor, grain, key, floor, extra):
    assert [id for (id,) in house.sql("SELECT id FROM archive ORDER BY id")] == sorted(bet["id"] for bet in bets)
    kept = [bet | {"amount": Decimal(str(bet["amount"])) * factor} for bet in bets if bet["sport"] >= floor]
    for table, column, width in [("middle", "bucket", 13 if grain == "Hour" else 10), ("daily", "day", 10)]:
        found = house.sql(f"SELECT left(toString({column}), {width}) AS k, sum(n), sum(total) FROM {table} GROUP BY k")
        assert sorted(found) == add_up(kept, lambda bet, width=width: bet["at"][:width])
    if extra:
        found = house.sql("SELECT sport, sum(n), sum(total) FROM by_sport GROUP BY sport")
        assert sorted(found) == add_up(bets, lambda bet: bet["sport"])


class Project:
    def __init__(self, folder):
        self.folder, self.options, self.bets = folder, dict(START), []
        self.edit()
        self.house = rollhouse.open(folder)
        self.house.apply()
        self.send()

    def edit(self, **options):
        self.options |= options
        write_project(self.folder, schema(**self.options), "keep_replaced_days = 0")

    def send(self, *_):
        self.bets += (more := make_bets(30, self._next_id()))
        assert self.house.insert("bets", more).stored == 30

    def erase(self, moment):
        """Returns whether the command was killed, and had to be given again."""
        id = self.bets[0]["id"]
        return self._correct(moment, self.bets[1:], ["erase", f"id={id}"], lambda: self.house.erase("id", id))

    def replace(self, moment):
        export, file = make_bets(5, self._next_id(), datetime(2026, 1, 27, tzinfo=UTC), 2), self.folder / "export.jsonl"
        file.write_bytes(b"\n".join(lines(export)))
        after = [bet for bet in self.bets if not "2026-01-27" <= bet["at"] < "2026-01-29"] + export
        command = ["load", "bets", file, "--replace", "--from", "2026-01-27", "--to", "2026-01-29"]
        return self._correct(
            moment, after, command, lambda: self.house.replace("bets", file, from_="2026-01-27", to="2026-01-29")
        )

    def _correct(self, moment, after, command, again):
        if died := self.dies(moment, *command, "--yes"):
            is_done = {id for (id,) in self.house.sql("SELECT id FROM archive")} == {bet["id"] for bet in after}
            assert_exact(self.house, after if is_done else self.bets, **self.options)
            again()
        self.bets = after
        return died

    def _next_id(self):
        return max((bet["id"] + 1 for bet in self.bets), default=0)

    def dies(self, moment, *command):
        self.house.close()
        died = not survives([COMMAND[0], "-c", DYING, str(moment), *command], self.folder)
        self.house = rollhouse.open(self.folder)
        return died

    def check(self):
        assert self.house.plan().steps == ()
        assert_exact(self.house, self.bets, **self.options)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.house.close()


@pytest.mark.slow
def test_apply_killed_all_along_its_way(project):
    for moment in range(1, 200):
        before = dict(project.options)
        project.edit(factor=1 + moment % 2, key=EDITS["key"][moment % 2])
        died = project.dies((4 * STRIDE + 3) * moment, "apply")
        project.send()
        is_swapped = not any(step.action == "rebuild" for step in project.house.plan().steps)
        assert_exact(project.house, project.bets, **(project.options if is_swapped else before))
        project.house.apply()
        project.check()
        if not died:
            break
    assert 3 < moment < 199


@pytest.mark.parametrize("correct", [Project.erase, Project.replace])
@pytest.mark.slow
def test_a_correction_killed_all_along_its_way(project, correct):
    for moment in range(1, 99):
        died = correct(project, (2 * STRIDE + 1) * moment - 5)
        project.send()
        project.check()
        if not died:
            break
    assert 2 < moment < 98


@pytest.mark.embedded
def test_renames_killed_all_along_their_way(deploy, tmp_path):
    tables = "CREATE TABLE a (x UInt8, y UInt8) ENGINE = MergeTree ORDER BY tuple(); CREATE TABLE b AS a;"
    with deploy(tables) as house:
        house.insert("a", [{"x": 1, "y": 2}, {"x": "bad"}])
    swap = "ALTER TABLE {0} RENAME COLUMN x TO z, RENAME COLUMN y TO x; ALTER TABLE {0} RENAME COLUMN z TO y; EXCHANGE TABLES a AND b;"
    for number in range(1, 99):
        write_project(tmp_path, tables + "".join(swap.format("ab"[n % 2]) for n in range(number)))
        has_survived = survives([COMMAND[0], "-c", DYING, str((2 * STRIDE + 1) * number), "apply"], tmp_path)
        with rollhouse.open(tmp_path) as house:
            house.apply()
            assert house.sql(f"SELECT x, y FROM {'ab'[number % 2]}").rows == [(2, 1) if number % 2 else (1, 2)]
            assert [each.source for each in house.dead_letters()] == ["ab"[number % 2]]
        if has_survived:
            break
    assert 3 < number < 98


def test_a_killed_apply_goes_on_after_its_last_chunk(project):
    reports = []
    project.house.insert("bets", more := make_bets(400, 30))
    project.bets += more
    project.edit(extra=True)
    assert project.dies(10, "apply")
    project.house.apply(progress=lambda name, done, size: reports.append((done, size)))
    assert 0 < reports[0][0] < reports[0][1] == 430
    project.check()


class Changes(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.project = Project(Path(tempfile.mkdtemp()))
        self.paused = set()

    @rule()
    def insert(self):
        self.project.send()

    @rule(
        options=st.fixed_dictionaries({name: st.sampled_from(each) for name, each in EDITS.items()}),
        moment=st.integers(0, 40),
    )
    def edit(self, options, moment):
        self.project.edit(**options)
        if moment % 3 == 1:
            self.project.dies(moment, "apply", "--allow-drop")
            self.project.send()
        self.project.house.apply(allow_drop=True, progress=self.project.send)

    @precondition(lambda self: not self.paused)
    @rule(correct=st.sampled_from([Project.erase, Project.replace]), moment=st.integers(1, 30))
    def correct(self, correct, moment):
        correct(self.project, moment)

    @rule(view=st.sampled_from(["middle", "daily"]))
    def pause(self, view):
        self.project.house.pause(view)
        self.paused.add(view)
        self.project.send()

    @precondition(lambda self: self.paused)
    @rule(moment=st.integers(0, 8))
    def resume(self, moment):
        view = min(self.paused)
        if moment % 2:
            self.project.dies(moment, "resume", view)
            self.project.send()
        self.project.house.resume(view)
        self.paused.remove(view)

    @rule(moment=st.integers(0, 30))
    def back_up_lose_and_restore(self, moment):
        """The events that come after the backup's moment are lost with the warehouse, and sent again."""
        project, place, kept = self.project, self.project.folder / "backup", []

        def send_once_it_copies(name, *_):
            if name.startswith("copying") and not kept:
                kept.extend(project.bets)
                project.send()

        project.house.backup(place, progress=send_once_it_copies)
        project.house.close()
        shutil.rmtree(project.folder / ".rollhouse")
        project.house = rollhouse.open(project.folder)
        if moment % 3 != 1 or project.dies(moment, "restore", str(place)):
            project.house.restore(place)
        project.house.insert("bets", project.bets[len(kept) :])

    @precondition(lambda self: not self.paused)
    @invariant()
    def is_exact(self):
        self.project.check()

    def teardown(self):
        try:
            while self.paused:
                self.project.house.resume(self.paused.pop())
            self.project.check()
        finally:
            self.project.house.close()
            shutil.rmtree(self.project.folder)


TestChanges = pytest.mark.timeout(900)(Changes.TestCase)
TestChanges.settings = settings(max_examples=int(os.environ.get("CHANGE_EXAMPLES", 4)), stateful_step_count=6)
