"""What ALTER and `AS other_table` make of a CREATE statement, as edits of its syntax tree.

The engine is not asked, since a history may pass through states that only older servers accept. It tries the last one.
"""

from collections.abc import Mapping
from copy import deepcopy

from rollhouse.sql.parsed import target_of
from rollhouse.sql.tree import Node, arguments, items, name_parts, walk

_LISTS = {"COLUMN": "columns", "INDEX": "indices", "PROJECTION": "projections", "CONSTRAINT": "constraints"}
_DEFAULT = ("default_specifier", "default_expression")
_KEYS = ("partition_by", "primary_key", "order_by", "sample_by")


def alter(tree: Node, command: Node, session: Mapping[str, object]) -> None:
    """Carry out one command of an ALTER, in place. Raises ValueError where ClickHouse would refuse it."""
    verb, _, what = command["command_type"].partition("_")
    if (verb, what) == ("COMMENT", "COLUMN") and not _is_table(tree):
        return
    if what in _LISTS:
        if "columns_list" not in tree or not _is_table(tree):
            raise ValueError(f"{tree['table']} has no list of columns that ALTER can change")
        if what == "COLUMN":
            _alter_column(tree, verb, deepcopy(command), session)
        else:
            _alter_list(_list(tree, what), verb, what.lower(), command)
        return
    match verb, what:
        case "MODIFY", "QUERY" if tree["is_materialized_view"]:
            tree["select"] = command["select"]
            if target_of(tree).get("table_name"):
                tree.pop("columns_list", None)
        case "MODIFY", "REFRESH" if "refresh_strategy" in tree:
            tree["refresh_strategy"] = command["refresh"] | {"append": tree["refresh_strategy"].get("append", False)}
        case "MODIFY", "SQL_SECURITY" | "COMMENT":
            tree[what.lower()] = command[what.lower()]
        case _, "STATISTICS":
            pass  # They only guide the optimiser.
        case _ if not _is_table(tree):
            raise ValueError(f"{tree['table']} is not of a kind that has {verb} {what.replace('_', ' ')}")
        case _:
            _alter_storage(storage_of(tree), verb, what, command)


def adopt_session(tree: Node, session: Mapping[str, object]) -> None:
    """Write into a CREATE TABLE what earlier SET statements mean for it."""
    for column in items(tree.get("columns_list", {}).get("columns")):
        _adopt_nullability(column, session)
    if not ("as_table" in tree or "as_table_function" in tree or tree.get("storage", {}).get("engine")):
        engine = {"type": "Function", "name": session.get("default_table_engine", "MergeTree")}
        storage_of(tree)["engine"] = engine | {"no_empty_args": True, "kind": "TABLE_ENGINE"}
    if not _flattens(session) and any(map(_is_nested, items(tree.get("columns_list", {}).get("columns")))):
        _keep_nested(tree)


def copy_structure(tree: Node, other: Node) -> None:
    """Write out what `CREATE TABLE ... AS other` takes from `other`, which lists its columns."""
    own, theirs = tree.get("storage", {}), deepcopy(storage_of(dict(other)))
    if "engine" in own:
        is_alike = all(map(_has_parts, (own, theirs)))
        theirs = {key: theirs[key] for key in _KEYS if key in theirs and is_alike}
        if _keeps_nested(other):
            _keep_nested(tree)
    tree["storage"] = theirs | own
    tree["columns_list"] = declared = deepcopy(other["columns_list"])
    if not _has_parts(tree["storage"]):
        for key in ("indices", "projections"):
            declared.pop(key, None)
        for column in items(declared["columns"]):
            column.pop("ttl", None)
    if "comment" in other:
        tree.setdefault("comment", other["comment"])
    for key in ("as_table", "as_database"):
        tree.pop(key, None)


def storage_of(tree: Node) -> Node:
    """Return the ENGINE clause with its keys. That of a view without TO is its hidden table's."""
    holder, key = (target_of(tree), "inner_engine") if tree["is_materialized_view"] else (tree, "storage")
    storage: Node = holder.setdefault(key, {"type": "Storage"})
    return storage


def _is_table(tree: Node) -> bool:
    return not (tree["is_ordinary_view"] or tree["is_dictionary"] or target_of(tree).get("table_name"))


def _has_parts(storage: Node) -> bool:
    return bool(storage.get("engine", {}).get("name", "").lower().endswith("mergetree"))


def _alter_storage(storage: Node, verb: str, what: str, command: Node) -> None:
    clause = {"TTL": "ttl_table", "SAMPLE_BY": "sample_by", "ORDER_BY": "order_by"}.get(what)
    if what == "SETTING":
        _alter_settings(storage, command)
    elif clause and verb == "MODIFY":
        if what == "ORDER_BY" and "order_by" in storage:
            storage.setdefault("primary_key", storage["order_by"])
        storage[clause] = command[what.lower()]
    elif clause and verb == "REMOVE":
        storage.pop(clause, None)
    else:
        raise ValueError(f"{verb} {what.replace('_', ' ')} cannot be used on this table in a schema file")


def _alter_settings(holder: Node, command: Node) -> None:
    changes = {each["name"]: each for each in holder.pop("settings", {}).get("changes", [])}
    changes |= {each["name"]: each for each in command.get("settings_changes", {}).get("changes", [])}
    for each in items(command.get("settings_resets")):
        changes.pop(each["name"], None)
    if changes:
        holder["settings"] = {"type": "SetQuery", "is_standalone": False, "changes": [*changes.values()]}


def _list(tree: Node, what: str) -> list[Node]:
    node = tree["columns_list"].setdefault(_LISTS[what], {"type": "ExpressionList"})
    children: list[Node] = node.setdefault("children", [])
    return children


def _alter_list(declared: list[Node], verb: str, word: str, command: Node) -> None:
    """ADD, MODIFY or DROP an index, a projection or a constraint."""
    name = command[word]["name"] if verb == "DROP" else command[f"{word}_decl"]["name"]
    if verb == "ADD":
        if _is_new(declared, word, name, command):
            _insert(declared, [command[f"{word}_decl"]], word, command)
    elif found := _find(declared, word, name, command):
        position = declared.index(found[0])
        declared[position : position + 1] = [] if verb == "DROP" else [command[f"{word}_decl"]]


def _alter_column(tree: Node, verb: str, command: Node, session: Mapping[str, object]) -> None:
    columns, new = _list(tree, "COLUMN"), command.get("col_decl", {})
    if not _keeps_nested(tree):
        columns[:] = [part for column in columns for part in _flattened(column)]
    _adopt_nullability(new, session)
    if verb == "ADD":
        if _is_new(columns, "column", new["name"], command):
            if _is_nested(new) and not _flattens(session):
                _keep_nested(tree)
            _insert(columns, _flattened(new) if _flattens(session) else [new], "column", command)
        return
    name = (new or command["column"])["name"]
    for column in _find(columns, "column", name, command):
        if verb == "DROP":
            columns.remove(column)
        elif verb == "COMMENT":
            column["comment"] = command["comment"]
        elif verb == "RENAME":
            _rename_column(tree, column, command["rename_to"]["name"])
        else:
            _modify_column(column, command)
            if command.get("first") or "column" in command:
                columns.remove(column)
                _insert(columns, [column], "column", command)


def _modify_column(column: Node, command: Node) -> None:
    new, removed = command["col_decl"], command.get("remove_property", "").lower()
    if removed:
        is_default = removed == column.get("default_specifier", "").lower()
        if not is_default and removed not in column:
            raise ValueError(f"the column {column['name']} has no {removed.upper()} to remove")
        for key in _DEFAULT if is_default else (removed,):
            del column[key]
    elif "add_enum_values" in command:
        enums = [node for node in walk(column["data_type"]) if node.get("name", "").lower().startswith("enum")]
        if not (enums and arguments(enums[0])):
            raise ValueError("write the whole new Enum type in MODIFY COLUMN")
        arguments(enums[0]).extend(items(command["add_enum_values"]))
    else:
        if "data_type" in new:
            column.pop("null_modifier", None)
        if "default_expression" in new:
            column["ephemeral_default"] = new["ephemeral_default"]
        changed = new.pop("settings", None)
        column.update({key: value for key, value in new.items() if value is not False or key == "null_modifier"})
        _alter_settings(column, {"settings_changes": changed} if changed else command)


def _rename_column(tree: Node, column: Node, new: str) -> None:
    old = column["name"]
    if any(each["name"] == new for each in _list(tree, "COLUMN")):
        raise ValueError(f"the column {new} exists already")
    column["name"] = new
    nodes = list(walk([tree["columns_list"], storage_of(tree)]))
    lambdas = (node for node in nodes if node["type"] == "Function" and node["name"] == "lambda")
    hiding = (each for each in lambdas if any(part.get("name") == old for part in walk(arguments(each)[0])))
    hidden = {id(part) for each in hiding for part in walk(each)}
    for node in (each for each in nodes if id(each) not in hidden):
        if node["type"] == "Identifier" and old in (node["name"], name_parts(node)[0]):
            rest = name_parts(node)[1:] if node["name"] != old else []
            node.pop("name_parts", None)
            node.update({"name": ".".join([new, *rest])} | ({"name_parts": [new, *rest]} if rest else {}))
        elif node.get("column_name") == old:
            node["column_name"] = new


def _named(declared: list[Node], word: str, name: str) -> list[Node]:
    """The name of a Nested column means all of its parts."""
    exact = [each for each in declared if each["name"] == name]
    return exact or [each for each in declared if word == "column" and each["name"].startswith(f"{name}.")]


def _find(declared: list[Node], word: str, name: str, command: Node) -> list[Node]:
    if command.get("if_exists"):
        return [each for each in declared if each["name"] == name]
    if not (found := _named(declared, word, name)):
        raise ValueError(f"there is no {word} {name} at this point")
    return found


def _is_new(declared: list[Node], word: str, name: str, command: Node) -> bool:
    exists = bool(_named(declared, word, name))
    if exists and not command.get("if_not_exists"):
        raise ValueError(f"the {word} {name} exists already")
    return not exists


def _insert(declared: list[Node], new: list[Node], word: str, command: Node) -> None:
    position = 0 if command.get("first") else len(declared)
    if word in command:
        position = declared.index(_find(declared, word, command[word]["name"], {})[-1]) + 1
    declared[position:position] = new


def _adopt_nullability(column: Node, session: Mapping[str, object]) -> None:
    type = column.get("data_type", {}).get("name", "Nullable")
    if session.get("data_type_default_nullable") in (1, "1", "true") and type.lower() != "nullable":
        column.setdefault("null_modifier", True)


def _flattens(session: Mapping[str, object]) -> bool:
    return session.get("flatten_nested") not in (0, "0", "false")


def _is_nested(column: Node) -> bool:
    return bool(column.get("data_type", {}).get("name", "").lower() == "nested")


def _flattened(column: Node) -> list[Node]:
    if not _is_nested(column):
        return [column]

    def array(of: Node) -> Node:
        return {"type": "DataType", "name": "Array", "arguments": {"type": "ExpressionList", "children": [of]}}

    parts = (part for part in arguments(column["data_type"]) if "name_type" in part)
    return [column | {"name": f"{column['name']}.{p['name']}", "data_type": array(p["name_type"])} for p in parts]


def _keeps_nested(tree: Node) -> bool:
    changes = storage_of(dict(tree)).get("settings", {}).get("changes", [])
    return not _flattens({each["name"]: each["value"].get("value") for each in changes})


def _keep_nested(tree: Node) -> None:
    setting = {"name": "flatten_nested", "value": {"field_type": "UInt64", "value": 0}}
    _alter_settings(storage_of(tree), {"settings_changes": {"changes": [setting]}})
