"""Finding the array of records in JSON that is one object around them, if no setting names it."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from rollhouse.errors import InputError
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats.json_spans import elements, end_of_value, members

_DEEPEST = 8
_NAMES = json.JSONDecoder(object_pairs_hook=lambda pairs: tuple(dict(pairs)), parse_int=len, parse_float=len)


class Array(NamedTuple):
    """An array inside an object."""

    path: tuple[str, ...]
    start: int
    end: int
    shapes: frozenset[tuple[str, ...]]
    """The names of the fields of each object in it."""


def records_in(text: str, start: int, matcher: Matcher) -> Array | None:
    """Return the array that the valid object at `start` wraps, or None if the object is an event itself.

    It is an event unless a field that no column takes holds objects which fill more columns than it does.
    Raise InputError if it is not clear which is meant, or if taking the records alone would lose values.
    """
    if matcher.has_envelope or not re.compile(r"\[\s*\{").search(text, start):
        return None
    fields = members(text, start)[0]
    match = matcher.match([each.name for each in fields])
    own, found = set(match.fields), []
    for name, position, _ in fields:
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
        f'if those are the events, set records = "{".".join(array.path)}" under {matcher.section} in rollhouse.toml; '
        "if the object is the event, put it in an array"
    )


def _arrays(text: str, start: int, path: tuple[str, ...]) -> Iterator[Array]:
    if text[start] == "[":
        values = (_NAMES.raw_decode(text, position)[0] for position, _ in elements(text, start))
        yield Array(path, start, end_of_value(text, start), frozenset(v for v in values if isinstance(v, tuple)))
    elif text[start] == "{" and len(path) < _DEEPEST:
        for name, position, _ in members(text, start)[0]:
            yield from _arrays(text, position, (*path, name))
