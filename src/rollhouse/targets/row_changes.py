"""The SQL that keeps a view with FINAL equal to its query.

For each key in a batch, the newest staged row may win over the newest stored row, which then loses. The winners and
the losers that are not deletions are the *changes*. Then, by the view's destination:

- A rollup gets the view's result over the winners, and the negative of its result over the losers.
- A Replacing table gets each group that the changes touch computed anew, or a deletion if nothing is left of it.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rollhouse.errors import WarehouseError
from rollhouse.model import signed
from rollhouse.model.pipeline import Table, View, cast
from rollhouse.model.stored_rows import as_stored, final_rows
from rollhouse.model.totals import all_of, conjuncts
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Const, Expr, Ref, aggregates_of, columns_of
from rollhouse.sql.quoting import Name, literal, quote, quote_all

_SETTINGS = "use_query_condition_cache = 0, local_filesystem_read_method = 'pread'"
"""The same text asks about other keys each time. Reading without a pool of threads saves a third of a look-up."""


@dataclass(frozen=True)
class RowChanges:
    """The changes that the rows in `staged` make to `table`, as far as `views` read them."""

    engine: Engine
    table: Table
    views: Mapping[View, Table]
    """Each view, with its destination."""
    staged: Name

    @cached_property
    def held(self) -> Name:
        """The table in which the changes are held while the views read them."""
        tag = hashlib.sha256(repr([self.table.name, *(view.name for view in self.views)]).encode()).hexdigest()
        return Name(self.staged.database, f"changes {tag[:16]}")

    @property
    def creating(self) -> str:
        """The statement that creates `held`."""
        structure = ", ".join(f"{quote(each.name)} {each.type.sql}" for each in self._columns)
        return f"CREATE TABLE IF NOT EXISTS {self.held.sql} ({structure}, __wins UInt8) ENGINE = Memory"

    @cached_property
    def finding(self) -> str:
        """The statements that fill `held`."""
        return f"TRUNCATE TABLE {self.held.sql}; INSERT INTO {self.held.sql} {self._query()} SETTINGS {_SETTINGS}"

    @cached_property
    def results(self) -> dict[View, str]:
        """For each view, a query for the stored columns of what it then inserts."""
        queries = {
            view: self._recomputed(view, table) if table.is_replacing else self._signed(view, table)
            for view, table in self.views.items()
        }
        return {view: f"SELECT * FROM ({query}) SETTINGS {_SETTINGS}" for view, query in queries.items()}

    def _query(self) -> str:
        """Among equal versions, FINAL takes the last partition by its id, and in that the last row."""
        table, keys = self.table, self._keys
        values = [
            self._names,
            *(f"{key.sql} AS __key{n}" for n, key in enumerate(keys)),
            f"{(table.version or Const('0')).sql} AS __version, {(table.deleted or Const('0')).sql} AS __deleted",
            f"{'_partition_id' if table.partition_by else 0} AS __partition",
            "_part_index AS __part, _part_offset AS __offset",
        ]
        versions = (
            f"SELECT {', '.join(values)}, 1 AS __stored FROM {table.name.sql} WHERE {self._is_in(keys, self.staged)} "
            f"UNION ALL SELECT {', '.join(values)}, 0 FROM {self.staged.sql}"
        )
        ranked = (
            "SELECT *, row_number() OVER newest AS __place, sum(__stored) OVER newest AS __stored_place, "
            f"first_value(__stored) OVER newest AS __stays FROM ({versions}) "
            f"WINDOW newest AS (PARTITION BY {', '.join(f'__key{n}' for n in range(len(keys)))} "
            "ORDER BY __version DESC, __partition DESC, __stored, __part DESC, __offset DESC ROWS UNBOUNDED PRECEDING)"
        )
        return (
            f"SELECT {self._names}, __place = 1 FROM ({ranked}) "
            "WHERE NOT __stays AND NOT __deleted AND (__place = 1 OR (__stored AND __stored_place = 1))"
        )

    def _signed(self, view: View, destination: Table) -> str:
        names = signed.negated_by(view, destination)
        floats = [c for c in destination.stored if c.name in names and signed.summed_type(c).is_float]
        checks = (
            f"NOT throwIf(NOT ifNull(isFinite({signed.summed(each)}), 1), "
            f"{literal(f'{each.name} is infinite or not a number, which can never be taken back')})"
            for each in floats
        )
        where = " AND ".join(checks) or "1"
        added, taken = (_result(view, destination, self._rows(side)) for side in ("__wins", "NOT __wins"))
        negatives = (signed.negated(c) if c.name in names else quote(c.name) for c in destination.stored)
        return (
            f"SELECT {_names(destination.stored)} FROM ({added}) WHERE {where} "
            f"UNION ALL SELECT {', '.join(negatives)} FROM ({taken}) WHERE {where}"
        )

    def _recomputed(self, view: View, destination: Table) -> str:
        select, stored, mark = view.select, _names(destination.stored), destination.deleted
        keys = {name: expr for name, expr in select.outputs.items() if Ref(name) in destination.order_by}
        if not (keys and isinstance(mark, Ref)):
            raise WarehouseError(f"{destination.name} cannot hold the groups of {view.name}; see `rollhouse check`")
        values = ", ".join(
            f"{cast(expr, destination.columns[name].type).sql} AS __{n}" for n, (name, expr) in enumerate(keys.items())
        )
        where = all_of([each for each in conjuncts(select.where) if not aggregates_of(each)])
        touched = f"SELECT DISTINCT {values} FROM {self.held.sql} WHERE {where.sql}"
        # This lets the engine skip rows by the source's sorting key.
        near = [self._is_in([expr], self.held) for expr in keys.values() if isinstance(expr, Ref)]
        unchanged = " AND ".join([*near, f"NOT ({self._is_in(self._keys, self.held)})"])
        current = (
            f"SELECT {self._names} FROM {final_rows(self.engine, self.table, self.table.name)} WHERE {unchanged} "
            f"UNION ALL {self._rows('__wins')}"
        )
        given = {mark.name: "1"} | {name: f"__{n}" for n, name in enumerate(keys)}
        types = {each.name: literal(each.type.sql) for each in destination.stored}
        deleted = (
            f"_CAST({given.get(n, f'defaultValueOfTypeName({t})')}, {t}) AS {quote(n)}" for n, t in types.items()
        )
        deletions = f"SELECT {', '.join(deleted)} FROM ({touched})"
        return (
            f"SELECT * FROM (SELECT {stored} FROM ({_result(view, destination, current)}) "
            f"WHERE {_membership(destination, list(map(Ref, keys)), f'({deletions})')} "
            f"UNION ALL {deletions}) ORDER BY {mark.sql} LIMIT 1 BY {quote_all(keys)}"
        )

    def _rows(self, where: str) -> str:
        return f"SELECT {self._names} FROM {self.held.sql} WHERE {where}"

    def _is_in(self, values: Sequence[Expr], other: Name) -> str:
        return _membership(self.table, values, other.sql)

    @property
    def _keys(self) -> Sequence[Expr]:
        return self.table.order_by or [Const("0")]

    @property
    def _names(self) -> str:
        return _names(self._columns)

    @cached_property
    def _columns(self) -> list[Column]:
        """Those of the key, and those that a view's text may mean."""
        words = {word for view in self.views for word in (*view.select.columns, *view.definition.words)}
        words = words.union(*map(columns_of, self._keys))
        readable = [column for column in self.table.columns.values() if column.kind != "EPHEMERAL"]
        return [each for each in readable if {each.name, each.name.partition(".")[0]} & words] or readable[:1]


def _result(view: View, destination: Table, rows: str) -> str:
    return as_stored(destination, list(view.select.outputs), signed.result_over(view, destination, rows))


def _membership(table: Table, values: Sequence[Expr], rows: str) -> str:
    """Return the condition that some row of the table expression `rows` has the same `values`. NULL equals NULL."""

    def comparable(value: Expr) -> str:
        read = filter(None, map(table.columns.get, columns_of(value)))
        return f"toString(tuple({value.sql}))" if any(each.type.nullable for each in read) else value.sql

    listed = ", ".join(map(comparable, values))
    return f"({listed}) IN (SELECT {listed} FROM {rows})"


def _names(columns: Iterable[Column]) -> str:
    return quote_all(column.name for column in columns)
