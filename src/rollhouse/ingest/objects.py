"""Rows that a Python program holds: dicts, a DataFrame or an Arrow table."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeAlias

import pyarrow as pa
from pydantic_core import to_json

from rollhouse.errors import InputError
from rollhouse.ingest import tabular
from rollhouse.ingest.batch import Batch, Layout, report_of
from rollhouse.ingest.writer import Writer
from rollhouse.reports import LoadReport
from rollhouse.sql.text import Name

_ROWS = 100_000

Parcel: TypeAlias = list[bytes] | pa.RecordBatch
"""Rows in a form that can be sent to the process that owns the warehouse."""


def parcels(rows: Any) -> Iterator[Parcel]:
    if "pandas" in sys.modules and isinstance(rows, sys.modules["pandas"].DataFrame):
        rows = _from_pandas(rows)
    if hasattr(rows, "__arrow_c_stream__"):
        for batch in pa.RecordBatchReader.from_stream(rows):
            yield from (batch.slice(start, _ROWS) for start in range(0, batch.num_rows, _ROWS))
    elif isinstance(rows, Iterable) and not isinstance(rows, str | bytes):
        events = iter([rows] if isinstance(rows, Mapping) else rows)
        while lines := [_as_json(event) for event in islice(events, _ROWS)]:
            yield lines
    else:
        raise InputError(f"insert takes dicts, a DataFrame or an Arrow table, not {type(rows).__name__}")


def insert(writer: Writer, table: Name, parcel: Parcel, first_row: int) -> LoadReport:
    is_arrow = not isinstance(parcel, list)
    lines = (
        [line for each in tabular.as_json_lines(writer.engine.local, [parcel]) for line in each] if is_arrow else parcel
    )
    batch = Batch(table, lines, lambda event: f"insert, row {first_row + event.message}", Layout(binary=is_arrow))
    return report_of(batch, writer.write(batch))


def _as_json(value: object) -> bytes:
    try:
        return to_json(value, inf_nan_mode="strings", fallback=_plain)
    except ValueError:
        return ascii(value).encode()  # Not JSON, so it is kept as a dead letter.


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__name__ == "NAType":
        return None
    if type(value).__name__ in ("datetime64", "float32", "float16"):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _from_pandas(frame: Any) -> pa.Table:
    """A column of Python objects may mix types, which Arrow cannot hold, so its values go as text."""

    def as_text(value: object) -> bytes:
        if isinstance(value, str | bytes):
            return value.encode(errors="replace") if isinstance(value, str) else value
        return _as_json(value).strip(b'"')

    if any(frame.index.names):
        frame = frame.reset_index(drop=set(frame.index.names) <= set(frame.columns))
    arrays = [
        pa.array(column.map(as_text, na_action="ignore") if column.dtype == object else column, from_pandas=True)
        for _, column in frame.items()
    ]
    return pa.table(arrays, names=[str(name) for name in frame.columns])
