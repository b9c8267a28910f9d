"""A materialized view that reads its source with FINAL, in the form in which the engine stores it.

The engine refuses FINAL there, and must never run the view by itself. So FINAL is taken out, and each SELECT gets a
guard that fails any INSERT which bypasses the stage. The guard's text marks the view, so it is a stored format.
"""

from collections.abc import Callable

from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.tree import Node, arguments, items, name_parts, value_of, walk

_MARK = "rollhouse-final:1"
_COMPLAINT = (
    f"{_MARK}: a view reads this table with FINAL, and follows only what Rollhouse writes. "
    "The rows may have been stored all the same, so run rollhouse verify --repair"
)


def is_guarded(query: Node) -> bool:
    return _has_guard(_first_select(query))


def guard(parser: Parser, query: Node) -> None:
    """Give `query` its stored form, in place, if it reads its source with FINAL."""
    if not _source(query).get("final"):
        return
    _set_final(query, is_final=False)
    for select in _selects(query):
        # The optimiser may skip an operand of AND, but not the condition of `if`.
        text = f"SELECT 1 WHERE if(throwIf(materialize(1), {literal(_COMPLAINT)}), 0, TRUE)"
        call = _first_select(parser.parse(text))["where"]
        arguments(call)[2] = select.get("where", arguments(call)[2])
        select["where"] = call


def unguard(query: Node, *, with_final: bool = True) -> None:
    """Undo `guard`, in place. Without FINAL, the query is for rows that are known to be current."""
    if is_guarded(query):
        for select in filter(_has_guard, _selects(query)):
            condition = select["where"] = arguments(select["where"])[2]
            if (
                condition["type"] == "Literal"
                and condition["value"]["field_type"] == "Bool"
                and value_of(condition["value"])
            ):
                del select["where"]
        _set_final(query, is_final=with_final)


def inline_source(parser: Parser, query: Node, query_of: Callable[[Name], str | None]) -> None:
    """While the source of `query` is a plain view, put that view's query in its place."""
    seen = set()
    while (name := _name(table := _source(query))) and name not in seen and (inner := query_of(name)):
        seen.add(name)
        alias = table["database_and_table_name"].get("alias", name.table)
        table.clear()
        table.update(items(_first_select(parser.parse(f"SELECT 1 FROM ({inner})"))["tables"])[0]["table_expression"])
        table["subquery"]["alias"] = alias


def _first_select(query: Node) -> Node:
    while query["type"] != "SelectQuery":
        query = items(query.get("list_of_selects", query))[0]
    return query


def _selects(query: Node) -> list[Node]:
    return [node for node in walk(query) if node["type"] == "SelectQuery"]


def _source(query: Node, shared: tuple[Node, ...] = ()) -> Node:
    """Return the leftmost table expression, through subqueries and the WITH elements in `shared`."""
    select = _first_select(query)
    shared = (*shared, *(each for each in items(select.get("with")) if "subquery" in each))
    table: Node = (items(select.get("tables")) or [{}])[0].get("table_expression", {})
    parts = name_parts(table["database_and_table_name"]) if "database_and_table_name" in table else []
    inner = next((each for each in reversed(shared) if [each["name"]] == parts), table)
    return (
        _source(inner["subquery"], tuple(each for each in shared if each is not inner))
        if "subquery" in inner
        else table
    )


def _name(table: Node) -> Name | None:
    parts = name_parts(table["database_and_table_name"]) if "database_and_table_name" in table else []
    return Name(*parts) if len(parts) == 2 else None


def _set_final(query: Node, *, is_final: bool) -> None:
    source = _name(_source(query))
    for node in walk(query):
        if node["type"] == "TableExpression" and _name(node) == source:
            node["final"] = is_final


def _has_guard(select: Node) -> bool:
    check = next(iter(arguments(select.get("where", {}))), {})
    message = arguments(check)[-1] if check.get("name") == "throwIf" and arguments(check) else {}
    return message.get("type") == "Literal" and str(value_of(message["value"])).startswith(_MARK)
