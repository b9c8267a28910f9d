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
    fields: tuple[str, ...]
    """The fields of the records that the outer object lacks. A reader knows the records by them."""


def find_wrapper(text: str, chosen: str | None) -> Wrapper | None:
    """Return the array of records if `text` is one object around it. `chosen` is its path, if the user has named it.

    >>> find_wrapper('{"id": 1, "page": {"rides": [{"id": 1, "fare": 2}, {"tip": 1}]}}', None)
    Wrapper(path='page.rides', fields=('fare', 'tip'))
    """
    try:
        outer = json.loads(text, parse_int=len, parse_float=len)
    except (ValueError, RecursionError):
        outer = None
    arrays = dict(_arrays(outer, ""))
    if chosen and chosen not in arrays:
        raise InputError(f"this is not one JSON object with an array of records at {excerpt(chosen)}")
    usual = [path for path in arrays if path.rpartition(".")[2].lower() in _USUAL_NAMES]
    found = [chosen] if chosen else usual or [path for path, records in arrays.items() if len(records) > 1]
    if len(found) > 1:
        raise InputError(f"both {excerpt(found[0])} and {excerpt(found[1])} hold records; name one with --records")
    if not found:
        return None
    names = dict.fromkeys(name for record in arrays[found[0]] for name in record)
    return Wrapper(found[0], tuple(name for name in names if name not in outer) or tuple(names))


def _arrays(value: Any, path: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _arrays(member, f"{path}.{name}" if path else name)
    elif path and isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        yield path, value
