"""Confluent's Avro messages: the schema comes from a registry, and the engine decodes the bytes."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from uuid import uuid4

from rollhouse.errors import EngineError
from rollhouse.ingest.batch import Batch
from rollhouse.ingest.formats import avro_reader, avro_schema, schema_ids, tagged_values
from rollhouse.ingest.formats.base import DecodeContext, Format
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.ingest.formats.schema_ids import SchemaId
from rollhouse.ingest.formats.schema_registry import URL_SETTINGS, UnusableSchemaError
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.faults import is_out_of_memory, is_transient

_NOT_CONFLUENT = "the message is not Confluent Avro"
_SYNC = b"rollhouse-avro-1"
_END = uuid4().hex[:8].encode()
"""Put after each message, and read as one more field, it shows whether the schema took exactly the message's bytes."""


class AvroConfluent(Format):
    name = "AvroConfluent"
    kafka_names = ("avroconfluent",)
    kafka_settings = URL_SETTINGS
    is_text = False

    def decode(self, batch: Batch, context: DecodeContext) -> JsonEvents:
        events, registry = JsonEvents.of(batch), context.schema_registry()
        decoded: dict[int, bytes] = {}
        for id, bodies in _bodies_by_schema(events, schema_ids.header_ids(batch, range(len(batch.messages)))).items():
            try:
                schema = avro_schema.rewritten(
                    registry.schemas(id), context.column_types, is_from_connect=context.is_from_connect
                )
            except UnusableSchemaError as error:
                for row in bodies:
                    events.reject(row, *error.args)
                continue
            lines = _read_in_engine(context.engine, schema, bodies)
            if len(lines) < len(bodies):
                others = {row: body for row, body in bodies.items() if row not in lines}
                lines |= _read_in_python(context.engine, schema, others, events)
            for row, line in lines.items():
                if line.startswith(b"{"):
                    decoded[row] = line
                else:
                    events.reject(row, "the message's Avro value is not a record or a map")
        events.keep_decoded(decoded)
        events.rejections.sort(key=lambda each: each.event.message)
        return events


def _bodies_by_schema(events: JsonEvents, header_ids: Mapping[int, bytes]) -> dict[SchemaId, dict[int, bytes]]:
    """Return the Avro bytes of each row under its schema's id, which is in a header or else starts the message."""
    found: dict[bytes, dict[int, bytes]] = defaultdict(dict)
    for row, message in enumerate(events.lines):
        if not message:
            continue
        header = header_ids.get(row)
        start = header or message
        if (size := schema_ids.ID_SIZES.get(start[0])) and len(start) >= size:
            found[start[:size]][row] = message if header else message[size:]
        elif header:
            events.reject(row, _NOT_CONFLUENT, schema_ids.BAD_HEADER)
        else:
            events.reject(row, _NOT_CONFLUENT, schema_ids.NO_ID)
    return {schema_ids.schema_id(id): bodies for id, bodies in found.items()}


def _read_in_engine(
    engine: LocalEngine, schema: avro_schema.Rewritten, bodies: Mapping[int, bytes]
) -> dict[int, bytes]:
    """Return the JSON of the rows that the engine reads to their last byte. One that it fails on leaves none."""
    if not schema.suits_engine:
        return {}
    end = {"type": "fixed", "name": "End", "size": len(_END)}
    fields = [{"name": "value", "type": schema.type}, {"name": "end", "type": end}]
    text = json.dumps({"type": "record", "name": "Message", "fields": fields}, ensure_ascii=False)
    data = _container(text.encode(errors="replace"), [body + _END for body in bodies.values()])
    try:
        with engine.file(data) as path:
            lines = tagged_values.as_json_lines(engine, f"file({path}, Avro)")
    except EngineError as error:
        # A broken length makes the reader ask for absurd amounts of memory.
        if is_transient(error) and not is_out_of_memory(error):
            raise
        return {}
    before, after = b'{"value":', b',"end":"%s"}' % _END
    value = slice(len(before), -len(after))
    return {row: line[value] for row, line in zip(bodies, lines, strict=True) if line.endswith(after)}


def _read_in_python(
    engine: LocalEngine, schema: avro_schema.Rewritten, bodies: Mapping[int, bytes], events: JsonEvents
) -> dict[int, bytes]:
    """Return the JSON of each row that fits `schema`, and reject the others."""
    lines = {}
    for row, body in bodies.items():
        try:
            lines[row] = avro_reader.as_tagged_json(schema.type, body) + b"\n"
        except avro_reader.MisfitError as error:
            events.reject(row, "the message does not fit its Avro schema", str(error))
        except UnusableSchemaError as error:
            events.reject(row, *error.args)
    return dict(zip(lines, tagged_values.untagged_lines(engine, b"".join(lines.values())), strict=True))


def _container(schema: bytes, records: Sequence[bytes]) -> bytes:
    """Return an Avro file with a block for each record, so that a short one cannot run into the next."""
    header = b"Obj\x01\x02" + _sized(b"avro.schema") + _sized(schema) + b"\x00"
    return _SYNC.join([header, *(b"\x02" + _sized(record) for record in records), b""])


def _sized(data: bytes) -> bytes:
    """Return `data` after its length, which Avro writes as a zigzag varint."""
    number, prefix = len(data) << 1, bytearray()
    while number > 0x7F:
        prefix.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*prefix, number]) + data
