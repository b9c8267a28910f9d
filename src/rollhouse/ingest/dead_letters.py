"""Writing, listing and purging dead letters. They go through the stage, so they are committed with their batch."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rollhouse.ingest.batch import BATCH_BYTES, Batch, Rejection
from rollhouse.ingest.convert.row_sql import VIRTUAL
from rollhouse.reports import DeadLetter, DeadLetterGroup
from rollhouse.sql.engine import Engine
from rollhouse.sql.places import CHANGE_PREFIX
from rollhouse.sql.quoting import Name, literal
from rollhouse.targets.stage import Stage
from rollhouse.targets.target import Target

_PAGE = 20_000


@dataclass(frozen=True)
class Filter:
    """Which dead letters a command is about."""

    source: Name | None = None
    reason: str | None = None
    """Text that the reason contains, in any letter case."""
    after: int = 0
    """Only those with a greater id."""
    until: int | None = None
    """Only those with this id or a smaller one."""
    cause: str | None = None
    text: str | None = None
    """Text in the cause, or in the reason, origin or bytes of a letter whose source is `searchable`."""
    searchable: frozenset[Name] | None = None
    """None means all."""

    @property
    def sql(self) -> str:
        conditions = [f"id > {self.after:d}"]
        if self.source:
            conditions.append(f"source = {literal(str(self.source))}")
        else:  # Those of a replay count once its tables are swapped in.
            conditions.append(f"NOT startsWith(source, '{CHANGE_PREFIX}')")
        if self.reason:
            conditions.append(f"positionCaseInsensitiveUTF8(reason, {literal(self.reason)}) > 0")
        if self.until is not None:
            conditions.append(f"id <= {self.until:d}")
        if self.cause is not None:
            conditions.append(f"cause = {literal(self.cause)}")
        if self.text:
            cause, *rest = (
                f"positionCaseInsensitiveUTF8({column}, {literal(self.text)}) > 0"
                for column in ("cause", "reason", "origin", "payload")
            )
            sources = literal(sorted(map(str, self.searchable or ())))
            allowed = "1" if self.searchable is None else f"has(CAST({sources}, 'Array(String)'), source)"
            conditions.append(f"({cause} OR {allowed} AND ({' OR '.join(rest)}))")
        return " AND ".join(conditions)


def add_to_stage(engine: Engine, stage: Stage, batch: Batch, rejections: Sequence[Rejection]) -> None:
    """Stage a dead letter for each rejection, and retire those that the batch retries. The caller holds the fence."""
    if batch.retries:
        _insert(engine, stage, "id UInt64, retried UInt8", [(id, 1) for id in batch.retries])
    if not rejections:
        return
    first = max(engine.value(f"SELECT max(id) FROM {engine.places.dead_letter_log.sql}") + 1, time.time_ns() // 1000)
    layout = batch.layout.text
    rows = [
        (
            id,
            str(batch.table),
            *map(_printable, (batch.origin(each.event), each.cause, each.reason)),
            each.event.data.decode(errors="surrogateescape"),
            (each.event.layout.text if each.event.layout else layout) if each.event.data or batch.layout.binary else "",
            _virtual(batch, each),
        )
        for id, each in enumerate(rejections, first)
    ]
    texts = ("source", "origin", "cause", "reason", "payload", "layout", "virtual")
    _insert(engine, stage, ", ".join(["id UInt64", *(f"{name} String" for name in texts)]), rows)


def groups(engine: Engine, chosen: Filter) -> list[DeadLetterGroup]:
    """Count the dead letters by source and cause, the most frequent first."""
    query = (
        "SELECT source, cause, count() AS count, max(time) AS latest, argMin(origin || ': ' || reason, id) AS example "
        f"FROM {engine.places.dead_letters.sql} WHERE {chosen.sql} "
        "GROUP BY source, cause ORDER BY count DESC, source, cause"
    )
    return [DeadLetterGroup(**row) for row in _read(engine, query)]


def page(engine: Engine, chosen: Filter) -> list[DeadLetter]:
    """Return the oldest of the chosen dead letters, as many as fit in a batch."""
    return [
        DeadLetter(**row) for row in read_page(engine, "id, time, source, origin, cause, reason, payload", chosen.sql)
    ]


def newest(engine: Engine, chosen: Filter, limit: int, offset: int, most_bytes: int) -> list[DeadLetter]:
    """Return a page of the chosen dead letters, newest first, with no more than `most_bytes` of each payload."""
    view = engine.places.dead_letters.sql
    ids = f"SELECT id FROM {view} WHERE {chosen.sql} ORDER BY id DESC LIMIT {limit:d} OFFSET {offset:d}"
    columns = f"id, time, source, origin, cause, reason, substring(payload, 1, {most_bytes:d}) AS payload"
    return [
        DeadLetter(**row) for row in _read(engine, f"SELECT {columns} FROM {view} WHERE id IN ({ids}) ORDER BY id DESC")
    ]


def count(engine: Engine, chosen: Filter) -> tuple[int, int]:
    """Return the number of the chosen dead letters, and their greatest id."""
    [[number, last]] = engine.rows(f"SELECT count(), max(id) FROM {engine.places.dead_letters.sql} WHERE {chosen.sql}")
    return int(number), int(last)


def purge(target: Target, chosen: Filter) -> int:
    """Delete the chosen dead letters, and return their number."""
    engine, log = target.engine, target.places.dead_letter_log
    with target.dead_letter_lock:
        number, last = count(engine, chosen)
        # The merge removes the payloads of dead letters that were retried.
        engine.execute(
            f"OPTIMIZE TABLE {log.sql} FINAL; ALTER TABLE {log.sql} DELETE "
            f"WHERE NOT retried AND id <= {last} AND {chosen.sql} SETTINGS mutations_sync = 1"
        )
    return number


def read_page(engine: Engine, columns: str, where: str) -> list[dict[str, Any]]:
    """Return `columns` of the oldest dead letters that meet `where`, as many as fit in a batch."""
    view = engine.places.dead_letters
    last = engine.value(
        "SELECT max(id) FROM (SELECT id, sum(size) OVER (ORDER BY id) - size AS before FROM "
        f"(SELECT id, length(payload) AS size FROM {view.sql} WHERE {where} ORDER BY id LIMIT {_PAGE})) "
        f"WHERE before < {BATCH_BYTES}"
    )
    return _read(engine, f"SELECT {columns} FROM {view.sql} WHERE {where} AND id <= {last} ORDER BY id")


def _read(engine: Engine, query: str) -> list[dict[str, Any]]:
    data = engine.output(query, "ArrowStream", {}, {"output_format_arrow_string_as_string": 0})
    return [
        {
            name: value.decode() if isinstance(value, bytes) and name != "payload" else value
            for name, value in row.items()
        }
        for row in (pa.ipc.open_stream(data).read_all().to_pylist() if data else [])
    ]


def _insert(engine: Engine, stage: Stage, structure: str, rows: Sequence[tuple[object, ...]]) -> None:
    # A payload need not be UTF-8. The engine's JSON reader keeps such bytes as they are.
    data = json.dumps(rows, ensure_ascii=False)[1:-1].encode(errors="surrogateescape")
    with engine.local.file(data) as path:
        columns = ", ".join(column.split()[0] for column in structure.split(", "))
        stage.insert(
            engine.places.dead_letter_log,
            columns,
            f"SELECT * FROM file({path}, JSONCompactEachRow, {literal(structure)})",
            is_local=True,
        )


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _virtual(batch: Batch, rejection: Rejection) -> str:
    """Return the message's Kafka virtual columns as JSON. Bytes become Latin-1, which has a character for each."""
    if batch.virtual is None or not rejection.event.data:
        return ""
    values = {name: batch.virtual(name, [rejection.event.message])[0] for name in VIRTUAL}
    return json.dumps(values, default=lambda data: data.decode("latin-1"))
