"""Opening the envelopes of a batch in the engine. Python looks only at the events that it finds fault with."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy
import pyarrow as pa

from rollhouse.ingest.batch import Batch, Event, excerpt
from rollhouse.ingest.debezium import queries, values
from rollhouse.ingest.debezium.fields import Destination, Fields
from rollhouse.ingest.formats.events import IN_ORDER
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.ingest.formats.lines import Lines, as_array
from rollhouse.project.settings import DELETED, FILE, VERSION
from rollhouse.sql.types import Type
from rollhouse.state.values import Snapshot

_SETTINGS = (
    f"{IN_ORDER}, input_format_column_name_matching_mode = 'match_case', "
    "output_format_json_escape_forward_slashes = 0, output_format_arrow_compression_method = 'none', "
    "output_format_arrow_string_as_string = 0"
)
_TOMBSTONES = (b"null", b'{"schema":null,"payload":null}')
_FULL = "give the table REPLICA IDENTITY FULL in PostgreSQL"


def column_types(destination: Destination) -> dict[tuple[str, ...], Type]:
    """Return the type of the column that each path in an envelope fills, for a format that needs to know."""
    fields, columns = destination.settings.fields, destination.table.insertable
    return {(image, fields.get(each.name, each.name)): each.type for image in ("before", "after") for each in columns}


def open_all(destination: Destination, batch: Batch, sent: JsonEvents, last: Snapshot) -> tuple[JsonEvents, Snapshot]:
    """Return the rows of the events that were `sent`, and the last snapshot after them. `last` is that before."""
    engine, fields = destination.engine, Fields(destination, is_decoded=sent.layout.format != "JSONEachRow")
    sent.validate(engine, ())
    sent.rejections = [each for each in sent.rejections if not _is_tombstone(each.event.data)]
    if not sent.lines:
        return sent, last
    settings = _SETTINGS + ", allow_simdjson = 0" * sent.layout.binary  # That parser takes only UTF-8.
    with engine.file(Lines.of(sent.lines).data) as path:
        snapshots = {0: last}
        for schema, names, snapshot, row in sorted(
            engine.rows(f"{queries.survey(path)} SETTINGS {settings}"), key=lambda each: each[3]
        ):
            fields.add(schema, names, sent.lines[row])
            snapshots |= {row: Snapshot(*snapshot)} if snapshot[0] else {}
        data = engine.output(f"{queries.lines(path, fields, snapshots)} SETTINGS {settings}", "ArrowStream")
    found = pa.ipc.open_stream(data).read_all()
    faults, left_out = _Faults(batch, sent, fields), set()
    for each in found.filter(found["fault"].to_numpy() != b"").select(["row", "fault"]).to_pylist():
        row, (kind, _, subject) = each["row"], each["fault"].decode(errors="replace").partition(" ")
        if _is_tombstone(sent.lines[row]):
            left_out.add(row)
        elif row not in left_out and (fault := faults.explain(row, kind, subject)):
            left_out.add(row)
            sent.reject(row, *fault)
    good = found.filter(~numpy.isin(found["row"].to_numpy(), list(left_out)))
    lines, rows = Lines(b"".join(good["line"].to_numpy())), good["row"].to_numpy()
    has_bytes = any(each.name == "bytes" for each in fields.encodings.values())
    layout = replace(sent.layout, binary=sent.layout.binary or has_bytes)
    messages, originals = as_array(sent.messages)[rows].tolist(), _Originals(sent, lines, rows)
    return JsonEvents(layout, lines, messages, rejections=sent.rejections, originals=originals), snapshots[
        max(snapshots)
    ]


def _is_tombstone(data: bytes) -> bool:
    return len(data) < 100 and b"".join(data.split()) in _TOMBSTONES


class _Originals(dict[tuple[int, bytes], Event]):
    """Finds the envelope that a line came from, once a dead letter needs it."""

    def __init__(self, sent: JsonEvents, lines: Lines, rows: "numpy.typing.NDArray[numpy.int64]") -> None:
        self._sent, self._lines, self._rows = sent, lines, rows

    def get(self, key: tuple[int, bytes], default: Any = None) -> Any:
        return super().get(key) or (self._sent.event(self._by_line[key]) if key in self._by_line else default)

    @cached_property
    def _by_line(self) -> dict[tuple[int, bytes], int]:
        pairs = zip(self._rows.tolist(), self._lines, strict=True)
        return {(self._sent.messages[row], line): row for row, line in pairs}


@dataclass(frozen=True)
class _Faults:
    batch: Batch
    sent: JsonEvents
    fields: Fields

    def explain(self, row: int, kind: str, subject: str) -> tuple[str, str] | None:
        """Return the cause and the detail of a dead letter, or None if the event is good after all."""
        match kind:
            case queries.NO_CHANGE:
                return "the event is not a Debezium change event", "it needs `op`, and a row in `after` or `before`"
            case queries.NO_POSITION:
                return "the event has no log position", "`source` needs PostgreSQL's `lsn`, or MySQL's `file` and `pos`"
            case queries.TRUNCATE:
                return "the table was truncated in its database, and its rows are still here", (
                    f"to delete them from the Replacing table T, run INSERT INTO T SELECT * REPLACE ({subject} AS "
                    f"{VERSION}, 1 AS {DELETED}) FROM T FINAL WHERE T.{VERSION} < {subject}"
                )
            case queries.DOUBTFUL_KEY:
                name = self._unlogged_key(row)
                advice = f"sort by the primary key, or {_FULL}"
                return (f"the deletion lacks {name}, a part of the sorting key", advice) if name else None
        column, payload = self.fields.columns[subject], _payload(self.sent.lines[row])
        if kind == values.UNAVAILABLE:
            return f"{column.name} is an unchanged TOAST value, which the event lacks", f"{_FULL}, and update the row"
        value = excerpt(str((payload.get("after") or payload.get("before") or {}).get(subject)))
        if kind == values.UNREADABLE:
            return f"{column.name} is out of range, or not in its encoding", value
        section = f"[sources.{self.batch.source.short('default')}]"
        advice = f"under {section} in {FILE}, set encodings.{column.name} to {values.advice(column.type)}"
        return f"{column.name} is ambiguous without a schema", f"{value}; {advice}"

    def _unlogged_key(self, row: int) -> str | None:
        """Return a field of the sorting key that a deletion lacks, or has only a filler for."""
        before, keys = _payload(self.sent.lines[row])["before"], self.fields.keys
        primary = _payload(self.batch.virtual("_key", [self.sent.messages[row]])[0]) if self.batch.virtual else {}
        fillers = {name for name, value in before.items() if json.dumps(value) in queries.FILLERS}
        is_whole = bool(before.keys() - fillers - {*keys, *primary})

        def is_logged(name: str) -> bool:
            if name not in fillers or is_whole:
                return name in before
            # Without the message's key, only a number may really be zero.
            is_number = before[name] not in (None, "") and self.fields.columns[name].type.is_number
            return name in primary if primary else is_number

        return next((name for name in keys if not is_logged(name)), None)


def _payload(message: bytes) -> dict[str, Any]:
    """Return a JSON message's object, without any wrapper. Anything else has no members."""
    with suppress(ValueError, AttributeError, TypeError, RecursionError):
        found = json.loads(message.decode(errors="replace"))
        return dict(found["payload"] if isinstance(found.get("payload"), dict) and "op" not in found else found)
    return {}
