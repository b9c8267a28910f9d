"""Fill shadow tables by patches: link the old parts, remove some rows, and compute only those again."""

from collections.abc import Iterator, Set
from contextlib import closing
from dataclasses import replace

from rollhouse.change.apply import backfill
from rollhouse.change.plan.change import Change
from rollhouse.change.plan.fills import Fill
from rollhouse.change.plan.patch import Patch
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import Table
from rollhouse.model.stored_rows import final_rows
from rollhouse.reports import Progress
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, literal, quote_all
from rollhouse.state.records import Mark
from rollhouse.targets.stage import NO_MERGES
from rollhouse.targets.target import Target
from rollhouse.verify.slices import Slices, Slicing, slicing_of

_LINKED_AT_ONCE = 200


def link_without(engine: Engine, table: Table, source: Name, condition: str, into: Name) -> None:
    """Give `into` the rows of the snapshot `source` that do not meet `condition`. Only parts with others are rewritten.

    That happens in a table of its own, which takes the old parts and the text of the condition with it. It gets only
    the partitions that need it, for the engine pauses up to a second after every few parts that a mutation has passed.
    """
    own = f"active AND database = {literal(source.database)} AND table = {literal(source.table)}"
    partitions = engine.rows(
        f"SELECT partition_id, max(has_lightweight_delete) FROM system.parts WHERE {own} GROUP BY 1"
    )
    masked = {id for id, has_mask in partitions if has_mask}
    meeting = engine.rows(f"SELECT DISTINCT _partition_id FROM {source.sql} WHERE {condition}")
    touched = masked | {id for (id,) in meeting}
    _link(engine, source, {id for id, _ in partitions} - touched, into)
    if not touched:
        return
    work = Name(into.database, f"kept for {into.table}")
    engine.execute(table.definition.named(work).with_settings(NO_MERGES).sql)
    _link(engine, source, touched, work)
    if meeting:
        engine.execute(f"ALTER TABLE {work.sql} DELETE WHERE {condition} SETTINGS mutations_sync = 1")
    if masked:
        engine.execute(f"ALTER TABLE {work.sql} APPLY DELETED MASK SETTINGS mutations_sync = 1")
    engine.execute(f"ALTER TABLE {into.sql} ATTACH PARTITION ALL FROM {work.sql}; DROP TABLE {work.sql} SYNC")


def _link(engine: Engine, source: Name, partitions: Set[str], into: Name) -> None:
    commands = [f"ATTACH PARTITION ID {literal(id)} FROM {source.sql}" for id in sorted(partitions)]
    for start in range(0, len(commands), _LINKED_AT_ONCE):
        engine.execute(f"ALTER TABLE {into.sql} {', '.join(commands[start : start + _LINKED_AT_ONCE])}")


def with_all_versions(engine: Engine, table: Table, rows: Name, condition: str) -> str:
    """Widen `condition` to the earlier versions of each row that meets it, which would otherwise be current again."""
    if table.keeps_every_row or table.is_rollup or condition == "0":
        return condition
    key = _key_text(table)
    touched = f"{key} IN (SELECT {key} FROM {rows.sql} WHERE {condition})"
    staying = f"SELECT {key} FROM {final_rows(engine, table, rows)} WHERE {touched} AND NOT ({condition})"
    return f"({condition}) OR ({touched} AND {key} NOT IN ({staying}))"


class Patcher:
    """Fills the tables from the top down. A table without a patch is rebuilt whole, and so are those below it."""

    def __init__(self, target: Target, change: Change, progress: Progress) -> None:
        self._target, self._engine, self._change, self._progress = target, target.engine, change, progress
        self._places = target.places
        self._changed: dict[Name, str] = {}
        """For each patched table, a table expression for the rows that it has lost and gained."""
        self.recomputed: dict[Name, str] = {}
        """For each table that was recomputed in part, the condition of those rows."""

    def fill(self, fill: Fill) -> bool:
        """Fill one shadow table. Return False, and do nothing, if it has to be rebuilt whole."""
        if not (patch := self._change.patches.get(fill.table.name)):
            return False
        self._progress(f"patching {fill.table.name}", 0, 1)
        if fill.is_copy:
            self._edit(fill, patch)
            return True
        slicing = slicing_of(fill.table, fill.chains, patch.time)
        if patch.replaced and fill.carried and not (slicing and slicing.time and slicing.time.name == patch.time):
            raise _expired(fill)
        slices = self._slices(fill, patch, slicing) if slicing else None
        if slicing and slices is not None:
            self._recompute(fill, patch, slicing, slices)
        elif fill.carried and self._change.must_be_whole:
            raise _expired(fill)
        return slices is not None

    def row_count_marks(self) -> Iterator[Mark]:
        """Yield the marks after which a table's row count still proves that nothing has expired from it."""
        surplus = self._target.journal.row_surplus
        is_edit = any(fill.is_copy for fill in self._change.fills.values())
        for name in self._change.patches if is_edit else ():
            if (recorded := surplus.get(name)) is not None:
                before, after = (self._places.snapshot(name, is_shadow=each).sql for each in (False, True))
                gained = self._engine.value(f"SELECT (SELECT count() FROM {after}) - (SELECT count() FROM {before})")
                yield surplus.set(name, recorded + gained)

    def _edit(self, fill: Fill, patch: Patch) -> None:
        table, old = fill.table, self._places.snapshot(fill.table.name)
        removed = with_all_versions(self._engine, table, old, patch.removed)
        link_without(self._engine, table, old, removed, self._places.shadow(table.name))
        columns = quote_all(column.name for column in table.stored)
        if patch.added:
            with closing(self._target.new_stage()) as stage:
                stage.insert(self._places.shadow(table.name), columns, f"{patch.added} SETTINGS max_threads = 1")
                self._target.commit([], stage=stage)
        backfill.backfill(self._target, self._change, replace(fill, carried=None), self._progress)
        self._note_changed(table, removed, patch.added)

    def _slices(self, fill: Fill, patch: Patch, slicing: Slicing) -> Slices | None:
        slices = patch.slices
        if patch.replaced and slicing.time and slicing.time.name == patch.time:
            slices |= slicing.touching(self._engine, patch.replaced)
        for number, chain in enumerate(fill.chains):
            if chain.is_shadow and chain.table.name not in self._changed:
                return None
            if chain.is_shadow:
                slices |= slicing.of_rows(self._engine, number, self._changed[chain.table.name])
        return slices

    def _recompute(self, fill: Fill, patch: Patch, slicing: Slicing, slices: Slices) -> None:
        engine, table, old = self._engine, fill.table, self._places.snapshot(fill.table.name)
        chains = [replace(chain, where=slices.where(n)) for chain, n in zip(fill.chains, slicing.inputs, strict=True)]
        chosen, whole = slices.where(slicing.number), f"({fill.where})"
        if patch.replaced and fill.carried:
            whole = f"({whole} OR {slicing.inside(engine, patch.replaced).where(slicing.number)})"
        if fill.carried and self._change.must_be_whole:
            self._refuse_expired(replace(fill, chains=chains, where=f"{chosen} AND NOT {whole}"))
        where = self.recomputed[table.name] = f"{chosen} AND {whole}"
        removed = f"{where} OR (NOT {whole} AND ({patch.removed}))" if fill.carried and patch.removed != "0" else where
        link_without(engine, table, old, removed, self._places.shadow(table.name))
        backfill.backfill(
            self._target, self._change, replace(fill, chains=chains, where=where, carried=None), self._progress
        )
        columns = quote_all(column.name for column in table.stored)
        filled = self._places.snapshot(table.name, is_shadow=True)
        self._note_changed(table, removed, f"SELECT {columns} FROM {filled.sql} WHERE {where}")

    def _refuse_expired(self, fill: Fill) -> None:
        """Refuse if the old table, or the new rows above it, have anything that meets the fill's condition."""
        queries = [f"SELECT 1 FROM {self._places.snapshot(fill.table.name).sql} WHERE {fill.where}"]
        for chain in fill.chains:
            rows = backfill.all_rows(self._engine, chain, fill.table)
            queries.append(backfill.fill_query(self._change, fill, chain, rows))
        if any(self._engine.rows(f"SELECT 1 FROM ({query}) LIMIT 1") for query in queries):
            raise _expired(fill)

    def _note_changed(self, table: Table, removed: str, added: str) -> None:
        old, columns = self._places.snapshot(table.name).sql, quote_all(column.name for column in table.stored)
        rows = " UNION ALL ".join(filter(None, [f"SELECT {columns} FROM {old} WHERE {removed}", added]))
        if not (table.keeps_every_row or table.is_rollup):  # Another version of a row may have become the current one.
            key = _key_text(table)
            rows += f" UNION ALL SELECT {columns} FROM {old} WHERE {key} IN (SELECT {key} FROM ({rows}))"
        self._changed[table.name] = f"({rows})"


def _key_text(table: Table) -> str:
    return f"sipHash128(tuple({', '.join(['0', *(key.sql for key in table.order_by)])}))"


def _expired(fill: Fill) -> ChangeRefusedError:
    return ChangeRefusedError(
        f"nothing was changed: a bucket of {fill.table.name} has events from outside the range whose rows have "
        "expired, so it cannot be computed again. Replace a range of whole buckets"
    )
