"""Turning a batch of Kafka messages into events: finding the Protobuf messages in it, and the type of each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy
import pyarrow as pa
from google.protobuf.descriptor import Descriptor

from rollhouse.errors import SchemaError, WarehouseError
from rollhouse.ingest.batch import MAX_EVENT_BYTES, TOMBSTONE, Batch, Event, Rejection
from rollhouse.ingest.formats import protobuf_columns, protobuf_schema, schema_ids
from rollhouse.ingest.formats import protobuf_frames as frames
from rollhouse.ingest.formats import protobuf_texts as texts
from rollhouse.ingest.formats.base import DecodeContext
from rollhouse.ingest.formats.events import TOO_LARGE
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.ingest.formats.lines import Lines
from rollhouse.ingest.formats.protobuf_frames import Frame
from rollhouse.ingest.formats.protobuf_json import MISFIT, as_json_lines
from rollhouse.ingest.formats.protobuf_settings import Framing, ProtobufSettings
from rollhouse.ingest.formats.protobuf_texts import Numbers
from rollhouse.ingest.formats.schema_registry import UnusableSchemaError

_NOT_CONFLUENT = "the message is not Confluent Protobuf"


class _Bodies(NamedTuple):
    """Protobuf messages, and for each the number of the Kafka message that it is in."""

    data: pa.Array
    messages: Numbers

    def at(self, positions: Numbers, skipped: int = 0) -> "_Bodies":
        """Return those at the ascending `positions`, less their first bytes."""
        data = self.data if len(positions) == len(self.data) else self.data.take(positions)
        return _Bodies(frames.after(data, skipped), self.messages[positions])

    def where(self, condition: Numbers, skipped: int = 0) -> "_Bodies":
        return self.at(numpy.flatnonzero(condition), skipped)


def _together(parts: Sequence[_Bodies]) -> _Bodies:
    data, messages = zip(*parts, _Bodies(texts.of([]), numpy.arange(0)), strict=True)
    return _Bodies(pa.concat_arrays(data), numpy.concatenate(messages))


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
        batch, values = self._batch, self._values()
        groups: dict[Frame | None, list[_Bodies]] = defaultdict(list)
        for frame, bodies in (
            self._delimited(values) if self._settings.framing is Framing.LENGTHS else self._framed(values)
        ):
            groups[frame] += [bodies] if len(bodies.data) else []
        lines, messages = _together([self._lines(frame, _together(parts)) for frame, parts in groups.items() if parts])
        if self._faults or (numpy.diff(messages) < 0).any():
            order = numpy.argsort(messages, kind="stable")
            order = order[~numpy.isin(messages[order], list(self._faults))]
            lines, messages = lines.take(order), messages[order]
        is_whole = numpy.array_equal(messages, numpy.arange(len(messages)))
        numbers = range(len(messages)) if is_whole else messages.tolist()
        rejections = [Rejection(Event(n, batch.messages[n]), *fault) for n, fault in sorted(self._faults.items())]
        events = JsonEvents(batch.layout, Lines(texts.concatenated(lines)), numbers)
        events.rejections, events.originals = [*batch.rejections, *rejections], self._originals(events)
        return events

    def _lines(self, frame: Frame | None, bodies: _Bodies) -> _Bodies:
        """Return the JSON line of each of `bodies`. That of a rejected message is of no use."""
        try:
            type, with_oneofs = self._type(frame), self._settings.with_oneofs
        except UnusableSchemaError as error:
            self._reject(bodies.messages, *error.args)
            return _together([])
        places = partial(protobuf_columns.places, context=self._context, with_oneofs=with_oneofs)
        lines, faults = as_json_lines(type, bodies.data, places, with_oneofs=with_oneofs)
        self._faults |= {int(bodies.messages[row]): (MISFIT, why) for row, why in faults.items()}
        return _Bodies(lines, bodies.messages)

    def _reject(self, messages: Numbers, *fault: str) -> None:
        self._faults |= dict.fromkeys(messages.tolist(), fault)

    def _originals(self, events: JsonEvents) -> _Originals:
        found, parts = _Originals(self._batch.messages), {n: iter(each) for n, each in self._parts.items()}
        for n, line in zip(events.messages, events.lines, strict=True) if parts else ():
            if n in parts:
                found[n, line] = Event(n, next(parts[n]))
        return found

    def _values(self) -> _Bodies:
        """Return the Kafka messages, less the bytes to skip. An empty one counts: its fields have their defaults."""
        sent, skipped = self._batch.messages, self._settings.skipped_bytes
        values = _Bodies(texts.of(list(sent)), numpy.arange(len(sent)))
        sizes, is_event = frames.sizes(values.data), numpy.ones(len(sent), "bool")
        is_event[[n for n in numpy.flatnonzero(sizes == 0).tolist() if sent[n] is TOMBSTONE]] = False
        is_short, is_long = is_event & (sizes < skipped), sizes > MAX_EVENT_BYTES
        self._reject(values.messages[is_short], MISFIT, "it ends within the bytes to skip")
        self._reject(values.messages[is_long], TOO_LARGE)
        return values.where(is_event & ~is_short & ~is_long, skipped)

    def _delimited(self, values: _Bodies) -> Iterator[tuple[Frame | None, _Bodies]]:
        length_sizes = frames.length_sizes(values.data)
        yield from ((None, values.where(length_sizes == size, size)) for size in (1, 2))
        others, data, messages = values.where(length_sizes == 0), [], []
        for n, value in zip(others.messages.tolist(), others.data.to_pylist(), strict=True):
            if (spans := frames.delimited(value)) is None:
                hint = "if no length comes before each message, set kafka_format = 'ProtobufSingle'"
                self._faults[n] = "the message is not length-delimited Protobuf", hint
                continue
            data += [value[start:end] for _, start, end in spans]
            messages += [n] * len(spans)
            skipped = self._batch.messages[n][: self._settings.skipped_bytes]
            self._parts[n] = [skipped + value[length:end] for length, _, end in spans]
        yield None, _Bodies(texts.of(data), numpy.array(messages, "int64"))

    def _framed(self, values: _Bodies) -> Iterator[tuple[Frame | None, _Bodies]]:
        """Yield the messages by their frame, which is at their start, in a header, or missing."""
        has_frame = frames.have_frames(values.data)
        framed, bare = values.where(has_frame), values.where(~has_frame)
        for frame, size, positions in frames.by_frame(framed.data):
            if frame:
                yield frame, framed.at(positions, size)
            else:
                self._reject(framed.messages[positions], _NOT_CONFLUENT, "its frame is broken")
        headers = schema_ids.header_ids(self._batch, bare.messages.tolist())
        has_header = numpy.isin(bare.messages, list(headers))
        with_header = bare.where(has_header)
        for frame, _, positions in frames.by_frame(texts.of(list(headers.values()))):
            if frame:
                yield frame, with_header.at(positions)
            else:
                self._reject(with_header.messages[positions], _NOT_CONFLUENT, schema_ids.BAD_HEADER)
        yield None, bare.where(~has_header)

    def _type(self, frame: Frame | None) -> Descriptor:
        """Return the type of the messages with `frame`, or raise UnusableSchemaError."""
        settings = self._settings
        if frame and settings.uses_registry:
            schemas = self._context.schema_registry().named_schemas(frame.id, "PROTOBUF")
            file = protobuf_schema.registered_file(schemas)
            if isinstance(file, UnusableSchemaError):
                raise UnusableSchemaError(*file.args)
            types = protobuf_schema.types_at(file, frame.indexes, is_text=protobuf_schema.is_text(schemas[-1][1]))
            if len(types) == 1:
                return types[0]
            if types:
                detail = f"in schema {frame.id}, {list(frame.indexes)} is {' or '.join(each.name for each in types)}"
                raise UnusableSchemaError("the message's frame may mean two Protobuf types", detail)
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
