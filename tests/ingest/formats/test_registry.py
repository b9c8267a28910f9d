import io
import json
import sys
from pathlib import Path

import pytest
from support import count, kafka_engine, produce, wait_for, write_project

import rollhouse

WITH_KEY_VALUE = [sys.executable, Path(__file__).with_name("key_value_format.py")]
VISITS = "CREATE TABLE visits (n UInt8, at DateTime) ENGINE = MergeTree ORDER BY n;"
TOPIC = f"""CREATE TABLE q (n UInt8, at DateTime) {kafka_engine(format="KeyValue")};
CREATE MATERIALIZED VIEW from_topic TO visits AS SELECT * FROM q"""


def messages(n):
    return [b"N=%d&at=0" % n, b"broken", b"n=%d&at=03/01/2026" % (n + 1)]


@pytest.mark.embedded  # Only there does `run`, which has the format, load a file for this process.
def test_one_class_in_the_registry_is_a_format_for_files_requests_and_topics(serve, broker, tmp_path):
    broker.create_topic("events", 1)
    produce(broker, "events", messages(5))
    run, house = serve(VISITS, broker=broker, prefix=WITH_KEY_VALUE)
    (tmp_path / "a.kv").write_bytes(b"\n".join(messages(1)))
    report = house.load("visits", tmp_path / "a.kv")
    assert (report.stored, report.rejected) == (1, 2)
    reply = run.post("visits", b"\n".join(messages(3)), content_type="text/x-key-value")
    assert reply.json() == {"accepted": 1, "rejected": 2}
    write_project(tmp_path, VISITS + TOPIC)
    house.apply()
    wait_for(lambda: count(house, "visits"), 3)

    broken, ambiguous = "the event is not pairs of keys and values", "at is not a valid DateTime"
    assert [(each.origin, each.cause, each.payload) for each in house.dead_letters()] == [
        (f"{tmp_path}/a.kv:2", broken, b"broken"),
        (f"{tmp_path}/a.kv:3", ambiguous, b"n=2&at=03/01/2026"),
        ("HTTP request, line 2", broken, b"broken"),
        ("HTTP request, line 3", ambiguous, b"n=4&at=03/01/2026"),
        ("events[0]@1", broken, b"broken"),
        ("events[0]@2", ambiguous, b"n=6&at=03/01/2026"),
    ]
    (tmp_path / "rollhouse.toml").write_text("[sources.visits]\ndate_order = 'dmy'\n[sources.q]\ndate_order = 'dmy'")
    assert house.retry_dead_letters().causes == {broken: 3}
    assert house.sql("SELECT n FROM visits ORDER BY n").rows == [(n,) for n in range(1, 7)]

    run.stop()
    with pytest.raises(rollhouse.WarehouseError, match="cannot read the format KeyValue"):
        house.retry_dead_letters()


def test_an_unknown_format_is_refused_with_the_known_ones(deploy, tmp_path):
    house = deploy(VISITS)
    with pytest.raises(rollhouse.InputError, match="no format 'kv'; the formats are json, csv, tsv, parquet and lines"):
        house.load("visits", io.BytesIO(b"n=1"), format="kv")
    write_project(tmp_path, f"{VISITS}\n{TOPIC}")
    with pytest.raises(
        rollhouse.SchemaError, match=r"main.sql:2: .*'KeyValue'; it reads JSONEachRow, JSONAsString, CSV"
    ):
        house.plan()


def test_dead_letters_store_the_layout_as_released_versions_did(deploy):
    house = deploy(VISITS)
    house.load("visits", io.BytesIO(b"n;at\nx;0\n"))
    stored = {"format": "CSV", "delimiter": ";", "header": ["n", "at"], "binary": False, "within": ""}
    assert house.sql("SELECT layout FROM rollhouse_dead_letters").rows == [(json.dumps(stored),)]
