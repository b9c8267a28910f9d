"""Rewrite the expressions of a SELECT from one table so that each name in them is a column of that table."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import Name
from rollhouse.sql.tree import Node, arguments, items, name_parts, string_node, walk

_MOST_NODES = 20_000


class NotInlinableError(Exception):
    """The message says why."""


class Inliner:
    """Puts in aliases and parameters, and takes off qualifiers. An alias hides a column, except in its own value."""

    def __init__(
        self,
        parser: Parser,
        select: Node,
        table: Name,
        columns: Collection[str],
        inherited: list[Node],
        parameters: Mapping[str, str],
    ) -> None:
        self._parser, self._columns, self._parameters = parser, columns, parameters
        own = [node for node in walk(select | {"tables": None}, into_subqueries=False) if "alias" in node]
        self._inherited = {node["alias"]: node for node in inherited if "alias" in node}
        self._aliases = {node["alias"]: node for node in own}
        if any(self._aliases[node["alias"]] != node for node in own):
            raise NotInlinableError("it gives one alias to two expressions")
        alias = items(select["tables"])[0]["table_expression"]["database_and_table_name"].get("alias")
        self._qualifiers = [[], *([[alias]] if alias else []), [table.table], [*table]]
        self._nodes = 0

    def inlined(self, tree: Any, inside: tuple[str, ...] = (), bound: frozenset[str] = frozenset()) -> Any:
        """Return a copy without aliases. `inside` are the aliases being put in, and `bound` the lambdas' arguments."""
        if isinstance(tree, list):
            return [self.inlined(each, inside, bound) for each in tree]
        if not isinstance(tree, dict) or "type" not in tree:
            return tree
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            raise NotInlinableError(f"its expressions have more than {_MOST_NODES:,} parts")
        inside += (tree["alias"],) if "alias" in tree else ()
        node = {key: value for key, value in tree.items() if key != "alias"}
        match node["type"]:
            case "Subquery":
                return node
            case "Identifier":
                return node if node["name"] in bound else self._named(node, inside)
            case "QueryParameter":
                return self._parameter(node["name"], node["param_type"])
            case "Function":
                node["name"] = self._parser.spellings.get(("function", node["name"].lower()), node["name"])
                if node["name"] == "lambda":
                    bound |= self._arguments_of(node)
                elif node["name"] in ("count", "countIf"):
                    given = [each for each in arguments(node) if each["type"] != "Asterisk"]
                    node["arguments"] = {"type": "ExpressionList", "children": given}
        return {key: self.inlined(value, inside, bound) for key, value in node.items()}

    def _named(self, node: Node, inside: tuple[str, ...]) -> Node:
        parts = name_parts(node)
        if not parts[1:] and parts[0] in self._aliases and (parts[0],) != inside[-1:]:
            if parts[0] in inside:
                raise NotInlinableError(f"the alias {parts[0]} is defined by itself")
            found: Node = self.inlined(self._aliases[parts[0]], inside)
            return found
        if not parts[1:] and parts[0] in self._inherited:
            return self._from_outside(parts[0], inside)
        names = {".".join(parts[len(each) :]) for each in self._qualifiers if parts[: len(each)] == each}
        if len(columns := [name for name in names if name in self._columns]) != 1 or (
            parts[1:] and parts[0] in self._aliases
        ):
            raise NotInlinableError(f"{node['name']} is not one of the table's columns")
        return {"type": "Identifier", "name": columns[0]}

    def _from_outside(self, name: str, inside: tuple[str, ...]) -> Node:
        """An enclosing query's alias is taken only if no name in it could mean something of this query's."""
        used = {
            each["name"] for each in walk(self._inherited[name], into_subqueries=False) if each["type"] == "Identifier"
        }
        if name in inside or used - self._inherited.keys() or {name, *used} & {*self._columns, *self._aliases}:
            raise NotInlinableError(f"{name} is defined outside of it, and not as a constant")
        found: Node = self.inlined(self._inherited[name], inside)
        return found

    def _arguments_of(self, function: Node) -> set[str]:
        names = {each["name"] for each in walk(arguments(function)[0]) if each["type"] == "Identifier"}
        if names & {*self._aliases, *self._inherited, *self._columns}:
            raise NotInlinableError("a lambda's argument is named like a column or an alias")
        return names

    def _parameter(self, name: str, type: str) -> Node:
        text = self._parameters.get(name)
        if text is None or re.search(r"[\\\t\n]", text) or "Nullable" in type:
            raise NotInlinableError(f"the parameter {name} is not set, may be NULL, or has an escape")
        if type == "String":
            return string_node(text)
        given = {"type": "ExpressionList", "children": [string_node(text), string_node(type)]}
        return {"type": "Function", "name": "_CAST", "arguments": given}
