"""A dataset over a pipeline, requests to it, and the plain SQL that answers each."""

import json
from datetime import datetime
from zoneinfo import ZoneInfo

from generated.rollups import dimensions
from generated.times import ZONES, iso

_GRAINS = {
    "minute": ("toStartOfMinute", 0.02),
    "hour": ("toStartOfHour", 1),
    "day": ("toDate", 24),
    "week": ("toMonday", 168),
    "month": ("toStartOfMonth", 720),
    "quarter": ("toStartOfQuarter", 2160),
    "year": ("toStartOfYear", 8760),
}
"""Each grain's function, and about its hours."""
_FILTERS = {
    "shop": [("=", "a"), ("!=", "b"), ("in", ["a", "B"])],
    "buyer": [("in", [1, 2, 257]), ("in", [1, 2]), (">", 2), ("not in", [3])],
    "cohort": [("=", 2), ("<=", 1)],
    "chain": [("=", "b")],
    "is_bulk": [("=", 1)],
    "is_dear": [("=", 0)],
    "weekday": [(">=", 6)],
}


def _measures(pipeline):
    own = {f"{each.name}_{measure.name}": measure.sql() for each in pipeline.rollups for measure in each.measures}
    return {"events": "count()", "units": "sum(qty)", "mean_units": "avg(qty)", "total_worth": "sum(worth)"} | own


def dataset_toml(pipeline, table, where):
    def section(pairs):
        return "".join(f"{name} = {json.dumps(sql)}\n" for name, sql in pairs.items() if sql)

    known = {name: sql for name, (sql, _) in dimensions(pipeline.source).items()}
    head = section({"table": table, "time": pipeline.source.time, "where": where})
    return f"{head}[dimensions]\n{section(known)}[measures]\n{section(_measures(pipeline))}"


def _bound(chance, moments, zone):
    local = datetime.fromisoformat(iso(chance.choice(moments))).astimezone(ZoneInfo(zone))
    fields = [("microsecond", 0), ("second", 0), ("minute", 0), ("hour", 0), ("day", 1)]
    return int(local.replace(**dict(fields[: chance.choice([0, 2, 3, 4, 4, 5])])).timestamp() * 1000)


def draw_request(chance, pipeline, moments, where, project_zone):
    """The arguments of `query`, with moments for the range. Most requests are near to what one rollup holds."""
    is_useful = [each.engine != "Replacing" and pipeline.lineage(each)[0].filter == where for each in pipeline.rollups]
    [rollup] = chance.choices(pipeline.rollups, [1 + 4 * each for each in is_useful])
    root, is_near = pipeline.lineage(rollup)[0], chance.random() < 0.85
    measures = [f"{root.name}_{each.name}" for each in root.measures] if is_near else list(_measures(pipeline))
    fields = list(rollup.dimensions if is_near else _FILTERS)
    bucket_zones = [key.bucket.zone or pipeline.source.zone for key in rollup.keys]
    zone = chance.choice([None, chance.choice(ZONES), *bucket_zones, *bucket_zones])
    if pipeline.source.ttl and chance.random() < 0.5:  # Most requests for older times are rightly refused.
        moments = sorted(moments)[len(moments) // 2 :]
    start, end = sorted(_bound(chance, moments, zone or project_zone) for _ in range(2))
    hours = rollup.keys[0].bucket.hours if rollup.keys and chance.random() < 0.7 else 0
    grains = [name for name, (_, length) in _GRAINS.items() if length >= max(hours, 24 * pipeline.source.has_dates)]
    return {
        "measures": chance.sample(measures, chance.randint(1, min(3, len(measures)))),
        "dimensions": [name for name in fields if chance.random() < 0.4],
        "filters": [(name, *chance.choice(_FILTERS[name])) for name in fields if chance.random() < 0.2],
        "grain": chance.choice([None, None, *grains[:2], *grains]),
        "timezone": zone,
        "from_": start if chance.random() < 0.5 else None,
        "to": end if start < end and chance.random() < 0.4 else None,
    }


def arguments(request):
    return {name: iso(value) if name in ("from_", "to") else value for name, value in request.items() if value}


def plain_query(pipeline, request, table, where, project_zone):
    """Its columns are the time, the dimensions, the measures and a count. A date counts as its midnight."""
    source, zone = pipeline.source, request["timezone"] or project_zone
    known = {name: sql for name, (sql, _) in dimensions(source).items()}
    groups = [known[name] for name in request["dimensions"]]
    if grain := request["grain"]:
        groups.insert(0, f"{_GRAINS[grain][0]}({source.time}{'' if source.has_dates else f', {zone!r}'})")
    time = f"toDateTime({source.time}, '{zone}')" if source.has_dates else source.time
    if source.has_dates:  # Where a clock skips midnight, the engine's own conversion falls on the day before.
        time = f"if(toDate({time}) < {source.time}, {time} + 3600, {time})"
    moment = f"toUnixTimestamp64Milli(toDateTime64({time}, 3))"
    conditions = [
        where or "1",
        *(f"({known[name]}) {op} {value!r}" for name, op, value in request["filters"]),
        *(f"{moment} {op} {request[name]}" for name, op in [("from_", ">="), ("to", "<")] if request[name]),
    ]
    columns = [*groups, *(_measures(pipeline)[name] for name in request["measures"]), "count()"]
    grouping = f" GROUP BY {', '.join(groups)}" if groups else ""
    return f"SELECT {', '.join(columns)} FROM {table} WHERE {' AND '.join(conditions)}{grouping}"
