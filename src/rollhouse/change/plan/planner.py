"""Plan the change from what is deployed to the pipeline that is wanted. `plan` shows it, and `apply` carries it out.

1. `differences` finds the objects that differ, and the tables that an ALTER can change in place.
2. `fills` chooses the tables to build anew, and the stored rows that each is filled from.
3. `history` adds the old rows that cannot be recomputed and are carried over, or else reports their loss.
4. `steps` writes the DDL.
5. Last come the journal's records of what each table can then be trusted for: coverage, staleness, gaps, row counts.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping

from rollhouse.change.plan.change import Change
from rollhouse.change.plan.coverage_starts import CoverageStarts, starts_at
from rollhouse.change.plan.differences import Differences, drift
from rollhouse.change.plan.fills import CarryOver, Fill, FillPlanner, RowOrigins
from rollhouse.change.plan.history import History
from rollhouse.change.plan.steps import StepWriter
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.coverage import NEVER, SECOND, Span
from rollhouse.model.pipeline import Pipeline, stores_seen_keys
from rollhouse.project.settings import Settings
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.state.values import DIFFERED, Staleness
from rollhouse.targets.target import Target
from rollhouse.verify import row_counts
from rollhouse.verify.stale import combined, gap_marks, stale_marks, stale_tables


def is_deployed(target: Target, wanted: Pipeline) -> bool:
    """Tell whether Rollhouse manages just the objects of `wanted`, and each is deployed as it is declared."""
    managed = target.journal.managed.all()
    return managed == wanted.definitions.keys() and not any(drift(target.deployed(), wanted, managed))


def plan_change(
    target: Target,
    settings: Settings,
    wanted: Pipeline,
    forced: Mapping[Name, str] = {},
    *,
    is_repair: bool = False,
    is_replay: bool = False,
) -> Change:
    """Return the change that deploys `wanted`. It also recomputes each `forced` table, for the reason given.

    A repair takes the stored rows as right, even if some were deleted. A replay fills the tables from a source's log,
    and so reads no stored rows.
    """
    journal, diff = target.journal, Differences.between(target, settings, wanted)
    if foreign := sorted(diff.changed - diff.managed):
        raise ChangeRefusedError(
            f"{foreign[0]} exists, and was not made by Rollhouse; rename or drop it, or declare it as it is"
        )
    fingerprint, begun = _fingerprint(diff, forced), journal.begun_change.get()
    change = Change(
        target.places, diff, fingerprint, begun["facts"] if begun and begun["fingerprint"] == fingerprint else {}
    )
    stale = stale_tables(journal, diff.old)
    history = History(target, settings, diff, change.answers, is_repair=is_repair)
    origins = _row_origins(journal, diff, stale, is_repair=is_repair)
    change.fills = _decide_fills(diff, forced, origins, _read_nothing if is_replay else history.carry_over)
    # A table that is not recomputed lacks the events that came while its view was missing.
    incomplete = wanted.below(view.destination for view in diff.missing_views if view.destination not in change.fills)
    change.marks += [starts_at(journal, name, history.now) for name in incomplete]
    StepWriter(target.engine, journal, settings.database, history, change).write()
    change.views_to_resume = _views_to_resume(change)
    change.marks += CoverageStarts(journal, diff, history).marks(change.fills)
    change.marks += [*_staleness_marks(journal, change, stale), *_row_count_marks(journal, diff.old, wanted)]
    return change


def _fingerprint(diff: Differences, forced: Mapping[Name, str]) -> str:
    digests = [sorted(each.digest for each in pipeline.definitions.values()) for pipeline in (diff.old, diff.new)]
    inputs = [digests, sorted(forced), sorted(diff.renamed.items()), sorted(diff.paused)]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _row_origins(
    journal: Journal, diff: Differences, stale: Mapping[Name, Staleness], *, is_repair: bool
) -> RowOrigins:
    return RowOrigins(
        written_directly=journal.written_directly.all()
        | {view.destination for view in diff.old.views.values() if diff.is_foreign(view)}
        | {name for name, each in stale.items() if each.has_own_rows and not is_repair},
        with_leftover_rows=journal.leftover_rows.all() | {view.destination for view in diff.missing_views},
        unfit_as_archive={view.destination for view in diff.paused.values()}
        | {name for name, each in stale.items() if each.reason != DIFFERED},
    )


def _decide_fills(
    diff: Differences, forced: Mapping[Name, str], origins: RowOrigins, carry_over: CarryOver
) -> dict[Name, Fill]:
    """Return the tables to build. Each round may reach more paused views, whose destinations are then built too."""
    old, new = diff.old.tables, diff.new.tables
    keys_for_ever = (name for name, table in new.items() if stores_seen_keys(name) and not table.ttl_rules)
    forced = {**{n: "keys no longer expire" for n in keys_for_ever if n in old and old[n].ttl_rules}, **forced}
    while True:
        fills = FillPlanner(diff, forced, origins, carry_over).fills
        # A paused view whose tables change cannot catch up from its buffer, so its destination is recomputed.
        touched = {*diff.changed, *diff.dropped, *fills}
        affected = (view for view in diff.paused.values() if {view.name, view.source, view.destination} & touched)
        also_forced = {view.destination: f"{view.name} was paused" for view in affected}
        if also_forced.keys() <= forced.keys():
            return fills
        forced = also_forced | forced


def _read_nothing(fill: Fill, fills: Mapping[Name, Fill]) -> None:
    """Make a fill of a replay, which gets all of its rows from the source's log."""
    fill.chains, fill.losses, fill.lacks_earlier_events = [], [], False


def _views_to_resume(change: Change) -> list[Name]:
    diff = change.differences
    recomputed = {name for name, fill in change.fills.items() if not fill.is_copy}
    carrying = {name for name in recomputed if change.fills[name].carried}
    return sorted(
        name
        for name, view in diff.paused.items()
        if not view.is_final
        and view.destination in recomputed
        and carrying.intersection(diff.new.below([view.destination]))
    )


def _staleness_marks(journal: Journal, change: Change, stale: Mapping[Name, Staleness]) -> list[Mark]:
    """Clear each stale table that is recomputed, and record its gaps.

    Rows that are carried over stay as wrong as they were. So where they overlap an earlier gap, or the stale time of
    the table or of one above it, that time is a gap. A table also gets the gaps of those that it is filled from.
    """
    old, new = change.differences.old, change.differences.new
    recomputed = {name: fill for name, fill in change.fills.items() if not fill.is_copy}
    paused = {old.views[name].destination: Staleness("it was paused", Span()) for name in change.views_to_resume}
    stale = combined(stale, paused)
    # A table that carries over the buckets of deleted rows still differs from the rows above it, and stays stale.
    resolved = [name for name in stale if not (name in recomputed and recomputed[name].outlives_deleted_rows)]
    before = journal.gaps.all()
    gone = [name for name in before if name not in new.tables]
    gaps: dict[Name, list[Span]] = {name: [] for name in [*gone, *recomputed]}
    for name, fill in recomputed.items():
        wrong = [*before.get(name, ()), *(stale[each].span for each in resolved if name in new.below([each]))]
        carried = Span(end=fill.recomputed_from * SECOND) if fill.carried else NEVER
        gaps[name] += [span & carried for span in wrong]
        inputs = (chain.table.name for chain in fill.chains)
        gaps[name] += [span for each in inputs for span in gaps.get(each, before.get(each, ()))]
    cleared = dict.fromkeys(name for name in resolved if name in recomputed or name not in new.tables)
    changed = {name: spans for name, spans in gaps.items() if any(spans) or name in before}
    return [*(stale_marks(journal, old, cleared) if cleared else []), *gap_marks(journal, changed)]


def _row_count_marks(journal: Journal, old: Pipeline, new: Pipeline) -> Iterator[Mark]:
    """Start to count the rows of a table that is created with its source. Stop where its inputs or engine change."""
    stop = journal.row_surplus.remove

    def sources(pipeline: Pipeline, name: Name) -> set[Name]:
        return {view.source for view in pipeline.views_into(name)}

    for name, table in new.tables.items():
        if name not in old.tables:
            gets_every_event = table.keeps_every_row and not sources(new, name) & old.tables.keys()
            yield row_counts.start_mark(journal, new, table) if gets_every_event else stop(name)
        elif sources(old, name) != sources(new, name) or old.tables[name].engine != table.engine:
            yield from map(stop, new.below([name]))
