"""Reading an INSERT up to where its data starts."""

import re
from collections.abc import Mapping
from itertools import islice

from rollhouse.errors import EngineError
from rollhouse.query.client_sql.confinement import fill_identifiers
from rollhouse.query.client_sql.trees import Trees
from rollhouse.sql import output_clause
from rollhouse.sql.allowlist import refusal
from rollhouse.sql.insert import Insert
from rollhouse.sql.quoting import Name
from rollhouse.sql.tree import Node, items

LONGEST_STATEMENT = 256 << 10
_START = re.compile(rb"(?:\s|(?:--|#|//)[^\n]*+|/\*.*?\*/)*+INSERT\b", re.IGNORECASE | re.DOTALL)
_END = re.compile(rb"(\bFORMAT\s+[`\"]?\w+[`\"]?|\bVALUES\b)[ \t]*\r?\n?", re.IGNORECASE)
_MOST_TRIES = 8


def is_insert(text: bytes) -> bool:
    return bool(_START.match(text, 0, LONGEST_STATEMENT))


def read_insert(trees: Trees, text: bytes, database: str, parameters: Mapping[str, str]) -> Insert:
    """`text` may end with binary data. A pattern proposes where the statement ends, and the parser decides."""
    failure = EngineError("an INSERT needs VALUES, or FORMAT and the name of one", "SYNTAX_ERROR")
    for end in islice(_END.finditer(text, 0, LONGEST_STATEMENT), _MOST_TRIES):
        try:
            tree = trees.parse(text[: end.end(1)].decode(errors="surrogateescape"))
        except EngineError as error:
            failure = error
        else:
            if "format" in tree:
                fill_identifiers(tree, parameters)
                return _insert(tree, database, parameters, text[end.end() :])
    if re.search(rb"(?i)\bSELECT\b", text[:LONGEST_STATEMENT]):
        raise refusal("INSERT ... SELECT, which `rollhouse sql` can run,")
    raise failure


def _insert(tree: Node, database: str, parameters: Mapping[str, str], data: bytes) -> Insert:
    settings, columns = output_clause.take_from(tree).settings, items(tree.get("columns"))
    if tree.keys() - {"type", "database", "table", "columns", "format"}:
        raise refusal("an INSERT with a SELECT, a file or a table function")
    if any(each["type"] != "Identifier" for each in columns):
        raise refusal("a list of columns with more than their names")
    table = Name(tree.get("database", {}).get("name", database), tree["table"]["name"])
    return Insert(table, tuple(each["name"] for each in columns), tree["format"], settings, parameters, data)
