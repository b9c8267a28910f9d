"""A rollup often outlives its raw rows. This finds the part that cannot be recomputed, and carries it over."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollhouse.change import verify
from rollhouse.change.differences import Differences
from rollhouse.change.feeds import Feed, as_stored
from rollhouse.change.fills import Fill, Kept
from rollhouse.change.horizon import Horizon, horizons, keys_after, late_starts
from rollhouse.change.measures import comparison_for
from rollhouse.engine.faults import is_transient
from rollhouse.errors import ChangeRefusedError, EngineError
from rollhouse.ingest.writer import Writer
from rollhouse.model.pipeline import Table, holds_keys
from rollhouse.sql.expr import Const, Expr, Ref, columns_of, follows, substitute
from rollhouse.sql.text import Name, literal, quote


def kept_query(table: Table, kept: Kept, rows: str, types: Mapping[str, str] = {}) -> str:
    """All the columns of `table`, from `rows`, a table expression for its old rows."""
    values = ", ".join(f"{sql} AS __{n}" for n, sql in enumerate(kept.values(table).values())) or "1"
    query = as_stored(
        table, list(kept.columns), f"SELECT {values} FROM {rows} WHERE {kept.old_where}", types, numbered=True
    )
    return f"SELECT * FROM ({query}) WHERE {kept.where}"


class History:
    """Asks the warehouse about its rows. `facts` holds the answers, so that a resumed change gets the same."""

    def __init__(self, writer: Writer, differences: Differences, facts: dict[str, Any], *, is_repair: bool) -> None:
        self._writer = writer
        self._found = differences
        self._is_repair = is_repair
        self.facts = facts
        self.now = self._ask("now", lambda: int(time.time()) + 1)

    def rows(self, table: Name, where: str = "1") -> int:
        return int(self._value(f"SELECT count() FROM {table.sql} WHERE {where}"))

    def complete(self, fill: Fill, fills: Mapping[Name, Fill]) -> None:
        """Give a recomputed table the old rows from before what its feeds still hold whole."""
        table, old = fill.table, self._found.old.tables.get(fill.table.name)
        if holds_keys(table.name):
            # Keys are not worth refusing a change for, and one that is there twice does no harm.
            is_there = old and self._found.old.views_into(table.name)
            fill.kept = Kept(old, {name: Ref(name) for name in old.columns}) if old and is_there else None
            return
        feeds = [root for feed in fill.feeds for root in self._roots(feed, fills)]
        expiring = sorted({str(feed.table.name) for feed in feeds if feed.table.expiries})
        if not (old and old.has_parts and self.rows(table.name)):
            fill.notes += [f"it starts with what the TTL of {name} has left" for name in expiring]
            return
        self._check_removed(fill, feeds)
        columns = self._carried_columns(fill, old)
        how = comparison_for(table, [feed.lineage for feed in fill.feeds], aggregated=any(f.aggregates for f in feeds))
        keys = [*how.keys, *([table.version] if table.version else [])]

        def count(where: str) -> int:
            return int(
                self._value(f"SELECT count() FROM ({kept_query(table, Kept(old, columns, where=where), old.name.sql)})")
            )

        usable = [key for key in keys if columns_of(key) <= columns.keys()]
        edges: dict[str, Horizon] = {}
        has_older = is_blind = False
        for feed in feeds:
            late = late_starts(self._writer.engine, self._writer.journal, feed, table.name)
            for horizon, is_ttl in [*self._horizons(feed), *((each, True) for each in late)]:
                after = horizon and keys_after(horizon, table, usable, feed.lineage)
                if horizon and after:
                    is_older = count(keys_after(horizon, table, usable, feed.lineage, "<") or "0") > 0
                    has_older |= is_older
                    edges |= {after: horizon} if is_ttl or is_older else {}
                elif horizon and not is_ttl:
                    is_blind |= self._has_older(old, feed, horizon)
                else:
                    is_blind = True
        if not (edges or is_blind) or (not has_older and not self._is_repair and self._was_whole(table.name)):
            fill.was_whole = True
            return
        if is_blind:
            above = ", ".join(dict.fromkeys(str(feed.table.name) for feed in feeds))
            fill.losses.append(f"what it counts of rows that are no longer in {above}: no time key can carry that over")
            return
        fill.where = " AND ".join(edges)
        fill.kept = Kept(old, columns, where=f"NOT ({fill.where})")
        edge = max(edges.values(), key=lambda each: each.text)
        fill.kept_until = edge.first_whole_second(self._writer.engine)
        if carried := count(fill.kept.where):
            fill.notes.append(f"{carried:,} rows, up to the bucket of {edge.text}, are carried over as they are")
            self._check_types(fill, fill.kept)
            used = {name for expr in columns.values() for name in columns_of(expr)}
            if lost := [column.name for column in old.stored if column.name not in used and column.insertable]:
                fill.losses.append(f"{', '.join(lost)} in the {carried:,} rows that are carried over")

    def check_copy(self, fill: Fill) -> None:
        """Add what a copy would lose."""
        assert fill.kept
        name = fill.table.name
        old = self._found.old.tables[name]
        self._check_types(fill, fill.kept)
        if fill.kept.old_where != "1" and (filtered := self.rows(name, f"NOT ifNull({fill.kept.old_where}, 0)")):
            fill.losses.append(f"{filtered:,} rows that the new WHERE leaves out")
        if self._found.dropped_columns(name):
            fill.losses.append(self._found.describe_dropped(name))
        if not fill.table.keeps_every_row and (old.engine, old.key) != (fill.table.engine, fill.table.key):
            keys = {self._found.translate(name, key) for key in old.key}
            if old.keeps_every_row or old.engine != fill.table.engine or not keys <= set(fill.table.key):
                key = ", ".join(key.sql for key in fill.table.key) or "1"
                rows = kept_query(fill.table, fill.kept, name.sql)
                if merged := self._value(f"SELECT count() - uniqExact(sipHash128(tuple({key}))) FROM ({rows})"):
                    fill.losses.append(
                        f"the detail of {merged:,} rows that share a key with another, and will be merged"
                    )

    def _check_types(self, fill: Fill, kept: Kept) -> None:
        name = fill.table.name
        for column, condition in kept.misfits(fill.table).items():
            type = fill.table.columns[column].type.sql
            try:
                if changed := self.rows(name, condition):
                    fate = "each is rounded, or else left empty"
                    fill.losses.append(f"{changed:,} of the values of {column}, which {type} cannot hold: {fate}")
            except EngineError as error:
                if is_transient(error):
                    raise
                reason = re.split(r": [Ww]hile ", str(error))[0]
                raise ChangeRefusedError(f"{name}: the values of {column} cannot become {type}: {reason}") from None

    def _check_removed(self, fill: Fill, feeds: list[Feed]) -> None:
        """Rows that were deleted by hand, other than the oldest, would go from the recomputed buckets too."""
        name, removed = fill.table.name, self._writer.journal.all("rows removed")
        if self._is_repair or not (tables := [feed for feed in feeds if str(feed.table.name) in removed]):
            return
        oldest = {
            feed.table.name: each for feed in tables for each, is_ttl in self._horizons(feed) if each and not is_ttl
        }
        if self._ask(f"differs {name}", lambda: verify.differs(self._writer, name, oldest)):
            fill.losses.append(
                f"what it counts of rows that were deleted from {tables[0].table.name}; "
                "if that is meant, `verify --repair` removes it"
            )

    def _roots(self, feed: Feed, fills: Mapping[Name, Fill]) -> Iterator[Feed]:
        """`feed`, and for a table that is being filled, the tables that limit how far back it will reach."""
        yield feed
        if not feed.is_filled:
            return
        fill = fills[feed.table.name]
        if fill.kept:
            columns = {a: b for a, expr in fill.kept.columns.items() for b in columns_of(expr) if follows(expr, b)}
            yield Feed(self._found.old.tables[feed.table.name], columns, feed.views)
        else:
            yield from (root.then(*feed.views) for upper in fill.feeds for root in self._roots(upper, fills))

    def _horizons(self, feed: Feed) -> Iterator[tuple[Horizon | None, bool]]:
        """Each TTL's, and the oldest row's: rows also go by DROP PARTITION, or by a TTL that has been lifted."""
        for horizon in horizons(
            self._writer.engine, self._writer.journal, feed.table, feed.stored_columns_read, self.now
        ):
            yield horizon, True
        if feed.is_filled or self._is_repair:
            return
        for column in feed.table.stored:
            if column.type.is_time and any(follows(expr, column.name) for expr in feed.lineage.values()):
                oldest = f"ifNull(toString(minOrNull({quote(column.name)})), '2100-01-01')"
                text = self._value(f"SELECT {oldest} FROM {feed.table.name.sql}")
                yield (
                    Horizon(column.name, Const(f"CAST({literal(text)}, {literal(column.type.bare.sql)})"), text),
                    False,
                )

    def _has_older(self, old: Table, feed: Feed, horizon: Horizon) -> bool:
        """Whether the old table, by its own time key, reaches back further than the rows that fed it."""
        for view in self._found.old.views_into(old.name):
            if view.source == feed.views[0].source:
                lineage = Feed(feed.table, feed.columns, (view,)).lineage
                if condition := keys_after(horizon, old, old.key, lineage, "<"):
                    return self.rows(old.name, condition) > 0
        return False

    def _carried_columns(self, fill: Fill, old: Table) -> dict[str, Expr]:
        """By name, but a time bucket only from one that lies inside it."""
        table, found = fill.table, self._found
        columns: dict[str, Expr] = {
            name: Ref(before)
            for name, before in found.origins(table.name).items()
            if table.columns[name].stored and old.columns[before].stored and _can_carry(old, before, table, name)
        }
        for view in fill.views:
            twins = [each for each in found.old.views_into(table.name) if each.source == view.source]
            for name, expr in view.select.outputs.items() if twins else ():
                time_columns = [column for column in columns_of(expr) if follows(expr, column)]
                if not (time_columns and table.columns[name].type.is_time):
                    continue
                buckets = {n: found.translate(view.source, e) for n, e in twins[0].select.outputs.items()}
                buckets = {n: e for n, e in buckets.items() if follows(e, time_columns[0]) and n in old.columns}
                columns.pop(name, None)
                for before, bucket in sorted(buckets.items(), key=lambda each: each[1] != expr):
                    if bucket == expr or self._nests(bucket, expr, view.source, time_columns[0]):
                        columns[name] = (
                            Ref(before) if bucket == expr else substitute(expr, {time_columns[0]: Ref(before)})
                        )
                        break
        return columns

    def _nests(self, inner: Expr, outer: Expr, table: Name, column: str) -> bool:
        """Whether each bucket of `inner` lies in one of `outer`, tried on moments that span two years."""
        type = literal(self._found.new.tables[table].columns[column].type.bare.sql)
        moments = f"SELECT CAST(toDateTime(1700000000 + number * 631), {type}) AS {quote(column)} FROM numbers(100000)"
        try:
            return bool(
                self._value(f"SELECT min({substitute(outer, {column: inner}).sql} = {outer.sql}) FROM ({moments})")
            )
        except EngineError as error:
            if is_transient(error):
                raise
            return False

    def _was_whole(self, table: Name) -> bool:
        """Whether the old table equals all that the stored rows give, so that none of them has gone."""
        return bool(self._ask(f"whole {table}", lambda: verify.is_wholly_exact(self._writer, table)))

    def _value(self, query: str) -> Any:
        return self._ask(query, lambda: self._writer.engine.value(query))

    def _ask(self, question: str, answer: Callable[[], Any]) -> Any:
        if question not in self.facts:
            self.facts[question] = answer()
        return self.facts[question]


def _can_carry(old: Table, before: str, new: Table, name: str) -> bool:
    a, b = old.columns[before].type, new.columns[name].type
    if "AggregateFunction" in (a.name, b.name):
        return a == b
    is_alike = a.bare == b.bare or (a.is_number and b.is_number) or (a.is_time and b.is_time)
    return (is_alike or b.bare.name == "String") and a.nullable <= b.nullable
