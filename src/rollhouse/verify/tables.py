"""Compare each destination with a recomputation from the stored rows above it.

1. Between two batches, choose what to compare, and take snapshots of those tables. Then intake goes on.
2. For each table, run its views' SELECTs once over the snapshots, and compare the result with its own snapshot.

A sharded cluster has no snapshots, so its intake waits until the end. Where the fence does not stop every writer, the
live tables are compared, and a difference counts only if no row arrived meanwhile.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from rollhouse.errors import EngineError
from rollhouse.model.coverage import ExpiryCutoff
from rollhouse.model.pipeline import Merge, Pipeline
from rollhouse.model.stored_rows import as_stored, final_rows
from rollhouse.model.totals import Total
from rollhouse.project.settings import Settings
from rollhouse.reports import Progress, TableVerdict
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Expr
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import Name, quote_all
from rollhouse.targets.target import Target
from rollhouse.verify.compare import Outcome, by_key, compare, stored_rows
from rollhouse.verify.parts import last_blocks, snapshot
from rollhouse.verify.row_counts import has_every_row
from rollhouse.verify.slices import slicing_of
from rollhouse.verify.view_chains import chain_query
from rollhouse.verify.what_to_compare import TTL_IGNORES_KEY, TableCheck, choose_checks

_RUNNING_INSERTS = "SELECT count() FROM system.processes WHERE query_kind = 'Insert'"


class TableResult(NamedTuple):
    """A verdict, and how much of the table it is about."""

    verdict: TableVerdict
    since: int = 0
    """The second from which keys were compared."""
    has_all_columns: bool = False
    """No column was left out, or compared as an estimate."""
    outcome: Outcome | None = None
    has_all_keys: bool = False


def verify(target: Target, settings: Settings, only: Sequence[Name], progress: Progress) -> dict[Name, TableVerdict]:
    """Return the verdicts, and record nothing."""
    return {name: each.verdict for name, each in compare_tables(target, settings, only, progress).items()}


def compare_tables(
    target: Target,
    settings: Settings,
    only: Sequence[Name],
    progress: Progress,
    *,
    despite_ttl: bool = False,
    cutoffs: Mapping[Name, ExpiryCutoff] = {},
    operator: str = ">",
    within: Mapping[Name, str] = {},
    locates: bool = False,
) -> dict[Name, TableResult]:
    """Compare the tables in `only`, or all destinations.

    `despite_ttl` also compares the keys whose input may have expired. `cutoffs` narrows the comparison by time: of what
    those tables feed, only the keys that `keys_after` selects with `operator` are compared. `within` narrows it
    by a condition on a table's keys. With `locates`, each outcome has the slices that differ.
    """
    engine, database = target.engine, settings.database
    is_fenced = target.may_write()  # Taking the fence needs write access.
    is_only_writer = is_fenced and not target.written_by_others(settings)
    with ExitStack() as stack, ExitStack() as fence:
        fence.enter_context(target.between_batches() if is_fenced else nullcontext())
        pipeline = target.pipeline.without_internal()
        paused = {each.destination: name for name, each in target.paused_views().items() if each.destination}
        checks, not_checkable = choose_checks(pipeline, paused, only)
        tables = {table.name: table for check in checks for table in check.tables}
        blocks_before = {} if is_only_writer else last_blocks(engine)
        expiring = [table for table in tables.values() if table.ttl_rules and is_only_writer]
        unexpired = {table.name for table in expiring if has_every_row(target, settings, pipeline, table)}
        read_from = {name: name for name in tables}
        if is_only_writer and not pipeline.sharded:
            scratch = stack.enter_context(engine.scratch())
            read_from = {name: Name(scratch, str(name)) for name in tables}
            for name, table in tables.items():
                snapshot(engine, table, read_from[name], pipeline.storage_table(name))
        if not pipeline.sharded:
            fence.close()
        now, verdicts = int(time.time()) + 1, []
        for done, check in enumerate(checks):
            progress("verifying", done, len(checks))
            check.limit_to_coverage(target, now, unexpired, despite_ttl=despite_ttl)
            check.limit_to_buckets(cutoffs, operator)
            check.limit_to(within.get(check.table.name))
            slicing = slicing_of(check.table, check.chains) if locates else None
            verdicts.append(_run(target, pipeline, check, read_from, database, slicing.number if slicing else None))
        # An insert may have reached only some of its tables, and then write nothing for as long as they are compared.
        is_inserting = not is_only_writer and engine.value(_RUNNING_INSERTS)
        blocks_after = {} if is_only_writer else last_blocks(engine)

    results = {name: TableResult(_not_checkable(name.short(database), why)) for name, why in not_checkable.items()}
    for check, (verdict, outcome) in zip(checks, verdicts, strict=True):
        read = (pipeline.storage_table(table.name) for table in check.tables)
        has_new_rows = is_inserting or any(blocks_before.get(name) != blocks_after.get(name) for name in read)
        if verdict.status == "differing" and has_new_rows:
            note = "it differs, but rows arrived while it was being compared"
            verdict = replace(verdict, status="not checkable", notes=(note, *verdict.notes))
        has_all_columns, has_all_keys = check.comparison.has_all_columns, not check.conditions
        results[check.table.name] = TableResult(verdict, check.since, has_all_columns, outcome, has_all_keys)
    return {name: results[name] for name in sorted(results)}


def _run(
    target: Target,
    pipeline: Pipeline,
    check: TableCheck,
    read_from: Mapping[Name, Name],
    database: str,
    slice: Expr | None,
) -> tuple[TableVerdict, Outcome | None]:
    """Run one check. `read_from` gives each table's snapshot, or the table itself."""
    engine, name = target.engine, check.table.name
    try:
        shards = target.shards.numbers if target.shards and name in pipeline.sharded else []
        sides = [_expected_and_stored(engine, pipeline, check, read_from, shard) for shard in shards or [0]]
        outcome = reduce(Outcome.__add__, (compare(engine, check.comparison, *each, slice) for each in sides))
        causes = check.other_causes if outcome.differing else []
        if outcome.differing and any(_has_due_rows(engine, check, expected) for expected, _ in sides):
            causes = [*causes, TTL_IGNORES_KEY]
        if causes and check.causes_explain_only_surplus and any(_lacks_events(engine, check, *each) for each in sides):
            check.notes.append("it lacks events that are still stored, which no expiry explains")
            causes = []
    except EngineError as error:
        if is_transient(error):
            raise
        return _not_checkable(name.short(database), f"the recomputation failed: {error}"), None
    if outcome.differing and outcome.differing == outcome.by_chance:
        causes = [*causes, "only sampled quantiles differ, which may be chance"]
    if (
        check.conditions
        and not (outcome.keys or check.is_narrowed)
        and engine.value(f"SELECT count() FROM {read_from[name].sql}")
    ):
        causes = ["all of its rows are older than what the tables above it hold whole"]
    verdict = TableVerdict(
        table=name.short(database),
        status="not checkable" if causes else "differing" if outcome.differing else "exact",
        compared_with=tuple(dict.fromkeys(chain.table.name.short(database) for chain in check.chains)),
        keys=outcome.keys,
        differing_keys=outcome.differing,
        samples=outcome.samples,
        notes=tuple(dict.fromkeys([*causes, *check.notes])),
    )
    return verdict, outcome


def _not_checkable(table: str, reason: str) -> TableVerdict:
    return TableVerdict(table=table, status="not checkable", notes=(reason,))


def _expected_and_stored(
    engine: Engine, pipeline: Pipeline, check: TableCheck, read_from: Mapping[Name, Name], shard: int
) -> tuple[str, str]:
    """Return a query for the rows that the table should have, and one for those that it has. Shard 0 means all."""
    table, types = check.table, check.comparison.types
    recomputed = []
    for chain in check.chains:
        name = read_from[chain.table.name]
        rows = final_rows(engine, chain.table, name) if chain.is_final else name.sql
        if shard:
            rows = name.sql + " FINAL" * chain.is_final
            rows = f"(SELECT {quote_all(chain.columns.values())} FROM {rows} WHERE _shard_num = {shard})"
        query = chain_query(pipeline, chain, rows)
        recomputed.append(f"({as_stored(table, list(chain.lineage), query, types)})")
    where = " AND ".join(check.conditions) or "1"
    return (
        f"SELECT * FROM ({' UNION ALL '.join(recomputed)}) WHERE {where}",
        f"SELECT * FROM ({stored_rows(table, read_from[table.name], types, shard)}) WHERE {where}",
    )


def _has_due_rows(engine: Engine, check: TableCheck, expected: str) -> bool:
    return any(engine.rows(f"SELECT 1 FROM ({expected}) WHERE {condition} LIMIT 1") for condition in check.is_due)


def _lacks_events(engine: Engine, check: TableCheck, expected: str, stored: str) -> bool:
    """Tell whether the table lacks a key, or has a lower count for one, than the rows above it give."""
    table, comparison = check.table, check.comparison

    def is_count(name: str) -> bool:
        found = (chain.lineage.get(name) for chain in check.chains)
        return all(isinstance(e, Call) and e.aggregate and Total.of(e).function == "count" for e in found)

    counts = [n for n, each in enumerate(comparison.measures) if comparison.counts_rows or is_count(each.name)]
    # A Summing table drops a key whose sums are zero. Without a count, signed sums over all rows may have been.
    may_vanish = any(m is Merge.SUM and not table.columns[n].type.is_unsigned for n, m in table.merges.items())
    tests = ["NOT has_s"] if counts or not may_vanish else []
    tests += [f"toInt128OrZero(e{n}) > toInt128OrZero(s{n})" for n in counts]
    where = f"has_e AND NOT is_close AND ({' OR '.join(tests)})"
    return bool(tests and engine.rows(f"SELECT 1 FROM ({by_key(comparison, expected, stored)}) WHERE {where} LIMIT 1"))
