"""A batch after conversion: typed rows in a table in the engine's memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy

from rollhouse.ingest.convert.row_sql import Conversion
from rollhouse.ingest.formats.events import Events
from rollhouse.ingest.formats.lines import as_array
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal

ANY_SIZE = f"max_ast_elements = {1 << 30}, max_expanded_ast_elements = {1 << 30}"
"""Settings that lift the limits on a query's size, which here follows from a table that the engine has accepted."""


@dataclass
class Rows:
    """The rows of a batch, and which of them are not to be stored."""

    events: Events
    table: str
    """A table expression with a row for each of `events`, numbered by `__row`. It lasts until `close`."""
    columns: str = ""
    """The columns of the batch's own table that `query` fills, as an INSERT lists them."""
    query: str = ""
    """A query for all rows. It is empty if the batch had no event to read."""
    named: str = ""
    """A WITH clause that defines each column of the batch's own table, computed ones too, under its name."""
    bad: set[int] = field(default_factory=set)
    """Rows that are dead letters, or are meant for another table."""
    repeated: set[int] = field(default_factory=set)
    """Good rows that `unique` drops."""
    erased: set[int] = field(default_factory=set)
    """Those of `bad` that are left out for an erased value."""
    ignored: Counter[str] = field(default_factory=Counter)
    defaulted: Counter[str] = field(default_factory=Counter)
    lacking: set[str] = field(default_factory=set)
    """The columns that some good row lacks."""
    shortcut: tuple[str, str] | None = None
    """Columns and a query that insert the same as `columns` and `query`, and are quicker to plan."""
    is_checked: bool = True
    """Whether the engine has read every row. If not, an insert may be the first to fail on one."""
    resources: ExitStack = field(default_factory=ExitStack)

    def close(self) -> None:
        self.resources.close()

    def own_table(self, engine: LocalEngine) -> None:
        """Have `close` drop the table that `table` now names."""
        self.resources.callback(engine.execute, f"DROP TABLE IF EXISTS {self.table}")

    def select_from_table(self, conversion: Conversion, lacking: set[str], unsent: Mapping[str, str] = {}) -> None:
        """Set the queries, once `table` has the rows. The last two arguments are those of `Conversion.complete`."""
        self.columns, self.lacking = conversion.filled, lacking
        self.query = f"{conversion.complete(lacking, unsent)} SELECT {self.columns} FROM {self.table}"
        self.named = conversion.complete(lacking, unsent, computed=True)

    def insertion(self, span: Sequence[int]) -> tuple[str, str]:
        """Return the columns and the query that insert `span`, which is a run of consecutive good rows."""
        if self.shortcut and len(span) == len(self.events.lines):
            return self.shortcut[0], f"{self.shortcut[1]} SETTINGS max_threads = 1, {ANY_SIZE}"
        return self.columns, self.select(span)

    def good(self, values: Sequence[int] | None = None) -> Sequence[int]:
        """Return the numbers of the rows that are to be stored, or their entries in `values`."""
        values = range(len(self.events.lines)) if values is None else values
        left_out = self.bad | self.repeated
        return numpy.delete(as_array(values), list(left_out)).tolist() if left_out else values

    def select(self, span: Sequence[int]) -> str:
        """Return a query for `span`, which is a run of consecutive good rows."""
        first, last = (span[0], span[-1]) if span else (1, 0)
        rejected = [row for row in self.bad | self.repeated if first <= row <= last]
        skip = f" AND __row NOT IN (SELECT arrayJoin({literal(rejected)}))" if rejected else ""
        return f"{self.query} WHERE __row BETWEEN {first} AND {last}{skip} SETTINGS max_threads = 1, {ANY_SIZE}"

    def evaluate(self, sql: str) -> str:
        """Return a query for `__row` and for the expression `sql` as `__value`, in each row that could be read."""
        return f"{self.named} SELECT __row, {sql} AS __value FROM {self.table} WHERE __bad = 0"

    def reject(self, row: int, cause: str, detail: str = "") -> None:
        self.bad.add(row)
        self.events.reject(row, cause, detail)
