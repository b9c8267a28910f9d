"""A parsed statement, with typed access to what it declares. `Statement` adds the edits."""

import hashlib
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Self

from rollhouse.sql import final_views, logins
from rollhouse.sql.alter import Outline
from rollhouse.sql.columns import Column, TtlRule
from rollhouse.sql.expr import Call, Expr
from rollhouse.sql.parser import ParseError, Parser
from rollhouse.sql.query import Union, read_query
from rollhouse.sql.quoting import Name
from rollhouse.sql.references import Rename, redirect
from rollhouse.sql.secrets import HIDDEN
from rollhouse.sql.select import Columns, Select, read_select
from rollhouse.sql.tree import Node, arguments, items, name_parts, value_of, walk, word_of
from rollhouse.sql.types import Type


class Kind(Enum):
    DATABASE = "database"
    TABLE = "table"
    VIEW = "materialized view"
    REFRESHABLE = "refreshable view"
    PLAIN_VIEW = "view"
    DICTIONARY = "dictionary"
    ALTER = "ALTER"
    OTHER = "statement"


_INPUT = Name("rollhouse_input", "rollhouse_rows")


@dataclass(frozen=True)
class Parsed:
    """An immutable statement. Two are equal if they differ only in layout and comments."""

    _tree: Node = field(repr=False)
    _parser: Parser = field(repr=False, compare=False)

    @classmethod
    def parse(cls, parser: Parser, text: str, database: str) -> Self:
        """Parse `text`, and qualify each name that has no database with `database`."""
        return cls(rename_all(parser.parse(text), lambda name: name, database), parser)

    @classmethod
    def parse_all(cls, parser: Parser, texts: Sequence[tuple[str, str]]) -> Iterator[Self | ParseError]:
        """Parse many pairs of a text and its database at once. A mistake takes the place of its statement."""
        for tree, (_, database) in zip(parser.parse_all([text for text, _ in texts]), texts, strict=True):
            yield tree if isinstance(tree, ParseError) else cls(rename_all(tree, lambda name: name, database), parser)

    @staticmethod
    def sql_of_all(parser: Parser, statements: Iterable["Parsed"]) -> list[str]:
        """Return the `sql` of many statements at once."""
        return parser.format_all([each._tree for each in statements])

    @cached_property
    def sql(self) -> str:
        return self._parser.format(self._tree)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self._tree).encode()).hexdigest()

    @cached_property
    def kind(self) -> Kind:
        tree = self._tree
        if tree["type"] != "CreateQuery" or tree["attach"] or tree.get("is_temporary"):
            return Kind.ALTER if tree["type"] == "AlterQuery" else Kind.OTHER
        if tree["is_materialized_view"]:
            return Kind.REFRESHABLE if "refresh_strategy" in tree else Kind.VIEW
        if tree["is_ordinary_view"]:
            return Kind.PLAIN_VIEW
        return Kind.DICTIONARY if tree["is_dictionary"] else Kind.TABLE if tree["table"] else Kind.DATABASE

    @property
    def is_create(self) -> bool:
        return bool(self._tree["type"] == "CreateQuery")

    @property
    def is_drop(self) -> bool:
        return bool(self._tree["type"] == "DropQuery" and self._tree["kind"] == "Drop")

    @property
    def is_clone(self) -> bool:
        return bool(self._tree.get("is_clone_as"))

    @property
    def is_replace(self) -> bool:
        return bool(self._tree.get("replace_view") or self._tree.get("create_or_replace"))

    @property
    def is_exchange(self) -> bool:
        return bool(self._tree.get("exchange"))

    @property
    def moves(self) -> list[tuple[Name, Name]]:
        """Each pair of names in a RENAME or an EXCHANGE."""
        return [
            (Name(each["from_database"], each["from_table"]), Name(each["to_database"], each["to_table"]))
            for each in self._tree.get("elements", [])
        ]

    @property
    def cluster(self) -> str:
        """The name in ON CLUSTER, or ''."""
        return str(self._tree.get("cluster", ""))

    @property
    def is_idempotent(self) -> bool:
        """Whether it has OR REPLACE, IF NOT EXISTS or IF EXISTS, so that running it again does no harm."""
        return self.is_replace or bool(self._tree.get("if_not_exists") or self._tree.get("if_exists"))

    @property
    def name(self) -> Name:
        return Name(self._tree["database"], self._tree["table"])

    @property
    def timezone(self) -> str:
        """The time zone of each DateTime column whose type names none."""
        return self._parser.timezone

    @cached_property
    def destination(self) -> Name | None:
        """The table in a view's TO clause."""
        target = target_of(self._tree)
        return Name(target["table_database"], target["table_name"]) if target.get("table_name") else None

    @cached_property
    def reads(self) -> frozenset[Name]:
        """Every object that this one depends on, other than its destination."""
        return frozenset(self.references)

    @cached_property
    def references(self) -> tuple[Name, ...]:
        """The objects in `reads`, each as often as it is named."""
        found: list[Name] = []

        def note(name: Name) -> Name:
            found.append(name)
            return name

        _redirect_reads(self._copy(), self.name.database, note)
        return tuple(found)

    @property
    def appends(self) -> bool:
        """Whether this is a refreshable view with APPEND."""
        return bool(self._tree.get("refresh_strategy", {}).get("append"))

    @property
    def inserts_rows(self) -> bool:
        """Whether this is a CREATE TABLE that also fills the table."""
        tree = self._tree
        return self.kind is Kind.TABLE and (("select" in tree and not tree["is_create_empty"]) or tree["is_clone_as"])

    @property
    def structure_from(self) -> Name | None:
        """The table in `CREATE TABLE ... AS table`."""
        return Name(self._tree["as_database"], self._tree["as_table"]) if self._tree.get("as_table") else None

    @property
    def is_starred(self) -> bool:
        """Whether its query takes columns by `*` or by a pattern."""
        lists = (node["select"] for node in walk(self._tree.get("select")) if node["type"] == "SelectQuery")
        return any("Asterisk" in each["type"] or "Matcher" in each["type"] for node in lists for each in items(node))

    @property
    def has_untyped_columns(self) -> bool:
        return any("data_type" not in node for node in self._declared("columns"))

    @property
    def infers_columns(self) -> bool:
        """Whether it has columns that are fixed when it is created, and that follow from other objects."""
        tree = self._tree
        if self.kind is Kind.PLAIN_VIEW:
            return self.is_starred and not self.column_names
        if self.kind is Kind.TABLE:
            return "select" in tree or self.structure_from is not None
        return "select" in tree and not self.column_names and not self.destination

    @property
    def engine(self) -> str:
        return str(self._storage.get("engine", {}).get("name", ""))

    @property
    def inner_engine(self) -> str:
        """The table engine of a view without TO."""
        return str(target_of(self._tree).get("inner_engine", {}).get("engine", {}).get("name", ""))

    @property
    def engine_arguments(self) -> tuple[Expr, ...]:
        return tuple(map(self._parser.expr, arguments(self._storage.get("engine", {}))))

    @property
    def engine_words(self) -> list[str]:
        """The table engine's arguments, as text without quotes."""
        return self._words(arguments(self._storage.get("engine", {})))

    def _words(self, parts: list[Node]) -> list[str]:
        return [self._parser.format(part) if part["type"] == "Function" else word_of(part) for part in parts]

    @property
    def local_table(self) -> Name | None:
        """The table that a Distributed table reads and writes on each shard. None for any other engine."""
        if self.engine != "Distributed" or len(words := self._words(arguments(self._storage["engine"])[:3])) < 3:
            return None
        return Name(self.name.database if words[1] in ("currentDatabase()", "") else words[1], words[2])

    @property
    def table_behind(self) -> Name | None:
        """The one table whose rows a Buffer table or a Merge table shows."""
        if self.engine not in ("Buffer", "Merge") or len(words := self.engine_words) < 2:
            return None
        if self.engine == "Buffer":
            return Name(words[0] or self.name.database, words[1]) if words[1] else None
        table = re.sub(r"\\(.)", r"\1", words[1][1:-1])
        return Name(words[0], table) if words[1] == f"^{re.escape(table)}$" else None

    @property
    def settings(self) -> dict[str, object]:
        changes = self._storage.get("settings", {}).get("changes", [])
        return {change["name"]: value_of(change["value"]) for change in changes}

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(
            Column(
                node["name"],
                Type.of(node["data_type"]),
                node.get("default_specifier", ""),
                self._expr(node.get("default_expression")),
                self._expr(node.get("ttl")),
            )
            for node in self._declared("columns")
        )

    @property
    def comment(self) -> str:
        return str(value_of(self._tree["comment"]["value"])) if "comment" in self._tree else ""

    @property
    def column_names(self) -> list[str]:
        return [node["name"] for node in self._declared("columns")]

    @property
    def order_by(self) -> tuple[Expr, ...]:
        return self._key("order_by") or self._key("primary_key")

    @property
    def partition_by(self) -> tuple[Expr, ...]:
        return self._key("partition_by")

    @property
    def ttl_rules(self) -> tuple[TtlRule, ...]:
        return tuple(
            TtlRule(
                self._parser.expr(rule["ttl_expr"]),
                self._expr(rule.get("where_expr")),
                rule["mode"] != "DELETE",
                tuple(map(self._parser.expr, rule.get("group_by_key", []))),
                tuple(
                    (each["column_name"], self._parser.expr(items(each)[0]))
                    for each in rule.get("group_by_assignments", [])
                ),
            )
            for rule in items(self._storage.get("ttl_table"))
            if rule["mode"] in ("DELETE", "GROUP_BY")
        )

    @cached_property
    def outline(self) -> Outline:
        return Outline.of(self._parser, self._tree)

    def select(self, columns: Columns) -> Select:
        return read_select(self._parser, self._declared_query, columns, self.column_names)

    @cached_property
    def query(self) -> Union:
        """A view's query, or the query that loads a dictionary from this warehouse. Otherwise empty."""
        if "select" in self._tree:
            return read_query(self._parser, self._declared_query)
        source = self._tree.get("dictionary", {}).get("source", {})
        pairs = {pair["first"].lower(): pair["second"] for pair in items(source.get("elements"))}
        if source.get("name", "").lower() != "clickhouse" or "host" in pairs:
            return ()
        if "query" in pairs:
            text = word_of(pairs["query"])
        elif "table" not in pairs:
            return ()
        else:
            table = Name(word_of(pairs["db"]), word_of(pairs["table"]))
            text = f"SELECT * FROM {table.sql} WHERE {word_of(pairs['where']) if 'where' in pairs else 1}"
        try:
            return self.parse(self._parser, f"CREATE VIEW v AS {text}", self.name.database).query
        except ParseError:
            return ()  # Loading the dictionary reports it.

    def select_sql(self, stand_ins: Mapping[Name, Name]) -> str:
        """Return a view's SELECT, with each object in `stand_ins` replaced by its stand-in."""
        query = self._copy()["select"]
        final_views.unguard(query, with_final=not stand_ins)
        redirect(query, self.name.database, lambda name: stand_ins.get(name, name))
        return self._parser.format(query)

    def select_over(self, source: Name, rows: str) -> str:
        """Return a view's SELECT over the query `rows`. If it reads `source` with FINAL, those must be current."""
        return self.select_sql({source: _INPUT}).replace(str(_INPUT), f"({rows})")

    @cached_property
    def words(self) -> frozenset[str]:
        """The identifiers in it, whole and in parts."""
        found = (node for node in walk(self._tree) if node["type"] == "Identifier")
        return frozenset(word for node in found for word in (node["name"], *name_parts(node)))

    @property
    def is_for_a_cluster(self) -> bool:
        return bool(self.cluster) or self.engine.lower().startswith(("replicated", "distributed"))

    @property
    def mentions_hidden(self) -> bool:
        """Whether the placeholder for a secret is anywhere in it. This asks nothing of the engine, as `sql` does."""
        return HIDDEN.encode() in pickle.dumps(self._tree)

    @property
    def lacks_login(self) -> bool:
        """Whether this is a dictionary that reads its own server, and names no user."""
        return logins.lacks_login(self._tree)

    @property
    def _storage(self) -> Node:
        storage: Node = self._tree.get("storage", {})
        return storage

    def _declared(self, group: str) -> list[Node]:
        return items(self._tree.get("columns_list", {}).get(group))

    def _key(self, clause: str) -> tuple[Expr, ...]:
        key = self._expr(self._storage.get(clause))
        return () if key is None else key.args if isinstance(key, Call) and key.name == "tuple" else (key,)

    def _expr(self, node: Node | None) -> Expr | None:
        return self._parser.expr(node) if node else None

    def _copy(self) -> Node:
        tree: Node = pickle.loads(pickle.dumps(self._tree))
        return tree

    @property
    def _declared_query(self) -> Node:
        query: Node = self._tree["select"]
        if self.kind is Kind.VIEW and final_views.is_guarded(query):
            final_views.unguard(query := self._copy()["select"])
        return query


def target_of(tree: Node) -> Node:
    targets: list[Node] = tree.get("targets", {}).get("targets", [{}])
    return targets[0]


def set_name(node: Node, name: Name, prefix: str = "") -> None:
    for key, part in zip(("database", "table"), name, strict=True):
        node[prefix + key] = part
    for key, part in zip(("database_ast", "table_ast"), name, strict=True):
        node[prefix + key] = {"type": "Identifier", "name": part}


def rename_all(tree: Node, rename: Rename, database: str = "") -> Node:
    """Rename in place, and return `tree`. Names without a database are in `database`, or else in the object's own."""
    if tree.get("table"):
        database = database or tree["database"]
        set_name(tree, rename(Name(tree["database"] or database, tree["table"])))
        target = target_of(tree)
        if target.get("table_name"):
            old = Name(target.get("table_database") or database, target["table_name"])
            target["table_database"], target["table_name"] = rename(old)
        _redirect_reads(tree, database, rename)
    return tree


def _redirect_reads(tree: Node, database: str, rename: Rename) -> None:
    redirect(tree, database, rename)
    if tree.get("as_table"):
        tree["as_database"], tree["as_table"] = rename(Name(tree.get("as_database") or database, tree["as_table"]))
