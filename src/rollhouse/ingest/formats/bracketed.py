"""Cutting text at the brackets and commas that are outside its strings, for rows like `(1, 'a')` and `[1, "a"]`."""

import re
from functools import reduce

from rollhouse.errors import InputError
from rollhouse.ingest.batch import excerpt

DEEPEST = 32
_STRING = b"|".join(rb"%b(?:[^%b\\]++|\\.)*+%b" % (mark, mark, mark) for mark in (b"'", b'"', b"`"))
_COMMENT = rb"--[^\n]*+|/\*.*?\*/"
_PLAIN = rb"""[^][(){}'"`/%b-]++|%b|%b|[/-]"""


def _around(inner: bytes, _: object) -> bytes:
    return rb"[(\[{](?:%b|%b)*+[)\]}]" % (_PLAIN % (b"", _STRING, _COMMENT), inner)


_NESTED = reduce(_around, range(DEEPEST), b"(?!)")
_BETWEEN_ROWS = rb"(?:[\s,]++|%b)*+" % _COMMENT
_ROW = re.compile(rb"%b(?:(%b)|(?:;%b)?\Z|(.{1,100}))" % (_BETWEEN_ROWS, _NESTED, _BETWEEN_ROWS), re.DOTALL)
_CELL, _KEY_OR_VALUE = (
    re.compile(rb"\s*+((?:%b|%b)*+)(?:[%b]|[)\]}]\Z)" % (_PLAIN % (ends, _STRING, _COMMENT), _NESTED, ends), re.DOTALL)
    for ends in (b",", b",:")
)


def rows(data: bytes, brackets: bytes) -> list[bytes]:
    """Return the rows, each within its pair of `brackets`. Raise InputError if anything else is between them."""
    found: list[bytes] = []
    for match in _ROW.finditer(data):
        row, other = match.groups()
        if other or (row and row[:: len(row) - 1] != brackets):
            raise InputError(
                f"row {len(found) + 1} is not between {brackets[:1].decode()} and {brackets[1:].decode()}, has a quote "
                f"or a bracket that is not closed, or is nested more than {DEEPEST} deep: {excerpt(other or row)}"
            )
        if row:
            found.append(row)
    return found


def cells(bracketed: bytes) -> list[bytes]:
    """Return the texts between the commas. Each may end with spaces.

    >>> cells(b"(1, 'a,b', [2, 3] )")
    [b'1', b"'a,b'", b'[2, 3] ']
    """
    return _CELL.findall(bracketed, 1)


def keys_and_values(bracketed: bytes) -> list[bytes]:
    """Return the texts between the colons and commas of a map."""
    return _KEY_OR_VALUE.findall(bracketed, 1)


def is_one_group(text: bytes) -> bool:
    """Tell whether `text` ends with the bracket that closes its first character."""
    return bool((match := _ROW.match(text)) and match[1] == text)
