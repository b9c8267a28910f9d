import io

import httpx
import pyarrow
import pytest
from support import count, kafka_engine, produce, wait_for

import rollhouse
from rollhouse.ingest.formats import text

LOG = "CREATE TABLE log (source String DEFAULT 'web', line String) ENGINE = MergeTree ORDER BY ();"


def taken(house, table="log"):
    found = sorted(bytes.fromhex(line) for (line,) in house.sql(f"SELECT hex(line) FROM {table}"))
    house.sql(f"TRUNCATE TABLE {table}")
    return found


def test_a_file_is_lines_unless_its_fields_fit(deploy, tmp_path, monkeypatch):
    house = deploy(f"{LOG} CREATE TABLE two (a String, b String) ENGINE = MergeTree ORDER BY ()")
    for data, expected in [
        (b'\xef\xbb\xbf a,"b\\n\r\n\r\n \t\n\\N', [b' a,"b\\n', b"\\N"]),
        (b'{"level": 1.10}\n{broken\n', [b'{"level": 1.10}', b"{broken"]),
        (b'{"level": 1}\n{"Line": "a"}', [b"a"]),
        (b'{"data": [{"line": "a"}]}', [b"a"]),
        (b"source;line\nx;a\n", [b"a"]),
    ]:
        (tmp_path / "a.log").write_bytes(data)
        house.load("log", tmp_path / "a.log")
        assert taken(house) == expected
    monkeypatch.setattr(text, "BATCH_BYTES", 7)
    report = house.load("log", io.BytesIO(b"line\n\ncaf\xc3\xa9 au lait\n\xff\n"), format="lines")
    assert taken(house) == ["caf\u00e9 au lait".encode(), b"line"]
    assert [each.split(":", 1)[1] for each in report.examples.values()] == ["4: the event is not UTF-8 text"]
    with pytest.raises(rollhouse.InputError, match="one String column"):
        house.load("two", io.BytesIO(b"a"), format="LineAsString")


def test_requests_inserts_and_messages(serve, broker):
    broker.create_topic("events", 1)
    messages = [b"a\r\n\n\xff\n", b"x" * 20_000]
    produce(broker, "events", [*messages, None])
    topics = "".join(
        f"CREATE TABLE q_{name} (line String) {kafka_engine(format=name).replace('readers', name)};"
        f"CREATE TABLE {name} (line String) ENGINE = MergeTree ORDER BY ();"
        f"CREATE MATERIALIZED VIEW v_{name} TO {name} AS SELECT line FROM q_{name};"
        for name in ("LineAsString", "RawBlob")
    )
    toml = "sources.RawBlob.format = 'lines'\nhttp.max_body_mb = 1"
    run, house = serve(LOG + topics, toml, broker=broker, options=["--clickhouse-port", "0"])
    wait_for(lambda: (count(house, "LineAsString"), count(house, "RawBlob")), (4, 2))
    assert (taken(house, "LineAsString"), taken(house, "RawBlob")) == ([b"", b"a\r", messages[1], b"\xff"], messages)

    run.post("RawBlob", b"line\na", content_type="text/plain")
    run.post("RawBlob", b"line\nb", content_type="text/csv")
    assert taken(house, "RawBlob") == [b"a", b"b", b"line"]
    insert = {"query": "INSERT INTO log FORMAT LineAsString"}
    httpx.post(run.clickhouse_url, params=insert, content=messages[0], trust_env=False).raise_for_status()
    assert taken(house) == [b"", b"a\r", b"\xff"]

    packed, bomb = (pyarrow.compress(data, "zstd", asbytes=True) for data in (b"a b\n\nc\n", b"\n" * (50 << 20)))
    replies = [run.post("log", packed, content_type="text/plain"), run.post("log", packed * 2, content_encoding="zstd")]
    replies += [run.post("log", body, content_encoding="zstd") for body in (packed[:-1], b"a", bomb)]
    assert [each.status_code for each in replies] == [200, 200, 400, 400, 413]
    assert taken(house) == [b"a b"] * 3 + [b"c"] * 3
