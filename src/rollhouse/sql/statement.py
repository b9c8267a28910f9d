"""`Statement`: a parsed statement, with methods that return edited copies."""

from collections.abc import Callable, Mapping, Sequence

from rollhouse.sql import altering, final_views, functions, logins, remote
from rollhouse.sql.parsed import Kind, Parsed, rename_all, set_name, target_of
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.references import Rename, may_qualify, redirect, resolve_merges
from rollhouse.sql.secrets import HIDDEN, restore_secrets
from rollhouse.sql.tree import Node, arguments, items, name_parts, value_of, walk

_EMPTY_DICTIONARY = "CREATE DICTIONARY d (k UInt8) PRIMARY KEY k SOURCE(NULL()) LAYOUT(FLAT()) LIFETIME(0)"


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
        """Return a copy without aliases that repeat a table's name, or that nothing uses. `renamed` leaves those."""
        nodes = list(walk(tree := self._copy()))
        for node in (each for each in nodes if each["type"] == "TableIdentifier" and "alias" in each):
            if node["alias"] == name_parts(node)[-1] or not may_qualify(node["alias"], nodes):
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

    def without_defaults(self, settings: Mapping[str, object], definer: str) -> "Statement":
        """Return a copy without what an engine adds by itself: these table `settings`, and this `definer`."""
        tree = self._copy()
        storage = tree.get("storage") or target_of(tree).get("inner_engine") or {}
        if changes := storage.get("settings", {}).get("changes"):
            changes[:] = [each for each in changes if (each["name"], value_of(each["value"])) not in settings.items()]
            if not changes:
                del storage["settings"]
        if remote.has_definer(tree, definer):
            del tree["sql_security"]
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

    def without_rows(self) -> "Statement":
        """Return a copy that creates an empty table, if this one also fills it."""
        if not self.inserts_rows:
            return self
        return self._with(self._tree | {"is_create_empty": "select" in self._tree, "is_clone_as": False})

    def in_session(self, session: Mapping[str, object]) -> "Statement":
        """Return this table as it is created after SET statements."""
        if not session or self.kind is not Kind.TABLE:
            return self
        altering.adopt_session(tree := self._copy(), session)
        return self._with(tree)

    def altered(self, command: Node, session: Mapping[str, object]) -> "Statement":
        """Return the object after one command of an ALTER. Raises ValueError if it cannot have the command."""
        altering.alter(tree := self._copy(), command, session)
        return self._with(tree)

    def shaped_as(self, other: "Statement") -> "Statement":
        """Return this table with all that it takes from `other`, a table that lists its columns, written out."""
        altering.copy_structure(tree := self._copy(), other._tree)
        return self._with(tree)

    def with_columns_of(self, made: "Statement") -> "Statement":
        """Return a copy that lists the columns of `made`. A table then no longer depends on where they came from."""
        columns = {"type": "Columns definition", "columns": made._copy()["columns_list"]["columns"]}
        tree = self._copy()
        tree["columns_list"] = tree.get("columns_list", {}) | columns
        if self.kind is Kind.TABLE:
            tree = {key: value for key, value in tree.items() if key not in ("select", "as_table", "as_database")}
            tree["is_create_empty"] = False
        return self._with(tree)

    def with_types_of(self, made: "Statement") -> "Statement":
        """Return a copy in which each column that names no type has the one that it has in `made`."""
        types = {node["name"]: node["data_type"] for node in made._declared("columns")}
        for node in items((tree := self._copy())["columns_list"]["columns"]):
            node.update({"data_type": types[node["name"]]} if "data_type" not in node else {})
        return self._with(tree)

    def without_column_list(self) -> "Statement":
        """Return a view with TO without its list of columns. ClickHouse goes by those of the destination."""
        if self.kind is not Kind.VIEW or not self.destination:
            return self
        return self._with({key: value for key, value in self._tree.items() if key != "columns_list"})

    def with_merges_resolved(self, tables: Sequence[Name], database: str) -> "Statement":
        """Return a copy that reads, in the place of each `merge()`, the first of `tables` that it matches."""
        resolve_merges(tree := self._copy(), tables, database)
        return self._with(tree)

    def as_plain_view(self) -> "Statement":
        """Return a view with the columns of this materialized one."""
        tree = {key: value for key, value in self._tree.items() if key not in ("targets", "refresh_strategy")}
        return self._with(tree | {"is_materialized_view": False, "is_ordinary_view": True, "is_create_empty": False})

    def as_copy_of(self, table: Name) -> "Statement":
        return self._with(self._tree | {"as_database": table.database, "as_table": table.table})

    def inlining(self, called: Mapping[str, functions.Function], database: str) -> "Statement":
        """Return a copy with the bodies of the functions in the place of their calls."""
        return self._with(tree) if called and functions.inline(tree := self._copy(), called, database) else self

    def unconfigured(self) -> "Statement":
        """Return a copy without the disks and the users that only a server's configuration can give."""
        remote.remove_tiers(tree := self._copy())
        remote.remove_definer(tree)
        return self._with(tree)

    @property
    def remote_function(self) -> str | None:
        return remote.remote_function(self._tree)

    def without_remote_source(self) -> "Statement":
        """Return a dictionary that loads nothing, if this one loads from anywhere but a named table of its server."""
        if not remote.has_remote_source(self._tree):
            return self
        return self.with_source_of(self.parse(self._parser, _EMPTY_DICTIONARY, "default"))

    def with_source_of(self, other: "Statement") -> "Statement":
        return self._with(
            self._tree | {"dictionary": self._tree["dictionary"] | {"source": other._tree["dictionary"]["source"]}}
        )

    def in_memory(self) -> "Statement":
        """Return a Memory table in the place of one that shows another system's rows."""
        virtual = [
            f"{each} MATERIALIZED defaultValueOfTypeName('{each.split()[1]}')" for each in remote.VIRTUAL_COLUMNS
        ]
        tree = self.as_null_table(virtual).with_engine("Memory")._tree
        return self._with({key: value for key, value in tree.items() if key != "as_table_function"})

    def _fragment(self, text: str) -> Node:
        return self._parser.parse(f"CREATE TABLE t {text}")

    def _with(self, tree: Node) -> "Statement":
        return Statement(tree, self._parser)


def _set_destination(tree: Node, name: Name) -> None:
    target = {"kind": "To", "table_database": name.database, "table_name": name.table}
    tree["targets"] = {"type": "ViewTargets", "targets": [target]}
