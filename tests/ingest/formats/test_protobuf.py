"""Messages are made by Google's library and by Confluent's serializer, from classes that the product does not use."""

import json
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial

import pytest
from confluent_kafka import schema_registry as confluent
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, json_format, message_factory
from mock_registry import register, running_registry
from support import count, kafka_engine, produce, wait_for, write_files, write_project

import rollhouse
from rollhouse.ingest.field_matching import names_like
from rollhouse.ingest.formats import protobuf_schema, protobuf_texts
from rollhouse.ingest.formats.base import DecodeContext
from rollhouse.ingest.formats.protobuf_columns import places
from rollhouse.ingest.formats.protobuf_json import as_json_lines
from rollhouse.sql.types import Type

COMMON = 'syntax = "proto3"; package shop; message Buyer { string name = 1; optional uint32 tier = 2; }'
ORDER = """syntax = "proto3";
package shop;
import "shop/common.proto";
import "google/protobuf/duration.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
message Refund { uint32 id = 1; }
message Order {
  enum State { NEW = 0; PAID = 1; }
  message Item { string sku = 1; optional uint32 qty = 2; State state = 3; }
  uint32 id = 1;
  google.protobuf.Timestamp at = 2;
  State state = 3;
  uint64 big = 4;
  bytes raw = 5;
  oneof payment { string card = 6; sint32 coins = 7; }
  map<string, int64> counts = 8;
  repeated Item items = 9;
  Buyer buyer = 10;
  google.protobuf.Int32Value rating = 11;
  int32 plain = 12;
  optional int32 maybe = 13;
  double amount = 14;
  float ratio = 15;
  repeated sint64 steps = 16;
  google.protobuf.Struct extra = 17;
  google.protobuf.Duration took = 18;
  bool gift = 19;
  map<int32, Buyer> by_seat = 20;
  Order parent = 21;
  string note = 22;
  map<string, State> states = 23;
  google.protobuf.ListValue list = 24;
}"""
OLD = """syntax = "proto2";
message Old {
  enum Kind { A = 1; B = 2; }
  required int32 id = 1;
  optional int32 size = 2 [default = 10];
  optional Kind kind = 3 [default = B];
  optional string text = 4;
  repeated group Part = 5 { optional int32 n = 6; }
}"""
FILES = {"format_schemas/shop/order.proto": ORDER, "format_schemas/shop/common.proto": COMMON, "schema/old.proto": OLD}
SCHEMA = ", kafka_schema = 'shop/order.proto:Order'"
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
AT = "2026-03-01T12:00:00Z"


@pytest.fixture(scope="module")
def types(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("protos"), FILES)
    options = "-Iformat_schemas", "-Ischema", "--include_imports", "-oout", "shop/order.proto", "old.proto"
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], cwd=folder, check=True)
    found = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString((folder / "out").read_bytes()).file)
    return found | {"Item": found["shop.Order"].Item}


@pytest.fixture
def order(types):
    return lambda **fields: json_format.ParseDict({"at": AT, **fields}, types["shop.Order"]()).SerializeToString()


def table(name, columns, format="ProtobufSingle", more=SCHEMA, topic=None):
    return f"""CREATE TABLE {name}_queue ({columns}) {kafka_engine(topic or name, format, more).replace("readers", name)};
    CREATE MATERIALIZED VIEW {name} ENGINE = MergeTree ORDER BY tuple() AS SELECT *, _offset AS o FROM {name}_queue;"""


def send(broker, **topics):
    for topic, messages in topics.items():
        broker.create_topic(topic, 1)
        produce(broker, topic, messages)


def stored(house, name, total, columns="* EXCEPT o"):
    wait_for(lambda: count(house, name), total, 30)
    return house.sql(f"SELECT {columns} FROM {name} ORDER BY o").rows


def assert_letters(house, source, expected):
    """`expected` has the payload of each dead letter, and some words of its reason."""
    found = [(each.payload, each.reason) for each in house.dead_letters(source=f"{source}_queue")]
    assert sorted(payload for payload, _ in found) == sorted(expected)
    assert [(payload, reason) for payload, reason in found if expected[payload] not in reason] == []


def with_length(message):
    size = len(message)
    return bytes([size] if size < 128 else [size & 127 | 128, size >> 7]) + message


def test_values(serve, broker, tmp_path, order, types):
    columns = """id UInt8, at DateTime64(9, 'UTC'), state Enum8('NEW' = 7, 'PAID' = 0, 'LOST' = 5), big UInt64, raw String,
    card Nullable(String), coins Nullable(Int32), counts Map(String, Int64), items Nested(sku String, qty UInt8, state UInt8),
    buyer Tuple(name String, tier Nullable(UInt8)), rating Nullable(Int32), plain Int32 DEFAULT 9, maybe Int32 DEFAULT 9,
    amount Decimal(9, 2), ratio Float64, steps Array(Int64), extra String, took String, gift Bool,
    by_seat Map(Int32, Tuple(name String)), note String"""
    flat = """id UInt32, at_seconds Int64, buyer_name String, `buyer.tier` Nullable(UInt8), items_sku Array(String),
    parent_parent_id UInt32, payment UInt8, state UInt8, rating Tuple(value Int32), counts Nested(key String, value Int64)"""
    text = 'a "b" \\ \n\x00 é 😀'
    full = order(
        id=1, at="2026-03-01T12:00:00.000000250Z", state="PAID", big=2**64 - 1, raw="/wAK", coins=0, counts={"a": -(2**63)},
        items=[{"sku": "pen", "qty": 2, "state": "PAID"}, {}], buyer={"name": "Ann", "tier": 0}, rating=0, plain=-1,
        maybe=0, amount=1.005, ratio=0.1, steps=[-1, 0, 1], extra={"a": [1.5, None, {"b": "c"}, True]}, took="-0.250s",
        gift=True, by_seat={"-4": {"name": "Bo"}}, parent={"parent": {"id": 8}}, note=text,
    )  # fmt: skip
    # A later part of a message replaces a scalar, a oneof's field and a map's entry.
    twice = order(id=9, coins=5, counts={"a": 1}) + order(id=3, card="", counts={"a": 2}, ratio="-Infinity")
    good = [full, order(id=2), twice, order(id=4) + b"\xf8\x07\x01"]
    far = types["shop.Order"](at={"seconds": 2**40}).SerializeToString()
    bad = {
        order(id=300): "300",
        order(state=5): "State has no value 5",
        order(items=[{"qty": 256}]): "256",
        far: "out of range",
        order() + b"\x08\x81\x80\x80\x80\x10": "shop.Order.id has a number that is out of",
        order() + b"\x0a\x01x": "shop.Order.id was written as another type",
        order() + b"\x52\x02\x08\x01": "shop.Buyer.name was written as another type",
        order() + b"\xb2\x01\x01\xff": "shop.Order.note is not UTF-8",
        b"\xf8\x07\x01": "none of its fields",
        full[:-3]: "not a whole shop.Order",
        b'{"id": 1}': "does not fit",
        b"": "at",
    }
    old = types["Old"]
    olds = [old(id=1), old(id=2, size=0, kind="A", text="", part=[{"n": 4}])]
    bad_olds = {b"\x10\x01": "required field Old.id", b"\x08\x01\x18\x07": "Kind has no value 7"}
    send(
        broker,
        events=[good[0], *bad, None, *good[1:]],
        flat=[full, b"", None, twice],
        old=[*bad_olds, *(each.SerializeToString() for each in olds)],
    )
    write_files(tmp_path, FILES)
    old_columns = "id UInt8, size UInt8, kind Enum8('A', 'B'), text String DEFAULT '-', part Array(Tuple(n UInt8))"
    sql = table("events", columns) + table("old", old_columns, more=", format_schema = 'old:Old'")
    run, house = serve(
        sql + table("flat", flat, more=SCHEMA + ", input_format_protobuf_oneof_presence = 1"), broker=broker
    )

    def zeros(id, card=None, counts=None, ratio=0):
        return id, 0, "NEW", 0, "", card, None, counts or {}, [], [], [], "", None, None, 0, 9, 0, ratio, [], "", "", False, "{}", ""  # fmt: skip

    select = f"""id, toUnixTimestamp64Nano(at) - {NOON.timestamp():.0f}000000000, state, big, hex(raw), card, coins, counts,
    items.sku, items.qty, items.state, buyer.name, buyer.tier, rating, plain, maybe, amount, ratio, steps, extra, took, gift,
    toString(by_seat), note"""
    assert stored(house, "events", 4, select) == [
        (
            1, 250, "PAID", 2**64 - 1, "FF000A", None, 0, {"a": -(2**63)}, ["pen", ""], [2, 0], [1, 0], "Ann", 0, 0, -1, 0,
            Decimal("1.01"), 0.1, [-1, 0, 1], '{"a":[1.5,null,{"b":"c"},true]}', "-0.250s", True, "{-4:('Bo')}", text,
        ),
        zeros(2),
        zeros(3, "", {"a": 2}, float("-inf")),
        zeros(4),
    ]  # fmt: skip
    assert_letters(house, "events", bad)
    wait_for(lambda: "unknown to Order: number 127" in run.log, True, 10)
    assert stored(house, "flat", 3, "* EXCEPT (o, rating), rating.value") == [
        (1, NOON.timestamp(), "Ann", 0, ["pen", ""], 8, 7, 1, ["a"], [-(2**63)], 0),
        (0, 0, "", None, [], 0, 0, 0, [], [], 0),
        (3, NOON.timestamp(), "", None, [], 0, 6, 0, ["a"], [2], 0),
    ]
    assert stored(house, "old", 2, "id, size, kind, text, part.n") == [(1, 10, "B", "-", []), (2, 0, "A", "", [4])]
    assert_letters(house, "old", bad_olds)


TEXT, NUMBER, ENUM = Type("String"), Type("UInt8"), Type("Enum8", (), (1, 0), ("NEW", "PAID"))
STATES = {"states": {"a": "PAID", "value": 7}}


@pytest.mark.parametrize(
    ("columns", "sent", "expected"),
    [
        ([("items", TEXT)], {"items": [{"state": 5}]}, {"items": [{"sku": "", "state": 5}]}),
        ([("list", TEXT)], {"list": [1, None]}, {"list": [1, None]}),
        ([("list", Type("Array", (NUMBER,)))], {"list": [1, None]}, {"list": [1, None]}),
        ([("items_qty", TEXT)], {"items": [{}]}, {"items.qty": [None]}),
        ([("state", Type("Dynamic"))], {"state": 5}, {"state": 5}),
        ([("state", Type("Variant", (ENUM, TEXT)))], {"state": 5}, "State does not name"),
        ([("states_a", NUMBER)], STATES, {"states": {"a": 1, "value": 7}}),
        ([("states.value", TEXT)], STATES, {"states": {"a": "PAID", "value": 7}}),
        # The Enum would read PAID's number as NEW.
        ([("state", ENUM), ("state", NUMBER)], {"state": "PAID"}, {"state": "PAID"}),
        # These are the events under `records = "items"`.
        ([("state", NUMBER)], {"items": [{"state": "PAID"}]}, {"items": [{"sku": "", "state": 1}]}),
        ([("at", TEXT)], {"at": {"nanos": -1}}, "a Timestamp is out of range"),
        ([("took", TEXT)], {"took": {"seconds": 1, "nanos": -1}}, "a Duration is out of range"),
    ],
)
def test_a_value_is_written_for_all_the_columns_that_take_it(types, columns, sent, expected):
    """`columns` has the field that each column wants, and its type."""

    def column_types(fields):
        paths = ((names_like(name, fields) or name.split("."), type) for name, type in columns)
        return {tuple(path): type for path, type in paths if path[0] in fields}

    Order = types["shop.Order"]
    message = json_format.ParseDict(sent, Order()) if "list" in sent else Order(**sent)
    context = DecodeContext(None, column_types, None, wanted_fields=[name for name, _ in columns])
    bodies = protobuf_texts.of([message.SerializeToString()])
    lines, faults = as_json_lines(
        Order.DESCRIPTOR, bodies, partial(places, context=context, with_oneofs=False), with_oneofs=False
    )
    if isinstance(expected, str):
        assert expected in faults[0]
    else:
        event = json.loads(lines[0].as_py())
        assert (faults, {name: event.get(name) for name in expected}) == ({}, expected)


def test_a_position_in_a_text_may_be_counted_with_or_without_maps():
    text = 'syntax = "proto3"; message Outer { map<string, string> m = 1; message A {} message B {} }'
    file = protobuf_schema.registered_file((("", text),))
    for is_text, expected in {True: [["A"], ["A", "B"], ["B"]], False: [[], ["A"], ["B"]]}.items():
        found = [protobuf_schema.types_at(file, [0, n], is_text=is_text) for n in range(3)]
        assert [[each.name for each in types] for types in found] == expected


def test_lengths_and_frames_with_a_file_that_is_then_corrected(serve, broker, tmp_path, order, monkeypatch):
    one, two, three, large = order(id=1), order(id=2, note="x" * 200), order(id=3), order(id=300)
    bad = {
        with_length(large): "300",
        with_length(one) + with_length(two)[:-1]: "not length-delimited",
        with_length(one) + with_length(b"\x08"): "not a whole",
        three: "ProtobufSingle",
    }
    frame, wide = b"\0\0\0\0\7\2\2", order() + b"\x08\x80\x80\x80\x80\x10"
    bad_frames = {b"\0\0\0\0\7\0\x08\x01": "another Protobuf type", b"\0\0\0": "frame is broken", wide: "out of"}
    send(
        broker,
        several=[with_length(one), b"".join(map(with_length, [two, large, three])), *[*bad][1:]],
        framed=[frame + one, *bad_frames, two, frame + three],
        skipping=[b"\3\0glue" + one],
    )
    produce(broker, "framed", [other := order(id=4)], headers=[("__value_schema_id", b"\0\0\0\0\7\0")])
    bad_frames[other] = "another Protobuf type"
    write_files(tmp_path, FILES)
    sql = """CREATE TABLE several_queue (id UInt8) ENGINE = Kafka('b', 'several', 'g', 'Protobuf', '', 'shop/order:shop.Order');
    CREATE MATERIALIZED VIEW several ENGINE = MergeTree ORDER BY id AS SELECT *, (_offset, id) AS o FROM several_queue;"""
    sql += table("framed", "id UInt64") + table(
        "skipping", "id UInt8", more=f"{SCHEMA}, kafka_schema_registry_skip_bytes = 6"
    )
    run, house = serve(sql, broker=broker)
    assert stored(house, "several", 3) == stored(house, "framed", 3) == [(1,), (2,), (3,)]
    assert stored(house, "skipping", 1) == [(1,)]
    assert_letters(house, "several", bad)
    wait_for(lambda: len([*house.dead_letters(source="framed_queue")]), len(bad_frames))
    assert_letters(house, "framed", bad_frames)
    assert "no effect" not in run.log

    (tmp_path / "format_schemas/shop/order.proto").write_text(ORDER.replace("  uint32 id", "  uint64 id"))
    assert house.retry_dead_letters().stored == 1
    assert_letters(house, "several", bad)
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)  # On a server, this process reads the log.
    house.replay("framed_queue")
    assert stored(house, "framed", 4) == [(1,), (2**32,), (2,), (3,)]


def test_confluents_serializer_and_schemas_as_text(serve, broker, types):
    def serialized(message, **config):
        client = confluent.SchemaRegistryClient({"url": registry.url})
        config |= {"subject.name.strategy": confluent.topic_subject_name_strategy}
        context = SerializationContext("events", MessageField.VALUE, [])
        return ProtobufSerializer(type(message), client, config)(message, context), context.headers

    def framed(schema, body, **more):
        return b"\0" + register(registry, "text", schema, **{"schemaType": "PROTOBUF"} | more)["id"].to_bytes(4) + body

    Order, in_header = types["shop.Order"], {"schema.id.serializer": confluent.header_schema_id_serializer}
    broker.create_topic("events", 1)
    with running_registry() as registry:
        for value, headers in [
            serialized(Order(id=1, buyer={"name": "Ann"}, at=NOON)),
            serialized(types["shop.Refund"](id=2)),
            serialized(types["Item"](sku="pen")),
            serialized(Order(id=4, buyer={"name": "Bo"}), **in_header),
            serialized(types["shop.Refund"](), **in_header),
        ]:
            produce(broker, "events", [value], headers=headers)
        register(registry, "common", COMMON, schemaType="PROTOBUF")
        text = """syntax = "proto3"; import "shop/common.proto"; import "google/type/date.proto";
        import "confluent/meta.proto"; import "confluent/type/decimal.proto";
        message Later {
          shop.Buyer buyer = 1; google.type.Date day = 2; string id = 4;
          confluent.type.Decimal amount = 3 [(confluent.field_meta) = { params: [{ key: "scale", value: "2" }] }];
        }"""
        body = b"\0\x0a\x04\x0a\x02Cy\x12\x07\x08\xea\x0f\x10\x03\x18\x01\x1a\x06\x0a\x02\xfb\x2e\x18\x02\x22\x016"
        later = framed(text, body, references=[{"name": "shop/common.proto", "subject": "common", "version": 1}])
        bad = {
            later[:6] + b"\x1a\x0a\x18" + b"\xff" * 8 + b"\x7f": "Decimal.scale has a number that is out of",
            later[:5] + b"\2\6": "no message at [3]",
            framed("message {", b"\0"): "schema is not valid",
            framed('"long"', b"\0", schemaType="AVRO"): "written with Avro, not with Protobuf",
            b"\0\0\0\1\0\0": "has no Protobuf schema",
            b"\x08\x01": "no schema id",
        }
        produce(broker, "events", [*bad, later])
        registry.failures += [503]
        columns = "id UInt8, buyer_name String, sku String, at Nullable(DateTime('UTC')), day Nullable(Date), amount Decimal(9, 2)"
        _, house = serve(
            table("events", columns, "ProtobufConfluent", f", schema_registry_url = '{registry.url}'"), broker=broker
        )
        assert stored(house, "events", 6) == [
            (1, "Ann", "", NOON, None, 0),
            (2, "", "", None, None, 0),
            (0, "", "pen", None, None, 0),
            (4, "Bo", "", None, None, 0),
            (0, "", "", None, None, 0),
            (6, "Cy", "", None, date(2026, 3, 1), Decimal("-12.34")),
        ]
        assert house.retry_dead_letters().rejected == len(bad)
        assert_letters(house, "events", bad)


def test_check_finds_the_file_and_the_line(tmp_path):
    cases = {
        "order:Item": None,
        "nowhere:Order": ("schema/main.sql", "nowhere.proto is neither"),
        "old:New": ("schema/main.sql", "has no message New; it has Old, Old.Part"),
        "old.proto": ("schema/main.sql", "name a file and a message"),
        "uses:Uses": ("broken.proto:3", '"strin" is not defined'),
        "lacks:Lacks": ("schema/lacks.proto:2", '"gone.proto" was not found'),
    }
    files = {
        "order.proto": ORDER,
        "broken.proto": 'syntax = "proto3";\nmessage Broken {\n  strin name = 1;\n}',
        "uses.proto": 'syntax = "proto3"; import "broken.proto"; message Uses {}',
        "schema/lacks.proto": 'syntax = "proto3";\nimport "gone.proto";\nmessage Lacks {}',
    }
    sql = "\n".join(table(f"t{n}", "id UInt8", more=f", kafka_schema = '{each}'") for n, each in enumerate(cases))
    with rollhouse.open(write_files(write_project(tmp_path, sql), FILES | files)) as house:
        found = [(f"{each.file}:{each.line}", each.message) for each in house.check()]
    expected = [*filter(None, cases.values()), ("uses.proto:1", "had errors")]
    assert len(found) == len(expected), found
    for place, words in expected:
        assert any(at.startswith(place) and words in message for at, message in found), found
