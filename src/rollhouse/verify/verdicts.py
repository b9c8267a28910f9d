"""Verify tables and record the verdicts: one that differs becomes stale, and one that is proved right is cleared."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rollhouse.model.coverage import BEGINNING, SECOND, ExpiryCutoff, Span
from rollhouse.project.settings import Settings
from rollhouse.reports import Progress, TableVerdict
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.state.values import DIFFERED, Staleness, Verdict, VerdictExtent
from rollhouse.targets.target import Target
from rollhouse.verify.parts import wait_for_mutations
from rollhouse.verify.stale import describe_gap, stale_marks, stale_tables
from rollhouse.verify.tables import TableResult, compare_tables


def verify_and_record(
    target: Target,
    settings: Settings,
    names: Sequence[Name],
    progress: Progress,
    recent: Mapping[Name, ExpiryCutoff] | None = None,
    *,
    within: Mapping[Name, str] = {},
    locates: bool = False,
) -> dict[Name, TableResult]:
    """Verify the tables in `names`, or all, and record the verdicts if the target may be written to.

    With `recent`, only the keys from each input table's cutoff on are compared. That can make a table stale, but clears
    none. The same goes for `within`. See `compare_tables` for that and for `locates`.
    """
    journal, pipeline, is_partial = target.journal, target.deployed(), recent is not None or bool(within)
    stale_before = stale_tables(journal, pipeline)
    is_mutating = bool(stale_before and wait_for_mutations(target, pipeline.tables))
    results = compare_tables(
        target, settings, names, progress, cutoffs=recent or {}, operator=">=", within=within, locates=locates
    )
    if target.may_write():
        with target.between_batches(to_repair=True):
            stale = stale_tables(journal, pipeline)
            changes: dict[Name, Staleness | None] = {}
            for name, result in results.items():
                staleness, before = stale.get(name), stale_before.get(name)
                if result.verdict.status == "differing":
                    compared = Span(result.since * SECOND if result.since else BEGINNING)
                    changes[name] = staleness or Staleness(DIFFERED, compared)
                # A statement that ran during the comparison has changed `raised`, and was not seen by it.
                elif staleness and before and staleness.raised == before.raised and not (is_partial or is_mutating):
                    changes[name] = None if _clears(result, staleness) else staleness
            marks = _verdict_marks(journal, results, is_partial=is_partial)
            journal.commit([*stale_marks(journal, pipeline, changes), *marks])
    stale, gaps = stale_tables(journal, pipeline), journal.gaps.all()
    return {
        name: each._replace(verdict=_with_notes(each.verdict, stale.get(name), gaps.get(name, ())))
        for name, each in results.items()
    }


def _clears(result: TableResult, staleness: Staleness) -> bool:
    """Tell whether the table was exact in all the time, and all the columns, that may have been wrong."""
    has_span = not (result.since and staleness.span) or staleness.span.start >= result.since * SECOND
    return result.verdict.status == "exact" and has_span and (result.has_all_columns or staleness.reason == DIFFERED)


def _verdict_marks(journal: Journal, results: Mapping[Name, TableResult], *, is_partial: bool) -> list[Mark]:
    marks, earlier = [], journal.verdicts.all() if is_partial else {}
    for name, result in results.items():
        status = result.verdict.status
        # The first release recorded a direct write for any INSERT, even one that failed.
        is_proved = status == "exact" and result.has_all_columns and not result.since and not is_partial
        if is_proved and not journal.activity.has(name):
            marks.append(journal.written_directly.remove(name))
        if status == "exact" and not is_partial and journal.unverified.has(name):
            marks.append(journal.unverified.remove(name))
        # A look at recent keys cannot overrule "differing", and says nothing if they could not be checked.
        if name not in earlier or (earlier[name].status != "differing" and status != "not checkable"):
            found, now = result.verdict, time.time()
            extent = VerdictExtent(now, found.keys, [*found.compared_with], result.has_all_keys, [*found.notes])
            marks += [journal.verdicts.set(name, Verdict(status, now)), journal.verdict_extents.set(name, extent)]
    return marks


def _with_notes(verdict: TableVerdict, staleness: Staleness | None, gaps: Iterable[Span]) -> TableVerdict:
    notes = list(verdict.notes)
    if staleness and verdict.status != "differing":
        notes.append(f"it is stale until `verify --repair`: {staleness.reason}")
    return replace(verdict, notes=(*notes, *map(describe_gap, gaps)))
