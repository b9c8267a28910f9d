"""Finding the events in JSON text by parsing it in Python.

This is the slow path, for text that is not one valid object on one line: arrays, pretty-printed objects, broken text.
"""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from rollhouse.ingest.batch import MAX_EVENT_BYTES, MAX_NESTING
from rollhouse.ingest.formats.events import NOT_UTF8, TOO_LARGE

TOO_DEEP = f"the event is nested deeper than {MAX_NESTING} levels"
NOT_JSON = "the event is not valid JSON"
NOT_OBJECT = "the event is not a JSON object"
DEEPEST_INDENT = 80

_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_NOT_BRACKET = re.compile(rf'{_STRING}|"[^\n]*|[^][{{}}"]+')
_CONSTANT = re.compile(rf"({_STRING})|NaN|-?Infinity")
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")
_RAW_BYTE = re.compile("[\udc80-\udcff]")
_LAST_WORD = re.compile(r"[\w.+\\-]{0,12}")
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str)


class Piece(NamedTuple):
    """A span of text that is either one event with its `fields`, or broken text with its `fault`."""

    start: int
    end: int
    fields: tuple[str, ...] = ()
    fault: str = ""
    detail: str = ""


def scan(text: str, *, binary: bool = False, goes_on: bool = False) -> Iterator[Piece]:
    """Yield the pieces of `text`. Broken text ends where the next object starts at the same indent.

    If the text `goes_on` in another block, an event that is only cut off reaches to the end of `text`.
    """
    position = 0
    while (start := _skip(text, position)) < len(text):
        try:
            piece = _read(text, start, binary)
        except json.JSONDecodeError as error:
            detail = f"{error.msg.removesuffix(' at').lower()} at character {error.pos - start + 1}"
            end = len(text) if goes_on and is_cut_off(error) else _next_object(text, start)
            piece = Piece(start, end, (), NOT_JSON, detail)
        except RecursionError:
            piece = Piece(start, _next_object(text, start), (), TOO_DEEP)
        yield piece
        position = piece.end


def scan_message(text: str, *, binary: bool) -> list[Piece]:
    """Return the pieces of a whole message. A single line without any valid event is one piece."""
    pieces = list(scan(text, binary=binary))
    if pieces and all(piece.fault for piece in pieces) and "\n" not in text.strip():
        return [pieces[-1]._replace(start=0, end=len(text))]
    if not pieces and not re.fullmatch(r"[\s\ufeff]*(\[\s*\]|\]|,)?\s*", text):
        return [Piece(0, len(text), (), NOT_JSON)]
    return pieces


def is_cut_off(error: Exception) -> bool:
    """Whether the text that gave `error` is valid up to its end, or to a last word that may be incomplete."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or bool(_LAST_WORD.fullmatch(error.doc, error.pos))


def on_one_line(event: str) -> str:
    """Return `event` on one line. The bare NaN and Infinity that Python writes become strings, which JSON allows."""
    if "NaN" in event or "Infinity" in event:
        event = _CONSTANT.sub(lambda found: found[1] or f'"{found[0]}"', event)
    return event.replace("\n", " ").replace("\r", " ")


def end_of_broken(text: str, start: int) -> str:
    """Return a pattern for the line break that ends the broken text at `start`. Its literal start makes it fast."""
    before = text[max(0, start - DEEPEST_INDENT) : start].rpartition("\n")[2]
    return rf"\n[ \t]{{0,{len(before) if before.isspace() else 0}}}[{{\[]"


def _skip(text: str, position: int) -> int:
    found = _BETWEEN.match(text, position)
    return found.end() if found else position


def _read(text: str, start: int, binary: bool) -> Piece:
    value, end = _DECODER.raw_decode(text, start)
    event = text[start:end]
    if not isinstance(value, tuple):
        more = text.find("{", end, _next_object(text, start))
        is_element = more > 0 and text[end:more].strip() == ","
        return Piece(start, end if is_element else _next_object(text, start), (), NOT_OBJECT)
    if len(event) > MAX_EVENT_BYTES:
        return Piece(start, end, (), TOO_LARGE)
    if event.count("{") + event.count("[") > MAX_NESTING:
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in _NOT_BRACKET.sub("", event))
        if max(depths) > MAX_NESTING:
            return Piece(start, end, (), TOO_DEEP)
    if not binary and _RAW_BYTE.search(event):
        return Piece(start, end, (), NOT_UTF8)
    if _HALF_CHARACTER.search(event):
        escapes_only = json.dumps(_DECODER.decode(_RAW_BYTE.sub("?", event)), ensure_ascii=False)
        if re.search("[\ud800-\udfff]", escapes_only):
            return Piece(start, end, (), NOT_JSON, "a \\u escape is half of a character")
    return Piece(start, end, tuple(name for name, _ in value))


def _next_object(text: str, start: int) -> int:
    found = re.compile(end_of_broken(text, start)).search(text, start)
    if not found:
        return len(text.rstrip())
    return start + len(text[start : found.start()].removesuffix("\r").removesuffix(","))
