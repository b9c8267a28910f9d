"""Send one event through a scratch copy of the pipeline, and report what each view makes of it."""

import time
from dataclasses import replace
from graphlib import TopologicalSorter

from rollhouse.change.apply import applier
from rollhouse.errors import EngineError, InputError
from rollhouse.ingest.batch import Batch
from rollhouse.ingest.formats import json_scanner
from rollhouse.ingest.writer import Writer
from rollhouse.model.pipeline import Pipeline, Table, View, declared_name, stores_seen_keys
from rollhouse.model.totals import conjuncts
from rollhouse.project.catalog import build_pipeline
from rollhouse.project.project import Project
from rollhouse.reports import Trace, TraceStep
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import columns_of, show
from rollhouse.sql.quoting import Name, quote
from rollhouse.targets.target import Target

_MOST_ROWS = 20


def trace(writer: Writer, target: Target, project: Project, table: str | None, event: bytes) -> Trace:
    """Deploy the project to `target`, an empty scratch warehouse, and send `event` to `table` or the best match.

    Null tables are deployed as MergeTree, so that their rows can be shown.
    """
    settings, schema = project.settings, project.read_schema()
    declared = schema.pipeline
    engine, database = target.engine, settings.database
    storing = {
        n: t.definition.with_engine("MergeTree ORDER BY tuple()") for n, t in declared.tables.items() if t.is_null
    }
    applier.apply(target, settings, build_pipeline({**declared.definitions, **storing}), lambda *_: None)
    pipeline = target.pipeline
    source = project.resolve(table, pipeline) if table else _guess_source(writer, declared, event)
    batch = Batch(pipeline.table(source).name, [event], lambda _: "the event")
    if topic := schema.subscriptions.get(source):
        batch = replace(batch, virtual=lambda name, rows: [_virtual(name, topic.topics[0])] * len(rows))
    receipt = writer.write(batch)
    if (events := len(receipt.messages) + len(receipt.rejections) + len(receipt.repeats)) != 1:
        raise InputError(f"a trace takes one event, and this has {events}")
    if receipt.rejections:
        return Trace(source=source.short(database), rejected=receipt.rejections[0].reason)
    below = pipeline.below([source])
    order = TopologicalSorter({name: [view.source for view in pipeline.views_into(name)] for name in below})
    steps = []
    for view in (view for name in order.static_order() if name in below for view in pipeline.views_from(name)):
        if not stores_seen_keys(view.name):
            outputs = {column.name: column.type.name for column in view.definition.columns}
            rows = _rows(engine, f"({view.definition.select_sql({})})", outputs) if _count(engine, view.source) else []
            step = TraceStep(
                view=declared_name(view.name).short(database),
                source=view.source.short(database),
                destination=view.destination.short(database),
                rows=rows,
                dropped=None if rows else _why_no_rows(engine, view, database),
            )
            steps.append(step)
    stored = _rows(engine, source.sql, _shown_columns(pipeline.tables[source]))
    return Trace(source=source.short(database), rows=stored, ignored=tuple(receipt.ignored), steps=tuple(steps))


def _virtual(name: str, topic: str) -> object:
    """Return a plausible value for one of a Kafka table's virtual columns."""
    if name.startswith("_timestamp"):
        return int(time.time() * 1000)
    return {"_topic": topic.encode(), "_partition": 0, "_offset": 0, "_key": b""}.get(name, [])


def _guess_source(writer: Writer, declared: Pipeline, event: bytes) -> Name:
    """Return the source whose columns match the event's fields best."""
    roots = [name for name, table in declared.tables.items() if table.has_parts or table.is_null]
    roots = [name for name in roots if not declared.views_into(name)]
    pieces = json_scanner.scan_message(event.decode(errors="surrogateescape"), binary=False)
    if not roots or (len(roots) > 1 and pieces and pieces[0].fault):
        raise InputError(f"{pieces[0].fault}: {pieces[0].detail}" if roots else "no table takes events")
    fields = pieces[0].fields if pieces else ()
    scores = {name: writer.matcher(name).fits(fields) for name in roots}
    best = [name for name in roots if scores[name] == max(scores.values())]
    if len(best) != 1:
        raise InputError(f"name the event's table with --table: {', '.join(map(str, best))}")
    return best[0]


def _why_no_rows(engine: Engine, view: View, database: str) -> str:
    """Explain why a view wrote nothing. If one condition of its WHERE is the cause, name it with its values."""
    if not _count(engine, view.source):
        return f"nothing reached {view.source.short(database)}"
    if view.is_final and not engine.value(f"SELECT count() FROM {view.source.sql} FINAL"):
        return "it is a deletion, which takes back what the key's current row has added"
    lookups = ", ".join(sorted(name.short(database) for name in view.lookups))
    empty = f"; {lookups} is empty in this copy" if lookups else ""
    for condition in sorted(conjuncts(view.select.where), key=show):
        names = sorted(columns_of(condition))
        values = "".join(f", toString({quote(name)})" for name in names)
        try:
            rows = engine.rows(f"SELECT ifNull({condition.sql}, 0){values} FROM {view.source.sql}")
        except EngineError:
            continue  # It reads a joined column.
        if rows and not any(row[0] for row in rows):
            seen = ", ".join(f"{name} is {value!r}" for name, value in zip(names, rows[0][1:], strict=True))
            looks_up = "dict" in condition.sql.lower() or "SELECT" in condition.sql
            return f"dropped by the filter {show(condition)}" + (f": {seen}" if seen else "") + empty * looks_up
    return f"dropped by {' or '.join(sorted(each.value for each in view.select.features)) or 'its query'}{empty}"


def _shown_columns(table: Table) -> dict[str, str]:
    return {each.name: each.type.name for each in table.stored if each.insertable or not each.name.startswith("_")}


def _rows(engine: Engine, source: str, types: dict[str, str]) -> list[dict[str, str | None]]:
    """Return some rows of the table expression `source` as text. An aggregate's state is shown as its value."""
    values = (
        f"finalizeAggregation({quote(n)})" if type == "AggregateFunction" else quote(n) for n, type in types.items()
    )
    rows = engine.rows(f"SELECT {', '.join(f'toString({value})' for value in values)} FROM {source} LIMIT {_MOST_ROWS}")
    return [dict(zip(types, row, strict=True)) for row in rows]


def _count(engine: Engine, table: Name) -> int:
    return int(engine.value(f"SELECT count() FROM {table.sql}"))
