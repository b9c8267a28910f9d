"""Taking FORMAT and SETTINGS off the end of a query, so that it can be given another output clause."""

import re
from typing import NamedTuple

from rollhouse.sql.parser import ParseError, Parser
from rollhouse.sql.tree import Node, value_of

SELECT = "SelectWithUnionQuery"


class OutputClause(NamedTuple):
    format: str | None
    settings: dict[str, object]


def take_from(tree: Node) -> OutputClause:
    """Remove the output clause from `tree`, and return it. An INTO OUTFILE stays."""
    format, changes = tree.pop("format_ast", {}), tree.pop("settings_ast", {}).get("changes", [])
    return OutputClause(format.get("name"), {each["name"]: value_of(each["value"]) for each in changes})


def cut_from(text: str, clause: OutputClause) -> str | None:
    """Return one valid statement without its output `clause`, or None if that takes more than cutting its end off.

    >>> cut_from("SELECT 1 format CSV;", OutputClause("CSV", {}))
    'SELECT 1 '
    """
    text = text.rstrip("; \t\r\n")
    end = re.search(rf"(?i:\bFORMAT)\s+{re.escape(clause.format)}\Z", text) if clause.format else None
    is_implicit = not re.match(r"(?i)[\s(]*(SELECT|WITH)\b", text)  # `1 + 1` is a SELECT, but takes no output clause.
    if clause.settings or ";" in text or is_implicit or (clause.format and not end):
        return None
    return text[: end.start()] if end else text


def of_select(parser: Parser, text: str) -> tuple[str, OutputClause] | None:
    """Return a SELECT without its output clause, and the clause. Return None for any other text, or INTO OUTFILE."""
    try:
        tree = parser.parse(text)
    except (ParseError, RecursionError):
        return None
    if tree["type"] != SELECT or "out_file" in tree:
        return None
    clause = take_from(tree)
    return cut_from(text, clause) or parser.format(tree), clause
