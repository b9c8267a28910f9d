"""`Statement`: a parsed statement, with methods that return edited copies."""

from collections.abc import Callable, Mapping, Sequence

from rollhouse.sql import final_views, logins
from rollhouse.sql.parsed import Kind, Parsed, rename_all, set_name, target_of
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.references import Rename, redirect
from rollhouse.sql.secrets import HIDDEN, restore_secrets
from rollhouse.sql.tree import Node, arguments, items, name_parts, walk

# Where an ALTER's additions go in a CREATE TABLE.
_ADDITIONS = {
    "ADD_PROJECTION": ("projection_decl", "projections"),
    "ADD_INDEX": ("index_decl", "indices"),
    "ADD_CONSTRAINT": ("constraint_decl", "constraints"),
}


class Statement(Parsed):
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
        return self._with(rename_all(self._copy(), rename))

    def named(self, name: Name) -> "Statement":
        tree = self._copy()
        set_name(tree, name)
        return self._with(tree)

    def retargeted(self, rename: Rename) -> "Statement":
        """Return an ALTER, DROP, TRUNCATE, RENAME or EXCHANGE with the tables that it acts on renamed."""
        tree = self._copy()
        sides = [(each, side) for each in tree.get("elements", []) for side in ("from_", "to_")]
        for node, prefix in sides or [(tree, "")]:
            set_name(node, rename(Name(node[f"{prefix}database"], node[f"{prefix}table"])), prefix)
        return self._with(tree)

    def or_replace(self) -> "Statement":
        """Return this CREATE with OR REPLACE, and without IF NOT EXISTS."""
        flags = ["replace_view"] if self.kind is Kind.PLAIN_VIEW else ["replace_table", "create_or_replace"]
        return self._with(self._tree | dict.fromkeys(flags, True) | {"if_not_exists": False})

    def view_copy(self, name: Name, destination: Name, stand_ins: Mapping[Name, Name]) -> "Statement":
        """Return this view under `name`, writing to `destination` and reading the `stand_ins`."""
        tree = self._copy()
        set_name(tree, name)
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
        if storage := target_of(table).get("inner_engine"):
            table["storage"] = storage
        table.pop("targets", None)
        if "columns_list" in table and not keeps_columns:
            del table["select"], feeder["columns_list"]
        table["is_create_empty"] = "select" in table
        set_name(feeder, view)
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

    def _fragment(self, text: str) -> Node:
        return self._parser.parse(f"CREATE TABLE t {text}")

    def _with(self, tree: Node) -> "Statement":
        return Statement(tree, self._parser)


def _set_destination(tree: Node, name: Name) -> None:
    target = {"kind": "To", "table_database": name.database, "table_name": name.table}
    tree["targets"] = {"type": "ViewTargets", "targets": [target]}
