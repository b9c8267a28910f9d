"""Remembering the queries that have passed. A dashboard sends the same ones again and again, with other times."""

import re
from collections.abc import Iterable

from rollhouse.sql.output_clause import OutputClause
from rollhouse.sql.quoting import Name
from rollhouse.sql.tree import Node, walk

_NUMBER = re.compile(r"(?<![\w$])[0-9]+(?![\w$])")
_MOST, _LONGEST = 1024, 16 << 10


def without_numbers(text: str) -> str:
    return _NUMBER.sub("0", text)


class Shapes:
    """Queries that run as they were sent, by their text without its numbers. For one state of the catalog."""

    def __init__(self) -> None:
        self._passed: dict[tuple[str, str], OutputClause] = {}

    def clause_of(self, text: str, database: str) -> OutputClause | None:
        """Return the output clause of `text` if it differs only in its numbers from a query that has passed."""
        return self._passed.get((without_numbers(text), database)) if len(text) <= _LONGEST else None

    def add(self, text: str, database: str, tree: Node, tables: Iterable[Name], clause: OutputClause) -> None:
        """Remember a query that has passed, unless another number in it could name another object or lift a limit."""
        nodes = list(walk(tree))
        names = [*map(str, tables), *(node["name"] for node in nodes if node["type"] in ("Function", "WithElement"))]
        names += [node.get("func_name", "") for node in nodes] + [clause.format or ""]
        has_settings = clause.settings or any(node["type"] == "SetQuery" for node in nodes)
        if not (has_settings or len(text) > _LONGEST or "\\" in text or any(map(_NUMBER.search, names))):
            if len(self._passed) >= _MOST:
                self._passed.clear()
            self._passed[without_numbers(text), database] = clause
