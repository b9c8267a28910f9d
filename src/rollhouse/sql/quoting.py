"""Quote names and values for SQL. All SQL that Rollhouse writes gets its quoting from here."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# Lone surrogates stand for bytes that are not UTF-8; see Python's `surrogateescape`.
_SPECIAL = re.compile(r"[\\'`\x00-\x1f\udc80-\udcff]")


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda m: "\\" + m[0] if m[0] in "\\'`" else f"\\x{ord(m[0]) & 0xFF:02x}", text)


def escape_bytes(text: str) -> str:
    """Write the bytes in `text` that are not UTF-8 as escapes, which strings and parameters can have."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def quote(name: str) -> str:
    return f"`{_escape(name)}`"


def quote_all(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def literal(value: object) -> str:
    r"""Return a Python value as a SQL literal.

    >>> print(literal(["it's", None, (1, True)]))
    ['it\'s', NULL, tuple(1, true)]
    """
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).lower()
        case int() | float():
            return repr(value)
        case str():
            return f"'{_escape(value)}'"
        case list():
            return f"[{', '.join(map(literal, value))}]"
        case tuple():
            return f"tuple({', '.join(map(literal, value))})"
    raise TypeError(f"no SQL literal for {type(value).__name__}")


class Name(NamedTuple):
    """The full name of a table, view or dictionary.

    >>> name = Name.parse("orders", "shop")
    >>> name.sql, name.short("shop"), name.short("other")
    ('`shop`.`orders`', 'orders', 'shop.orders')
    """

    database: str
    table: str

    @classmethod
    def parse(cls, text: str, database: str) -> "Name":
        first, dot, rest = text.partition(".")
        return cls(first, rest) if dot else cls(database, first)

    @property
    def sql(self) -> str:
        return f"{quote(self.database)}.{quote(self.table)}"

    def short(self, database: str) -> str:
        """Return the name as it would be written with `database` as the current one."""
        return self.table if self.database == database and "." not in self.table else str(self)

    def __str__(self) -> str:
        return f"{self.database}.{self.table}"
