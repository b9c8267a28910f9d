"""Opening the envelopes of a batch in the engine. Python looks only at the events that it finds fault with."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy
import pyarrow as pa

from rollhouse.errors import EngineError
from rollhouse.ingest.batch import Batch, Event
from rollhouse.ingest.bisection import bisect_failures
from rollhouse.ingest.debezium import faults, queries
from rollhouse.ingest.debezium.fields import Destination, Fields, payload
from rollhouse.ingest.formats.events import IN_ORDER
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.ingest.formats.lines import Lines, as_array
from rollhouse.sql.faults import is_transient
from rollhouse.sql.types import Type
from rollhouse.state.values import Snapshot

_SETTINGS = (
    f"{IN_ORDER}, input_format_column_name_matching_mode = 'match_case', "
    "output_format_json_escape_forward_slashes = 0, output_format_arrow_compression_method = 'none', "
    "output_format_arrow_string_as_string = 0"
)
_TOMBSTONES = (b"null", b'{"schema":null,"payload":null}')
_KEYS_TRIED = 4
"""How many messages are asked for the primary key, as a truncate has no key."""


def column_types(destination: Destination) -> dict[tuple[str, ...], Type]:
    """Return the type of the column that each path in an envelope fills, for a format that needs to know."""
    fields, columns = destination.settings.fields, destination.table.insertable
    return {(image, fields.get(each.name, each.name)): each.type for image in ("before", "after") for each in columns}


def open_all(destination: Destination, batch: Batch, sent: JsonEvents, last: Snapshot) -> tuple[JsonEvents, Snapshot]:
    """Return the rows of the events that were `sent`, and the last snapshot after them. `last` is that before."""
    sent.validate(destination.engine, ())
    sent.rejections = [each for each in sent.rejections if not _is_tombstone(each.event.data)]

    def attempt(rows: Sequence[int]) -> EngineError | None:
        try:
            _run(destination, batch, sent.only(rows), last)
        except EngineError as error:
            if is_transient(error):
                raise
            return error
        return None

    try:
        return _open(destination, batch, sent, last)
    except EngineError as error:
        if is_transient(error):
            raise
    failed = ((rows[0], error) for rows, error in bisect_failures(range(len(sent.lines)), attempt) if error)
    sent.remove_rejected(
        {row: ("the engine cannot parse the event", str(error).partition(": (")[0][:300]) for row, error in failed}
    )
    return _open(destination, batch, sent, last)


def _open(destination: Destination, batch: Batch, sent: JsonEvents, last: Snapshot) -> tuple[JsonEvents, Snapshot]:
    if not sent.lines:
        return sent, last
    found, fields, last = _run(destination, batch, sent, last)
    left_out = set()
    for each in found.filter(found["fault"].to_numpy() != b"").select(["row", "fault"]).to_pylist():
        row, line = each["row"], sent.lines[each["row"]]
        if _is_tombstone(line):
            left_out.add(row)
        elif row not in left_out and (
            fault := faults.explain(each["fault"].decode(errors="replace"), line, fields, batch.source)
        ):
            left_out.add(row)
            sent.reject(row, *fault)
    good = found.filter(~numpy.isin(found["row"].to_numpy(), list(left_out)))
    lines, rows = Lines(b"".join(good["line"].to_numpy())), good["row"].to_numpy()
    has_bytes = any(each.name == "bytes" for each in fields.encodings.values())
    layout = replace(sent.layout, binary=sent.layout.binary or has_bytes)
    messages, originals = as_array(sent.messages)[rows].tolist(), _Originals(sent, lines, rows)
    return JsonEvents(layout, lines, messages, rejections=sent.rejections, originals=originals), last


def _run(destination: Destination, batch: Batch, sent: JsonEvents, last: Snapshot) -> tuple[pa.Table, Fields, Snapshot]:
    """Return the result of `queries.lines`, the fields that it was written for, and the last snapshot."""
    engine, snapshots = destination.engine, {0: last}
    keys = batch.virtual("_key", sent.messages[:_KEYS_TRIED]) if batch.virtual else []
    fields = Fields(destination, sent.layout.format != "JSONEachRow", next(filter(None, map(payload, keys)), {}).keys())
    settings = _SETTINGS + ", allow_simdjson = 0" * sent.layout.binary  # That parser takes only UTF-8.
    with engine.file(Lines.of(sent.lines).data) as path:
        for schema, names, snapshot, row in engine.rows(f"{queries.survey(path)} SETTINGS {settings}"):
            fields.add(schema, names, sent.lines[row])
            snapshots |= {row: Snapshot(*snapshot)} if snapshot[0] else {}
        data = engine.output(f"{queries.lines(path, fields, snapshots)} SETTINGS {settings}", "ArrowStream")
    return pa.ipc.open_stream(data).read_all(), fields, snapshots[max(snapshots)]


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
