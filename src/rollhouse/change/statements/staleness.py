"""Work out which tables a user's statements leave stale, and for the events of what time.

Views see only inserts. So a statement that changes stored rows makes the tables which were computed from them stale,
and the table itself if views feed it. There are two estimates:

1. Before the statements run, the worst that their effects can do. It counts if the process is killed.
2. Afterwards, what they did, going by the tables' block numbers, mutations and definitions. That also finds writes
   which the statements' text does not show.

Whatever cannot be told errs towards more tables, and more time.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

from rollhouse.change.statements.time_spans import time_span
from rollhouse.model.coverage import END, NEVER, SECOND, Span
from rollhouse.model.pipeline import Archive, Pipeline, Table, View, stores_seen_keys
from rollhouse.project.settings import Settings
from rollhouse.project.unique import seen_view
from rollhouse.sql.columns import Column
from rollhouse.sql.effects import INSERTS, Action, Effect, names_in
from rollhouse.sql.expr import Ref, columns_of
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.state.values import Staleness
from rollhouse.targets.target import Target
from rollhouse.verify.parts import last_blocks
from rollhouse.verify.stale import combined
from rollhouse.verify.view_chains import computed_from, stored_chains

_EDITS = (Action.EDIT, Action.REMOVE)
_FORWARDING = ("Distributed", "Buffer", "Alias")


def resolve_effect(
    target: Target, pipeline: Pipeline, effect: Effect, seen: frozenset[Name] = frozenset()
) -> Iterator[Effect]:
    """Yield `effect` for each table or view that it reaches: those of a database, or behind a name that forwards."""
    name = effect.table
    logical = {target.parts_table(table): table for table in (*pipeline.inner_tables, *pipeline.sharded)}
    definition = pipeline.definitions.get(name)
    if name in seen:
        return
    if not name.table:
        yield from (replace(effect, table=each) for each in pipeline.definitions if each.database == name.database)
    elif name in logical:
        yield replace(effect, table=logical[name])
    elif definition and definition.engine in _FORWARDING:
        action = Action.PARTIAL_INSERT if effect.action is Action.INSERT else effect.action
        for each in names_in(definition.engine_words, name.database):
            yield from resolve_effect(target, pipeline, replace(effect, table=each, action=action), seen | {name})
    elif name in pipeline.views and effect.action in (Action.INSERT, Action.PARTIAL_INSERT, Action.EDIT):
        yield replace(effect, table=pipeline.views[name].destination)
    elif name in pipeline.views or name in pipeline.tables:
        yield effect


class StatementImpact:
    """The staleness that some statements cause. Make it before they run, while the rows that they change are there."""

    def __init__(
        self, target: Target, settings: Settings, pipeline: Pipeline, effects: list[Effect], *, is_one_statement: bool
    ) -> None:
        self._target, self._engine, self._settings, self._pipeline = target, target.engine, settings, pipeline
        self._is_one_statement = is_one_statement
        self._blocks, self._mutations = last_blocks(self._engine), self._last_mutations()
        self._spans: dict[Effect, Span] = {}
        """For each effect, the time of the events that it may change."""
        is_predictable, inserted = True, set[Name]()
        for each in effects:
            # Once rows have been written, a WHERE may match other rows than it does now.
            each = each if is_predictable else replace(each, where=None)
            is_predictable &= each.action is Action.REMOVE and each.where is not None
            # A table that is empty now may get rows, which its views see, before it loses them again.
            self._spans[each] = self._span_before(each) or (Span() if each.table in inserted else NEVER)
            if each.action in INSERTS:
                inserted.update(pipeline.below([each.table]))

    def stale_from_edits(self) -> dict[Name, Staleness]:
        """Return the tables that are stale once the statements which change or remove stored rows have run."""
        return combined(*(self._stale_from(each, span) for each, span in self._spans.items() if each.action in _EDITS))

    def stale_at_worst(self) -> dict[Name, Staleness]:
        """Return the tables that are stale if the statements are cut short."""
        return combined(*(self._stale_from(_as_failed(each), span) for each, span in self._spans.items()))

    def afterwards(self, after: Pipeline, *, has_failed: bool) -> tuple[dict[Name, Staleness], list[Effect]]:
        """Return the tables that the statements have made stale, and the effects that took place."""
        blocks, mutations, before = last_blocks(self._engine), self._last_mutations(), self._pipeline

        def has_grown(name: Name) -> bool:
            storage = before.storage_table(name)
            return blocks.get(storage, 0) > self._blocks.get(storage, 0) or mutations.get(
                storage
            ) != self._mutations.get(storage)

        def has_changed(name: Name) -> bool:
            storage = before.storage_table(name)
            is_same = blocks.get(storage) == self._blocks.get(storage) and not has_grown(name)
            return not is_same or self._target.spans_nodes() or name not in after.definitions

        spans: dict[Effect, Span] = {}
        for each, span in self._spans.items():
            table = before.tables.get(each.table)
            if each.action in INSERTS:
                # An INSERT that failed may have written nothing, and with some settings one may write later.
                if not has_failed or any(map(has_changed, before.below([each.table]))):
                    spans[_as_failed(each) if has_failed else each] = self._span_of_new_rows(after, each, has_failed)
            elif each.action is Action.FEED:  # The view may have written rows, and been dropped again.
                spans |= {replace(each, action=Action.EDIT): Span()} if has_grown(each.table) else {}
            elif table is None:  # A view, which may have been put back after it missed some rows.
                spans |= {} if has_failed and self._is_one_statement else {each: span}
            elif each.action is Action.REDEFINE:
                columns = _redefined(table, after.tables.get(each.table))
                spans |= {replace(each, columns=columns): span} if columns else {}
            elif not (has_failed and self._is_one_statement) or has_changed(each.table):
                spans[each] = span | (NEVER if each.where else self._time_span(after.tables.get(each.table)))
        for each in [each for each in spans if each.action is Action.INSERT and self._has_repeats(each.table)]:
            spans[replace(each, action=Action.REPEAT)] = self._span_of_new_rows(after, each, has_failed=True)
        # Whatever else has been written to was reached by a way that the statements do not show.
        refreshed = (each.destination for each in before.definitions.values() if each.kind is Kind.REFRESHABLE)
        named = [
            *(each.table for each in self._spans),
            *filter(None, refreshed),
            *self._target.written_by_others(self._settings),
        ]
        for name in filter(has_grown, before.tables.keys() - before.below(named)):
            spans[Effect(name, Action.EDIT)] = self._time_span(after.tables.get(name))
        views = [view for a, b in ((before, after), (after, before)) for view in _views_not_in(a, b)]
        found = combined(
            *(self._stale_from(*each) for each in spans.items()),
            *(self._stale_from_view(after, view) for view in views),
        )
        return found, [each for each, span in spans.items() if span or each.action not in _EDITS]

    def _stale_from(self, effect: Effect, span: Span) -> dict[Name, Staleness]:
        """Return the tables that one effect makes stale. An INSERT spares those below, whose views saw its rows."""
        pipeline, name, action = self._pipeline, effect.table, effect.action
        if name in pipeline.views:
            return self._stale_from_view(pipeline, pipeline.views[name]) if action is not Action.TUNE else {}
        if action in (Action.TUNE, Action.EXPIRE) or not span:
            return {}
        staleness = Staleness(f"{name.table} was changed with `sql`: {action.value}", span)
        readers = {each for each in computed_from(pipeline, name) if _reads(pipeline, each, name, effect.columns)}
        below = set(pipeline.below([name])[1:])
        if action is Action.INSERT:
            readers -= below
        elif action in (Action.PARTIAL_INSERT, Action.REPEAT):
            readers |= below
        found = dict.fromkeys(readers, staleness)
        # An archive, or a source of views with FINAL, that cannot be recomputed is what the raw rows are: never stale.
        is_archive = any(each.table.name == name for v in pipeline.views_into(name) for each in self._archives(v))
        is_raw = is_archive or any(view.is_final for view in pipeline.views_from(name))
        if pipeline.views_into(name) and (stored_chains(pipeline, name) or not is_raw):
            found[name] = replace(staleness, has_own_rows=action in INSERTS)
        stored = (pipeline.tables.get(each) for each in found if not stores_seen_keys(each))
        return {table.name: found[table.name] for table in stored if table and table.has_parts}

    def _stale_from_view(self, pipeline: Pipeline, view: View) -> dict[Name, Staleness]:
        """Return what adding, changing or dropping a view makes stale. A dropped view also misses events to come."""
        destination = pipeline.tables.get(view.destination)
        if destination is None or stores_seen_keys(view.destination):
            return {}
        chains = stored_chains(pipeline, view.destination) or stored_chains(self._pipeline, view.destination)
        span = self._time_span(chains[0].table if chains else destination)
        if view.name not in pipeline.views or pipeline is self._pipeline:
            span = Span(span.start if span else int(time.time()) * SECOND, END)
        elif self._time_span(destination):
            span = Span()  # All that the table has may have been written another way.
        names = computed_from(pipeline, destination.name) if destination.is_null else {destination.name}
        staleness = Staleness(f"the view {view.name.table} was changed with `sql`", span)
        return dict.fromkeys(names, staleness) if span else {}

    def _has_repeats(self, source: Name) -> bool:
        """Tell whether an INSERT, which `unique` does not guard, repeated a key that a Replacing table relies on."""
        pipeline, view = self._pipeline, seen_view(self._pipeline, source)
        below = filter(None, map(pipeline.tables.get, pipeline.below([source])))
        if not (view and view.destination in pipeline.tables and any(each.is_replacing for each in below)):
            return False
        seen = view.destination
        new = f"SELECT __key FROM {seen.sql} WHERE {self._inserted_rows(seen)}"
        query = f"SELECT 1 FROM {seen.sql} WHERE __key IN ({new}) GROUP BY __key HAVING count() > 1 LIMIT 1"
        return bool(self._engine.rows(query))

    def _inserted_rows(self, table: Name) -> str:
        """Return a condition that selects every row inserted since the statements began, and maybe others."""
        if self._target.spans_nodes([table]):
            return "1"
        storage = self._pipeline.storage_table(table)
        parts = f"(database, table) = {literal(tuple(storage))} AND max_block_number >= {self._blocks.get(storage, 0)}"
        return f"_part IN (SELECT name FROM system.parts WHERE {parts})"

    def _archives(self, view: View) -> list[Archive]:
        source = self._pipeline.tables.get(view.source)
        return self._pipeline.archives(view.source) if source and source.is_null else []

    def _span_before(self, effect: Effect) -> Span:
        """Return the time of the events that `effect` may change, going by the rows that are there before it runs."""
        table = self._pipeline.tables.get(effect.table)
        if table is None or effect.action in INSERTS:
            return Span()
        if effect.action is Action.REDEFINE:
            return Span()  # It is also about what the tables below have kept of rows that have expired.
        if effect.action in (Action.TUNE, Action.EXPIRE, Action.FEED) or not table.has_parts:
            return NEVER
        span = self._time_span(table, effect.where or "1")
        times = (
            name for each in table.stored if each.type.is_time for name in columns_of(table.expanded(Ref(each.name)))
        )
        # A row whose time is updated, or a partition that is attached, may be of any time.
        is_moved = not effect.columns.isdisjoint([*times, *(name for each in table.ttl_rules for name in each.columns)])
        is_attached = effect.where is None and effect.action is Action.EDIT
        return Span() if (span and is_moved) or (is_attached and not span) else span

    def _span_of_new_rows(self, after: Pipeline, effect: Effect, has_failed: bool) -> Span:
        """Return the time of an INSERT's rows, from the first table that got any. Empty if nothing can be stale."""
        if effect.action is Action.INSERT and not (has_failed or self._pipeline.views_into(effect.table)):
            return NEVER
        span = NEVER
        for table in filter(None, map(after.tables.get, self._pipeline.below([effect.table]))):
            if table.has_parts and not stores_seen_keys(table.name) and not span:
                span = self._time_span(table, self._inserted_rows(table.name))
        return span or (NEVER if effect.action is Action.INSERT else Span())

    def _time_span(self, table: Table | None, where: str = "1") -> Span:
        return time_span(self._engine, self._target.journal, self._pipeline, table, where)

    def _last_mutations(self) -> dict[Name, str]:
        query = "SELECT database, table, max(toString((create_time, mutation_id))) FROM system.mutations GROUP BY ALL"
        return {Name(database, table): last for database, table, last in self._engine.rows(query)}


def _as_failed(effect: Effect) -> Effect:
    return replace(effect, action=Action.PARTIAL_INSERT) if effect.action is Action.INSERT else effect


def _redefined(old: Table, new: Table | None) -> frozenset[str]:
    """Return the columns that may read as other values. A DEFAULT gives the values of parts that lack its column."""

    def meaning(column: Column | None) -> object:
        return column and (column.type, column.kind, column.default)

    after = new.columns if new and new.key == old.key else {}
    return frozenset(name for name, column in old.columns.items() if meaning(column) != meaning(after.get(name)))


def _reads(pipeline: Pipeline, reader: Name, table: Name, columns: frozenset[str]) -> bool:
    """Tell whether a change to `columns` of `table` may change what `reader` should hold. No columns means all."""
    chains = [chain for chain in stored_chains(pipeline, reader) if chain.table.name == table]
    stored = pipeline.tables[table]
    if not (columns and chains and stored.keeps_every_row):
        return True
    read = {name for chain in chains for name in chain.stored_columns_read}
    for _ in stored.columns:  # A column may be computed from others, and those from others again.
        inputs = {name for each in read if (default := stored.columns[each].default) for name in columns_of(default)}
        if inputs & stored.columns.keys() <= read:
            break
        read |= inputs & stored.columns.keys()
    expiring = {name for each in stored.ttl_rules for name in each.columns}
    return any(name in columns or name.partition(".")[0] in columns for name in read | expiring)


def _views_not_in(a: Pipeline, b: Pipeline) -> list[View]:
    """Return the views of `a` that `b` lacks, or defines in another way."""
    return [
        view for name, view in a.views.items() if name not in b.views or b.views[name].definition != view.definition
    ]
