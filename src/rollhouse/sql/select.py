"""Flatten a view's SELECT to expressions over the columns of the table that it reads."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce

from rollhouse.sql.expr import Call, Const, Expr, Opaque, Ref, aggregates_of, columns_of, subexpressions, substitute
from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.tree import Node, items, name_parts, walk


class Feature(Enum):
    """A construct that makes a SELECT more than a filter, a list of expressions and one GROUP BY."""

    ARRAY_JOIN = "ARRAY JOIN"
    DISTINCT = "DISTINCT"
    EXCEPT = "EXCEPT or INTERSECT"
    GROUPING_SETS = "ROLLUP, CUBE or GROUPING SETS"
    HAVING = "HAVING"
    JOIN = "JOIN"
    LIMIT = "LIMIT"
    NESTED_AGGREGATE = "an aggregate in a subquery"
    REGROUPING = "a second GROUP BY without aggregates"
    SUBQUERY = "a subquery"
    UNION = "UNION"
    WINDOW = "a window function"


_BRANCH = Opaque("`the branch`")
"""The number of the branch of a UNION that a row came through."""
_NO_KAFKA_ERROR = Call("equals", (Ref("_error"), Const("''")))
_CLAUSES = {
    "distinct": Feature.DISTINCT,
    "qualify": Feature.WINDOW,
    "limit_length": Feature.LIMIT,
    "limit_offset": Feature.LIMIT,
    "limit_by": Feature.LIMIT,
    "group_by_with_rollup": Feature.GROUPING_SETS,
    "group_by_with_cube": Feature.GROUPING_SETS,
    "group_by_with_grouping_sets": Feature.GROUPING_SETS,
}


@dataclass(frozen=True)
class Select:
    """What a SELECT computes, with aliases, `*` and subqueries in FROM resolved.

    Where the branches of a UNION differ, the expression is a `multiIf` that chooses by an opaque number of the branch.
    """

    source: Name | None
    """The leftmost table, whose inserts trigger a materialized view."""
    outputs: Mapping[str, Expr]
    where: Expr | None
    group_by: tuple[Expr, ...] | None
    """None if the SELECT does not aggregate."""
    features: frozenset[Feature]
    columns: frozenset[str]
    """The columns of the source that the SELECT may read."""
    shadowed: frozenset[str] = frozenset()
    """Columns that a filter or another result refers to, but that an alias of the same name hides."""
    other_reads: tuple[tuple[Name, bool], ...] = ()
    """Each table in a join or subquery, and whether it is read in a way that drops duplicates: FINAL, ANY, GROUP BY."""
    is_final: bool = False
    """Whether it reads the source with FINAL."""
    branches: tuple["Select", ...] = ()
    """For each branch of a UNION, here or in FROM, what the SELECT would be with that branch alone."""
    having: tuple[Expr, ...] = ()
    """The conditions on aggregates, in HAVING or in a WHERE over a subquery that groups."""
    is_union: bool = False
    """Whether the UNION is the outermost query. A materialized view then runs only its first branch."""

    @property
    def paths(self) -> tuple["Select", ...]:
        """Each way from a table to the result: the branches, or without a UNION, this SELECT."""
        return self.branches or (self,)

    @property
    def copies_rows(self) -> bool:
        """Whether each source row gives exactly one result row."""
        return self.where is None and self.group_by is None and not self.features and not self.is_final

    def without(self, results: Collection[str]) -> "Select":
        outputs = {name: expr for name, expr in self.outputs.items() if name not in results}
        return replace(self, outputs=outputs, branches=tuple(each.without(results) for each in self.branches))


Columns = Callable[[Name], Mapping[str, bool]]
"""A function that returns a table's columns, each with whether `*` includes it."""


def read_select(parser: Parser, query: Node, columns: Columns, names: Sequence[str] = ()) -> Select:
    """Analyse `query`. Pass the engine's `names` for the result columns, since not all of them may have aliases."""
    paths = _read(parser, query, columns, [], names)
    return replace(_united(paths), is_union=bool(_split(query)[0][1:])) if paths[1:] else paths[0]


def _united(paths: list[Select]) -> Select:
    def chosen(values: list[Expr]) -> Expr:
        if all(each == values[0] for each in values):
            return values[0]
        cases = ((Call("equals", (_BRANCH, Const(str(n)))), each) for n, each in enumerate(values[:-1], 1))
        return Call("multiIf", (*(part for case in cases for part in case), values[-1]))

    first, groups = paths[0], [each.group_by for each in paths if each.group_by is not None]
    return replace(
        first,
        outputs={name: chosen([each.outputs[name] for each in paths]) for name in first.outputs},
        where=chosen([each.where or Const("1") for each in paths]) if any(each.where for each in paths) else None,
        group_by=tuple(dict.fromkeys(key for keys in groups for key in keys)) if groups else None,
        features=frozenset[Feature]().union(*(each.features for each in paths)),
        columns=frozenset[str]().union(*(each.columns for each in paths if each.source == first.source)),
        shadowed=frozenset[str]().union(*(each.shadowed for each in paths)),
        other_reads=tuple(dict.fromkeys(read for each in paths for read in each.other_reads)),
        branches=tuple(paths),
        having=tuple(condition for each in paths for condition in each.having),
    )


def _split(query: Node) -> tuple[list[Node], set[Feature]]:
    """Return the SELECTs of a UNION, or the only one, and the features of how they are put together."""
    if query["type"] == "SelectQuery":
        return [query], set()
    parts = [_split(each) for each in items(query.get("list_of_selects", query))]
    features = {feature for _, found in parts for feature in found} | ({Feature.UNION} if parts[1:] else set())
    for mode in query.get("list_of_modes", [query.get("union_mode", "")] * (len(parts) - 1)):
        if mode != "UNION_ALL":
            features.add(Feature.DISTINCT if mode.startswith("UNION") else Feature.EXCEPT)
    return [select for selects, _ in parts for select in selects], features


def _read(parser: Parser, query: Node, columns: Columns, shared: list[Node], names: Sequence[str]) -> list[Select]:
    """Return the paths through `query`. `shared` holds the WITH elements of the enclosing queries."""
    branches, features = _split(query)
    shared, paths = [*shared, *items(branches[0].get("with"))], list[Select]()
    for branch in branches:
        is_later = branch is not branches[0]
        known = [*shared, *items(branch.get("with"))] if is_later else shared
        names = [*paths[0].outputs] if is_later else names
        table = (items(branch.get("tables")) or [{}])[0].get("table_expression", {})
        inputs, starred = _read_from(parser, table, columns, known)
        for inner in inputs:
            path = _read_over(parser, branch, inner, starred, columns, known, names, by_position=is_later)
            paths.append(replace(path, features=path.features | features))
    return paths


def _read_over(
    parser: Parser,
    query: Node,
    inner: Select,
    starred: list[str],
    columns: Columns,
    shared: list[Node],
    names: Sequence[str],
    *,
    by_position: bool,
) -> Select:
    """Read one SELECT, whose leftmost input is `inner`."""
    first, *joined = items(query.get("tables")) or [{}]
    features = {Feature.ARRAY_JOIN if "array_join" in part else Feature.JOIN for part in joined}
    features |= {feature for clause, feature in _CLAUSES.items() if query.get(clause)}

    table = first.get("table_expression", {})
    # An enclosing query's alias does not hide a column.
    visible = [node for node in shared if node.get("alias") not in inner.outputs or node in items(query.get("with"))]
    scope = Scope(parser, query | {"with": visible}, table, inner.outputs, joined)
    outputs = _outputs(scope, items(query["select"]), starred, names, by_position=by_position)
    filters = [scope.resolve(query[clause]) for clause in ("prewhere", "where") if clause in query]
    # A Kafka message that could not be parsed is not an event, so `_error = ''` does not count as a filter.
    parts = [part for each in filters for part in (_conjuncts(each) if _NO_KAFKA_ERROR in _conjuncts(each) else [each])]
    filters = [part for part in parts if part != _NO_KAFKA_ERROR]
    shadowed = inner.shadowed | scope.shadowed
    conditions = _conjuncts(scope.resolve(query["having"])) if "having" in query else []
    having = [part for part in conditions if aggregates_of(part) and not _holds_for_any_group(part)]
    filters += [part for part in conditions if not aggregates_of(part)]
    filters += [inner.where] if inner.where else []
    calls = (
        node for node in walk([query["select"], query.get("with")], into_subqueries=False) if node["type"] == "Function"
    )
    aggregates = any(parser.aggregate(call["name"]) and not call.get("is_window_function") for call in calls)
    is_grouped = aggregates or "group_by" in query or query.get("group_by_all")
    group_by = _group_by(scope, query, outputs) if is_grouped else None
    if group_by is not None and set(group_by) <= set(outputs.values()) and Feature.GROUPING_SETS not in features:
        features.discard(Feature.DISTINCT)  # Each group's row has other keys already.
    features |= inner.features
    if inner.group_by is not None:
        if aggregates:
            features.add(Feature.NESTED_AGGREGATE)
        elif group_by is not None and (Feature.UNION in features or not set(inner.group_by) <= set(group_by)):
            features.add(Feature.REGROUPING)
        if not aggregates:
            parts = [part for each in filters for part in _conjuncts(each)]
            having += [part for part in parts if aggregates_of(part) and not _holds_for_any_group(part)]
            if any(map(aggregates_of, parts)):
                features.add(Feature.HAVING)
        group_by = group_by if aggregates else inner.group_by
    if having:
        features.add(Feature.HAVING)

    own = list(walk({key: value for key, value in query.items() if key not in ("tables", "with")}))
    if any(node.get("is_window_function") for node in own):
        features.add(Feature.WINDOW)
    expressions = [*outputs.values(), *filters, *(group_by or ())]
    for part in (part for expr in expressions for part in subexpressions(expr)):
        if isinstance(part, Opaque) and part.sql.startswith("("):
            features.add(Feature.SUBQUERY)
        elif isinstance(part, Call) and part.name == "arrayJoin":
            features.add(Feature.ARRAY_JOIN)

    read = frozenset[str]().union(*map(columns_of, expressions))
    if features:
        read |= {p for n in walk([query, shared]) if n["type"] == "Identifier" for p in name_parts(n)}
    read |= {name.partition(".")[0] for name in read}
    return Select(
        inner.source,
        outputs,
        reduce(lambda a, b: Call("and", (a, b)), filters) if filters else None,
        group_by,
        frozenset(features),
        read.intersection(columns(inner.source) if inner.source else ()),
        shadowed,
        (
            *inner.other_reads,
            *_other_reads([joined, {k: v for k, v in query.items() if k not in ("tables", "with")}], shared),
        ),
        inner.is_final,
        having=(*inner.having, *having),
    )


def _conjuncts(condition: Expr) -> list[Expr]:
    return list(condition.args) if isinstance(condition, Call) and condition.name == "and" else [condition]


def _holds_for_any_group(condition: Expr) -> bool:
    match condition:
        case Call("greater", (Call("count", ()), Const("0"))) | Call(
            "greaterOrEquals", (Call("count", ()), Const("1"))
        ):
            return True
    return False


def _read_from(parser: Parser, table: Node, columns: Columns, shared: list[Node]) -> tuple[list[Select], list[str]]:
    """Return the paths through the leftmost item of FROM, and the columns that `*` takes from it."""
    identifier = table.get("database_and_table_name")
    parts = name_parts(identifier) if identifier else []
    cte = next((node for node in reversed(shared) if "subquery" in node and [node["name"]] == parts), table)
    if "subquery" in cte:
        inner = _read(parser, cte["subquery"], columns, [node for node in shared if node is not cte], ())
        return inner, list(inner[0].outputs)
    source = Name(*parts) if len(parts) == 2 else None
    known = columns(source) if source else {}
    outputs = {name: Ref(name) for name in known}
    whole = Select(source, outputs, None, None, frozenset(), frozenset(), is_final=bool(table.get("final")))
    return [whole], [name for name, starred in known.items() if starred]


class Scope:
    """Resolves the names in one SELECT. As in ClickHouse, an alias hides a column, except in its own expression."""

    def __init__(
        self, parser: Parser, query: Node, table: Node, inputs: Mapping[str, Expr], joined: list[Node]
    ) -> None:
        self._parser = parser
        self._joins = bool(joined)
        self.shadowed: frozenset[str] = frozenset()
        self._aliases = {
            node["alias"]: node for node in walk({**query, "tables": None}, into_subqueries=False) if "alias" in node
        }
        self.inputs = dict(inputs)
        origin = table.get("database_and_table_name") or table.get("subquery") or {}
        for prefix in filter(None, (origin.get("alias"), origin.get("name"), *origin.get("name_parts", [])[1:])):
            self.inputs |= {f"{prefix}.{name}": expr for name, expr in inputs.items()}
        for part in joined:
            for array in items(part.get("array_join", {}).get("expression_list")):
                name = array.get("alias") or array.get("name", "")
                self.inputs[name] = Call("arrayJoin", (substitute(parser.expr(array), inputs),))

    def resolve(self, node: Node, inside: frozenset[str] = frozenset()) -> Expr:
        inside |= {node["alias"]} if "alias" in node else set()
        expr = self._parser.expr(node)
        return substitute(expr, {name: self.column(name, inside) for name in columns_of(expr)})

    def column(self, name: str, inside: frozenset[str]) -> Expr:
        if name in self._aliases and name not in inside:
            meaning = self.resolve(self._aliases[name], inside)
            self.shadowed |= {name} if self.inputs.get(name, meaning) != meaning else set()
            return meaning
        if name in self.inputs:
            return self.inputs[name]
        foreign = self._joins and name.partition(".")[0] not in self.inputs
        return Opaque(quote(name)) if foreign else Ref(name)


def _other_reads(tree: object, shared: list[Node], ignores_duplicates: bool = False) -> Iterator[tuple[Name, bool]]:
    if isinstance(tree, list):
        for part in tree:
            yield from _other_reads(part, shared, ignores_duplicates)
    elif isinstance(tree, dict) and tree.get("type") in ("TableIdentifier", "Identifier"):
        parts = name_parts(tree)
        if len(parts) == 2 and tree["type"] == "TableIdentifier":
            yield Name(*parts), ignores_duplicates
        for cte in (node for node in shared if "subquery" in node and [node["name"]] == parts):
            yield from _other_reads(cte["subquery"], [node for node in shared if node is not cte], ignores_duplicates)
    elif isinstance(tree, dict):
        ignores_duplicates |= any(
            tree.get(key) for key in ("final", "group_by", "group_by_all", "distinct", "limit_by")
        )
        ignores_duplicates |= tree.get("table_join", {}).get("strictness", "ALL").upper() != "ALL"
        # A subquery in a function is a set or a scalar, in which a repeated row counts once.
        ignores_duplicates |= tree.get("type") == "Function"
        yield from _other_reads(list(tree.values()), shared, ignores_duplicates)


def _outputs(
    scope: Scope, nodes: list[Node], starred: list[str], names: Sequence[str], *, by_position: bool
) -> dict[str, Expr]:
    found: list[tuple[str, Expr]] = []
    for node in nodes:
        if "Asterisk" in node["type"] or "Matcher" in node["type"]:
            found += _expand(scope, node, starred)
        else:
            expr = scope.resolve(node)
            plain = name_parts(node)[-1] if node["type"] == "Identifier" else expr.sql
            found.append((node.get("alias", plain), expr))
    outputs = {} if by_position else dict(found)
    if len(found) == len(names):
        return {name: outputs.get(name, expr) for name, (_, expr) in zip(names, found, strict=True)}
    return {name: outputs.get(name, Opaque(quote(name))) for name in names} if names else outputs


def _expand(scope: Scope, star: Node, starred: list[str]) -> list[tuple[str, Expr]]:
    found = {name: scope.inputs[name] for name in starred}
    for node in walk(star):
        if node["type"] == "ColumnsExceptTransformer":
            left_out = {part["name"] for part in items(node)}
            found = {name: expr for name, expr in found.items() if name not in left_out}
        elif node["type"] == "ColumnsReplaceTransformer":
            for part in items(node):
                found[part["name"]] = scope.resolve(items(part)[0], frozenset([part["name"]]))
        elif node["type"] == "ColumnsApplyTransformer":
            return [(name, Opaque(quote(name), (expr,))) for name, expr in found.items()]
    return list(found.items())


def _group_by(scope: Scope, query: Node, outputs: Mapping[str, Expr]) -> tuple[Expr, ...]:
    results = list(outputs.values())
    if query.get("group_by_all") or query.get("group_by_with_grouping_sets"):
        return tuple(expr for expr in results if not aggregates_of(expr))
    keys = [scope.resolve(node) for node in items(query.get("group_by"))]
    positions = {Const(str(position)): expr for position, expr in enumerate(results, 1)}
    return tuple(positions.get(key, key) if isinstance(key, Const) else key for key in keys)
