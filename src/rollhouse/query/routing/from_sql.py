"""Take an aggregating SELECT apart: into a query that can be routed, and what the SELECT makes of that query's rows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from rollhouse.model.aggregates import aggregate
from rollhouse.model.coverage import Span
from rollhouse.model.pipeline import Table
from rollhouse.model.totals import conjuncts
from rollhouse.query.dataset import Dataset, Field, type_of
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.candidates import Candidates, UnusableError
from rollhouse.query.routing.time_bounds import Bounds, read_bounds
from rollhouse.query.time_axis import TimeAxis
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Const, Expr, Ref, aggregates_of, columns_of, is_volatile, substitute
from rollhouse.sql.inlining import Inliner, NotInlinableError
from rollhouse.sql.parser import Parser
from rollhouse.sql.tree import Node, items, walk

_OVER_ROWS = ("with", "tables", "prewhere", "where", "group_by", "group_by_all")
_OVER_GROUPS = (
    *("select", "having", "window", "qualify", "order_by", "limit_by"),
    *("limit_by_length", "limit_by_offset", "limit_length", "limit_offset"),
)
_UNCHANGED = ("type", "distinct", "limit_with_ties", "settings")
_CLOCKS = re.compile(r"now|now64|today|yesterday|current_?(date|timestamp)|utc_?timestamp", re.IGNORECASE)
_NOT_OF_VALUES = re.compile(
    r"arrayJoin|unnest|grouping|untuple|\w*(Shuffle|RandomSample)|fuzz\w+|sleep\w*|shard\w+", re.I
)
_ANY_ROW = aggregate("max", Const("1"))
"""The measure of a query that only lists groups."""


@dataclass(frozen=True)
class AggregateSelect:
    table: Table
    keys: tuple[Expr, ...]
    where: frozenset[Expr]
    aggregates: tuple[Expr, ...]
    outer: Node
    """The SELECT without its FROM, over a row for each group. That has the columns which `queries` name, after `__`."""

    @cached_property
    def columns(self) -> frozenset[str]:
        return frozenset[str]().union(*map(columns_of, (*self.keys, *self.where, *self.aggregates)))

    def queries(self, engine: Engine, candidates: Candidates, *, explain: bool) -> Iterator[AggregateQuery]:
        """Yield the query once for each column that could be its time."""
        table, values = self.table, candidates.own.values
        groups = {f"_key{n}": Field(each, type_of(engine, table, each)) for n, each in enumerate(self.keys)}
        measures = {f"_total{n}": each for n, each in enumerate(self.aggregates or [_ANY_ROW])}
        fields = {name: Field(each, type_of(engine, table, each)) for name, each in measures.items()}
        used = [name for each in (*self.where, *self.keys) for name in sorted(columns_of(substitute(each, values)))]
        named = dict.fromkeys([*used, *([table.time.name] if table.time else []), *table.columns])
        columns = (table.columns[name] for name in named if values.get(name) == Ref(name))
        times = [each for each in columns if each.type.is_time and not each.type.nullable]
        options: list[Column | None] = [*([each for each in times if each.name in used] or times[:1])]
        for column in options or [None]:
            bounds = Bounds(Span(), self.where, Span(), ())
            bounds = read_bounds(engine, table, column, values, self.where) if column else bounds
            time = Field(Ref(column.name), column.type) if column else None
            yield AggregateQuery(
                Dataset(table.name.table, table, time, bounds.others, {}, {}, fields),
                engine.timezone,
                TimeAxis(engine.local, time.type.bare, engine.timezone) if time else None,
                bounds.span,
                groups,
                (),
                measures,
                explain=explain,
                as_stored=True,
                inner=bounds.inner,
                finer=bounds.finer,
            )


def is_aggregating(parser: Parser, select: Node) -> bool:
    calls = (each for each in walk(select, into_subqueries=False) if each["type"] == "Function")
    has_aggregate = any(parser.aggregate(each["name"]) and not each.get("is_window_function") for each in calls)
    return has_aggregate or any(select.get(each) for each in ("group_by", "group_by_all", "distinct"))


def read_select(
    parser: Parser, select: Node, table: Table, inherited: list[Node], parameters: Mapping[str, str]
) -> AggregateSelect:
    """`inherited` has the WITH elements of the enclosing queries. Raises UnusableError."""
    if unknown := [key for key in select if key not in (*_OVER_ROWS, *_OVER_GROUPS, *_UNCHANGED)]:
        raise UnusableError(f"it has {unknown[0].removeprefix('group_by_').replace('_', ' ').upper()}")
    try:
        return _Reader(
            parser, select, table, Inliner(parser, select, table.name, table.columns, inherited, parameters)
        ).read()
    except NotInlinableError as error:
        raise UnusableError(str(error)) from None


class _Reader:
    def __init__(self, parser: Parser, select: Node, table: Table, inliner: Inliner) -> None:
        self._parser, self._select, self._table, self._inliner = parser, select, table, inliner
        self._keys: list[Expr] = []
        self._aggregates: list[Expr] = []

    def read(self) -> AggregateSelect:
        select, inlined = self._select, self._inliner.inlined
        outer = {clause: inlined(select[clause]) for clause in _OVER_GROUPS if clause in select}
        self._keys = list(dict.fromkeys(map(self._of_rows, self._key_nodes(outer))))
        filters = (self._of_rows(inlined(select[each])) for each in ("prewhere", "where") if each in select)
        where = frozenset[Expr]().union(*map(conjuncts, filters))
        if any(map(aggregates_of, (*self._keys, *where))):
            raise UnusableError("an alias puts an aggregate into its WHERE or GROUP BY")
        for clause in ("order_by", "limit_by"):
            for written, meant in zip(items(select.get(clause)), items(outer.get(clause)), strict=True):
                if meant.get("expression", meant)["type"] == "Literal" != written.get("expression", written)["type"]:
                    raise UnusableError("it is ordered by a constant")
        outer = {clause.replace("having", "where"): self._of_groups(node) for clause, node in outer.items()}
        outer |= {key: select[key] for key in _UNCHANGED if key in select}
        found = AggregateSelect(self._table, tuple(self._keys), where, tuple(self._aggregates), outer)
        if any(name.startswith("__") for name in found.columns) or any(
            each.get("alias", "").startswith("___") for each in walk(select)
        ):
            raise UnusableError("it has a name that starts like those of the rewritten query")
        return found

    def _key_nodes(self, outer: Node) -> Iterator[Node]:
        select, results = self._select, items(outer["select"])
        for node in items(select.get("group_by")):
            position = node["value"].get("value") if node["type"] == "Literal" and "alias" not in node else None
            if isinstance(position, int) and not 0 < position <= len(results):
                raise UnusableError("it is grouped by a constant")
            yield results[position - 1] if isinstance(position, int) else self._inliner.inlined(node)
        is_only_distinct = "group_by" not in select and not is_aggregating(self._parser, outer)
        if select.get("group_by_all") or is_only_distinct:
            if is_only_distinct and "having" in outer:
                raise UnusableError("it has HAVING without groups")
            yield from (each for each in results if not is_aggregating(self._parser, each))

    def _of_groups(self, node: Node) -> Node:
        """Return `node` with each key and aggregate as a column of the routed query."""
        if node["type"] in ("Subquery", "Literal"):
            return node
        if node["type"] == "Function" and _NOT_OF_VALUES.fullmatch(node["name"]):
            raise UnusableError(f"it calls {node['name']}")
        if "Asterisk" in node["type"] or "Matcher" in node["type"]:
            raise UnusableError("it selects columns by a pattern")
        if node["type"] in ("Function", "Identifier") and not self._obstacle(node):
            expr = self._parser.expr(node)
            if expr in self._keys and columns_of(expr):
                return {"type": "Identifier", "name": f"___key{self._keys.index(expr)}"}
            if isinstance(expr, Call) and expr.aggregate:
                return {"type": "Identifier", "name": f"___total{self._number_of(expr)}"}
        if node["type"] == "Identifier" and node["name"] in self._table.columns:
            raise UnusableError(f"it shows {node['name']}, which is not one of its keys")
        if node["type"] == "Function" and not node.get("is_window_function") and self._parser.aggregate(node["name"]):
            self._of_rows(node)
        return {key: self._parts_of_groups(part) for key, part in node.items()}

    def _parts_of_groups(self, part: object) -> object:
        if isinstance(part, list):
            return list(map(self._parts_of_groups, part))
        return self._of_groups(part) if isinstance(part, dict) and "type" in part else part

    def _number_of(self, call: Call) -> int:
        assert call.aggregate
        if {"State", "SimpleState", "Merge"} & {*call.aggregate.combinators} or aggregates_of(call)[1:]:
            raise UnusableError(f"it calls {call.name}")
        if call not in self._aggregates:
            self._aggregates.append(call)
        return self._aggregates.index(call)

    def _of_rows(self, node: Node) -> Expr:
        if reason := self._obstacle(node):
            raise UnusableError(reason)
        return self._parser.expr(node)

    def _obstacle(self, expression: Node) -> str:
        """Return why `expression` is more than a function of some rows' values, or ''."""
        for node in walk(expression):
            name = node.get("name", "")
            if node["type"] not in ("Function", "Identifier", "Literal", "ExpressionList"):
                return "its rows depend on a subquery" if node["type"] == "Subquery" else "it has `*` in an expression"
            if node["type"] == "Function" and (
                node.keys() & {"is_window_function", "nulls_action"}
                or _NOT_OF_VALUES.fullmatch(name)
                or (is_volatile(Call(name)) and not _CLOCKS.fullmatch(name))
                or not (node.get("is_operator") or self._parser.is_built_in(name) or self._parser.aggregate(name))
            ):
                return f"it calls {name}"
        return ""
