"""From a batch of bytes to checked, typed rows in memory. The engine does the work; this writes the SQL."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import compress

import numpy
import pyarrow as pa

from rollhouse.engine import Engine
from rollhouse.errors import InputError, WarehouseError
from rollhouse.ingest import values
from rollhouse.ingest.batch import Batch, Layout, Rejection, excerpt
from rollhouse.ingest.fields import NO_MATCH, Matcher
from rollhouse.ingest.lines import Lines, numbered
from rollhouse.ingest.numbers import Marks
from rollhouse.ingest.screen import IN_ORDER, Events, Shape, screen_delimited, screen_json, shapes_by_row
from rollhouse.ingest.values import Effort
from rollhouse.project.pipeline import Pipeline
from rollhouse.project.settings import SourceSettings
from rollhouse.sql.statement import Column
from rollhouse.sql.text import Name, literal, quote, quote_all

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

# These make every cell arrive as the text that was sent.
_PARSING = (
    f"{IN_ORDER}, input_format_column_name_matching_mode = 'match_case', "
    "input_format_skip_unknown_fields = 1, input_format_csv_detect_header = 0, "
    "input_format_tsv_detect_header = 0, input_format_tsv_empty_as_default = 1, "
    "format_csv_allow_single_quotes = 0, compile_expressions = 0, compile_regular_expressions = 0"
)
_NOTHING = -1
_EFFORT_SECONDS = 60
"""How long one odd value makes its column slower to plan."""

Paths = dict[str, list[tuple[str, ...]]]


@dataclass
class Rows:
    """A converted batch. Its `table` has a row for each event, numbered by `__row`."""

    events: Events
    table: str = ""
    columns: str = ""
    query: str = ""
    bad: set[int] = field(default_factory=set)
    ignored: Counter[str] = field(default_factory=Counter)
    defaulted: Counter[str] = field(default_factory=Counter)

    def good(self, values: Sequence[int] | None = None) -> Sequence[int]:
        """The numbers of the rows that are not rejected, or their entries in `values`."""
        values = range(len(self.events.lines)) if values is None else values
        return numpy.delete(numbered(values), list(self.bad)).tolist() if self.bad else values

    def select(self, span: Sequence[int]) -> str:
        """The table's columns for `span`, a run of the good rows."""
        first, last = (span[0], span[-1]) if span else (1, 0)
        rejected = [row for row in self.bad if first < row < last]
        skip = f" AND __row NOT IN (SELECT arrayJoin({literal(rejected)}))" if rejected else ""
        return f"{self.query} WHERE __row BETWEEN {first} AND {last}{skip} SETTINGS max_threads = 1"

    def reject(self, row: int, cause: str, detail: str = "") -> None:
        self.bad.add(row)
        self.events.rejections.append(Rejection(self.events.event(row), cause, detail))


class Converter:
    """Converts batches for one table, as the table and its settings are now."""

    def __init__(self, engine: Engine, pipeline: Pipeline, table: Name, settings: SourceSettings) -> None:
        self._engine = engine
        self._table = pipeline.table(table)
        self._settings = settings
        self.matcher = Matcher(self._table, settings)
        self._virtual = _virtual_columns(pipeline, table)
        self._efforts: dict[str, Effort] = {}
        self._efforts_since = time.monotonic()
        self._structure = "", ""

    def is_for(self, pipeline: Pipeline, settings: SourceSettings) -> bool:
        name = self._table.name
        same_table = pipeline.table(name).columns == self._table.columns
        return same_table and settings == self._settings and _virtual_columns(pipeline, name) == self._virtual

    def convert(self, batch: Batch, decode: Callable[[Events], None], scratch: str) -> Rows:
        """`decode` turns Avro into JSON. The caller drops the result's table from `scratch`."""
        rows = Rows(Events(batch.messages, range(len(batch.messages)), rejections=[*batch.rejections]))
        events, layout = rows.events, batch.layout
        if layout.format == "AvroConfluent":
            decode(events)
        if events.lines and layout.is_delimited:
            screen_delimited(self._engine, events, layout, layout.header or self.matcher.positional)
        elif events.lines:
            screen_json(self._engine, events, layout)
        whole = layout.format == "JSONAsString"
        paths: Paths = {self.matcher.columns[0].name: [("line",)]} if whole else self._match(batch, rows)
        if events.lines:
            rows.table = f"{scratch}.batch_{uuid.uuid4().hex}"
            try:
                self._read(batch, rows, paths)
            except BaseException:
                self._engine.execute(f"DROP TABLE IF EXISTS {rows.table}")
                raise
        return rows

    def _match(self, batch: Batch, rows: Rows) -> Paths:
        """Decide once for each shape. Events of a shape that cannot be used are rejected."""
        events = rows.events
        paths: Paths = defaultdict(list)
        faults: dict[Shape, tuple[str, str]] = {}
        for shape, count in events.shapes.items():
            match = self.matcher.match(shape)
            if match.fault:
                faults[shape] = match.fault
                continue
            rows.ignored.update(dict.fromkeys(match.ignored, count))
            for column, path in match.fields.items():
                if path not in paths[column]:
                    paths[column].append(path)
        if (
            batch.fit_required
            and faults
            and not paths
            and {cause for cause, _ in faults.values()} == {NO_MATCH}
        ):
            raise InputError(": ".join(next(iter(faults.values()))))
        if faults:
            alike = len(events.shapes) == 1
            shapes = [*events.shapes] * len(events.lines) if alike else shapes_by_row(self._engine, events)
            rejected = [row for row, shape in enumerate(shapes) if shape in faults]
            events.rejections += [Rejection(events.event(row), *faults[shapes[row]]) for row in rejected]
            events.replace({row: [] for row in rejected})
        return paths

    def _read(self, batch: Batch, rows: Rows, paths: Paths) -> None:
        columns, events = self.matcher.columns, rows.events
        virtual = self._virtual if batch.virtual else []
        with ExitStack() as stack:
            source, cells = self._source(stack, batch.layout, events, paths)
            if batch.virtual and virtual:
                arrays = {
                    f"__k{n}": pa.array(batch.virtual(name, events.messages), VIRTUAL[name][0])
                    for n, name in enumerate(virtual)
                }
                source += f" AS e PASTE JOIN {stack.enter_context(self._engine.arrow(pa.table(arrays)))} AS k"
            if time.monotonic() - self._efforts_since > _EFFORT_SECONDS:
                self._efforts, self._efforts_since = {}, time.monotonic()
            efforts = dict(self._efforts)
            while True:
                select = self._conversion(batch.layout, cells, paths, efforts, len(virtual))
                self._fill(rows.table, select, source, batch.layout)
                missing = ", ".join(f"countIf(__s{n} = 1 AND __bad = 0)" for n in range(len(columns)))
                unread = ", ".join(f"max(__s{n} = 2)" for n in range(len(columns)))
                count, bad_count, missing_counts, has_unread = self._engine.rows(
                    f"SELECT count(), countIf(__bad != 0), [{missing}], [{unread}] FROM {rows.table} "
                    "SETTINGS max_threads = 1, compile_aggregate_expressions = 0"
                )[0]
                raised = efforts | {
                    column.name: values.more_effort(column.type, efforts.get(column.name, Effort.PLAIN))
                    for column in compress(columns, has_unread)
                }
                if raised == efforts:
                    break
                efforts = self._efforts = raised
                self._engine.execute(f"DROP TABLE {rows.table}")
        if count != len(events.lines):
            raise WarehouseError(f"the engine read {count} rows from {len(events.lines)} events")
        bad = f"SELECT __row, __bad, __text FROM {rows.table} WHERE __bad != 0 SETTINGS max_threads = 1"
        for row, position, text in self._engine.rows(bad) if bad_count else ():
            rows.reject(row, *self._explain(batch.layout, position, text))
        lacking = {column.name: n for column, n in zip(columns, missing_counts, strict=True) if n}
        rows.defaulted.update(
            {c.name: lacking[c.name] for c in columns if c.name in lacking and _gets_zero(c)}
        )
        rows.columns = quote_all([*(column.name for column in columns), *virtual])
        rows.query = f"{self._completion(lacking, virtual)} FROM {rows.table}"

    def _fill(self, table: str, select: str, source: str, layout: Layout) -> None:
        query = (
            f"{select} FROM {source} SETTINGS {_PARSING}, format_csv_delimiter = {literal(layout.delimiter)}, "
            f"input_format_csv_allow_whitespace_or_tab_as_delimiter = {layout.delimiter.isspace():d}"
        )
        # Planning is most of a small batch's cost, and CREATE ... AS SELECT would plan twice.
        known, structure = self._structure
        if known != select:
            structure = ", ".join(
                f"{name} {type}" for name, type, *_ in self._engine.rows(f"DESCRIBE ({query})")
            )
            self._structure = select, structure
        self._engine.execute(
            f"CREATE TABLE {table} ({structure}) ENGINE = Memory; INSERT INTO {table} {query}"
        )

    def _source(
        self, stack: ExitStack, layout: Layout, events: Events, paths: Paths
    ) -> tuple[str, dict[str, str]]:
        """A table expression with the text of each field, and the name that each field has in it."""
        lines = events.lines
        if layout.format == "JSONAsString":
            lines = [line.strip() for line in lines]
        path = stack.enter_context(self._engine.file(Lines.of(lines).data))
        if layout.format == "JSONAsString":
            return f"file({path}, LineAsString)", {"line": "line"}
        if layout.is_delimited:
            header = next(iter(events.shapes))
            names = [f"c{n}" for n in range(len(header))]
            cells = dict(zip(header, names, strict=True))
        else:
            cells = {each[0]: quote(each[0]) for found in paths.values() for each in found}
            names = list(cells.values())
        structure = ", ".join(f"{name} Nullable(String)" for name in names)
        return (
            f"file({path}, {layout.format if layout.is_delimited else 'JSONEachRow'}, {literal(structure)})",
            cells,
        )

    def _conversion(
        self, layout: Layout, cells: dict[str, str], paths: Paths, efforts: dict[str, Effort], virtual: int
    ) -> str:
        """For column n, `__v` is its value and `__s` its state: 0 read, 1 missing, 2 unreadable, 3 required."""
        select, checks, texts, present = ["rowNumberInAllBlocks() AS __row"], [], [], []
        for n, column in enumerate(self.matcher.columns):
            absent = 3 if self._is_required(column) else 1
            found = [
                values.extract(column.type, f"ifNull({cells[name]}, '')", tuple(path))
                if path
                else cells[name]
                for name, *path in paths.get(column.name, [])
            ]
            if not found:
                select.append(
                    f"{absent} AS __s{n}, defaultValueOfTypeName({literal(column.type.sql)}) AS __v{n}"
                )
            else:
                text = f"coalesce({', '.join(found)})" if len(found) > 1 else found[0]
                text = f"nullIf({text}, '')" if layout.is_delimited and not column.type.nullable else text
                style = self._style(layout, efforts.get(column.name, Effort.PLAIN))
                value, ok = values.read(column.type, f"__t{n}", style, f"__n{n}")
                missing = values.is_missing(column.type, f"__c{n}")
                texts.append(f"{text} AS __c{n}, ifNull(__c{n}, '') AS __t{n}")
                select.append(f"{value} AS __v{n}, multiIf({missing}, {absent}, {ok}, 0, 2) AS __s{n}")
                present.append(f"isNotNull(__c{n})")
            if found or absent == 3:
                checks.append((n, f"leftUTF8(__t{n}, 100)" if found else "''"))
        # An envelope such as {"after": null} has the field, and nothing at the paths inside it.
        nested = any(len(path) > 1 for found in paths.values() for path in found)
        hollow = f"NOT ({' OR '.join(present)}), {_NOTHING}, " if nested else ""
        select.append(f"multiIf({hollow}{''.join(f'__s{n} > 1, {n + 1}, ' for n, _ in checks)}0) AS __bad")
        select.append(f"multiIf({''.join(f'__s{n} > 1, {text}, ' for n, text in checks)}'') AS __text")
        select += [f"__k{n}" for n in range(virtual)]
        return f"WITH {', '.join(texts)} SELECT {', '.join(select)}"

    def _completion(self, lacking: dict[str, int], virtual: list[str]) -> str:
        """The SELECT that fills in what is missing. A DEFAULT may use any other column."""
        named = [
            f"CAST({column.default.sql}, {literal(column.type.sql)}) AS {quote(column.name)}"
            for column in self._table.columns.values()
            if lacking and column.default and not column.insertable and column.name not in virtual
        ]
        for n, column in enumerate(self.matcher.columns):
            type = literal(column.type.sql)
            value = f"__v{n}"
            if column.name in lacking:
                default = column.default.sql if column.default else f"defaultValueOfTypeName({type})"
                value = f"if(__s{n} = 1, CAST({default}, {type}), CAST({value}, {type}))"
            named.append(f"CAST({value}, {type}) AS {quote(column.name)}")
        named += [f"{VIRTUAL[name][1].format(f'__k{n}')} AS {quote(name)}" for n, name in enumerate(virtual)]
        return (
            f"WITH {', '.join(named)} SELECT {quote_all([*(c.name for c in self.matcher.columns), *virtual])}"
        )

    def _is_required(self, column: Column) -> bool:
        strict = self._settings.missing_fields == "reject"
        return _gets_zero(column) and (strict or not values.has_zero(column.type))

    def _style(self, layout: Layout, effort: Effort) -> values.Style:
        mark = self._settings.decimal_mark
        # In JSON a point is always the decimal mark, for bare numbers arrive as text too.
        group = {".": ",", ",": "." if layout.is_delimited else ""}.get(mark, "")
        comma = mark == "," or (layout.is_delimited and mark == "unset")
        likely = mark == "," or (layout.is_delimited and layout.delimiter == ";")
        return values.Style(Marks(comma, group, likely), self._settings.date_order, effort)

    def _explain(self, layout: Layout, position: int, text: str) -> tuple[str, str]:
        if position == _NOTHING:
            return NO_MATCH, "the event has nothing at the paths that `fields` gives"
        column = self.matcher.columns[position - 1]
        if not text:
            return f"{column.name} is missing", "send it, or give the column a DEFAULT"
        advice = values.advice(column.type, text, self._style(layout, Effort.ALL))
        return f"{column.name} is not a valid {column.type.bare.sql}", excerpt(text) + advice


def _virtual_columns(pipeline: Pipeline, table: Name) -> list[str]:
    """Only those that a view reads, for each costs Python time for every message."""
    read = {name for view in pipeline.views_from(table) for name in view.select.columns}
    if read & (headers := {"_headers.name", "_headers.value"}):
        read |= headers  # The engine wants the two arrays equally long.
    return [name for name in VIRTUAL if name in read and not pipeline.tables[table].columns[name].insertable]


def _gets_zero(column: Column) -> bool:
    return column.default is None and not column.type.nullable
