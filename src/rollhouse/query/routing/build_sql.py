"""Write the SQL for a route. Each table gives a partial result for each total, and an outer SELECT merges them."""

from dataclasses import dataclass

from rollhouse.model.coverage import Span
from rollhouse.model.stored_rows import final_rows
from rollhouse.model.totals import Total, all_of
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.matching import Match
from rollhouse.query.routing.router import Route
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Const, Expr
from rollhouse.sql.quoting import literal, quote

FAR_BUCKET = (
    "a row's time is outside the years that a grain can hold, 1970 to 2105; narrow the request with from and to"
)


@dataclass(frozen=True)
class Regrouping:
    """Other keys by which the tables' partial results are merged, in SQL over those that `key` names."""

    keys: tuple[tuple[str, str], ...] = ()
    """Each takes the place of the group of its name, or comes after the groups."""
    join: str = ""
    where: str = ""

    def __add__(self, other: "Regrouping") -> "Regrouping":
        return Regrouping(self.keys + other.keys, self.join or other.join, self.where or other.where)

    @staticmethod
    def key(position: int) -> str:
        return f"___{position}"


def sql_for_route(
    engine: Engine, route: Route, limit: int, offset: int = 0, regrouping: Regrouping | None = None
) -> tuple[str, dict[str, str]]:
    """Return the SQL and its parameters. Its columns are the groups, and then all of the measures."""
    query = route.query
    order = {each.field: each.direction.upper() for each in query.order}
    order |= {name: "ASC" for name in query.groups if name not in order}
    sql = "".join(
        [
            sql_for_groups(engine, route, regrouping),
            f" ORDER BY {', '.join(f'{_alias(name)} {way}' for name, way in order.items())}" if query.groups else "",
            f" LIMIT {limit:d}",
            f" OFFSET {offset:d}" if offset else "",
            " SETTINGS final = 1" if query.dataset.needs_final else "",
        ]
    )
    conditions = {f"v{n}": each for n, each in enumerate(query.conditions)}
    conditions |= {f"h{n}": each for n, (_, each) in enumerate(query.having)}
    return sql, {name: each.parameter for name, each in conditions.items() if each.type}


def sql_for_groups(engine: Engine, route: Route, regrouping: Regrouping | None = None) -> str:
    """Return SQL for a row for each group, in no order. Each column has `__` before its name."""
    if regrouping:
        return _merged(engine, route, regrouping)
    route.sql = route.sql or _merged(engine, route, None)
    return route.sql


def _merged(engine: Engine, route: Route, regrouping: Regrouping | None) -> str:
    query = route.query
    if len(route.pieces) == 1 and not regrouping:
        [(match, spans)] = route.pieces
        keys, rows = [each.sql for each in match.groups], _rows(engine, query, match, spans)
        totals, having = [each.value for each in match.total_sqls], [*filter(None, [match.having])]
    else:
        keys, pieces, having = [*map(Regrouping.key, range(len(query.groups)))], [], []
        for match, spans in route.pieces:
            results = [f"{expr.sql} AS {key}" for key, expr in zip(keys, match.groups, strict=True)]
            results += [f"{each.partial.sql} AS __{n}" for n, each in enumerate(match.total_sqls)]
            pieces.append(_grouped(results, _rows(engine, query, match, spans), keys, [*filter(None, [match.having])]))
        rows = "(\n" + "\nUNION ALL\n".join(pieces) + "\n)"
        totals = [_merge(total, Const(f"__{n}")) for n, total in enumerate(query.totals)]
    named = dict(zip(query.groups, keys, strict=True))
    if query.as_stored:
        named = {name: f"_CAST({key}, {literal(query.groups[name].type.sql)})" for name, key in named.items()}
    if regrouping:
        named |= regrouping.keys
        rows = " ".join(filter(None, [rows, regrouping.join, regrouping.where and f"WHERE {regrouping.where}"]))
    results = [f"{key} AS {_alias(name)}" for name, key in named.items()]
    results += [f"{query.computed(name, totals).sql} AS {_alias(name)}" for name in query.measures]
    having += [each.bound(Const(_alias(name)), f"h{n}") for n, (name, each) in enumerate(query.having)]
    return _grouped(results, rows, [*map(_alias, named)], having)


def sql_for_empty_bucket(query: AggregateQuery) -> str:
    """Return SQL for a count, and the measures of an empty bucket: 0 for sums and counts, and otherwise NULL."""
    totals = [total.call() if total.traits.has_zero else Const("NULL") for total in query.totals]
    measures = ", ".join(query.computed(name, totals).sql for name in query.measures)
    return f"SELECT count(), {measures} FROM {query.dataset.table.name.sql} WHERE 0"


def _alias(name: str) -> str:
    """Prefix a result's name, which could otherwise hide a column."""
    return quote(f"__{name}")


def _grouped(results: list[str], rows: str, keys: list[str], having: list[Expr]) -> str:
    clauses = [f" GROUP BY {', '.join(keys)}" if keys else "", f" HAVING {all_of(having).sql}" if having else ""]
    return f"SELECT {', '.join(results)} FROM {rows}{''.join(clauses)}"


def _rows(engine: Engine, query: AggregateQuery, match: Match, spans: list[Span]) -> str:
    table, conditions = match.table, list(match.conditions)
    if not spans:
        conditions.append(Const("0"))
    elif match.time and query.axis and spans != [Span()]:
        ranges = tuple(all_of(match.time.within(query.axis, span)) for span in spans)
        conditions.append(Call("or", ranges) if len(ranges) > 1 else ranges[0])
    if query.grain and query.axis and (wraps := query.axis.wraps_around(match.groups[0], query.grain)):
        conditions.append(Const(f"NOT throwIf(ifNull({all_of([*conditions, wraps]).sql}, 0), {literal(FAR_BUCKET)})"))
    is_final = table is query.dataset.table and table.has_parts and not table.keeps_every_row
    where = f" WHERE {all_of(conditions).sql}" if conditions else ""
    is_final |= match.candidate.contents.is_recomputed
    return (final_rows(engine, table, table.name) if is_final else table.name.sql) + where


def _merge(total: Total, partials: Expr) -> Expr:
    if total.is_additive:
        return Call("sum", (partials,))
    return Call(total.call("Merge").name, (partials,), total.parameters)
