"""SHOW, EXISTS and DESCRIBE. The engine would answer for all objects, so most become a SELECT from system tables."""

from typing import NamedTuple

from rollhouse.query.client_sql.trees import Trees
from rollhouse.sql.allowlist import refusal
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.tree import Node, items

_KINDS = ("TABLE", "VIEW", "DICTIONARY", "DATABASE")
_VERBS = {("DESCRIBE",): "DESCRIBE", ("DESC",): "DESCRIBE", ("EXISTS",): "EXISTS", ("SHOW", "CREATE"): "SHOW CREATE"}
_IS_OF_KIND = {"VIEW": " AND endsWith(engine, 'View')", "DICTIONARY": " AND engine = 'Dictionary'"}
_LISTS = ("databases", "dictionaries", "settings")
_UNDERSTOOD = {
    *(*_LISTS, "type", "full", "changed", "from", "like", "not_like", "case_insensitive_like", "where_expression"),
    *("limit_length", "database", "table", "extended", "is_outfile_append", "is_outfile_truncate"),
    "is_into_outfile_with_stdout",
}
_COLUMNS = """
    name AS field, type, if(startsWith(replaceOne(type, 'LowCardinality(', ''), 'Nullable('), 'YES', 'NO') AS "null",
    trim(concat(if(is_in_primary_key, 'PRI', ''), ' ', if(is_in_sorting_key, 'SOR', ''))) AS key,
    if(default_kind = '', NULL, default_expression) AS "default", '' AS extra"""


class Question(NamedTuple):
    """A statement about one object or query, of a kind that the engine gives no tree for."""

    verb: str
    kind: str
    select: str
    """A SELECT that has the statement's subject as its table, and its output clause."""


def question_in(trees: Trees, text: str) -> Question | None:
    """Return what `text` asks, if it starts with DESCRIBE, EXISTS or SHOW CREATE."""
    data, tokens = text.encode(errors="surrogateescape"), trees.tokens(text)
    words = [data[start:end].decode(errors="replace").upper() for start, end, _ in tokens[:5]]
    for start, verb in _VERBS.items():
        if tuple(words[: len(start)]) == start and words[len(start) :]:
            kind, *after = words[len(start) :]
            kind = kind if kind in _KINDS and after and after[0] not in (".", ";", "FORMAT", "SETTINGS") else ""
            subject = data[tokens[len(start) + bool(kind)][0] :].decode(errors="surrogateescape")
            is_query = verb == "DESCRIBE" and words[len(start) + bool(kind)] in ("SELECT", "WITH")
            return Question(verb, kind, subject if is_query else f"SELECT * FROM {subject}")
    return None


def named_table(select: Node) -> Node | None:
    """Return the name in a tree of just `SELECT * FROM name`."""
    [first, *others] = items(select["list_of_selects"])
    tables = items(first.get("tables"))
    if others or first.keys() - {"type", "select", "tables", "settings"} or len(tables) != 1:
        return None
    is_whole = items(first["select"]) == [{"type": "Asterisk"}]
    return tables[0]["table_expression"].get("database_and_table_name") if is_whole else None


def answering(question: Question, name: Name) -> str:
    """Return the SELECT that answers an EXISTS or a SHOW CREATE."""
    rows = f"system.tables WHERE database = {literal(name.database)} AND name = {literal(name.table)}"
    rows += _IS_OF_KIND.get(question.kind, "")
    statement = "formatQuery(create_table_query)"
    if question.kind == "DATABASE":
        rows = f"system.databases WHERE name = {literal(name.table)}"
        statement = f"formatQuery(concat({literal(f'CREATE DATABASE {quote(name.table)} ENGINE = ')}, engine))"
    shown = "toUInt8(count()) AS result" if question.verb == "EXISTS" else f"{statement} AS statement"
    return f"SELECT {shown} FROM {rows}"


def listing(trees: Trees, show: Node, database: str) -> Node:
    """Return the tree of a SELECT that lists what SHOW TABLES, DATABASES, DICTIONARIES, SETTINGS or COLUMNS would."""
    if show.keys() - _UNDERSTOOD:
        raise refusal("that form of SHOW")
    table = "columns" if show["type"] == "ShowColumnsQuery" else next(filter(show.get, _LISTS), "tables")
    shown = {
        "columns": _COLUMNS + ", NULL AS collation, comment, '' AS privileges" * show.get("full", False),
        "settings": "name, type, value",
        "tables": "name" + ", engine" * show.get("full", False),
    }.get(table, "name")
    conditions = ["changed" if show.get("changed") else "1"]
    if table in ("tables", "dictionaries", "columns"):
        conditions.append(f"database = {literal(show.get('from', {}).get('name') or show.get('database') or database)}")
    if table == "columns":
        conditions.append(f"table = {literal(show['table'])}")
    if "like" in show:
        operator = "NOT " * show.get("not_like", False) + "I" * show.get("case_insensitive_like", False) + "LIKE"
        conditions.append(f"name {operator} {literal(show['like'])}")
    tree = trees.parse(f"SELECT {shown} FROM system.{table} WHERE and(1, {', '.join(conditions)}) ORDER BY 1")
    [select] = items(tree["list_of_selects"])
    items(select["where"]["arguments"]).extend(filter(None, [show.get("where_expression")]))
    select.update({"limit_length": show["limit_length"]} if "limit_length" in show else {})
    return tree
