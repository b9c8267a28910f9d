"""The immutable model of a project: its tables, the views between them, and how each stored column is merged."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from graphlib import TopologicalSorter

from rollhouse.errors import InputError
from rollhouse.sql.columns import Column, TtlRule
from rollhouse.sql.expr import Call, Const, Expr, Ref, columns_of, is_repeatable, substitute
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.select import Select
from rollhouse.sql.statement import Statement
from rollhouse.sql.types import Type

OWN_PREFIX = "rollhouse_"
FEEDER_PREFIX = f"{OWN_PREFIX}view_"
"""A view without TO is deployed as a table of the same name, and a view with this prefix that fills it."""
SEEN_PREFIX = f"{OWN_PREFIX}seen_"
"""The prefix of the table of keys that a source with `unique` has seen."""


def is_internal(name: Name) -> bool:
    """Tell whether Rollhouse made the object for itself, or it is in one of Rollhouse's databases."""
    return name.database.startswith(OWN_PREFIX) or name.table.startswith(OWN_PREFIX)


def declared_name(view: Name) -> Name:
    """Return the name that a view has in the project's files. For a view without TO, that is its table's name."""
    return Name(view.database, view.table.removeprefix(FEEDER_PREFIX))


def stores_seen_keys(name: Name) -> bool:
    """Tell whether the object is the table of keys that a `unique` source has seen, or the view that fills it."""
    return name.table.removeprefix(FEEDER_PREFIX).startswith(SEEN_PREFIX)


def cast(value: Expr, type: Type) -> Expr:
    """Return `value` as a column of `type` stores it. Unlike CAST, `_CAST` does not keep the value's time zone."""
    return Call("_CAST", (value, Const(literal(type.plain.sql))))


class Merge(Enum):
    """What a table's engine does to a column when it merges rows that share a key."""

    NEVER = "rows are never merged"
    KEY = "it is part of the key"
    SUM = "the values are added"
    FUNCTION = "the values are combined by the function in the column's type"
    LATEST = "the latest row's value is kept"
    ANY = "an arbitrary row's value is kept"


@dataclass(frozen=True, eq=False)
class Table:
    definition: Statement
    name: Name
    engine: str
    columns: Mapping[str, Column]
    order_by: tuple[Expr, ...]
    partition_by: tuple[Expr, ...]
    ttl_rules: tuple[TtlRule, ...]

    @classmethod
    def of(cls, definition: Statement) -> "Table":
        return cls(
            definition,
            definition.name,
            definition.engine,
            {column.name: column for column in definition.columns},
            definition.order_by,
            definition.partition_by,
            definition.ttl_rules,
        )

    @property
    def is_null(self) -> bool:
        return self.engine == "Null"

    @property
    def has_parts(self) -> bool:
        return self.engine.endswith("MergeTree")

    @property
    def keeps_every_row(self) -> bool:
        return self.engine == "MergeTree"

    @property
    def is_rollup(self) -> bool:
        return self.engine in ("SummingMergeTree", "AggregatingMergeTree")

    @property
    def is_replacing(self) -> bool:
        return self.engine == "ReplacingMergeTree"

    @property
    def is_comparable(self) -> bool:
        """Whether `verify` can compare the table with a recomputation."""
        return self.keeps_every_row or self.is_rollup or self.is_replacing

    @property
    def stored(self) -> list[Column]:
        return [column for column in self.columns.values() if column.stored]

    @cached_property
    def insertable(self) -> list[Column]:
        return [column for column in self.columns.values() if column.insertable]

    @property
    def key(self) -> tuple[Expr, ...]:
        """The sorting and partition keys. If the table engine merges rows, it merges those that agree on these."""
        return tuple(dict.fromkeys((*self.order_by, *self.partition_by)))

    def expanded(self, expr: Expr, filled: Set[str] | None = None) -> Expr:
        """Return `expr` with each MATERIALIZED or ALIAS column replaced by its expression.

        If the columns that an insert has `filled` are given, the other columns are replaced by their DEFAULT too.
        """
        values: dict[str, Expr] = {}
        for column in (self.columns[name] for name in columns_of(expr) & self.columns.keys()):
            kinds = ("ALIAS", "MATERIALIZED", *(() if filled is None else ("DEFAULT",)))
            if column.default and column.name not in (filled or ()) and self.can_recompute(column, *kinds):
                values[column.name] = cast(self.expanded(column.default, filled), column.type)
        return substitute(expr, values) if values else expr

    def inputs(self, columns: Iterable[str], stored: Set[str] | None = None) -> set[str]:
        """Return `columns`, with each ALIAS column replaced by those that it is computed from.

        If `stored` is given, a MATERIALIZED column that is not in it is replaced too, where it can be recomputed.
        """
        found = set()
        for name in columns:
            column = self.columns.get(name)
            is_absent = column and (column.kind == "ALIAS" if stored is None else name not in stored)
            if (
                is_absent
                and column
                and column.default
                and (column.kind == "ALIAS" or self.can_recompute(column, "MATERIALIZED"))
            ):
                found |= self.inputs(columns_of(column.default), stored)
            else:
                found.add(name)
        return found

    def can_recompute(self, column: Column, *kinds: str) -> bool:
        """Tell whether `column` is of one of `kinds`, and can be recomputed from the other columns of a stored row."""
        used = [self.columns.get(name) for name in columns_of(column.default)] if column.default else []
        is_pure = column.default is not None and is_repeatable(column.default)
        return column.kind in kinds and is_pure and bool(used) and all(c and c.kind != "EPHEMERAL" for c in used)

    @cached_property
    def time(self) -> Column | None:
        """The first time column in the key, or failing that, in the table."""
        names = [*(name for key in self.key for name in sorted(columns_of(key))), *(each.name for each in self.stored)]
        return next((self.columns[n] for n in names if n in self.columns and self.columns[n].type.is_time), None)

    @cached_property
    def version(self) -> Expr | None:
        """The version column of a Replacing table. Without one, the last inserted row is kept."""
        return next(iter(self.definition.engine_arguments), None) if self.is_replacing else None

    @cached_property
    def deleted(self) -> Expr | None:
        """The column of a Replacing table that marks a key as deleted."""
        return next(iter(self.definition.engine_arguments[1:]), None) if self.is_replacing else None

    @cached_property
    def merges(self) -> Mapping[str, Merge]:
        """What a merge does to each stored column."""
        in_key = frozenset[str]().union(*map(columns_of, self.key))
        summed = frozenset[str]().union(*map(columns_of, self.definition.engine_arguments))

        def merge(column: Column) -> Merge:
            if self.keeps_every_row or not self.has_parts:
                return Merge.NEVER
            if column.name in in_key:
                return Merge.KEY
            if not self.is_rollup:
                return Merge.LATEST
            if column.type.merged_by:
                return Merge.FUNCTION
            chosen = self.engine == "SummingMergeTree" and (not summed or column.name in summed)
            return Merge.SUM if chosen and (column.type.is_number or column.type.bare.name == "Bool") else Merge.ANY

        return {column.name: merge(column) for column in self.stored}


@dataclass(frozen=True, eq=False)
class View:
    """A materialized view that runs on each insert into its source."""

    definition: Statement
    name: Name
    source: Name
    destination: Name
    select: Select
    unused: Mapping[str, Expr] = field(default_factory=dict)
    """The results that the destination has no column for. The engine drops them, and `select` leaves them out."""

    def writing(self, table: Table | None) -> "View":
        """Return this view with only the results that its destination `table` takes."""
        taken = {name for name, column in table.columns.items() if column.kind != "ALIAS"} if table else None
        unused = {name: expr for name, expr in self.select.outputs.items() if taken and name not in taken}
        return replace(self, select=self.select.without(unused), unused={**self.unused, **unused}) if unused else self

    @property
    def is_final(self) -> bool:
        """Whether it reads its source with FINAL. The engine does not run it: the stage keeps it equal to its query."""
        return self.select.is_final

    @property
    def lookups(self) -> frozenset[Name]:
        """The other tables and dictionaries that the view reads. It sees them as they are at each insert."""
        return self.definition.reads - {self.source}


@dataclass(frozen=True)
class Archive:
    """A table that stores every row that passes through a Null table."""

    table: Table
    columns: Mapping[str, str]
    """For each column of the Null table that is stored unchanged, its name in the archive."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Tables, views and dictionaries as the engine understands them, read from a project's files or a warehouse."""

    definitions: Mapping[Name, Statement]
    """The CREATE statement of every object, including plain views, refreshable views and dictionaries."""
    tables: Mapping[Name, Table]
    views: Mapping[Name, View]
    inner_tables: Mapping[Name, Name] = field(default_factory=dict)
    """On a server, the `.inner` table of each view without TO that Rollhouse did not create."""
    replicated: frozenset[Name] = frozenset()
    """Tables that are replicated on the server. They are described here without their replication."""
    sharded: Mapping[Name, tuple[Expr, ...]] = field(default_factory=dict)
    """Tables that Rollhouse has spread over a cluster, each with its sharding key."""
    as_written: Mapping[Name, Statement] = field(default_factory=dict)
    """The statements as they are in the files, if the files are written for a cluster."""
    renamed_columns: Mapping[Name, Mapping[str, str]] = field(default_factory=dict)
    """In a pipeline that is to be deployed, a column's name in the warehouse if that differs; '' if it is new."""

    def __post_init__(self) -> None:
        views = {name: view.writing(self.tables.get(view.destination)) for name, view in self.views.items()}
        object.__setattr__(self, "views", views)

    def storage_table(self, table: Name) -> Name:
        """Return the table that has the parts of `table`: its `.inner` table, or itself."""
        return self.inner_tables.get(table, table)

    @property
    def destinations(self) -> dict[Name, Name]:
        """The destination of each view. For a view without TO, the definition does not name it."""
        return {name: view.destination for name, view in self.views.items()}

    def without_internal(self) -> "Pipeline":
        """Return only the objects that users declared or created, with those that Rollhouse derives from them."""
        declared = (FEEDER_PREFIX, SEEN_PREFIX)
        names = {name for name in self.definitions if not is_internal(name) or name.table.startswith(declared)}
        return replace(
            self,
            definitions={name: each for name, each in self.definitions.items() if name in names},
            tables={name: each for name, each in self.tables.items() if name in names},
            views={name: each for name, each in self.views.items() if name in names},
        )

    def table(self, name: Name) -> Table:
        """Return a table that a user named, or raise InputError with a hint."""
        if name in self.tables:
            return self.tables[name]
        if name in self.definitions:
            raise InputError(f"{name} is a {self.definitions[name].kind.value}, not a table")
        names = [str(known) for known in self.tables if not is_internal(known)]
        near = difflib.get_close_matches(str(name), names, 1, 0.75)
        hint = f"did you mean {near[0]}?" if near else "declare it in schema/ and run `rollhouse apply`"
        raise InputError(f"there is no table {name}; {hint}")

    def starred(self, table: Name) -> dict[str, bool]:
        """Return the columns of a table or view, each with whether `SELECT *` includes it."""
        if table not in self.tables:
            return dict.fromkeys(self.definitions[table].column_names if table in self.definitions else (), True)
        return {column.name: column.kind in ("", "DEFAULT") for column in self.tables[table].columns.values()}

    def views_from(self, table: Name) -> list[View]:
        return self._edges[0].get(table, [])

    def views_into(self, table: Name) -> list[View]:
        return self._edges[1].get(table, [])

    def final_views_below(self, tables: Iterable[Name]) -> list[View]:
        """Return the views with FINAL that an insert into `tables` reaches."""
        return [view for name in self.below(tables) for view in self.views_from(name) if view.is_final]

    def below(self, tables: Iterable[Name]) -> list[Name]:
        """Return `tables`, and every table that an insert into them can reach through views."""
        reached = dict.fromkeys(tables)
        queue = list(reached)
        while queue:
            for view in self.views_from(queue.pop()):
                if view.destination not in reached:
                    reached[view.destination] = None
                    queue.append(view.destination)
        return list(reached)

    @cached_property
    def dictionaries(self) -> list[Name]:
        return [name for name, each in self.definitions.items() if each.kind is Kind.DICTIONARY]

    def dictionaries_over(self, tables: Set[Name]) -> list[Name]:
        """Return the dictionaries that load from any of `tables`, directly or through plain views."""

        def loads(name: Name) -> bool:
            is_view = name in self.definitions and self.definitions[name].kind is Kind.PLAIN_VIEW
            return name in tables or (is_view and any(map(loads, self.definitions[name].reads)))

        return [name for name in self.dictionaries if any(map(loads, self.definitions[name].reads))]

    def archives(self, null: Name) -> list[Archive]:
        """Return the tables that store every row of a Null table. Those without a TTL come first."""
        found = []
        for view in self.views_from(null):
            table = self.tables.get(view.destination)
            if (
                not table
                or stores_seen_keys(table.name)
                or not view.select.copies_rows
                or len(self.views_into(table.name)) > 1
            ):
                continue
            source = self.tables[null].columns
            kept = {
                expr.name: name
                for name, expr in view.select.outputs.items()
                if isinstance(expr, Ref) and expr.name in source and name in table.columns
                if table.columns[name].stored and table.columns[name].ttl is None
                if _is_lossless_copy(table.columns[name], source[expr.name])
            }
            if table.keeps_every_row:
                found.append(Archive(table, kept))
        return sorted(found, key=lambda archive: bool(archive.table.ttl_rules))

    @cached_property
    def _edges(self) -> tuple[dict[Name, list[View]], dict[Name, list[View]]]:
        leaving, entering = defaultdict(list), defaultdict(list)
        for view in self.views.values():
            leaving[view.source].append(view)
            entering[view.destination].append(view)
        return leaving, entering


def _is_lossless_copy(copy: Column, original: Column) -> bool:
    return copy.type.bare == original.type.bare and copy.type.nullable >= original.type.nullable


def creation_order(definitions: Mapping[Name, Statement]) -> list[Name]:
    """Order the objects so that each comes after all that it depends on. Raises `graphlib.CycleError`."""
    needs = {
        name: sorted(other for other in (*each.reads, each.destination) if other and other in definitions)
        for name, each in definitions.items()
    }
    return list(TopologicalSorter(needs).static_order())
