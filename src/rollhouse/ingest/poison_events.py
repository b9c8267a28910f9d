"""Finding the events of a batch on which a view or a table fails, by inserting parts of the batch into the stage.

An event is to blame only if all of this holds. Otherwise the error is raised, and the whole batch waits.

1. An empty batch passes, and all that the views look up can be read.
2. The event fails alone.
3. After that, another row gets past the place where it failed: a row of its batch, the last event that was stored,
   or the event itself with other values. An empty batch cannot show this, for a view does not run on one.
4. After that, the event fails again in the same way.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import NamedTuple

from rollhouse.errors import EngineError
from rollhouse.ingest.bisection import bisect_failures
from rollhouse.ingest.convert.rows import Rows
from rollhouse.model.pipeline import Pipeline, Table, View
from rollhouse.sql.engine import Engine, LocalEngine
from rollhouse.sql.expr import Call, is_volatile
from rollhouse.sql.faults import is_out_of_memory, is_over_query_memory, is_transient
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.tree import Node, value_of, walk
from rollhouse.sql.types import Type
from rollhouse.targets.stage import CopyError, Stage

MEMORY_FOR_AN_EVENT = 1 << 30
"""When the machine runs out of memory, an event is to blame only if it needs more than this by itself."""
_NEIGHBOURS = 16
_MADE_UP_ROWS = 100
_PLAIN_VALUES = ("1", "", "2001-02-03 04:05:06")
_MOST_CONSTANTS = 10
_REPEATS_IF_VOLATILE = 12
_NOT_FOR_SELECT = ("NOT_IMPLEMENTED", "UNSUPPORTED_METHOD")
"""The errors of a SELECT from a lookup that works but cannot be listed, such as a Set or a polygon dictionary."""
_FROM_COMPUTING = re.compile(r"while executing 'FUNCTION|While executing Aggregating|^Constraint ")


class _Failure(NamedTuple):
    """What two errors must share to count as the same."""

    view: str
    """Empty if the source table itself refuses the row."""
    kind: str
    memory: int
    """The memory limit that was set for the insert, or 0."""

    @classmethod
    def of(cls, error: EngineError, memory: int) -> "_Failure":
        view = re.search(r"while pushing to view ([^\s:]+)", str(error))
        return cls(view[1].rstrip(".") if view else "", error.kind, memory)


def may_come_from_rows(error: EngineError) -> bool:
    """Whether some rows may have caused `error`. A lost server or a full disk says nothing about any row."""
    return not isinstance(error, CopyError) and (is_out_of_memory(error) or not is_transient(error))


class Search:
    """The search in one batch. It holds the fence for one insert at a time, so other batches go on meanwhile."""

    def __init__(
        self,
        engine: Engine,
        pipeline: Pipeline,
        table: Name,
        rows: Rows,
        *,
        stage: Callable[[], AbstractContextManager[Stage]],
        last_stored: Callable[[], Rows | None],
        are_dead_letters: bool,
    ) -> None:
        """`stage` lends an empty stage. Rows that `are_dead_letters` already stay so even if no other row passes."""
        table = pipeline.definitions[table].local_table or table
        self._engine, self._pipeline, self._table, self._rows = engine, pipeline, table, rows
        self._stage, self._last_stored, self._are_dead_letters = stage, last_stored, are_dead_letters
        self._views = [view for name in pipeline.below([table]) for view in pipeline.views_from(name)]
        self._passed: list[Sequence[int]] = []
        self._failed: dict[int, tuple[_Failure, EngineError]] = {}
        """The rows that have failed alone."""
        self._passing_rows: dict[_Failure, Callable[[], bool]] = {}
        """For each failure, a function that tells whether another row still gets past it."""

    def reject_poison_events(self) -> list[Sequence[int]]:
        """Reject the rows that are to blame, and return the others, in runs that are known to go in together."""
        rows = self._rows
        if error := self._try(rows.select(())):
            raise error
        rows.repeated = set()  # If the first of two is rejected, the second is no repeat.
        for span, error in bisect_failures(rows.good(), lambda span: self._try(rows.select(span))):
            if not (error and self._note_failure(span[0], error)):
                self._passed.append(span)
        for failure, error in dict(self._failed.values()).items():
            self._read_lookups(failure)
            if not self._passing_rows[failure]():
                raise error
        for row, (failure, error) in self._failed.items():
            if not self._fails_again(row, failure):
                raise error
        for row, (failure, error) in self._failed.items():
            cause = f"the view {failure.view} fails on the event" if failure.view else "a table refuses the event"
            rows.reject(row, cause, _summary(error))
        # Rows may also fail only together, as when their sum overflows.
        good = rows.good()
        return self._passed if len(self._passed) < 2 or self._try(rows.select(good)) else [good]

    def _note_failure(self, row: int, error: EngineError) -> bool:
        """Record a row that has failed alone. Return False if it passes when it is tried again.

        The first row to fail in each way is checked at once, so a view that fails on every row is not tried on all.
        """
        memory, query = 0, self._rows.select([row])
        if _is_machine_out_of_memory(error):
            memory = MEMORY_FOR_AN_EVENT
            if not (limited := self._try(query, memory)):
                return False
            if not is_over_query_memory(limited):
                raise error
            error = limited
        failure = _Failure.of(error, memory)
        if failure not in self._passing_rows:
            self._read_lookups(failure)
            if not self._try(query, memory):
                return False
            repeats = _REPEATS_IF_VOLATILE if self._is_volatile(failure) else 0
            if not all(self._fails_again(row, failure) for _ in range(repeats)):
                raise error
            self._passing_rows[failure] = self._find_passing_row(row, failure, error)
        self._failed[row] = failure, error
        return True

    def _fails_again(self, row: int, failure: _Failure) -> bool:
        error = self._try(self._rows.select([row]), failure.memory)
        if error and _is_machine_out_of_memory(error):
            raise error
        return error is not None and _Failure.of(error, failure.memory) == failure

    def _find_passing_row(self, row: int, failure: _Failure, error: EngineError) -> Callable[[], bool]:
        """Find another row that gets past `failure`, and return a function that tries it again. Raise if none does."""
        is_computed = bool(_FROM_COMPUTING.search(str(error)))
        # A row that a filter drops says nothing about a disk, a lookup or the clock, which it may never have met.
        is_self_contained = is_computed and not (self._lookups(failure) or self._is_volatile(failure))
        view = self._view(failure)
        reaching = () if is_self_contained else self._pipeline.below([view.destination if view else self._table])

        def differs(query: str, columns: str) -> bool:
            with self._stage() as stage:
                other = self._insert(stage, query, columns, failure.memory)
                if other is None:
                    return not reaching or stage.has_rows(reaching)
            # The same step may fail with a message that quotes another value, which shows that the row matters too.
            is_alike = is_computed and _Failure.of(other, failure.memory) == failure and not is_out_of_memory(other)
            return is_alike and _summary(other) != _summary(error) and _step(other) == _step(error)

        for query, columns in self._other_rows(row, failure, error, is_self_contained):
            if differs(query, columns):
                return lambda: differs(query, columns)
        if self._are_dead_letters and is_computed:
            return lambda: True
        raise EngineError(
            f"{failure.view or self._table} fails on every row that was tried, so no event is to blame: {error}",
            error.kind,
        )

    def _other_rows(
        self, row: int, failure: _Failure, error: EngineError, is_self_contained: bool
    ) -> Iterator[tuple[str, str]]:
        """Yield queries for rows to compare `row` with, each with the columns that it fills."""
        rows, good = self._rows, self._rows.good()
        spread = good[:: max(1, len(good) // _NEIGHBOURS)]
        for span in chain(self._passed[:_NEIGHBOURS], ([other] for other in spread if other != row)):
            yield rows.select(span), rows.columns
        if (last := self._last_stored()) and last.query:
            yield last.select(last.good()), last.columns
            if not is_self_contained and self._try(last.select(last.good()), failure.memory, last.columns):
                return  # That event passed before, so something other than the events has changed.
        table, nodes = self._pipeline.tables[self._table], self._nodes(failure)
        variations = _variations(self._engine.local, table, rows.select([row]), nodes, str(error))
        for query in islice(variations, _MADE_UP_ROWS):
            yield query, rows.columns

    def _try(self, query: str, memory: int = 0, columns: str = "") -> EngineError | None:
        """Insert the rows of `query` into an empty stage, and return the error if they may have caused it."""
        with self._stage() as stage:
            return self._insert(stage, query, columns or self._rows.columns, memory)

    def _insert(self, stage: Stage, query: str, columns: str, memory: int) -> EngineError | None:
        try:
            if memory:
                stage.insert_within(memory, self._table, columns, query)
            else:
                stage.insert(self._table, columns, query, is_local=True)
            stage.follow_changes()
        except EngineError as error:
            if not may_come_from_rows(error):
                raise
            return error
        return None

    def _view(self, failure: _Failure) -> View | None:
        return next((view for view in self._views if str(view.name) == failure.view), None)

    def _path(self, failure: _Failure) -> list[Name]:
        """Return the views and tables that a row goes through up to the failure, or all if its place is not known."""
        views = self._views
        if failed := self._view(failure):
            views = [each for each in views if failed.source in self._pipeline.below([each.destination])] + [failed]
        return [self._table, *(name for view in views for name in (view.name, view.destination))]

    def _nodes(self, failure: _Failure) -> list[Node]:
        parse, definitions = self._engine.parser.parse, self._pipeline.definitions
        return [node for name in self._path(failure) for node in walk(parse(definitions[name].sql))]

    def _is_volatile(self, failure: _Failure) -> bool:
        """Whether the same row may fare otherwise another time: by the clock, by chance, or by a table function."""
        return any(
            "table_function" in node or (node["type"] == "Function" and is_volatile(Call(node["name"])))
            for node in self._nodes(failure)
        )

    def _lookups(self, failure: _Failure) -> set[Name]:
        views, definitions = self._pipeline.views, self._pipeline.definitions
        found = (views[name].lookups if name in views else definitions[name].reads for name in self._path(failure))
        return set().union(*found)

    def _read_lookups(self, failure: _Failure) -> None:
        """Raise if a lookup is down. It may fail only the events that need it, which would then seem to be to blame."""
        for name in sorted(self._lookups(failure)):
            try:
                self._engine.output(f"SELECT * FROM {name.sql} LIMIT 1", "Null")
            except EngineError as error:
                if error.kind not in _NOT_FOR_SELECT:
                    raise


def _is_machine_out_of_memory(error: EngineError) -> bool:
    return is_out_of_memory(error) and not is_over_query_memory(error)


def _summary(error: EngineError) -> str:
    return re.split(r": [Ww]hile (?:executing|pushing)", str(error))[0][:500]


def _step(error: EngineError) -> list[str]:
    """Return the function or the constraint that failed."""
    return re.findall(r"while executing 'FUNCTION [^']*|^Constraint \S+", str(error))


def _variations(engine: LocalEngine, table: Table, row: str, nodes: Sequence[Node], error: str) -> Iterator[str]:
    """Yield queries for the row that the query `row` gives, with other values. Those likeliest to pass come first.

    The values are plain ones, and the constants in the views' syntax `nodes`, which a condition may ask for.
    """
    names = [name for name, *_ in engine.rows(f"DESCRIBE ({row})") if name in table.columns]
    named = [name for name in names if name in error]
    texts = list(dict.fromkeys([*_PLAIN_VALUES, *_constants(nodes)[:_MOST_CONSTANTS]]))

    def changed(columns: Sequence[str], text: str) -> str:
        values = (f"{_value(table.columns[name].type, text)} AS {quote(name)}" for name in columns)
        return f"SELECT * REPLACE ({', '.join(values)}) FROM ({row})"

    yield from (changed(names, text) for text in _PLAIN_VALUES)
    for name in dict.fromkeys([*named, *names]):
        yield from (changed([name], text) for text in (texts if name in named or not named else _PLAIN_VALUES))


def _constants(nodes: Sequence[Node]) -> list[str]:
    """Return each constant as text. A number comes with the next higher one, which a condition like `n > 5` needs."""
    found: list[str] = []
    for value in (value_of(node["value"]) for node in nodes if node["type"] == "Literal"):
        for each in value if isinstance(value, list | tuple) else [value]:
            found += [str(each), str(each + 1)] if isinstance(each, int | float) else [str(each)]
    return [text for text in dict.fromkeys(found) if text not in _PLAIN_VALUES]


def _value(type: Type, text: str) -> str:
    """Return SQL for `text` as a value of `type`, or else for the type's zero."""
    bare = type.bare
    if bare.name == "Array":
        return f"[{_value(bare.inner[0], text)}]" if text else "[]"
    if bare.is_number or bare.is_time or bare.name == "String":
        return f"JSONExtract({literal(json.dumps(text))}, {literal(bare.sql)})"
    return f"defaultValueOfTypeName({literal(type.sql)})"
