"""Apply changes below tables that other applications write to, on a server.

The fence does not stop those writers. A view can still be added exactly: by the engine's atomic POPULATE, or by a
cut-over on a column of arrival times. Nothing that they feed can be rebuilt or replaced.
"""

import time

from rollhouse.change.plan.change import Change
from rollhouse.change.plan.differences import Differences
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import Pipeline, View, creation_order, declared_name
from rollhouse.project.settings import Settings
from rollhouse.reports import Progress
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, quote, quote_all
from rollhouse.targets.target import Target
from rollhouse.verify.view_chains import ViewChain, chain_query

CUT_OVER_SECONDS = 3
"""How far ahead the cut-over lies, and how long after it an insert may take to begin."""
_INSERTS_OLDER_THAN = (
    "SELECT count() FROM system.processes WHERE query_kind = 'Insert' AND elapsed > now64() - toDateTime64({}, 3)"
)


def refuse_inexact(target: Target, settings: Settings, change: Change) -> None:
    """Refuse a change that could miss rows or count them twice, or that touches an object Rollhouse cannot alter."""
    old, new = change.differences.old, change.differences.new
    touched = {ddl.subject for ddl in change.swap}
    if manual := sorted(name for name in touched if name in old.replicated or declared_name(name) in old.inner_tables):
        form = "replicated" if manual[0] in old.replicated else "a view without TO that Rollhouse did not create"
        raise ChangeRefusedError(
            f"{declared_name(manual[0])} is {form}, and has to be changed by hand; nothing was changed"
        )
    if old.sharded and not target.shards:
        raise ChangeRefusedError("these tables are spread over a cluster; set `cluster` for the target")
    shared = _shared_tables(target, settings, old)
    replaced = [name for name in touched & old.views.keys() & new.views.keys() if old.views[name].source in shared]
    rebuilt = [name for name in change.fills if name in old.tables and name in {*shared, *new.below(shared)}]
    if name := next(iter(sorted(rebuilt) + sorted(replaced)), None):
        raise ChangeRefusedError(
            f"other applications write to the tables above {name}, so it cannot be replaced without a gap or a double "
            "count. Add a table under a new name and drop this one later; or stop them, and unset `other_writers`"
        )
    for view in _views_over_shared(target, settings, change):
        source = old.tables[view.source]
        if target.spans_nodes([source.name]):
            raise ChangeRefusedError(
                f"{view.name} cannot be filled exactly while others write to other nodes; stop them"
            )
        if not (source.keeps_every_row or source.is_rollup):
            raise ChangeRefusedError(
                f"{view.name} cannot be filled exactly: {source.name} does not keep what others write"
            )
        if not target.has_atomic_populate and settings.source(source.name).cut_over not in source.columns:
            raise ChangeRefusedError(
                f"{view.name} cannot be filled exactly while others write: this server has no atomic POPULATE. "
                f"Set `cut_over` for {source.name} to a column that holds each row's time of arrival"
            )


def refuse_final_views(target: Target, settings: Settings, wanted: Pipeline, *, is_cluster: bool = False) -> None:
    """Refuse a view with FINAL whose source gets rows that do not pass through one stage, under the fence."""
    for view in (view for view in wanted.views.values() if view.is_final):
        above = [name for name in wanted.tables if view.source in wanted.below([name])]
        if shared := sorted(target.written_by_others(settings).intersection(above)):
            why = f"other applications, or the engine's Kafka reader, write to {shared[0]}"
        elif is_cluster or target.spans_nodes(wanted.below(above)):
            why = "the rows go to several nodes, and no single commit covers those"
        else:
            continue
        raise ChangeRefusedError(
            f"{declared_name(view.name)} reads {view.source} with FINAL, so each row has to be compared with the "
            f"one that it replaces, in the same commit; but {why}. Give the view REFRESH EVERY instead"
        )


def filled_in_place(target: Target, settings: Settings, change: Change) -> list[Name]:
    """Return the tables that `add_views` fills under their own names, so that they need no swap."""
    return change.differences.new.below(view.destination for view in _views_over_shared(target, settings, change))


def add_views(target: Target, settings: Settings, change: Change, progress: Progress) -> bool:
    """Create and fill the new tables below those that others write to, and tell whether there were any.

    The lower views are created first, so that filling the top table fills them all.
    """
    if not (new_views := _views_over_shared(target, settings, change)):
        return False
    engine, old, new = target.engine, change.differences.old, change.differences.new
    tables = filled_in_place(target, settings, change)
    lower = [view.name for name in tables for view in new.views_from(name)]
    if others := [
        view for name in tables for view in new.views_into(name) if view.name not in lower and view not in new_views
    ]:
        raise ChangeRefusedError(
            f"{others[0].name} and a view over a shared table feed one new table; add them in turn"
        )
    names = [
        name for name in creation_order(new.definitions) if name in (*tables, *lower) and name not in old.definitions
    ]
    created = [*names, *(view.name for view in new_views)]
    with target.between_batches(changes_schema=True):
        target.journal.commit([target.journal.populating.set(created)])
        for name in names:
            engine.execute(f"CREATE DATABASE IF NOT EXISTS {quote(name.database)}; {new.definitions[name].sql}")
        for view in new_views:
            progress(f"filling {view.destination}", 0, 1)
            if column := settings.source(view.source).cut_over:
                try:
                    _cut_over(engine, change.differences, view, column)
                except ChangeRefusedError:
                    undo_interrupted(target)
                    raise
            else:
                engine.output_for_user(view.definition.populating().sql, "TSV", "default")
        target.journal.commit([target.journal.populating.remove(), *map(target.journal.managed.add, created)])
    return True


def undo_interrupted(target: Target) -> None:
    """Drop what an interrupted `add_views` has created. Neither POPULATE nor a cut-over can resume."""
    if created := target.journal.populating.get():
        with target.between_batches(changes_schema=True):
            for name in reversed(created):
                target.engine.execute(f"DROP TABLE IF EXISTS {name.sql} SYNC")
            target.journal.commit([target.journal.populating.remove()])


def _cut_over(engine: Engine, diff: Differences, view: View, column: str) -> None:
    """Create a view that takes the rows from a moment ahead on, insert the earlier rows, and then lift its filter."""
    source = diff.old.tables[view.source]
    moment = engine.value("SELECT toUnixTimestamp(now())") + CUT_OVER_SECONDS
    from_moment_on = f"{quote(source.name.table)}.{quote(column)} >= toDateTime({moment})"
    engine.execute(view.definition.filtered(source.name, from_moment_on).sql)
    created = engine.value("SELECT toFloat64(now64())")
    if engine.value(f"SELECT count() FROM {source.name.sql} WHERE {quote(column)} >= {moment} AND now() < {moment}"):
        raise ChangeRefusedError(f"{source.name} has rows whose {column} is in the future, so it is no time of arrival")
    # An insert that began before the view was created does not see it, and so has to end before the moment.
    while (found := engine.rows(f"SELECT now() >= {moment}, ({_INSERTS_OLDER_THAN.format(created)})")[0]) != [0, 0]:
        if found[0]:
            raise ChangeRefusedError(
                f"an insert that began before {view.name} was there may have run into the cut-over, and its later rows "
                "would be missed; nothing was changed, so try again"
            )
        time.sleep(0.1)
    # Wait for every insert that may still bring a row from before the moment.
    deadline = moment + CUT_OVER_SECONDS
    while engine.value(f"SELECT now() < {deadline} OR ({_INSERTS_OLDER_THAN.format(deadline)})"):
        time.sleep(0.1)
    columns = {name: name for name, each in source.columns.items() if each.kind != "EPHEMERAL"}
    rows = f"(SELECT {quote_all(columns)} FROM {source.name.sql} WHERE {quote(column)} < toDateTime({moment}))"
    query = chain_query(diff.new, ViewChain(source, columns, (view,)), rows)
    outputs = quote_all(view.select.outputs)
    engine.execute(f"INSERT INTO {view.destination.sql} ({outputs}) SELECT {outputs} FROM ({query})")
    engine.execute(f"ALTER TABLE {view.name.sql} MODIFY QUERY {view.definition.select_sql({})}")


def _shared_tables(target: Target, settings: Settings, pipeline: Pipeline) -> set[Name]:
    """Return the tables that others write to, and all below them. The engine's Kafka tables can be stopped."""
    return set(pipeline.below(target.written_by_others(settings, with_kafka_engine=False) & pipeline.tables.keys()))


def _views_over_shared(target: Target, settings: Settings, change: Change) -> list[View]:
    """Return the views that lead from a shared table to a new one."""
    old = change.differences.old
    shared = _shared_tables(target, settings, old)
    views = (view for name, fill in change.fills.items() if name not in old.tables for view in fill.views)
    return [view for view in views if view.source in shared]
