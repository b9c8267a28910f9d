"""Carry out `verify`, and with `--repair` rebuild the tables that differ from their rows or are stale."""

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rollhouse.change import pause
from rollhouse.change.apply import applier
from rollhouse.change.plan import planner
from rollhouse.change.plan.fills import Fill
from rollhouse.change.plan.patch import Patch
from rollhouse.errors import ChangeRefusedError
from rollhouse.project.settings import Settings
from rollhouse.reports import Progress, Step, TableVerdict, Verification
from rollhouse.sql.quoting import Name
from rollhouse.state.values import DIFFERED
from rollhouse.targets.target import Target
from rollhouse.verify.parts import wait_for_mutations
from rollhouse.verify.slices import slicing_of
from rollhouse.verify.stale import gap_marks, gaps_with, stale_marks, stale_tables
from rollhouse.verify.tables import TableResult
from rollhouse.verify.verdicts import verify_and_record
from rollhouse.verify.view_chains import stored_chains


def verify_and_repair(
    target: Target, settings: Settings, names: Sequence[Name], progress: Progress, *, repair: bool
) -> Verification:
    """Verify the tables in `names`, or all. With `repair`, rebuild those that are wrong, and verify them again."""
    began = time.time()
    results = target.retrying(lambda: verify_and_record(target, settings, names, progress, locates=repair))
    if repair and target.may_write() and _turn_into_gaps(target, results):
        results = verify_and_record(target, settings, names, progress, locates=True)
    verdicts = {name: each.verdict for name, each in results.items()}
    if not (repair and (wrong := _tables_to_rebuild(target, verdicts))):
        return Verification(tables=tuple(verdicts.values()))
    with target.change_lock:
        wanted = target.managed()
        # A table that is stale but not proved wrong, and cannot be rebuilt without a loss, holds up no other.
        unproved = {name for name in wrong if verdicts[name].status != "differing"}
        fills = planner.plan_change(target, settings, wanted, wrong, is_repair=True).fills if unproved else {}
        unrepairable = {name: fills[name].losses[0] for name in unproved & fills.keys() if fills[name].losses}
        forced = {name: reason for name, reason in wrong.items() if name not in unrepairable}
        stale = stale_tables(target.journal, wanted).values()
        is_outdated = any(each.raised > began and each.reason != DIFFERED for each in stale)
        steps, parts = (
            _rebuild(target, settings, forced, {} if is_outdated else results, progress) if forced else ((), {})
        )
    again = [name for name in results if name in wanted.below([*forced, *unrepairable])]
    for name, second in verify_and_record(target, settings, again, progress, within=parts).items():
        first = results[name].outcome if name in parts and second.verdict.status == "exact" else None
        verdicts[name] = replace(second.verdict, keys=first.keys - first.surplus) if first else second.verdict
    if stuck := min(unrepairable.keys() & stale_tables(target.journal, wanted).keys(), default=None):
        raise ChangeRefusedError(
            f"{stuck.table} stays stale, for a rebuild would lose {unrepairable[stuck]}. Any other table has been "
            "repaired. To rebuild it from the rows that are left, TRUNCATE it and repair again"
        )
    return Verification(tables=tuple(verdicts.values()), repaired=tuple(sorted(step.name for step in steps)))


def _rebuild(
    target: Target,
    settings: Settings,
    forced: Mapping[Name, str],
    results: Mapping[Name, TableResult],
    progress: Progress,
) -> tuple[Sequence[Step], Mapping[Name, str]]:
    """Rebuild `forced` and all below. Return the steps, and what `applier.patch` does."""
    wanted = target.managed()
    if not (target.spans_nodes(wanted.tables) or target.paused_views() or wait_for_mutations(target, wanted.tables, 0)):
        change = planner.plan_change(target, settings, wanted, forced, is_repair=True)
        applier.refuse_losses(change, is_repair=True)
        found = {name: _patch_for(target, fill, results.get(name)) for name, fill in change.fills.items()}
        change.patches = {name: patch for name, patch in found.items() if patch}
        begun = target.journal.begun_change.get()
        if change.patches and not (begun and begun["fingerprint"] == change.fingerprint):
            change.fingerprint = uuid.uuid4().hex
            return change.steps, applier.patch(target, settings, change, progress)
    return applier.apply(target, settings, wanted, progress, forced=forced, is_repair=True).steps, {}


def _patch_for(target: Target, fill: Fill, result: TableResult | None) -> Patch | None:
    """Return the slices in which a table may be wrong, or None if it is not known that the others are right."""
    journal, pipeline, table = target.journal, target.deployed(), fill.table
    slicing = slicing_of(table, stored_chains(pipeline, table.name))
    if not (result and result.outcome and slicing) or result.verdict.status == "not checkable":
        return None
    is_sliced_alike = (planned := slicing_of(table, fill.chains)) and planned.number == slicing.number
    if not is_sliced_alike or journal.coverage_starts.has(table.name):
        return None
    staleness = stale_tables(journal, pipeline).get(table.name)
    if not staleness or staleness.reason == DIFFERED or result.has_all_columns:
        return Patch(slices=result.outcome.slices)
    # The columns that were not compared may be wrong in all of the time that a statement touched.
    source = fill.chains[0].table
    times = {source.time, *(source.columns.get(name) for rule in source.ttl_rules for name in rule.columns)}
    if not (slicing.time and staleness.span and times == {slicing.time}):
        return None
    return Patch(slices=result.outcome.slices | slicing.touching(target.engine, staleness.span))


def resume(target: Target, settings: Settings, name: Name) -> None:
    """Resume a source or a view. One with FINAL catches up as a repair would. The caller holds the change lock."""
    view = target.deployed().views.get(pause.deployed_name(target, name))
    if view and view.is_final and view.name in target.paused_views():
        forced = {view.destination: f"{view.name} was paused"}
        applier.apply(target, settings, target.managed(), lambda *_: None, forced=forced, is_repair=True)
    else:
        pause.switch(target, settings, name, on=True)


def _turn_into_gaps(target: Target, tables: Iterable[Name]) -> bool:
    """Record a gap in place of the staleness of each table that cannot be recomputed. Tell whether there was any."""
    journal, pipeline = target.journal, target.deployed()
    with target.between_batches(to_repair=True):
        stale = stale_tables(journal, pipeline)
        lost = {name: stale[name] for name in tables if name in stale and not stored_chains(pipeline, name)}
        gaps = gaps_with(journal, pipeline, lost)
        journal.commit([*stale_marks(journal, pipeline, dict.fromkeys(lost)), *gap_marks(journal, gaps)])
    return bool(lost)


def _tables_to_rebuild(target: Target, verdicts: Mapping[Name, TableVerdict]) -> dict[Name, str]:
    """Return the tables to rebuild, each with the reason.

    A table is left out if it is compared with an archive beside it that a statement has changed, since it is not at
    fault.
    """
    pipeline = target.deployed()
    stale = stale_tables(target.journal, pipeline)
    paused = {each.destination for each in target.paused_views().values()}
    changed = {name for name, staleness in stale.items() if staleness.reason != DIFFERED}
    wrong = {}
    for name, verdict in verdicts.items():
        inputs = {chain.table.name for chain in stored_chains(pipeline, name)}
        is_misjudged = name not in changed and any(name not in pipeline.below([each]) for each in inputs & changed)
        if verdict.status == "differing" and not is_misjudged:
            wrong[name] = "it differs"
        elif name in stale and inputs and name not in paused and not is_misjudged:
            wrong[name] = "it is stale"
    return wrong
