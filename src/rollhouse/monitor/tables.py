"""Read the status of tables: their size, and what is known about their being right."""

import time
from collections.abc import Iterator, Mapping, Set
from datetime import UTC, datetime

from rollhouse.model.coverage import expired_by
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.reports import Compared, TableStatus
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.state.values import VerdictExtent
from rollhouse.targets.target import Target
from rollhouse.verify.stale import describe_gap, stale_tables


def read_tables(
    target: Target, pipeline: Pipeline, names: Set[Name], database: str, stopped: Mapping[Name, str]
) -> Iterator[TableStatus]:
    """Yield those of `names` that store rows. `stopped` says why some get no events, which holds for all below them."""
    engine, journal = target.engine, target.journal
    tables = [pipeline.tables[name] for name in sorted(names & pipeline.tables.keys())]
    storage = {each.name: target.parts_table(each.name) for each in tables if each.has_parts}
    query = (
        "SELECT database, table, sum(bytes_on_disk), count(), max(delete_ttl_info_min BETWEEN 1 AND now()) "
        f"FROM {target.system_parts()} WHERE active AND rows > 0 "
        f"AND has({literal([*map(tuple, storage.values())])}, (database, table)) GROUP BY database, table"
    )
    sizes = {Name(*row[:2]): row[2:] for row in (engine.rows(query) if storage else ())}
    verdicts, extents, gaps = journal.verdicts.all(), journal.verdict_extents.all(), journal.gaps.all()
    own = {name: each.reason for name, each in stale_tables(journal, pipeline).items() if pipeline.views_into(name)}
    stale = {name: f"it is below {top.table}" for top in own for name in pipeline.below([top])} | own
    behind = {name: why for top, why in stopped.items() for name in pipeline.below([top])}
    for table in (each for each in tables if each.has_parts):
        size, parts, has_expired = sizes.get(storage[table.name], (0, 0, 0))
        rows, newest, expired = _count_rows(engine, table, has_expired=bool(has_expired)) if parts else (0, 0, 0)
        verdict, when = verdicts.get(table.name, (None, 0))
        yield TableStatus(
            name=table.name.short(database),
            rows=rows,
            bytes=size,
            parts=parts,
            newest=moment(newest) if rows else None,
            expired_rows=expired,
            verification=verdict,
            verified=moment(when),
            stale=stale.get(table.name),
            gaps=tuple(map(describe_gap, gaps.get(table.name, ()))),
            compared=_compared(extent) if (extent := extents.get(table.name)) and extent.at == when else None,
            behind=behind.get(table.name),
        )


def moment(second: float) -> datetime | None:
    return datetime.fromtimestamp(second, UTC) if second else None


def _count_rows(engine: Engine, table: Table, *, has_expired: bool) -> list[int]:
    """Return the rows, the newest second and the expired rows. `system.parts` would count deleted rows too."""
    expired = [expired_by(each, int(time.time())).sql for each in table.ttl_rules if not each.is_group_by]
    newest = f"toInt64(toDateTime64(max({quote(table.time.name)}), 0))" if table.time else "0"
    waiting = f"countIf({' OR '.join(expired)})" if expired and has_expired else "0"
    return list(engine.rows(f"SELECT count(), {newest}, {waiting} FROM {table.name.sql} LIMIT 1")[0])


def _compared(extent: VerdictExtent) -> Compared:
    tables, notes = tuple(extent.compared_with), tuple(extent.notes)
    return Compared(keys=extent.keys, compared_with=tables, is_whole=extent.is_whole, notes=notes)
