"""Finding where the whole events end in JSON that is still being written."""

import json
import re

from rollhouse.ingest.formats.json_scanner import is_cut_off
from rollhouse.ingest.formats.lines import BOM

_ENDS_EVENTS = re.compile(rb"[{\[].*[}\]]|[}\]]+|[^\s{\[\]}\"].*", re.DOTALL)
"""A line that is an event, closes a pretty-printed one, or is no JSON at all. Any other is inside a value."""
_BETWEEN = re.compile(r"[\s,\]\ufeff]*")
_SKIPPER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)


def whole_length(text: bytes) -> int:
    """Return the length of the whole events at the start of `text`. The last needs no line end if it is valid.

    >>> [whole_length(text) for text in (b'{"a": 1}\\n{"a": {}', b'{"a": 1}', b'[\\n {"a": 1},\\n', b'[\\n {}\\n]')]
    [9, 8, 0, 7]
    >>> [whole_length(b'{}\\n' + line) for line in (b'{"a": "cut\\n', b'{"a": "cut', b'{"a": 1,\\n')]
    [14, 3, 3]
    """
    if not starts_with_a_whole_line(text) and (length := _parsed_length(text)) is not None:
        return length
    end = text.rfind(b"\n") + 1
    if _is_valid(text[end:]) or re.fullmatch(rb"[}\]]\s*", text[end:]):
        return len(text)
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        line = text[start:end].removeprefix(BOM)
        # No more text can mend an event whose line has ended inside a string.
        if _ENDS_EVENTS.fullmatch(line.rstrip()) or (line.startswith(b'{"') and _parsed_length(line) is None):
            return len(text) if text[end:].isspace() and text.endswith(b"\n") else end
        end = start
    return 0


def starts_with_a_whole_line(text: bytes) -> bool:
    """Tell whether the first event ends on its line. If not, only parsing from the start shows where events end."""
    return bool((line := re.match(rb"\s*+([^\n]*)\n", text)) and _is_valid(line[1]))


def starts_unfinished(text: bytes) -> bool:
    """Tell whether all of `text` is the start of one object or array."""
    return text.removeprefix(BOM).lstrip().startswith((b"{", b"[")) and _parsed_length(text) == 0


def _is_valid(line: bytes) -> bool:
    return line.removeprefix(BOM).startswith((b"{", b"[")) and _parsed_length(line) == len(line)


def _parsed_length(data: bytes) -> int | None:
    """Return the length of the objects and arrays before one that is cut off, or None if there is anything else."""
    text, end = data.decode(errors="surrogateescape"), 0
    while (gap := _BETWEEN.match(text, end)) and (start := gap.end()) < len(text):
        if text[start] not in "{[":
            return None
        try:
            end = _SKIPPER.raw_decode(text, start)[1]
        except (ValueError, RecursionError) as error:
            return len(text[: start if end else 0].encode(errors="surrogateescape")) if is_cut_off(error) else None
    return len(data) if end else None
