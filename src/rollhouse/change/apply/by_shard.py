"""Apply a change to sharded tables, which have no snapshots: intake waits while each shard fills from its own rows."""

from functools import partial

from rollhouse.change.apply.backfill import fill_query, needs_final
from rollhouse.change.apply.shadow_tables import allow_merges, shadow_definition
from rollhouse.change.plan.change import Change
from rollhouse.change.plan.fills import Fill
from rollhouse.reports import Progress
from rollhouse.sql.quoting import Name, quote_all
from rollhouse.targets import dictionaries
from rollhouse.targets.target import Shards, Target
from rollhouse.verify.view_chains import ViewChain


def fill_and_swap(target: Target, shards: Shards, change: Change, progress: Progress, *, allow_drop: bool) -> None:
    """Fill the shadow tables and swap them in, all between two batches. An interrupted fill starts over."""
    engine, for_cluster = target.engine, change.in_dialect(target.dialect)
    database = f"{change.places.change} {target.on_all_nodes()}"
    fills = [each for each in change.fills.values() if each.table.has_parts and not change.differences.new.as_written]
    with target.between_batches(changes_schema=True):
        if not allow_drop:
            change.refuse_new_rows(engine)
        if fills:
            engine.execute(f"DROP DATABASE IF EXISTS {database} SYNC; CREATE DATABASE {database}")
        for done, fill in enumerate(fills):
            progress(f"filling {fill.table.name}", done, len(fills))
            _fill(shards, change, fill)
        for fill in fills:
            allow_merges(target, change, fill.table)
        target.commit(for_cluster.marks_at_swap(target.journal), for_cluster.swap)
        if change.swap:
            dictionaries.reload_loaded(target, change.differences.new.definitions.keys())
    if engine.value(f"EXISTS DATABASE {change.places.change}"):
        engine.execute(f"DROP DATABASE IF EXISTS {database} SYNC")


def _fill(shards: Shards, change: Change, fill: Fill) -> None:
    table = fill.table

    def select(chain: ViewChain | None, rows: str) -> str:
        return fill_query(change, fill, chain, rows + " FINAL" * bool(chain and needs_final(chain, table)))

    inputs: list[tuple[Name, ViewChain | None]] = [(table.name, None)] if fill.carried else []
    inputs += [
        (change.places.shadow(chain.table.name) if chain.is_shadow else chain.table.name, chain)
        for chain in fill.chains
    ]
    columns = quote_all(column.name for column in table.stored)
    shards.fill(
        change.places.shadow(table.name),
        shadow_definition(change, table),
        columns,
        [(n, partial(select, chain)) for n, chain in inputs],
    )
