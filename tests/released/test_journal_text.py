"""The text under which each record of the journal is stored. Add a line for each new record. Never change its text."""

import json
from contextlib import closing
from dataclasses import asdict

import pytest

from rollhouse.model.coverage import FormerTtl, Span
from rollhouse.monitor.alerts.lifecycle import Alert
from rollhouse.sql.quoting import Name
from rollhouse.state import values
from rollhouse.targets.embedded.journal import FileJournal

T = Name("db", "a table")
STALE = values.Staleness("why", Span(1, 2), raised=3.5)
STALE_TEXT = '{"reason": "why", "span": [1, 2], "has_own_rows": false, "had_every_row": false, "raised": 3.5}'

# The attribute, its key if it has one, and its value; then the stored kind, key and value.
RECORDS = [
    ("timezone", ["UTC"], "warehouse", "timezone", '"UTC"'),
    ("database", ["db"], "warehouse", "database", '"db"'),
    ("last_scheduled_verify", [1.5], "warehouse", "verified", "1.5"),
    ("functions", ["f", True], "function", "f", "true"),
    ("played", [{"files": ["1.sql"], "renames": {"db.a db.b 1": "1.sql"}, "earlier": [["id", "0.sql"]]}], "warehouse", "played", '{"files": ["1.sql"], "renames": {"db.a db.b 1": "1.sql"}, "earlier": [["id", "0.sql"]]}'),
    ("claim", [{"objects": [["db", "t"]], "functions": ["f"]}], "warehouse", "claim", '{"objects": [["db", "t"]], "functions": ["f"]}'),
    ("restoring", ["id"], "warehouse", "restoring", '"id"'),
    ("applied", [("files", "objects")], "warehouse", "applied", '["files", "objects"]'),
    ("last_backup", [(1.5, "/a b")], "warehouse", "backed up", '[1.5, "/a b"]'),
    ("restoring", ["id"], "warehouse", "restoring", '"id"'),
    ("restored", [values.RestorePosition("id", 3, [1.5])], "warehouse", "restored", '["id", 3, [1.5]]'),
    ("identity", ["id"], "warehouse", "id", '"id"'),
    ("last_part", [7], "parts", "committed", "7"),
    ("open_commit", [values.OpenCommit("s", "id", [["t", "d", "p"]], [])], "stage", "open", '["s", "id", [["t", "d", "p"]], []]'),
    ("attempts", ["id", 1.5], "attempt", "id", "1.5"),
    ("pending_ddl", [[["db", "t", "DROP"]]], "script", "statements", '[["db", "t", "DROP"]]'),
    ("ddl_position", [values.DdlPosition(2, {"1": "AB"})], "script", "at", '[2, {"1": "AB"}]'),
    ("activity", [T, values.Activity(1, 2, 3, 4.5, [[4.5, 6]])], "activity", "db.a table", '{"stored": 1, "rejected": 2, "duplicates": 3, "last_commit": 4.5, "recent": [[4.5, 6]]}'),
    ("faults", [T, values.Fault(1.5, "down")], "fault", "db.a table", '[1.5, "down"]'),
    ("paused_sources", [T, True], "paused source", "db.a table", "true"),
    ("replaying", [T, True], "replaying", "db.a table", "true"),
    ("offsets", [values.Partition(T, "topic", 3), 0], "offset", '["db.a table", "topic", 3]', "0"),
    ("first_offsets", [values.Partition(T, "topic", 3), 5], "first offset", '["db.a table", "topic", 3]', "5"),
    ("group_starts", [values.Partition(T, "topic", 3), -1], "group start", '["db.a table", "topic", 3]', "-1"),
    ("topic_ids", [(T, "topic"), values.TopicId("c", "t")], "topic id", "db.a table topic", '["c", "t"]'),
    ("early_ends", [values.Partition(T, "topic", 3), values.EarlyEnd(5, "c", "t")], "early end", '["db.a table", "topic", 3]', '[5, "c", "t"]'),
    ("message_counts", [T, values.MessageCounts(9, 1)], "messages", "db.a table", "[9, 1]"),
    ("notifications", [T, 4], "notification", "db.a table", "4"),
    ("snapshots", [T, values.Snapshot(8, 9)], "snapshot", "db.a table", "[8, 9]"),
    ("files", [(T, "hash"), {"messages": 1, "layout": "l", "done": False}], "file", "db.a table hash", '{"messages": 1, "layout": "l", "done": false}'),
    ("file_hashes", [(T, "/a b.csv"), "hash"], "file name", "db.a table /a b.csv", '"hash"'),
    ("taken_files", [(T, "id"), values.TakenFile(values.Prefix(9, 2, 7, "t", "m"), ["h"], "/a b", 5, "{}", "utf-8", values.Unfinished(0, 0, 1, "l", False), 3)], "taken file", "db.a table id", '{"prefix": [9, 2, 7, "t", "m"], "heads": ["h"], "place": "/a b", "inode": 5, "layout": "{}", "encoding": "utf-8", "rest": [0, 0, 1, "l", false], "open_line": 3, "is_open_line_stored": true}'),
    ("file_ledgers", [T, "v"], "file ledger", "db.a table", '"v"'),
    ("seen_files", [(T, "/a b"), values.SeenFile(9, "v", 5, 0)], "seen file", '["db.a table", "/a b"]', '[9, "v", 5, 0]'),
    ("requests", ["key", {"digest": "d", "reply": {"accepted": 1}}], "request", "key", '{"digest": "d", "reply": {"accepted": 1}}'),
    ("request_logs", [(T, "id"), values.LogPosition("{}", 7, 1.5)], "request log", "db.a table id", '["{}", 7, 1.5]'),
    ("erased_columns", ["c", values.ErasedColumn("salt", ["c", "d"], 2)], "erased column", "c", '["salt", ["c", "d"], 2]'),
    ("erased_values", ["salt 17", 4], "erased value", "salt 17", "4"),
    ("unfinished_erasures", ["salt 17", 1.5], "erasing", "salt 17", "1.5"),
    ("query_shapes", ["shape", values.QueryCost(2, 0.5, 1.5)], "query shape", "shape", "[2, 0.5, 1.5]"),
    ("last_reads", [T, 1.5], "last read", "db.a table", "1.5"),
    ("reads_noted_from", [1.5], "warehouse", "reads noted from", "1.5"),
    ("begun_change", [{"fingerprint": "f", "facts": {"now": 1}, "tables": ["db.t"]}], "change", "begun", '{"fingerprint": "f", "facts": {"now": 1}, "tables": ["db.t"]}'),
    ("backfills", [T, values.BackfillPosition(1, 2, 3)], "change", "chunks db.a table", "[1, 2, 3]"),
    ("backfill_rows", [T, (1, 2)], "change", "progress db.a table", "[1, 2]"),
    ("finished_backfills", [T, True], "change", "frozen db.a table", "true"),
    ("begun_replay", [values.BegunReplay("db.t", 7)], "change", "replay", '["db.t", 7]'),
    ("replayed_topics", [{"partitions": [["t", 0, 1, 9, None]], "topic_ids": {"t": ["c", "id"]}, "messages": 8, "replayed": 0}], "change", "replayed topics", '{"partitions": [["t", 0, 1, 9, null]], "topic_ids": {"t": ["c", "id"]}, "messages": 8, "replayed": 0}'),
    ("replayed_notification", [7], "change", "replayed notification", "7"),
    ("populating", [[T]], "change", "populating", '[["db", "a table"]]'),
    ("pending_mutations", ["ALTER", T], "chore", "ALTER", '["db", "a table"]'),
    ("paused_views", [T, "CREATE"], "paused view", "db.a table", '"CREATE"'),
    ("rows_removed", [T, True], "rows removed", "db.a table", "true"),
    ("coverage_starts", [T, {"": 5}], "whole from", "db.a table", '{"": 5}'),
    ("former_ttls", [T, [FormerTtl("at", "5", "five")]], "former horizons", "db.a table", '[["at", "5", "five", ""]]'),
    ("row_surplus", [T, 0], "row surplus", "db.a table", "0"),
    ("stale", [T, STALE], "stale", "db.a table", STALE_TEXT),
    ("running_statements", ["id", {T: STALE}], "statement", "id", f'{{"db.a table": {STALE_TEXT}}}'),
    ("gaps", [T, [Span(1, 2)]], "gaps", "db.a table", "[[1, 2]]"),
    ("alerts", ["lag t", asdict(Alert("lag", "t", "text", 1.5))], "alert", "lag t", '{"kind": "lag", "subject": "t", "text": "text", "since": 1.5, "phase": "pending", "told": null, "gone": null, "newest": null, "claimed_until": 0}'),
    ("verdicts", [T, values.Verdict("exact", 1.5)], "verification", "db.a table", '["exact", 1.5]'),
    ("verdict_extents", [T, values.VerdictExtent(1.5, 2, ["t"], False, ["a note"])], "verified extent", "db.a table", '[1.5, 2, ["t"], false, ["a note"]]'),
]  # fmt: skip
NAME_SETS = {
    "managed": "object",
    "written_directly": "written directly",
    "leftover_rows": "leftover rows",
    "unverified": "unverified",
    "restored_tables": "restored table",
}


@pytest.fixture
def journal(tmp_path):
    with closing(FileJournal(tmp_path / "journal.db", fsync=False)) as journal:
        yield journal


def test_each_record_has_its_stored_text_and_is_read_back(journal):
    for attribute, (*key, value), *stored in RECORDS:
        mark = getattr(journal, attribute).set(*key, value)
        assert [mark.kind, mark.key, json.dumps(mark.value)] == stored
        journal.commit([mark])
    for attribute, (*key, value), *_ in RECORDS:
        assert getattr(journal, attribute).get(*key) == value
        assert not key or list(getattr(journal, attribute).all().values()) == [value]
    for attribute, kind in NAME_SETS.items():
        names, dotted = getattr(journal, attribute), Name("a.b", "c")
        journal.commit([names.add(dotted)])
        assert (journal.read_all(kind), names.all()) == ({"a.b.c": ["a.b", "c"]}, {dotted})


def test_every_record_is_listed(journal):
    assert {name for name in vars(journal) if name[0] != "_"} == {*NAME_SETS, *(each[0] for each in RECORDS)}
