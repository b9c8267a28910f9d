"""The two queries that open a batch's envelopes. Neither grows with the number of columns."""

import json
from collections.abc import Iterable, Mapping

from rollhouse.ingest.debezium import positions, values
from rollhouse.ingest.debezium.fields import ADDED, Fields
from rollhouse.ingest.debezium.values import FAULT, Encoding
from rollhouse.project.settings import DELETED, VERSION
from rollhouse.sql import exact_json
from rollhouse.sql.quoting import literal
from rollhouse.state.values import Snapshot

TRUNCATE, NO_CHANGE, NO_POSITION = "truncate", "other", "position"
NARROW_KEY, NO_OLD_ROW, DOUBTFUL_KEY = "narrow", "old", "key"
"""The faults of an envelope. `values` has those of a value."""
_EPOCH = [
    f'"1970-01-01{time}{zone}"'
    for time in ("", *(f"{t}00:00:00{f}" for t in "T " for f in ("", ".000", ".000000")))
    for zone in ("", "Z")
]
FILLERS = ("null", '""', "0", "0.0", "false", '"AA=="', '"0"', *_EPOCH)
"""What a deletion has for the columns that the database has not logged."""


def survey(path: str) -> str:
    """Return a query for each schema's hash, names of a row's fields and snapshot, with the first event of those."""
    image = exact_json.marked_if_long("if(op = 'd', before, after)")
    return (
        f"SELECT schema, JSONExtractKeys({image}) AS names, {positions.SNAPSHOT} AS snapshot, min(row) "
        f"FROM {_envelopes(path)} GROUP BY schema, names, snapshot ORDER BY 4"
    )


def lines(path: str, fields: Fields, snapshots: Mapping[int, Snapshot]) -> str:
    """Return a query for an event's `row`, a JSON `line` for it, and any `fault`, with its subject after a space."""
    keys = _strings(fields.keys)
    # A row whose sorting key changes does not replace its old self, so that is deleted just before.
    differs = "JSONExtractRaw(before, key) NOT IN ('', JSONExtractRaw(after, key))"
    moves = f"op = 'u' AND before != '' AND arrayExists(key -> {differs}, {keys})"
    images = (
        f"SELECT row, schema, op, toUInt64({positions.version(snapshots)} - is_former) AS version, "
        "op = 'd' OR is_former AS deleted, if(deleted, before, after) AS image, before != '' AS has_before "
        f"FROM {_envelopes(path)} ARRAY JOIN if({moves}, [1, 0], [0]) AS is_former"
    )
    is_filler = f"member.2 IN {literal((*FILLERS, *values.PLACEHOLDERS))} AND NOT has({keys}, member.1)"
    is_left_out = f"member.1 IN {literal(ADDED)} OR (deleted AND {is_filler})"
    kept = f"arrayFilter(member -> NOT ({is_left_out}), {exact_json.members('image')})"
    texts = (
        f"SELECT *, members.1 AS names, arrayMap((name, raw) -> {_text(fields)}, names, members.2) AS texts "
        f"FROM (SELECT *, {kept} AS members FROM ({images}))"
    )
    return f"SELECT row, {_fault(fields)} AS fault, {_line(fields.zeros)} AS line FROM ({texts})"


def _envelopes(path: str) -> str:
    """Return a table expression for the parts of each envelope, which may be wrapped with its schema."""
    parts = "op String, before String, after String, source String"
    wrapped = f"JSONExtract({exact_json.marked_if_long('payload')}, 'Tuple({parts})')"
    either = (
        "SELECT _row_number AS row, if(schema = '', '', toString(cityHash64(schema))) AS hash, "
        f"if(payload != '' AND op = '', {wrapped}, (op, before, after, source)) AS part "
        f"FROM file({path}, JSONEachRow, 'schema String, payload String, {parts}')"
    )
    return (
        f"(SELECT row, hash AS schema, part.1 AS op, {exact_json.unmarked_if_any('part.2')} AS before, "
        f"{exact_json.unmarked_if_any('part.3')} AS after, "
        f"JSONExtract({exact_json.unmarked_if_any('part.4')}, '{positions.SOURCE}') AS source FROM ({either}))"
    )


def _text(fields: Fields) -> str:
    """Return SQL for the JSON of the field `name`, whose value is `raw`. One that no column takes is only named."""
    known = {f"{schema} {name}": each for (schema, name), each in fields.encodings.items()} or {"": Encoding()}
    encoding, scale, is_array = (
        f"transform(concat(schema, ' ', name), {literal([*known])}, {literal([*each])}, {literal(default)})"
        for each, default in zip(zip(*known.values(), strict=True), Encoding("unused"), strict=True)
    )

    def each_of(raws: str, *, in_array: bool) -> str:
        decoded = values.decoded({each.name for each in known.values() if each.is_array == in_array})
        return f"arrayMap(raw -> {decoded}, {raws})"

    elements = f"concat('[', arrayStringConcat({each_of('JSONExtractArrayRaw(raw)', in_array=True)}, ','), ']')"
    text = (
        f"multiIf(encoding = 'unused', 'null', raw IN {literal(tuple(values.PLACEHOLDERS))}, "
        f"{literal(FAULT + values.UNAVAILABLE)}, encoding = 'plain', raw, "
        f"is_array AND startsWith(raw, '['), {elements}, {each_of('[raw]', in_array=False)}[1])"
    )
    return f"arrayMap((encoding, scale, is_array) -> {text}, [{encoding}], [toInt64({scale})], [{is_array}])[1]"


def _line(zeros: Mapping[str, str]) -> str:
    members = _strings(f"{json.dumps(name)}:{zero}," for name, zero in zeros.items())
    sent = "arrayMap((name, text) -> concat(toJSONString(name), ':', text, ','), names, texts)"
    lacking = f"arrayFilter((member, name) -> NOT has(names, name), {members}, {_strings(zeros)})"
    return (
        f"concat('{{', arrayStringConcat({sent}), if(deleted, arrayStringConcat({lacking}), ''), "
        f"""'"{VERSION}":', toString(ifNull(version, 0)), ',"{DELETED}":', toString(deleted), '}}', char(10))"""
    )


def _fault(fields: Fields) -> str:
    first = f"arrayFirstIndex(text -> position(text, {literal(FAULT)}) > 0, texts)"
    of_value = f"concat(extract(splitByChar(char(0), texts[{first}])[2], '[a-z]+'), ' ', names[{first}])"
    is_doubtful = f"NOT has(names, key) OR (op = 'd' AND members.2[indexOf(names, key)] IN {literal(FILLERS)})"
    beyond = fields.beyond_primary_key
    lacking = [name for name in fields.primary_key if name not in fields.keys] if fields.keys and not beyond else []
    faults = [
        ("op = 't'", f"'{TRUNCATE} ' || toString(ifNull(version, 0))"),
        ("op NOT IN ('c', 'r', 'u', 'd') OR empty(members)", literal(NO_CHANGE)),
        ("isNull(version)", literal(NO_POSITION)),
        *(("1", literal(f"{NARROW_KEY} {name}")) for name in lacking[:1]),
        *(("op = 'u' AND NOT has_before", literal(f"{NO_OLD_ROW} {name}")) for name in beyond[:1]),
        (f"{first} > 0", of_value),
        (f"arrayExists(key -> {is_doubtful}, {_strings(fields.keys)})", literal(DOUBTFUL_KEY)),
    ]
    return f"multiIf({', '.join(f'{condition}, {fault}' for condition, fault in faults)}, '')"


def _strings(texts: Iterable[str]) -> str:
    return f"CAST({literal(list(texts))}, 'Array(String)')"
