"""Work out from their syntax trees what the statements sent with `rollhouse sql` may do to tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from rollhouse.sql.parser import ParseError, Parser
from rollhouse.sql.quoting import Name
from rollhouse.sql.references import redirect
from rollhouse.sql.tree import Node, items, name_parts, value_of, walk, word_of


class Action(Enum):
    """What a statement did to a table. The values are shown in messages."""

    INSERT = "rows were inserted"
    """An ordinary INSERT, whose rows the table's views see."""
    PARTIAL_INSERT = "an INSERT may have reached only some tables"
    REPEAT = "rows were inserted that repeat a key of `unique`"
    EDIT = "rows were changed"
    REMOVE = "rows were removed"
    REDEFINE = "its definition was changed"
    """An ALTER that changes the values which are read from the table, or which a view writes."""
    FEED = "a view was added that writes to it"
    EXPIRE = "its TTL was changed"
    TUNE = "it was altered"
    """An ALTER that changes no value, such as ADD INDEX."""


INSERTS = (Action.INSERT, Action.PARTIAL_INSERT)


@dataclass(frozen=True)
class Effect:
    """One thing that a statement may do to one table."""

    table: Name
    """If the table's name is empty, the effect is on every table of the database."""
    action: Action
    where: str | None = None
    """A condition that every changed row meets, if one is known."""
    columns: frozenset[str] = frozenset()
    """The columns that are changed. Empty if any may be."""


_MAX_QUERY_SIZE = 1 << 18
"""The default of `max_query_size`, which limits a statement without its inline data."""
_BYPASSES_VIEWS = re.compile(
    r"\w*(materialized_view|overflow_mode|timezone)\w*|limit|offset|additional_\w+|profile|compatibility|final"
    r"|join_\w+|\w+_(for_empty|use_nulls|null_in)|empty_result\w*|prefer_column_name_to_alias|\w*_implementation"
)
"""Settings under which a table's views may miss the rows of an INSERT, or compute other values from them."""
_TUNING = re.compile(
    r"\w+_(INDEX|PROJECTION|CONSTRAINT|STATISTICS|SETTING|COMMENT|SAMPLE_BY|SQL_SECURITY|REFRESH)|COMMENT_COLUMN"
    r"|ADD_COLUMN|(UN)?FREEZE\w+|DROP_DETACHED_PARTITION|(FETCH|FORGET)_PARTITION|APPLY_\w+|REWRITE_PARTS|MATERIALIZE_TTL"
)
_ALTERS = {
    **dict.fromkeys(["DELETE", "DROP_PARTITION", "REPLACE_PARTITION"], Action.REMOVE),
    **dict.fromkeys(["MODIFY_TTL", "REMOVE_TTL"], Action.EXPIRE),
    **dict.fromkeys(["MODIFY_COLUMN", "RENAME_COLUMN", "MODIFY_QUERY", "MODIFY_ORDER_BY"], Action.REDEFINE),
}


def read_effects(parser: Parser, sql: str, database: str) -> list[list[Effect]]:
    """Return a list of effects for each statement in `sql`.

    A statement that has no syntax tree has no effects: it is a mistake, inline data, or not about tables.
    """
    found, has_safe_settings = [], True
    for trees in _statements(parser, sql):
        effects: list[Effect] = []
        for tree in trees:
            if tree["type"] == "UseQuery":
                database = tree["database"]["name"]
            has_safe_settings &= tree["type"] != "SetQuery" or _is_safe_for_views(tree)
            for each in _effects(parser, tree, database):
                may_skip_views = each.action is Action.INSERT and not (has_safe_settings and _is_safe_for_views(tree))
                effects.append(replace(each, action=Action.PARTIAL_INSERT) if may_skip_views else each)
        found.append(effects)
    return found


def with_insert_into(parser: Parser, sql: str, table: Name) -> str:
    """Return an INSERT with `table` in the place of its own. Its inline data stays as it is."""
    data, tokens = sql.encode(), parser.tokens(sql[:_MAX_QUERY_SIZE])
    words = [data[start:end].upper() for start, end, _ in tokens]
    first = next(n + 2 for n in range(len(words)) if words[n : n + 2] == [b"INSERT", b"INTO"])
    first += words[first] == b"TABLE"
    last = first + 2 * (words[first + 1] == b".")
    return (data[: tokens[first][0]] + table.sql.encode() + data[tokens[last][1] :]).decode()


def _statements(parser: Parser, sql: str) -> Iterator[list[Node]]:
    """Yield the syntax trees of each statement.

    Inline data in any format but Values ends at an empty line, and a quote in it opens no string, so the text after it
    is split afresh.
    """
    position = 0
    for _, text in parser.split(sql):
        position = sql.index(text, position)
        yield (trees := list(_trees(parser, text)))
        if any(tree["type"] == "InsertQuery" and tree.get("format") not in (None, "", "Values") for tree in trees):
            rest = sql[position:].partition("\n\n")[2]
            if rest.strip() and "\n\n" in text:
                yield from _statements(parser, rest)
                return
        position += len(text)


def _trees(parser: Parser, text: str) -> Iterator[Node]:
    """Yield the syntax trees of one statement.

    The engine has no tree for inline data or for PARALLEL WITH, so the data is cut off and joined statements are split.
    """
    data, tokens = text.encode(), parser.tokens(text[:_MAX_QUERY_SIZE])
    words = [data[start:end].upper() for start, end, _ in tokens]
    ends = [tokens[n + (word == b"FORMAT")][1] for n, word in enumerate(words[:-1]) if word in (b"VALUES", b"FORMAT")]
    parallels = [n for n in range(len(words) - 2) if words[n : n + 2] == [b"PARALLEL", b"WITH"]]
    for end in [*ends[:8], len(data)] if b"INSERT" in words and not parallels else [len(data)]:
        try:
            yield parser.parse(data[:end].decode())
            return
        except ParseError:
            continue
    for n in parallels[:1]:
        yield from _trees(parser, data[: tokens[n][0]].decode())
        yield from _trees(parser, data[tokens[n + 1][1] :].decode())


def _is_safe_for_views(tree: Node) -> bool:
    changes = (change for node in walk(tree) if node["type"] == "SetQuery" for change in node.get("changes", []))
    return not any(
        _BYPASSES_VIEWS.fullmatch(each["name"])
        or (each["name"] == "wait_for_async_insert" and not value_of(each["value"]))
        for each in changes
    )


def _effects(parser: Parser, tree: Node, database: str) -> Iterator[Effect]:
    def named(node: Node, prefix: str = "") -> Name:
        parts = (node.get(prefix + key) or "" for key in ("database", "table"))
        own_database, table = (part["name"] if isinstance(part, dict) else part for part in parts)
        return Name(own_database or database, table)

    def by_predicate(node: Node, action: Action) -> Effect:
        redirect(node["predicate"], database, lambda name: name)
        assignments = items(node.get("assignments") or node.get("update_assignments"))
        return Effect(
            named(tree), action, parser.format(node["predicate"]), frozenset(a["column_name"] for a in assignments)
        )

    match tree["type"]:
        case "InsertQuery" if "table_function" in tree:
            yield from (
                Effect(name, Action.PARTIAL_INSERT) for name in names_in(_words(tree["table_function"]), database)
            )
        case "InsertQuery":
            yield Effect(named(tree), Action.INSERT)
        case "DeleteQuery" | "UpdateQuery":
            yield by_predicate(tree, Action.REMOVE if tree["type"] == "DeleteQuery" else Action.EDIT)
        case "AlterQuery" if tree.get("table"):
            for command in items(tree["command_list"]):
                action = _action_of_alter(command)
                columns = frozenset(
                    [command["column"]["name"]] if action is Action.EDIT and "column" in command else []
                )
                yield (
                    by_predicate(command, action)
                    if "predicate" in command
                    else Effect(named(tree), action, None, columns)
                )
                yield from [Effect(named(command, "to_"), Action.EDIT)] if command.get("to_table") else []
        case "DropQuery":
            several = [Name(*[database, *name_parts(each)][-2:]) for each in items(tree.get("database_and_tables"))]
            yield from (Effect(name, Action.REMOVE) for name in several or [named(tree)])
        case "RenameQuery":
            yield from (
                Effect(named(each, side), Action.REMOVE) for each in tree["elements"] for side in ("from_", "to_")
            )
        case "CreateQuery" if tree.get("is_materialized_view") and not tree.get("attach"):
            for each in (each for each in tree.get("targets", {}).get("targets", []) if each.get("table_name")):
                yield Effect(Name(each.get("table_database") or database, each["table_name"]), Action.FEED)
        case "CreateQuery" if tree.get("table") and (tree.get("attach") or tree.get("replace_table")):
            yield Effect(named(tree), Action.REMOVE)
        case "OptimizeQuery" if tree.get("deduplicate"):
            yield Effect(named(tree), Action.REMOVE)
        case "BackupQuery" if tree["kind"] == "RESTORE":
            for each in tree["elements"]:
                yield Effect(
                    Name(each.get("new_database_name") or database, each.get("new_table_name", "")), Action.EDIT
                )


def _action_of_alter(command: Node) -> Action:
    kind = command["command_type"]
    if kind == "MOVE_PARTITION":
        return Action.REMOVE if command.get("to_table") else Action.TUNE
    return _ALTERS.get(kind) or (Action.TUNE if _TUNING.fullmatch(kind) else Action.EDIT)


def _words(function: Node) -> list[str]:
    return [word_of(node) for node in walk(function) if node["type"] in ("Literal", "Identifier")]


def names_in(words: list[str], database: str) -> set[Name]:
    """Return every table that the arguments of a table function or table engine may name, in one argument or two."""
    return {*(Name.parse(word, database) for word in words), *map(Name, words, words[1:])}
