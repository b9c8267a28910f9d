"""The scratch table that holds each distinct value of each field of a sample, as text.

A row has the field's `path`, the number of arrays around the value as `depth`, the value's `text` and `kind`, how often
it occurs as `n`, and a `place` by which fields sort as they first appear. It is on disk, so samples may be large.
"""

from collections.abc import Sequence

from rollhouse.ingest.convert import scalars
from rollhouse.ingest.convert.rows import ANY_SIZE
from rollhouse.ingest.formats.events import EngineInput
from rollhouse.sql import exact_json
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type

TABLE = "rollhouse_sample.cells"
FRUGAL = "max_threads = 2, max_bytes_before_external_group_by = 134217728, max_block_size = 8192"
_DEEPEST = 6
_MOST_KEYS = 200
"""An object with more keys than this has data for keys, such as ids, and is not taken apart."""


def create(engine: LocalEngine) -> None:
    engine.execute(
        f"CREATE DATABASE rollhouse_sample; CREATE TABLE {TABLE} (path Array(LowCardinality(String)), depth UInt8, "
        "text String, kind Enum('missing', 'value', 'array', 'object'), n UInt64, place Array(UInt64)) "
        "ENGINE = MergeTree ORDER BY (path, depth)"
    )


def drop(engine: LocalEngine) -> None:
    engine.execute("DROP DATABASE rollhouse_sample SYNC")


def add_records(engine: LocalEngine, input: EngineInput, header: Sequence[str]) -> None:
    """Add the cells of CSV or TSV. A cell may hold an array, as JSON writes it."""
    with engine.file(input.data) as path:
        records = f"SELECT array(*) AS cells FROM file({path}, {input.format}, {literal(input.structure)})"
        counted = (
            f"SELECT position, ifNull(cell, '') AS value, count() AS times FROM ({records}) "
            "ARRAY JOIN cells AS cell, arrayEnumerate(cells) AS position GROUP BY position, value"
        )
        kind = _kind("value", "if(startsWith(value, '[') AND isValidJSON(value), value, '')")
        engine.execute(
            f"INSERT INTO {TABLE} SELECT [{literal([*header])}[position]], 0, value, {kind}, times, [0, position] "
            f"FROM ({counted}) SETTINGS {input.settings}, {_settings(len(header))}"
        )


def add_objects(engine: LocalEngine, lines: bytes, rows_before: int) -> None:
    """Add the fields of JSON objects, which are one to a line."""
    with engine.file(lines) as path:
        _add_members(
            engine,
            f"SELECT emptyArrayString() AS path, toValidUTF8(line) AS text, 1 AS n, "
            f"[toUInt64(assumeNotNull(_row_number) + {rows_before})] AS place FROM file({path}, LineAsString)",
        )


def unfold(engine: LocalEngine) -> None:
    """Add the members of the objects and the elements of the arrays, level by level."""
    for level in range(1, _DEEPEST):
        here = f"FROM {TABLE} WHERE length(path) + depth = {level}"
        objects, arrays = f"{here} AND kind = 'object' AND depth = 0", f"{here} AND kind = 'array'"
        if not engine.value(f"SELECT count() {here} AND kind IN ('object', 'array')"):
            return
        regular = f"SELECT path {objects} GROUP BY path HAVING uniqArray(JSONExtractKeys(text)) <= {_MOST_KEYS}"
        _add_members(engine, f"SELECT * {objects} AND path IN ({regular})")
        element = f"arrayJoin(JSONExtractArrayRaw({exact_json.marked_if_long('text')}))"
        elements = f"SELECT path AS inner, depth + 1 AS level, {element} AS marked, n, place AS at {arrays}"
        _add_json(engine, f"SELECT *, {exact_json.unmarked_if_any('marked')} AS json FROM ({elements})")


def is_rare(engine: LocalEngine, text: str) -> bool:
    """Tell whether `text` is in just one cell, with or without a colon."""
    return bool(engine.value(f"SELECT sum(n) <= 1 FROM {TABLE} WHERE text IN {literal((text, f'{text}:'))}"))


def _add_members(engine: LocalEngine, objects: str) -> None:
    _add_json(
        engine,
        "SELECT arrayPushBack(path, member.1) AS inner, 0 AS level, member.2 AS json, n, "
        f"arrayPushBack(place, position) AS at FROM (SELECT *, {exact_json.members('text')} AS members "
        f"FROM ({objects})) ARRAY JOIN members AS member, arrayEnumerate(members) AS position",
    )


def _add_json(engine: LocalEngine, values: str) -> None:
    engine.execute(
        f"INSERT INTO {TABLE} SELECT inner, level, ifNull({exact_json.text_of('json')}, '') AS value, "
        f"{_kind('value', 'json')}, sum(n), min(at) FROM ({values}) GROUP BY inner, level, json SETTINGS {FRUGAL}"
    )


def _kind(text: str, json: str) -> str:
    missing = scalars.is_missing(Type("Int64"), text)
    return f"multiIf({missing}, 'missing', {json} LIKE '[%', 'array', {json} LIKE '{{%', 'object', 'value')"


def _settings(width: int) -> str:
    return f"{ANY_SIZE}, max_bytes_before_external_group_by = {128 << 20}, max_block_size = {max(1, 200_000 // width)}"
