"""Fill a shadow table from the snapshots, in chunks that are each committed once, and check the result."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

from rollhouse.change.apply.shadow_tables import allow_merges
from rollhouse.change.plan.change import Change
from rollhouse.change.plan.fills import Fill
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.aggregates import traits
from rollhouse.model.coverage import ttl_is_due
from rollhouse.model.pipeline import Table, stores_seen_keys
from rollhouse.model.signed import signed_columns
from rollhouse.model.stored_rows import as_stored, final_rows
from rollhouse.reports import Progress
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, literal, quote, quote_all
from rollhouse.state.values import BackfillPosition
from rollhouse.targets.target import Target
from rollhouse.verify.compare import compare, stored_rows
from rollhouse.verify.measures import comparison_for
from rollhouse.verify.parts import snapshot
from rollhouse.verify.view_chains import ViewChain, chain_query

CHUNK_ROWS = 5_000_000
_CHUNK_BYTES = 512 << 20


class Chunk(NamedTuple):
    """Some rows of a snapshot, which are inserted in one commit."""

    chain: ViewChain | None
    """The views that they go through. None for old rows that are carried over."""
    rows: str
    """A table expression."""
    size: int


def backfill(target: Target, change: Change, fill: Fill, progress: Progress) -> None:
    """Fill one shadow table, going on after the last chunk that was committed. Then take a snapshot of it.

    That snapshot is what the tables below it are filled from, and what `check_result` reads.
    """
    engine, journal, name = target.engine, target.journal, fill.table.name
    start = journal.backfills.get(name, BackfillPosition(0, CHUNK_ROWS, _CHUNK_BYTES))
    chunks = list(_chunks(engine, change, fill, start))
    columns = quote_all(column.name for column in fill.table.stored)
    # An engine that keeps the last row of a key must get the rows in the order in which they came.
    in_order = " SETTINGS max_threads = 1" if _is_order_sensitive(fill.table) else ""
    with closing(target.new_stage()) as stage:
        for position, chunk in enumerate(chunks[start.chunks :], start.chunks):
            progress(f"filling {name}", sum(c.size for c in chunks[:position]), sum(c.size for c in chunks))
            query = fill_query(change, fill, chunk.chain, chunk.rows)
            stage.insert(engine.places.shadow(name), columns, f"SELECT {columns} FROM ({query}){in_order}")
            share = sum(c.size for c in chunks[: position + 1]), sum(c.size for c in chunks)
            reached = journal.backfills.set(name, start._replace(chunks=position + 1))
            target.commit([reached, journal.backfill_rows.set(name, share)], stage=stage)
            engine.local.execute("SYSTEM JEMALLOC PURGE")  # The next chunk would not reuse what this one has freed.
    if not journal.finished_backfills.has(name):
        engine.execute(f"DROP TABLE IF EXISTS {engine.places.snapshot(name, is_shadow=True).sql} SYNC")
        shadow = target.pipeline.tables[engine.places.shadow(name)]
        snapshot(engine, shadow, engine.places.snapshot(name, is_shadow=True), shadow.name)
        journal.commit([journal.finished_backfills.set(name, True)])
    allow_merges(target, change, fill.table)


def check_result(engine: Engine, change: Change, fill: Fill, now: int) -> None:
    """Refuse the change if a shadow table can be shown to differ from one computation over all of its input."""
    table = fill.table
    is_repeatable = not any(chain.has_volatile_filter for chain in fill.chains)
    if not (is_repeatable and (fill.chains or fill.carried) and table.is_comparable) or stores_seen_keys(table.name):
        return
    lineages = [*(chain.lineage for chain in fill.chains), *([fill.carried.columns] if fill.carried else [])]
    aggregated, signed = (
        any(chain.aggregates for chain in fill.chains),
        signed_columns(change.differences.new, table.name),
    )
    comparison = comparison_for(table, lineages, aggregated=aggregated, signed=signed)
    if not all(comparison.key_determines(each.at) for each in table.ttl_rules):
        return
    unexpired = " AND ".join(["1", *(f"NOT {ttl_is_due(each.at, now).sql}" for each in table.ttl_rules)])
    inputs = [(chain, _all_rows(engine, chain, table)) for chain in fill.chains]
    carried = [(None, engine.places.snapshot(table.name).sql)] if fill.carried else []
    queries = [fill_query(change, fill, chain, rows, comparison.types) for chain, rows in [*inputs, *carried]]
    expected = f"SELECT * FROM ({' UNION ALL '.join(f'({query})' for query in queries)}) WHERE {unexpired}"
    stored = stored_rows(table, engine.places.snapshot(table.name, is_shadow=True), comparison.types)
    outcome = compare(engine, comparison, expected, f"SELECT * FROM ({stored}) WHERE {unexpired}")
    if outcome.differing > outcome.by_chance:
        sample = outcome.samples[0]
        raise ChangeRefusedError(
            f"the new {table.name} differs from one computation over all rows in {outcome.differing:,} keys, so its "
            f"views do not add up across inserts; at {sample.key}, {sample.expected} became {sample.stored}. "
            "Fix the SQL, or pass --no-verify"
        )


def fill_query(change: Change, fill: Fill, chain: ViewChain | None, rows: str, types: Mapping[str, str] = {}) -> str:
    """Return a query for what the table expression `rows` adds to a fill: through `chain`, or else carried over."""
    if chain is None:
        assert fill.carried
        return fill.carried.query(fill.table, rows, types)
    query = chain_query(change.differences.new, chain, rows)
    return f"SELECT * FROM ({as_stored(fill.table, list(chain.lineage), query, types)}) WHERE {fill.where}"


def _all_rows(engine: Engine, chain: ViewChain, destination: Table) -> str:
    source = engine.places.snapshot(chain.table.name, is_shadow=chain.is_shadow)
    return final_rows(engine, chain.table, source) if needs_final(chain, destination) else source.sql


def needs_final(chain: ViewChain, destination: Table) -> bool:
    """Tell whether to read with FINAL. A destination that replaces rows itself must see every version and deletion."""
    return chain.is_final and (destination.keeps_every_row or destination.is_rollup or chain.views[0].is_final)


def _is_order_sensitive(table: Table) -> bool:
    merged = [traits(column.type.merged_by.name) for column in table.stored if column.type.merged_by]
    return not (table.keeps_every_row or table.is_rollup) or any(each.by_arrival or each.is_list for each in merged)


def _chunks(engine: Engine, change: Change, fill: Fill, limits: BackfillPosition) -> Iterator[Chunk]:
    """Yield the chunks of a fill. They are the same on every call, since snapshots never merge."""
    one_by_one = _is_order_sensitive(fill.table)
    if fill.carried:
        old = change.differences.old.tables[fill.table.name]
        for where, size in _slices(engine, engine.places.snapshot(old.name), limits, one_by_one=one_by_one):
            yield Chunk(None, _where(old, engine.places.snapshot(old.name).sql, where), size)
    for chain in fill.chains:
        rows = _all_rows(engine, chain, fill.table)
        slices = list(
            _slices(
                engine,
                engine.places.snapshot(chain.table.name, is_shadow=chain.is_shadow),
                limits,
                one_by_one=one_by_one,
            )
        )
        if chain.views[0].is_final and fill.table.is_replacing:  # A group is computed from all of its rows at once.
            slices = [("1", sum(size for _, size in slices))]
        elif needs_final(
            chain, fill.table
        ):  # All versions of a row must be in one chunk, so the rows are split by key.
            key = f"cityHash64(tuple({', '.join(['0', *(key.sql for key in chain.table.order_by)])})) % {len(slices)}"
            slices = [(f"{key} = {n}", size) for n, (_, size) in enumerate(slices)]
        yield from (Chunk(chain, _where(chain.table, rows, where), size) for where, size in slices)


def _slices(engine: Engine, table: Name, limits: BackfillPosition, *, one_by_one: bool) -> Iterator[tuple[str, int]]:
    """Yield a condition and its number of rows for each run of whole parts, or range of a large one, oldest first."""
    parts = engine.rows(
        "SELECT name, rows, data_uncompressed_bytes FROM system.parts WHERE active AND rows > 0 AND "
        f"database = {literal(table.database)} AND table = {literal(table.table)} ORDER BY min_block_number, name"
    )
    run: list[str] = []
    load, size = 0.0, 0
    for part, rows, part_bytes in parts:
        share = max(rows / limits.most_rows, part_bytes / limits.most_bytes)
        if run and (one_by_one or load + share > 1):
            yield f"_part IN {literal(tuple(run))}", size
            run, load, size = [], 0.0, 0
        if share > 1:
            step = math.ceil(rows / math.ceil(share))
            for start in range(0, rows, step):
                where = f"_part = {literal(part)} AND _part_offset BETWEEN {start} AND {start + step - 1}"
                yield where, min(step, rows - start)
        else:
            run, load, size = [*run, part], load + share, size + rows
    if run:
        yield f"_part IN {literal(tuple(run))}", size


def _where(table: Table, rows: str, condition: str) -> str:
    columns = ", ".join(quote(name) for name, column in table.columns.items() if column.kind != "EPHEMERAL")
    return f"(SELECT {columns} FROM {rows} WHERE {condition})"
