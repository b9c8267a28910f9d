"""Write a dataset's answer as JSON, CSV or Arrow."""

import csv
import io
import json
import math
from datetime import date
from decimal import Decimal
from typing import Any

from rollhouse.errors import InputError
from rollhouse.result import Answer

MEDIA_TYPES = {
    "json": "application/json",
    "csv": "text/csv",
    "arrow": "application/vnd.apache.arrow.stream",
}
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def render(answer: Answer, format: str) -> bytes:
    if answer.totals is not None and format != "json":
        raise InputError(f"{format} has no place for totals; ask for JSON, or for the measures alone")
    return {"json": _as_json, "csv": _as_csv, "arrow": _as_arrow}[format](answer)


def text_of(value: Any) -> str:
    """Return a value as JSON would have it, but without quotes. NULL becomes the empty string."""
    plain = _plain(value)
    return "" if plain is None else plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    """Convert a value for JSON. Decimals become strings, so that no digit is lost."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value.isoformat() if isinstance(value, date) else f"{value:f}" if isinstance(value, Decimal) else str(value)


def _as_json(answer: Answer) -> bytes:
    document = {
        "columns": answer.columns,
        "rows": [dict(zip(answer.columns, map(_plain, row), strict=True)) for row in answer.rows],
        "read": [{"table": each.table, "from": _plain(each.from_), "to": _plain(each.to)} for each in answer.read],
        "truncated": answer.truncated,
    }
    explained = {"explain": vars(answer.explanation)} if answer.explanation else {}
    document |= {} if answer.totals is None else {"totals": _plain(answer.totals)}
    return json.dumps(document | explained, ensure_ascii=False).encode(errors="replace")


def _as_csv(answer: Answer) -> bytes:
    """Put an apostrophe before text that a spreadsheet would run. A byte order mark tells Excel that it is UTF-8."""

    def cell(value: Any) -> str:
        is_formula = isinstance(value, str) and (value.startswith(_FORMULA) or value.lstrip().startswith(_FORMULA))
        return "'" * is_formula + text_of(value)

    text = io.StringIO()
    csv.writer(text).writerows([answer.columns, *(map(cell, row) for row in answer.rows)])
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", errors="replace")


def _as_arrow(answer: Answer) -> bytes:
    import pyarrow as pa

    table, sink = answer.to_arrow(), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue()
