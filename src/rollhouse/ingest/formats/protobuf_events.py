"""Turning a batch of Kafka messages into events: finding the Protobuf messages in it, and the type of each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import pyarrow as pa
from google.protobuf.descriptor import Descriptor

from rollhouse.errors import SchemaError, WarehouseError
from rollhouse.ingest.batch import MAX_EVENT_BYTES, TOMBSTONE, Batch, Event, Rejection
from rollhouse.ingest.formats import protobuf_columns, protobuf_schema, protobuf_texts, schema_ids
from rollhouse.ingest.formats.base import DecodeContext
from rollhouse.ingest.formats.events import TOO_LARGE
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.ingest.formats.lines import Lines
from rollhouse.ingest.formats.protobuf_frames import Frame, delimited, frame_of
from rollhouse.ingest.formats.protobuf_json import MISFIT, as_json_lines
from rollhouse.ingest.formats.protobuf_settings import Framing, ProtobufSettings
from rollhouse.ingest.formats.schema_registry import UnusableSchemaError

_NOT_CONFLUENT = "the message is not Confluent Protobuf"


@dataclass
class _Bodies:
    """Protobuf messages of one type, and for each the number of the Kafka message that it is in."""

    data: list[bytes] = field(default_factory=list)
    messages: list[int] = field(default_factory=list)


class _Originals(dict[tuple[int, bytes], Event]):
    """A line for which nothing else is stored came from a whole Kafka message."""

    def __init__(self, messages: Sequence[bytes]) -> None:
        self._messages = messages

    def get(self, key: tuple[int, bytes], default: Any = None) -> Any:
        return super().get(key) or Event(key[0], self._messages[key[0]])


class Decoding:
    """One batch. A Kafka message of which any part is broken is one dead letter, and gives no event."""

    def __init__(self, batch: Batch, context: DecodeContext, settings: ProtobufSettings) -> None:
        self._batch, self._context, self._settings = batch, context, settings
        self._faults: dict[int, tuple[str, ...]] = {}
        self._parts: dict[int, list[bytes]] = {}
        """For each Kafka message with several Protobuf messages, each of these as if it had been sent alone."""

    def events(self) -> JsonEvents:
        batch, with_oneofs = self._batch, self._settings.with_oneofs
        groups = self._by_frame() if self._settings.framing is not Framing.LENGTHS else {None: self._delimited()}
        written, numbers = [protobuf_texts.of([])], []
        for frame, bodies in groups.items():
            if not bodies.data:
                continue
            try:
                type = self._type(frame)
            except UnusableSchemaError as error:
                self._faults |= dict.fromkeys(bodies.messages, error.args)
                continue
            places = protobuf_columns.places(type, self._context, with_oneofs=with_oneofs)
            lines, faults = as_json_lines(type, bodies.data, places, with_oneofs=with_oneofs)
            self._faults |= {bodies.messages[row]: (MISFIT, why) for row, why in faults.items()}
            written.append(lines)
            numbers += bodies.messages
        texts = pa.concat_arrays(written)
        if self._faults or len(groups) > 1:
            order = numpy.argsort(messages := numpy.array(numbers, "int64"), kind="stable")
            order = order[~numpy.isin(messages[order], list(self._faults))]
            texts, numbers = texts.take(order), messages[order].tolist()
        rejections = [Rejection(Event(n, batch.messages[n]), *fault) for n, fault in sorted(self._faults.items())]
        events = JsonEvents(batch.layout, Lines(protobuf_texts.concatenated(texts)), numbers)
        events.rejections, events.originals = [*batch.rejections, *rejections], self._originals(events)
        return events

    def _originals(self, events: JsonEvents) -> _Originals:
        found, parts = _Originals(self._batch.messages), {n: iter(each) for n, each in self._parts.items()}
        for n, line in zip(events.messages, events.lines, strict=True) if parts else ():
            if n in parts:
                found[n, line] = Event(n, next(parts[n]))
        return found

    def _values(self) -> Iterator[tuple[int, bytes]]:
        """Yield each Kafka message, less the bytes to skip. An empty one counts: all its fields have their defaults."""
        skipped = self._settings.skipped_bytes
        for n, message in enumerate(self._batch.messages):
            if message is TOMBSTONE:
                continue
            if skipped <= len(message) <= MAX_EVENT_BYTES:
                yield n, message[skipped:] if skipped else message
            else:
                self._faults[n] = (
                    (MISFIT, "it ends within the bytes to skip") if len(message) < skipped else (TOO_LARGE,)
                )

    def _delimited(self) -> _Bodies:
        found = _Bodies()
        for n, value in self._values():
            if value and value[0] == len(value) - 1 < 0x80:
                found.data.append(value[1:])
                found.messages.append(n)
            elif (spans := delimited(value)) is None:
                hint = "if no length comes before each message, set kafka_format = 'ProtobufSingle'"
                self._faults[n] = "the message is not length-delimited Protobuf", hint
            else:
                found.data += [value[start:end] for _, start, end in spans]
                found.messages += [n] * len(spans)
                if len(spans) > 1:
                    skipped = self._batch.messages[n][: self._settings.skipped_bytes]
                    self._parts[n] = [skipped + value[length:end] for length, _, end in spans]
        return found

    def _by_frame(self) -> dict[Frame | None, _Bodies]:
        headers = schema_ids.header_ids(self._batch)
        groups: dict[Frame | None, _Bodies] = defaultdict(_Bodies)
        start, last = b"", _Bodies()  # Most messages have the frame of the one before.
        for n, value in self._values():
            header = headers.get(n)
            first = header or value
            if not (header or (value and value[0] in schema_ids.ID_SIZES)):
                group = groups[None]
            elif start and first.startswith(start):
                group = last
            elif found := frame_of(first):
                group = last = groups[found[0]]
                start = first[: found[1]]
            else:
                self._faults[n] = _NOT_CONFLUENT, schema_ids.BAD_HEADER if header else "its frame is broken"
                continue
            group.data.append(value[len(start) :] if group is last and not header else value)
            group.messages.append(n)
        return groups

    def _type(self, frame: Frame | None) -> Descriptor:
        """Return the type of the messages with `frame`, or raise UnusableSchemaError."""
        settings = self._settings
        if frame and settings.uses_registry:
            file = protobuf_schema.registered_file(self._context.schema_registry().named_schemas(frame.id, "PROTOBUF"))
            if isinstance(file, UnusableSchemaError):
                raise UnusableSchemaError(*file.args)
            if type := protobuf_schema.type_at(file, frame.indexes):
                return type
            raise UnusableSchemaError(MISFIT, f"schema {frame.id} has no message at {list(frame.indexes)}")
        if not frame and settings.uses_registry and not settings.schema:
            raise UnusableSchemaError(_NOT_CONFLUENT, schema_ids.NO_ID)
        if not settings.schema:
            raise UnusableSchemaError("the table no longer names a Protobuf schema")
        try:
            type = protobuf_schema.declared_type(settings.schema, settings.declared)
        except (SchemaError, ValueError) as error:
            raise WarehouseError(f"cannot read the Protobuf schema of {self._batch.source}: {error}") from None
        if frame and not protobuf_schema.may_be_at(type, frame.indexes):
            detail = f"its frame names the message at {list(frame.indexes)} of its file, which is not {type.full_name}"
            raise UnusableSchemaError("the message has another Protobuf type than the table", detail)
        return type
