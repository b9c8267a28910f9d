"""Run the queries of one dataset request, and make an `Answer` of their rows."""

from dataclasses import replace
from datetime import date
from functools import lru_cache
from typing import Any

from rollhouse import result
from rollhouse.errors import EngineError, UnanswerableError
from rollhouse.project.settings import Settings
from rollhouse.query.calendar import start_of
from rollhouse.query.composing import Composer
from rollhouse.query.request import Request
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.build_sql import FAR_BUCKET, Regrouping, sql_for_empty_bucket, sql_for_route
from rollhouse.query.routing.rollups import Rollups
from rollhouse.query.routing.router import Route
from rollhouse.query.row_order import Row
from rollhouse.query.time_axis import datetime_of
from rollhouse.result import Answer, Explanation, Read
from rollhouse.sql.engine import Engine

_start_of = lru_cache(maxsize=10_000)(start_of)


class Answering:
    def __init__(
        self, engine: Engine, settings: Settings, rollups: Rollups, query: AggregateQuery, request: Request
    ) -> None:
        self._engine, self._settings, self._rollups = engine, settings, rollups
        self._query, self._request, self._most = query, request, settings.queries.max_rows
        self._asked: list[tuple[Route, str, dict[str, str]]] = []

    def answer(self) -> Answer:
        query, request = self._query, self._request
        composer = Composer(query, request, self._ask, self._run, self._most)
        if request.fill or request.compare or request.top or query.dataset.windows.keys() & query.measures.keys():
            rows = composer.rows()[request.offset :]
        else:
            rows = self._ask(query, None, (self._most if request.limit is None else request.limit) + 1, request.offset)
        if len(rows) > self._most and request.limit is None:
            raise UnanswerableError(f"the answer has more than {self._most:,} rows; narrow it, or give a limit")
        width, kept = len(composer.columns), rows[: request.limit]
        if request.grain:
            kept = [(_start_of(row[0], query.zone), *row[1:]) for row in kept]
        totals = self._totals() if request.totals else None
        return Answer(
            tuple(composer.columns),
            [row[:width] for row in kept],
            read=self._reads(),
            truncated=len(kept) < len(rows),
            explanation=self._explanation() if request.explain else None,
            totals=totals,
        )

    def _totals(self) -> dict[str, Any]:
        request = self._request.model_copy(update={"top": None, "other": False, "fill": False, "order": []})
        composer = Composer(replace(self._query, grain=None, groups={}), request, self._ask, self._run, self._most)
        return dict(zip(composer.columns, composer.rows()[0], strict=True))

    def _ask(self, query: AggregateQuery, regrouping: Regrouping | None, limit: int, offset: int = 0) -> list[Row]:
        seconds = self._settings.queries.max_seconds
        route = self._rollups.best_route(query.dataset.table, lambda _: iter([query]), seconds, as_stored=False)
        sql, parameters = sql_for_route(self._engine, route, limit, offset, regrouping)
        self._asked.append((route, sql, parameters))
        rows = self._run(sql, parameters)
        # Without groups there is a row even for no events, in which the engine gives `max` its type's zero.
        if query.groups or not query.dataset.table.has_parts or all(each.traits.has_zero for each in query.totals):
            return rows
        may_be_empty = rows and any(map(_is_zero, rows[0]))
        if not may_be_empty or self._run(sql, parameters, empty_result_for_aggregation_by_empty_set=1):
            return rows
        return [] if query.having else [self._run(sql_for_empty_bucket(query))[0][1:]]

    def _run(self, sql: str, parameters: dict[str, str] | None = None, **more: int) -> list[Row]:
        limits = self._settings.queries
        settings = {**limits.settings, "max_execution_time": limits.max_seconds, **result.SETTINGS, **more}
        try:
            return result.read_result(self._engine.output(sql, result.FORMAT, parameters or {}, settings)).rows
        except EngineError as error:
            if error.kind == "FUNCTION_THROW_IF_VALUE_IS_NON_ZERO" and str(error).startswith(FAR_BUCKET):
                raise UnanswerableError(FAR_BUCKET) from None
            raise

    def _reads(self) -> tuple[Read, ...]:
        database, zone = self._settings.database, self._query.zone
        pieces = (piece for route, *_ in self._asked for piece in route.pieces)
        return tuple(
            Read(table=name.short(database), from_=datetime_of(span.start, zone), to=datetime_of(span.end, zone))
            for span, name in sorted({(span, match.table.name) for match, spans in pieces for span in spans})
        )

    def _explanation(self) -> Explanation:
        verdicts = [each for route, *_ in self._asked for each in route.verdicts.items()]
        verdicts += [each for each in verdicts if each[1].startswith("used")]
        return Explanation(
            sql=";\n".join(sql for _, sql, _ in self._asked),
            parameters={name: value for *_, parameters in self._asked for name, value in parameters.items()},
            tables={name.short(self._settings.database): why for name, why in verdicts},
        )


def _is_zero(value: object) -> bool:
    return value.year <= 1970 if isinstance(value, date) else value is not None and not value
