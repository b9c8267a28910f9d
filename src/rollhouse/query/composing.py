"""Answer a request that takes several queries: one with windows, a comparison, top groups or empty buckets.

A row here has the time, the dimensions, `other` if it is asked for, and then every measure that the request names.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property

from rollhouse.errors import UnanswerableError
from rollhouse.model.coverage import BEGINNING, END, SECOND, Span
from rollhouse.query.calendar import start_of
from rollhouse.query.declaration import OTHER, TIME, Window
from rollhouse.query.previous_period import SUFFIX, PreviousPeriod
from rollhouse.query.request import Order, Request
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.build_sql import Regrouping, sql_for_empty_bucket
from rollhouse.query.row_order import Row, ordered
from rollhouse.query.time_axis import moment_of
from rollhouse.query.windows import last_window, over_windows, until_now
from rollhouse.sql.quoting import literal

Ask = Callable[[AggregateQuery, Regrouping | None, int], list[Row]]
"""Routes and runs a query, for at most so many rows."""


class Composer:
    def __init__(
        self, query: AggregateQuery, request: Request, ask: Ask, run: Callable[[str], list[Row]], most: int
    ) -> None:
        """`run` runs plain SQL. No query may have more than `most` rows."""
        self._query, self._request, self._ask, self._run, self._most = query, request, ask, run, most
        self._keys = [*query.groups, *[OTHER] * request.other]
        self._shown = list(dict.fromkeys(request.measures))

    @property
    def columns(self) -> list[str]:
        return [*self._keys, *self._shown, *(name + SUFFIX for name in self._shown if self._request.compare)]

    def rows(self) -> list[Row]:
        """Return all rows in order, with `columns`."""
        query, request, width = self._query, self._request, len(self._keys)
        previous = self._previous
        if request.top and not self._top:
            return []
        found = self._period(query)
        earlier = self._moved_forward(previous) if previous else {}
        if not query.having:
            found |= {key: (*row[:width], *self._empty) for key, row in earlier.items() if key not in found}
        if request.fill:
            found |= self._empty_buckets(found)
        paired = {*self._pairs.values()}
        rows = [
            row + (earlier[key][width:] if key in earlier else self._without_earlier(row, paired))
            for key, row in found.items()
        ]
        names = [*self._keys, *query.measures, *(name + SUFFIX for name in query.measures if previous)]
        positions = [*map(names.index, self.columns)]
        return [tuple(row[n] for n in positions) for row in self._ordered(rows, names)]

    # One period

    def _period(self, query: AggregateQuery) -> dict[str, Row]:
        """Return the rows by their keys. The measures of each window are a query of their own."""
        by_window, width = defaultdict(list), len(self._keys)
        for name in query.measures:
            by_window[query.dataset.windows.get(name)].append(name)
        parts = []
        for window, names in by_window.items():
            having = tuple(each for each in query.having if each[0] in names)
            part = replace(query, measures={name: query.measures[name] for name in names}, having=having, order=())
            parts.append((names, having, {repr(row[:width]): row for row in self._part(part, window)}))
        keys = {key: row[:width] for *_, rows in parts for key, row in rows.items()}
        found = {}
        for key in (key for key in keys if all(key in rows for _, having, rows in parts if having)):
            values = {
                n: v for names, _, rows in parts if key in rows for n, v in zip(names, rows[key][width:], strict=True)
            }
            empty = dict(zip(query.measures, self._empty, strict=True)) if len(values) < len(query.measures) else {}
            found[key] = (*keys[key], *((empty | values)[name] for name in query.measures))
        return found

    def _part(self, query: AggregateQuery, window: Window | None) -> list[Row]:
        if window and (self._request.range or isinstance(self._request.end, str)):
            query = until_now(query, window)
        if not (window and query.grain):
            return self._all(last_window(query, window) if window else query, self._of_top)
        if not (buckets := self._buckets(query, self._events(query))):
            return []
        windowed = over_windows(query, window, buckets, self._listed)
        rows = self._all(windowed.query, windowed.regrouping + (self._of_top or Regrouping()))
        return [(buckets[position], *rest) for position, *rest in rows]

    def _all(self, query: AggregateQuery, regrouping: Regrouping | None) -> list[Row]:
        rows, last = self._ask(query, regrouping, self._most + 1), len(self._keys) - 1
        self._refuse_many(len(rows))
        if not self._request.other:
            return rows
        timed, blank = bool(query.grain), (None,) * (last - bool(query.grain))
        return [(*row[:timed], *blank, *row[last:]) if row[last] else row for row in rows]

    def _events(self, query: AggregateQuery) -> list[date]:
        """Return the buckets that have events, if the range has an open end."""
        if query.span.start != BEGINNING and query.span.end != END:
            return []
        rows = self._ask(replace(query, groups={TIME: query.groups[TIME]}, having=()), None, self._most + 1)
        self._refuse_many(len(rows))
        return [row[0] for row in rows]

    def _buckets(self, query: AggregateQuery, with_events: Sequence[date], series: int = 1) -> list[date]:
        """Return every bucket of the range. An open range ends with the buckets `with_events`."""
        assert query.grain and query.axis
        starts = [moment_of(start_of(each, query.zone)) for each in with_events]
        span = Span(
            min(starts, default=END) if query.span.start == BEGINNING else query.span.start,
            max(starts, default=BEGINNING) + SECOND if query.span.end == END else query.span.end,
        )
        self._refuse_many((span.end - span.start) // SECOND // query.grain.seconds * series // 2)
        return self._listed(query.axis.buckets(query.grain, span)) if span else []

    def _empty_buckets(self, found: dict[str, Row]) -> dict[str, Row]:
        """Return a row for each bucket without one, in each series."""
        width = len(self._keys)
        series = {repr(row[1:width]): row[1:width] for row in found.values()} if width > 1 else {"()": ()}
        buckets = self._buckets(self._query, [row[0] for row in found.values()], len(series)) if series else []
        keys = ((bucket, *dimensions) for bucket in buckets for dimensions in series.values())
        empty = {repr(key): (*key, *self._empty) for key in keys if repr(key) not in found}
        self._refuse_many(len(found) + len(empty))
        return empty

    # The previous period

    def _moved_forward(self, previous: PreviousPeriod) -> dict[str, Row]:
        """Return its rows, each with the time of its counterpart."""
        rows = list(self._period(previous.query).values())
        if self._query.grain:
            rows = [(later, *rest) for time, *rest in rows if (later := self._pairs.get(time))]
        return {repr(row[: len(self._keys)]): row for row in rows}

    def _without_earlier(self, row: Row, paired: set[date]) -> Row:
        """An empty bucket has its zeros. One that does not exist, as 30 February, has nothing."""
        if not self._previous:
            return ()
        exists = not self._query.grain or row[0] in paired
        return self._empty if exists else (None,) * len(self._empty)

    @cached_property
    def _previous(self) -> PreviousPeriod | None:
        return PreviousPeriod.of(self._query, self._request.compare) if self._request.compare else None

    @cached_property
    def _pairs(self) -> dict[date, date]:
        """For the buckets of the previous period, their counterparts."""
        if not (self._query.grain and (previous := self._previous)):
            return {}
        own = set(self._buckets(self._query, []))
        pairs = {each: previous.counterpart(each) for each in self._buckets(previous.query, [])}
        return {earlier: later for earlier, later in pairs.items() if later in own and later}

    # The top groups

    @cached_property
    def _top(self) -> dict[str, Row]:
        """The dimensions of the top groups, the largest first, by the text that `_group_text` has for them."""
        query, first = self._query, self._shown[0]
        groups = {name: each for name, each in query.groups.items() if name != TIME}
        order = (Order(field=first, direction="desc"),)
        ranking = replace(
            query, grain=None, groups=groups, measures={first: query.measures[first]}, having=(), order=order
        )
        rows = self._ask(ranking, Regrouping((("_text", _group_text(ranking)),)), self._request.top or 0)
        return {row[len(groups)]: row[: len(groups)] for row in rows}

    @cached_property
    def _of_top(self) -> Regrouping | None:
        if not self._request.top:
            return None
        is_top = f"{_group_text(self._query)} IN ({', '.join(map(literal, self._top))})"
        if not self._request.other:
            return Regrouping(where=is_top)
        keys = {name: Regrouping.key(n) for n, name in enumerate(self._query.groups) if name != TIME}
        blanked = ((name, f"if({is_top}, {key}, defaultValueOfArgumentType({key}))") for name, key in keys.items())
        return Regrouping((*blanked, (OTHER, f"toBool(NOT {is_top})")))

    def _ordered(self, rows: list[Row], names: list[str]) -> list[Row]:
        query, timed = self._query, bool(self._query.grain)
        types = {name: each.type for name, each in query.groups.items()}
        if not self._request.top:
            return ordered(rows, names, types, [*self._request.order, *(Order(field=name) for name in query.groups)])
        ranks, end = {repr(each): n for n, each in enumerate(self._top.values())}, len(query.groups)
        rows = sorted(rows, key=lambda row: (row[end : len(self._keys)], ranks.get(repr(row[timed:end]), 0)))
        last = [Order(field=OTHER)] * (self._request.other and not timed)
        return ordered(rows, names, types, [*last, *self._request.order, *[Order(field=TIME)] * timed])

    @cached_property
    def _empty(self) -> Row:
        return self._run(sql_for_empty_bucket(self._query))[0][1:]

    def _listed(self, sql: str) -> list[date]:
        return sorted(bucket for (bucket,) in self._run(sql))

    def _refuse_many(self, rows: int) -> None:
        if rows > self._most:
            raise UnanswerableError(f"the answer has more than {self._most:,} rows; narrow it")


def _group_text(query: AggregateQuery) -> str:
    """Return SQL that tells groups apart, whichever tables they come from, and whether or not they have a NULL."""
    keys = (
        f"_CAST({Regrouping.key(n)}, {literal(each.type.plain.sql)})"
        for n, (name, each) in enumerate(query.groups.items())
        if name != TIME
    )
    return f"hex(toString(tuple({', '.join(keys)})))"
