"""Tokenize, parse and print SQL by asking the engine, whose syntax trees come as JSON."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from rollhouse.errors import EngineError
from rollhouse.sql.expr import COMBINED, Aggregate, Call, Const, Expr, Opaque, Ref
from rollhouse.sql.quoting import literal
from rollhouse.sql.tree import PACKED_TYPE, Node, arguments, from_json, items, name_parts, value_of, walk

_BEFORE_A_NAME = (b"table", b"view", b"dictionary", b"exists", b"into", b"to", b".")
_PACKED = re.compile(rf"{PACKED_TYPE}\(\s*(\\?)'(\w+)\\?'\s*\)")
_NO_SELECT = "SELECT NULL"
_MAY_NEED_PACKING = re.compile(r"(json|dynamic)\s*\(", re.IGNORECASE)
_GROUP_TEXTS, _GROUP_CHARACTERS = 128, 1 << 20

Token = tuple[int, int, str]
"""A token's start, end and kind. Positions count bytes."""


class ParseError(Exception):
    """A syntax error. `line` counts from 0 at the start of the statement."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


class _Word(NamedTuple):
    """The name of a table engine, a type or a function."""

    kind: str
    name: str
    aggregate: str
    """The aggregate function that it is, or is an alias of. Otherwise empty."""
    alias_to: str


class Parser:
    """A query costs as much as parsing ten statements, so the methods that end in `_all` take many at once."""

    def __init__(self, rows: Callable[[str], list[list[Any]]]) -> None:
        """`rows` runs a query on an engine and returns its rows."""
        self._rows = rows

    def split(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each statement in `text`, with the number of its first line."""
        return self.split_all([text])[0]

    def split_all(self, texts: Sequence[str]) -> list[Iterator[tuple[int, str]]]:
        # Only the semicolons and the tokens after them are fetched, since an INSERT may hold millions of values.
        ends = "arrayMap(t -> t.3 = 'Semicolon', every)"
        near = f"arrayFilter((t, own, before) -> own OR before, every, {ends}, arrayShiftRight({ends}, 1, 1))"
        return list(map(_statements, texts, self._tokens(texts, near)))

    def parse(self, text: str) -> Node:
        return from_json(self.tree_as_json(self._pack_types(text)))

    def tree_as_json(self, text: str) -> str:
        """Return the engine's tree of exactly `text`. It has none for a column of a type like `JSON(a UInt8)`."""
        try:
            return str(self._rows(f"SELECT parseQueryToJSON({literal(text)})")[0][0])
        except EngineError as error:
            raise self._explain(text, str(error)) from None

    def print_and_parse(self, tree: str) -> tuple[str, str]:
        """Return the text of a tree that is given as JSON, and the tree of that text."""
        text, again = self._rows(f"SELECT formatQueryFromJSON({literal(tree)}) AS text, parseQueryToJSON(text)")[0]
        return text, again

    def parse_all(self, texts: Sequence[str]) -> Iterator[Node | ParseError]:
        """Yield the tree of each text, or its mistake."""
        for group in _groups(texts):
            packed = literal(list(map(self._pack_types, group)))
            try:
                trees = self._rows(f"SELECT parseQueryToJSON(arrayJoin({packed}))")
            except EngineError:
                yield from map(self._tree_or_mistake, group)
            else:
                yield from (from_json(tree) for (tree,) in trees)

    def is_ordered(self, query: str) -> bool:
        """Tell whether `query` sorts its result with ORDER BY."""
        try:
            return any("order_by" in each for each in items(self.parse(query.rstrip("; \n")).get("list_of_selects")))
        except ParseError:
            return False  # Running it reports the mistake.

    def is_valid(self, text: str) -> bool:
        """Tell whether `text` is one valid statement, even of a kind for which the engine has no JSON tree."""
        return self._rows(f"SELECT formatQueryOrNull({literal(text)})")[0][0] is not None

    def format(self, node: Node) -> str:
        return self.format_all([node])[0]

    def pretty(self, statements: Sequence[str]) -> list[str]:
        """Return each statement formatted over several lines, for people to read."""
        texts: list[str] = self._rows(f"SELECT arrayMap(t -> formatQuery(t), {literal([*statements])})")[0][0]
        return texts

    def format_all(self, nodes: Sequence[Node]) -> list[str]:
        """Print each tree on one line, in a spelling that every supported server can parse."""
        groups = _groups([json.dumps(node, ensure_ascii=False) for node in nodes])
        queries = (f"SELECT formatQueryFromJSON(arrayJoin({literal(group)}))" for group in groups)
        texts = [text for query in queries for (text,) in self._rows(query)]
        return [
            self._with_comment_last(node)
            if node["type"] == "CreateQuery" and "select" in node and "comment" in node
            else _PACKED.sub(_unpacked, text)
            for node, text in zip(nodes, texts, strict=True)
        ]

    def expr(self, node: Node) -> Expr:
        """Convert a syntax tree to an expression, dropping its aliases."""
        match node["type"]:
            case "Identifier":
                return Ref(".".join(name_parts(node)))
            case "Literal":
                return Const(literal(value_of(node["value"])))
            case "StorageOrderByElement":
                return self.expr(items(node)[0])
            case "Function" if not node.get("is_window_function"):
                args = tuple(self.expr(arg) for arg in arguments(node) if arg["type"] != "Asterisk")
                parameters = tuple(map(self.expr, items(node.get("parameters"))))
                aggregate = self.aggregate(node["name"]) if not node.get("is_operator") else None
                return Call(node["name"], args, parameters, aggregate)
        columns = (self.expr(part) for part in walk(node) if part["type"] == "Identifier")
        return Opaque(self.format({k: v for k, v in node.items() if k != "alias"}), tuple(columns))

    def warm_up(self) -> None:
        """Ask the engine now what the first look at a view would."""
        _ = self._vocabulary

    def aggregate(self, name: str) -> Aggregate | None:
        """Split the name of an aggregate function, resolving aliases. Return None for any other function."""
        if base := self._aggregates.get(name.lower()):
            return Aggregate(base)
        if (found := COMBINED.fullmatch(name)) and (inner := self.aggregate(found[1])):
            return Aggregate(inner.base, (*inner.combinators, found[2]))
        return None

    @cached_property
    def _aggregates(self) -> dict[str, str]:
        return {word.name.lower(): word.aggregate for word in self._vocabulary if word.aggregate}

    @cached_property
    def _vocabulary(self) -> list[_Word]:
        """Read in one query, because each look at `system.functions` takes 20 ms."""
        query = """
            SELECT 'engine', name, '', '' FROM system.table_engines UNION ALL
            SELECT 'type', name, '', '' FROM system.data_type_families UNION ALL
            SELECT 'function', name, multiIf(NOT is_aggregate, '', alias_to = '', name, alias_to), alias_to
            FROM system.functions WHERE origin = 'System'"""
        return [_Word(*row) for row in self._rows(query)]

    @cached_property
    def timezone(self) -> str:
        """The server's time zone, which applies to a DateTime whose type names none."""
        return str(self._rows("SELECT serverTimezone()")[0][0])

    @cached_property
    def spellings(self) -> dict[tuple[str, str], str]:
        """The canonical spelling of each table engine, type and function, by its kind and lower-case name."""
        uses = Counter((word.kind, word.name.lower()) for word in self._vocabulary)
        return {(kind, name.lower()): name for kind, name, *_ in self._vocabulary if uses[kind, name.lower()] == 1}

    def canonical_function(self, name: str) -> str:
        spelt = self.spellings.get(("function", name.lower()), name)
        return self._aliases.get(spelt) or spelt

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {word.name: word.alias_to for word in self._vocabulary if word.kind == "function"}

    def is_built_in(self, function: str) -> bool:
        return function in self._aliases

    def tokens(self, text: str) -> list[Token]:
        """Return the tokens of `text`, leaving out spaces and comments."""
        return self._tokens([text], "every")[0]

    def _tokens(self, texts: Sequence[str], chosen: str) -> list[list[Token]]:
        """Return for each text the tokens that the SQL expression `chosen` picks from the array `every`."""
        found: list[list[Token]] = []
        for group in _groups(texts):
            every = (
                f"arrayFilter(t -> t.3 NOT IN ('Whitespace', 'Comment'), tokenizeQuery(arrayJoin({literal(group)})))"
            )
            query = f"SELECT arrayMap(t -> (t.1, t.2, toString(t.3)), {chosen}) FROM (SELECT {every} AS every)"
            found += ([(a, b, kind) for a, b, kind in tokens] for (tokens,) in self._rows(query))
        return found

    def _tree_or_mistake(self, text: str) -> Node | ParseError:
        try:
            return self.parse(text)
        except ParseError as error:
            return error

    def _with_comment_last(self, create: Node) -> str:
        """Print `AS (SELECT ...) COMMENT`. The engine puts COMMENT first, which is a syntax error before 25.8.19."""
        outline = {key: value for key, value in create.items() if key != "comment"} | {"select": self._no_select}
        text, select, comment = self.format_all([outline, create["select"], create["comment"]])
        head, _, tail = text.rpartition(_NO_SELECT)
        return f"{head.removesuffix('(')}({select}) COMMENT {comment}{tail.removeprefix(')')}"

    @cached_property
    def _no_select(self) -> Node:
        return self.parse(_NO_SELECT)

    def _pack_types(self, text: str) -> str:
        """Replace each `JSON(...)` and `Dynamic(...)` type with a PACKED_TYPE, keeping the line numbers."""
        if not _MAY_NEED_PACKING.search(text):
            return text
        data = text.encode(errors="surrogateescape")
        tokens = self.tokens(text)
        pieces, copied, depth, start = [], 0, 0, None
        words = [b"", *(data[begin:end].lower() for begin, end, _ in tokens), b""]
        for (begin, end, kind), before, word, after in zip(tokens, words, words[1:], words[2:], strict=False):
            if start is None:
                if word in (b"json", b"dynamic") and after == b"(" and before not in _BEFORE_A_NAME:
                    start = begin
                continue
            depth += (kind == "OpeningRoundBracket") - (kind == "ClosingRoundBracket")
            if depth == 0:
                lines = "\n" * data.count(b"\n", start, end)
                pieces += [data[copied:start], f"{PACKED_TYPE}('{data[start:end].hex()}'){lines}".encode()]
                copied, start = end, None
        return b"".join([*pieces, data[copied:]]).decode(errors="surrogateescape")

    def _explain(self, text: str, message: str) -> ParseError:
        """Shorten the engine's message to quote one word. The engine quotes all after a mistake, passwords too."""
        position = re.search(r"failed at position (\d+)", message)
        if "INSERT with inline data" in message:
            return ParseError("an INSERT with its rows cannot be read here", 0)
        if not position:
            return ParseError(message.partition(": In scope")[0], 0)
        data = text.rstrip().encode(errors="surrogateescape")
        offset = min(int(position[1]) - 1, len(data))
        rest = data[offset:].decode(errors="replace")
        word = re.match(r"\w+|\S|", rest)
        explanation = f"syntax error at {word[0]!r}" if word and word[0] else "the statement ends too early"
        if reason := re.search(r"Unmatched parentheses|[\w -]+ is not closed", message):
            explanation += f": {reason[0].strip().lower()}"
        elif re.match(r"(create|alter)\b", rest, re.IGNORECASE) or data[:offset].upper().rstrip().endswith(
            (b"\nCREATE", b"\nALTER")
        ):
            explanation += ": end the statement before it with a semicolon"
        elif word and word[0].upper() == "CODEC" and re.search(rb"(?i)\b(Nested|Tuple)\s*\([^)]*$", data[:offset]):
            explanation += ": a codec goes after the whole Nested or Tuple type, not inside it"
        elif expected := re.search(r"Expected one of: (.*?)(: In scope|$)", message, re.DOTALL):
            explanation += f"; expected one of: {expected[1][:200]}"
        return ParseError(explanation, data.count(b"\n", 0, offset))


def _unpacked(found: re.Match[str]) -> str:
    """Return the type in a PACKED_TYPE. That of `CAST(x AS type)` is printed inside a string."""
    text = bytes.fromhex(found[2]).decode()
    return literal(text)[1:-1] if found[1] else text


def _groups(texts: Sequence[str]) -> Iterator[list[str]]:
    """Cut `texts` into groups for one query each, which is then small enough to ask again text by text."""
    group: list[str] = []
    size = 0
    for text in texts:
        if group and (len(group) == _GROUP_TEXTS or size + len(text) > _GROUP_CHARACTERS):
            yield group
            group, size = [], 0
        group.append(text)
        size += len(text)
    if group:
        yield group


def _statements(text: str, bounds: list[Token]) -> Iterator[tuple[int, str]]:
    """Cut `text` at `bounds`, which are its first token, its semicolons and the token after each."""
    data = text.encode()
    line, counted = 1, 0
    tokens = [*bounds, (len(data), 0, "Semicolon")]
    runs = [next(run)[0] for _, run in groupby(tokens, lambda token: token[2] == "Semicolon")]
    runs = runs[1:] if tokens[0][2] == "Semicolon" else runs
    for start, end in zip(runs[::2], runs[1::2], strict=True):
        line, counted = line + data.count(b"\n", counted, start), start
        yield line, data[start:end].decode()
