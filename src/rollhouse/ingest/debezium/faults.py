"""Saying why a change event is a dead letter, once the engine has found fault with it."""

import json
from typing import Any

from rollhouse.ingest.batch import excerpt
from rollhouse.ingest.debezium import queries, values
from rollhouse.ingest.debezium.fields import Fields, payload
from rollhouse.project.settings import DELETED, FILE, VERSION
from rollhouse.sql.quoting import Name

_FULL = "give the table REPLICA IDENTITY FULL in PostgreSQL"


def explain(fault: str, event: bytes, fields: Fields, source: Name) -> tuple[str, str] | None:
    """Return the cause and the detail for a `fault` from `queries.lines`, or None if the event is good after all."""
    kind, _, subject = fault.partition(" ")
    envelope, settings = payload(event), f"under [sources.{source.short('default')}] in {FILE}"
    row = envelope.get("before" if envelope.get("op") == "d" else "after")
    if kind == queries.TRUNCATE:
        return "the table was truncated in its database, and its rows are still here", (
            f"to delete them from the Replacing table T, run INSERT INTO T SELECT * REPLACE ({subject} AS "
            f"{VERSION}, 1 AS {DELETED}) FROM T FINAL WHERE T.{VERSION} < {subject}"
        )
    if kind == queries.NO_CHANGE or not isinstance(row, dict):
        return "the event is not a Debezium change event", "it needs `op`, and a row in `after` or `before`"
    match kind:
        case queries.NO_POSITION:
            return "the event has no log position", "`source` needs PostgreSQL's `lsn`, or MySQL's `file` and `pos`"
        case queries.NARROW_KEY:
            return f"the sorting key lacks {subject}, a part of the primary key", (
                f"rows would replace each other; add it to the ORDER BY, or {settings}, set primary_key"
            )
        case queries.NO_OLD_ROW:
            return f"the update lacks the old {subject}, a part of the sorting key", (
                f"sort by the primary key, or {_FULL}; or if it never changes, {settings}, list it in primary_key"
            )
        case queries.DOUBTFUL_KEY:
            name = next((name for name in fields.keys if not _is_logged(name, row, envelope["op"], fields)), None)
            advice = f"sort by the primary key, or {_FULL}"
            return (f"the event lacks {name}, a part of the sorting key", advice) if name else None
    column, value = fields.columns[subject], excerpt(str(row.get(subject)))
    if kind == values.UNAVAILABLE:
        return f"{column.name} is an unchanged TOAST value, which the event lacks", f"{_FULL}, and update the row"
    if kind == values.UNREADABLE:
        return f"{column.name} is out of range, or not in its encoding", value
    advice = f"{settings}, set encodings.{column.name} to {values.advice(column.type)}"
    return f"{column.name} is ambiguous without a schema", f"{value}; {advice}"


def _is_logged(name: str, row: dict[str, Any], op: str, fields: Fields) -> bool:
    """Tell whether a key's value is the row's own, and not a filler for one that the database has not logged."""
    fillers = {each for each, value in row.items() if json.dumps(value) in queries.FILLERS}
    if name not in row or name not in fillers or op != "d" or name in fields.message_key:
        return name in row
    if name not in fields.columns or fields.columns[name].type.is_time:
        return False
    has_other_values = bool(row.keys() - fillers - {*fields.keys, *fields.message_key})
    return has_other_values or (row[name] not in (None, "") and name not in fields.beyond_primary_key)
