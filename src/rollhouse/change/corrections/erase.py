"""`erase`: remove one value's rows from disk, recompute what they touched, and keep them from coming back.

1. The value's hash is recorded. From then on, no event with that value is stored.
2. One change takes the rows out of the live tables, and patches the tables that are computed from them.
3. Replaced tables, dead letters and the request log are written anew without them.

Each step may run twice, so an erasure that was interrupted is finished by running it again.
"""

import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from rollhouse.change.apply import applier
from rollhouse.change.corrections import copies
from rollhouse.change.corrections.person import Person
from rollhouse.change.plan.edits import PlannedEdit, editable, plan_edit
from rollhouse.change.plan.patch import Patch, Removal
from rollhouse.errors import InputError
from rollhouse.ingest.converters import Converters
from rollhouse.ingest.sources import request_log
from rollhouse.model.holders import Holders, holders_of, kept_apart
from rollhouse.model.pipeline import Pipeline, stores_seen_keys
from rollhouse.project.settings import Settings
from rollhouse.reports import Erasure, Progress
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.state.values import ErasedColumn
from rollhouse.targets.target import Target
from rollhouse.verify.stale import stale_tables
from rollhouse.verify.view_chains import stored_chains


def erase(
    target: Target,
    settings: Settings,
    converters: Converters,
    requests: Path,
    name: str,
    value: str,
    progress: Progress,
    *,
    dry_run: bool,
) -> Erasure:
    """The caller holds the change lock. `requests` is the path of the request log."""
    journal, pipeline = target.journal, editable(target)
    key, column = _column(target, name)
    holders = holders_of(pipeline, column.names)
    person = Person.of(target, pipeline, column, holders, value)
    planned = _plan(target, settings, pipeline, holders, person)
    if not dry_run:
        with target.between_batches():
            marks = [journal.erased_values.set(each, length) for each, length in person.records.items()]
            marks += [journal.unfinished_erasures.set(min(person.records), time.time())]
            journal.commit([*marks, journal.erased_columns.set(key, column._replace(serial=column.serial + 1))])
    stored = {name: holders[name] for name in holders if pipeline.tables[name].has_parts}
    rows = {name: person.count(pipeline.tables[name], each) for name, each in stored.items()}
    left = {name: count for name, count in rows.items() if name not in planned.change.fills}
    if not dry_run:
        applier.patch(target, settings, planned.change, progress)
        left = {name: person.count(pipeline.tables[name], each) for name, each in stored.items() if rows[name]}
    progress("searching replaced tables and dead letters", 0, 1)
    kept, dropped = copies.erase_from_replaced(target, pipeline, holders, person, dry_run=dry_run)
    letters = copies.erase_dead_letters(target, settings, converters, person.erased(holders), dry_run=dry_run)
    waiting = [table for table, lag in request_log.lags(requests).items() if lag.events and table in holders]
    if not dry_run:
        request_log.scrub(requests)
        target.commit([journal.unfinished_erasures.remove(min(person.records))])
    removed = {**{name: count - left.get(name, 0) for name, count in rows.items()}, **kept}
    recomputed = (name for name, fill in planned.change.fills.items() if fill.table.has_parts and not fill.is_copy)
    inside = [*_tables_not_reached(target, pipeline, holders, planned, column, left)]
    inside += [
        (table, "requests with wait=false are still on disk; erase again once they are stored") for table in waiting
    ]
    return Erasure(
        column=name,
        rows={name.short(settings.database): count for name, count in removed.items() if count},
        recomputed=tuple(sorted(name.short(settings.database) for name in recomputed)),
        dropped=tuple(map(str, dropped)),
        dead_letters=letters,
        not_reached=(*(f"{name.short(settings.database)}: {why}" for name, why in inside), *_outside(target, holders)),
    )


def allow_again(target: Target, name: str, value: str) -> bool:
    """Let events with an erased value in again. Return whether it was erased."""
    journal, pipeline = target.journal, target.deployed()
    key, column = _column(target, name)
    person = Person.of(target, pipeline, column, holders_of(pipeline, column.names), value)
    if found := [each for each in person.records if journal.erased_values.has(each)]:
        marks = [each.remove(one) for each in (journal.erased_values, journal.unfinished_erasures) for one in found]
        target.commit([*marks, journal.erased_columns.set(key, column._replace(serial=column.serial + 1))])
    return bool(found)


def _column(target: Target, name: str) -> tuple[str, ErasedColumn]:
    """Return the record of a column with its key, which is new if no value of it has been erased."""
    tables = target.managed().tables.values()
    if not any(name in table.columns for table in tables):
        near = sorted({each for table in tables for each in table.columns if each.casefold() == name.casefold()})
        raise InputError(
            f"no table has a column {name!r:.60}" + "".join(f"; did you mean {each}?" for each in near[:1])
        )
    known = (each for each in target.journal.erased_columns.all().items() if name in each[1].names)
    return next(known, (name, ErasedColumn(secrets.token_hex(8), [name], 0)))


def _plan(target: Target, settings: Settings, pipeline: Pipeline, holders: Holders, person: Person) -> PlannedEdit:
    tops = [name for name in holders if not stored_chains(pipeline, name)]
    edited = {name for name in kept_apart(pipeline, holders, tops) if pipeline.tables[name].has_parts}
    while True:
        arriving = {name: f"NOT {person.by_hash(holders[name])}" for name in sorted(edited)}
        planned = plan_edit(target, settings, arriving, "a value is erased", keeps_replaced=False)
        if not (others := planned.left_alone.keys() & holders.keys()):
            break
        edited |= others
    change = planned.change
    change.patches = {
        name: Patch(Removal(person.by_value(pipeline.tables[name], holders.get(name, ())))) for name in change.patches
    }
    return replace(planned, change=change)


def _tables_not_reached(
    target: Target,
    pipeline: Pipeline,
    holders: Holders,
    planned: PlannedEdit,
    column: ErasedColumn,
    left: Mapping[Name, int],
) -> Iterator[tuple[Name, str]]:
    fills, stale = planned.change.fills, stale_tables(target.journal, pipeline)
    carrying = [name for name, fill in fills.items() if fill.carried_rows]
    for name in pipeline.below(holders):
        table, fill = pipeline.tables.get(name), fills.get(name)
        if not table or table.is_null or stores_seen_keys(name):
            continue
        if left.get(name):
            yield (
                name,
                f"{left[name]:,} rows have the value, and are computed from rows that do not; erase that column too",
            )
        elif name in planned.left_alone:
            loss = planned.left_alone[name]
            yield name, f"it still counts them, for computing it again would lose {loss}. After a repair, erase again"
        elif above := next((each for each in planned.left_alone if name in pipeline.below([each])), None):
            yield name, f"it still counts them, as {above.table} above it does"
        elif not fill:
            yield name, "it still counts them, for it cannot be computed again from stored rows"
        elif fill.carried_rows:
            yield name, f"{fill.carried_rows:,} rows may still count them, in buckets whose raw rows are gone"
        elif above := next((each for each in carrying if name in pipeline.below([each])), None):
            yield name, f"it may still count them, as {above.table} above it may"
        elif name in stale and not fill.is_copy:
            yield name, f"it is stale until `verify --repair`: {stale[name].reason}"
    for name, table in target.deployed().tables.items():
        if {*column.names} & table.columns.keys() and name not in holders and not table.is_null:
            is_ours = name in pipeline.tables
            yield name, "its column holds several values in a row" if is_ours else "Rollhouse does not manage it"
    for name, each in pipeline.definitions.items():
        if each.kind is Kind.REFRESHABLE and each.reads & fills.keys():
            yield name, "it counts them until its next refresh, and what it has appended stays"
    tables = literal([("", ""), *map(tuple, fills)])
    query = f"SELECT DISTINCT database, table FROM system.detached_parts WHERE has({tables}, (database, table))"
    yield from ((Name(*each), "it has detached parts") for each in target.engine.rows(query))


def _outside(target: Target, holders: Holders) -> Iterator[str]:
    journal = target.journal
    backup = journal.last_backup.get()
    yield f"backups{f', such as {backup[1]}' if backup else ''}: erase again after restoring an earlier one"
    for topic in sorted({each.topic for each in journal.offsets.all() if each.source in holders}):
        yield f"the Kafka topic {topic}: its messages stay until they expire, and `replay` leaves them out"
    if any(table in holders for table, _ in (*journal.taken_files.all(), *journal.files.all())):
        yield "the files that were loaded: `load` leaves the rows out"
    if target.is_shared:
        yield "the server's own logs: system.query_log and others keep what was sent"
