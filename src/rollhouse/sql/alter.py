"""Find the ALTER commands that turn one table definition into another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import literal, quote
from rollhouse.sql.tree import Node, items, value_of

_GROUPS = {"constraints": "CONSTRAINT", "indices": "INDEX", "projections": "PROJECTION"}


@dataclass(frozen=True)
class Outline:
    """A CREATE TABLE, split into the clauses that ALTER can change one at a time.

    Two outlines are equal whatever the order of their settings, indexes and projections.
    """

    columns: tuple[tuple[str, str], ...]
    """Each column's name and its declaration, in order."""
    properties: Mapping[str, frozenset[str]]
    """For each column, the keywords, such as CODEC or TTL, that only `MODIFY COLUMN ... REMOVE` takes away."""
    extras: Mapping[tuple[str, str], str]
    """The declaration of each index, projection and constraint, by its keyword and name."""
    layout: Node
    """The table engine and the keys."""
    ttl: str
    settings: Mapping[str, object]
    comment: str

    @classmethod
    def of(cls, parser: Parser, tree: Node) -> "Outline":
        declared, storage = tree.get("columns_list", {}), tree.get("storage", {})
        columns = items(declared.get("columns"))
        extras = {(word, node["name"]): node for key, word in _GROUPS.items() for node in items(declared.get(key))}
        texts = iter(parser.format_all([*columns, *extras.values(), *items(storage.get("ttl_table"))]))
        return cls(
            tuple((node["name"], next(texts)) for node in columns),
            {node["name"]: frozenset(_properties(node)) for node in columns},
            {key: next(texts) for key in extras},
            {key: value for key, value in storage.items() if key not in ("ttl_table", "settings")},
            ", ".join(texts),
            {each["name"]: value_of(each["value"]) for each in storage.get("settings", {}).get("changes", [])},
            value_of(tree["comment"]["value"]) if "comment" in tree else "",
        )


def alter_commands(old: Outline, new: Outline, renamed: Mapping[str, str]) -> Iterator[str]:
    """Yield the ALTER commands that turn `old` into `new`. Run them one at a time; the engine may refuse any.

    `renamed` maps the new name of each renamed column to its old name.
    """
    for word, name in old.extras:
        if old.extras[word, name] != new.extras.get((word, name)):
            yield f"DROP {word} {quote(name)}"
    if old.ttl and old.ttl != new.ttl:
        yield "REMOVE TTL"
    yield from (f"RENAME COLUMN {quote(before)} TO {quote(after)}" for after, before in renamed.items())
    had, wanted = dict(old.columns), dict(new.columns)
    added = {name for name in wanted if name not in renamed and (name not in had or name in renamed.values())}
    kept = [name for name in wanted if name not in added]
    is_reordered = [renamed.get(name, name) for name in kept] != [
        n for n in had if n in wanted or n in renamed.values()
    ]
    place = "FIRST"
    for name, declaration in new.columns:
        before = renamed.get(name, name)
        if name in added:
            yield f"ADD COLUMN {declaration} {place}"
        elif is_reordered or had[before].removeprefix(quote(before)) != declaration.removeprefix(quote(name)):
            for gone in sorted(old.properties[before] - new.properties[name]):
                yield f"MODIFY COLUMN {quote(name)} REMOVE {gone}"
            yield f"MODIFY COLUMN {declaration} {place}"
        place = f"AFTER {quote(name)}"
    yield from (f"DROP COLUMN {quote(n)}" for n in reversed(had) if n not in wanted and n not in renamed.values())
    if new.ttl and old.ttl != new.ttl:
        yield f"MODIFY TTL {new.ttl}"
    for name in sorted({*old.settings, *new.settings}):
        if name not in new.settings:
            yield f"RESET SETTING {name}"
        elif old.settings.get(name) != new.settings[name]:
            yield f"MODIFY SETTING {name} = {literal(new.settings[name])}"
    for (word, name), declaration in new.extras.items():
        if old.extras.get((word, name)) != declaration:
            yield f"ADD {word} {declaration}"
    if old.comment != new.comment:
        yield f"MODIFY COMMENT {literal(new.comment)}"


def _properties(column: Node) -> Iterator[str]:
    yield from (key.upper() for key in ("comment", "codec", "ttl", "settings") if key in column)
    if "default_expression" in column:
        yield column["default_specifier"]
