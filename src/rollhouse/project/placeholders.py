"""Filling the placeholders that migration tools leave in SQL, and noticing those that are left."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from rollhouse.errors import SettingsError
from rollhouse.project.settings import FILE, FromEnvironment, Placeholders
from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import literal

_IN_TEXT = r"\$\{[\w.:-]+\}|\{\{[ .-]*[A-Za-z_][^{}\n]{0,80}\}\}|<%=.{1,80}?%>|(?<![\w$])\$[A-Z][A-Z_0-9]{2,}\b"
_QUOTED = re.compile(_IN_TEXT.encode())
_PARSABLE = re.compile(rb"\{\s*\w+\s*:\s*Identifier\s*\}|(?<![\w$])\$[A-Za-z_]\w*(?=\.)")
"""The parser takes these, and would silently drop the one and keep the other as a database's name."""
_ANY = re.compile(
    _IN_TEXT.encode()
    + rb"|\$\{[^}\n]*\}|\{[{%].*?[%}]\}|\$\(\w+\)|\$[A-Za-z_]\w*|\?\([A-Z_]+\)|\?[A-Z_]{2,}\b|%\(\w+\)s|%\w+%|%s\b"
    rb"|\{[A-Za-z_][\w.]*\}|<[A-Za-z_][\w-]*>|@\w+@|(?<![\w:]):[A-Za-z_]\w*"
)
_SHORTEST_SECRET = 4
_SECRET = re.compile("pass|pw|secret|token|key|auth|salt|cred|dsn", re.IGNORECASE)


def fill(text: str, values: Placeholders) -> str:
    """Replace each of `values` in one pass, the longest first.

    >>> fill("?DB.t ?DB_2", {"?DB": "a", "?DB_2": "?DB"})
    'a.t ?DB'
    """
    return _pattern(tuple(values)).sub(lambda found: _value(found[0], values[found[0]]), text) if values else text


def unfilled(parser: Parser, text: str, *, has_failed: bool) -> Iterator[tuple[str, int]]:
    """Yield each placeholder outside strings and comments, with its line from 0.

    Many things may be one in a statement that `has_failed` to parse, and few in any other.
    """
    for found, kind in _matches(parser, text, _ANY if has_failed else _PARSABLE):
        if kind not in ("StringLiteral", "QuotedIdentifier", "HereDoc"):
            before = found.string[: found.start()]
            if has_failed or not re.search(rb"\bVIEW\b.*\bSELECT\b.*(?<!FROM )(?<!JOIN )$", before, re.I | re.S):
                yield found[0].decode(errors="replace"), before.count(b"\n")


def in_quotes(parser: Parser, text: str) -> list[str]:
    """Return what looks like a placeholder inside a string or a quoted name."""
    return [found[0].decode(errors="replace") for found, _ in _matches(parser, text, _QUOTED)]


def setting_for(placeholder: str) -> str:
    return f'add {json.dumps(placeholder, ensure_ascii=False)} = "..." under [placeholders] in {FILE}'


def _matches(parser: Parser, text: str, pattern: re.Pattern[bytes]) -> Iterator[tuple[re.Match[bytes], str]]:
    """Yield each match outside comments, with the kind of token that it starts in."""
    matches = list(pattern.finditer(text.encode(errors="surrogateescape")))
    tokens = iter(parser.tokens(text) if matches else ())
    start, end, kind = 0, 0, ""
    for found in matches:
        while end <= found.start():
            start, end, kind = next(tokens, (len(found.string), len(found.string), ""))
        if start <= found.start():
            yield found, kind


@lru_cache(maxsize=4)
def _pattern(texts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _value(placeholder: str, value: str | FromEnvironment) -> str:
    if isinstance(value, str):
        return value
    if (found := os.environ.get(value.env, value.default)) is None:
        raise SettingsError(f"{FILE}: the placeholder {placeholder} needs the environment variable {value.env}")
    return found


def from_environment(values: Placeholders) -> dict[str, str]:
    """Return each value that the environment gives, with its placeholder."""
    given = ((os.environ.get(each.env, ""), text) for text, each in values.items() if not isinstance(each, str))
    return {value: text for value, text in given if len(value) >= _SHORTEST_SECRET}


def hide(text: str, given: Mapping[str, str], *, only_secrets: bool = False) -> str:
    """Put the placeholders back for values from the environment, or for those whose placeholder suggests a secret."""
    for value, placeholder in sorted(given.items(), key=lambda pair: -len(pair[0])):
        if not only_secrets or _SECRET.search(placeholder):
            # A syntax error quotes one word.
            words = [f"(?<=at '){re.escape(word)}(?=')" for word in re.findall(r"\w+", value)]
            whole = (rf"(?<![^\W_]){re.escape(each)}(?![^\W_])" for each in (value, literal(value)[1:-1]))
            text = re.sub("|".join([*whole, *words]), placeholder.replace("\\", r"\\"), text)
    return text
