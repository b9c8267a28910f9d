"""Finding the records in JSON that is one object around them, while no table says which fields to look for."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollhouse.errors import InputError
from rollhouse.ingest.batch import excerpt

_USUAL_NAMES = frozenset({"data", "features", "records", "results", "rows", "events", "batch", "value"})


class Wrapper(NamedTuple):
    path: str
    """Where the records are, as the setting `records` gives it."""
    lines: bytes
    """The records, one to a line. Numbers are in quotes, so that they keep their digits."""


def find_wrapper(text: str, chosen: str | None) -> Wrapper | None:
    """Return the array of records if `text` is one object around it. `chosen` is its path, if the user has named it.

    >>> find_wrapper('{"id": 1, "page": {"rides": [{"fare": 2.50}, {}]}}', None)
    Wrapper(path='page.rides', lines=b'{"fare": "2.50"}\\n{}')
    """
    try:
        outer = json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        outer = None
    arrays = dict(_arrays(outer, ""))
    if chosen and chosen not in arrays:
        raise InputError(f"this is not one JSON object with an array of records at {excerpt(chosen)}")
    usual = [path for path in arrays if path.rpartition(".")[2].lower() in _USUAL_NAMES]
    found = [chosen] if chosen else usual or [path for path, records in arrays.items() if len(records) > 1]
    if len(found) > 1:
        raise InputError(f"both {excerpt(found[0])} and {excerpt(found[1])} hold records; name one with --records")
    return Wrapper(found[0], "\n".join(map(json.dumps, arrays[found[0]])).encode()) if found else None


def _arrays(value: Any, path: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _arrays(member, f"{path}.{name}" if path else name)
    elif path and isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        yield path, value
