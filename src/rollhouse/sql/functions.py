"""The functions of CREATE FUNCTION. ClickHouse writes a function's body into each statement that calls it."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field

from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import quote
from rollhouse.sql.references import redirect
from rollhouse.sql.tree import Node, arguments, name_parts, walk

_MOST_CALLS = 2000
"""In one statement, with those that functions make. A chain of functions can double them at each step."""


@dataclass(frozen=True)
class Function:
    name: str
    core: Node = field(repr=False)
    """The lambda."""

    @classmethod
    def of(cls, tree: Node) -> "Function":
        """Read a CREATE FUNCTION. Raises ValueError if it is not `(names) -> expression`."""
        function = cls(tree["function_name"]["name"], tree["function_core"])
        is_lambda = function.core.get("name") == "lambda" and len(arguments(function.core)) == 2
        if not is_lambda or any(each["type"] != "Identifier" for each in arguments(arguments(function.core)[0])):
            raise ValueError(f"write the function as {function.name} AS (x, y) -> expression")
        if len(set(function.parameters)) < len(function.parameters):
            raise ValueError(f"{function.name} has two parameters with one name")
        return function

    @property
    def parameters(self) -> list[str]:
        return _parameters(self.core)

    def text(self, parser: Parser) -> str:
        """Return the lambda as the engine stores it, with each function under its canonical name."""
        for node in walk(core := deepcopy(self.core)):
            if node["type"] == "Function":
                node["name"] = parser.canonical_function(node["name"])
        return parser.format(core)

    def creating(self, parser: Parser, on_cluster: str = "") -> str:
        return " ".join(
            filter(None, ["CREATE OR REPLACE FUNCTION", quote(self.name), on_cluster, "AS", self.text(parser)])
        )


def inline(tree: Node, functions: Mapping[str, Function], database: str) -> bool:
    """Replace each call of one of `functions` with its body, in place, and tell whether there was any.

    Raises ValueError for a wrong number of arguments, or for a function that calls itself.
    """
    count = 0
    while calls := [node for node in walk(tree) if _is_call(node, functions)]:
        for call in reversed(calls):
            if (count := count + 1) > _MOST_CALLS:
                raise ValueError(f"{call['name']} calls itself, or makes more than {_MOST_CALLS} calls")
            _inline_call(call, functions[call["name"]], database)
    return count > 0


def _is_call(node: Node, functions: Mapping[str, Function]) -> bool:
    return node["type"] == "Function" and node["name"] in functions and "kind" not in node


def _inline_call(call: Node, function: Function, database: str) -> None:
    given = arguments(call)
    if len(given) != len(function.parameters):
        raise ValueError(f"{function.name} takes {len(function.parameters)} arguments, and gets {len(given)}")
    body, values = deepcopy(arguments(function.core)[1]), dict(zip(function.parameters, given, strict=True))
    _free_lambdas(body, {*values, *(name_parts(n)[0] for n in walk(given) if n["type"] == "Identifier")})
    for node in [each for each in walk(body) if each["type"] == "Identifier" and each["name"] in values]:
        _become(node, deepcopy(values[node["name"]]))
    redirect(body, database, lambda name: name)
    _become(call, body)


def _free_lambdas(body: Node, taken: set[str]) -> None:
    """Rename the parameters of lambdas in `body` that would hide a name of `taken`."""
    for each in (node for node in walk(body) if node["type"] == "Function" and node["name"] == "lambda"):
        for name in taken.intersection(_parameters(each)):
            used = taken | {node["name"] for node in walk(each) if node["type"] == "Identifier"}
            free = next(f"{name}_{n}" for n in range(len(used) + 1) if f"{name}_{n}" not in used)
            for node in walk(each):
                if node["type"] == "Identifier" and (parts := name_parts(node))[0] == name:
                    parts[0] = free
                    node["name"] = ".".join(parts)


def _parameters(core: Node) -> list[str]:
    return [each.get("name", "") for each in arguments(arguments(core)[0])]


def _become(node: Node, other: Node) -> None:
    alias = {"alias": node["alias"]} if "alias" in node else {}
    node.clear()
    node.update(other | alias)
