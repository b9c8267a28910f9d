"""`load --replace`: put a corrected export in the place of a range of time, in a table and all that it feeds.

The export is read into a scratch table first, so that a fault in it changes nothing. Then one change patches the
tables. Events that arrive meanwhile stay, whatever their time.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from rollhouse.change.apply import applier
from rollhouse.change.apply.patches import key_text, with_all_versions
from rollhouse.change.corrections.time_range import TimeRange
from rollhouse.change.plan.change import Change
from rollhouse.change.plan.edits import editable, plan_edit
from rollhouse.change.plan.patch import Patch, Removal
from rollhouse.errors import ChangeRefusedError, InputError
from rollhouse.ingest import unique
from rollhouse.ingest.batch import Batch, Receipt, report_of
from rollhouse.ingest.converters import Converters
from rollhouse.ingest.erased import Sieve
from rollhouse.ingest.sources.files.exports import Export
from rollhouse.model.coverage import Span
from rollhouse.model.pipeline import Pipeline, Table, stores_seen_keys
from rollhouse.project.settings import Settings
from rollhouse.project.unique import seen_view
from rollhouse.reports import LoadReport, Progress, Replacement, total
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, literal, quote_all
from rollhouse.targets.stage import NO_MERGES
from rollhouse.targets.target import Target
from rollhouse.verify.view_chains import ViewChain, chain_query, stored_chains


def replace_range(
    target: Target,
    settings: Settings,
    converters: Converters,
    name: Name,
    export: Export,
    span: Span,
    time: str | None,
    progress: Progress,
    *,
    dry_run: bool,
) -> Replacement:
    """The caller holds the change lock."""
    engine, journal, pipeline = target.engine, target.journal, editable(target)
    table = _stored_table(pipeline, pipeline.table(name))
    chosen = TimeRange.of(engine, table, span, time)
    keys = {
        each: chain
        for each in filter(stores_seen_keys, pipeline.tables)
        for chain in _key_chains(pipeline, each, table)
    }
    planned = plan_edit(target, settings, dict.fromkeys([table.name, *keys], "1"), "a range is replaced")
    change = planned.change
    for each in pipeline.below([name]):
        if each not in change.fills and not (each in pipeline.tables and pipeline.tables[each].is_null):
            why = f"would lose {planned.left_alone[each]}" if each in planned.left_alone else "cannot be computed again"
            raise ChangeRefusedError(f"nothing was changed: {each} {why}")
    for each, loss in planned.left_alone.items():
        raise ChangeRefusedError(f"nothing was changed: {each} would lose {loss}")
    with engine.scratch() as scratch:
        rows = Name(scratch, "rows")
        report = _read(target, converters, pipeline, name, table, rows, export.batches(name, converters, progress))
        chosen.refuse_rows_outside(engine, rows)
        _refuse_versions_outside(engine, table, chosen, rows)
        added = f"SELECT {quote_all(column.name for column in table.stored)} FROM {rows.sql}"
        patches = dict.fromkeys(change.patches, Patch(time=chosen.column.name, replaced=span))
        change.patches = patches | {table.name: Patch(Removal(chosen.sql), added)}
        change.must_be_whole = True
        for seen, chain in keys.items():
            _patch_keys(target, change, seen, chain, chosen, rows)
        change.marks += [journal.written_directly.add(name)]
        change.marks += [journal.files.set((name, digest), {"done": True}) for digest in export.digests]
        final = " FINAL" * (not table.keeps_every_row)
        removed = engine.value(f"SELECT count() FROM {table.name.sql}{final} WHERE {chosen.sql}")
        if not dry_run:
            applier.patch(target, settings, change, progress)
    letters = f"SELECT count() FROM {target.places.dead_letters.sql} WHERE source = {literal(str(name))}"
    notes = [f"no column takes the fields {', '.join(report.ignored)}"] * bool(report.ignored)
    notes += [f"{count:,} rows lack {column}, and get its zero" for column, count in report.defaulted.items()]
    notes += ["if the export has events that are dead letters too, do not retry those"] * bool(engine.value(letters))
    recomputed = (each for each, fill in change.fills.items() if fill.table.has_parts and not fill.is_copy)
    return Replacement(
        table=table.name.short(settings.database),
        time=chosen.column.name,
        removed=removed,
        stored=report.stored,
        duplicates=report.duplicates,
        erased=report.erased,
        recomputed=tuple(sorted(each.short(settings.database) for each in recomputed)),
        notes=tuple(notes),
    )


def _stored_table(pipeline: Pipeline, named: Table) -> Table:
    """Return the table whose rows are replaced: the one that is named, or else its archive."""
    table = next((each.table for each in pipeline.archives(named.name)), named) if named.is_null else named
    if not table.has_parts:
        raise InputError(f"{named.name} stores no rows, and no table keeps a full copy of them; name one that it feeds")
    above = [chain.table.name for chain in stored_chains(pipeline, table.name)]
    if any(table.name in pipeline.below([each]) for each in above):
        raise InputError(f"{table.name} is computed from {above[0]}; replace the range there")
    return table


def _refuse_versions_outside(engine: Engine, table: Table, chosen: TimeRange, rows: Name) -> None:
    """A row outside the range would hide a row of the export that has its sorting key, or be hidden by it."""
    if table.keeps_every_row or table.is_rollup:
        return
    key, removed = key_text(table), with_all_versions(engine, table, table.name, Removal(chosen.sql))
    shared = f"{key} IN (SELECT {key} FROM {rows.sql}) AND NOT {removed.sql}"
    if count := engine.value(f"SELECT uniqExact({key}) FROM {table.name.sql} WHERE {shared}"):
        raise InputError(
            f"nothing was changed: {count:,} of the export's rows have the sorting key of a row outside the range, "
            "so one would replace the other; widen the range to take those in"
        )


def _key_chains(pipeline: Pipeline, seen: Name, table: Table) -> Iterator[ViewChain]:
    yield from (chain for chain in stored_chains(pipeline, seen) if chain.table.name == table.name)


def _read(
    target: Target,
    converters: Converters,
    pipeline: Pipeline,
    name: Name,
    table: Table,
    rows: Name,
    batches: Iterator[Batch],
) -> LoadReport:
    """Create `rows` as a copy of `table`, and fill it with what the events for `name` would add to that."""
    engine, sieve, source, reports = target.engine, Sieve(target), pipeline.tables[name], []
    entry, keys = rows if source is table else Name(rows.database, "events"), seen_view(pipeline, name)
    views = [view for view in pipeline.views_from(name) if view.destination == table.name or view is keys]
    copies = {table.name: rows} | ({keys.destination: Name(rows.database, "keys")} if keys else {})
    for original, copy in copies.items():
        engine.execute(pipeline.tables[original].definition.named(copy).with_settings(NO_MERGES).sql)
    if source is not table:
        engine.execute(source.definition.named(entry).sql)
    for n, view in enumerate(views):
        engine.execute(
            view.definition.view_copy(Name(rows.database, f"view {n}"), copies[view.destination], {name: entry}).sql
        )
    for batch in batches:
        converted = converters.convert(batch, check_all=True)
        with closing(converted.rows) as found:
            sieve.drop_rows(converted)
            rejections, erased = sieve.sift_rejections(converted)
            if first := min(rejections, key=lambda each: each.event.message, default=None):
                raise InputError(f"nothing was changed: {batch.origin(first.event)}: {first.reason}")
            if keys and found.query:
                seen = replace(pipeline.tables[keys.destination], name=copies[keys.destination])
                found.repeated = unique.repeated_in(engine, keys, seen, found)
            if good := found.good():
                engine.insert(entry.sql, *found.insertion(good))
        reports.append(report_of(batch, Receipt(good, [], found.ignored, found.defaulted, [*found.repeated], erased)))
    if not any(each.stored or each.erased for each in reports):
        raise InputError("nothing was changed: the export has no rows. To only remove a range, use `rollhouse sql`")
    return total(reports)


def _patch_keys(target: Target, change: Change, seen: Name, chain: ViewChain, chosen: TimeRange, rows: Name) -> None:
    """Have `unique` forget the keys of the old rows and know those of the new. Refuse keys that would count twice."""
    engine, pipeline, table, places = target.engine, change.differences.new, chain.table, target.places

    def keys_in(source: Name, where: str = "1") -> str:
        query = chain_query(
            pipeline, chain, f"(SELECT {quote_all(chain.columns.values())} FROM {source.sql} WHERE {where})"
        )
        return f"SELECT __key FROM ({query})"

    new, old = keys_in(rows), places.snapshot(table.name)
    elsewhere = (
        f"SELECT __key FROM {seen.sql} WHERE __key IN ({new}) AND __key NOT IN ({keys_in(table.name, chosen.sql)})"
    )
    outside = f"SELECT count() FROM ({keys_in(table.name, f'NOT ({chosen.sql})')}) WHERE __key IN ({elsewhere})"
    if engine.rows(f"{elsewhere} LIMIT 1") and (count := engine.value(outside)):
        raise InputError(
            f"nothing was changed: {count:,} events outside the range have the `unique` key of a row in the export; "
            "widen the range to take them in"
        )
    gone = keys_in(old, with_all_versions(engine, table, old, Removal(chosen.sql)).sql)
    patch = Patch(
        removed=Removal(key="__key", keys=f"SELECT __key FROM ({gone}) WHERE __key NOT IN ({new})"),
        added=f"SELECT __key, now() FROM ({new})",
    )
    change.patches = {**change.patches, seen: patch}
    since = f"SELECT __key FROM {places.arrivals(seen).sql}"
    refusal = "nothing was changed: events of the export have arrived meanwhile, and would count twice; try again"
    change.last_checks = {**change.last_checks, f"SELECT 1 FROM ({since}) WHERE __key IN ({new}) LIMIT 1": refusal}
