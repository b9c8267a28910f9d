"""`Rollups`: the routes of datasets and of SQL, kept for as long as the warehouse's state allows."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from rollhouse.errors import UnanswerableError
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.candidates import Candidates, TableStates
from rollhouse.query.routing.router import Route, Router, valid_until
from rollhouse.query.routing.row_facts import RowSearch, defaulted_dates, is_far
from rollhouse.targets.target import Target
from rollhouse.verify.stale import stale_tables
from rollhouse.verify.view_chains import stored_chains

_MOST_ROUTES = 1000


class Rollups:
    """Safe to share between threads."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._routes: dict[tuple[object, ...], Route] = {}
        self._candidates = lru_cache(maxsize=256)(self._find_candidates)
        self._search = lru_cache(maxsize=256)(self._new_search)

    def best_route(
        self,
        table: Table,
        queries: Callable[[Candidates], Iterator[AggregateQuery]],
        seconds: float,
        *,
        as_stored: bool,
    ) -> Route:
        """Return the first route that rollups answer, or else the first. Raises UnanswerableError if there is none.

        `queries` yields the ways to state one question. The route stays right for a query of so many `seconds`.
        """
        first: Route | UnanswerableError | None = None
        for candidates in self._each_candidates(table, as_stored=as_stored):
            for query in queries(candidates):
                try:
                    route = self._route(candidates, query, valid_until(seconds))
                except UnanswerableError as error:
                    first = first or error
                    continue
                if not route.reads_raw_rows:
                    return route
                first = first or route
        assert first
        if isinstance(first, UnanswerableError):
            raise first
        return first

    def _each_candidates(self, table: Table, *, as_stored: bool) -> Iterator[Candidates]:
        """A sender may give a column with a DEFAULT another value, so that is relied on last, and after a search."""
        pipeline, states = self._target.pipeline, self._states(as_stored=as_stored)
        yield self._candidates(pipeline, table, states, frozenset())
        dates = defaulted_dates(pipeline, table) if table.keeps_every_row and pipeline.views_from(table.name) else {}
        searches = {name: self._search(pipeline, table, condition) for name, condition in dates.items()}
        if derived := frozenset(name for name, each in searches.items() if not each.finds_any(within_seconds=0)):
            yield self._candidates(pipeline, table, states, derived)

    def _route(self, candidates: Candidates, query: AggregateQuery, until: int) -> Route:
        """Dashboards repeat their requests, so routes are cached."""
        key = candidates, until, (has_far_rows := self._has_far_rows(candidates, query)), *query.identity
        if route := self._routes.get(key):
            return route
        target = self._target
        route = Router(target.engine, target.journal, candidates, query, until, has_far_rows=has_far_rows).route()
        if len(self._routes) >= _MOST_ROUTES:
            self._routes = {}
        is_small = sum(len(each.values) for each in query.conditions) < 1000
        if is_small and not route.gaps:  # Whether a gap is empty depends on the rows.
            self._routes[key] = route
        return route

    def _has_far_rows(self, candidates: Candidates, query: AggregateQuery) -> bool:
        table, time = query.dataset.table, query.dataset.time
        if not (time and time.type.bare.name in ("Date32", "DateTime64") and table.has_parts):
            return False
        search = self._search(self._target.pipeline, table, is_far(time.expr))
        return len(candidates.usable) > 1 and search.finds_any(within_seconds=1)

    def _states(self, *, as_stored: bool) -> TableStates:
        journal, pipeline = self._target.journal, self._target.pipeline
        paused, had_a_ttl = frozenset(journal.paused_views.all()), frozenset(journal.former_ttls.all())
        direct, leftover = journal.written_directly.all(), journal.leftover_rows.all()
        # A stale table that cannot be repaired has a gap from the start.
        causes = {
            n: each
            for n, each in stale_tables(journal, pipeline).items()
            if stored_chains(pipeline, n) or not each.span
        }
        stale = frozenset((name, each.reason) for name, each in causes.items())
        outliving = frozenset(pipeline.below(name for name, each in causes.items() if not each.had_every_row))
        unsettled = frozenset((name, tuple(spans)) for name, spans in journal.gaps.all().items())
        foreign = pipeline.tables.keys() - journal.managed.all() | journal.unverified.all() if as_stored else ()
        return TableStates(paused, direct, leftover, had_a_ttl, stale, outliving, unsettled, frozenset(foreign))

    def _find_candidates(self, _: Pipeline, table: Table, states: TableStates, derived: frozenset[str]) -> Candidates:
        return Candidates(self._target.engine, self._target.deployed(), states, table, derived)

    def _new_search(self, pipeline: Pipeline, table: Table, condition: str) -> RowSearch:
        return RowSearch(self._target.engine, pipeline, table, condition)
