"""Turn a dataset request into an aggregate query, checking its names and what its caller may see."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

from rollhouse.errors import ForbiddenError, InputError, UnknownNameError
from rollhouse.model.coverage import BEGINNING, END, Span
from rollhouse.query.dataset import Dataset, Field
from rollhouse.query.declaration import OTHER, TIME
from rollhouse.query.filters import Condition
from rollhouse.query.previous_period import SUFFIX
from rollhouse.query.relative_times import relative_range, relative_time
from rollhouse.query.request import Request
from rollhouse.query.routing.aggregate_query import AggregateQuery
from rollhouse.query.routing.row_facts import NEAR
from rollhouse.query.scope import Caller
from rollhouse.query.time_axis import TimeAxis
from rollhouse.sql.engine import Engine


def resolve_request(engine: Engine, dataset: Dataset, request: Request, caller: Caller) -> AggregateQuery:
    """Check a request against the dataset and the caller's rights. Raises InputError or ForbiddenError."""
    conditions = caller.within(dataset)
    zone = request.timezone or engine.timezone
    axis = TimeAxis(engine.local, dataset.time.type.bare, zone) if dataset.time else None
    query = AggregateQuery(dataset, zone, axis, _span(axis, request, zone) if axis else Span(), {}, (), {})
    groups: dict[str, Field] = {}
    if request.grain or request.start or request.end or request.range or request.compare:
        if not axis:
            raise InputError(f"the dataset {dataset.name} declares no time, so it takes no grain, from or to")
        if axis.has_dates and request.grain and not request.grain.is_of_days:
            raise InputError(f"the time of {dataset.name} is a date, so its finest grain is day")
        groups |= {TIME: query.bucket(request.grain)} if request.grain else {}
    earlier = {name + SUFFIX for name in request.measures if request.compare}
    if twice := (earlier | ({OTHER} if request.other else set())) & {*request.measures, *request.dimensions}:
        raise InputError(f"the answer would have two columns named {min(twice)}")

    def visible(name: str, verb: str) -> Field:
        if dataset.dimensions[name].mask and not caller.may_unmask:
            raise ForbiddenError(f"{name} is masked, and cannot be {verb} without unmask")
        return dataset.dimensions[name]

    for name in request.dimensions:
        found = _named("dimension", name, dataset.dimensions, dataset)
        groups[name] = found if caller.may_unmask else found.masked
    measures = {name: _named("measure", name, dataset.measures, dataset).expr for name in request.measures}
    having = []
    for each in request.filters:
        found = _named("field", each.field, {**dataset.dimensions, **dataset.measures}, dataset)
        try:
            if each.field in dataset.dimensions:
                conditions.append(Condition.of(visible(each.field, "filtered"), each.op, each.value, zone))
                continue
            having.append((each.field, Condition.of(found, each.op, each.value, zone)))
            measures[each.field] = found.expr
        except ValueError as error:
            raise InputError(f"the filter on {each.field}: {error}") from None
    if having and request.fill:
        raise InputError("fill cannot be used with a filter on a measure, whose buckets it would bring back")
    if having and request.totals:
        raise InputError("totals cannot be used with a filter on a measure, for they would not be those of the rows")
    for name in (each.field for each in request.order):
        if name in dataset.dimensions:
            visible(name, "ordered by")
        if name in dataset.measures:
            measures[name] = dataset.measures[name].expr
        elif name not in groups and name not in earlier:
            raise UnknownNameError.among("column to order by", name, [*groups, *dataset.measures], "")
    is_near = all(each in (BEGINNING, END) or NEAR.start <= each <= NEAR.end for each in query.span)
    if not is_near and (request.compare or dataset.windows.keys() & measures.keys()):
        raise InputError("windows and comparisons need a range within the years 1970 to 2104")
    return replace(
        query,
        groups=groups,
        conditions=tuple(conditions),
        measures=measures,
        having=tuple(having),
        grain=request.grain,
        order=tuple(request.order),
        is_open=not (request.start or request.range),
        explain=request.explain,
    )


def _named(kind: str, name: str, fields: Mapping[str, Field], dataset: Dataset) -> Field:
    if name in fields:
        return fields[name]
    if name == TIME:
        raise InputError("for time, give a grain, from or to")
    if name in {*dataset.dimensions, *dataset.measures}:
        raise InputError(f"{name} is a {'measure' if name in dataset.measures else 'dimension'}, not a {kind}")
    raise UnknownNameError.among(kind, name, fields, f"{dataset.name} declares none")


def _span(axis: TimeAxis, request: Request, zone: str) -> Span:
    now = datetime.now(ZoneInfo(zone))

    def aware(bound: datetime | str | None) -> datetime | None:
        if isinstance(bound, str):
            return relative_time(bound, now)
        return bound and (bound if bound.tzinfo else bound.replace(tzinfo=now.tzinfo))

    start, end = relative_range(request.range or "", now) or (aware(request.start), aware(request.end))
    if start and end and start.timestamp() > end.timestamp():
        raise InputError("from is later than to")
    return Span(axis.rounded(start) if start else BEGINNING, axis.rounded(end) if end else END)
