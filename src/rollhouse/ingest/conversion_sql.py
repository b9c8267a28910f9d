"""The SQL that turns a row of texts into a row of a table. Nothing here runs it.

For the table's column n, `__v` is the value, and `__s` one of the states below. `__bad` is 0, or 1 more
than the first column that makes the row a dead letter, and `__text` is that column's text.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from rollhouse.ingest import values
from rollhouse.ingest.batch import Layout, excerpt
from rollhouse.ingest.fields import NO_MATCH
from rollhouse.ingest.numbers import Marks
from rollhouse.ingest.rules import Rules
from rollhouse.ingest.values import Effort
from rollhouse.model.pipeline import Table
from rollhouse.sql import documents
from rollhouse.sql.statement import Column
from rollhouse.sql.text import literal, quote, quote_all

READ, MISSING, UNREADABLE, REQUIRED = range(4)
_HOLLOW = -1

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

Paths = Mapping[str, Sequence[tuple[str, ...]]]
"""For each column, the fields, with any path inside them, where a batch's events have its value."""


@dataclass(frozen=True)
class Conversion:
    table: Table
    rules: Rules
    layout: Layout
    virtual: Sequence[str]
    """The virtual columns to fill, from `__k0` and on."""

    @property
    def columns(self) -> list[Column]:
        return self.table.insertable

    @property
    def filled(self) -> str:
        stored = (column.name for column in self.columns if column.name not in self.rules.envelope)
        return quote_all([*stored, *self.virtual])

    def read(self, cells: Mapping[str, str], paths: Paths, efforts: Mapping[str, Effort]) -> tuple[str, str]:
        """The query that reads and checks, before and after its table. `cells` gives the SQL for each field."""
        select, texts, inner, present = ["rowNumberInAllBlocks() AS __row"], [], [], []
        checks: dict[int, str] = {}
        nested = documents.Paths()
        for n, column in enumerate(self.columns):
            absent = REQUIRED if self._is_required(column) else MISSING
            if text := self._text(column, cells, paths, nested):
                style = self._style(efforts.get(column.name, Effort.PLAIN))
                value, ok = values.read(column.type, f"__t{n}", style, f"__n{n}")
                inner.append(f"{text} AS __c{n}")
                if document := values.as_document(column.type, f"assumeNotNull(__c{n})"):
                    value, ok = values.read(column.type, f"__d{n}", style, depth=1)
                    inner.append(f"{document} AS __d{n}")
                state = f"multiIf({values.is_missing(column.type, f'__c{n}')}, {absent}, {ok}, {READ}, {UNREADABLE})"
                texts.append(f"assumeNotNull(__c{n}) AS __t{n}")
                present.append(f"isNotNull(__c{n})")
                if absent == REQUIRED or ok != "1":
                    checks[n] = f"if(__s{n} = {UNREADABLE}, __t{n}, '')"
            else:
                value, state = f"defaultValueOfTypeName({literal(column.type.sql)})", str(absent)
                checks |= {n: "''"} if absent == REQUIRED else {}
            select.append(f"{value} AS __v{n}, {state} AS __s{n}")
        first_bad = [f"__s{n} > {MISSING}, {n + 1}" for n in checks]
        if is_nested := any(len(path) > 1 for found in paths.values() for path in found):
            # An envelope such as {"after": null} has the field, and nothing at the paths inside it.
            first_bad.insert(0, f"NOT ({' OR '.join(present)}), {_HOLLOW}")
        bad_text = ["__bad = 0, ''", *(f"__bad = {n + 1}, {text}" for n, text in checks.items())]
        select.append(f"multiIf({', '.join(first_bad)}, 0) AS __bad" if first_bad else "0 AS __bad")
        select.append(f"multiIf({', '.join(bad_text)}, '') AS __text")
        virtual = self._virtual_inputs
        outer = f"SELECT {', '.join(select + virtual)} FROM"
        if not is_nested and len(inner) == len(texts):
            return f"WITH {', '.join(inner + texts)} {outer}", ""
        # The engine plans an alias anew for each use, and a subquery's column once.
        before, after = nested.around()
        return f"WITH {', '.join(texts)} {outer} (SELECT {', '.join(inner + virtual)} FROM {before}", f"{after})"

    def read_clean(self, cells: Mapping[str, str], paths: Paths, efforts: Mapping[str, Effort]) -> str | None:
        """`read` for rows that have a good value at every path: its `__bad` only says that a row has not.

        It takes a third less time. None for nested paths, containers, and a required column without a path.
        """
        select, checks = ["rowNumberInAllBlocks() AS __row"], ["1"]
        for n, column in enumerate(self.columns):
            type, found = column.type, paths.get(column.name, [])
            if any(len(path) > 1 for path in found) if found else self._is_required(column):
                return None
            if not (text := self._text(column, cells, paths, documents.Paths())):
                select.append(f"defaultValueOfTypeName({literal(type.sql)}) AS __v{n}, {MISSING} AS __s{n}")
                continue
            if values.as_document(type, text):
                return None
            style = self._style(efforts.get(column.name, Effort.PLAIN))
            value, ok = values.read(type, f"assumeNotNull({text})", style, f"__n{n}")
            select.append(f"{value} AS __v{n}")
            # No word for a missing value reads as a number or a time.
            checks += [ok] if type.is_number or type.is_time else [ok, f"NOT {values.is_missing(type, text)}"]
        return f"SELECT {', '.join(select + self._virtual_inputs)}, NOT ({' AND '.join(checks)}) AS __bad FROM"

    def can_read(self, column: Column, effort: Effort) -> str:
        """Whether `__text` is a value of `column`."""
        return values.read(column.type, "__text", self._style(effort)).ok

    def complete(self, lacking: Collection[str], *, computed: bool = False) -> str:
        """The WITH clause that names the columns and fills in what is missing. A DEFAULT may use any other column."""
        named = [
            f"CAST({column.default.sql}, {literal(column.type.sql)}) AS {quote(column.name)}"
            for column in self.table.columns.values()
            if (lacking or computed) and column.default and not column.insertable and column.name not in self.virtual
        ]
        for n, column in enumerate(self.columns):
            type, value = literal(column.type.sql), f"__v{n}"
            if column.name in lacking:
                value = f"if(__s{n} = {MISSING}, CAST({column.default_or_zero.sql}, {type}), CAST({value}, {type}))"
            named.append(f"CAST({value}, {type}) AS {quote(column.name)}")
        named += [f"{VIRTUAL[name][1].format(f'__k{n}')} AS {quote(name)}" for n, name in enumerate(self.virtual)]
        return f"WITH {', '.join(named)}"

    def explain(self, bad: int, text: str) -> tuple[str, str]:
        """The cause and the detail for a row's `__bad` and `__text`."""
        if bad == _HOLLOW:
            return NO_MATCH, "the event has nothing at the paths that `fields` gives"
        column = self.columns[bad - 1]
        if not text:
            return f"{column.name} is missing", "send it, or give the column a DEFAULT"
        advice = values.advice(column.type, text, self.rules.settings)
        return f"{column.name} is not a valid {column.type.bare.sql}", excerpt(text) + advice

    @property
    def _virtual_inputs(self) -> list[str]:
        return [f"__k{n}" for n in range(len(self.virtual))]

    def _text(self, column: Column, cells: Mapping[str, str], paths: Paths, nested: documents.Paths) -> str | None:
        found = [
            nested.text_at(cells[name], path) if path else cells[name] for name, *path in paths.get(column.name, [])
        ]
        if not found:
            return None
        text = f"coalesce({', '.join(found)})" if len(found) > 1 else found[0]
        # A quoted empty cell is an empty string only where NULL could have been written.
        is_optional_text = values.is_text(column.type) and not column.type.nullable
        return f"nullIf({text}, '')" if self.layout.is_delimited and is_optional_text else text

    def _is_required(self, column: Column) -> bool:
        strict = self.rules.settings.missing_fields == "reject"
        if column.name in self.rules.required:
            return column.default is None
        return gets_zero(column) and (strict or not values.has_zero(column.type))

    def _style(self, effort: Effort) -> values.Style:
        mark, is_delimited = self.rules.settings.decimal_mark, self.layout.is_delimited
        # In JSON a point is always the decimal mark, for bare numbers arrive as text too.
        group = {".": ",", ",": "." if is_delimited else ""}.get(mark, "")
        comma = mark == "," or (is_delimited and mark == "unset")
        likely = mark == "," or (is_delimited and self.layout.delimiter == ";")
        return values.Style(Marks(comma, group, likely), self.rules.settings.date_order, effort)


def gets_zero(column: Column) -> bool:
    return column.default is None and not column.type.nullable
