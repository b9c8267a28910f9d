"""Erasing a value from what Rollhouse keeps beside the live tables: replaced tables, and dead letters."""

from collections.abc import Iterator
from contextlib import closing

from rollhouse.change import replaced_tables
from rollhouse.change.apply.patches import link_without
from rollhouse.change.corrections.person import Person
from rollhouse.change.plan.patch import Removal
from rollhouse.change.plan.steps import UNCHECKED
from rollhouse.errors import InputError, SchemaError, WarehouseError
from rollhouse.ingest.batch import Batch, Layout
from rollhouse.ingest.converters import Converters
from rollhouse.ingest.dead_letters import Filter
from rollhouse.ingest.erased import Erased, Sieve
from rollhouse.ingest.sources.dead_letter_retry import batches_of
from rollhouse.model.holders import Holders, own_holders
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.project.settings import Settings
from rollhouse.sql.expr import columns_of
from rollhouse.sql.quoting import Name, literal
from rollhouse.targets.target import Target
from rollhouse.verify.parts import snapshot


def erase_from_replaced(
    target: Target, pipeline: Pipeline, holders: Holders, person: Person, *, dry_run: bool
) -> tuple[dict[Name, int], list[Name]]:
    """Return the rows that each replaced table loses, and those tables that count the value, and are dropped."""
    rows, dropped, reached = {}, [], pipeline.below(holders)
    for name, table in target.pipeline.tables.items():
        if name.database != target.places.replaced:
            continue
        originals = [each for each in reached if replaced_tables.is_copy_of(name, each)]
        inherited = [each for one in originals for each in holders.get(one, ()) if columns_of(each) <= {*table.columns}]
        own = {*own_holders(table, person.column.names), *inherited}
        if own and table.has_parts:
            rows[name] = person.count(table, own)
            if not dry_run:
                _rewrite_without(target, table, person.by_value(table, own))
        elif own or originals:
            dropped.append(name)
    if dropped and not dry_run:
        with target.between_batches(changes_schema=True):
            target.engine.execute("; ".join(f"DROP TABLE IF EXISTS {name.sql} SYNC" for name in dropped))
    return rows, dropped


def erase_dead_letters(
    target: Target, settings: Settings, converters: Converters, erased: Erased, *, dry_run: bool
) -> int:
    """Return how many have the value. The payloads of all that were retried go too, as they are never read again."""
    engine, log = target.engine, target.places.dead_letter_log
    with target.dead_letter_lock:
        newest = engine.value(f"SELECT max(id) FROM {log.sql}")
        batches = batches_of(engine, Filter(), newest)
        ids = [id for batch in batches for id in _ids_in(target, settings, converters, erased, batch)]
        without_payload = f"SELECT id, source, reason FROM {target.places.dead_letters.sql} WHERE layout = ''"
        for id, source, reason in engine.rows(without_payload):
            ids += [id] if erased.is_in(reason.encode(), Layout(), Name.parse(source, ""), {}) else []
        if newest and not dry_run:
            is_retired = f"NOT retried AND id IN (SELECT id FROM {log.sql} WHERE retried)"
            with target.between_batches(changes_schema=True):
                _rewrite_without(
                    target, target.pipeline.tables[log], f"has({literal([0, *ids])}, id) OR ({is_retired})"
                )
    return len(ids)


def _ids_in(target: Target, settings: Settings, converters: Converters, erased: Erased, batch: Batch) -> Iterator[int]:
    """Read dead letters as a retry would, since only their format can find the value in binary ones."""
    sieve, mapped = Sieve(target, [erased]), settings.source(batch.table).fields
    try:
        converted = converters.convert(batch, check_all=True)
    except (InputError, SchemaError, WarehouseError):  # Such as for a table that is gone.
        found = {n for n, text in enumerate(batch.messages) if erased.is_in(text, batch.layout, batch.table, mapped)}
    else:
        with closing(converted.rows):
            sieve.drop_rows(converted)
            found = set(sieve.sift_rejections(converted)[1])
    yield from (batch.retries[n] for n in found)


def _rewrite_without(target: Target, table: Table, condition: str) -> None:
    """Exchange a table that nothing writes to for one without some rows. A mutation would keep them on disk a while."""
    engine = target.engine
    with engine.scratch("Atomic") as scratch:
        old, new = Name(scratch, "old"), Name(scratch, "new")
        snapshot(engine, table, old, table.name)
        engine.execute(table.definition.named(new).sql)
        link_without(engine, table, old, Removal(condition), new)
        engine.execute(f"EXCHANGE TABLES {table.name.sql} AND {new.sql} {UNCHECKED}")
