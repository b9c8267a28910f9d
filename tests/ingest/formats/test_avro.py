import io
import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import fastavro
import pytest
from confluent_kafka import schema_registry as confluent
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from mock_registry import register, running_registry
from support import count, kafka_engine, produce, wait_for
from versions import needs_clickhouse

from rollhouse.errors import WarehouseError
from rollhouse.ingest.formats.schema_registry import SchemaRegistry, UnusableSchemaError


def record(**fields):
    return {"type": "record", "name": "Bet", "fields": [{"name": k, "type": v} for k, v in fields.items()]}


AT = {"type": "long", "logicalType": "timestamp-millis"}
MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 3}
SCHEMAS = {
    1: record(betId="int", at=AT, amount=MONEY),
    2: record(
        note=["null", "string"],
        betId="long",
        at=AT,
        amount="double",
        tags={"type": "array", "items": "string"},
    ),
    3: record(
        ref={"type": "fixed", "name": "Ref", "size": 16, "logicalType": "uuid"},
        raw="Ref",
        at={"type": "long", "logicalType": "local-timestamp-millis"},
        millis={"type": "int", "logicalType": "time-millis"},
        pair=record(n=AT, text=AT) | {"name": "Pair"},
        trip=record(start=AT) | {"name": "Trip"},
        clock={"type": "long", "logicalType": "time-micros"},
        tags=["null", {"type": "array", "items": "string"}],
    ),
}
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def message(schema, **values):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, SCHEMAS[schema], {"at": NOON, **values})
    return b"\0" + schema.to_bytes(4) + body.getvalue()


@pytest.fixture
def registry():
    with running_registry() as server:
        for schema in SCHEMAS.values():
            register(server, "bets", schema)
        yield server


@needs_clickhouse("25.12", "Time64")
def test_logical_types_reach_their_columns(serve, broker, registry):
    url = f", format_avro_schema_registry_url = '{registry.url}'"
    sql = f"""CREATE TABLE q (ref UUID, raw FixedString(16), at DateTime64(3, 'Asia/Tokyo'), millis UInt32, clock Time64(3),
    pair Tuple(n Int64, text String), trip_start Int64,
    tags Array(String) DEFAULT ['none']) {kafka_engine(format="AvroConfluent", more=url)};
    CREATE MATERIALIZED VIEW t ENGINE = MergeTree ORDER BY at AS SELECT * FROM q"""
    id = UUID("80a1b2c3-d4e5-4f60-8172-839400000000")
    values = {
        "ref": id.bytes,
        "raw": id.bytes,
        "millis": 1500,
        "clock": 42_300_250_000,
        "pair": {"n": 5, "text": 5},
        "trip": {"start": 6},
        "tags": None,
    }
    far = message(3, at=2**60, **values)
    broker.create_topic("events", 1)
    produce(broker, "events", [far, message(3, at=int(NOON.timestamp() * 1000), **values)])
    _, house = serve(sql, broker=broker)
    stored = "SELECT ref, lower(hex(raw)), toString(at), millis, toString(clock), pair.n, pair.text, tags FROM t"
    wait_for(
        lambda: house.sql(stored).rows,
        [(id, id.hex, "2026-03-01 12:00:00.000", 1500, "11:45:00.250", 5, "1970-01-01T00:00:00.005Z", ["none"])],
        20,
    )
    assert house.sql("SELECT trip_start FROM t").rows == [(6,)]
    assert [letter.payload for letter in house.dead_letters()] == [far]


def test_a_string_that_looks_like_a_number_stays_a_string(serve, broker, registry):
    url = f", format_avro_schema_registry_url = '{registry.url}'"
    sql = f"""CREATE TABLE q (bet_id Dynamic, note Variant(String, Int64)) {kafka_engine(format="AvroConfluent", more=url)};
    CREATE MATERIALIZED VIEW t ENGINE = MergeTree ORDER BY tuple() AS SELECT * FROM q"""
    broker.create_topic("events", 1)
    produce(broker, "events", [message(2, betId=7, amount=1, note="7", tags=[])])
    _, house = serve(sql, broker=broker)
    wait_for(lambda: count(house, "t"), 1)
    assert house.sql("SELECT dynamicType(bet_id), toString(variantType(note)) FROM t").rows == [("Int64", "String")]


def test_an_evolving_schema_through_a_registry_outage(serve, broker, registry):
    registry.failures += [404, 503]
    url = f", format_avro_schema_registry_url = '{registry.url}'"
    sql = f"""CREATE TABLE q (bet_id UInt8, at DateTime, amount Decimal(20, 2), note String DEFAULT '-', tags Array(String))
    {kafka_engine(format="AvroConfluent", more=url)};
    CREATE MATERIALIZED VIEW t ENGINE = MergeTree ORDER BY bet_id AS SELECT *, _offset AS o FROM q"""
    broken = [
        message(1, betId=300, amount=Decimal(1)),
        message(2, betId=9, amount=1, note="cut off", tags=[])[:-12],
        b"\0\0\0\0\x63abc",
        b'{"betId": 9}',
    ]
    good = [
        message(1, betId=1, amount=Decimal("12345678901234567.125")),
        message(2, betId=2, amount=1.005, note="hi\n", tags=["a"]),
        message(2, betId=3, amount=2, note=None, tags=[]),
    ]
    broker.create_topic("events", 1)
    produce(broker, "events", [*good[:2], *broken, None, good[2]])
    run, house = serve(sql, broker=broker)
    wait_for(lambda: count(house, "t"), 3)
    assert house.sql("SELECT * FROM t ORDER BY bet_id").rows == [
        (1, NOON, Decimal("12345678901234567.13"), "-", [], 0),
        (2, NOON, Decimal("1.01"), "hi\n", ["a"], 1),
        (3, NOON, 2, "-", [], 7),
    ]
    assert house.retry_dead_letters().rejected == 4
    assert [letter.payload for letter in house.dead_letters()] == broken
    assert "schema registry" in run.log
    assert "hunter2" not in run.log


HEADER = "__value_schema_id"


def bets_table(registry):
    url = f", format_avro_schema_registry_url = '{registry.url}'"
    return f"""CREATE TABLE q (bet_id UInt8, stake Tuple(amount Decimal(20, 3)), parent Tuple(at Int64))
    {kafka_engine(format="AvroConfluent", more=url)};
    CREATE MATERIALIZED VIEW t ENGINE = MergeTree ORDER BY bet_id AS
    SELECT bet_id, stake.amount AS amount, parent.at AS parent_at FROM q"""


def serialized(registry, schema, value, *, in_header=False, references=()):
    """The value and the headers that Confluent's serializer makes. It registers the schema."""
    config = {
        "schema.id.serializer": confluent.header_schema_id_serializer
        if in_header
        else confluent.prefix_schema_id_serializer,
        "subject.name.strategy": confluent.topic_subject_name_strategy,
    }
    schema = confluent.Schema(json.dumps(schema), "AVRO", [confluent.SchemaReference(**each) for each in references])
    context = SerializationContext("events", MessageField.VALUE, [("trace", b"1")])
    with confluent.SchemaRegistryClient({"url": registry.url}) as client:
        return AvroSerializer(client, schema, conf=config)(value, context), context.headers


def reference(name, registered):
    return {"name": name, "subject": registered["subject"], "version": registered["version"]}


def prefixed(registered, body):
    return b"\0" + registered["id"].to_bytes(4) + body


def send(broker, messages):
    broker.create_topic("events", 1)
    for value, headers in messages:
        produce(broker, "events", [value], headers=headers)


def test_schemas_that_the_registry_accepts(serve, broker, registry):
    register(registry, "shop/money", record(amount="string") | {"name": "shop.Money"})
    money = register(registry, "shop/money", record(amount=MONEY) | {"name": "shop.Money"}, deleted=True)
    to_money = reference("shop.Money", money)
    prize = record(won="Money") | {"name": "Prize", "namespace": "shop"}
    both = [reference("shop.Prize", register(registry, "prize", prize, references=[to_money])), to_money]
    stake = {"amount": Decimal("1.125")}
    shared = record(betId="int", prize="shop.Prize", stake="shop.Money", fee="shop.Money")
    value = {"prize": {"won": stake}, "stake": stake, "fee": stake}
    chain = record(betId="int", at=AT, parent=["null", "Bet"])
    parent = {"betId": 0, "at": 5, "parent": {"betId": 0, "at": 6, "parent": None}}
    refund = record(why="string", betId="long") | {"name": "Refund"}
    of_references = [reference("Refund", register(registry, "refund", refund)), to_money]
    loose = record(betId="int", note=["null", "string"], n="long") | {"name": "my-bet", "namespace": "my-shop.v1"}
    for field, default in zip(loose["fields"], ["0", "", None], strict=True):
        field["default"] = default
    dashed = record(**{"bet-id": "int"})
    messages = [
        serialized(registry, shared, {"betId": 1, **value}, references=both),
        serialized(registry, shared, {"betId": 2, **value}, references=both, in_header=True),
        serialized(registry, chain, {"betId": 3, "at": 4, "parent": parent}),
        serialized(registry, [dashed, refund], {"why": "rain", "betId": 4}, in_header=True),
        (prefixed(register(registry, "union", ["shop.Money", "Refund"], references=of_references), b"\2\0\x0a"), []),
        (prefixed(register(registry, "loose", loose), b"\x0c\0\0"), []),
        serialized(registry, dashed, {"bet-id": 7}),
    ]
    send(broker, messages)
    _, house = serve(bets_table(registry), broker=broker)
    wait_for(lambda: count(house, "t") + len([*house.dead_letters()]), 7)
    assert [letter.reason for letter in house.dead_letters()] == []
    assert house.sql("SELECT * FROM t ORDER BY bet_id").rows == [
        (1, stake["amount"], 0),
        (2, stake["amount"], 0),
        (3, 0, 5),
        *((id, 0, 0) for id in range(4, 8)),
    ]


def test_an_id_that_cannot_be_used_is_a_dead_letter_and_blocks_nothing(serve, broker, registry):
    bet = record(betId="int")
    good, _ = serialized(registry, bet, {"betId": 1})
    _, in_header = serialized(registry, record(betId="long"), {"betId": 1}, in_header=True)
    gone = [{"name": "Gone", "subject": "gone", "version": 3}]
    rules = {"encodingRules": [{"name": "hide", "type": "ENCRYPT_PAYLOAD", "mode": "WRITEREAD"}]}
    proto = register(registry, "proto", "message Bet { int32 id = 1; }", schemaType="PROTOBUF")
    unknown = "the registry has no Avro schema with the message's id"
    broken = [
        (b"\0\x80\0\0\0\2", [], f"{unknown}: 2147483648"),
        (b"\2", [(HEADER, b"\0\xff\xff\xff\xff")], f"{unknown}: 4294967295"),
        (b"\2", [(HEADER, b"\1" + bytes(16))], f"{unknown}: {UUID(int=0)}"),
        (good, [(HEADER, b"\1short")], f"its header {HEADER} does not hold a schema id"),
        (good, in_header, "the value ends after 1 of its 6 bytes"),
        (prefixed(register(registry, "json", "{}", schemaType="JSON"), b'{"betId":1}'), [], "with JSON Schema, not"),
        (prefixed(proto, b"\0\x08\1"), [], "with Protobuf, not with Avro"),
        (b"\x08\1", [(HEADER, b"\1" + UUID(proto["guid"]).bytes + b"\0")], "with Protobuf, not with Avro"),
        (prefixed(register(registry, "orphan", record(a="Gone"), references=gone), b"\2"), [], "version 3 of gone"),
        (prefixed(register(registry, "secret", bet, ruleSet=rules), b"\2"), [], "has ENCRYPT_PAYLOAD"),
    ]
    send(broker, [*((value, headers) for value, headers, _ in broken), (good, [])])
    _, house = serve(bets_table(registry), broker=broker)
    wait_for(lambda: count(house, "t"), 1)
    for letter, (value, _, reason) in zip(house.dead_letters(), broken, strict=True):
        assert letter.payload == value
        assert reason in letter.reason


def test_ids_in_headers_are_read_live_in_a_retry_and_in_a_replay(serve, broker, registry, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)  # On a server, this process does the replay.
    # The first five bytes of this one would also pass for the id of another schema, which the rest fits.
    lookalike = record(**dict.fromkeys("abcde", "int"), betId="int", f="int")
    value = dict.fromkeys("abcd", 0) | {"e": 3, "betId": 1, "f": 9}
    register(registry, "spare", "int"), register(registry, "spare", "long")
    assert register(registry, "other", record(f="int", betId="int"))["id"] == 6
    first = serialized(registry, lookalike, value, in_header=True)
    assert first[0][:5] == b"\0\0\0\0\6"
    bet = register(registry, "bet", record(betId="int"))
    guid = b"\1" + UUID(bet["guid"]).bytes
    late = serialized(registry, record(betId="long"), {"betId": 6}, in_header=True)
    withheld = registry.schemas.pop()
    others = [
        (b"\4", [*first[1], (HEADER, guid)]),
        (b"\6", [(HEADER, prefixed(bet, b""))]),
        (guid + b"\x08", [("__key_schema_id", b"\1" + bytes(16))]),
        (prefixed(bet, b"\x0a"), [(HEADER, None)]),
        (None, [(HEADER, guid)]),
    ]
    send(broker, [first, late, *others])
    _, house = serve(bets_table(registry), broker=broker)

    def stored():
        return [id for (id,) in house.sql("SELECT bet_id FROM t ORDER BY bet_id").rows]

    wait_for(stored, [1, 2, 3, 4, 5])
    assert house.retry_dead_letters().rejected == 1
    assert [letter.payload for letter in house.dead_letters()] == [late[0]]
    registry.schemas.append(withheld)
    assert house.retry_dead_letters().stored == 1
    assert stored() == [1, 2, 3, 4, 5, 6]
    house.replay("q")
    assert (stored(), [*house.dead_letters()]) == ([1, 2, 3, 4, 5, 6], [])


def test_a_registry_without_guids_is_told_from_one_that_is_down(registry):
    guid, client = UUID(registry.schemas[0]["guid"]), SchemaRegistry(registry.url)
    registry.failures += [404, 404]
    with pytest.raises(WarehouseError, match="not available"):
        client.schemas(guid)
    registry.has_guids = False
    with pytest.raises(UnusableSchemaError):
        client.schemas(guid)
    registry.has_guids, registry.failures = True, [404]
    assert client.schemas(guid) == [json.dumps(SCHEMAS[1])]


def test_references_stay_in_their_context_and_wait_for_the_registry(registry):
    register(registry, "inner", '"int"')
    register(registry, ":.eu:inner", '"long"')
    outer = register(registry, ":.eu:outer", '"Inner"', references=[{"name": "I", "subject": "inner", "version": 1}])
    client = SchemaRegistry(registry.url)
    registry.failures += [503, None]
    with pytest.raises(WarehouseError, match="503"):
        client.schemas(outer["id"])
    assert client.schemas(outer["id"]) == ['"long"', '"Inner"']


@pytest.mark.parametrize("written", ["hunter/2+#?@", "hunter%2F2%2B%23%3F%40"])
def test_a_password_with_a_slash_logs_in_and_is_not_printed(registry, written):
    client = SchemaRegistry(registry.url.replace("hunter2", written))
    with pytest.raises(WarehouseError, match="401") as refused:
        client.schemas(1)
    assert "hunter" not in str(refused.value)
    registry.login = b"me:hunter/2+#?@"
    assert client.schemas(1) == [json.dumps(SCHEMAS[1])]


def test_change_events_as_kafka_connect_writes_them(serve, broker, registry):
    def named(type, name, **more):
        return {"type": type, "connect.name": name, **more}

    def record(name, **fields):
        return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}

    row = record(
        "Value",
        id="long",
        amount=named("bytes", "org.apache.kafka.connect.data.Decimal", logicalType="decimal", precision=12, scale=2),
        rate=[
            "null",
            record("D", scale="int", value="bytes") | {"connect.name": "io.debezium.data.VariableScaleDecimal"},
        ],
        code="string",
        placed=named("int", "io.debezium.time.Date"),
        created=named("long", "io.debezium.time.MicroTimestamp"),
        blob=["null", "bytes"],
    )
    schema = record(
        "Envelope", before=["null", row], after=["null", "Value"], source=record("S", lsn=["null", "long"]), op="string"
    )
    registered = register(registry, "orders-value", schema)

    def change(op, lsn, **values):
        body, images = io.BytesIO(), {"before": None, "after": None, "before" if op == "d" else "after": values}
        fastavro.schemaless_writer(body, schema, {**images, "source": {"lsn": lsn}, "op": op})
        return prefixed(registered, body.getvalue())

    rate = {"scale": 3, "value": (-1234).to_bytes(2, signed=True)}
    whole = {"amount": Decimal("19.90"), "rate": rate, "code": "1234", "placed": 20513, "created": 1772366400_000001}
    nothing = {"amount": Decimal(0), "rate": None, "code": "", "placed": 0, "created": 0, "blob": None}
    toast = change("u", 32, id=1, blob=b"__debezium_unavailable_value", **whole)
    broker.create_topic("events", 1)
    messages = [change("r", 8, id=1, blob=b"\xff\0", **whole), change("c", 16, id=2, blob=None, **whole)]
    produce(broker, "events", [*messages, change("d", 24, id=2, **nothing), None, toast])
    url = f", format_avro_schema_registry_url = '{registry.url}'"
    sql = f"""CREATE TABLE q (id UInt8, amount Decimal(12, 2), rate Decimal(9, 4), code UInt16, placed Date,
    created DateTime64(6, 'Asia/Tokyo'), blob String, _version UInt64, _deleted UInt8) {kafka_engine(format="AvroConfluent", more=url)};
    CREATE MATERIALIZED VIEW t ENGINE = ReplacingMergeTree(_version, _deleted) ORDER BY id AS SELECT * FROM q"""
    _, house = serve(sql, '[sources.q]\nenvelope = "debezium"', broker=broker)
    wait_for(lambda: [letter.payload for letter in house.dead_letters()], [toast], 20)
    stored = house.sql("SELECT id, amount, rate, code, toString(placed), toString(created), hex(blob) FROM t FINAL")
    assert stored.rows == [
        (1, Decimal("19.9"), Decimal("-1.234"), 1234, "2026-03-01", "2026-03-01 12:00:00.000001", "FF00")
    ]
