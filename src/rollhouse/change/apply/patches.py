"""Fill shadow tables by patches: link the old parts, remove some rows, and compute only those again."""

from collections.abc import Iterator, Set
from contextlib import closing
from dataclasses import replace

from rollhouse.change.apply import backfill
from rollhouse.change.plan.change import Change
from rollhouse.change.plan.fills import Fill
from rollhouse.change.plan.patch import Patch, Removal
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


def link_without(engine: Engine, table: Table, source: Name, removal: Removal, into: Name) -> None:
    """Give `into` the rows of the snapshot `source`, less some. Only the parts that have such rows are written anew.

    That happens in a table of its own, which takes the old parts and the text of the condition with it. It gets only
    the partitions that need it, for the engine pauses up to a second after every few parts that a mutation has passed.
    """
    work, keys = (Name(into.database, f"{what} for {into.table}") for what in ("kept", "keys"))
    if removal.keys:  # Older servers plan a mutation's subqueries in a way that fails on some, and hangs on others.
        engine.execute(f"CREATE TABLE {keys.sql} ENGINE = MergeTree ORDER BY tuple() AS {removal.keys}")
        removal = replace(removal, keys=f"SELECT * FROM {keys.sql}")
    partitions = _partitions(engine, source)
    masked = {id for id, has_mask in partitions.items() if has_mask}
    meeting = {id for (id,) in engine.rows(f"SELECT DISTINCT _partition_id FROM {source.sql} WHERE {removal.sql}")}
    _link(engine, source, partitions.keys() - masked - meeting, into)
    if masked or meeting:
        engine.execute(table.definition.named(work).with_settings(NO_MERGES).sql)
        _link(engine, source, masked | meeting, work)
        for command in [f"DELETE WHERE {removal.sql}"] * bool(meeting) + ["APPLY DELETED MASK"] * bool(masked):
            engine.execute(f"ALTER TABLE {work.sql} {command} SETTINGS mutations_sync = 1")
        _link(engine, work, _partitions(engine, work).keys(), into)
    engine.execute(f"DROP TABLE IF EXISTS {work.sql} SYNC; DROP TABLE IF EXISTS {keys.sql} SYNC")


def _partitions(engine: Engine, table: Name) -> dict[str, bool]:
    """Tell for each partition whether DELETE has masked rows in it. An empty one is left out, as it shows its key."""
    own = f"active AND rows > 0 AND database = {literal(table.database)} AND table = {literal(table.table)}"
    found = engine.rows(f"SELECT partition_id, max(has_lightweight_delete) FROM system.parts WHERE {own} GROUP BY 1")
    return {id: bool(has_mask) for id, has_mask in found}


def _link(engine: Engine, source: Name, partitions: Set[str], into: Name) -> None:
    commands = [f"ATTACH PARTITION ID {literal(id)} FROM {source.sql}" for id in sorted(partitions)]
    for start in range(0, len(commands), _LINKED_AT_ONCE):
        engine.execute(f"ALTER TABLE {into.sql} {', '.join(commands[start : start + _LINKED_AT_ONCE])}")


def with_all_versions(engine: Engine, table: Table, rows: Name, removal: Removal) -> Removal:
    """Add the earlier versions of each row that meets the condition, which would otherwise be current again."""
    if table.keeps_every_row or table.is_rollup or removal.condition == "0":
        return removal
    key, condition = key_text(table), removal.condition
    touched = f"SELECT {key} FROM {rows.sql} WHERE ({condition})"
    staying = f"SELECT {key} FROM {final_rows(engine, table, rows)} WHERE {key} IN ({touched}) AND NOT ({condition})"
    return Removal(
        condition, key, f"SELECT {key} AS __row FROM {rows.sql} WHERE ({condition}) AND __row NOT IN ({staying})"
    )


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
        self._note_changed(table, removed.sql, patch.added)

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
        carried = patch.removed.condition if fill.carried else "0"
        removed = f"{where} OR (NOT {whole} AND ({carried}))" if carried != "0" else where
        link_without(engine, table, old, Removal(removed), self._places.shadow(table.name))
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
            key = key_text(table)
            rows += f" UNION ALL SELECT {columns} FROM {old} WHERE {key} IN (SELECT {key} FROM ({rows}))"
        self._changed[table.name] = f"({rows})"


def key_text(table: Table) -> str:
    """Return SQL for a value that the versions of one row have in common."""
    return f"sipHash128(tuple({', '.join(['0', *(key.sql for key in table.order_by)])}))"


def _expired(fill: Fill) -> ChangeRefusedError:
    return ChangeRefusedError(
        f"nothing was changed: a bucket of {fill.table.name} has events from outside the range whose rows have "
        "expired, so it cannot be computed again. Replace a range of whole buckets"
    )
