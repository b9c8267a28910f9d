"""Whether an event is to blame for a view's error is decided by experiment."""

import io
import json
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import count, kafka_engine, lines, produce, wait_for, write_project

import rollhouse
from rollhouse.ingest import poison_events
from rollhouse.targets import stage
from rollhouse.targets.embedded import engine as embedded

GOOD = {"id": 1, "kind": "rare", "s": "7", "n": 7}
FILTERED = GOOD | {"id": 2, "kind": "common"}
PAIRS = ",".join(f"k{n}:v" for n in range(1100))
LOOKUPS = """
    CREATE TABLE rates (id UInt64, rate UInt32) ENGINE = MergeTree ORDER BY id;
    CREATE TABLE switch (zero UInt8) ENGINE = MergeTree ORDER BY zero;
    CREATE TABLE far (id UInt64, rate UInt32) ENGINE = MergeTree ORDER BY id;
    CREATE TABLE shapes (key Array(Array(Array(Tuple(Float64, Float64)))), name String) ENGINE = MergeTree ORDER BY name;
    CREATE DICTIONARY zones (key Array(Array(Array(Tuple(Float64, Float64)))), name String) PRIMARY KEY key
    SOURCE(CLICKHOUSE(TABLE 'shapes')) LAYOUT(POLYGON()) LIFETIME(0);
    CREATE DICTIONARY direct (id UInt64, rate UInt32) PRIMARY KEY id SOURCE(CLICKHOUSE(TABLE 'far')) LAYOUT(DIRECT());
    CREATE DICTIONARY cached (id UInt64, rate UInt32) PRIMARY KEY id SOURCE(CLICKHOUSE(TABLE 'far'))
    LAYOUT(CACHE(SIZE_IN_CELLS 10)) LIFETIME(1000);
"""
# A view's expression, what follows its FROM, and what makes an event fail there.
EVENTS_FAULT = {
    "pairs": ("length(extractKeyValuePairs(s))", "", {"s": PAIRS}),
    "unicode": ("length(normalizeUTF8NFC(unhex(s)))", "", {"s": "ff"}),
    "filtered": ("intDiv(7, n)", "WHERE kind = 'rare'", {"n": 0}),
    "listed": ("throwIf(kind NOT IN ('rare', 'common'))", "", {"kind": "other"}),
    "quoted": ("length(toString(toUUID(leftPad(s, 32, '0'))))", "", {"s": "z" * 40}),
    "looking": ("intDiv(7, n) + (SELECT count() FROM rates)", "WHERE kind = 'rare'", {"n": 0}),
    "unlistable": ("intDiv(7, n) + length(dictGet('zones', 'name', (id / 2, 0.5)))", "", {"n": 0}),
    "clock": ("intDiv(toUInt32(now()), n)", "", {"n": 0}),
    "size": ("length(range(n))", "", {"n": 4_000_000_000}),
}
VIEWS_FAULT = {
    "always": ("throwIf(n >= 0)", ""),
    "after_parsing": ("intDiv(toUInt32(s), n - n)", ""),
    "expired": ("throwIf(now() > toDateTime(n))", "WHERE kind = 'rare'"),
    "switched": ("intDiv(n, materialize((SELECT count() FROM switch)))", "WHERE kind = 'rare'"),
    "joined": ("n", "WHERE id NOT IN (SELECT id FROM far)"),
    "direct_lookup": ("if(kind = 'rare', dictGet('direct', 'rate', id), 0)", ""),
    "cached_lookup": ("if(kind = 'rare', dictGet('cached', 'rate', id), 0)", ""),
}
OTHERS = {
    "plain": ("n", "WHERE kind = 'rare'"),
    "strict": ("throwIf(NOT match(kind, '^[a-z]{4}$'))", ""),
    "changing": ("throwIf(n > 0 AND (SELECT count() FROM rates) > 0)", ""),
    "chance": ("throwIf(rand(n) % 2 = 0)", ""),
}


def pipeline(name, value, rest="", engine="ENGINE = Null"):
    return f"""CREATE TABLE {name} (id UInt64, kind String, s String, n UInt32) {engine};
    CREATE TABLE {name}_out (id UInt64, v UInt64) ENGINE = MergeTree ORDER BY id;
    CREATE MATERIALIZED VIEW {name}_view TO {name}_out AS SELECT id, toUInt64(assumeNotNull({value})) AS v FROM {name} {rest};"""


def dead_letters(house, source):
    return [json.loads(letter.payload) for letter in house.dead_letters(source=source)]


@pytest.mark.xdist_group("poison events")
class TestOneWarehouse:
    @pytest.fixture(scope="class")
    @classmethod
    def house(cls, tmp_path_factory):
        views = {**EVENTS_FAULT, **VIEWS_FAULT, **OTHERS}
        sql = LOOKUPS + "".join(pipeline(name, *each[:2]) for name, each in views.items())
        with rollhouse.open(write_project(tmp_path_factory.mktemp("poison"), sql)) as house:
            house.apply()
            house.sql("DROP TABLE far SETTINGS check_table_dependencies = 0")
            yield house

    @pytest.mark.parametrize("name", EVENTS_FAULT)
    def test_an_event_that_a_view_fails_on_is_a_dead_letter_alone_or_among_others(self, house, name):
        bad = GOOD | EVENTS_FAULT[name][2] | {"id": 9}
        assert house.insert(name, [bad]).causes == {f"the view default.{name}_view fails on the event": 1}
        assert house.load(name, io.BytesIO(b"\n".join(lines([bad, GOOD, bad, GOOD])))).stored == 2
        assert house.sql(f"SELECT id FROM {name}_out").rows == [(1,), (1,)]
        assert dead_letters(house, name) == [bad] * 3

    @pytest.mark.parametrize("name", VIEWS_FAULT)
    def test_a_view_that_fails_for_a_reason_of_its_own_makes_no_dead_letter(self, house, name):
        with pytest.raises(rollhouse.EngineError):
            house.insert(name, [FILTERED, GOOD, FILTERED])
        assert (count(house, f"{name}_out"), dead_letters(house, name)) == (0, [])

    def test_the_last_stored_event_shows_that_a_strict_view_works(self, house):
        house.insert("strict", [GOOD])
        assert house.insert("strict", [FILTERED]).rejected == 1
        assert house.retry_dead_letters(source="strict").rejected == 1

    def test_no_event_is_to_blame_if_one_that_was_stored_now_fails_too(self, house):
        house.insert("changing", [GOOD])
        house.insert("rates", [{"id": 1}])
        with pytest.raises(rollhouse.EngineError, match="changing_view fails on every row"):
            house.insert("changing", [GOOD, FILTERED])
        assert dead_letters(house, "changing") == []

    def test_a_view_that_fails_by_chance_makes_no_dead_letter(self, house):
        with pytest.raises(rollhouse.EngineError):
            house.insert("chance", [GOOD] * 100)
        assert dead_letters(house, "chance") == []

    @pytest.mark.parametrize(("failures", "stored"), [(1, 1), (3, 1), (1000, 0)])
    def test_a_fault_in_storing_makes_no_dead_letter_though_filtered_events_pass(
        self, house, monkeypatch, failures, stored
    ):
        house.sql("TRUNCATE TABLE plain_out")
        insert, left = stage.Stage.insert, iter(range(failures))

        def failing(self, table, *args, **options):
            insert(self, table, *args, **options)
            if table.table == "plain" and self.has_rows([table._replace(table="plain_out")]) and next(left, -1) >= 0:
                raise rollhouse.EngineError("the bucket is gone: while pushing to view default.plain_view", "S3_ERROR")

        monkeypatch.setattr(stage.Stage, "insert", failing)
        with pytest.raises(rollhouse.EngineError, match="bucket") if not stored else nullcontext():
            house.insert("plain", [FILTERED, GOOD])
        assert (count(house, "plain_out"), dead_letters(house, "plain")) == (stored, [])


HUNGRY = pipeline("t", "length(arrayResize([id], n))")


@pytest.mark.embedded
def test_an_event_that_passes_the_limit_on_a_querys_memory_is_a_dead_letter(deploy, monkeypatch):
    monkeypatch.setitem(embedded._SETTINGS, "max_memory_usage", 200 << 20)
    house, bad = deploy(HUNGRY), GOOD | {"n": 100_000_000}
    assert house.insert("t", [GOOD, bad]).stored == 1
    assert dead_letters(house, "t") == [bad]


@pytest.mark.embedded
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("allowed", [200 << 20, 100 << 30])
@pytest.mark.slow
def test_when_the_machine_is_out_of_memory_only_an_outsize_event_is_to_blame(deploy, monkeypatch, allowed):
    used = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    limit = f"<clickhouse><max_server_memory_usage>{used + (700 << 20)}</max_server_memory_usage>"
    monkeypatch.setattr(embedded, "_CONFIG", embedded._CONFIG.replace("<clickhouse>", limit))
    monkeypatch.setattr(poison_events, "MEMORY_FOR_AN_EVENT", allowed)
    house, large = deploy(HUNGRY), GOOD | {"n": 900_000_000}
    if allowed < 8 * large["n"]:
        assert (house.insert("t", [GOOD, large]).stored, dead_letters(house, "t")) == (1, [large])
    else:
        with pytest.raises(rollhouse.EngineError, match="total"):
            house.insert("t", [GOOD, large])
        assert dead_letters(house, "t") == []


def test_a_kafka_source_goes_on_after_an_event_that_a_view_fails_on(serve, broker):
    broker.create_topic("events", 1)
    bad = GOOD | {"s": PAIRS}
    produce(broker, "events", lines([bad]))
    _, house = serve(pipeline("t", "length(extractKeyValuePairs(s)) + _offset", engine=kafka_engine()), broker=broker)
    wait_for(lambda: dead_letters(house, "t"), [bad])
    produce(broker, "events", lines([GOOD]))
    wait_for(lambda: house.sql("SELECT * FROM t_out").rows, [(1, 1)])


def test_a_long_search_holds_up_neither_another_table_nor_a_stop(serve, start):
    run, house = serve("""
        CREATE TABLE slow (n UInt32) ENGINE = Null;
        CREATE MATERIALIZED VIEW kept ENGINE = MergeTree ORDER BY n AS
        SELECT n, intDiv(1, n % 2) AS q FROM slow;
        CREATE TABLE other (n UInt32) ENGINE = MergeTree ORDER BY n;
    """)
    body = "\n".join(f'{{"n": {n}}}' for n in range(20_000))
    with ThreadPoolExecutor(1) as pool:
        searching = pool.submit(run.post, "slow", body, idempotency_key="k")
        for n in range(10):
            assert run.post("other", f'{{"n": {n}}}').status_code == 200
        assert not searching.done()
        run.stop()
        assert (searching.result().status_code, "stopping" in searching.result().text) == (503, True)
    assert [count(house, table) for table in ("other", "kept", "rollhouse_dead_letters")] == [10, 0, 0]
