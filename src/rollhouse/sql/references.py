"""Find and rename the tables, views and dictionaries that a statement reads."""

import re
from collections.abc import Callable, Iterable, Sequence

from rollhouse.sql.expr import LOOKUP
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.tree import Node, arguments, items, name_parts, string_node, walk, word_of

Rename = Callable[[Name], Name]

MEMBERSHIP = re.compile(r"(global)?(not)?(null)?in", re.IGNORECASE)


def redirect(tree: Node, database: str, rename: Rename) -> None:
    """Pass each object that `tree` reads through `rename`, in place. Unqualified names are in `database`."""
    nodes = list(walk(tree))
    ctes = [node for node in nodes if node["type"] == "WithElement"]
    aliases = {node["alias"] for node in nodes if "alias" in node and node["type"] != "TableIdentifier"}
    is_recursive = any(node.get("recursive_with") for node in nodes)
    tables = {}

    def rename_table(node: Node) -> None:
        parts = name_parts(node)
        # Inside `WITH t AS (...)`, `t` is still the table.
        is_cte_or_alias = any(
            cte["name"] == parts[0] and (is_recursive or all(node is not part for part in walk(cte))) for cte in ctes
        ) or (node["type"] == "Identifier" and parts[0] in aliases)
        if len(parts) == 2 or (len(parts) == 1 and not is_cte_or_alias):
            old = Name(*[database, *parts][-2:])
            new = tables[old] = rename(old)
            node.update(name=str(new), name_parts=list(new))
            # An older server refuses a table and a column with one alias.
            may_have_alias = old.table not in aliases or may_qualify(old.table, nodes)
            if new.table != old.table and node["type"] == "TableIdentifier" and may_have_alias:
                node.setdefault("alias", old.table)

    for node in nodes:
        args = arguments(node) if node["type"] == "Function" else []
        if node["type"] == "TableIdentifier":
            rename_table(node)
        elif args and _looks_up(node["name"], node.get("kind")) and args[0]["type"] in ("Literal", "Identifier"):
            new = rename(Name.parse(word_of(args[0]).replace("`", ""), database))
            args[0] = string_node(".".join(p if p.isidentifier() else quote(p) for p in new))
        elif len(args) == 2 and MEMBERSHIP.fullmatch(node["name"]) and args[1]["type"] == "Identifier":
            rename_table(args[1])
        elif node["type"] == "FunctionWithKeyValueArguments" and node["name"].lower() == "clickhouse":
            _redirect_dictionary_source(node, tree.get("database") or database, rename)
    for node in nodes:
        parts = node.get("name_parts", [])
        if node["type"] == "Identifier" and len(parts) > 2 and Name(*parts[:2]) in tables:
            node.update(name=".".join(parts[1:]), name_parts=parts[1:])


def may_qualify(table: str, nodes: list[Node]) -> bool:
    """Tell whether the name of `table` may be a part of some column's name, as in `t.x`, `t.*` or `*` over a join."""
    kinds = {node["type"] for node in nodes}
    if {"Asterisk", "TableJoin"} <= kinds or any(kind.startswith("Qualified") for kind in kinds):
        return True
    return any(table in name_parts(node)[:-1] for node in nodes if node["type"] == "Identifier")


def resolve_merges(tree: Node, tables: Sequence[Name], database: str) -> None:
    for node in [each for each in walk(tree) if each.get("table_function", {}).get("name", "").lower() == "merge"]:
        *own, pattern = [word_of(each) for each in arguments(node["table_function"])] or [""]
        inside = own[0] if own and own[0].lower() != "currentdatabase" else database
        if first := first_matching(pattern, (name for name in tables if name.database == inside)):
            alias = {key: value for key, value in node.pop("table_function").items() if key == "alias"}
            table = {"type": "TableIdentifier", "name": str(first), "name_parts": list(first)}
            node["database_and_table_name"] = table | alias


def first_matching(pattern: str, tables: Iterable[Name]) -> Name | None:
    try:
        return next((name for name in tables if re.search(pattern, name.table)), None)
    except re.error:
        return None  # The engine reports it.


def _looks_up(function: str, kind: str | None) -> bool:
    return (function.lower() if kind else function) == "dictionary" or bool(LOOKUP.fullmatch(function))


def _redirect_dictionary_source(source: Node, database: str, rename: Rename) -> None:
    pairs = {pair["first"].lower(): pair["second"] for pair in items(source["elements"])}
    if "host" in pairs or "table" not in pairs:
        return
    table = word_of(pairs["table"])
    new = rename(Name(word_of(pairs["db"]), table) if "db" in pairs else Name.parse(table, database))
    pairs |= {"table": string_node(new.table), "db": string_node(new.database)}
    source["elements"]["children"] = [
        {"type": "Pair", "first": key, "second_with_brackets": False, "second": value} for key, value in pairs.items()
    ]
