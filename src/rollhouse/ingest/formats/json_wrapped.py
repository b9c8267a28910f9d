"""Finding the array of records in JSON that is one object around them, as APIs and GeoJSON feeds give."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from rollhouse.errors import InputError
from rollhouse.ingest.field_matching import Matcher

_DEEPEST = 8
_GAP = re.compile(r"[\s,:]*")
_SKIPPER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)
_NAMES = json.JSONDecoder(object_pairs_hook=lambda pairs: tuple(dict(pairs)), parse_int=len, parse_float=len)


class Array(NamedTuple):
    """An array inside an object."""

    path: tuple[str, ...]
    start: int
    end: int
    shapes: frozenset[tuple[str, ...]]
    """The names of the fields of each object in it."""


def end_of_value(text: str, start: int) -> int:
    """Return where the JSON value at `start` ends. Raise JSONDecodeError or RecursionError if there is none."""
    return _SKIPPER.raw_decode(text, start)[1]


def records_in(text: str, start: int, matcher: Matcher) -> Array | None:
    """Return the array that the valid object at `start` wraps, or None if the object is an event itself.

    It is an event unless a field that no column takes holds objects which fill more columns than it does.
    Raise InputError if it is not clear which is meant, or if taking the records alone would lose values.
    """
    if matcher.has_envelope or not re.compile(r"\[\s*\{").search(text, start):
        return None
    fields = list(_fields(text, start))
    match = matcher.match([name for name, _ in fields])
    own, found = set(match.fields), []
    for name, position in fields:
        for array in _arrays(text, position, (name,)) if name in match.ignored else ():
            filled = {column for shape in array.shapes for column in matcher.match(shape).fields}
            if len(filled) > len(own):
                found.append((array, filled))
    if not found:
        return None
    (array, filled), *others = found
    if others:
        doubt = f"so does {'.'.join(others[0][0].path)!r}"
    elif own - filled:
        doubt = f"only the object has {', '.join(sorted(own - filled))}"
    elif len(filled) <= 2 * len(own):
        doubt = f"the object itself has {', '.join(sorted(own))}"
    else:
        return array
    raise InputError(
        f"this is one JSON object whose field {'.'.join(array.path)!r} wraps records for the table, but {doubt}; "
        "give the events that are meant as an array, or one to a line"
    )


def _fields(text: str, start: int) -> Iterator[tuple[str, int]]:
    """Yield the name of each field of an object, and where its value starts."""
    position = _skip(text, start + 1)
    while text[position] != "}":
        name, position = _SKIPPER.raw_decode(text, position)
        yield name, (position := _skip(text, position))
        position = _skip(text, end_of_value(text, position))


def _arrays(text: str, start: int, path: tuple[str, ...]) -> Iterator[Array]:
    if text[start] == "[":
        shapes, position = set(), _skip(text, start + 1)
        while text[position] != "]":
            value, end = _NAMES.raw_decode(text, position)
            if isinstance(value, tuple):
                shapes.add(value)
            position = _skip(text, end)
        yield Array(path, start, position + 1, frozenset(shapes))
    elif text[start] == "{" and len(path) < _DEEPEST:
        for name, position in _fields(text, start):
            yield from _arrays(text, position, (*path, name))


def _skip(text: str, position: int) -> int:
    found = _GAP.match(text, position)
    return found.end() if found else position
