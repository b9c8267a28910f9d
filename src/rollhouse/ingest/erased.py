"""Keeping out the events that have an erased value. Of such a value, only a salted hash and the length are known."""

import csv
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy

from rollhouse.errors import EngineError
from rollhouse.ingest.batch import Layout, Rejection
from rollhouse.ingest.bisection import bisect_failures
from rollhouse.ingest.convert.rows import Rows
from rollhouse.ingest.converters import Converted
from rollhouse.model.holders import Holders, holders_of
from rollhouse.model.pipeline import Pipeline
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.expr import Expr, Ref
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import Name, literal
from rollhouse.state.values import ErasedColumn
from rollhouse.targets.target import Target

_MEMBER = re.compile(rb'"([^"\\]{1,200})"\s*:\s*("(?:[^"\\]|\\.)*"|[\w.+-]+)')
_WORD_START = re.compile(rb"(?<![A-Za-z0-9])[^\s]")
_DISTINCTIVE = 6
"""A shorter value in a field of another name is taken for a coincidence."""


def hash_of(salt: str, text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(salt.encode() + text).digest()[:8], "little")


def hash_sql(salt: str, holder: Expr) -> str:
    """Return SQL for what `hash_of` gives for the text of a value. NULL has no hash."""
    return f"ifNull(reinterpretAsUInt64(SHA256(concat({literal(salt)}, toString({holder.sql})))), 0)"


@dataclass(frozen=True)
class Erased:
    """Some values of one column."""

    column: ErasedColumn
    lengths: Mapping[int, int]
    """By each value's hash."""
    holders: Holders

    def rows_in(self, engine: LocalEngine, table: Name, rows: Rows) -> set[int]:
        """Return the rows that have one of the values. One for which a holder cannot be computed has none."""
        found: set[int] = set()

        def attempt(span: Sequence[int]) -> EngineError | None:
            try:
                for holder in self.holders[table]:
                    query = rows.evaluate(hash_sql(self.column.salt, holder))
                    chosen = f"{query} AND __row BETWEEN {span[0]} AND {span[-1]}"
                    data = engine.output(f"SELECT toUInt64(__row), toUInt64(__value) FROM ({chosen})", "RowBinary")
                    numbers, hashes = numpy.frombuffer(data, numpy.uint64).reshape(-1, 2).T
                    found.update(numbers[numpy.isin(hashes, self._hashes)].tolist())
            except EngineError as error:
                if is_transient(error) or not rows.is_checked or all(isinstance(e, Ref) for e in self.holders[table]):
                    raise
                return error
            return None

        if table in self.holders and rows.query and rows.events.lines:
            list(bisect_failures(range(len(rows.events.lines)), attempt))
        return found

    def is_in(self, text: bytes, layout: Layout, table: Name, mapped: Mapping[str, str]) -> bool:
        """Tell whether the text of an event that could not be read has one of the values.

        If it shows the column's field, that decides. If not, any word does, for a table that takes the column.
        """
        names = [*self.column.names, *(each.name for each in self.holders.get(table, ()) if isinstance(each, Ref))]
        wanted = {_plain(mapped.get(name, name).rpartition(".")[2]) for name in names}
        fields = list(_fields(text, layout))
        if values := [value for name, value in fields if _plain(name) in wanted]:
            return any(
                self._has(each) for value in values for each in (value, value.strip().lower().removesuffix(b".0"))
            )
        sizes = {size for size in self.lengths.values() if size >= _DISTINCTIVE or not fields}
        starts = (found.start() for found in _WORD_START.finditer(text)) if table in self.holders else ()
        return any(
            not text[start + size : start + size + 1].isalnum() and self._has(text[start : start + size])
            for start in starts
            for size in sizes
        )

    def _has(self, value: bytes) -> bool:
        return hash_of(self.column.salt, value) in self.lengths

    @cached_property
    def _hashes(self) -> "numpy.typing.NDArray[numpy.uint64]":
        return numpy.array(list(self.lengths), numpy.uint64)


class Sieve:
    """Takes out of a batch the events of all who have been erased, or else of those in `only`."""

    def __init__(self, target: Target, only: Sequence[Erased] = ()) -> None:
        self._target, self._only = target, only
        self._known: tuple[Pipeline | None, Mapping[str, ErasedColumn], list[Erased]] = None, {}, []

    def drop_rows(self, converted: Converted) -> None:
        rows = converted.rows
        for each in self._erased():
            rows.erased |= each.rows_in(self._target.engine.local, converted.batch.source, rows)
        rows.bad |= rows.erased

    def sift_rejections(self, converted: Converted) -> tuple[list[Rejection], list[int]]:
        """Return the rejections that may be kept, and the message of each event that was taken out, in order."""
        rows, batch, mapped = converted.rows, converted.batch, converted.converter.rules.settings.fields
        events, erased = rows.events, self._erased()
        if not (erased and (events.rejections or rows.erased)):
            return list(events.rejections), []
        dropped = {events.event(row)[:2] for row in rows.erased}
        decoded = {event[:2]: line for (_, line), event in events.originals.items()}
        kept, messages = [], [events.messages[row] for row in rows.erased]
        for each in (each for each in events.rejections if each.event[:2] not in dropped):
            texts = filter(None, [each.event.data, decoded.get(each.event[:2])])
            layout = each.event.layout or events.layout
            if any(one.is_in(text, layout, batch.source, mapped) for text in texts for one in erased):
                messages.append(each.event.message)
            else:
                kept.append(each)
        return kept, sorted(messages)

    def _erased(self) -> Sequence[Erased]:
        journal = self._target.journal
        if self._only or not (columns := journal.erased_columns.all()):
            return self._only
        if self._known[:2] != (pipeline := self._target.pipeline, columns):
            lengths = defaultdict[str, dict[int, int]](dict)
            for key, length in journal.erased_values.all().items():
                salt, hash = key.split()
                lengths[salt][int(hash)] = length
            deployed = self._target.deployed()
            found = [Erased(each, lengths[each.salt], holders_of(deployed, each.names)) for each in columns.values()]
            self._known = pipeline, columns, [each for each in found if each.lengths]
        return self._known[2]


def _fields(text: bytes, layout: Layout) -> Iterator[tuple[str, bytes]]:
    """Yield the names and values that can be made out in an event, however broken it is."""
    if layout.header:
        with suppress(csv.Error):
            cells: Collection[str] = next(csv.reader([text.decode("latin-1")], delimiter=layout.delimiter), [])
            if len(cells) == len(layout.header):
                yield from zip(layout.header, (cell.encode("latin-1") for cell in cells), strict=True)
        return
    for name, value in _MEMBER.findall(text):
        with suppress(ValueError):
            yield name.decode(), json.loads(value).encode() if value.startswith(b'"') else value


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
