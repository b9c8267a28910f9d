"""Find the rows of a rebuilt table that cannot be recomputed, and carry them over from the old table.

A rollup often outlives its raw rows, and recomputing all of it would lose those buckets. So a rebuild is split in time:

1. Find each cutoff before which an input may lack rows: how far a TTL has got, when the input was added, or, if the
   old table reaches back further than those explain, the input's oldest row.
2. If there is none, or the old table proves to be just what the stored rows give, everything is recomputed.
3. Otherwise the buckets after every cutoff are recomputed, and the earlier ones are carried over as they are.
4. That needs a key which is monotonic in the cutoff's column. Without one, the old buckets are reported as a loss.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rollhouse.change.plan.carried_columns import carried_columns
from rollhouse.change.plan.differences import Differences
from rollhouse.change.plan.fills import CarriedRows, Fill
from rollhouse.errors import ChangeRefusedError, EngineError
from rollhouse.model.buckets import is_monotonic_in
from rollhouse.model.coverage import ExpiryCutoff, keys_after
from rollhouse.model.pipeline import Table, View, stores_seen_keys
from rollhouse.model.signed import signed_columns
from rollhouse.model.totals import Total
from rollhouse.project.settings import Settings
from rollhouse.sql.expr import Const, Expr, Ref, aggregates_of, columns_of
from rollhouse.sql.faults import is_transient
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.targets.target import Target
from rollhouse.verify.cutoffs import bucket_end, late_starts, time_columns, ttl_cutoffs
from rollhouse.verify.measures import comparison_for
from rollhouse.verify.row_counts import has_every_row
from rollhouse.verify.tables import compare_tables
from rollhouse.verify.view_chains import ViewChain, stored_chains

_Boundaries = dict[str, tuple[ViewChain, ExpiryCutoff]]
"""The cutoffs of a table's inputs, each by the condition that selects the table's buckets after it."""


class History:
    """Asks the warehouse about its rows, and keeps each answer in `answers`.

    A resumed change reads them from there, and so gets the same plan. The text of each question is therefore stored.
    """

    def __init__(
        self,
        target: Target,
        settings: Settings,
        diff: Differences,
        answers: dict[str, Any],
        *,
        is_repair: bool,
        is_edit: bool = False,
    ) -> None:
        self._target, self._settings, self._diff = target, settings, diff
        self._answers, self._is_repair = answers, is_repair
        self._is_edit = is_edit
        self.now = self._ask("now", lambda: int(time.time()) + 1)

    def rows(self, table: Name, where: str = "1") -> int:
        return int(self._value(f"SELECT count() FROM {table.sql} WHERE {where}"))

    def ttl_cutoffs(self, chain: ViewChain) -> list[ExpiryCutoff | None]:
        """Return a cutoff for each TTL, present or former, that may have deleted some of what `chain` reads."""
        target, table = self._target, chain.table

        def count_rows() -> bool:
            with target.between_batches():
                return has_every_row(target, self._settings, self._diff.old, table)

        can_prove = bool(table.ttl_rules) and not chain.is_shadow and not target.is_shared
        is_unexpired = can_prove and self._ask(f"intact {table.name}", count_rows)
        columns = chain.stored_columns_read
        return ttl_cutoffs(target.engine, target.journal, table, columns, self.now, has_every_row=is_unexpired)

    # Recomputing a table

    def carry_over(self, fill: Fill, fills: Mapping[Name, Fill]) -> None:
        """Add to `fill` the old rows that its inputs cannot give again, or their loss. `fills` are those above it."""
        table, old = fill.table, self._diff.old.tables.get(fill.table.name)
        if stores_seen_keys(table.name):
            # All seen keys are kept: they are not worth refusing a change for, and a duplicate does no harm.
            was_fed = old and self._diff.old.views_into(table.name)
            fill.carried = CarriedRows(old, {name: Ref(name) for name in old.columns}) if old and was_fed else None
            return
        inputs = [each for chain in fill.chains for each in self._with_upper_chains(chain, fills)]
        if not (old and old.has_parts and self.rows(table.name)):
            expiring = sorted({str(chain.table.name) for chain in inputs if chain.table.ttl_rules})
            fill.notes += [f"it starts with what the TTL of {name} has left" for name in expiring]
            return
        if inputs and all(map(self._gives_current_state, inputs)):
            fill.input_is_complete = True
            return
        self._add_loss_of_deleted_rows(fill, inputs)
        engine, journal = self._target.engine, self._target.journal
        cutoffs = [
            (chain, cutoff)
            for chain in inputs
            for cutoff in [*self.ttl_cutoffs(chain), *late_starts(engine, journal, chain, table.name)]
        ]
        time_names = {cutoff.column.name for _, cutoff in cutoffs if cutoff}
        old_rows = CarriedRows(old, carried_columns(self._diff, fill, time_names))
        lineages = [chain.lineage for chain in fill.chains]
        comparison = comparison_for(table, lineages, aggregated=any(chain.aggregates for chain in inputs))
        keys = [key for key in comparison.keys_and_version(table) if columns_of(key) <= old_rows.columns.keys()]

        def count_before(chain: ViewChain, cutoff: ExpiryCutoff, condition: str = "") -> int:
            where = f"{keys_after(cutoff, table, keys, chain.lineage, '<')}{condition}"
            return self._count(table, replace(old_rows, where=where))

        boundaries: _Boundaries = {}
        has_older_buckets = lacks_time_key = False
        for chain, cutoff in cutoffs:
            if cutoff and (after := keys_after(cutoff, table, keys, chain.lineage)):
                has_older_buckets |= count_before(chain, cutoff) > 0
                boundaries[after] = chain, cutoff
            else:
                lacks_time_key = True
        # Rows also go by DROP PARTITION. That shows as buckets from before the oldest row that no cutoff explains.
        after_all = " AND ".join(["1", *boundaries])
        for chain in inputs if self._may_outlive_its_rows(old) else []:
            for oldest in self._oldest_rows(chain):
                if not (after := keys_after(oldest, table, keys, chain.lineage)):
                    lacks_time_key |= self._has_buckets_before(old, chain, oldest)
                elif count_before(chain, oldest, f" AND {after_all}"):
                    has_older_buckets = fill.outlives_deleted_rows = True
                    boundaries[after] = chain, oldest

        may_compare_all = not self._is_repair and (lacks_time_key or not self._is_edit)
        if not (boundaries or lacks_time_key):
            fill.input_is_complete = True
        elif not has_older_buckets and may_compare_all and self._is_exact(table.name, {}):
            fill.input_is_complete = self._would_show_a_lost_row(fill)
        elif lacks_time_key:
            above = ", ".join(dict.fromkeys(str(chain.table.name) for chain in inputs))
            fill.losses.append(f"what it counts of rows that are no longer in {above}: no time key can carry that over")
        else:
            self._split(fill, old_rows, keys, boundaries)

    def _gives_current_state(self, chain: ViewChain) -> bool:
        """Tell whether the chain's destination is about the rows as they are now, and so has no history to keep."""
        follows = chain.views[0].is_final or signed_columns(self._diff.new, chain.table.name)
        return bool(follows) and not chain.table.ttl_rules

    def _split(self, fill: Fill, old_rows: CarriedRows, keys: list[Expr], boundaries: _Boundaries) -> None:
        """Recompute the buckets that are after every boundary, and carry over the others."""
        table, old = fill.table, old_rows.old
        starts = {}  # Each condition on the recomputed buckets, with the second at which those start.
        for after, (chain, cutoff) in boundaries.items():
            if self._can_recompute_bucket_at(old, chain, cutoff, after):
                starts[keys_after(cutoff, table, keys, chain.lineage, ">=") or after] = cutoff.second
            else:
                starts[after] = bucket_end(self._target.engine, cutoff, table, keys, chain.lineage)
        latest = max((cutoff for _, cutoff in boundaries.values()), key=lambda each: each.second)
        fill.where, fill.carried_until, fill.recomputed_from = " AND ".join(starts), latest.second, max(starts.values())
        fill.carried = carried = replace(old_rows, where=f"NOT ({fill.where})")
        if rows := self._count(table, carried):
            fill.carried_rows = rows
            fill.notes.append(f"{rows:,} rows, up to the bucket of {latest.text}, are carried over as they are")
            self._add_losses_of_retyping(fill, carried)
            used = {name for expr in carried.columns.values() for name in columns_of(expr)}
            if lost := [column.name for column in old.stored if column.name not in used and column.insertable]:
                fill.losses.append(f"{', '.join(lost)} in the {rows:,} rows that are carried over")

    def _with_upper_chains(self, chain: ViewChain, fills: Mapping[Name, Fill]) -> Iterator[ViewChain]:
        """Yield `chain`. If it reads a shadow table, also yield chains from the tables that limit its history."""
        yield chain
        if not chain.is_shadow:
            return
        fill = fills[chain.table.name]
        if fill.carried:
            carried = fill.carried.columns.items()
            columns = {new: old for new, expr in carried for old in columns_of(expr) if is_monotonic_in(expr, old)}
            read = {name: columns[stored] for name, stored in chain.columns.items() if stored in columns}
            yield ViewChain(self._diff.old.tables[chain.table.name], read, chain.views)
        else:
            for upper in fill.chains:
                yield from (each.then(*chain.views) for each in self._with_upper_chains(upper, fills))

    def _oldest_rows(self, chain: ViewChain) -> Iterator[ExpiryCutoff]:
        """Yield a cutoff at the oldest row, for each time column that the chain's destination is monotonic in.

        A repair gets none, since it takes the stored rows as right.
        """
        for column in () if chain.is_shadow or self._is_repair else time_columns(chain):
            oldest = f"ifNull(toString(minOrNull({quote(column.name)})), '2100-01-01')"
            text = self._value(f"SELECT {oldest} FROM {chain.table.name.sql}")
            value = f"CAST({literal(text)}, {literal(column.type.bare.sql)})"
            second = self._value(f"SELECT toUnixTimestamp(toDateTime({value} + 1))")
            yield ExpiryCutoff(column, Const(value), text, second)

    def _old_keys_after(self, old: Table, chain: ViewChain, cutoff: ExpiryCutoff, operator: str) -> str | None:
        """Like `keys_after`, for the old table and its old views over the table that `chain` reads."""
        chains = [each for each in stored_chains(self._diff.old, old.name) if each.table.name == chain.table.name]
        # In a table that never merges, every column is part of a row's identity.
        keys = [Ref(column.name) for column in old.stored] if old.keeps_every_row else old.key
        return next(filter(None, (keys_after(cutoff, old, keys, each.lineage, operator) for each in chains)), None)

    def _may_outlive_its_rows(self, old: Table) -> bool:
        """Tell whether the old table may have buckets from before the oldest row of its inputs."""
        chains = stored_chains(self._diff.old, old.name)
        oldest = [(chain, each) for chain in chains for each in self._oldest_rows(chain)]
        return not oldest or any(self._has_buckets_before(old, *each) for each in oldest)

    def _has_buckets_before(self, old: Table, chain: ViewChain, cutoff: ExpiryCutoff) -> bool:
        condition = self._old_keys_after(old, chain, cutoff, "<")
        return condition is not None and self.rows(old.name, condition) > 0

    def _can_recompute_bucket_at(self, old: Table, chain: ViewChain, cutoff: ExpiryCutoff, after: str) -> bool:
        """Tell whether the bucket that contains `cutoff` keeps its size, and the stored rows give all that it has."""
        bucket = self._old_keys_after(old, chain, cutoff, "=")
        if not bucket or self._old_keys_after(old, chain, cutoff, ">") != after or not self.rows(old.name, bucket):
            return False
        return self._is_exact(old.name, {chain.table.name: cutoff})

    def _is_exact(self, table: Name, cutoffs: Mapping[Name, ExpiryCutoff]) -> bool:
        """Tell whether the old table equals what the stored rows give: its buckets at `cutoffs`, or else all of it."""
        question = " ".join([f"whole {table}", *(f"{name} {each.text}" for name, each in cutoffs.items())])
        return bool(self._ask(question, lambda: self._verdict(table, cutoffs, "=", despite_ttl=True) == "exact"))

    def _would_show_a_lost_row(self, fill: Fill) -> bool:
        """Tell whether the old table counted or summed every row that the new views read.

        Only then does being exact prove that no such row has expired. A maximum, say, may not change with one.
        """

        def adds_up(view: View) -> bool:
            totals = (Total.of(call) for expr in view.select.outputs.values() for call in aggregates_of(expr))
            return view.select.group_by is None or any(t.traits.merged_by == "sum" and not t.conditions for t in totals)

        views = self._diff.old.views_into(fill.table.name)
        old_filters = {view.select.where and self._diff.translate(view.source, view.select.where) for view in views}
        new_filters = {view.select.where for view in fill.views}
        return all(map(adds_up, views)) and (None in old_filters or new_filters <= old_filters)

    # Losses

    def add_losses_of_copy(self, fill: Fill) -> None:
        """Add what a copy of the old table would lose: values, filtered rows, columns, and rows that get merged."""
        assert fill.carried
        table, carried, name = fill.table, fill.carried, fill.table.name
        old = self._diff.old.tables[name]
        self._add_losses_of_retyping(fill, carried)
        if carried.old_where != "1" and (filtered := self.rows(name, f"NOT ifNull({carried.old_where}, 0)")):
            fill.losses.append(f"{filtered:,} rows that the new WHERE leaves out")
        if self._diff.dropped_columns(name):
            fill.losses.append(self._diff.describe_dropped(name))
        if table.keeps_every_row or (old.engine, old.key) == (table.engine, table.key):
            return
        old_keys = {self._diff.translate(name, key) for key in old.key}
        if old.keeps_every_row or old.engine != table.engine or not old_keys <= set(table.key):
            key, rows = ", ".join(key.sql for key in table.key) or "1", carried.query(table, name.sql)
            if merged := self._value(f"SELECT count() - uniqExact(sipHash128(tuple({key}))) FROM ({rows})"):
                fill.losses.append(f"the detail of {merged:,} rows that share a key with another, and will be merged")

    def _add_losses_of_retyping(self, fill: Fill, carried: CarriedRows) -> None:
        name = fill.table.name
        for column, condition in carried.lossy_values(fill.table).items():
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

    def _add_loss_of_deleted_rows(self, fill: Fill, inputs: list[ViewChain]) -> None:
        """Report it if the old table counts rows that were deleted with `sql`, and are later than the oldest row."""
        name, removed = fill.table.name, self._target.journal.rows_removed
        if self._is_repair or not (chains := [chain for chain in inputs if removed.has(chain.table.name)]):
            return
        oldest = {chain.table.name: each for chain in chains for each in self._oldest_rows(chain)}
        if self._ask(f"status {name}", lambda: self._verdict(name, oldest, ">", despite_ttl=False)) == "differing":
            fill.losses.append(
                f"what it counts of rows that were deleted from {chains[0].table.name}; "
                "if that is meant, `verify --repair` removes it"
            )

    # Asking

    def _verdict(self, table: Name, cutoffs: Mapping[Name, ExpiryCutoff], operator: str, *, despite_ttl: bool) -> str:
        """Verify some keys of a live table; see `compare_tables`."""
        target, settings = self._target, self._settings
        if not target.pipeline.without_internal().views_into(table):
            return "not checkable"
        results = compare_tables(
            target, settings, [table], lambda *_: None, despite_ttl=despite_ttl, cutoffs=cutoffs, operator=operator
        )
        return results[table].verdict.status

    def _count(self, table: Table, carried: CarriedRows) -> int:
        return int(self._value(f"SELECT count() FROM ({carried.query(table, carried.old.name.sql)})"))

    def _value(self, query: str) -> Any:
        return self._ask(query, lambda: self._target.engine.value(query))

    def _ask(self, question: str, answer: Callable[[], Any]) -> Any:
        if question not in self._answers:
            self._answers[question] = answer()
        return self._answers[question]
