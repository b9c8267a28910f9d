"""What each statement of a schema file or a migration asks for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rollhouse.sql.functions import Function
from rollhouse.sql.parsed import rename_all
from rollhouse.sql.parser import ParseError, Parser
from rollhouse.sql.quoting import Name
from rollhouse.sql.references import redirect
from rollhouse.sql.statement import Statement
from rollhouse.sql.tree import Node, items, name_parts, value_of, walk

IfExists = Literal["fail", "keep", "replace"]


@dataclass(frozen=True)
class Create:
    statement: Statement
    if_exists: IfExists


@dataclass(frozen=True)
class CreateFunction:
    function: Function
    if_exists: IfExists


@dataclass(frozen=True)
class CreateDatabase:
    name: str
    engine: str


@dataclass(frozen=True)
class Alter:
    """One command of an ALTER."""

    name: Name
    command: Node = field(repr=False)

    @property
    def renamed_column(self) -> tuple[str, str] | None:
        is_rename = self.command["command_type"] == "RENAME_COLUMN"
        return (self.command["column"]["name"], self.command["rename_to"]["name"]) if is_rename else None

    @property
    def dropped_column(self) -> str | None:
        return self.command["column"]["name"] if self.command["command_type"] == "DROP_COLUMN" else None

    @property
    def changes_columns(self) -> bool:
        return self.command["command_type"].rpartition("_")[2] in ("COLUMN", "QUERY")


@dataclass(frozen=True)
class Drop:
    """DROP, or DETACH ... PERMANENTLY: a restart undoes any other. A name without a table means a whole database."""

    name: Name
    if_exists: bool


@dataclass(frozen=True)
class DropFunction:
    name: str


@dataclass(frozen=True)
class Restore:
    """ATTACH or UNDROP."""

    name: Name


@dataclass(frozen=True)
class Move:
    """One pair of a RENAME or an EXCHANGE. Names without a table mean whole databases."""

    old: Name
    new: Name
    is_exchange: bool
    if_exists: bool


@dataclass(frozen=True)
class Use:
    database: str


@dataclass(frozen=True)
class Set:
    settings: Mapping[str, object]


@dataclass(frozen=True)
class MoveData:
    """A statement that writes or removes rows."""

    verb: str
    table: Name
    origins: frozenset[Name] = frozenset()
    """The tables that it copies rows from."""
    is_plain: bool = True
    """Whether it copies all of their rows, and changes no value."""


@dataclass(frozen=True)
class Administer:
    """A statement about users, privileges or the server."""

    verb: str


Command = (
    Create | CreateFunction | CreateDatabase | Alter | Drop | DropFunction | Restore | Move | Use | Set
    | MoveData | Administer
)  # fmt: skip

_ADMINISTERING = re.compile(
    r"GRANT|REVOKE|BACKUP|RESTORE|SET (DEFAULT )?ROLE|(CREATE|ALTER|DROP)( OR REPLACE)? "
    r"(USER|ROLE|((ROW|MASKING) )?POLICY|QUOTA|(SETTINGS )?PROFILE|NAMED COLLECTION|WORKLOAD|RESOURCE)"
)
_WITHOUT_EFFECT = re.compile(r"SELECT|WITH|SHOW|DESC|DESCRIBE|EXISTS|EXPLAIN|CHECK|KILL|SYSTEM|OPTIMIZE|COMMIT|BEGIN")
_MOVING_ROWS = re.compile(r"UPDATE|DELETE|(DROP|ATTACH|REPLACE|FETCH)_PARTITION")
_HOUSEKEEPING = re.compile(r"(MATERIALIZE|APPLY|(UN)?FREEZE|REWRITE|UNLOCK|FORGET)\w*|\w+_PARTITION")
_STARTS_A_LINE = re.compile(rb"^[ \t]*(CREATE|ALTER|DROP|RENAME)\b", re.IGNORECASE | re.MULTILINE)


def read_commands(parser: Parser, text: str, tree: Node | ParseError, database: str) -> list[Command]:
    """Return what a statement asks for, if anything. `tree` is what the parser made of `text`, and is used up.

    Raises ParseError or ValueError for a mistake. Names without a database are in `database`.
    """
    if isinstance(tree, ParseError):
        return list(_from_words(parser, text, tree, database))
    return list(_from_tree(parser, text, tree, database))


def _from_tree(parser: Parser, text: str, tree: Node, database: str) -> Iterator[Command]:
    name = _name(tree, database)
    match tree["type"]:
        case "CreateQuery":
            yield from _creating(parser, tree, name, database)
        case "CreateSQLFunctionQuery":
            yield CreateFunction(Function.of(tree), _if_exists(tree))
        case "AlterQuery":
            redirect(tree, database, lambda each: each)
            for command in items(tree["command_list"]) if name.table else ():
                yield from _altering(command, name, database)
        case "CreateIndexQuery":
            index = tree["index_decl"] | {"part_of_create_index_query": False}
            yield Alter(name, tree | {"command_type": "ADD_INDEX", "index_decl": index})
        case "DropIndexQuery":
            yield Alter(name, tree | {"command_type": "DROP_INDEX", "index": tree["index_name"]})
        case "DropQuery" if not tree.get("is_temporary"):
            several = [Name(*[database, *name_parts(each)][-2:]) for each in items(tree.get("database_and_tables"))]
            for each in several or [name]:
                if tree["kind"] == "Drop" or tree.get("permanently"):
                    yield Drop(each, bool(tree.get("if_exists")))
                elif tree["kind"] == "Truncate":
                    yield MoveData("TRUNCATE", each)
        case "RenameQuery":
            for each in tree["elements"]:
                old, new = _name(each, database, "from_"), _name(each, database, "to_")
                yield Move(old, new, bool(tree.get("exchange")), bool(each.get("if_exists")))
        case "UseQuery":
            yield Use(name.database)
        case "SetQuery":
            yield Set({each["name"]: value_of(each["value"]) for each in tree.get("changes", [])})
        case "InsertQuery":
            query = tree.get("select", {})
            yield MoveData("INSERT INTO", name, _tables_in(query, database), _only_lists_columns(query))
        case "DeleteQuery" | "UpdateQuery":
            yield MoveData("DELETE FROM" if tree["type"] == "DeleteQuery" else "UPDATE", name)
        case "OptimizeQuery" if tree.get("deduplicate"):
            yield MoveData("OPTIMIZE", name)
        case "DropQuery" | "TransactionControl":
            pass
        case _:
            yield from _from_words(
                parser, text, ParseError("this is not a statement that a schema can have", 0), database
            )


def _creating(parser: Parser, tree: Node, name: Name, database: str) -> Iterator[Command]:
    if not name.table:
        yield CreateDatabase(name.database, tree.get("storage", {}).get("engine", {}).get("name", "Atomic"))
    elif tree["attach"] and not tree.keys() & {"columns_list", "select", "dictionary"}:
        yield Restore(name)
    elif not tree.get("is_temporary"):
        # A dump may have the UUID, which no second table can share.
        tree.pop("uuid", None)
        tree.update(attach=False, has_uuid=False, has_uuid_clause=False)
        for node in walk(tree.get("storage", {}).get("engine", {})):
            if node["type"] == "Function" and node["name"].lower() == "currentdatabase" and _is_evaluated(tree):
                node.clear()
                node.update(type="Literal", value={"field_type": "String", "value": database})
        statement = Statement(rename_all(tree, lambda each: each, database), parser)
        yield Create(statement.without_rows(), _if_exists(tree))
        if statement.inserts_rows:
            yield MoveData(
                "CREATE TABLE ... AS, for the rows of",
                name,
                statement.reads,
                _only_lists_columns(tree.get("select", {})),
            )


def _is_evaluated(tree: Node) -> bool:
    """A Distributed table's own database stands for `currentDatabase()`."""
    return bool(tree["storage"]["engine"]["name"].lower() != "distributed")


def _altering(command: Node, name: Name, database: str) -> Iterator[Command]:
    kind = command["command_type"]
    if kind == "MOVE_PARTITION" and command.get("to_table"):
        yield MoveData("MOVE PARTITION into", _name(command, database, "to_"), frozenset([name]))
    elif _MOVING_ROWS.fullmatch(kind) or command.get("clear_column"):
        origins = [_name(command, database, "from_")] if command.get("from_table") else []
        verb = {
            "DROP_COLUMN": "CLEAR COLUMN",
            "DROP_PARTITION": "DETACH PARTITION" if command.get("detach") else "",
            "REPLACE_PARTITION": "" if command.get("replace") else "ATTACH PARTITION",
        }.get(kind) or kind.replace("_", " ")
        yield MoveData(f"{verb} in", name, frozenset(origins))
    elif not (_HOUSEKEEPING.fullmatch(kind) or command.get("clear_index") or command.get("clear_projection")):
        yield Alter(name, command)


def _from_words(parser: Parser, text: str, error: ParseError, database: str) -> Iterator[Command]:
    """Read a statement for which the engine has no syntax tree."""
    data = text.encode(errors="surrogateescape")
    tokens = parser.tokens(text)
    typed = [data[start:end].decode(errors="replace").strip('`"') for start, end, _ in tokens]
    words = [word.upper() for word in typed]
    start = " ".join(words[:6])
    if words[:2] == ["INSERT", "INTO"] and len(words) > 3:
        bare = {at for at, _, kind in tokens if kind == "BareWord"}
        if swallowed := next((each for each in _STARTS_A_LINE.finditer(data) if each.start(1) in bare), None):
            raise ParseError("end the statement before this with a semicolon", data.count(b"\n", 0, swallowed.start()))
        yield MoveData("INSERT INTO", _name_at(typed[2 + (words[2] == "TABLE") :], database))
    elif not parser.is_valid(text):
        raise error
    elif found := _ADMINISTERING.match(start):
        yield Administer(found[0])
    elif words[:2] == ["DROP", "FUNCTION"]:
        yield DropFunction(typed[4 if words[2:4] == ["IF", "EXISTS"] else 2])
    elif words[:2] == ["UNDROP", "TABLE"]:
        yield Restore(_name_at(typed[2:], database))
    elif not _WITHOUT_EFFECT.fullmatch(next((word for word in words if word != "("), "")):
        raise error if "JSON" not in str(error) else ValueError("a schema file cannot have this kind of statement")


def _name_at(words: Sequence[str], database: str) -> Name:
    return Name(words[0], words[2]) if len(words) > 2 and words[1] == "." else Name(database, words[0])


def _name(node: Node, database: str, prefix: str = "") -> Name:
    parts = (node.get(prefix + key) or "" for key in ("database", "table"))
    own, table = (part["name"] if isinstance(part, dict) else part for part in parts)
    return Name(own if isinstance(own, str) and own else database, table)


def _if_exists(tree: Node) -> IfExists:
    replaces = any(tree.get(key) for key in ("or_replace", "replace_view", "replace_table", "create_or_replace"))
    return "replace" if replaces else "keep" if tree.get("if_not_exists") else "fail"


def _only_lists_columns(query: Node) -> bool:
    return not any(
        "alias" in n or n["type"] in ("Function", "Literal", "TableJoin") or "where" in n for n in walk(query)
    )


def _tables_in(query: Node, database: str) -> frozenset[Name]:
    tables = (name_parts(node) for node in walk(query) if node["type"] == "TableIdentifier")
    return frozenset(Name(*[database, *parts][-2:]) for parts in tables)
