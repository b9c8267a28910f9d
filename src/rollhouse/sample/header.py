"""Finding the header of a CSV file while no table says which names to look for."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from rollhouse.errors import InputError
from rollhouse.ingest.batch import excerpt

_DELIMITERS = ",;\t|"
_TITLE_ROWS, _ROWS = 50, 200
_VALUE = re.compile(r"(?!(19|20)\d\d$)[-+$€£]?\d[\d\s.,:/TZ+-]*")
"""A number or a time. A year is not, for tables often have a column for each."""

Row = Sequence[str]


def find_header(text: str) -> tuple[str, ...]:
    """Return the names in the header of the CSV that starts with `text`.

    >>> find_header("Rides, March;\\n\\nfare;tip\\n1,5;0,5\\n")
    ('fare', 'tip')
    """
    rows = max((_rows(text, delimiter) for delimiter in _DELIMITERS), key=_regularity)
    if (position := _position(rows)) is None:
        raise InputError(f"no line names the fields; put a header above {excerpt(text.strip().splitlines()[0])}")
    names = [*rows[position]]
    while not names[-1]:
        names.pop()
    if repeated := [name for name, count in Counter(names).items() if count > 1 and name]:
        raise InputError(f"the header has {excerpt(repeated[0])} twice; give each column a name of its own")
    return tuple(names)


def _rows(text: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):
        for row in islice(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), _ROWS):
            rows.append([cell.replace("\n", " ").strip() for cell in row])
    return rows


def _regularity(rows: Sequence[Row]) -> tuple[bool, bool, float, int]:
    """Rank a delimiter: the right one gives most rows the same number of cells, and one of those is a header."""
    widths = Counter(len(row) for row in rows if any(row))
    several = [(count, width) for width, count in widths.items() if width > 1]
    count, width = max(several, default=(0, 1))
    is_split = count > widths[1] or (count > 1 and len(next(row for row in reversed(rows) if any(row))) == width)
    position = _position(rows)
    return is_split, position is not None and len(rows[position]) > 1, count / max(1, widths.total()), width


def _position(rows: Sequence[Row]) -> int | None:
    """Return the position of the first row of names that is as full as the rows below it. Titles are less full."""
    filled = [sum(map(bool, row)) for row in rows]
    has_values = [any(map(_VALUE.fullmatch, row)) for row in rows]
    for position, row in enumerate(rows[:_TITLE_ROWS]):
        below = [n for n in range(position + 1, len(rows)) if filled[n]]
        usual = sorted(filled[n] for n in below)[len(below) // 2] if below else 0
        is_title = bool(below) and not has_values[below[0]] and filled[below[0]] > filled[position] + (not any(row[:1]))
        if 2 * filled[position] > usual and not has_values[position] and not is_title:
            rows_above = sum(has_values[n] and filled[n] >= filled[position] for n in range(position))
            return None if rows_above > any(count == 0 for count in filled[:position]) else position
    return None
