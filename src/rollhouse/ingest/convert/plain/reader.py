"""Reading a batch whose lines are mostly plain."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from rollhouse.errors import EngineError
from rollhouse.ingest.batch import VirtualValues
from rollhouse.ingest.convert import semistructured
from rollhouse.ingest.convert.plain import values
from rollhouse.ingest.convert.plain.form import Form, form_of
from rollhouse.ingest.convert.plain.outline import NotPlainError, Outline
from rollhouse.ingest.convert.row_sql import Conversion, zero
from rollhouse.ingest.convert.rows import ANY_SIZE, Rows
from rollhouse.ingest.convert.value_reader import MISSING, READ
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats.events import IN_ORDER, Events
from rollhouse.ingest.formats.lines import Lines
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal, quote, quote_all

_SETTINGS = (
    f"{IN_ORDER}, {ANY_SIZE}, input_format_column_name_matching_mode = 'match_case', "
    "date_time_input_format = 'best_effort', input_format_read_datetime_number_as_raw_value = 1"
)
_PARSED_AHEAD = 1 << 20
"""A batch of more bytes is parsed into a table outside the fence. A smaller one is parsed as the stage takes it."""
_SAMPLES = 16
_ROUNDS = 3
_MOST_SKIPPED = 31


class PlainReader:
    """Learns the form of one table's events. What it has learnt changes the speed of a batch, and never its result."""

    def __init__(self, engine: LocalEngine, matcher: Matcher) -> None:
        self._engine, self._matcher = engine, matcher
        self._form: Form | None = None
        self._misses = self._to_skip = 0

    def read(
        self, conversion: Conversion, rows: Rows, virtual: VirtualValues | None, check: Callable[[Events], Rows]
    ) -> bool:
        """Fill `rows`, with `check` converting the lines that are not plain. Return False if that would not pay."""
        if self._to_skip > 0:
            self._to_skip -= 1
            return False
        if (lines := rows.events.json_lines()) is None:
            return False
        try:
            form, others = self._sort(conversion, lines)
            checked = check(replace(rows.events.only(others), shapes=Counter())) if others else None
            if checked:
                rows.resources.callback(checked.close)
            _Reading(self._engine, conversion, form, rows, lines, others, checked).run(virtual)
        except (NotPlainError, EngineError):
            rows.close()
            self._form, self._to_skip, self._misses = None, self._misses, min(2 * self._misses + 1, _MOST_SKIPPED)
            return False
        self._misses = 0
        return True

    def _sort(self, conversion: Conversion, lines: Lines) -> tuple[Form, list[int]]:
        """Return a form that at least half of the lines have, and the numbers of the other lines."""
        form, most = self._form, len(lines) // 2

        def not_of(form: Form) -> list[int]:
            return lines.numbers_at(list(islice(form.other_lines(lines.data), most + 1)))

        others: Sequence[int] = not_of(form) if form else range(len(lines))
        for _ in range(_ROUNDS):
            wider = self._widened(form, conversion, [lines[n] for n in others[:: len(others) // _SAMPLES + 1]])
            if wider is None:
                break
            self._form, form, others = wider, wider, not_of(wider)
        if form is None or len(others) > most:
            raise NotPlainError
        return form, list(others)

    def _widened(self, form: Form | None, conversion: Conversion, samples: list[bytes]) -> Form | None:
        """Return a form that has the keys of as many `samples` as it can, or None if that is still `form`."""
        wider = form
        for line in samples:
            with suppress(NotPlainError):
                outline = (wider.outline if wider else Outline()).with_line(line)
                if not wider or outline != wider.outline:
                    wider = form_of(outline, conversion, self._matcher)
        return None if wider is None or (form and wider.pattern == form.pattern) else wider


class _Reading:
    """One batch. Each line that is not plain is replaced by `{}`, so that every row keeps its number."""

    def __init__(
        self,
        engine: LocalEngine,
        conversion: Conversion,
        form: Form,
        rows: Rows,
        lines: Lines,
        others: list[int],
        checked: Rows | None,
    ) -> None:
        self._engine, self._conversion, self._form, self._rows = engine, conversion, form, rows
        self._others, self._checked, self._plain_count = others, checked, len(lines) - len(others)
        self._data = lines.with_each(others, b"{}")
        self._absent = {column.name for column in conversion.table.insertable} - form.columns.keys()
        self._places = self._places_of(checked) if checked else {}
        """For each good row of `checked`, its number in the batch."""

    def run(self, virtual: VirtualValues | None) -> None:
        """Fill the rows. If this raises, only their resources have changed."""
        engine, conversion, rows, checked = self._engine, self._conversion, self._rows, self._checked
        path = rows.resources.enter_context(engine.file(self._data))
        settings = ", ".join([_SETTINGS, *[semistructured.SETTINGS] * conversion.has_json])
        source = f"file({path}, JSONEachRow, {literal(self._form.structure)})"
        lacking = self._absent | (checked.lacking if checked and self._places else set())
        query = self._plain_rows(lacking, source, virtual)
        if checked and self._places:
            query = self._with_checked_rows(query, lacking, checked)
        table = f"({query} SETTINGS {settings})"
        if self._places or len(self._data) > _PARSED_AHEAD:
            rows.own_table(engine)
            # CREATE ... AS SELECT would plan twice.
            engine.execute(
                f"CREATE TABLE {rows.table} ({self._structure(lacking)}) ENGINE = Memory; "
                f"INSERT INTO {rows.table} {query} SETTINGS {settings}"
            )
            table = rows.table
        elif not (self._others or conversion.virtual or conversion.rules.envelope):
            rows.shortcut = quote_all(self._form.columns), self._all_rows(source, settings)
        rows.table, rows.is_checked = table, table == rows.table
        rows.select_from_table(conversion, lacking)
        rows.bad = set(self._others) - set(self._places.values())
        self._count_fields()
        if checked:
            rows.events.rejections += checked.events.rejections
            rows.ignored += checked.ignored
            rows.defaulted += checked.defaulted

    def _places_of(self, checked: Rows) -> Mapping[int, int]:
        messages, found = self._rows.events.messages, checked.events.messages
        numbers = [messages[row] for row in self._others]
        if len(set(found)) < len(found) or len(set(numbers)) < len(numbers):
            raise NotPlainError  # A message holds several events.
        return {row: self._others[bisect_left(numbers, found[row])] for row in checked.good()}

    def _type_of(self, column: Column) -> str:
        return (values.as_read(column.type) if column.name in self._form.columns else column.type.plain).sql

    def _structure(self, lacking: set[str]) -> str:
        """Return the columns of `_plain_rows`, with their types."""
        columns = ["__row UInt64", "__bad UInt8"]
        for n, column in self._conversion.numbered_insertable:
            columns += [f"__v{n} {self._type_of(column)}", *[f"__s{n} UInt8"] * (column.name in lacking)]
        return ", ".join(columns + self._conversion.virtual_structure)

    def _all_rows(self, source: str, settings: str) -> str:
        """Return a query for just the columns that events fill. The engine fills the others, as in any INSERT."""
        columns = self._form.columns
        if all(sql == quote(name) for name, sql in columns.items()):
            return f"SELECT {quote_all(columns)} FROM (SELECT * FROM {source} SETTINGS {settings})"
        inner = ", ".join(f"{sql} AS __v{n}" for n, sql in enumerate(columns.values()))
        outer = ", ".join(f"__v{n} AS {quote(name)}" for n, name in enumerate(columns))
        return f"SELECT {outer} FROM (SELECT {inner} FROM {source} SETTINGS {settings})"

    def _plain_rows(self, lacking: set[str], source: str, virtual: VirtualValues | None) -> str:
        """Return a query with the columns that `row_sql` gives a table of rows."""
        conversion, rows = self._conversion, self._rows
        is_other = f"__row IN (SELECT arrayJoin({literal(self._others)}))" if self._others else "0"
        select = ["rowNumberInAllBlocks() AS __row", f"{is_other} AS __bad"]
        for n, column in conversion.numbered_insertable:
            value = self._form.columns.get(column.name) or zero(column.type)
            select.append(
                f"CAST({value}, {literal(self._type_of(column))}) AS __v{n}" if self._places else f"{value} AS __v{n}"
            )
            select += [f"{MISSING if column.name in self._absent else READ} AS __s{n}"] * (column.name in lacking)
        if virtual and conversion.virtual:
            beside = self._engine.arrow(conversion.virtual_table(virtual, rows.events.messages))
            source += f" AS __events PASTE JOIN {rows.resources.enter_context(beside)} AS __beside"
        return f"SELECT {', '.join(select + conversion.virtual_inputs)} FROM {source}"

    def _with_checked_rows(self, plain: str, lacking: set[str], checked: Rows) -> str:
        """Return a query for the rows of `plain` and the good ones of `checked`, in the order in which they came."""
        places = self._places
        select = [f"transform(__row, {literal([*places])}, {literal([*places.values()])}, toUInt64(0))", "0"]
        for n, column in self._conversion.numbered_insertable:
            select.append(f"CAST(__v{n}, {literal(self._type_of(column))})")
            select += [f"__s{n}" if column.name in checked.lacking else str(READ)] * (column.name in lacking)
        good = f"SELECT {', '.join(select + self._conversion.virtual_inputs)} FROM {checked.table} WHERE __bad = 0"
        return f"SELECT * FROM (SELECT * FROM ({plain}) WHERE __bad = 0 UNION ALL {good}) ORDER BY __row"

    def _count_fields(self) -> None:
        conversion, form, rows, count = self._conversion, self._form, self._rows, self._plain_count
        found = {name: self._data.count(f'"{name}":'.encode()) for name in form.counted}
        rows.ignored += Counter({name: found.get(name, count) for name in form.ignored})
        lacked = {column.name: count - found[name] for name, column in form.counted.items() if column}
        lacked |= dict.fromkeys(self._absent, count)
        zeroed = filter(conversion.gets_zero, conversion.table.insertable)
        rows.defaulted += Counter({column.name: lacked.get(column.name, 0) for column in zeroed})
