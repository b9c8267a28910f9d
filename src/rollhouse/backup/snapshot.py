"""`Snapshot`: copies of tables that never merge or expire, taken at one moment with only a short pause of intake.

The parts are hard-linked while events flow. Under the fence, only the partitions that have changed since are linked
again. A table without parts, or on a cluster, has its rows copied under the fence instead.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import Table
from rollhouse.sql.quoting import Name, literal, quote, quote_all
from rollhouse.targets.stage import NO_MERGES
from rollhouse.targets.target import Target
from rollhouse.verify.parts import snapshot, wait_for_mutations


class StoredPart(NamedTuple):
    name: str
    partition: str
    checksum: str
    rows: int
    """With those that a DELETE has only masked."""
    has_masked_rows: bool
    size: int
    """Its bytes without compression."""


@contextmanager
def snapshot_of(target: Target) -> Iterator["Snapshot"]:
    """Yield an empty snapshot, and drop any that a killed backup has left. The caller holds the change lock."""
    engine, prefix = target.engine, f"backup for {target.places.state} "
    query = f"SELECT DISTINCT database FROM system.tables WHERE has({literal([*engine.scratches(), ''])}, database)"
    for (database,) in engine.rows(f"{query} AND startsWith(name, {literal(prefix)})"):
        engine.drop_scratch(database)
    with engine.scratch("Atomic") as database:
        yield Snapshot(target, database, prefix)


class Snapshot:
    def __init__(self, target: Target, database: str, prefix: str) -> None:
        self._target, self._engine, self._database, self._prefix = target, target.engine, database, prefix
        self._numbers: dict[Name, int] = {}
        self._linked: dict[Name, Table] = {}

    def copy_of(self, table: Name) -> Name:
        return Name(self._database, f"{self._prefix}{self._numbers.setdefault(table, len(self._numbers))}")

    def prepare(self, tables: Collection[Table]) -> None:
        """Do most of the work of `take`, without the fence. The second round links what came during the first."""
        wait_for_mutations(self._target, [each.name for each in tables])
        for _ in range(2):
            self._link([each for each in tables if self._can_link(each)])

    def take(self, tables: Collection[Table]) -> None:
        """Make each copy equal to its table. The caller is `between_batches`."""
        target = self._target
        if busy := wait_for_mutations(target, [each.name for each in tables], 0):
            raise ChangeRefusedError(
                f"an ALTER of {busy[0]} has yet to finish, so no backup was made; see system.mutations"
            )
        for table in tables:
            if table.has_parts and table.name in {*target.pipeline.replicated, *target.pipeline.sharded}:
                self._engine.execute(
                    f"SYSTEM SYNC REPLICA {target.on_all_nodes()} {target.parts_table(table.name).sql}"
                )
            if not self._can_link(table):
                self._copy_rows(table)
        self._link([each for each in tables if self._can_link(each)])

    def parts(self, tables: Iterable[Name]) -> dict[Name, list[StoredPart]]:
        """Return the parts of each table's copy. In each partition, the older ones come first."""
        copies = {name: self.copy_of(name) for name in tables}
        found = self._parts(copies.values())
        return {name: found[copy] for name, copy in copies.items()}

    def _can_link(self, table: Table) -> bool:
        return table.has_parts and table.name not in self._target.pipeline.sharded

    def _link(self, tables: list[Table]) -> None:
        storage = {each.name: self._target.pipeline.storage_table(each.name) for each in tables}
        parts = self._parts([*storage.values(), *map(self.copy_of, storage)])
        for table in tables:
            live, copy, linked = storage[table.name], self.copy_of(table.name), self._linked.get(table.name)
            now, before = _by_partition(parts[live]), _by_partition(parts[copy])
            has_patches = any(each.name.startswith("patch-") for each in parts[live])
            if has_patches or not linked or linked.definition != table.definition:
                self._engine.execute(f"DROP TABLE IF EXISTS {copy.sql} SYNC")
                snapshot(self._engine, table, copy, live)
                self._linked[table.name] = table
                continue
            for id in (id for id in now.keys() | before.keys() if now.get(id) != before.get(id)):
                partition = f"PARTITION ID {literal(id)}"
                change = f"REPLACE {partition} FROM {live.sql}" if id in now else f"DROP {partition}"
                self._engine.execute(f"ALTER TABLE {copy.sql} {change}")

    def _copy_rows(self, table: Table) -> None:
        """Where the later of two rows wins a merge, the rows keep their order."""
        copy, columns = self.copy_of(table.name).sql, quote_all(each.name for each in table.stored)
        structure = ", ".join(f"{quote(each.name)} {each.type.sql}" for each in table.stored)
        settings = ", ".join(f"{name} = {value}" for name, value in NO_MERGES.items())
        has_order = table.has_parts and not table.keeps_every_row
        order = "ORDER BY toInt64(splitByChar('_', _part)[2]), _part_offset" if has_order else ""
        self._engine.execute(
            f"CREATE OR REPLACE TABLE {copy} ({structure}) ENGINE = MergeTree ORDER BY tuple() SETTINGS {settings}"
        )
        self._engine.execute(
            f"INSERT INTO {copy} SELECT {columns} FROM {table.name.sql} {order} "
            "SETTINGS max_threads = 1, max_insert_threads = 1, parallel_distributed_insert_select = 0"
        )

    def _parts(self, tables: Iterable[Name]) -> dict[Name, list[StoredPart]]:
        found, names = defaultdict(list), literal([*map(tuple, tables), ("", "")])
        for database, table, *part in self._engine.rows(
            "SELECT database, table, name, partition_id, hash_of_all_files, rows, has_lightweight_delete, "
            f"data_uncompressed_bytes FROM system.parts WHERE active AND rows > 0 AND has({names}, (database, table)) "
            "ORDER BY partition_id, min_block_number"
        ):
            found[Name(database, table)].append(StoredPart(*part))
        return found


def _by_partition(parts: list[StoredPart]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for each in parts:
        found[each.partition].append(each.checksum)
    return found
