"""The setting `records`: taking the events out of the wrappers that hold them in an array.

A record becomes a line of its own, along with those of its wrapper's values that `fields` names. Its dead letter is
the wrapper with that one record, and stores the path of the array, so that a retry does not depend on the setting.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rollhouse.errors import InputError
from rollhouse.ingest.batch import BATCH_BYTES, MAX_EVENT_BYTES, Batch, Event, Layout, Rejection, excerpt
from rollhouse.ingest.field_matching import FROM_WRAPPER, Matcher, names_like
from rollhouse.ingest.formats import json_scanner
from rollhouse.ingest.formats.base import Chunk
from rollhouse.ingest.formats.events import TOO_LARGE
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.ingest.formats.json_spans import Member, Span, elements, members
from rollhouse.ingest.formats.lines import Lines

NO_RECORDS = "the wrapper has no array of records"
_AMBIGUOUS = "two fields of the wrapper match"
_KEPT_WHOLE = 16 << 10
"""Of a wrapper with more than this beside its records, a dead letter keeps only the values that `fields` names."""
_MOST_GROWTH = 64
"""A wrapper's values, copied for each record, may take this many times its size, or as much as the largest event."""


class _FaultError(Exception):
    """A wrapper is a dead letter as a whole. The arguments are the cause and the detail."""


@dataclass(frozen=True)
class _Wrapper:
    text: str
    fields: list[Member]
    array: Span
    records: list[Span]

    @classmethod
    def of(cls, text: str, path: str) -> "_Wrapper":
        """Raise ValueError or RecursionError if `text` is not one JSON object, and _FaultError if it has no array."""
        fields, end = members(text, 0)
        if end != len(text):
            raise ValueError
        inner, steps = fields, [path] if any(each.name == path for each in fields) else path.split(".")
        for depth, step in enumerate(steps, 1):
            names = names_like(step, [each.name for each in inner])
            if len(names) > 1:
                raise _FaultError(_AMBIGUOUS, f"{names[0]!r} and {names[1]!r}, where records is {path!r}")
            if not names:
                present = excerpt(", ".join(each.name for each in inner))
                raise _FaultError(NO_RECORDS, f"records is {path!r}, and the fields are {present}")
            _, start, end = next(each for each in inner if each.name == names[0])
            if text[start] != ("[" if depth == len(steps) else "{"):
                raise _FaultError(NO_RECORDS, f"records is {path!r}, and {names[0]} is {excerpt(text[start:end])}")
            if depth < len(steps):
                inner = members(text, start)[0]
        return cls(text, fields, (start, end), elements(text, start))

    def around(self, records: str) -> str:
        """Return the wrapper with other `records` in its array."""
        return f"{self.text[: self.array[0]]}[{records}]{self.text[self.array[1] :]}"

    def values_for(self, matcher: Matcher) -> list[tuple[str, tuple[str, ...], str]]:
        """Return each column for which `fields` names a value of the wrapper, with the path and the JSON of that."""
        found = []
        for column, (names, steps) in matcher.in_wrapper([each.name for each in self.fields]).items():
            if len(names) > 1:
                raise _FaultError(_AMBIGUOUS, f"{names[0]!r} and {names[1]!r}, for the column {column}")
            span: Span | None = next((each.start, each.end) for each in self.fields if each.name == names[0])
            for step in steps:
                span = self._step(span[0], step) if span and span != self.array else None
            if span and not span[0] <= self.array[0] < span[1]:
                found.append((column, (names[0], *steps), self.text[span[0] : span[1]]))
        return found

    def _step(self, start: int, step: str) -> Span | None:
        if self.text[start] == "[" and step.isdecimal():
            return next(iter(elements(self.text, start)[int(step) :]), None)
        inner = members(self.text, start)[0] if self.text[start] == "{" else []
        return next(((each.start, each.end) for each in inner if each.name == step), None)


@dataclass(frozen=True)
class _Opened:
    """A wrapper of a batch, whose records have become lines."""

    wrapper: _Wrapper
    sent: Event
    """Where the wrapper starts, and the layout for the dead letters of its records."""
    values: list[tuple[str, tuple[str, ...], str]]

    def lines(self) -> list[str]:
        """Return a line for each record, which is empty if that is no object."""
        text = self.wrapper.text.replace("\n", " ").replace("\r", " ")
        added = "".join(f",{_key(FROM_WRAPPER + column)}{json}" for column, _, json in self.values)
        tail = added.replace("\n", " ").replace("\r", " ") + "}"
        return [
            "" if text[a] != "{" else text[a : b - 1] + tail if text.find('"', a, b) > 0 else "{}"
            for a, b in self.wrapper.records
        ]

    def event(self, number: int) -> Event:
        """Return a record as its dead letter keeps it."""
        start, end = self.wrapper.records[number]
        before, after = self._frame
        data = _encoded(before + self.wrapper.text[start:end] + after)
        return self.sent._replace(data=data, line=self.sent.line + bisect_right(self._line_ends, start))

    @cached_property
    def _line_ends(self) -> list[int]:
        return [found.start() for found in re.finditer("\n", self.wrapper.text)]

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The text of a dead letter before and after its record."""
        text, (start, end) = self.wrapper.text, self.wrapper.array
        if len(text) - (end - start) <= _KEPT_WHOLE:
            return text[: start + 1], text[end - 1 :]
        assert self.sent.layout and self.sent.layout.records
        kept = "".join(dict.fromkeys(f",{_key('.'.join(path))}{json}" for _, path, json in self.values))
        return "{" + _key(self.sent.layout.records) + "[", f"]{kept}}}"


class _Originals(dict[tuple[int, bytes], Event]):
    """Finds the record that a line came from, once a dead letter needs it."""

    def __init__(self) -> None:
        self.unread: dict[int, list[_Opened]] = {}
        """The wrappers of each message that no dead letter has asked for yet."""
        self._places: dict[tuple[int, bytes], tuple[_Opened, int]] = {}

    def get(self, key: tuple[int, bytes], default: Any = None) -> Any:
        for each in self.unread.pop(key[0], ()):
            self._places |= {(key[0], _encoded(line)): (each, n) for n, line in enumerate(each.lines())}
        return place[0].event(place[1]) if (place := self._places.get(key)) else super().get(key, default)


def opened(sent: JsonEvents, batch: Batch, matcher: Matcher) -> JsonEvents:
    """Return the records in the events that were `sent`, or else those themselves if they are not wrappers."""
    layout = sent.layout
    is_table = layout.binary and layout.format == Layout.format  # The rows of Parquet or of a DataFrame.
    if not (path := layout.records or (None if is_table else matcher.records)):
        return sent
    # A dead letter from before the setting was made may be an event itself.
    may_be_bare = bool(batch.retries) and layout.records is None
    of_record = replace(layout, format=Layout.format, records=path)
    originals, lines, messages, rejections = _Originals(), list[str](), list[int](), [*sent.rejections]
    has_array = False
    for row in range(len(sent.lines)):
        for event, text, found in _wrappers(sent.event(row), sent.lines[row], path):
            try:
                if isinstance(found, _FaultError):
                    raise found
                has_array, each = True, _Opened(found, event._replace(layout=of_record), found.values_for(matcher))
                _check_growth(each)
            except _FaultError as fault:
                if may_be_bare and fault.args[0] == NO_RECORDS:
                    lines.append(json_scanner.on_one_line(text))
                    messages.append(event.message)
                    originals[event.message, _encoded(lines[-1])] = event
                else:
                    rejections.append(Rejection(event, *fault.args))
                continue
            if not all(own := each.lines()):
                rejections += [Rejection(each.event(n), json_scanner.NOT_OBJECT) for n, e in enumerate(own) if not e]
                own = [*filter(None, own)]
            originals.unread.setdefault(event.message, []).append(each)
            lines += own
            messages += [event.message] * len(own)
    if batch.fit_required and not has_array and {each.cause for each in rejections} == {NO_RECORDS}:
        raise InputError(rejections[0].reason)
    of_wrapper = layout if may_be_bare else replace(layout, records="")
    data = Lines(_encoded("\n".join([*lines, ""])))
    return JsonEvents(of_wrapper, data, messages, rejections=rejections, originals=originals)


def in_parts(text: str, layout: Layout, first_line: int) -> Iterator[Chunk]:
    """Cut a large wrapper into several, each with a batch of its records and all of its other values."""
    try:
        wrapper = _Wrapper.of(text, layout.records or "")
    except _FaultError as fault:
        raise InputError(": ".join(fault.args)) from None
    records, first, counted = wrapper.records, 0, wrapper.array[0]
    while first < len(records):
        start = records[first][0]
        last = bisect_right(records, (start + BATCH_BYTES // 2, 0), first)
        first_line, counted = first_line + text.count("\n", counted, start), start
        yield Chunk(layout, [_encoded(wrapper.around(text[start : records[last - 1][1]]))], first_line)
        first = last


def count(messages: Sequence[bytes], path: str) -> int:
    """Return the number of records in `messages`. A wrapper that cannot be opened counts as one."""
    found = (each for message in messages for *_, each in _wrappers(Event(0, message), message, path))
    return sum(1 if isinstance(each, _FaultError) else len(each.records) for each in found)


def _wrappers(sent: Event, data: bytes, path: str) -> Iterator[tuple[Event, str, _Wrapper | _FaultError]]:
    """Yield each wrapper in a message, with the event for its dead letter and its text. Most messages have one."""
    text = data.decode(errors="surrogateescape")
    if found := _read(whole := text.rstrip(" \t\r\n"), path):
        yield sent, whole, found
        return
    if len(data) > MAX_EVENT_BYTES:  # It may be a part of a wrapper, whose records must not be taken for wrappers.
        yield sent, whole, _FaultError(TOO_LARGE, "")
        return
    line = counted = 0
    for piece in json_scanner.scan_message(text, binary=True):
        line, counted = line + text.count("\n", counted, piece.start), piece.start
        span = text[piece.start : piece.end]
        event = Event(sent.message, _encoded(span), line) if sent.data == data else sent
        yield event, span, _read(span.strip(), path) or _FaultError(piece.fault or json_scanner.TOO_DEEP, piece.detail)


def _read(text: str, path: str) -> _Wrapper | _FaultError | None:
    try:
        return _Wrapper.of(text, path)
    except _FaultError as fault:
        return fault
    except (ValueError, RecursionError):
        return None


def _check_growth(each: _Opened) -> None:
    size = sum(len(json) for *_, json in each.values)
    if size * len(each.wrapper.records) > max(MAX_EVENT_BYTES, _MOST_GROWTH * len(each.wrapper.text)):
        detail = f"`fields` takes {size:,} characters from it for each of {len(each.wrapper.records):,} records"
        raise _FaultError("the wrapper's values are too large", detail)


def _key(name: str) -> str:
    return json.dumps(name, ensure_ascii=False) + ":"


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
