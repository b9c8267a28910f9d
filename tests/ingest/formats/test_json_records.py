import gzip
import io
import json

import pytest
from support import count, kafka_engine, produce, wait_for, write_project

import rollhouse
from rollhouse.ingest.formats import json_each_row, json_records, text

COLUMNS = "n UInt128, at Date, sent_at String, ip String"
CALLS = f"CREATE TABLE calls ({COLUMNS}, key String) ENGINE = MergeTree ORDER BY n;"
SETTINGS = 'records = "batch"\nfields = { sent_at = "sentAt", ip = "context.ip" }\n'
LONG = 2**100 + 1
RECORDS = [
    {"n": 1, "at": "2026-03-01", "context": {"os": "x"}},
    {"n": 2, "at": "03/01/2026"},
    {"n": LONG, "at": "2026-03-01", "context": {"ip": "own"}, "sentAt": "own"},
    7,
    {},
]
WRAPPER = {"sentAt": "then", "batch": RECORDS, "context": {"ip": "outer"}, "key": "k", "n": 9}
ROWS = [("1", "then", "outer"), (str(LONG), "own", "own")]
CAUSES = {"at is not a valid Date": 1, "the event is not a JSON object": 1, "no field matches a column": 1}
NOT_WRAPPERS = [b'{"sentAt": "then", "n": 5, "at": 0}', b'{"batch": null}', b'{"batch": {"n": 5, "at": 0}}']


def rows(house):
    return house.sql("SELECT toString(n), sent_at, ip FROM calls ORDER BY n").rows


def test_every_form_of_file_gives_the_same_rows(deploy, monkeypatch):
    house = deploy(CALLS, f"[sources.calls]\n{SETTINGS}")
    one_each = [json.dumps(WRAPPER | {"batch": each}) for each in [*([one] for one in RECORDS), []]]
    forms = [json.dumps(WRAPPER, indent=indent) for indent in (None, 0, 2)]

    def load(data):
        report = house.load("calls", io.BytesIO(gzip.compress(data.encode())), again=True)
        assert (report.causes, report.ignored, rows(house)) == (CAUSES, {}, ROWS)
        house.sql("TRUNCATE TABLE calls")
        return report.examples["at is not a valid Date"].split(":")[1]

    assert [*map(load, [*forms[:2], "\n".join(one_each)])] == ["1", "11", "2"]
    monkeypatch.setattr(text, "BATCH_BYTES", 90)
    monkeypatch.setattr(json_records, "BATCH_BYTES", 200)
    monkeypatch.setattr(json_each_row, "MAX_EVENT_BYTES", 400)
    assert load(forms[2] + "\n" + '{"batch": []}') == "11"
    for data, words in [(forms[2][:-9], "broken or cut off"), (json.dumps({"batch": RECORDS * 99}), "more than")]:
        with pytest.raises(rollhouse.InputError, match=words):
            load(data)


def test_dead_letters_are_retried_with_their_wrappers_values_after_the_setting_changes(deploy, tmp_path):
    house = deploy(CALLS)
    before = house.insert("calls", [{"data": {"items": [{"n": 4, "at": 0}]}}, {"n": 5, "at": "03/01/2026"}])
    assert "with records" in before.examples["no field matches a column"]
    write_project(tmp_path, CALLS, f"[sources.calls]\n{SETTINGS}")
    other = {"data": {"items": [{"n": 3, "at": 0}]}, "sentAt": "later"}
    house.insert(
        "calls", [WRAPPER | {"batch": RECORDS[:2]}, WRAPPER | {"batch": RECORDS[1:2], "more": "x" * 20_000}, other]
    )
    assert [len(each.payload) < 200 for each in house.dead_letters()] == [True] * 5
    settings = SETTINGS.replace('"batch"', '"Data.items"') + "date_order = 'dmy'"
    write_project(tmp_path, CALLS, f"[sources.calls]\n{settings}")
    assert house.retry_dead_letters().rejected == 0
    assert rows(house) == [
        ("1", "then", "outer"),
        *[("2", "then", "outer")] * 2,
        ("3", "later", ""),
        ("4", "", ""),
        ("5", "", ""),
    ]
    with pytest.raises(rollhouse.InputError, match="items', and the fields are 'sentAt, n, at'"):
        house.load("calls", io.BytesIO(NOT_WRAPPERS[0]))


def test_requests_and_messages_give_the_same_rows(serve, broker):
    broker.create_topic("events", 1)
    bodies = [json.dumps(WRAPPER, indent=1).encode(), b'{"batch": []}', b'{"batch": [{"n": 5', *NOT_WRAPPERS]
    produce(broker, "events", [*bodies, None])
    topic = f"CREATE TABLE q ({COLUMNS}) {kafka_engine()}; CREATE MATERIALIZED VIEW v TO calls AS SELECT *, '' AS key FROM q"
    run, house = serve(CALLS + topic, f"[sources.calls]\n{SETTINGS}[sources.q]\n{SETTINGS}", broker=broker)
    assert run.post("calls", b"\n".join(bodies)).json() == {"accepted": 2, "rejected": 7}
    queued = [run.http.post("/v1/tables/calls/rows?wait=false", content=body).json()["queued"] for body in bodies]
    assert queued == [5, 0, 1, 1, 1, 1]
    wait_for(lambda: count(house, "rollhouse_dead_letters"), 21)
    assert rows(house) == sorted(ROWS * 3)
    causes = CAUSES | {"the event is not valid JSON": 1, json_records.NO_RECORDS: 3}
    assert house.retry_dead_letters().causes == {cause: 3 * n for cause, n in causes.items()}
