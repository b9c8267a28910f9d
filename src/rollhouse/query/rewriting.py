"""Rewrite the aggregating SELECTs in a user's query to read rollups, where that gives the same result."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from rollhouse.errors import UnanswerableError
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.project.project import Project
from rollhouse.query.client_sql.confinement import name_of
from rollhouse.query.client_sql.trees import Trees
from rollhouse.query.routing.build_sql import sql_for_groups
from rollhouse.query.routing.candidates import UnusableError, keeps_rows
from rollhouse.query.routing.from_sql import AggregateSelect, is_aggregating, read_select
from rollhouse.query.routing.rollups import Rollups
from rollhouse.query.routing.router import Route
from rollhouse.sql.quoting import Name
from rollhouse.sql.stream import Reading
from rollhouse.sql.tree import Node, items, name_parts, value_of, walk
from rollhouse.targets.target import Target

_HARMLESS = re.compile(
    r"(output_format|format|max|min|os|log|join|allow|optimize)_\w+|bool_\w+|date_time_output_\w+|\w+_default_mode"
    r"|readonly|enable_analyzer|extremes|limit|offset|priority|use_skip_indexes|print_pretty_type_names"
)
"""The settings under which a view's SQL means what it does at an insert."""
_PLACE = f"rollhouse_groups_{secrets.token_hex(8)}_"
"""With a number, the name that stands for a routed query while the tree is printed."""


@dataclass
class Rewriting:
    sql: str | None = None
    """None if the query runs as it is written."""
    outcomes: list[Route | str] = field(default_factory=list)
    """For each SELECT that aggregates, its route, or why it has none."""
    is_hopeless: bool = True
    """Whether no rollup could answer it with other numbers in it, or at another time."""

    @property
    def tables(self) -> set[Name]:
        routes = (each for each in self.outcomes if isinstance(each, Route) and not each.reads_raw_rows)
        return {match.table.name for each in routes for match, _ in each.pieces}

    def explained(self, database: str) -> Iterator[str]:
        for each in self.outcomes:
            if isinstance(each, str):
                yield f"a SELECT runs as written: {each}"
                continue
            how = "runs as written" if each.reads_raw_rows else "is answered from rollups"
            yield f"a SELECT from {each.query.dataset.table.name.short(database)} {how}"
            yield from (f"  {name.short(database)}: {why}" for name, why in each.verdicts.items())
        yield from () if self.outcomes else ["no SELECT aggregates a table"]
        yield from ["", self.sql] if self.sql else ()


@dataclass(frozen=True)
class _Found:
    """A SELECT in a query, with what it gets from the queries around it."""

    node: Node
    inherited: list[Node]
    passes_on: bool
    """Whether later branches of a UNION can use its WITH."""


class Rewriter:
    """Safe to share between threads."""

    def __init__(self, target: Target, project: Project, rollups: Rollups, trees: Trees) -> None:
        self._target, self._project, self._rollups, self._trees = target, project, rollups, trees
        self._names = lru_cache(maxsize=512)(self._ask_for_names)

    def rewrite(self, reading: Reading, *, explain: bool = False) -> Rewriting:
        """Raises EngineError for a query that the engine would refuse too."""
        tree, rewriting, places = self._trees.parse(reading.sql), Rewriting(), dict[str, str]()
        setting = self._harmful_setting(tree, reading.settings)
        for found in self._selects(tree):
            try:
                select = self._read(found, reading)
                rewriting.is_hopeless &= (
                    is_hopeless := not select.columns <= _columns_below(self._pipeline, select.table)
                )
                if setting:
                    raise UnusableError(f"the query sets {setting}")
                if is_hopeless and not explain:
                    continue
                route = self._route(select, explain=explain)
            except (UnusableError, UnanswerableError) as error:
                rewriting.outcomes.append(str(error))
                continue
            rewriting.outcomes.append(route)
            if not route.reads_raw_rows:
                places[place := f"{_PLACE}{len(places)}_"] = f"({sql_for_groups(self._target.engine, route)})"
                self._replace(found, select, place, reading)
        if places:
            rewriting.sql = re.sub(rf"{_PLACE}\d+_", lambda place: places[place[0]], self._trees.print(tree))
        return rewriting

    def aggregate_selects(self, reading: Reading) -> Iterator[AggregateSelect]:
        """Yield the SELECTs that some rollup could answer."""
        for found in self._selects(self._trees.parse(reading.sql)):
            try:
                yield self._read(found, reading)
            except UnusableError:
                continue

    @property
    def _pipeline(self) -> Pipeline:
        return self._target.pipeline

    def _selects(self, tree: Node) -> list[_Found]:
        """Return those that aggregate, each after those inside it."""
        return [each for each in _selects_in(tree, []) if is_aggregating(self._target.engine.parser, each.node)]

    def _read(self, found: _Found, reading: Reading) -> AggregateSelect:
        [first, *joined] = items(found.node.get("tables")) or [{}]
        source = first.get("table_expression", {})
        named = source.get("database_and_table_name")
        withs = [[each["name"]] for each in (*found.inherited, *items(found.node.get("with"))) if "subquery" in each]
        if (
            joined
            or not named
            or name_parts(named) in withs
            or source.keys() - {"type", "final", "database_and_table_name"}
        ):
            raise UnusableError("it has a join, an ARRAY JOIN or a SAMPLE" if joined else "it reads no whole table")
        name = name_of(named, reading.database)
        if not ((table := self._pipeline.tables.get(name)) and table.has_parts):
            raise UnusableError(f"{name.table} is not a MergeTree table")
        is_final = bool(source.get("final"))
        if not (table.is_replacing and "prewhere" not in found.node if is_final else keeps_rows(self._pipeline, table)):
            raise UnusableError(f"what it reads of {name.table} depends on merges")
        return read_select(self._target.engine.parser, found.node, table, found.inherited, reading.parameters)

    def _route(self, select: AggregateSelect, *, explain: bool) -> Route:
        engine, seconds = self._target.engine, self._project.settings.queries.max_seconds
        return self._rollups.best_route(
            select.table,
            lambda candidates: select.queries(engine, candidates, explain=explain),
            seconds,
            as_stored=True,
        )

    def _replace(self, found: _Found, select: AggregateSelect, place: str, reading: Reading) -> None:
        """Put the outer SELECT in the place of the one that was written, with the same names for its results."""
        node, outer = found.node, dict(select.outer)
        results, withs = items(outer["select"]), items(node.get("with"))
        names: list[str] = [each.get("alias", "") for each in items(node["select"])]
        if not all(names):
            heading = {key: value for key, value in node.items() if key in ("type", "select", "tables", "window")}
            heading |= {key: node[key] for key in ("group_by", "group_by_all") if key in node}
            shared = {each.get("alias") or each["name"]: each for each in (*found.inherited, *withs)}
            heading |= {"with": _list([*shared.values()])} if shared else {}
            used = {each["name"] for each in walk(heading) if each["type"] == "QueryParameter"}
            parameters = tuple((name, reading.parameters[name]) for name in sorted(used))
            source = items(node["tables"])[0]["table_expression"]["database_and_table_name"]
            source.update(name=str(select.table.name), name_parts=[*select.table.name])
            names = self._names(select.table, json.dumps(heading), parameters)
        outer["select"] = _list([each | {"alias": name} for each, name in zip(results, names, strict=True)])
        table = {"type": "TableExpression", "database_and_table_name": {"type": "TableIdentifier", "name": place}}
        outer["tables"] = {
            "type": "TablesInSelectQuery",
            "children": [{"type": "TablesInSelectQueryElement", "table_expression": table}],
        }
        if withs and (found.passes_on or any(each["type"] == "Subquery" for each in walk([outer, withs]))):
            outer["with"] = _list(withs)
        node.clear()
        node.update(outer)

    def _ask_for_names(self, _: Table, select: str, parameters: tuple[tuple[str, str], ...]) -> list[str]:
        query = self._trees.print(_union(json.loads(select)))
        described = self._target.engine.output(f"DESCRIBE ({query})", "JSONCompactEachRow", dict(parameters))
        return [json.loads(line)[0] for line in described.decode(errors="surrogateescape").rstrip("\n").split("\n")]

    def _harmful_setting(self, tree: Node, settings: Mapping[str, object]) -> str | None:
        changes = [(each["name"], value_of(each["value"])) for node in walk(tree) for each in node.get("changes", [])]
        usual = ("session_timezone", self._target.engine.timezone)
        harmful = (each for each in (*settings.items(), *changes) if each != usual and not _HARMLESS.fullmatch(each[0]))
        return next((name for name, _ in harmful), None)


def _selects_in(tree: object, inherited: list[Node]) -> Iterator[_Found]:
    if isinstance(tree, list):
        for each in tree:
            yield from _selects_in(each, inherited)
    elif isinstance(tree, dict) and "list_of_selects" in tree:
        first, *others = items(tree["list_of_selects"])
        yield from _select(first, inherited, passes_on=bool(others))
        shared = [
            *inherited,
            *(each for node in walk(first, into_subqueries=False) for each in items(node.get("with"))),
        ]
        for each in others:
            yield from _select(each, shared, passes_on=False)
    elif isinstance(tree, dict) and not tree.keys() & {"field_type", "table_function"}:  # That may run elsewhere.
        yield from _selects_in([*tree.values()], inherited)


def _select(node: Node, inherited: list[Node], *, passes_on: bool) -> Iterator[_Found]:
    if node["type"] != "SelectQuery":
        yield from _selects_in(node, inherited)
        return
    # A result without an alias is named after its text, so its subqueries stay.
    inner = node | {"select": [each for each in items(node["select"]) if "alias" in each]}
    hiding = {each["alias"] for each in walk(node | {"with": None}, into_subqueries=False) if "alias" in each}
    visible = [each for each in (*inherited, *items(node.get("with"))) if each.get("alias") not in hiding]
    yield from _selects_in([*inner.values()], visible)
    yield _Found(node, inherited, passes_on)


@lru_cache(maxsize=256)
def _columns_below(pipeline: Pipeline, table: Table) -> frozenset[str]:
    """Return the columns of `table`, except those of which no rollup can know anything."""
    if pipeline.views_into(table.name):
        return frozenset(table.columns)
    views = pipeline.views_from(table.name)
    read = {name for view in views for name in view.select.columns}
    times = {name for name, column in table.columns.items() if column.type.is_time or column.default}
    return frozenset(read | times | table.inputs(read, frozenset())) if views else frozenset()


def _list(nodes: list[Node]) -> Node:
    return {"type": "ExpressionList", "children": nodes}


def _union(select: Node) -> Node:
    return {"type": "SelectWithUnionQuery", "union_mode": "UNION_DEFAULT", "list_of_selects": _list([select])}
