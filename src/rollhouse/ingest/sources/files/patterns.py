"""Patterns of file names, and the names that rotation gives to a log."""

import re
from functools import cached_property

_ROTATED = re.compile(r"([._-]\d[\d._T-]*|\.old)?(\.(gz|bz2|xz|zst))?$")
_WILDCARD = re.compile(r"(\*|\?|\[[^/\]]+\])")


def before_rotation(name: str) -> str:
    """Return the name that a rotated or compressed file had.

    >>> [before_rotation(name) for name in ("app.csv.1.gz", "app.log-20260301", "2026.csv")]
    ['app.csv', 'app.log', '2026.csv']
    """
    return _ROTATED.sub("", name, count=1)


class Pattern:
    """`*`, `?` and `[a-z]` stay within a name, and `**` crosses folders. A folder that matches stands for all in it."""

    def __init__(self, text: str) -> None:
        parts = text.split("/")
        fixed = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts) - 1)
        self.base = "".join(f"{part}/" for part in parts[:fixed])
        """The folder that all matches are in. Names are given from there."""
        self._parts = [part for part in parts[fixed:] if part] or ["*"]

    @property
    def first_letters(self) -> str:
        return _WILDCARD.split(self._parts[0])[0]

    def matches(self, name: str) -> bool:
        return bool(self._whole.fullmatch(name))

    def may_be_in(self, folder: str) -> bool:
        return any(each.fullmatch(folder) for each in self._folders) or self.matches(folder)

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile(rf"{_regex(self._parts)}(?:/[^./][^/]*)*", re.DOTALL)

    @cached_property
    def _folders(self) -> list[re.Pattern[str]]:
        return [re.compile(_regex(self._parts[:n]), re.DOTALL) for n in range(1, len(self._parts))]


def _regex(parts: list[str]) -> str:
    """As in a shell, a wildcard does not match a name that starts with a dot."""

    def piece(text: str, is_wildcard: bool) -> str:
        if not is_wildcard:
            return re.escape(text)
        listed = re.escape(text[1:-1].removeprefix("!")).replace(r"\-", "-")
        return {"*": "[^/]*", "?": "[^/]"}.get(text) or f"[{'^/' * text.startswith('[!')}{listed}]"

    def name(part: str) -> str:
        pieces = (piece(text, bool(n % 2)) for n, text in enumerate(_WILDCARD.split(part)))
        return r"(?!\.)" * (not part.startswith(".")) + "".join(pieces)

    folders = "".join(r"(?:[^./][^/]*/)*" if part == "**" else f"{name(part)}/" for part in parts[:-1])
    return folders + (r"[^./][^/]*(?:/[^./][^/]*)*" if parts[-1] == "**" else name(parts[-1]))
