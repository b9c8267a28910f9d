"""Building the SQL that turns the texts of an event's fields into a row of a table. `batch_reader` runs it.

For column number n, `__c<n>` is the text, `__v<n>` the value and `__s<n>` the state, as `value_reader` defines it.
`__bad` is 0, or the position from 1 of the first column that makes the row a dead letter, and `__text` is that column's
text. `__notes` has the notes of all columns. No column's SQL uses an alias of another, so the engine's query tree grows
only in proportion to the number of columns.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from rollhouse.ingest.batch import VirtualValues, excerpt
from rollhouse.ingest.convert import containers, families, scalars, semistructured
from rollhouse.ingest.convert.event_rules import Rules
from rollhouse.ingest.convert.numbers import Separators
from rollhouse.ingest.convert.scalars import Effort
from rollhouse.ingest.convert.value_reader import (
    FAULT,
    MISSING,
    NO_NOTES,
    READ,
    REQUIRED,
    UNREADABLE,
    Family,
    Finish,
    Parts,
    Reader,
    has_notes,
)
from rollhouse.ingest.field_matching import FROM_WRAPPER, NO_MATCH, flattened_nested
from rollhouse.model.pipeline import Table
from rollhouse.sql import exact_json
from rollhouse.sql.columns import Column
from rollhouse.sql.quoting import literal, quote, quote_all
from rollhouse.sql.types import SHAPES, Type

_NO_VALUES = -1
"""The `__bad` of an event that has nothing at any of the paths in the `fields` setting."""
_NARROW = 40
"""In a table with more columns, those of one type share their SQL. That is slower to run, and far quicker to plan."""
_LONGEST_TYPE = 200

_BYTES, _LIST = pa.binary(), pa.list_(pa.binary())
_MOMENT = "if({0} < 0, NULL, fromUnixTimestamp64Milli({0}))"
VIRTUAL = {
    "_topic": (_BYTES, "{0}"),
    "_partition": (pa.int64(), "{0}"),
    "_offset": (pa.int64(), "{0}"),
    "_key": (_BYTES, "{0}"),
    "_timestamp": (pa.int64(), _MOMENT),
    "_timestamp_ms": (pa.int64(), _MOMENT),
    "_headers.name": (_LIST, "{0}"),
    "_headers.value": (_LIST, "{0}"),
}
"""The type in which a source gives each virtual column, and the SQL that makes the column's value of it."""
STRINGS = "__strings"
"""The column that lists which of an event's JSON fields are strings, for a Variant, a Dynamic or a nested path."""

_FAMILIES: dict[str, Family] = {
    "Array": containers.read_array,
    "Map": containers.read_map,
    "Tuple": containers.read_tuple,
    "Nested": containers.read_nested,
    "QBit": containers.read_vector,
    "Geometry": containers.read_geometry,
    **dict.fromkeys(SHAPES, containers.read_shape),
    "JSON": semistructured.read_object,
    "Variant": semistructured.read_variant,
    "Dynamic": semistructured.read_dynamic,
}

Paths = Mapping[str, Sequence[tuple[str, ...]]]
"""For each column, the fields, with any path inside them, where a batch's events have its value."""


class Query(NamedTuple):
    """The text of a query before and after the table expression that it reads."""

    head: str
    tail: str = ""


class _ColumnSql(NamedTuple):
    """SQL for the parts of one column's outcome."""

    value: str
    state: str
    notes: str = ""


@dataclass(frozen=True)
class Conversion:
    """Builds the queries that convert events to rows of `table`."""

    table: Table
    rules: Rules
    delimiter: str
    """What separates the fields if they are the cells of CSV or TSV. Empty for JSON."""
    virtual: Sequence[str]
    """The virtual columns to fill. The query reads them from the columns `__k0`, `__k1` and so on."""

    @cached_property
    def columns(self) -> list[Column]:
        """The columns that events fill. First comes each flattened Nested as a whole, which only fills its arrays."""
        return [*(_as_nested(name, parts) for name, parts in self.flattened.items()), *self.table.insertable]

    @property
    def numbered_insertable(self) -> Iterator[tuple[int, Column]]:
        """The table's own columns, each with its number among `columns`."""
        return enumerate(self.table.insertable, len(self.flattened))

    @property
    def filled(self) -> str:
        """The columns that are stored, as an INSERT lists them."""
        stored = (column.name for column in self.table.insertable if column.name not in self.rules.envelope)
        return quote_all([*stored, *self.virtual])

    @property
    def states(self) -> str:
        """SQL for an array of the state of each column."""
        return f"[{', '.join(f'__s{n}' for n in range(len(self.columns)))}]"

    @cached_property
    def has_notes(self) -> bool:
        return any(has_notes(column.type) for column in self.columns)

    @cached_property
    def has_json(self) -> bool:
        return any(families.holds_any_json(column.type) for column in self.columns)

    @cached_property
    def keeping_null(self) -> set[str]:
        """The columns that store a NULL which is sent for them despite their DEFAULT, as in an INSERT or a replica."""
        is_plain = self.rules.columns is None and self.rules.settings.envelope == "none"
        columns = () if is_plain else self.table.insertable
        return {column.name for column in columns if column.default and column.type.nullable}

    def needs_strings(self, paths: Paths) -> bool:
        """Whether the query reads the column `STRINGS`."""
        mixed = any(families.is_mixed(column.type) and paths.get(column.name) for column in self.columns)
        return (mixed or self.reads_nested(paths)) and not self.delimiter

    def reads_nested(self, paths: Paths) -> bool:
        """Whether a column is filled from inside an object, without an entry in `fields`."""
        return any(path[1:] for name, each in paths.items() if name not in self.rules.settings.fields for path in each)

    def full_query(self, cells: Mapping[str, str], paths: Paths, efforts: Mapping[str, Effort]) -> Query:
        """Return the query that reads every value and finds the first bad one. `cells` gives the SQL for each field."""
        inside = exact_json.Paths()
        found = {n: self._text(column, cells, paths, inside) for n, column in enumerate(self.columns)}
        texts = {n: text for n, text in found.items() if text}
        read, shared = self._read_texts(texts, efforts)
        lengths = self._spread_nested(read)
        select = ["rowNumberInAllBlocks() AS __row"]
        first_bad = []
        for n, column in enumerate(self.columns):
            value, state, _ = read.get(n) or _ColumnSql(zero(column.type), str(MISSING))
            if is_required := self.is_required(column):
                state = f"transform({state}, [{MISSING}], [{REQUIRED}])" if n in read else str(REQUIRED)
            select.append(f"{value} AS __v{n}, {state} AS __s{n}")
            if is_required or (n in read and column.type.bare.name != "String"):
                first_bad.append(f"__s{n} > {MISSING}, {n + 1}")
        inner, virtual = [f"{text} AS __c{n}" for n, text in texts.items()], self.virtual_inputs
        if is_mapped := any(path[1:] for name in self.rules.settings.fields for path in paths.get(name, ())):
            # An envelope such as {"after": null} has the field, and nothing at the paths inside it.
            own = {name: [path for path in each if not _is_wrappers(path)] for name, each in paths.items()}
            sent = filter(None, (self._text(self.columns[n], cells, own, inside) for n in texts))
            inner.append(f"{' OR '.join(f'isNotNull({text})' for text in sent)} AS __has_values")
            first_bad.insert(0, f"NOT __has_values, {_NO_VALUES}")
        select.append(f"multiIf({', '.join(first_bad)}, 0) AS __bad" if first_bad else "0 AS __bad")
        each_text = ", ".join(f"__c{n}" if n in texts else "''" for n in range(len(self.columns)))
        select.append(f"if(__bad > 0, ifNull([{each_text}][__bad], ''), '') AS __text")
        notes = [
            f"arrayMap(__note -> {literal(self.columns[n].name + '.')} || __note, {each.notes})"
            for n, each in read.items()
            if each.notes
        ]
        select.append(f"arrayConcat({', '.join([*notes, NO_NOTES])}) AS __notes")
        outer = f"SELECT {', '.join(select + virtual)} FROM"
        if not (is_mapped or shared or self.reads_nested(paths)):
            return Query(f"WITH {', '.join(inner)} {outer}")
        # The engine plans an alias anew for each use, and a subquery's column once.
        before, after = inside.around()
        layers = [*(["*", *each] for each in (lengths, shared) if each), inner + virtual]
        subqueries = "".join(f"(SELECT {', '.join(layer)} FROM " for layer in layers)
        return Query(f"{outer} {subqueries}{before}", after + ")" * len(layers))

    def quick_query(self, cells: Mapping[str, str], paths: Paths, efforts: Mapping[str, Effort]) -> Query | None:
        """Return a query for rows that have a good value at every path. Its `__bad` only says that a row has not.

        It takes a third less time than `full_query`. There is none for paths inside fields, containers, many fields,
        or a required column that no field fills.
        """
        if len(paths) > _NARROW or self.flattened or any(each.type.name == "Nested" for each in self.columns):
            return None
        select, checks = ["rowNumberInAllBlocks() AS __row"], ["1"]
        for n, column in enumerate(self.columns):
            type, found = column.type, paths.get(column.name, [])
            if any(len(path) > 1 for path in found) if found else self.is_required(column):
                return None
            if not (text := self._text(column, cells, paths, exact_json.Paths())):
                select.append(f"{zero(type)} AS __v{n}, {MISSING} AS __s{n}")
                continue
            if not families.is_scalar(type):
                return None
            style = self._style(efforts.get(column.name, Effort.PLAIN))
            value, ok = scalars.read(type, f"assumeNotNull({text})", style, f"__n{n}")
            select.append(f"{value} AS __v{n}")
            # No word for a missing value reads as a number or a time.
            checks += [ok] if type.is_number or type.is_time else [ok, f"NOT {scalars.is_missing(type, text)}"]
        return Query(f"SELECT {', '.join(select + self.virtual_inputs)}, NOT ({' AND '.join(checks)}) AS __bad FROM")

    def can_read(self, type: Type, effort: Effort) -> str:
        """Return SQL for whether `__text` is a value of `type`."""
        if families.is_scalar(type):
            return scalars.read(type, "__text", self._style(effort)).ok
        return f"{self._reader(effort).read(type, '__text')}.2 = {READ}"

    def complete(self, lacking: Collection[str], unsent: Mapping[str, str], *, computed: bool = False) -> str:
        """Return a WITH clause that names each column and fills in `lacking` ones. A DEFAULT may use other columns.

        A column in `unsent` gets its DEFAULT only in the rows that meet its condition there, and else NULL.
        """
        named = [
            f"CAST({column.default.sql}, {literal(column.type.sql)}) AS {quote(column.name)}"
            for column in self.table.columns.values()
            if (lacking or computed) and column.default and not column.insertable and column.name not in self.virtual
        ]
        for n, column in self.numbered_insertable:
            type, value = literal(column.type.sql), f"__v{n}"
            if column.name in lacking and (column.default or families.is_scalar(column.type)):
                filling = f"CAST({column.default_or_zero.sql}, {type})"
                filling = f"if({unsent[column.name]}, {filling}, NULL)" if column.name in unsent else filling
                value = f"if(__s{n} = {MISSING}, {filling}, CAST({value}, {type}))"
            named.append(f"CAST({value}, {type}) AS {quote(column.name)}")
        named += [f"{VIRTUAL[name][1].format(f'__k{n}')} AS {quote(name)}" for n, name in enumerate(self.virtual)]
        return f"WITH {', '.join(named)}"

    def gets_zero(self, column: Column) -> bool:
        """Whether a row that lacks `column` stores the zero of its type."""
        return column.default is None and not families.takes_null(column.type) and column.name not in self.flattened

    def explain(self, bad: int, state: int, text: str, notes: Sequence[str]) -> tuple[str, str]:
        """Return the cause and the detail for a row's `__bad`, that column's state, `__text` and `__notes`."""
        if bad == _NO_VALUES:
            return NO_MATCH, "the event has nothing at the paths that `fields` gives"
        column = self.columns[bad - 1]
        if state == REQUIRED:
            advice = "send it in all items or in none" if column.default else "send it, or give the column a DEFAULT"
            return f"{column.name} is missing", advice
        type, own = column.type.bare, (note for note in notes if note.startswith(f"{column.name}."))
        fault = next((note[:-1].replace(". ", " ", 1) for note in own if note.endswith(FAULT)), families.refusal(type))
        advice = f"; {fault[:300]}" if fault else scalars.advice(type, text, self.rules.settings)
        is_long = column.name in self.flattened or (len(type.sql) > _LONGEST_TYPE and not families.is_scalar(type))
        return f"{column.name} is not a valid {type.family if is_long else type.sql}", excerpt(text) + advice

    @cached_property
    def flattened(self) -> dict[str, list[Column]]:
        return flattened_nested(self.table, self.rules.settings)

    @property
    def virtual_inputs(self) -> list[str]:
        return [f"__k{n}" for n in range(len(self.virtual))]

    @property
    def virtual_structure(self) -> list[str]:
        """The `virtual_inputs`, each with its type."""
        types = {_BYTES: "String", _LIST: "Array(String)", pa.int64(): "Int64"}
        return [f"__k{n} {types[VIRTUAL[name][0]]}" for n, name in enumerate(self.virtual)]

    def virtual_table(self, values: VirtualValues, messages: Sequence[int]) -> pa.Table:
        """Return the `virtual_inputs` for some messages."""
        arrays = [pa.array(values(name, messages), VIRTUAL[name][0]) for name in self.virtual]
        return pa.table(arrays, self.virtual_inputs)

    def _read_texts(
        self, texts: Collection[int], efforts: Mapping[str, Effort]
    ) -> tuple[dict[int, _ColumnSql], list[str]]:
        """Return the SQL that reads each `__c`, and the columns of a subquery that reads all of one type at once."""
        read, alike = {}, defaultdict(list)
        for n in texts:
            type, effort = self.columns[n].type, efforts.get(self.columns[n].name, Effort.PLAIN)
            if families.is_scalar(type) and (len(texts) <= _NARROW or type.bare.name == "String"):
                value, ok = scalars.read(type, f"assumeNotNull(__c{n})", self._style(effort), f"__n{n}")
                missing = scalars.is_missing(type, f"__c{n}")
                read[n] = _ColumnSql(value, f"multiIf({missing}, {MISSING}, {ok}, {READ}, {UNREADABLE})")
            else:
                alike[type.plain, effort].append(n)
        shared = []
        for group, ((type, effort), numbers) in enumerate(alike.items()):
            outcome = self._reader(effort).read(type, "__c")
            shared.append(f"arrayMap(__c -> {outcome}, [{', '.join(f'__c{n}' for n in numbers)}]) AS __g{group}")
            for k, n in enumerate(numbers, 1):
                value, state, notes = (f"__g{group}.{part}[{k}]" for part in (1, 2, 3))
                read[n] = _ColumnSql(value, state, notes if has_notes(type) else "")
        return read, shared

    def _spread_nested(self, read: dict[int, _ColumnSql]) -> list[str]:
        """Fill the arrays of each flattened Nested column from the whole, or else pad missing ones to the same length.

        Return the columns of a subquery that holds those lengths.
        """
        lengths = []
        numbers = {column.name: n for n, column in enumerate(self.columns)}
        for name, parts in self.flattened.items():
            whole, sent = read.get(numbers[name]), [read[n] for each in parts if (n := numbers[each.name]) in read]
            size = f"__l{numbers[name]}"
            if sent:
                lengths.append(f"arrayMax([{', '.join(f'length({each.value})' for each in sent)}]) AS {size}")
            for k, column in enumerate(parts, 1):
                type, n = literal(column.type.sql), numbers[column.name]
                value, state, notes = read.get(n) or _ColumnSql(zero(column.type), str(MISSING))
                # A table with parts refuses arrays of different lengths.
                if sent and self.table.has_parts and not column.default and scalars.has_zero(column.type.bare.inner[0]):
                    value = f"arrayResize({value}, length({value}) + {size} * ({state} = {MISSING}))"
                if whole:
                    part, its_state = f"{whole.value}.{k}", str(READ)
                    if column.default:
                        part, given = f"{part}.1", f"{part}.2"
                        its_state = f"multiIf(NOT has({given}, 0), {READ}, has({given}, 1), {REQUIRED}, {MISSING})"
                    value = f"if({whole.state} = {MISSING}, CAST({value}, {type}), CAST({part}, {type}))"
                    state = f"if({whole.state} = {MISSING}, {state}, {its_state})"
                if whole or sent:
                    read[n] = _ColumnSql(value, state, notes)
        return lengths

    def _text(self, column: Column, cells: Mapping[str, str], paths: Paths, inside: exact_json.Paths) -> str | None:
        """Return SQL for a column's text, which for a Variant or Dynamic is JSON, or None if no field fills it."""
        is_mixed, found = families.is_mixed(column.type), []
        for name, *path in sorted(paths.get(column.name, []), key=lambda path: (_is_wrappers(path), len(path))):
            if not path:
                found.append(self._as_json(name, cells[name]) if is_mixed else cells[name])
            elif column.name in self.rules.settings.fields:
                found.append(inside.text_at(cells[name], path, as_json=is_mixed))
            else:
                document = f"if(has({STRINGS}, {literal(name)}), '', ifNull({cells[name]}, ''))"
                found.append(inside.member_at(document, path, as_json=is_mixed))
        if column.type.name == "Nested" and (dotted := _as_object(column, cells, paths)):
            found.append(dotted)
        if not found:
            return None
        text = f"coalesce({', '.join(found)})" if len(found) > 1 else found[0]
        # A quoted empty cell is an empty string only where NULL could have been written.
        is_optional_text = scalars.is_text(column.type) and not column.type.nullable
        return f"nullIf({text}, '')" if self.delimiter and is_optional_text and self.rules.columns is None else text

    def _as_json(self, name: str, cell: str) -> str:
        if self.delimiter:
            return semistructured.cell_as_json(cell, self._style(Effort.PLAIN).separators)
        return f"if(has({STRINGS}, {literal(name)}), toJSONString({cell}), {cell})"

    def is_required(self, column: Column) -> bool:
        strict = self.rules.settings.missing_fields == "reject"
        if column.name in self.rules.required:
            return column.default is None
        return self.gets_zero(column) and (strict or not scalars.has_zero(column.type))

    def _reader(self, effort: Effort) -> Reader:
        return Reader(_family_of, self._style(effort), is_cell=bool(self.delimiter))

    def _style(self, effort: Effort) -> scalars.Style:
        settings = self.rules.settings
        rejects = settings.missing_fields == "reject", settings.unknown_fields == "reject"
        return scalars.Style(
            Separators.of(settings.decimal_mark, self.delimiter), settings.date_order, effort, *rejects
        )


def _is_wrappers(path: Sequence[str]) -> bool:
    return path[0].startswith(FROM_WRAPPER)


def _family_of(type: Type) -> Family:
    return _FAMILIES.get(type.family, _refuse)


def _refuse(_: Reader, type: Type, __: str, finish: Finish) -> str:
    return finish(Parts(zero(type), "0"))


def zero(type: Type) -> str:
    return f"defaultValueOfTypeName({literal(type.sql)})"


def _as_nested(name: str, parts: Sequence[Column]) -> Column:
    elements = [(each.type.bare.inner[0], each.default) for each in parts]
    inner = tuple(Type(containers.OPTIONAL, (type,)) if default else type for type, default in elements)
    return Column(name, Type("Nested", inner, labels=tuple(each.name.partition(".")[2] for each in parts)))


def _as_object(column: Column, cells: Mapping[str, str], paths: Paths) -> str | None:
    """Return SQL that joins the dotted fields of a Nested column into one object, or is NULL if an event has none."""
    arrays = {
        label: f"coalesce({', '.join(cells[path[0]] for path in found)})"
        for label in column.type.labels
        if (found := paths.get(f"{column.name}.{label}"))
    }
    if not arrays:
        return None
    # Text that is not one JSON value could pose as several members.
    array = f"arrayMap(__json -> if(isValidJSON(__json), __json, 'false'), [{exact_json.from_literal('__array')}])[1]"
    member = f"if(__array = '', '', toJSONString(__label) || ':' || {array})"
    texts = ", ".join(f"ifNull({text}, '')" for text in arrays.values())
    members = (
        f"arrayFilter(__m -> __m != '', arrayMap((__label, __array) -> {member}, {literal([*arrays])}, [{texts}]))"
    )
    return f"nullIf('{{' || arrayStringConcat({members}, ',') || '}}', '{{}}')"
