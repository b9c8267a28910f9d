"""Finding where the whole events end in JSON that is still being written."""

import json
import re

from rollhouse.ingest.formats.lines import BOM

_ENDS_EVENTS = re.compile(rb"[{\[].*[}\]]|[}\]]+|[^\s{\[\]}\"].*", re.DOTALL)
"""A line that is an event, closes a pretty-printed one, or is no JSON at all. Any other is inside a value."""
_SKIPPER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)


def whole_length(text: bytes) -> int:
    """Return the length of the whole events at the start of `text`. The last needs no line end if it is valid.

    >>> [whole_length(text) for text in (b'{"a": 1}\\n{"a": {}', b'{"a": 1}', b'[\\n {"a": 1},\\n', b'[\\n {}\\n]')]
    [9, 8, 0, 7]
    """
    end = text.rfind(b"\n") + 1
    if (
        _is_valid(text[end:])
        or re.fullmatch(rb"[}\]]\s*", text[end:])
        or (end < len(text) < 1 << 26 and _is_valid(text))
    ):
        return len(text)
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        if _ENDS_EVENTS.fullmatch(text[start:end].removeprefix(BOM).rstrip()):
            return len(text) if text[end:].isspace() and text.endswith(b"\n") else end
        end = start
    return len(text) if text.endswith(b"\n") and _is_valid(text) else 0


def _is_valid(text: bytes) -> bool:
    if not (value := text.removeprefix(BOM).rstrip()).startswith((b"{", b"[")):
        return False
    try:
        _SKIPPER.decode(value.decode(errors="surrogateescape"))
    except (ValueError, RecursionError):
        return False
    return True
