"""A parsed statement, with typed access to what it declares and methods that return edited copies."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from rollhouse.sql import final_views, logins
from rollhouse.sql.alter import Outline
from rollhouse.sql.columns import Column, TtlRule
from rollhouse.sql.expr import Call, Expr
from rollhouse.sql.parser import ParseError, Parser
from rollhouse.sql.query import Union, read_query
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.references import Rename, redirect
from rollhouse.sql.secrets import HIDDEN, restore_secrets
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
# Where an ALTER's additions go in a CREATE TABLE.
_ADDITIONS = {
    "ADD_PROJECTION": ("projection_decl", "projections"),
    "ADD_INDEX": ("index_decl", "indices"),
    "ADD_CONSTRAINT": ("constraint_decl", "constraints"),
}


@dataclass(frozen=True)
class Statement:
    """An immutable statement. Two are equal if they differ only in layout and comments."""

    _tree: Node = field(repr=False)
    _parser: Parser = field(repr=False, compare=False)

    @classmethod
    def parse(cls, parser: Parser, text: str, database: str) -> "Statement":
        """Parse `text`, and qualify each name that has no database with `database`."""
        return cls(_rename(parser.parse(text), lambda name: name, database), parser)

    @classmethod
    def parse_all(cls, parser: Parser, texts: Sequence[tuple[str, str]]) -> Iterator["Statement | ParseError"]:
        """Parse many pairs of a text and its database at once. A mistake takes the place of its statement."""
        for tree, (_, database) in zip(parser.parse_all([text for text, _ in texts]), texts, strict=True):
            yield tree if isinstance(tree, ParseError) else cls(_rename(tree, lambda name: name, database), parser)

    @staticmethod
    def sql_of_all(parser: Parser, statements: Iterable["Statement"]) -> list[str]:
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
        if tree["type"] != "CreateQuery" or tree["attach"] or tree.get("temporary"):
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
        target = _target(self._tree)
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
        return bool(("select" in tree and not tree["is_create_empty"]) or tree["is_clone_as"])

    @property
    def engine(self) -> str:
        return str(self._storage.get("engine", {}).get("name", ""))

    @property
    def inner_engine(self) -> str:
        """The table engine of a view without TO."""
        return str(_target(self._tree).get("inner_engine", {}).get("engine", {}).get("name", ""))

    @property
    def engine_arguments(self) -> tuple[Expr, ...]:
        return tuple(map(self._parser.expr, arguments(self._storage.get("engine", {}))))

    @property
    def engine_words(self) -> list[str]:
        """The table engine's arguments, as text without quotes."""
        parts = arguments(self._storage.get("engine", {}))
        return [self._parser.format(part) if part["type"] == "Function" else word_of(part) for part in parts]

    @property
    def local_table(self) -> Name | None:
        """The table that a Distributed table reads and writes on each shard. None for any other engine."""
        if self.engine != "Distributed":
            return None
        _, database, table = self.engine_words[:3]
        return Name(self.name.database if database == "currentDatabase()" else database, table)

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
        return read_select(self._parser, self.as_declared()._tree["select"], columns, self.column_names)

    @cached_property
    def query(self) -> Union:
        """A view's query, or the query that loads a dictionary from this warehouse. Otherwise empty."""
        if "select" in self._tree:
            return read_query(self._parser, self.as_declared()._tree["select"])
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
            return Statement.parse(self._parser, f"CREATE VIEW v AS {text}", self.name.database).query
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

    def as_deployed(self, plain_view: Callable[[Name], "Statement | None"] = lambda _: None) -> "Statement":
        """Return this view in the form for the engine, if it reads its source with FINAL, also through plain views."""
        tree = self._copy()
        final_views.inline_source(
            self._parser, tree["select"], lambda n: v.select_sql({}) if (v := plain_view(n)) else None
        )
        final_views.guard(self._parser, tree["select"])
        return self._with(tree) if final_views.is_guarded(tree["select"]) else self

    def as_declared(self) -> "Statement":
        """Undo `as_deployed`, but for the plain views."""
        if self.kind is not Kind.VIEW or not final_views.is_guarded(self._tree["select"]):
            return self
        final_views.unguard((tree := self._copy())["select"])
        return self._with(tree)

    def renamed(self, rename: Rename) -> "Statement":
        """Return a copy with its name, its destination and every object that it reads passed through `rename`."""
        return self._with(_rename(self._copy(), rename))

    def named(self, name: Name) -> "Statement":
        tree = self._copy()
        _set_name(tree, name)
        return self._with(tree)

    def retargeted(self, rename: Rename) -> "Statement":
        """Return an ALTER, DROP, TRUNCATE, RENAME or EXCHANGE with the tables that it acts on renamed."""
        tree = self._copy()
        sides = [(each, side) for each in tree.get("elements", []) for side in ("from_", "to_")]
        for node, prefix in sides or [(tree, "")]:
            _set_name(node, rename(Name(node[f"{prefix}database"], node[f"{prefix}table"])), prefix)
        return self._with(tree)

    def or_replace(self) -> "Statement":
        """Return this CREATE with OR REPLACE, and without IF NOT EXISTS."""
        flags = ["replace_view"] if self.kind is Kind.PLAIN_VIEW else ["replace_table", "create_or_replace"]
        return self._with(self._tree | dict.fromkeys(flags, True) | {"if_not_exists": False})

    def view_copy(self, name: Name, destination: Name, stand_ins: Mapping[Name, Name]) -> "Statement":
        """Return this view under `name`, writing to `destination` and reading the `stand_ins`."""
        tree = self._copy()
        _set_name(tree, name)
        _set_destination(tree, destination)
        redirect(tree["select"], self.name.database, lambda name: stand_ins.get(name, name))
        return self._with(tree)

    def filtered(self, table: Name, condition: str) -> "Statement":
        """Return this view with `condition` added to each SELECT that reads `table`."""
        tree = self._copy()
        added = items(self._parser.parse(f"SELECT 1 WHERE 1 AND {condition}")["list_of_selects"])[0]["where"]
        for query in [node for node in walk(tree) if node["type"] == "SelectQuery" and node.get("tables")]:
            source = items(query["tables"])[0].get("table_expression", {}).get("database_and_table_name")
            if source and name_parts(source) == list(table):
                parts = [*filter(None, [query.get("where")]), arguments(added)[1]]
                query["where"] = (
                    added | {"arguments": added["arguments"] | {"children": parts}} if parts[1:] else parts[0]
                )
        return self._with(tree)

    def for_one_node(self) -> "Statement":
        """Return a plain CREATE in canonical spelling: no cluster, replication, POPULATE, IF NOT EXISTS or REPLACE."""
        tree = self._copy()
        tree.pop("cluster", None)
        tree.update(if_not_exists=False, replace_view=False, replace_table=False, create_or_replace=False)
        tree.update(is_populate=False)
        for node in walk(tree):
            kind = "type" if node["type"] == "DataType" else "function" if node["type"] == "Function" else ""
            kind = {"TABLE_ENGINE": "engine", "CODEC": ""}.get(node.get("kind", ""), kind)
            if kind:
                node["name"] = self._parser.spellings.get((kind, node["name"].lower()), node["name"])
            if kind == "engine" and node["name"].startswith(("Replicated", "Shared")):
                node["name"] = node["name"].removeprefix("Replicated").removeprefix("Shared")
                # The Keeper path and the replica's name come first, if they are given at all.
                if [part["type"] for part in arguments(node)[:2]] == ["Literal", "Literal"]:
                    del arguments(node)[:2]
                if not arguments(node):
                    node.pop("arguments", None)
        return self._with(tree)

    @property
    def is_for_a_cluster(self) -> bool:
        return bool(self.cluster) or self.engine.lower().startswith(("replicated", "distributed"))

    def on_cluster(self, cluster: str, *, replicated: bool = False) -> "Statement":
        """Return a copy with ON CLUSTER, and if `replicated`, with a Replicated table engine.

        The Keeper path has `{uuid}` in it, so that the table can be renamed and exchanged.
        """
        tree: Node = self._copy() | {"cluster": cluster}
        if replicated and self.engine.endswith("MergeTree"):
            path = "'/clickhouse/tables/{uuid}/{shard}', '{replica}'"
            engine = self._fragment(f"ENGINE = Replicated{self.engine}({path})")["storage"]["engine"]
            arguments(engine).extend(arguments(tree["storage"]["engine"]))
            tree["storage"]["engine"] = engine
        return self._with(tree)

    def waiting_for_all_replicas(self) -> "Statement":
        """Return a copy with `alter_sync = 2`, if it has that setting."""
        tree = self._copy()
        for change in tree.get("settings_ast", {}).get("changes", []):
            if change["name"] == "alter_sync":
                change["value"]["value"] = 2
        return self._with(tree)

    @property
    def mentions_hidden(self) -> bool:
        """Whether the placeholder for a secret is anywhere in it. This asks nothing of the engine, as `sql` does."""
        return HIDDEN.encode() in pickle.dumps(self._tree)

    @property
    def lacks_login(self) -> bool:
        """Whether this is a dictionary that reads its own server, and names no user."""
        return logins.lacks_login(self._tree)

    def with_login(self, login: logins.Login | None) -> "Statement":
        """Return this statement as it is sent to the server. The result is never stored or shown."""
        if not (login and self.lacks_login):
            return self
        logins.add_login(tree := self._copy(), login)
        return self._with(tree)

    def without_added_login(self) -> "Statement":
        """Undo `with_login`."""
        if not logins.has_added_login(self._tree):
            return self
        logins.remove_login(tree := self._copy())
        return self._with(tree)

    def without_table_aliases(self) -> "Statement":
        """Return a copy without aliases that only repeat a table's name. `renamed` leaves those behind."""
        tree = self._copy()
        for node in walk(tree):
            if node["type"] == "TableIdentifier" and node.get("alias") == name_parts(node)[-1]:
                del node["alias"]
        return self._with(tree)

    def with_engine(self, engine: str) -> "Statement":
        return self._with(self._tree | {"storage": self._fragment(f"ENGINE = {engine}")["storage"]})

    def with_secrets_of(self, declared: "Statement") -> "Statement":
        """Return a copy with the engine arguments and named passwords of `declared`. Other secrets stay hidden."""
        tree = self._parser.parse(restore_secrets(self.sql, declared.sql))
        if HIDDEN in "".join(self.engine_words):
            tree["storage"]["engine"] = declared._copy()["storage"]["engine"]
        return self._with(tree).renamed(lambda name: name)

    def as_view_without_to(self, feeder: "Statement") -> "Statement":
        """Join this table and the view that fills it into one view without TO. This undoes `split_off_table`."""
        tree = self._copy()
        target = {"kind": "To", "inner_engine": tree.pop("storage")}
        tree.update(is_materialized_view=True, select=feeder._copy()["select"])
        return self._with(tree | {"targets": {"type": "ViewTargets", "targets": [target]}})

    def populating(self) -> "Statement":
        return self._with(self._tree | {"is_populate": True})

    def without_first_refresh(self) -> "Statement":
        return self._with(self._tree | {"is_create_empty": True}) if self.kind is Kind.REFRESHABLE else self

    def with_settings(self, settings: Mapping[str, object]) -> "Statement":
        tree = self._copy()
        kept = {name: value for name, value in self.settings.items() if name not in settings}
        text = ", ".join(f"{name} = {literal(value)}" for name, value in {**kept, **settings}.items())
        tree["storage"]["settings"] = self._fragment(f"ENGINE = x SETTINGS {text}")["storage"]["settings"]
        return self._with(tree)

    def as_null_table(self, extra_columns: Sequence[str] = ()) -> "Statement":
        tree = self._copy()
        fragment = self._fragment(f"({', '.join(extra_columns) or 'x UInt8'}) ENGINE = Null")
        tree["storage"] = fragment["storage"]
        if declared := items(tree.get("columns_list", {}).get("columns")):
            extra = items(fragment["columns_list"]["columns"])[: len(extra_columns)]
            declared += [node for node in extra if node["name"] not in self.column_names]
            tree["columns_list"] = {key: tree["columns_list"][key] for key in ("type", "columns")}
            for column in declared:
                column.pop("ttl", None)
        return self._with(tree)

    def split_off_table(self, view: Name, *, keeps_columns: bool = False) -> tuple["Statement", "Statement"]:
        """Split a view without TO into a table of the same name and a view, called `view`, that fills it."""
        table, feeder = self._copy(), self._copy()
        table.pop("sql_security", None)
        table["is_materialized_view"] = False
        if storage := _target(table).get("inner_engine"):
            table["storage"] = storage
        table.pop("targets", None)
        if "columns_list" in table and not keeps_columns:
            del table["select"], feeder["columns_list"]
        table["is_create_empty"] = "select" in table
        _set_name(feeder, view)
        _set_destination(feeder, self.name)
        return self._with(table), self._with(feeder)

    def with_additions(self, alter: "Statement") -> "Statement | None":
        """Return this table with the indexes, projections and constraints of `alter`, or None if it does more."""
        tree = self._copy()
        for command in items(alter._tree["command_list"]):
            if command["command_type"] in _ADDITIONS and "columns_list" in tree:
                field_name, group = _ADDITIONS[command["command_type"]]
                added = [*items(tree["columns_list"].get(group)), command[field_name]]
                tree["columns_list"][group] = {"type": "ExpressionList", "children": added}
            elif command["command_type"] not in ("MATERIALIZE_PROJECTION", "MATERIALIZE_INDEX"):
                return None
        return self._with(tree)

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

    def _fragment(self, text: str) -> Node:
        return self._parser.parse(f"CREATE TABLE t {text}")

    def _copy(self) -> Node:
        tree: Node = pickle.loads(pickle.dumps(self._tree))
        return tree

    def _with(self, tree: Node) -> "Statement":
        return Statement(tree, self._parser)


def _target(tree: Node) -> Node:
    targets: list[Node] = tree.get("targets", {}).get("targets", [{}])
    return targets[0]


def _set_name(node: Node, name: Name, prefix: str = "") -> None:
    for key, part in zip(("database", "table"), name, strict=True):
        node[prefix + key] = part
    for key, part in zip(("database_ast", "table_ast"), name, strict=True):
        node[prefix + key] = {"type": "Identifier", "name": part}


def _set_destination(tree: Node, name: Name) -> None:
    target = {"kind": "To", "table_database": name.database, "table_name": name.table}
    tree["targets"] = {"type": "ViewTargets", "targets": [target]}


def _rename(tree: Node, rename: Rename, database: str = "") -> Node:
    """Rename in place, and return `tree`. Names without a database are in `database`, or else in the object's own."""
    if tree.get("table"):
        database = database or tree["database"]
        _set_name(tree, rename(Name(tree["database"] or database, tree["table"])))
        target = _target(tree)
        if target.get("table_name"):
            old = Name(target.get("table_database") or database, target["table_name"])
            target["table_database"], target["table_name"] = rename(old)
        _redirect_reads(tree, database, rename)
    return tree


def _redirect_reads(tree: Node, database: str, rename: Rename) -> None:
    redirect(tree, database, rename)
    if tree.get("as_table"):
        tree["as_database"], tree["as_table"] = rename(Name(tree.get("as_database") or database, tree["as_table"]))
