"""How a connector writes a value, and the SQL that rewrites it as the JSON that a column reads."""

import base64
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from rollhouse.ingest.formats import connect
from rollhouse.ingest.formats.tagged_values import SECONDS
from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type

FAULT = "\0"
"""JSON never holds this character. Here it starts the name of a fault, in the place of a value."""
AMBIGUOUS, UNREADABLE, UNAVAILABLE = "ambiguous", "unreadable", "unavailable"

_PLACEHOLDER = "__debezium_unavailable_value"
PLACEHOLDERS = [
    json.dumps(each, separators=(",", ":"))
    for each in (
        _PLACEHOLDER,
        base64.b64encode(_PLACEHOLDER.encode()).decode(),
        [_PLACEHOLDER],
        list(_PLACEHOLDER.encode()),
        ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"],
        {_PLACEHOLDER: _PLACEHOLDER},
        f'{{"{_PLACEHOLDER}":"{_PLACEHOLDER}"}}',
    )
]
"""What stands for a value that PostgreSQL has not logged: as text, bytes, arrays of each sort, and an hstore."""

_DIGITS = {"millis": 3, "micros": 6, "nanos": 9}
_DAYS = range(SECONDS.start // 86400, SECONDS.stop // 86400)
_NUMBER, _TEXT = "toInt64OrZero(raw)", "JSONExtractString(raw)"
_IS_STRING, _IS_NUMBER = """startsWith(raw, '"')""", "match(raw, '^-?[0-9]')"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)$"


class Encoding(NamedTuple):
    name: str = "plain"
    scale: int = 0
    is_array: bool = False


def by_schema(field: Mapping[str, Any], column: Type) -> Encoding:
    """Return the encoding of a field in Kafka Connect's schema. A column of numbers takes a time's own number."""
    if field["type"] == "array":
        return by_schema(field["items"], column)._replace(is_array=True)
    name, is_number = field.get("name", ""), _leaf(column).is_number
    if name in connect.TIMES:
        return Encoding() if is_number else Encoding(connect.TIMES[name])
    if name == connect.DECIMAL:
        return Encoding("decimal", int(field["parameters"]["scale"]))
    if name == connect.VARIABLE_DECIMAL:
        return Encoding("variable decimal")
    if name.startswith("io.debezium.time.Iso"):
        return Encoding("local text")
    if field["type"] == "bytes":
        return Encoding("bits" if is_number and name == "io.debezium.data.Bits" else "bytes")
    return Encoding()


def without_schema(setting: str | None, column: Type, *, is_decoded: bool) -> Encoding:
    """Return the encoding by the column's entry in `encodings`, or by its type. Avro's values are decoded already."""
    leaf = _leaf(column)
    is_time_of_day = leaf.name.startswith("Time")
    if is_decoded or setting == "plain":
        found = Encoding("variable decimal" if leaf.is_number or (is_decoded and leaf.name == "String") else "plain")
    elif setting and setting.startswith("decimal"):
        found = Encoding("decimal", int(setting[len("decimal(") : -1]))
    elif setting and setting.endswith("seconds"):
        found = Encoding(f"{'time' if is_time_of_day else 'local-timestamp'}-{setting.removesuffix('econds')}")
    elif setting:
        found = Encoding("date" if setting == "days" else setting)
    elif leaf.name in ("Date", "Date32"):
        found = Encoding("days or a timestamp")
    else:
        found = Encoding(
            "time in any unit" if leaf.is_time or is_time_of_day else "number or base64" if leaf.is_number else "plain"
        )
    return found._replace(is_array=column.bare.name == "Array")


def advice(column: Type) -> str:
    """Return the entries of `encodings` that an ambiguous value for `column` may need."""
    leaf = _leaf(column)
    if leaf.is_number:
        return f'"decimal({leaf.scale})" with the scale that the database has, or "plain" if it is not base64'
    return '"milliseconds", "microseconds" or "nanoseconds"'


def decoded(names: Collection[str]) -> str:
    """Return SQL for the JSON of the value `raw`, given its `encoding`, which is one of `names`, and its `scale`."""
    choices = (f"encoding = {literal(name)}, {_DECODERS[name]}" for name in sorted(names) if name in _DECODERS)
    return f"multiIf({', '.join(['raw = ' + literal('null') + ', raw', *choices])}, raw)"


def _leaf(column: Type) -> Type:
    return _leaf(column.bare.inner[0]) if column.bare.name == "Array" else column.bare


def _fault(name: str) -> str:
    return literal(FAULT + name)


def _time(text: str, allowed: range) -> str:
    """Return SQL for a time's JSON. The connector writes infinity as a number far out of range."""
    first, last = max(allowed.start, 1 - (1 << 63)), min(allowed.stop, (1 << 63) - 1) - 1
    is_allowed = f"toInt64OrNull(raw) IS NOT NULL AND {_NUMBER} BETWEEN {first} AND {last}"
    return f"""multiIf(NOT {_IS_NUMBER}, raw, {is_allowed}, concat('"', {text}, '"'), {_fault(UNREADABLE)})"""


def _timestamp(digits: int) -> str:
    text = f"toString(reinterpret({_NUMBER}, 'DateTime64({digits}, \\'UTC\\')'))"
    return _time(text, range(SECONDS.start * 10**digits, SECONDS.stop * 10**digits))


def _time_of_day(digits: int) -> str:
    """It may be 24:00:00 in PostgreSQL, and negative or far longer in MySQL."""
    unit, size = 10**digits, f"abs({_NUMBER})"
    parts = (
        f"intDiv({size}, {3600 * unit}), intDiv({size}, {60 * unit}) % 60, intDiv({size}, {unit}) % 60, {size} % {unit}"
    )
    text = f"if({_NUMBER} < 0, '-', '') || printf('%02d:%02d:%02d.%0{digits}d', {parts})"
    return _time(text, range(-1000 * 3600 * unit, 1000 * 3600 * unit))


def _decimal(value: str, scale: str) -> str:
    """Return SQL for the number whose digits are `value`: JSON for an integer, or for its bytes in base64."""
    data = f"tryBase64Decode(JSONExtractString({value}))"
    padding = (
        "repeat(if(reinterpretAsInt8(left(data, 1)) < 0, char(255), char(0)), greatest(0, 32 - toInt64(length(data))))"
    )
    from_bytes = f"if(length(data) BETWEEN 1 AND 32, toString(reinterpretAsInt256(reverse(data) || {padding})), '')"
    digits = f"""if(startsWith({value}, '"'), arrayMap(data -> {from_bytes}, [{data}])[1], {value})"""
    zeros = f"greatest(0, {scale} + 1 - toInt64(length(digits)) + startsWith(digits, '-'))"
    whole = f"repeat('0', {zeros}) || replaceOne(digits, '-', '')"
    pointed = f"concat(if(startsWith(digits, '-'), '-', ''), left({whole}, -{scale}), '.', right({whole}, {scale}))"
    number = (
        f"multiIf(NOT match(digits, '^-?[0-9]+$') OR abs({scale}) > 1000, {_fault(UNREADABLE)}, "
        f"{scale} > 0, {pointed}, {scale} = 0 OR digits = '0', digits, digits || repeat('0', greatest(0, -{scale})))"
    )
    return f"arrayMap(digits -> {number}, [{digits}])[1]"


_DATE = _time(f"left(toString(reinterpret({_NUMBER} * 86400, 'DateTime64(0, \\'UTC\\')')), 10)", _DAYS)
_VARIABLE = _decimal(
    "if(JSONType(raw, 'scale') IN ('Int64', 'UInt64'), JSONExtractRaw(raw, 'value'), '')",
    "JSONExtractInt(raw, 'scale')",
)
_IS_BASE64 = f"match({_TEXT}, {literal(_BASE64)})"
_DECODERS = {
    "date": _DATE,
    **{f"local-timestamp-{unit}": _timestamp(digits) for unit, digits in _DIGITS.items()},
    **{f"time-{unit}": _time_of_day(digits) for unit, digits in _DIGITS.items()},
    "local text": """replaceOne(raw, 'Z"', '"')""",
    "decimal": f"multiIf({_IS_STRING}, {_decimal('raw', 'scale')}, startsWith(raw, '{{'), {_VARIABLE}, raw)",
    "variable decimal": f"""if(startsWith(raw, '{{"scale":'), {_VARIABLE}, raw)""",
    "bytes": f"""if(raw = '""' OR {_IS_BASE64}, toJSONString(tryBase64Decode({_TEXT})), {_fault(UNREADABLE)})""",
    "bits": f"toString(reinterpretAsUInt256(tryBase64Decode({_TEXT})))",
    # Without a schema. As a timestamp, a small number would be in the first minutes of 1970.
    "days or a timestamp": f"if(abs(toFloat64OrZero(raw)) > {_DAYS.stop}, {_fault(AMBIGUOUS)}, {_DATE})",
    "time in any unit": f"if({_IS_NUMBER}, {_fault(AMBIGUOUS)}, raw)",
    "number or base64": f"multiIf(startsWith(raw, '{{'), {_VARIABLE}, NOT {_IS_STRING} OR raw = '\"Infinity\"', raw, "
    f"{_IS_BASE64}, {_fault(AMBIGUOUS)}, raw)",
}
