"""Running the queries that read one batch's events into a table of typed rows."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollhouse.errors import EngineError
from rollhouse.ingest.batch import VirtualValues
from rollhouse.ingest.bisection import bisect_failures
from rollhouse.ingest.convert import families, scalars, semistructured
from rollhouse.ingest.convert.row_sql import STRINGS, Conversion, Paths, Query
from rollhouse.ingest.convert.rows import ANY_SIZE, Rows
from rollhouse.ingest.convert.scalars import Effort
from rollhouse.ingest.convert.value_reader import ALONE, DEFAULTED, IGNORED, MISSING, UNREADABLE
from rollhouse.ingest.formats.events import Events
from rollhouse.ingest.formats.lines import is_utf8
from rollhouse.sql import exact_json
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import literal

_EFFORT_SECONDS = 60
"""How long a column is read with more spellings, and so is slower to plan, after one value needed them."""
_CHECKED_BATCHES = 8
"""After a bad or a missing value, this many batches in a row must have none before the quick query is tried again."""


@dataclass
class Hints:
    """What earlier batches for a table needed. They change the speed of the next batch, and never its result."""

    efforts: dict[str, Effort] = field(default_factory=dict)
    efforts_since: float = field(default_factory=time.monotonic)
    structures: dict[Query, str] = field(default_factory=dict)
    """The columns in the result of each recent query."""
    batches_to_check: int = 0
    """How many more batches skip the quick query."""


class _Source(NamedTuple):
    """A table expression with the text of each field, the column that each field has in it, and its settings."""

    sql: str
    columns: Mapping[str, str]
    settings: str

    @property
    def row_by_row(self) -> "_Source":
        return self._replace(settings=f"{self.settings}, max_block_size = 1")


class ReadError(Exception):
    """The query that reads a batch has failed, and one of its events may be the cause."""

    def __init__(self, error: EngineError, query: Query, settings: str) -> None:
        self.error, self.query, self.settings = error, query, settings


@dataclass(frozen=True)
class BatchReader:
    engine: LocalEngine
    conversion: Conversion
    hints: Hints
    rows: Rows
    paths: Paths
    virtual_values: VirtualValues | None

    def read(self) -> None:
        """Fill `rows`, and reject those with a value that does not fit. On ReadError, `rows` is left as it was."""
        conversion, rows, hints = self.conversion, self.rows, self.hints
        if time.monotonic() - hints.efforts_since > _EFFORT_SECONDS:
            hints.efforts, hints.efforts_since = {}, time.monotonic()
        with self._source(rows.events) as source:
            bad, missing = self._read_if_all_good(source) or self._read_and_check(source)
        why = f"__bad, {conversion.states}[__bad], left(__text, 400), __notes"
        for row, *fault in self.engine.rows(f"SELECT __row, {why} FROM {rows.table} WHERE __bad != 0") if bad else ():
            rows.reject(row, *conversion.explain(*fault))
        lacking = {column: n for column, n in zip(conversion.columns, missing, strict=True) if n}
        rows.defaulted.update({column.name: n for column, n in lacking.items() if conversion.gets_zero(column)})
        rows.select_from_table(conversion, {column.name for column in lacking})

    def find_unparsable(self, failure: ReadError) -> dict[int, tuple[str, str]]:
        """Return the rows on which the failed query fails alone, twice, each with a cause and a detail.

        Validation should have left no such row; this keeps one that it missed from stopping its source.
        If the query also fails on an event without values, no row is the cause.
        """
        events, table = self.rows.events, self.rows.table

        def attempt(part: Events) -> EngineError | None:
            try:
                with self._source(part) as source:
                    self._fill(table, failure.query, source._replace(settings=failure.settings))
                _check_count(self.engine.value(f"SELECT count() FROM {table}"), part, failure.query, source)
            except ReadError as again:
                return again.error
            return None

        if attempt(replace(events.only([0]), lines=[events.empty_line()])):
            return {}
        return {
            span[0]: ("the engine cannot parse the event", str(again).partition(": (")[0][:300])
            for span, error in bisect_failures(range(len(events.lines)), lambda span: attempt(events.only(span)))
            if error and (again := attempt(events.only(span)))
        }

    def _read_if_all_good(self, source: _Source) -> tuple[int, Sequence[int]] | None:
        """Try the quick query. Return what `_read_and_check` would, or None if a row has a bad or missing value."""
        conversion, table = self.conversion, self.rows.table
        if self.hints.batches_to_check:
            return None
        if not (query := conversion.quick_query(source.columns, self.paths, self.hints.efforts)):
            return None
        self._fill(table, query, source)
        count, bad = self.engine.rows(f"SELECT count(), sum(__bad) FROM {table} SETTINGS max_threads = 1")[0]
        _check_count(count, self.rows.events, query, source)
        return None if bad else (0, [0 if self.paths.get(each.name) else count for each in conversion.columns])

    def _read_and_check(self, source: _Source) -> tuple[int, Sequence[int]]:
        """Run the full query. Return the number of bad rows, and for each column that of good rows that lack it."""
        conversion, table, hints, efforts = self.conversion, self.rows.table, self.hints, self.hints.efforts
        while True:
            query = conversion.full_query(source.columns, self.paths, efforts)
            self._fill(table, query, source)
            if conversion.has_json and self._depends_on_other_rows(query):
                self._fill(table, query, source.row_by_row)
            count, bad, missing, unreadable = self.engine.rows(
                f"SELECT count(), countIf(__bad != 0), "
                f"sumForEach(arrayMap(s -> s = {MISSING} AND __bad = 0, {conversion.states} AS __states)), "
                f"maxForEach(arrayMap(s -> s = {UNREADABLE}, __states)) FROM {table} SETTINGS max_threads = 1"
            )[0]
            _check_count(count, self.rows.events, query, source)
            if not (bad and (raised := self._more_effort(efforts, unreadable, source))):
                break
            efforts = hints.efforts = efforts | raised
        if conversion.has_notes:
            self._count_notes()
        has_gaps = any(n and self.paths.get(each.name) for each, n in zip(conversion.columns, missing, strict=True))
        hints.batches_to_check = _CHECKED_BATCHES if bad or has_gaps else max(0, hints.batches_to_check - 1)
        return bad, missing

    def _depends_on_other_rows(self, query: Query) -> bool:
        """Whether a JSON value may differ in a block of its own. A bad row that stays as bad alone does not count."""
        table, alone = self.rows.table, f"{self.rows.table}_alone"
        is_noted = f"arrayExists(note -> endsWith(note, '{ALONE}'), __notes)"
        faults = dict(map(tuple, self.engine.rows(f"SELECT __row, __bad FROM {table} WHERE {is_noted} ORDER BY 1")))
        if not faults or 0 in faults.values():
            return bool(faults)
        try:
            with self._source(self.rows.events.only([*faults])) as source:
                self._fill(alone, query, source.row_by_row)
            return self.engine.rows(f"SELECT __bad FROM {alone} ORDER BY __row") != [[n] for n in faults.values()]
        finally:
            self.engine.execute(f"DROP TABLE IF EXISTS {alone}")

    def _count_notes(self) -> None:
        """Count the missing and the unknown elements of tuples along with the missing and the unknown fields."""
        rows = self.rows
        counters = {DEFAULTED: rows.defaulted, IGNORED: rows.ignored}
        for note, count in self.engine.rows(
            f"SELECT arrayJoin(arrayDistinct(__notes)) AS note, count() FROM {rows.table} WHERE __bad = 0 GROUP BY note"
        ):
            if note[-1] in counters:
                counters[note[-1]][note[:-1]] += count

    def _more_effort(self, efforts: dict[str, Effort], unreadable: list[int], source: _Source) -> dict[str, Effort]:
        """Return higher efforts for the columns with unreadable values, or none if that would save no row.

        Only the rejected values are tried with all spellings, which is cheaper than reading the batch again.
        """
        conversion, rows = self.conversion, self.rows
        columns = {
            n + 1: column
            for n, column in enumerate(conversion.columns)
            if unreadable[n] and efforts.get(column.name) is not Effort.ALL and not families.is_mixed(column.type)
        }
        alike = defaultdict(list)
        for position in self.engine.value(f"SELECT groupUniqArray(__bad) FROM {rows.table}") if columns else ():
            if position in columns:
                alike[columns[position].type.bare].append(position)
        saved = (
            f"SELECT 1 FROM (SELECT __text FROM {rows.table} WHERE has({literal(positions)}, __bad) "
            f"LIMIT {len(rows.events.lines)}) WHERE {conversion.can_read(type, Effort.ALL)} LIMIT 1 "
            f"SETTINGS {source.settings}"
            for type, positions in alike.items()
        )
        if not any(map(self.engine.rows, saved)):
            return {}
        return {c.name: scalars.more_effort(c.type, efforts.get(c.name, Effort.PLAIN)) for c in columns.values()}

    def _fill(self, table: str, query: Query, source: _Source) -> None:
        """Create `table` anew, with the result of `query` over `source`."""
        select = f"{query.head} {source.sql}{query.tail} SETTINGS {source.settings}"
        # Planning is most of a small batch's cost, and CREATE ... AS SELECT would plan twice.
        if not (structure := self.hints.structures.get(query)):
            described = self.engine.rows(f"DESCRIBE ({select}) SETTINGS {ANY_SIZE}")
            structure = ", ".join(f"{name} {type}" for name, type, *_ in described)
            self.hints.structures = dict([*self.hints.structures.items(), (query, structure)][-4:])
        try:
            self.engine.execute(
                f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({structure}) ENGINE = Memory; "
                f"INSERT INTO {table} {select}"
            )
        except EngineError as error:
            if is_transient(error):
                raise
            raise ReadError(error, query, source.settings) from None

    @contextmanager
    def _source(self, events: Events) -> Iterator[_Source]:
        """Hand `events` to the engine, along with their virtual columns and the names of their string fields."""
        engine, conversion = self.engine, self.conversion
        input = events.engine_input([path[0] for paths in self.paths.values() for path in paths])
        settings = f"{input.settings}, {ANY_SIZE}"
        with ExitStack() as stack:
            sql = f"file({stack.enter_context(engine.file(input.data))}, {input.format}, {literal(input.structure)})"
            columns = input.columns
            if any(name.startswith("__") for name in columns) and not conversion.delimiter:  # As our aliases do.
                renamed = {cell: f"`__field {n}`" for n, cell in enumerate(dict.fromkeys(columns.values()))}
                sql = f"(SELECT {', '.join(f'{cell} AS {alias}' for cell, alias in renamed.items())} FROM {sql})"
                columns = {name: renamed[cell] for name, cell in columns.items()}
            if conversion.has_json:
                sql = f"(SELECT * FROM {sql} SETTINGS {semistructured.SOURCE_SETTINGS})"
                settings += f", {semistructured.SETTINGS}"
            if events.layout.binary and conversion.reads_nested(self.paths) and not is_utf8(input.data):
                settings += ", allow_simdjson = 0"  # That parser takes only UTF-8.
            beside = []
            if self.virtual_values and conversion.virtual:
                beside.append(
                    stack.enter_context(engine.arrow(conversion.virtual_table(self.virtual_values, events.messages)))
                )
            if conversion.needs_strings(self.paths):
                path = stack.enter_context(engine.file(input.data))
                strings = exact_json.string_fields("toValidUTF8(line)")
                beside.append(f"(SELECT {strings} AS {STRINGS} FROM file({path}, LineAsString))")
            joins = "".join(f" PASTE JOIN {each} AS __beside{n}" for n, each in enumerate(beside))
            yield _Source(f"{sql} AS __events{joins}" if joins else sql, columns, settings)


def _check_count(count: int, events: Events, query: Query, source: _Source) -> None:
    if count != len(events.lines):
        error = EngineError(f"it finds {count} rows in {len(events.lines)} events", "INCORRECT_DATA")
        raise ReadError(error, query, source.settings)
