"""Printing Avro or Arrow rows as JSON lines, including the values that the engine would print wrongly.

Such a value is handed to the engine in a plain form, as the one field of a record. The field's name is a tag that says
what the value means. In the JSON, each of these records is then replaced by the value's proper text, at any depth.
"""

import uuid
from collections.abc import Collection

from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal

AS_JSON = (
    "max_threads = 1, date_time_output_format = 'iso', output_format_json_escape_forward_slashes = 0, "
    "output_format_json_quote_64bit_integers = 0, output_format_json_quote_decimals = 0"
)
_TAG = f"tag{uuid.uuid4().hex[:16]}_"
OPEN, CLOSE = f"{_TAG}open", f"{_TAG}close"
"""The fields of a record that lets an array or a map be null: the value, and an empty record."""
SECONDS = range(-62_135_596_800, 253_402_300_800)
"""The years 1 to 9999. The engine prints any other time as the nearest of these."""

_NUMBER = "toInt64OrZero(raw)"
_DIGITS, _SCALE = (f"extract(raw, '\"{name}\":(-?[0-9]+)')" for name in ("digits", "scale"))


def _time(digits: int, allowed: range, text: str) -> str:
    """Return SQL for the JSON of a time. One that is out of range becomes text that no column reads as a time."""
    moment = f"toString(reinterpret({_NUMBER}, 'DateTime64({digits}, \\'UTC\\')'))"
    is_allowed = f"toInt128({_NUMBER}) >= toInt128('{allowed.start * 10**digits}') AND "
    is_allowed += f"toInt128({_NUMBER}) < toInt128('{allowed.stop * 10**digits}')"
    return f"concat('\"', if({is_allowed}, {text.format(moment)}, concat('<value out of range: ', raw, '>')), '\"')"


def _fixed(size: int) -> str:
    """Return SQL for the bytes of an Avro `fixed` that was read as a decimal."""
    return f"reverse(toFixedString(left(reinterpretAsFixedString(toInt128OrZero(raw)), {size}), {size}))"


def _count(position: int) -> str:
    return f"toString(reinterpretAsUInt32(substring({_fixed(12)}, {4 * position + 1}, 4)))"


_UNITS = {"seconds": 0, "millis": 3, "micros": 6, "nanos": 9}
_MEANINGS = {
    **{f"timestamp-{unit}": _time(n, SECONDS, "replaceOne({}, ' ', 'T') || 'Z'") for unit, n in _UNITS.items()},
    **{f"local-timestamp-{unit}": _time(n, SECONDS, "{}") for unit, n in _UNITS.items()},
    **{f"time-{unit}": _time(n, range(86_400), "substring({}, 12)") for unit, n in _UNITS.items()},
    "uuid": f"concat('\"', UUIDNumToString({_fixed(16)}), '\"')",
    "duration": "concat('{', "
    + ", ',', ".join(f"'\"{name}\":', {_count(n)}" for n, name in enumerate(["months", "days", "milliseconds"]))
    + ", '}')",
    "big-decimal": f"concat({_DIGITS}, 'e', toString(-toInt64OrZero({_SCALE})))",
}
"""For each of Avro's logical types, SQL for its JSON, from the JSON `raw` of its plain form."""


def tag(meaning: str) -> str:
    """Return the name of the field that holds a value of this logical type."""
    return _TAG + meaning.replace("-", "_")


def as_json_lines(engine: LocalEngine, source: str) -> list[bytes]:
    """Return a line for each row of the table expression `source`."""
    return untagged_lines(engine, engine.output(f"SELECT * FROM {source} SETTINGS {AS_JSON}", "JSONEachRow"))


def untagged_lines(engine: LocalEngine, data: bytes) -> list[bytes]:
    """Return the JSON lines in `data`, with each tagged value as its proper text."""
    if _TAG.encode() in data:
        data = data.replace(f'{{"{OPEN}":'.encode(), b"").replace(f',"{CLOSE}":{{}}}}'.encode(), b"")
        data = data.replace(f'{{"{tag("null")}":{{}}}}'.encode(), b"null")
        if meanings := [each for each in _MEANINGS if f'"{tag(each)}"'.encode() in data]:
            data = _replace_tagged(engine, data, meanings)
    return data.split(b"\n")[:-1]


def _replace_tagged(engine: LocalEngine, data: bytes, meanings: Collection[str]) -> bytes:
    """Replace each tagged record in JSON lines by the proper text of its value."""
    # Split at each tag, every piece but the first is the rest of a tag, a value with no brace, `}`, and other text.
    choices = (f"startsWith(piece, '{tag(each).removeprefix(_TAG)}\"'), {_MEANINGS[each]}" for each in meanings)
    raws = "arrayMap(piece -> substring(left(piece, position(piece, '}') - 1), position(piece, ':') + 1), pieces)"
    replaced = f"concat(multiIf({', '.join(choices)}, ''), substring(piece, position(piece, '}}') + 1))"
    start = literal('{"' + _TAG)
    with engine.file(data) as path:
        return engine.output(
            f"WITH splitByString({start}, line) AS parts, arrayPopFront(parts) AS pieces "
            f"SELECT parts[1] || arrayStringConcat(arrayMap((piece, raw) -> {replaced}, pieces, {raws})) "
            f"FROM file({path}, LineAsString) SETTINGS max_threads = 1, input_format_parallel_parsing = 0",
            "TSVRaw",
        )
