"""Helpers for reading the engine's JSON syntax tree."""

import json
from collections.abc import Iterator
from typing import Any, cast

Node = dict[str, Any]

PACKED_TYPE = "RollhousePacked"
"""A made-up type that carries a JSON or Dynamic type as hex, since the engine has no tree for their arguments."""


def from_json(text: str) -> Node:
    """Read a tree. The engine writes a whole float, such as -0.0 or 1e20, as it would an integer."""

    def with_float(node: Node) -> Node:
        is_whole = node.get("field_type") == "Float64" and type(node.get("value")) is int
        return node | {"value": float(node["value"])} if is_whole else node

    if '"Float64"' not in text:
        return cast(Node, json.loads(text))
    return cast(Node, json.loads(text, object_hook=with_float, parse_int=lambda n: -0.0 if n == "-0" else int(n)))


def items(node: Node | None) -> list[Node]:
    """Return the elements of a list node. The engine leaves the node out when the list is empty."""
    return node.get("children", []) if node else []


def arguments(node: Node) -> list[Node]:
    return items(node.get("arguments"))


def walk(tree: Any, *, into_subqueries: bool = True) -> Iterator[Node]:
    """Yield every node in `tree`, parents first."""
    stack = [tree]
    while stack:
        node = stack.pop()
        if type(node) is dict:
            if "field_type" not in node and (into_subqueries or "list_of_selects" not in node):
                if "type" in node:
                    yield node
                for part in reversed(node.values()):
                    if type(part) is dict or type(part) is list:
                        stack.append(part)
        elif type(node) is list:
            stack += reversed(node)


def name_parts(node: Node) -> list[str]:
    parts: list[str] = node.get("name_parts") or [node["name"]]
    return parts


def value_of(field: Node) -> Any:
    """Return the Python value of a literal's field."""
    kind, value = field["field_type"], field.get("value", "")
    if kind in ("Array", "Tuple"):
        return (list if kind == "Array" else tuple)(map(value_of, value))
    if kind.startswith(("Int", "UInt")):
        return int(value)
    return float(value) if kind == "Float64" else None if kind == "Null" else value


def string_node(text: str) -> Node:
    return {"type": "Literal", "value": {"field_type": "String", "value": text}}


def word_of(node: Node) -> str:
    """Return the text of an argument that may be a string or an identifier."""
    return str(value_of(node["value"]) if node["type"] == "Literal" else node.get("name", ""))
