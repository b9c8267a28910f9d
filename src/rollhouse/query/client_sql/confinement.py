"""Keeping a client's SELECT to the objects of the catalog. Where the engine could read a name in two ways, the tree is
rewritten so that only the harmless way is left."""

import json
from collections.abc import Callable, Mapping

from rollhouse.errors import EngineError
from rollhouse.model.pipeline import OWN_PREFIX
from rollhouse.query.client_sql import settings
from rollhouse.query.client_sql.catalog import Catalog, unknown_table
from rollhouse.query.client_sql.trees import Trees
from rollhouse.sql.allowlist import Allowlist, refusal
from rollhouse.sql.expr import LOOKUP
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.references import MEMBERSHIP, may_qualify
from rollhouse.sql.tree import Node, arguments, items, name_parts, string_node, value_of, walk, word_of

DISPLAY_NAME = "rollhouse"
_WITH_PREFIX = f"{OWN_PREFIX}with_"
"""No object has it, so the engine finds no table where the name of a WITH clause is out of scope."""
_GENERATORS = ("numbers", "numbers_mt", "zeros", "generate_series", "generateseries", "sqlstandardvalues")
FILTERS = "additional_table_filters"
_PLAIN_COLUMNS = {"ExpressionList", "ColumnDeclaration", "DataType", "TupleDataType", "EnumDataType", "Literal"}


class Confinement:
    """The work on one statement."""

    def __init__(
        self,
        trees: Trees,
        allowlist: Allowlist,
        catalog: Catalog,
        database: str,
        parameters: Mapping[str, str],
        limits: Mapping[str, object],
    ) -> None:
        self._trees, self._allowlist, self._catalog = trees, allowlist, catalog
        self._database, self._parameters, self._limits = database, parameters, limits
        self.is_rewritten = False
        self.tables: list[Name] = []
        """Each use of a table, with that of a table function as one without a database."""
        self.functions: set[str] = set()

    def confine(self, tree: Node) -> None:
        """Check `tree` and rewrite it in place, or raise EngineError."""
        self.is_rewritten |= fill_identifiers(tree, self._parameters)
        special: dict[str, Callable[[Node], None]] = {"getSetting": self._get_setting, "displayName": self._name_server}
        self._allowlist.check_query(tree, special.keys())
        nodes = list(walk(tree))
        of_tables = [node["table_function"] for node in nodes if "table_function" in node]
        withs = self._rename_withs(nodes)
        for node in nodes:
            if "database_and_table_name" in node:
                self._table(node, withs, nodes)
            elif node["type"] == "Function" and any(node is each for each in of_tables):
                self._table_function(node)
            elif node["type"] == "Function":
                self.functions.add(name := node["name"])
                if MEMBERSHIP.fullmatch(name):
                    self._membership(arguments(node), withs, nodes)
                elif LOOKUP.fullmatch(name):
                    self._lookup(node)
                elif name in special:
                    special[name](node)
            for key in [key for key, part in node.items() if isinstance(part, dict) and part.get("type") == "SetQuery"]:
                self._settings(node, key)

    def _rename_withs(self, nodes: list[Node]) -> set[str]:
        """One that is named like an object of the project stays, for both meanings of that name are allowed."""
        if any(node.get("alias", "").startswith(_WITH_PREFIX) for node in nodes):
            raise refusal(f"an alias that starts with {_WITH_PREFIX}")
        names = set()
        for node in nodes:
            if node["type"] == "WithElement" and Name(self._database, node["name"]) not in self._catalog.objects:
                names.add(node["name"])
                node["name"], self.is_rewritten = _WITH_PREFIX + node["name"], True
        return names

    def _table(self, expression: Node, withs: set[str], nodes: list[Node]) -> None:
        node = expression["database_and_table_name"]
        parts = name_parts(node)
        if len(parts) == 1 and parts[0] in withs:
            node["name"] = _WITH_PREFIX + parts[0]
            node.pop("name_parts", None)
            if all(each.get("alias") != parts[0] for each in nodes) or may_qualify(parts[0], nodes):
                node.setdefault("alias", parts[0])
            return
        self.tables.append(name := name_of(node, self._database))
        if query := self._catalog.stand_in(name):
            del expression["database_and_table_name"]
            alias = node.get("alias", name.table)
            expression["subquery"] = {"type": "Subquery", "children": [self._trees.parse(query)], "alias": alias}
            self.is_rewritten = True
            for column in (each for each in nodes if each["type"] == "Identifier"):
                if len(parts := name_parts(column)) > 2 and tuple(parts[:2]) == name:
                    column.update(name=".".join(parts[1:]), name_parts=parts[1:])

    def _table_function(self, call: Node) -> None:
        name, args = call["name"], arguments(call)
        self.tables.append(Name("", name))
        view = self._catalog.objects.get(Name.parse(name, self._database))
        if view and not self._allowlist.is_table_function(name):
            if any(part.get("param_type") == "Identifier" for part in walk(self._trees.parse(view.sql))):
                raise refusal("a view with a parameter of the type Identifier")
        elif name == "dictionary":
            self._lookup(call)
        elif name.lower() == "values" and args:
            self._check_structure(args[0])
        elif name.lower() not in _GENERATORS and not (name == "view" and args and "list_of_selects" in args[0]):
            raise refusal(f"the table function {name[:100]}")

    def _check_structure(self, first: Node) -> None:
        """The first argument of `values` may be text that declares columns, and a column may have an expression."""
        if first["type"] == "Literal" and isinstance(text := value_of(first["value"]), str):
            columns = self._trees.parse(f"CREATE TABLE t ({text}\n) ENGINE = Null")["columns_list"]
            if all(node["type"] in _PLAIN_COLUMNS for node in walk(columns) if node is not columns):
                return
        elif first["type"] == "Literal" or (first["type"], first.get("name")) == ("Function", "tuple"):
            return
        raise refusal("`values` with more than names and types in its structure")

    def _membership(self, args: list[Node], withs: set[str], nodes: list[Node]) -> None:
        """A name after IN is a table, unless it is an alias or a column. Inside a call it cannot be a table."""
        if len(args) < 2 or args[1]["type"] != "Identifier":
            return
        node, parts = args[1], name_parts(args[1])
        is_alias = not _aliases(nodes).isdisjoint([parts[0], node["name"]])  # It may stand for any other table.
        if len(parts) == 1 and parts[0] in withs:
            if parts[0] in self._value_names(nodes):
                raise EngineError(f"{parts[0][:100]} names both a value and a WITH; rename one", "AMBIGUOUS_IDENTIFIER")
            node["name"] = _WITH_PREFIX + parts[0]
            node.pop("name_parts", None)
        elif not is_alias and len(parts) <= 2 and (name := name_of(node, self._database)) in self._catalog.objects:
            self.tables.append(name)
        else:
            again = {key: value for key, value in node.items() if key != "alias"}
            args[1], self.is_rewritten = _call("CAST", node, _call("toTypeName", again)), True

    def _value_names(self, nodes: list[Node]) -> set[str]:
        """Return the aliases of expressions, and the columns of the project's tables that the query reads."""
        tables = (name_of(node, self._database) for node in nodes if node["type"] == "TableIdentifier")
        return {
            *_aliases(nodes),
            *(name for each in filter(None, map(self._catalog.objects.get, tables)) for name in each.column_names),
        }

    def _lookup(self, call: Node) -> None:
        args = arguments(call)
        if not args or args[0]["type"] not in ("Literal", "Identifier"):
            raise refusal(f"{call['name']} without a plain name as its first argument")
        self.tables.append(name := Name.parse(word_of(args[0]).replace("`", ""), self._database))
        if name not in self._catalog.objects:
            raise unknown_table(name)
        if args[0]["type"] == "Identifier" or "`" in word_of(args[0]):  # It could be an alias for another name.
            args[0] = string_node(".".join(part if part.isidentifier() else quote(part) for part in name))
            self.is_rewritten = True

    def _get_setting(self, call: Node) -> None:
        if not all(each["type"] == "Literal" and settings.is_accepted(word_of(each)) for each in arguments(call)):
            raise refusal("reading that setting")

    def _name_server(self, call: Node) -> None:
        """The engine would give the machine's name."""
        alias = call.get("alias", "displayName()")
        call.clear()
        call.update(string_node(DISPLAY_NAME), alias=alias)
        self.is_rewritten = True

    def _settings(self, owner: Node, key: str) -> None:
        clause = owner[key]
        if clause.keys() - {"type", "changes"}:
            raise refusal("a SETTINGS clause with DEFAULT or a parameter")
        kept = []
        for change in clause.get("changes", []):
            if change["name"] == FILTERS and change["value"]["field_type"] == "Map":
                for table, condition in (each["value"] for each in change["value"]["value"]):
                    condition["value"] = self._filter(table["value"], condition["value"])
                kept.append(change)
            elif settings.for_query({change["name"]: value_of(change["value"])}, self._limits):
                kept.append(change)
            else:
                self.is_rewritten = True
        clause["changes"] = kept
        if not kept:
            del owner[key]

    def _filter(self, table: str, condition: str) -> str:
        """Check a condition that a setting adds to a table, as Grafana's ad hoc filters do. Return what to run."""
        if (name := Name.parse(table, self._database)) not in self._catalog.objects:
            raise unknown_table(name)
        tree = self._trees.parse(f"SELECT {condition}")
        self.confine(tree)
        self.is_rewritten = True
        return self._trees.print(tree).removeprefix("SELECT ")  # The engine takes no more than one expression.


def name_of(node: Node, database: str) -> Name:
    parts = name_parts(node)
    if len(parts) > 2:
        raise unknown_table(Name(parts[0], ".".join(parts[1:])))
    return Name(*[database, *parts][-2:])


def fill_identifiers(tree: Node, parameters: Mapping[str, str]) -> bool:
    """Put in the value of each `{name:Identifier}`, and tell whether there was one."""

    def value(parameter: Node) -> str:
        if not (found := parameters.get(parameter["name"])):
            raise EngineError(f"the parameter {json.dumps(parameter['name'])} is not set", "UNKNOWN_QUERY_PARAMETER")
        return found

    is_filled = False
    for node in list(walk(tree)):
        if alias := node.pop("parametrised_alias", None):
            node["alias"], is_filled = value(alias), True
        if node["type"] in ("Identifier", "TableIdentifier") and items(node):
            given = map(value, node.pop("children"))
            parts, is_filled = [part or next(given) for part in name_parts(node)], True
            node.update(name=".".join(parts), name_parts=parts)
    return is_filled


def _aliases(nodes: list[Node]) -> set[str]:
    return {node["alias"] for node in nodes if "alias" in node and node["type"] != "TableIdentifier"}


def _call(name: str, *args: Node) -> Node:
    return {"type": "Function", "name": name, "arguments": {"type": "ExpressionList", "children": list(args)}}
