"""The SQL for a route. Each table gives its share of each total, and the shares are merged."""

from rollhouse.datasets.clock import Span
from rollhouse.datasets.options import Option
from rollhouse.datasets.question import Question
from rollhouse.datasets.router import Route
from rollhouse.datasets.totals import Total, all_of
from rollhouse.sql.expr import Call, Const, Expr, Ref, substitute
from rollhouse.sql.text import quote


def query_for(route: Route, limit: int) -> tuple[str, dict[str, str]]:
    """The query and its parameters. Its columns are the groups, and then all of the question's measures."""
    question = route.question
    groups = [f"__g{n}" for n in range(len(question.groups))]
    grouping = f" GROUP BY {', '.join(groups)}" if groups else ""
    is_alone = len(route.pieces) == 1
    rows = "\nUNION ALL\n".join(_piece(question, *each, is_alone) + grouping for each in route.pieces)
    if not is_alone:
        merged = [f"{_merge(total, Ref(f'__s{n}')).sql} AS __a{n}" for n, total in enumerate(question.totals)]
        rows = f"SELECT {', '.join([*groups, *merged])} FROM (\n{rows}\n){grouping}"
    columns = [
        *(f"{group} AS {quote(name)}" for group, name in zip(groups, question.groups, strict=True)),
        *(f"{question.over_totals(name).sql} AS {quote(name)}" for name in question.measures),
    ]
    having = [each.bound(Ref(name), f"h{n}") for n, (name, each) in enumerate(question.having)]
    order = {each.field: each.direction.upper() for each in question.request.order}
    order |= {name: "ASC" for name in question.groups if name not in order}
    sql = "".join(
        [
            f"SELECT {', '.join(columns)} FROM (\n{rows}\n)",
            f" WHERE {all_of(having).sql}" if having else "",
            f" ORDER BY {', '.join(f'{quote(name)} {way}' for name, way in order.items())}" if groups else "",
            f" LIMIT {limit:d}",
        ]
    )
    conditions = {f"v{n}": each for n, each in enumerate(question.conditions)}
    conditions |= {f"h{n}": each for n, (_, each) in enumerate(question.having)}
    return sql, {name: each.parameter for name, each in conditions.items() if each.type}


def empty_query(question: Question) -> str:
    """The measures of a bucket without events. Sums and counts are 0, and any other aggregate is NULL."""
    totals = [total.call().sql if _has_zero(total) else "NULL" for total in question.totals]
    values = {f"__a{n}": Const(sql) for n, sql in enumerate(totals)}
    measures = ", ".join(substitute(question.over_totals(name), values).sql for name in question.measures)
    return f"SELECT count(), {measures} FROM {question.dataset.table.name.sql} WHERE 0"


def _has_zero(total: Total) -> bool:
    return total.function.startswith(("sum", "count", "uniq"))


def _piece(question: Question, option: Option, spans: list[Span], is_alone: bool) -> str:
    table, conditions = option.table, list(option.conditions)
    if not spans:
        conditions.append(Const("0"))
    elif option.time and question.clock and spans != [Span()]:
        ranges = tuple(all_of(option.time.within(question.clock, span)) for span in spans)
        conditions.append(Call("or", ranges) if len(ranges) > 1 else ranges[0])
    columns = [
        *(f"{group.sql} AS __g{n}" for n, group in enumerate(option.groups)),
        *(
            f"{each.value.sql} AS __a{n}" if is_alone else f"{each.share.sql} AS __s{n}"
            for n, each in enumerate(option.readings)
        ),
    ]
    is_final = table is question.dataset.table and table.has_parts and not table.keeps_every_row
    where = f" WHERE {all_of(conditions).sql}" if conditions else ""
    return f"SELECT {', '.join(columns)} FROM {table.name.sql}{' FINAL' * is_final}{where}"


def _merge(total: Total, shares: Expr) -> Expr:
    if total.is_additive:
        return Call("sum", (shares,))
    return Call(total.call("Merge").name, (shares,), total.parameters)
