"""Choose the tables that answer a query, and the span of time that each one answers for."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, reduce

from rollhouse.errors import UnanswerableError
from rollhouse.model.coverage import BEGINNING, NEVER, SECOND, Span, subtract_span
from rollhouse.query.dataset import type_of
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.candidates import Candidate, Candidates, Contents, UnusableError
from rollhouse.query.routing.coverage import filled_from, survives_ttl_grouping, undeleted_from, unexpired_from
from rollhouse.query.routing.empty_ranges import EventProbe
from rollhouse.query.routing.matching import Match, TimeKey, empty_partial, match_table, time_key
from rollhouse.query.routing.row_facts import misplaced, outlived_until
from rollhouse.query.time_axis import MOMENT, datetime_of
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Expr, columns_of, substitute
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal
from rollhouse.verify.cutoffs import coverage_start, former_ttls

_MARGIN = 60
"""The seconds for which a decision that depends on TTLs and table sizes is reused."""


@dataclass(eq=False)
class Route:
    """The tables that answer a query."""

    query: AggregateQuery
    pieces: list[tuple[Match, list[Span]]] = field(default_factory=list)
    """Each table's match, with the spans that it answers for. The cheapest table comes first."""
    gaps: list[Span] = field(default_factory=list)
    """The parts of the query's span that no table answers for."""
    is_served: bool = True
    """Whether each total is in some table."""
    verdicts: dict[Name, str] = field(default_factory=dict)
    """For each table, why it is used or not."""
    reads_raw_rows: bool = True
    """Whether raw rows are the main source of some total."""
    sql: str = ""
    """That of its groups, once it has been written."""


def valid_until(max_seconds: float) -> int:
    """Return a second by which a query that starts now will have ended. It advances once a minute."""
    return (int(time.time() + max_seconds) // _MARGIN + 1) * _MARGIN


class Router:
    def __init__(
        self,
        engine: Engine,
        journal: Journal,
        candidates: Candidates,
        query: AggregateQuery,
        until: int,
        *,
        has_far_rows: bool,
    ) -> None:
        """The route has to stay right `until` that second, while rows go on expiring.

        With `has_far_rows`, the dataset's table has times that a Date or a DateTime cannot hold.
        """
        self._engine, self._journal, self._candidates, self._query = engine, journal, candidates, query
        self._axis, self._dataset = query.axis, query.dataset
        self._now, self._has_far_rows = until, has_far_rows

    def route(self) -> Route:
        """Return the cheapest exact route. Raises UnanswerableError if there is none."""
        queries = [self._query]
        if any(total.function == "avg" for total in self._query.totals):
            queries.append(self._query.without_averages())
        route = min(map(self._route, queries), key=self._rank)
        if (
            any(self._rank(route)[:3])
            and len(self._candidates.usable) > 1 + self._query.as_stored
            and len(queries[-1].totals) > 1
        ):
            route = min([route, *map(self._route_each_total, queries)], key=self._rank)
        route.reads_raw_rows = self._rank(route)[2]
        if gaps := [rest for gap in route.gaps for rest in self._with_events(gap)]:
            raise UnanswerableError(self._refusal(route, gaps[-1]))
        if not route.is_served:
            raise UnanswerableError(self._refusal(route, Span()))
        return route

    def _route(self, query: AggregateQuery) -> Route:
        """Give each table, cheapest first, what is left of the span. Only `explain` goes on when none is left."""
        verdicts = dict(self._candidates.refused)
        ranked: list[tuple[Match, list[Span]]] = []
        route = Route(query, gaps=[query.span] if query.span else [])
        for candidate in sorted(self._candidates.usable.values(), key=self._cost):
            if route.pieces and not route.gaps and not query.explain:
                break
            try:
                match, covered = self._offer(query, candidate)
            except UnusableError as error:
                verdicts[candidate.contents.table.name] = str(error)
                continue
            spans = self._without_gaps(candidate, covered & Span(match.fits_from))
            ranked.append((match, spans))
            verdicts[match.table.name] = self._why_limited(match, covered)
            if not match.caveat:
                self._take(route, *ranked[-1])
        # Before refusing, try tables with a caveat, and try without a table that leaves edges which no other covers.
        ranked.sort(key=lambda each: bool(each[0].caveat))
        for skipped in range(len(ranked) if route.gaps else 0):
            other = Route(query, gaps=[query.span])
            for offer in ranked[skipped:]:
                self._take(other, *offer)
            route = other if route.gaps and not (skipped and other.gaps) else route
        if ranked and not route.pieces:
            route.pieces.append((ranked[0][0], []))
        route.is_served = bool(ranked)
        for match, spans in (each for each in route.pieces if each[1]):
            verdicts[match.table.name] = "used" + "".join(f" {self._text(span)}" for span in spans if span != Span())
        route.verdicts = {name: verdicts[name] or "another table is cheaper to read" for name in sorted(verdicts)}
        return route

    def _route_each_total(self, query: AggregateQuery) -> Route:
        """Route each total to the tables that are best for it. They give an empty partial result for the others."""
        by_tables = defaultdict(list)
        for total in query.totals:
            alone = self._route(replace(query, only=(total,)))
            by_tables[tuple(match.table for match, _ in alone.pieces)].append(total)
        route = Route(query)
        for totals in by_tables.values():
            part = self._route(replace(query, only=tuple(totals)))
            for match, spans in part.pieces:
                own = dict(zip(totals, match.total_sqls, strict=True))
                total_sqls = tuple(own.get(each) or empty_partial(self._engine, query, each) for each in query.totals)
                route.pieces.append((replace(match, total_sqls=total_sqls), spans))
            route.gaps += part.gaps if part.pieces else [Span()]
            route.is_served &= bool(part.pieces)
            route.verdicts = part.verdicts | {
                name: why for name, why in route.verdicts.items() if why.startswith("used")
            }
        return route

    def _offer(self, query: AggregateQuery, candidate: Candidate) -> tuple[Match, Span]:
        """Return the table's match, and the span for which it has every event. Raises UnusableError."""
        is_own = candidate.contents is self._candidates.own
        if self._own_expiry and not is_own:
            raise UnusableError(self._own_expiry)
        match = match_table(self._engine, query, candidate)
        if (is_own and query.as_stored) or (query.span == Span() and self._survives_ttl_grouping(match)):
            return match, Span()
        covered = Span(BEGINNING if self._own_expiry else self._covered_from(candidate, match.columns))
        needs_rows = not is_own and (query.as_stored or self._candidates.derived)
        return match, covered & query.inner & self._with_all_rows if needs_rows else covered

    @cached_property
    def _with_all_rows(self) -> Span:
        """The span in which the dataset's own table still has every event that a rollup may count."""
        own, table, time = (
            Candidate(self._candidates.own, self._candidates.own),
            self._dataset.table,
            self._dataset.time,
        )
        columns = match_table(self._engine, self._query, own).columns
        limits = [*(each.at for each in table.ttl_rules), *filter(None, (table.columns[name].ttl for name in columns))]
        by = {name for each in limits for name in columns_of(substitute(each, own.contents.values))}
        if not by <= (columns_of(time.expr) if time else set()):
            raise UnusableError(f"rows expire from {table.name.table} by another column than the query's time")
        if self._has_far_rows:
            raise UnusableError(f"{table.name.table} has a time outside the years 1970 to 2104")
        starts = [self._unexpired_from(own, columns), filled_from(self._journal, own.contents, columns)]
        # Rows also go by DROP PARTITION, which on a server may be sent by others.
        for each in self._candidates.usable.values():
            if time and each.contents.totals is not None and (key := time_key(each, time, self._axis)):
                starts.append(outlived_until(self._engine, table, time.expr, each.contents.table, key, self._now))
        return Span(max(starts))

    def _survives_ttl_grouping(self, match: Match) -> bool:
        """Tell whether `TTL ... GROUP BY` has taken from the dataset's own table only detail that the query ignores."""
        table, journal = match.table, self._journal
        if match.candidate.contents is not self._candidates.own or any(column.ttl for column in table.stored):
            return False
        survives = survives_ttl_grouping(
            table, [*match.groups, *match.conditions], [each.value for each in match.total_sqls]
        )
        return (
            survives and not former_ttls(journal, table.name) and not coverage_start(journal, table.name, match.columns)
        )

    def _without_gaps(self, candidate: Candidate, covered: Span) -> list[Span]:
        return reduce(subtract_span, [*self._gaps(candidate), *self._misplaced(candidate)], [covered])

    def _misplaced(self, candidate: Candidate) -> list[Span]:
        time = self._dataset.time
        if not (self._has_far_rows and time and (key := time_key(candidate, time, self._axis))):
            return []
        is_time = key.bucket != MOMENT and type_of(self._engine, candidate.contents.table, key.stored).is_time
        return misplaced(self._engine, self._dataset.table, time.expr, key, self._now) if is_time else []

    def _gaps(self, candidate: Candidate) -> tuple[Span, ...]:
        """Return the table's recorded gaps. The dataset's own table defines the right answer, so it has none."""
        return (
            ()
            if candidate.contents is self._candidates.own
            else self._candidates.gaps.get(candidate.contents.table.name, ())
        )

    def _take(self, route: Route, match: Match, covered: list[Span]) -> None:
        offered = (gap & span for gap in route.gaps for span in covered if gap & span)
        taken = list(filter(None, (self._aligned(match.time, each) for each in offered)))
        route.pieces += [(match, taken)] if taken else []
        for span in taken:
            route.gaps = subtract_span(route.gaps, span)

    def _aligned(self, key: TimeKey | None, span: Span) -> Span:
        if key and self._axis:
            return self._axis.whole_buckets(key.bucket, span)
        return span if span == Span() else NEVER

    @cached_property
    def _own_expiry(self) -> str:
        """Why no rollup can be used, if rows expire regardless of their time: rollups would still count them."""
        try:
            self._unexpired_from(Candidate(self._candidates.own, self._candidates.own), frozenset())
        except UnusableError as error:
            return str(error)
        return ""

    def _unexpired_from(self, candidate: Candidate, columns: frozenset[str]) -> int:
        return unexpired_from(self._journal, *self._with_time(candidate), self._axis, columns, self._now)

    def _with_time(self, candidate: Candidate) -> tuple[Contents, Expr | None]:
        """Return the table's contents, and the dataset's time over the same base."""
        time = self._dataset.time
        # That a column of the dataset's table is derived from its time may show only in the views that fill it.
        is_own = candidate.contents is self._candidates.own
        contents = (
            self._candidates.own_by_base[-1]
            if is_own and self._candidates.own.table.keeps_every_row
            else candidate.contents
        )
        moment = substitute(time.expr, (contents if is_own else candidate.wanted).values) if time else None
        return contents, moment

    def _covered_from(self, candidate: Candidate, columns: frozenset[str]) -> int:
        filled = filled_from(self._journal, candidate.contents, columns)
        if self._axis is None and filled != BEGINNING:
            if candidate.contents is not self._candidates.own:
                raise UnusableError("it lacks events from before it was made")
            filled = BEGINNING
        return max(self._unexpired_from(candidate, columns), filled)

    def _cost(self, candidate: Candidate) -> tuple[bool, float, float]:
        """Rank rollups before raw rows, and rollups by their rows for each second of time."""
        if candidate.contents.totals is None:
            return True, candidate.contents is not self._candidates.own, 0
        key = time_key(candidate, self._dataset.time, self._axis)
        width = self._axis.width(key.bucket) if self._axis and key else float("inf")
        return False, _density(self._engine, candidate, key, width, self._now), -width

    def _rank(self, route: Route) -> tuple[bool, bool, bool, float]:
        """Rank routes without gaps first, and then by the costliest table that is the main one for some total."""
        firsts = {
            n: match for match, _ in reversed(route.pieces) for n, each in enumerate(match.total_sqls) if each.is_own
        }
        has_rows, density, _ = max((self._cost(match.candidate) for match in firsts.values()), default=(True, 0, 0))
        return not route.is_served, bool(route.gaps), has_rows, density

    def _with_events(self, gap: Span) -> list[Span]:
        """Return the parts of `gap`, which no usable table covers, that may have events.

        If the request has no `from`, the time before a covered part counts only when some table shows an event there.
        """
        if self._axis is None:
            return [gap]
        probe, gaps = EventProbe(self._engine, self._candidates, self._dataset, self._axis), [gap]
        unexpired = {}
        for candidate in self._candidates.usable.values():
            with suppress(UnusableError):
                whole = self._without_gaps(candidate, Span(self._covered_from(candidate, frozenset())))
                unexpired[candidate] = Span(undeleted_from(*self._with_time(candidate), self._axis, self._now))
                for span in [each & covered for each in gaps for covered in whole]:
                    gaps = subtract_span(gaps, span) if probe.proves_empty(candidate, span) else gaps
        is_open = self._query.is_open
        return [
            each
            for each in gaps
            if not is_open
            or each.end >= self._query.span.end
            or any(each & gap for candidate in unexpired for gap in self._gaps(candidate))
            or probe.finds_events(unexpired, each)
        ]

    def _why_limited(self, match: Match, covered: Span) -> str:
        span = self._query.span
        if match.caveat:
            return match.caveat
        if covered.start > span.start:
            return f"it has every event only {self._text(covered)}"
        if recorded := next(filter(None, (span & gap for gap in self._gaps(match.candidate))), None):
            return f"a statement changed its events {self._text(recorded)}, which could not be computed again"
        if any(span & each for each in self._misplaced(match.candidate)):
            return "some of its buckets have events from years that their type cannot hold"
        if match.fits_from > span.start:
            return f"its buckets fit the request's only {self._text(Span(match.fits_from))}"
        aligned = self._aligned(match.time, span)
        if match.time and match.time.bucket != MOMENT and aligned != span:
            return (
                f"it has whole buckets only {self._text(aligned)}" if aligned else "the range has no whole bucket of it"
            )
        return ""

    def _refusal(self, route: Route, gap: Span) -> str:
        what = "the events" if gap == Span() else f"the events {self._text(gap)}"
        reasons = (
            f"{name.table}: {why.replace('used', 'it has them', why.startswith('used'))}"
            for name, why in route.verdicts.items()
        )
        has_recorded_gap = any(
            gap & each for candidate in self._candidates.usable.values() for each in self._gaps(candidate)
        )
        cause = ", for a statement changed rows of that time that could not be computed again" * has_recorded_gap
        if not cause and self._has_expired(gap):
            cause = ", for they have expired"
        return "; ".join([f"no table holds {what} in the detail that the request needs{cause}", *reasons])

    def _has_expired(self, gap: Span) -> bool:
        own = Candidate(self._candidates.own, self._candidates.own)
        return not self._own_expiry and self._unexpired_from(own, frozenset()) > gap.start

    def _text(self, span: Span) -> str:
        bounds = zip(("from", "to" if span.start != BEGINNING else "before"), span, strict=True)
        return " ".join(
            f"{word} {at.isoformat()}" for word, moment in bounds if (at := datetime_of(moment, self._query.zone))
        )


@lru_cache(maxsize=256)
def _density(engine: Engine, candidate: Candidate, key: TimeKey | None, width: float, minute: int) -> float:
    """Return the table's rows for each second. A table with no time key is taken to span ten years."""
    table = candidate.contents.table
    if key is None:
        return float(engine.value(f"SELECT count() FROM {table.name.sql}")) / (3650 * 86400)
    first, last = (f"toInt64(toDateTime({each}({key.stored.sql})))" for each in ("min", "max"))
    rows, seconds = engine.rows(f"SELECT count(), {last} - {first} FROM {table.name.sql}")[0]
    return float(rows / (seconds + width + 1 / SECOND))
