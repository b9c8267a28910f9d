"""Changes to a pipeline's SQL. Each gives the new pipeline, which may be the same."""

from dataclasses import replace

from generated.rollups import FILTERS, dimensions, draw_key, draw_measure, draw_rollup, draw_rollup_ttl
from generated.source import ALIASES, MATERIALIZED, draw_raw_ttl


def _root(chance, pipeline):
    return chance.choice([each for each in pipeline.rollups if not pipeline.parent(each)])


def _with_source(pipeline, **changes):
    return replace(pipeline, source=replace(pipeline.source, **changes))


def change_measure(chance, pipeline):
    rollup = _root(chance, pipeline)
    first, *others = rollup.measures
    if first.value and chance.random() < 0.6:
        first = replace(first, value=chance.choice(["toInt64(qty) * 100", "worth", "made"]))
    else:
        first = draw_measure(chance, first.name, rollup.engine)
    return pipeline.with_rollup(replace(rollup, measures=(first, *others)))


def add_measure(chance, pipeline):
    rollup = _root(chance, pipeline)
    added = draw_measure(chance, f"added{len(rollup.measures)}", rollup.engine)
    return pipeline.with_rollup(replace(rollup, measures=(*rollup.measures, added)))


def change_filter(chance, pipeline):
    return pipeline.with_rollup(replace(_root(chance, pipeline), filter=chance.choice([None, *FILTERS])))


def change_bucket(chance, pipeline):
    rollup = chance.choice(pipeline.rollups)
    if not rollup.keys:
        return pipeline
    first, *others = rollup.keys
    key = draw_key(chance, first.name, pipeline.input_type(rollup))
    is_alike = key.type.startswith("Date") == first.type.startswith("Date")
    return pipeline.with_rollup(replace(rollup, keys=(key, *others))) if is_alike else pipeline


def add_dimension(chance, pipeline):
    rollup = _root(chance, pipeline)
    added = chance.choice([name for name in dimensions(pipeline.source) if name not in rollup.dimensions])
    return pipeline.with_rollup(replace(rollup, dimensions=(*rollup.dimensions, added)))


def change_partition(chance, pipeline):
    return pipeline.with_rollup(replace(chance.choice(pipeline.rollups), partition=chance.choice(["", "toYYYYMM"])))


def change_rollup_ttl(chance, pipeline):
    rollup = chance.choice(pipeline.rollups)
    return pipeline.with_rollup(replace(rollup, ttl=chance.choice([None, draw_rollup_ttl(chance, pipeline, rollup)])))


def add_rollup(chance, pipeline):
    return pipeline.with_rollup(draw_rollup(chance, pipeline))


def change_alias(chance, pipeline):
    """An archive keeps computed values in plain columns, whose old values rightly stay."""
    return pipeline if pipeline.source.has_archive else _with_source(pipeline, alias=chance.choice(ALIASES))


def change_materialized(chance, pipeline):
    return pipeline if pipeline.source.has_archive else _with_source(pipeline, materialized=chance.choice(MATERIALIZED))


def change_type(chance, pipeline):
    """Each new type holds all the values that events have."""
    change = chance.choice([{"qty": "Int64"}, {"buyer": "UInt64"}, {"price": "Decimal(18, 2)"}, {"delta": "Int32"}])
    return _with_source(pipeline, types=pipeline.source.types | change)


def change_raw_key(chance, pipeline):
    return _with_source(pipeline, order=chance.choice(["(shop, id)", "(shop, buyer, ts)"]))


def change_raw_ttl(chance, pipeline):
    ttl = chance.choice([None, draw_raw_ttl(chance, pipeline.source.order)])
    return _with_source(pipeline, ttl=ttl) if pipeline.is_recent else pipeline


_EDITS = [
    *[change_measure, change_alias, change_raw_ttl] * 2,
    *(add_measure, change_filter, change_bucket, add_dimension, change_partition, change_rollup_ttl, add_rollup),
    *(change_materialized, change_type, change_raw_key),
]


def draw_edit(chance, pipeline):
    """The name of an edit that changes something, and the pipeline after it."""
    while True:
        edit = chance.choice(_EDITS)
        if (edited := edit(chance, pipeline)).sql() != pipeline.sql():
            return edit.__name__, edited
