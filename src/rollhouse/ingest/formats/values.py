"""The rows after VALUES. Each becomes a JSON array, in which a number keeps the digits that were written.

The engine's own reader would wrap a number that is too large, and run any function. Here an expression is evaluated
only if the allowlist knows all of it.
"""

import json
import re
from collections.abc import Iterator

from rollhouse.errors import EngineError, InputError
from rollhouse.ingest.formats import bracketed, json_compact
from rollhouse.ingest.formats.base import Chunk, Format, Inserted
from rollhouse.ingest.formats.tagged_values import AS_JSON
from rollhouse.sql.faults import is_transient
from rollhouse.sql.parser import ParseError
from rollhouse.sql.tree import items

_NUMBER = re.compile(rb"(-?)\+?0*([0-9]+?|(?=\.[0-9]))(?:\.([0-9]*))?([eE][+-]?[0-9]+)?")
_JSON_NUMBER = re.compile(rb"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")
_SIMPLE_STRING = re.compile(rb"""'[^'"\\\x00-\x1f]*'""")
_STRING = re.compile(rb"""'((?:[^'\\]|\\[\\'"nrt]|'')*+)'""")
_ESCAPE = re.compile(rb"\\.|''")
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_WORDS = {b"null": b"null", b"true": b"true", b"false": b"false", b"default": json_compact.DEFAULT}
_COMMENTED = re.compile(rb"(?:\s|--[^\n]*+|/\*.*?\*/)*+([-+\w.]+)(?:\s|--[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_PARAMETER = re.compile(rb"\{\s*[A-Za-z_]\w*\s*:\s*[A-Za-z]")
_CONSTRUCTOR = re.compile(rb"(array|tuple|map)(\(.*\))", re.DOTALL)
_PLACE = b"\0"
"""Around the number of an expression, until its value is known. No JSON has this byte."""
_AT_ONCE = 200
_LIMITS = "max_execution_time = 10, max_memory_usage = 1000000000, allow_introspection_functions = 0"


class Values(Format):
    name = "Values"
    insert_names = ("values",)

    def split_insert(self, inserted: Inserted) -> Iterator[Chunk]:
        expressions = _Expressions()
        is_text = [*map(inserted.wants_local_time, inserted.names)]
        rows = []
        for row in bracketed.rows(inserted.data, b"()"):
            cells = _without_last_comma(bracketed.cells(row))
            as_text = is_text + [False] * (len(cells) - len(is_text))
            rows.append(b"[%b]" % b",".join(map(expressions.as_json, cells, as_text)))
        yield json_compact.chunk_of(expressions.filled_in(rows, inserted), inserted.names, inserted, binary=True)


class _Expressions:
    """Gathers the cells that are more than a literal. Each is evaluated once for each place where it is written."""

    def __init__(self) -> None:
        self._texts: list[bytes] = []

    def as_json(self, cell: bytes, as_text: bool = False) -> bytes:
        if _JSON_NUMBER.fullmatch(cell := cell.rstrip()):
            return cell
        if _SIMPLE_STRING.fullmatch(cell):
            return b'"%b"' % cell[1:-1]
        if (literal := self._literal(cell, as_text)) is not None:
            return literal
        self._texts.append(b"toString(%b\n)" % cell if as_text else cell)
        return b"%b%d%b" % (_PLACE, len(self._texts) - 1, _PLACE)

    def filled_in(self, rows: list[bytes], inserted: Inserted) -> list[bytes]:
        texts, values = self._texts, list[bytes]()
        for start in range(0, len(texts), _AT_ONCE):
            values += _evaluate(texts[start : start + _AT_ONCE], inserted)
            if sum(map(len, values)) > inserted.most_bytes:
                raise inserted.too_large
        place = re.compile(rb"%b(\d+)%b" % (_PLACE, _PLACE))
        return [place.sub(lambda found: values[int(found[1])], row) for row in rows] if texts else rows

    def _literal(self, cell: bytes, as_text: bool) -> bytes | None:
        cell = found[1] if (found := _COMMENTED.fullmatch(cell)) else cell
        if found := _STRING.fullmatch(cell):
            text = _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[0][1:], escape[0][1:]), found[1])
            return json.dumps(text.decode("latin-1"), ensure_ascii=False).encode("latin-1")
        if found := _NUMBER.fullmatch(cell):
            sign, whole, fraction, exponent = found.groups(b"")
            return sign + (whole or b"0") + b"." * bool(fraction) + fraction + exponent
        kind, group = found.groups() if (found := _CONSTRUCTOR.fullmatch(cell)) else (b"", cell)
        if as_text or not bracketed.is_one_group(group) or _PARAMETER.match(group):
            return _WORDS.get(cell.lower())
        is_map = kind == b"map" or group.startswith(b"{")
        parts = (bracketed.keys_and_values if group.startswith(b"{") else bracketed.cells)(group)
        if not kind and group.startswith(b"(") and len(parts) == 1 and parts[0]:
            return self.as_json(parts[0])
        values = [*map(self.as_json, _without_last_comma(parts))]
        if not is_map:
            return b"[%b]" % b",".join(values)
        if len(values) % 2 or any(key.startswith((_PLACE, b"[", b"{")) for key in values[::2]):
            return None
        keys = (key if key.startswith(b'"') else b'"%b"' % key for key in values[::2])
        return b"{%b}" % b",".join(map(b":".join, zip(keys, values[1::2], strict=True)))


def _without_last_comma(cells: list[bytes]) -> list[bytes]:
    return cells[:-1] if cells and not cells[-1] else cells


def _evaluate(texts: list[bytes], inserted: Inserted) -> list[bytes]:
    """Return the JSON of each expression. Each comes from a row of its own, or all calls of `rand()` would agree."""
    engine = inserted.engine
    calls = b", ".join(b"ifNull(toJSONString(%b\n), 'null')" % text for text in texts).decode(errors="surrogateescape")
    try:
        tree = json.loads(engine.parser.tree_as_json(f"SELECT {calls}"))
    except (ParseError, RecursionError) as error:
        raise EngineError(f"in VALUES: {error}", "SYNTAX_ERROR") from None
    inserted.allowlist.check_constants(tree)
    if len(items(items(tree["list_of_selects"])[0]["select"])) != len(texts):
        raise EngineError("in VALUES: a value is more than one expression", "SYNTAX_ERROR")
    query = f"SELECT array({calls})[number + 1] FROM numbers({len(texts)}) SETTINGS {AS_JSON}, {_LIMITS}"
    try:
        values = engine.output(query, "TSVRaw", inserted.parameters).split(b"\n")[:-1]
    except EngineError as error:
        if is_transient(error):
            raise
        raise InputError(f"cannot compute a value: {str(error).partition(': In scope')[0][:500]}") from None
    if len(values) != len(texts):
        raise InputError("an expression in VALUES has no value, or several")
    return values
