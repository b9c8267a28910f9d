"""Run a client's query for a person: its first rows as text, and which tables answered."""

import json
import time
from contextlib import closing
from dataclasses import dataclass, replace

from rollhouse.errors import InputError
from rollhouse.query.client_sql.statements import ClientSql, Options
from rollhouse.query.selects import Selects

_MOST_ROWS, _MOST_BYTES = 1000, 8 << 20
_FORMAT = "JSONCompactStringsEachRowWithNamesAndTypes"


@dataclass(frozen=True)
class Preview:
    columns: list[str]
    types: list[str]
    rows: list[list[str]]
    truncated: bool
    seconds: float
    rollups: list[str]
    """The tables that answered in place of those which the query names."""
    explanation: str


def preview(client_sql: ClientSql, selects: Selects, text: str, database: str) -> Preview:
    """Raises EngineError for a statement that fails, or does more than read."""
    started = time.perf_counter()
    if not (query := client_sql.query(text, Options())):
        raise InputError("that exists already, and only queries run here")
    reading = replace(query.reading, format=_FORMAT)
    reading = replace(reading, settings={**reading.settings, "output_format_decimal_trailing_zeros": 1})
    data, has_ended = b"", False
    with closing(selects.start(reading, use_rollups=query.use_rollups, explain=True)) as output:
        while not has_ended and len(data) < _MOST_BYTES and data.count(b"\n") <= _MOST_ROWS + 2:
            data += (piece := output.read())
            has_ended = not piece
    lines = data.split(b"\n")[:-1]
    columns, types, *rows = [json.loads(line.decode(errors="replace")) for line in lines[: _MOST_ROWS + 2]] or [[], []]
    return Preview(
        columns,
        types,
        rows,
        truncated=not has_ended or len(lines) > _MOST_ROWS + 2,
        seconds=time.perf_counter() - started,
        rollups=sorted(name.short(database) for name in output.rewriting.tables),
        explanation="\n".join(output.rewriting.explained(database))
        if query.use_rollups or query.is_for_writers
        else "use_rollups is off",
    )
