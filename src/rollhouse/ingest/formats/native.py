"""Native and RowBinary, whose values come with their types.

If those are the columns' types, a body stays one message: its number of rows, and its Native blocks. Otherwise its rows
become messages of JSON, which the checks convert. A dead letter holds the JSON of its row either way.
"""

import re
import struct
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import overload

from rollhouse.errors import EngineError, InputError
from rollhouse.ingest.batch import Batch, Event, Layout
from rollhouse.ingest.formats import tagged_values
from rollhouse.ingest.formats.base import Chunk, DecodeContext, Format, Inserted, with_headers
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.project.catalog import read_type
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.faults import is_out_of_memory, is_transient
from rollhouse.sql.nested_values import anywhere_in
from rollhouse.sql.quoting import literal, quote
from rollhouse.sql.types import Type

_COUNT = struct.Struct("<Q")
_PASSED_ON = re.compile(r"input_format_(binary|native)_\w+")
_STRICTLY = {
    "input_format_native_allow_types_conversion": 0,  # A later block with other types would be cast, and may wrap.
    "input_format_skip_unknown_fields": 0,
    "max_threads": 1,
    "print_pretty_type_names": 0,
    "schema_inference_make_columns_nullable": "auto",
}


class Native(Format):
    name = "Native"
    insert_names = ("native", *with_headers("rowbinary"), "rowbinarywithdefaults")
    is_text = False

    def split_insert(self, inserted: Inserted) -> Iterator[Chunk]:
        try:
            yield from _chunks(inserted)
        except EngineError as error:
            if is_transient(error) and not is_out_of_memory(error):  # A broken length asks for absurd amounts.
                raise
            reason = re.split(r": \(in file|: While executing|: In scope", str(error).replace("\n", " "))[0]
            raise InputError(f"cannot read the rows: {reason[:500]}") from None

    def decode(self, batch: Batch, context: DecodeContext) -> "NativeEvents":
        lines = NativeLines(context.engine, batch.layout.header or (), batch.messages)
        messages: list[int] = []
        for number, count in enumerate(lines.counts):
            messages += [number] * count
        return NativeEvents(replace(batch.layout, format=Layout.format, header=None), lines, messages)


class NativeEvents(JsonEvents):
    def event(self, row: int) -> Event:
        event = super().event(row)
        is_whole = isinstance(self.lines, NativeLines)
        return event._replace(line=row - bisect_left(self.messages, event.message)) if is_whole else event


class NativeLines(Sequence[bytes]):
    """The rows of some messages, as lines of JSON that are printed only if they are asked for."""

    def __init__(self, engine: LocalEngine, header: Sequence[str], messages: Sequence[bytes]) -> None:
        """`header` has the name and then the type of each column."""
        self._engine, self._columns = engine, dict(zip(header[::2], header[1::2], strict=True))
        self.types = {name: read_type(engine, type) for name, type in self._columns.items()}
        self.counts = [_COUNT.unpack_from(message)[0] for message in messages]
        self._data = [memoryview(message)[_COUNT.size :] for message in messages]

    def source(self) -> AbstractContextManager[str]:
        """Yield a table expression for the rows."""
        return _file(self._engine, self._blocks, "Native", self._columns)

    @cached_property
    def _blocks(self) -> bytes | memoryview:
        """A reader stops at an empty block, which some clients end with. The engine writes such a message anew."""
        if len(self._data) == 1:
            return self._data[0]
        with _file(self._engine, joined := b"".join(self._data), "Native", self._columns) as source:
            if self._engine.value(f"SELECT count() FROM {source}") == len(self):
                return joined
        return b"".join(map(self._rewritten, self._data))

    def _rewritten(self, data: memoryview) -> bytes:
        with _file(self._engine, data, "Native", self._columns) as source:
            return self._engine.output(f"SELECT * FROM {source} SETTINGS max_threads = 1", "Native")

    @cached_property
    def _lines(self) -> list[bytes]:
        with self.source() as source:
            return tagged_values.as_json_lines(self._engine, source)

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._lines)

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | Sequence[bytes]:
        return self._lines[index]


def fills_as_it_is(sent: Type, column: Column) -> bool:
    """Tell whether each value of the type `sent` means the same in `column`. No aggregate state is taken."""
    is_state = any(part.merged_by for part in column.type.walk())
    return (
        not is_state and _values_of(sent.bare) == _values_of(column.type.bare) and sent.nullable <= column.type.nullable
    )


def _values_of(type: Type) -> Type:
    """Return `type` without what makes no difference to its values: LowCardinality and time zones."""
    bare = type.bare
    if bare.family == "JSON":
        return Type(bare.name)
    parameters = tuple(each for each in bare.parameters if not (bare.is_time and isinstance(each, str)))
    inner = tuple(map(_values_of, bare.inner))
    same = Type("Array", (replace(bare, name="Tuple", inner=inner),)) if bare.name == "Nested" else None
    same = same or replace(bare, inner=inner, parameters=parameters)
    return Type("Nullable", (same,)) if type.nullable else same


def _chunks(inserted: Inserted) -> Iterator[Chunk]:
    engine, data = inserted.engine, inserted.data
    settings = _STRICTLY | {name: value for name, value in inserted.settings.items() if _PASSED_ON.fullmatch(name)}
    clause = f"SETTINGS {', '.join(f'{name} = {literal(value)}' for name, value in settings.items())}"
    if inserted.format != "native" or len(settings) > len(_STRICTLY):
        with _file(engine, data, inserted.format, _declared_columns(inserted)) as source:
            data = engine.output(f"SELECT * FROM {source} {clause}", "Native")
        clause = f"SETTINGS {', '.join(f'{name} = {literal(value)}' for name, value in _STRICTLY.items())}"
    if data[:1] in (b"", b"\0"):
        return
    with engine.file(data) as path:
        columns = {name: type for name, type, *_ in engine.rows(f"DESCRIBE file({path}, Native) {clause}")}
        inserted.check_header([*columns])
        types = {name: read_type(engine, type) for name, type in columns.items()}
        source = f"file({path}, Native, {_structure(columns)})"
        count, size, has_odd = _survey(engine, source, types, clause)
        if size > inserted.most_bytes:
            raise inserted.too_large
        layout, known = Layout(binary=True, columns=inserted.listed), {each.name: each for each in inserted.columns}
        if has_odd or not all(name in known and fills_as_it_is(type, known[name]) for name, type in types.items()):
            local = [quote(name) for name, type in types.items() if type.is_time and inserted.wants_local_time(name)]
            if local:
                source = (
                    f"(SELECT * REPLACE ({', '.join(f'toString({each}) AS {each}' for each in local)}) FROM {source})"
                )
            yield Chunk(layout, tagged_values.as_json_lines(engine, source), 1, unit="row")
            return
    if count:
        header = tuple(chain.from_iterable(columns.items()))
        yield Chunk(replace(layout, format=Native.name, header=header), [_COUNT.pack(count) + data], 1, [0], "row")


def _survey(engine: LocalEngine, source: str, types: Mapping[str, Type], settings: str) -> tuple[int, int, bool]:
    """Read all rows. Return their number and bytes, and whether some value needs the checks.

    Raise if a value is none of its type's, for it could not even be printed.
    """
    odd = [condition for name, type in types.items() if (condition := anywhere_in(type, quote(name), _is_odd))]
    has_odd = f"max({' OR '.join(odd)})" if odd else "0"
    count, size, found = engine.rows(f"SELECT count(), sum(byteSize(*)), {has_odd} FROM {source} {settings}")[0]
    return count, size, bool(found)


def _is_odd(type: Type, value: str) -> str:
    """The bytes of these types can hold more than the type allows."""
    if type.is_decimal:
        return f"isDecimalOverflow({value}, {type.parameters[0]})"
    if type.name == "Bool":
        return f"toUInt8({value}) > 1"
    if type.name.startswith("Enum"):
        is_wrong = f"NOT has({literal([*type.parameters])}, toInt16({value}))"
    elif type.name in ("Date32", "DateTime64"):
        first, last = tagged_values.SECONDS[0], tagged_values.SECONDS[-1]
        is_wrong = f"toInt64({value}){' * 86400' * (type.name == 'Date32')} NOT BETWEEN {first} AND {last}"
    else:
        return ""
    return f"throwIf(ifNull({is_wrong}, 0), {literal(f'a value is outside its type, {type.family}')})"


def _declared_columns(inserted: Inserted) -> dict[str, str]:
    """Return the columns to read a body with. There are none if it names its own types."""
    if inserted.format == "native" or inserted.header_rows == 2:
        return {}
    has_defaults = inserted.format.endswith("defaults")
    names = _header_names(inserted.data) if inserted.header_rows else inserted.names
    return {
        each.name: each.type.sql + (f" DEFAULT {each.default.sql}" if each.default and has_defaults else "")
        for each in inserted.columns
        if each.name in names
    }


def _header_names(data: bytes) -> list[str]:
    """Return the names that RowBinaryWithNames starts with: their number, and each after its length."""
    position = 0

    def number() -> int:
        nonlocal position
        value = shift = 0
        for byte in data[position : position + 3]:
            value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
            if byte < 0x80:
                return value
        raise InputError("cannot read the names at the start of the rows")

    names = []
    for _ in range(number()):
        size = number()
        names.append(data[position : (position := position + size)].decode(errors="replace"))
    return names


@contextmanager
def _file(engine: LocalEngine, data: bytes | memoryview, format: str, columns: Mapping[str, str]) -> Iterator[str]:
    with engine.file(data) as path:
        yield f"file({', '.join([path, literal(format), *([_structure(columns)] if columns else [])])})"


def _structure(columns: Mapping[str, str]) -> str:
    return literal(", ".join(f"{quote(name)} {type}" for name, type in columns.items()))
