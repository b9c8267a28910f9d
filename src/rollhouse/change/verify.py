"""`verify`: each table that views feed, against a recomputation from the stored rows above it."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rollhouse.change.compare import compare
from rollhouse.change.feeds import Feed, NoStoredRowsError, as_stored, feed_query, feeds_into
from rollhouse.change.horizon import Horizon, horizons, keys_after, late_starts
from rollhouse.change.measures import Comparison, comparison_for
from rollhouse.change.pause import paused_views
from rollhouse.engine import Engine
from rollhouse.errors import EngineError, InputError
from rollhouse.ingest.faults import is_transient
from rollhouse.ingest.stage import STILL
from rollhouse.ingest.writer import Writer
from rollhouse.project.pipeline import Pipeline, Table, holds_keys
from rollhouse.project.unique import never_replaces
from rollhouse.reports import Progress, TableVerdict
from rollhouse.sql.statement import Kind
from rollhouse.sql.text import Name, quote_all


@dataclass
class Check:
    """What will be compared for one table."""

    table: Table
    feeds: list[Feed]
    how: Comparison
    conditions: list[str] = field(default_factory=list)
    """Which rows can be compared."""
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why a difference would prove nothing."""


def verify(
    writer: Writer,
    only: Sequence[Name],
    progress: Progress,
    *,
    despite_ttl: bool = False,
    after: Mapping[Name, Horizon] = {},
) -> dict[Name, TableVerdict]:
    """With `despite_ttl`, rows are compared even where those above them may have expired.

    `after` leaves out the keys that a table's rows up to a horizon feed, as far as a key tells.
    """
    engine, database = writer.engine, writer.settings.database
    verdicts: dict[Name, TableVerdict] = {}
    with engine.scratch() as scratch:
        with writer.fence():
            pipeline = writer.pipeline.without_own()
            paused = {each.destination: name for name, each in paused_views(writer).items() if each.destination}
            checks = []
            for name in _fed(pipeline, only, paused):
                try:
                    if name in paused:
                        raise NoStoredRowsError(f"{paused[name]} is paused")
                    checks.append(check_for(pipeline, name))
                except NoStoredRowsError as reason:
                    notes = (str(reason),)
                    verdicts[name] = TableVerdict(table=name.short(database), status="not checkable", notes=notes)
            needed = {table for check in checks for table in (check.table, *(feed.table for feed in check.feeds))}
            frozen = {table.name: snapshot(engine, table, Name(scratch, str(table.name))) for table in needed}
        now = int(time.time()) + 1
        for done, check in enumerate(checks):
            progress("verifying", done, len(checks))
            limit_to_whole_range(writer, check, now, despite_ttl=despite_ttl)
            for feed in (feed for feed in check.feeds if feed.table.name in after):
                later = keys_after(after[feed.table.name], check.table, check.how.keys, feed.lineage)
                check.conditions += [later] if later else []
            verdicts[check.table.name] = run_check(engine, pipeline, check, frozen, scratch, database)
    return dict(sorted(verdicts.items()))


def is_wholly_exact(writer: Writer, table: Name) -> bool:
    if not writer.pipeline.without_own().views_into(table):
        return False
    return verify(writer, [table], lambda *_: None, despite_ttl=True)[table].status == "exact"


def differs(writer: Writer, table: Name, after: Mapping[Name, Horizon]) -> bool:
    is_fed = bool(writer.pipeline.without_own().views_into(table))
    return is_fed and verify(writer, [table], lambda *_: None, after=after)[table].status == "differing"


def snapshot(engine: Engine, table: Table, name: Name) -> Name:
    """A copy by hard links that never merges or expires."""
    engine.execute(table.definition.named(name).with_settings(STILL).sql)
    engine.execute(f"ALTER TABLE {name.sql} ATTACH PARTITION ALL FROM {table.name.sql}")
    return name


def check_for(pipeline: Pipeline, name: Name) -> Check:
    """Raises NoStoredRowsError with the reason if the table cannot be checked."""
    if not pipeline.views_into(name):
        raise NoStoredRowsError("a refreshable view fills it on a schedule, so it holds an earlier state")
    table = pipeline.tables.get(name)
    if table is None:
        raise NoStoredRowsError("a view writes to it, but it does not exist")
    if not table.is_comparable:
        raise NoStoredRowsError(f"there is no comparison for the engine {table.engine}")
    feeds = feeds_into(pipeline, name)
    for feed in feeds:
        if feed.has_volatile_filter:
            raise NoStoredRowsError(f"{feed.views[-1].name} filters on the time of the insert, or at random")
        if table.keeps_every_row and not (_keeps_rows(pipeline, feed.table) or feed.aggregates):
            raise NoStoredRowsError(f"it keeps each row that {feed.table.name} has since merged with others")
    how = comparison_for(table, [feed.lineage for feed in feeds], aggregated=any(feed.aggregates for feed in feeds))
    return Check(table, feeds, how, notes=_notes(pipeline, how, feeds))


def run_check(
    engine: Engine,
    pipeline: Pipeline,
    check: Check,
    frozen: Mapping[Name, Name],
    scratch: str,
    database: str,
) -> TableVerdict:
    name = check.table.name.short(database)
    try:
        outcome = compare(engine, check.how, *both_sides(engine, pipeline, check, frozen, scratch))
    except EngineError as error:
        if is_transient(error):
            raise
        return TableVerdict(table=name, status="not checkable", notes=(f"the recomputation failed: {error}",))
    doubts = check.doubts if outcome.differing else []
    if outcome.differing and outcome.differing == outcome.by_chance:
        doubts = [*doubts, "only sampled quantiles differ, which may be chance"]
    if check.conditions and not outcome.keys and engine.value(f"SELECT count() FROM {frozen[check.table.name].sql}"):
        doubts = ["all of its rows are older than what the tables above it hold whole"]
    return TableVerdict(
        table=name,
        status="not checkable" if doubts else "differing" if outcome.differing else "exact",
        compared_with=tuple(dict.fromkeys(feed.table.name.short(database) for feed in check.feeds)),
        keys=outcome.keys,
        differing_keys=outcome.differing,
        samples=outcome.samples,
        notes=tuple(dict.fromkeys([*doubts, *check.notes])),
    )


def both_sides(
    engine: Engine, pipeline: Pipeline, check: Check, frozen: Mapping[Name, Name], scratch: str
) -> tuple[str, str]:
    """Queries for the rows that the table should hold, and that it holds."""
    table, types = check.table, check.how.types
    recomputed = []
    for feed in check.feeds:
        rows = frozen[feed.table.name].sql + (" FINAL" if feed.is_final else "")
        query = feed_query(engine, pipeline, scratch, feed, rows)
        recomputed.append(f"({as_stored(table, list(feed.lineage), query, types)})")
    held = held_rows(table, frozen[table.name], types)
    where = " AND ".join(check.conditions) or "1"
    return (
        f"SELECT * FROM ({' UNION ALL '.join(recomputed)}) WHERE {where}",
        f"SELECT * FROM ({held}) WHERE {where}",
    )


def held_rows(table: Table, frozen: Name, types: Mapping[str, str]) -> str:
    stored = [column.name for column in table.stored]
    final = " FINAL SETTINGS do_not_merge_across_partitions_select_final = 1" if table.is_replacing else ""
    return as_stored(table, stored, f"SELECT {quote_all(stored)} FROM {frozen.sql}{final}", types)


def limit_to_whole_range(writer: Writer, check: Check, now: int, *, despite_ttl: bool) -> None:
    table, keys = check.table, check.how.keys
    if table.is_replacing and table.version:
        keys = [*keys, table.version]
    for feed in check.feeds:
        found = horizons(writer.engine, writer.journal, feed.table, feed.stored_columns_read, now)
        reasons = [(each, f"the TTL of {feed.table.name}") for each in found]
        late = late_starts(writer.engine, writer.journal, feed, table.name)
        reasons += [(each, f"{feed.table.name} began then") for each in late]
        for horizon, reason in () if despite_ttl else reasons:
            if horizon and (condition := keys_after(horizon, table, keys, feed.lineage)):
                check.conditions.append(condition)
                check.notes.append(f"only keys wholly after {horizon.text}: {reason}")
            else:
                verb = "came before" if reason.endswith("then") else "expire from"
                check.doubts.append(f"rows {verb} {feed.table.name}, and no key here tells which")
    for expiry in table.expiries:
        if replace(check.how, keys=keys).decides(expiry.at):
            check.conditions.append(f"toDateTime({expiry.at.sql}) > {now}")
            check.notes.append("only rows that its own TTL has not reached")
        else:
            check.doubts.append("its TTL does not follow its key")


def _fed(pipeline: Pipeline, only: Sequence[Name], paused: Iterable[Name]) -> Iterable[Name]:
    fed = {*paused, *(view.destination for view in pipeline.views.values())}
    fed |= {each.destination or name for name, each in pipeline.definitions.items() if each.kind is Kind.REFRESHABLE}
    fed -= {name for name, table in pipeline.tables.items() if table.is_null or holds_keys(name)}
    for name in only:
        if name not in fed:
            raise InputError(f"no view feeds {pipeline.table(name).name}, so there is nothing to verify")
    return only or fed


def _keeps_rows(pipeline: Pipeline, table: Table) -> bool:
    return table.keeps_every_row or never_replaces(pipeline, table, for_good=True)


def _notes(pipeline: Pipeline, how: Comparison, feeds: list[Feed]) -> list[str]:
    notes = []
    if loose := [f"{each.name} within {each.tolerance}" for each in how.measures if each.tolerance]:
        notes.append(", ".join(loose))
    if how.left_out:
        notes.append(f"not compared: {', '.join(how.left_out)}")
    if lookups := sorted({str(name) for feed in feeds for view in feed.views for name in view.lookups}):
        notes.append(f"recomputed with {', '.join(lookups)} as it is now")
    notes += [
        f"{feed.table.name} is read with FINAL; its views also saw the rows it replaced"
        for feed in feeds
        if feed.is_final and not _keeps_rows(pipeline, feed.table)
    ]
    return notes
