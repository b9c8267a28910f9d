"""Apply a change while events flow: plan it, fill the shadow tables, swap them in, and run the mutations.

If the process is killed at any point, the next `apply` goes on where it was.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, nullcontext, suppress
from dataclasses import replace

from rollhouse.change import pause, replaced_tables
from rollhouse.change.apply import backfill, by_shard, other_writers, shadow_tables
from rollhouse.change.plan.change import Change
from rollhouse.change.plan.planner import plan_change
from rollhouse.errors import ChangeRefusedError, EngineError
from rollhouse.model.pipeline import Pipeline
from rollhouse.project.settings import Settings
from rollhouse.reports import Plan, Progress, Step
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import Name, literal
from rollhouse.state.records import Mark
from rollhouse.targets import database_engines, dictionaries
from rollhouse.targets.ddl import Ddl, DialectFor
from rollhouse.targets.target import Target
from rollhouse.verify.parts import wait_for_mutations
from rollhouse.verify.stale import stale_tables


def show(target: Target, settings: Settings, change: Change, dialect: DialectFor | None = None) -> Plan:
    """Return the plan to show: what an interrupted change has left to do, and then the steps of this one.

    Raise ChangeRefusedError if the target could never run them.
    """
    other_writers.refuse_final_views(target, settings, change.differences.new)
    left = [
        Step(action="finish", name=table.short(settings.database), reason="it was interrupted", sql=(sql,))
        for sql, table in target.journal.pending_mutations.all().items()
    ]
    if not change.fills and target.engine.value(f"EXISTS DATABASE {target.places.change}"):
        left.append(Step(action="drop", name=target.places.change, reason="left by a change that was interrupted"))
    spelt, unswapped = (
        change.in_dialect(dialect or target.dialect),
        other_writers.filled_in_place(target, settings, change),
    )
    database_engines.refuse_unsupported(target.engine, (ddl for ddl in spelt.swap if ddl.subject not in unswapped))
    shown = spelt.plan
    return replace(shown, steps=(*left, *shown.steps))


def apply(
    target: Target,
    settings: Settings,
    wanted: Pipeline,
    progress: Progress,
    *,
    forced: Mapping[Name, str] = {},
    allow_drop: bool = False,
    verify: bool = True,
    is_repair: bool = False,
    marks: Sequence[Mark] = (),
) -> Plan:
    """Deploy `wanted`, and return the plan that was carried out. The caller makes sure that no other change runs.

    See `plan_change` for `forced` and `is_repair`. `verify` checks each shadow table before the swap, and `marks` are
    committed with it.
    """
    other_writers.undo_interrupted(target)
    if stale_tables(target.journal, wanted) and (busy := wait_for_mutations(target, wanted.tables)):
        raise ChangeRefusedError(
            f"an ALTER of {busy[0]} has yet to finish, so nothing was changed; see system.mutations"
        )
    change = plan_change(target, settings, wanted, forced, is_repair=is_repair)
    shown = show(target, settings, change)
    if change.losses and not allow_drop:
        advice = (
            "delete those rows with `rollhouse sql`, if they are wrong" if is_repair else "--allow-drop accepts that"
        )
        raise ChangeRefusedError("\n".join([*change.losses, f"nothing was changed; {advice}"]))
    if _resume_views(target, settings, change.views_to_resume):
        return apply(
            target,
            settings,
            wanted,
            progress,
            forced=forced,
            allow_drop=allow_drop,
            verify=verify,
            is_repair=is_repair,
            marks=marks,
        )
    other_writers.refuse_inexact(target, settings, change)
    tables = (Ddl(name, fill.table.definition.sql) for name, fill in change.fills.items())
    views = (Ddl(view.name, view.definition.sql) for fill in change.fills.values() for view in fill.views)
    target.refuse_hidden_secrets([*change.swap, *tables, *views])
    if change.swap:
        target.refuse_unless_ready(wanted, change.swap)
    if target.engine.login:  # A reload mends a dictionary that has no login, or one whose password has changed.
        deployed = target.managed()
        dictionaries.reload(target, (name for name in deployed.dictionaries if deployed.definitions[name].lacks_login))
    # Each of the next two steps makes a part of the change, so the rest is planned again.
    if change.prerequisites:
        created = [target.journal.managed.add(ddl.subject) for ddl in change.prerequisites]
        target.commit(
            [mark for mark in change.marks if mark in created], change.in_dialect(target.dialect).prerequisites
        )
        change = plan_change(target, settings, wanted, forced, is_repair=is_repair)
    if other_writers.add_views(target, settings, change, progress):
        change = plan_change(target, settings, wanted, forced, is_repair=is_repair)
    change.marks += marks

    def fill_all() -> None:
        for fill in change.fills.values():
            if fill.table.has_parts:
                backfill.backfill(target, change, fill, progress)
                if verify:
                    progress(f"verifying {fill.table.name}", 0, 1)
                    backfill.check_result(target.engine, change, fill, int(time.time()) + 1)
        if change.fills:
            progress("swapping", 0, 1)

    if target.shards:
        by_shard.fill_and_swap(target, target.shards, change, progress, allow_drop=allow_drop)
    else:
        # If arrivals cannot be collected, there must be none.
        holds_intake = not target.views_fill_materialized and shadow_tables.copies_materialized(change)
        with target.between_batches(changes_schema=True) if holds_intake else nullcontext():
            fill_and_swap(target, change, fill_all, allow_drop=allow_drop)
    _run_mutations(target, progress)
    replaced_tables.drop_expired(target, settings.keep_replaced_days)
    return shown


def _resume_views(target: Target, settings: Settings, views: Sequence[Name]) -> bool:
    """Resume paused views with their old SQL, and tell whether any could be. One that cannot leaves a gap."""
    resumed = False
    for name in views:
        with suppress(ChangeRefusedError):
            pause.switch(target, settings, name, on=True)
            resumed = True
    return resumed


def fill_and_swap(
    target: Target,
    change: Change,
    fill_all: Callable[[], None],
    *,
    allow_drop: bool,
    at_first_fence: Callable[[], None] = lambda: None,
) -> None:
    """Create the shadow tables, call `fill_all`, and swap them in. A change that cannot succeed is undone.

    `at_first_fence` is called between two batches, at the moment of the snapshots. A resumed change is past that.
    """
    engine, journal = target.engine, target.journal
    begun = journal.begun_change.get()
    is_resumed = bool(change.fills and begun and begun["fingerprint"] == change.fingerprint)
    if not is_resumed and (begun or engine.value(f"EXISTS DATABASE {target.places.change}")):
        abandon(target)
    try:
        if change.fills and not is_resumed:
            shadow_tables.create_tables(engine, change)
            with target.between_batches(changes_schema=True):
                sources = (view.source for fill in change.fills.values() for view in fill.views)
                target.watch_inserts({*change.fills, *sources} & change.differences.old.tables.keys())
                shadow_tables.start_capturing(engine, change)
                at_first_fence()
                tables = [str(name) for name, fill in change.fills.items() if fill.table.has_parts]
                begun = {"fingerprint": change.fingerprint, "facts": change.answers, "tables": tables}
                journal.commit([journal.begun_change.set(begun)])
        fill_all()
        if change.swap or change.marks:
            _swap(target, change, allow_drop)
    except (ChangeRefusedError, EngineError) as error:
        if isinstance(error, EngineError) and is_transient(error):
            raise
        abandon(target)
        if isinstance(error, EngineError):
            raise ChangeRefusedError(f"the new tables cannot be filled, so nothing was changed: {error}") from None
        raise


def abandon(target: Target) -> None:
    """Undo a change that has not been swapped in."""
    with target.between_batches(changes_schema=True):
        shadow_tables.tear_down(target.engine, target.journal)
        target.stop_watching_inserts()


def _swap(target: Target, change: Change, allow_drop: bool) -> None:
    """At the second fence, make one commit that adds the arrivals to the shadow tables and decides the swap."""
    engine, journal = target.engine, target.journal
    stored = [name for name, fill in change.fills.items() if fill.table.has_parts]
    views = shadow_tables.view_names(engine)
    ddl = [*(Ddl(view, f"DROP TABLE IF EXISTS {view.sql} SYNC") for view in views), *change.swap]
    with closing(target.new_stage()) as stage:
        for name in stored:
            stage.prepare(target.places.shadow(name))
        with target.between_batches(changes_schema=True):
            if change.fills and not journal.begun_change.get():
                raise ChangeRefusedError("a statement changed the tables while they were being rebuilt; try again")
            if change.fills and (written := target.foreign_insert()):
                raise ChangeRefusedError(
                    f"something other than Rollhouse inserted into {written} during the change, which could then miss "
                    "rows or count them twice; nothing was changed. Stop that writer for the change, or declare "
                    "`other_writers`"
                )
            if not allow_drop:
                change.refuse_new_rows(engine)
            shadow_tables.stage_arrivals(stage, change)
            target.commit([*change.marks_at_swap(journal), *journal.without_change()], ddl, stage)
            dictionaries.reload_loaded(target, change.differences.new.definitions.keys())
    engine.execute(f"DROP DATABASE IF EXISTS {target.places.change} SYNC")
    target.stop_watching_inserts()


def _run_mutations(target: Target, progress: Progress) -> None:
    """Run the mutations that the journal lists, from this change or an interrupted one. Intake goes on."""
    engine, journal = target.engine, target.journal
    pending = journal.pending_mutations
    for sql, (database, table) in pending.all().items():
        where = f"database = {literal(database)} AND table = {literal(table)}"
        if engine.value(f"EXISTS {Name(database, table).sql}"):
            with ThreadPoolExecutor(1) as pool:
                parts = engine.value(f"SELECT count() FROM system.parts WHERE active AND {where}")
                work = pool.submit(engine.execute, f"{sql} SETTINGS mutations_sync = {target.mutations_sync}")
                while not wait([work], 0.2).done:
                    left = engine.value(f"SELECT sum(parts_to_do) FROM system.mutations WHERE {where}")
                    progress(f"updating the parts of {database}.{table}", max(0, parts - left), parts)
            if (error := work.exception()) and not _may_yet_finish(error):
                # A mutation that fails would be tried for ever, and hold up all later ones.
                engine.execute(f"KILL MUTATION {target.on_all_nodes()} WHERE {where} AND latest_fail_reason != ''")
                journal.commit([pending.remove(sql)])
            work.result()
        journal.commit([pending.remove(sql)])


def _may_yet_finish(error: BaseException) -> bool:
    """Tell whether a mutation has only met a passing fault, or a replica that is down."""
    is_waiting = isinstance(error, EngineError) and error.kind == "UNFINISHED" and "are inactive" in str(error)
    return is_waiting or is_transient(error)
