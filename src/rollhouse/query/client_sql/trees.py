"""Parsing and printing what clients send. Each costs a query, and clients repeat themselves, so both are cached."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from rollhouse.errors import EngineError
from rollhouse.sql.allowlist import Allowlist, refusal
from rollhouse.sql.parser import ParseError, Parser
from rollhouse.sql.quoting import escape_bytes
from rollhouse.sql.tree import Node, from_json, walk

_T = TypeVar("_T")
_REMEMBERED, _LONGEST_REMEMBERED = 512, 32 << 10
_NAMING = ("Function", "Identifier", "TableIdentifier")


class Trees:
    """Its methods raise EngineError."""

    def __init__(self, parser: Parser, allowlist: Allowlist) -> None:
        self._parser, self._allowlist = parser, allowlist
        self._json_of, self._text_of = _cached(self._ask_for_json), _cached(self._ask_for_text)
        self.tokens = _cached(parser.tokens)

    def parse(self, text: str) -> Node:
        """Return a tree that the caller may change."""
        if not (tree := self.parse_if_possible(text)):
            raise refusal("a statement of that kind")
        return tree

    def parse_if_possible(self, text: str) -> Node:
        """The result is empty if `text` is valid, but of a kind that the engine gives no tree for."""
        try:
            return from_json(self._json_of(text))
        except ParseError as error:
            raise EngineError(str(error), "SYNTAX_ERROR") from None
        except RecursionError:
            raise EngineError("the statement is nested too deeply", "TOO_DEEP_AST") from None

    def print(self, tree: Node) -> str:
        """Return the text of `tree`. It is parsed again, so that a fault of the printer lets no new name in."""
        return self._text_of(json.dumps(tree, ensure_ascii=False))

    def _ask_for_json(self, text: str) -> str:
        try:
            return self._parser.tree_as_json(text)
        except ParseError:
            if self._parser.is_valid(text):
                return "{}"
            raise

    def _ask_for_text(self, tree: str) -> str:
        text, again = self._parser.print_and_parse(tree)
        added = _names(json.loads(again)) - _names(json.loads(tree))
        if not all(kind == "Function" and self._allowlist.is_harmless(name) for kind, name in added):
            raise refusal("a statement that the engine prints with another meaning")
        return escape_bytes(text)


def _names(tree: Node) -> set[tuple[str, str]]:
    nodes = list(walk(tree))
    return {
        *((node["type"], node["name"]) for node in nodes if node["type"] in _NAMING),
        *(("setting", change["name"]) for node in nodes for change in node.get("changes", [])),
        *(("file", "") for node in nodes if "out_file" in node),
    }


def _cached(function: Callable[[str], _T]) -> Callable[[str], _T]:
    remembering = lru_cache(_REMEMBERED)(function)
    return lambda text: (remembering if len(text) <= _LONGEST_REMEMBERED else function)(text)
