"""What `unique` declares: a table of the keys that a source has seen, and the view that fills it.

They are a part of the pipeline, so the keys are committed with their batch, backfilled and replayed.
"""

from collections.abc import Iterator

from rollhouse.model.pipeline import FEEDER_PREFIX, SEEN_PREFIX, Pipeline, Table, View
from rollhouse.project.settings import Unique
from rollhouse.sql.expr import Call, Expr, Ref, columns_of, subexpressions
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.select import Feature


def statements(source: Name, unique: Unique) -> Iterator[str]:
    """Yield the CREATE statements. Small granules and blocks keep a look-up cheap however many keys there are."""
    seen = Name(source.database, SEEN_PREFIX + source.table)
    texts = ", ".join(f"toString({quote(name)})" for name in unique.key)  # So that a key outlasts a change of type.
    ttl = f"TTL __seen + INTERVAL {unique.within} SECOND" if unique.within else ""
    yield (
        f"CREATE TABLE {seen.sql} (__key UInt128 CODEC(NONE), __seen DateTime) ENGINE = MergeTree ORDER BY __key {ttl} "
        "SETTINGS index_granularity = 256, min_compress_block_size = 4096"
    )
    yield (
        f"CREATE MATERIALIZED VIEW {Name(seen.database, FEEDER_PREFIX + seen.table).sql} TO {seen.sql} AS SELECT "
        f"reinterpretAsUInt128(sipHash128(toString(tuple({texts})))) AS __key, now() AS __seen "
        f"FROM {source.sql}"
    )


def seen_view(pipeline: Pipeline, source: Name) -> View | None:
    """Return the view that records the keys of `source`, if it has `unique`. `source` may be a replay's copy."""
    views = (view for view in pipeline.views_from(source) if SEEN_PREFIX in view.destination.table)
    return next((view for view in views if view.destination.database == source.database), None)


def never_replaces(pipeline: Pipeline, table: Table, *, for_good: bool) -> bool:
    """Tell whether `unique` keeps a Replacing table from getting two rows with one key.

    With `for_good`, a `unique` that forgets its keys after a time does not count.
    """
    return table.is_replacing and _are_unique(pipeline, table.name, set(table.key), for_good)


def _are_unique(pipeline: Pipeline, table: Name, keys: set[Expr], for_good: bool) -> bool:
    """Tell whether no two rows that reach `table` can have the same `keys`."""
    views = pipeline.views_into(table)
    if (seen := seen_view(pipeline, table)) and not views:
        is_lasting = seen.destination in pipeline.tables and not pipeline.tables[seen.destination].ttl_rules
        return (is_lasting or not for_good) and all(
            Ref(name) in keys for name in columns_of(seen.select.outputs["__key"])
        )
    if (
        len(views) != 1
        or views[0].is_final
        or views[0].select.group_by is not None
        or views[0].select.features - {Feature.ARRAY_JOIN}
    ):
        return False
    outputs = views[0].select.outputs
    above = {outputs[key.name] for key in keys if isinstance(key, Ref) and key.name in outputs}
    is_numbered = any(isinstance(p, Call) and p.name == "arrayEnumerate" for key in above for p in subexpressions(key))
    return (is_numbered or not views[0].select.features) and _are_unique(pipeline, views[0].source, above, for_good)
