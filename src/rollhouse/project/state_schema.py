"""What an aggregate's JSON Schema or pydantic model says about its state."""

import importlib
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from rollhouse.decoding import read_text
from rollhouse.errors import SettingsError

_TYPES = {"string": "String", "integer": "Int64", "number": "Float64", "boolean": "Bool"}
_VALUE_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_DEFAULT_SCALE = 18
_MOST_PROPERTIES = 10_000
# The currencies of ISO 4217 whose minor unit is not a hundredth.
_CURRENCY_SCALES = {
    **dict.fromkeys(["BIF", "CLP", "DJF", "GNF", "ISK", "JPY", "KMF", "KRW", "PYG", "RWF", "UGX", "UYI"], 0),
    **dict.fromkeys(["VND", "VUV", "XAF", "XOF", "XPF"], 0),
    **dict.fromkeys(["BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"], 3),
    **dict.fromkeys(["CLF", "UYW"], 4),
}

Node = Mapping[str, Any]


@dataclass(frozen=True)
class Scalar:
    """A top-level property that is one value."""

    name: str
    type: str
    scale: int | None
    nullable: bool
    default: object


@dataclass(frozen=True)
class StateSchema:
    scalars: tuple[Scalar, ...] = ()
    sensitive: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    """For the path of each sensitive value, the last characters that its mask keeps. Arrays add no step."""
    references: Mapping[tuple[str, ...], str] = field(default_factory=dict)
    """For the path of each reference, its aggregate."""


def read_state_schema(project: Path, source: str | None) -> StateSchema:
    """`source` is a file, or `module:Model`."""
    if source is None:
        return StateSchema()
    try:
        root = _load(project, source)
        if not _merged(root, root).get("properties"):
            raise ValueError("it has no properties")
        found = list(_walk(root, root, (), frozenset(), iter(range(_MOST_PROPERTIES))))
        return StateSchema(
            tuple(_scalars(root)),
            {path: _kept(node) for path, node in found if node.get("x-wow-sensitive", False) is not False},
            {path: _referred(node["x-wow-reference"]) for path, node in found if "x-wow-reference" in node},
        )
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"state_schema {source}: {getattr(error, 'strerror', None) or error}") from None
    except (AttributeError, TypeError, KeyError) as error:
        raise SettingsError(f"state_schema {source}: it is not a JSON Schema ({error})") from None


def import_object(project: Path, reference: str) -> Any:
    """`module:name`, from the project's folder or from what is installed."""
    module, _, name = reference.partition(":")
    if str(project) not in sys.path:
        sys.path.append(str(project))
    try:
        importlib.invalidate_caches()
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise SettingsError(f"cannot import {reference}: {type(error).__name__}: {error}") from None


class _WithDecimals(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "number", "x-wow-decimal": {"scale": schema.get("decimal_places")}}


def _load(project: Path, source: str) -> Node:
    if ":" not in source:
        document: Node = json.loads(read_text(project / source.replace("\\", "/")))
        return document
    model = import_object(project, source)
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ValueError("it is not a pydantic model")
    return model.model_json_schema(schema_generator=_WithDecimals)


def _parts(root: Node, node: Node | bool, followed: frozenset[str] = frozenset()) -> Iterator[Node]:
    """`node`, and all that it refers to or is composed of."""
    if isinstance(node, bool):
        return
    yield node
    if (pointer := node.get("$ref")) and pointer not in followed:
        if not pointer.startswith("#"):
            raise ValueError(f"$ref {pointer} is outside the file")
        target: Any = root
        for step in pointer.split("/")[1:]:
            target = target[step.replace("~1", "/").replace("~0", "~")]
        yield from _parts(root, target, followed | {pointer})
    for keyword in ("allOf", "anyOf", "oneOf"):
        for each in node.get(keyword, ()):
            yield from _parts(root, each, followed)


def _merged(root: Node, node: Node | bool) -> dict[str, Any]:
    """One node, whose `type` is the set of all that a value may be."""
    merged: dict[str, Any] = {}
    types, properties, required = set[str](), dict[str, Any](), set[str]()
    for part in _parts(root, node):
        merged = {**part, **merged}
        values = part.get("enum", [part["const"]] if "const" in part else [])
        named = part.get("type") or [_VALUE_TYPES.get(type(value), "object") for value in values]
        types |= {named} if isinstance(named, str) else set(named)
        properties |= part.get("properties", {})
        required |= set(part.get("required", ()))
    types |= {"null"} if merged.get("nullable") else set()
    return merged | {"type": types, "properties": properties, "required": required}


def _scalars(root: Node) -> Iterator[Scalar]:
    top = _merged(root, root)
    for name, declared in top["properties"].items():
        node = _merged(root, declared)
        types, scale = node["type"] - {"null"}, _scale(node)
        if types == {"number", "string"} and scale is None:  # As pydantic exports a Decimal.
            scale = _DEFAULT_SCALE
        if types <= _TYPES.keys() and (types or scale is not None):
            kind = "number" if types == {"integer", "number"} else types.pop() if len(types) == 1 else "string"
            default = node.get("default") if isinstance(node.get("default"), str | int | float) else None
            is_optional = "null" in node["type"] or (name not in top["required"] and default is None)
            type = _TYPES[kind] if scale is None else f"Decimal(38, {scale})"
            yield Scalar(name, type, scale, is_optional, default)


def _scale(node: Node) -> int | None:
    given = node.get("x-wow-decimal", node.get("x-wow-money"))
    if given is None or given is False:
        return None
    given = given if isinstance(given, dict) else {}
    by_currency = _CURRENCY_SCALES.get(str(given["currency"]).upper(), 2) if "currency" in given else _DEFAULT_SCALE
    scale = by_currency if given.get("scale") is None else given["scale"]
    if type(scale) is not int or not 0 <= scale <= 30:
        raise ValueError(f"the scale {scale!r} is not a number from 0 to 30")
    return scale


def _walk(
    root: Node, node: Node | bool, path: tuple[str, ...], inside: frozenset[int], budget: Iterator[int]
) -> Iterator[tuple[tuple[str, ...], Node]]:
    """Where a type holds itself, that place counts as sensitive if the schema has any such value."""
    if next(budget, None) is None:
        raise ValueError(f"it has more than {_MOST_PROPERTIES:,} properties")
    if id(node) in inside:
        yield path, {"x-wow-sensitive": '"x-wow-sensitive"' in json.dumps(root)}
        return
    yield path, _merged(root, node)
    for part in _parts(root, node):
        children = [((*path, name), each) for name, each in part.get("properties", {}).items()]
        for keyword in ("items", "prefixItems", "additionalProperties"):
            inner = part.get(keyword, [])
            step = ("*",) * (keyword == "additionalProperties")
            children += [((*path, *step), each) for each in (inner if isinstance(inner, list) else [inner])]
        for child_path, child in children:
            yield from _walk(root, child, child_path, inside | {id(node)}, budget)


def _kept(node: Node) -> int:
    level = node["x-wow-sensitive"].get("level") if isinstance(node["x-wow-sensitive"], dict) else None
    return 0 if level == "CONFIDENTIAL" else int(node.get("x-wow-mask", {}).get("keepSuffix", 0))


def _referred(reference: Any) -> str:
    keys = ("contextName", "context", "aggregateName", "aggregate")
    return (
        ".".join(reference[key] for key in keys if key in reference) if isinstance(reference, dict) else str(reference)
    )
