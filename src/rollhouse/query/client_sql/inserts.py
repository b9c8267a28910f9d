"""Reading an INSERT up to where its data starts."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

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


class SentText(NamedTuple):
    """A statement and its data, in two parts that are not joined, since the second may be large."""

    in_url: bytes
    in_body: bytes

    @property
    def size(self) -> int:
        return len(self.in_url) + len(self.in_body)

    @property
    def start(self) -> bytes:
        """As much as a statement may have."""
        return self.in_url + self.in_body[:LONGEST_STATEMENT]

    @property
    def is_insert(self) -> bool:
        return bool(_START.match(self.start))

    def after(self, position: int) -> bytes:
        return self.in_url[position:] + self.in_body[max(0, position - len(self.in_url)) :]


def read_insert(trees: Trees, sent: SentText, database: str, parameters: Mapping[str, str]) -> Insert:
    """The data may be binary. A pattern proposes where the statement ends, and the parser decides."""
    text = sent.start
    failure = EngineError("an INSERT needs VALUES, or FORMAT and the name of one", "SYNTAX_ERROR")
    for end in islice(_END.finditer(text), _MOST_TRIES):
        try:
            tree = trees.parse(text[: end.end(1)].decode(errors="surrogateescape"))
        except EngineError as error:
            failure = error
        else:
            if "format" in tree:
                fill_identifiers(tree, parameters)
                return _insert(tree, database, parameters, sent.after(end.end()))
    if re.search(rb"(?i)\bSELECT\b", text):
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
