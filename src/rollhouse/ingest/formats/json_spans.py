"""Finding where the members of a JSON object and the elements of an array are, so that their text can be kept as it is.

Each function raises ValueError if the text is not valid JSON, or RecursionError if it is nested too deeply.
"""

import json
import re
from typing import NamedTuple

_SKIPPER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)
_SPACE = r"[ \t\r\n]*+"
_OPEN_OBJECT = re.compile(rf'\{{{_SPACE}(?:(?=")|(\}}))')
_COLON = re.compile(f"{_SPACE}:{_SPACE}")
_AFTER_MEMBER = re.compile(rf'{_SPACE}(?:,{_SPACE}(?=")|(\}}))')
_OPEN_ARRAY = re.compile(rf"\[{_SPACE}(\])?")
_AFTER_ELEMENT = re.compile(rf"{_SPACE}(?:,{_SPACE}|(\]))")

Span = tuple[int, int]


class Member(NamedTuple):
    name: str
    start: int
    """Where its value starts."""
    end: int


def end_of_value(text: str, start: int) -> int:
    return _SKIPPER.raw_decode(text, start)[1]


def members(text: str, start: int) -> tuple[list[Member], int]:
    """Return the members of the object at `start`, and where it ends."""
    found, gap = [], _expect(_OPEN_OBJECT, text, start)
    while not gap[1]:
        name, end = _SKIPPER.raw_decode(text, gap.end())
        start = _expect(_COLON, text, end).end()
        found.append(Member(name, start, end := end_of_value(text, start)))
        gap = _expect(_AFTER_MEMBER, text, end)
    return found, gap.end()


def elements(text: str, start: int) -> list[Span]:
    """Return the start and the end of each element of the array at `start`."""
    found, gap = [], _expect(_OPEN_ARRAY, text, start)
    while not gap[1]:
        found.append((start := gap.end(), end := end_of_value(text, start)))
        gap = _expect(_AFTER_ELEMENT, text, end)
    return found


def _expect(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if found := pattern.match(text, position):
        return found
    raise ValueError
