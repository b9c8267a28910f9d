"""Run the statements that a user sends with `rollhouse sql`, and record which tables they leave stale."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from rollhouse.change.statements import staged_inserts
from rollhouse.change.statements.staleness import StatementImpact, resolve_effect
from rollhouse.errors import RollhouseError
from rollhouse.model.coverage import FormerTtl, Span
from rollhouse.model.fronts import table_for_inserts
from rollhouse.model.pipeline import Pipeline, stores_seen_keys
from rollhouse.project.settings import Settings
from rollhouse.project.unique import seen_view
from rollhouse.sql import output_clause
from rollhouse.sql.effects import INSERTS, Action, Effect, read_effects, with_insert_into
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.stream import Reading
from rollhouse.state.records import Mark
from rollhouse.targets import dictionaries
from rollhouse.targets.target import Target
from rollhouse.verify import row_counts
from rollhouse.verify.cutoffs import ttls_so_far
from rollhouse.verify.parts import wait_for_mutations
from rollhouse.verify.stale import combined, gap_marks, gaps_with, stale_marks, stale_tables
from rollhouse.verify.view_chains import stored_chains

_MUTATION_SECONDS = 2
"""How long intake waits for an ALTER that was sent without `mutations_sync`. After that it goes on beside intake."""


def run(target: Target, settings: Settings, query: str, format: str, options: Mapping[str, object]) -> bytes:
    """Run `query` and return its output. Unless it only reads, it runs between two batches."""
    engine, database = target.engine, settings.database
    if engine.local.is_read_only(query):
        return engine.output_for_user(query, format, _existing(target, database), options)
    statements = read_effects(engine.parser, query, database)
    target.refuse_writes_to_others({each.table for group in statements for each in group})
    if _existing(target, database) != database:
        engine.execute(f"CREATE DATABASE IF NOT EXISTS {quote(database)}")
    with target.between_batches(changes_schema=True, to_repair=True):
        first = next((each for each in statements[0] if each.action is Action.INSERT), None) if statements else None
        if first and (behind := table_for_inserts(target.pipeline, first.table)) != first.table:
            query = with_insert_into(engine.parser, query, behind)
            statements = read_effects(engine.parser, query, database)
        staged = staged_inserts.staged_table(target.pipeline, statements)
        if staged and len(texts := staged_inserts.one_by_one(engine.parser, query, staged, statements)) > 1:
            return b"".join(run(target, settings, text, format, options) for text in texts)
        recorder = _Recorder(target, settings, statements)
        try:
            if staged:
                output = staged_inserts.insert(target, staged, query, format, database, options)
            else:
                output = engine.output_for_user(query, format, database, options)
        except RollhouseError:
            with suppress(RollhouseError):  # If this fails too, the record of the worst case stays.
                recorder.finish(has_failed=True)
            raise
        else:
            recorder.finish(has_failed=False)
        finally:
            target.journal.own_statements.discard(recorder.id)
        dictionaries.reload_loaded(target, target.own_dictionaries())
    return output


def as_reading(target: Target, settings: Settings, query: str, format: str) -> Reading | None:
    """Return `query` as one that can be streamed, if it is a single SELECT."""
    engine = target.engine
    if not (found := engine.local.is_read_only(query) and output_clause.of_select(engine.parser, query)):
        return None
    sql, clause = found
    return Reading(sql, clause.format or format, _existing(target, settings.database), clause.settings)


def _existing(target: Target, database: str) -> str:
    """Return `database`, or `default` if it has not been created yet."""
    is_there = database == "default" or target.engine.value(f"EXISTS DATABASE {quote(database)}")
    return database if is_there else "default"


class _Recorder:
    """Records the worst that statements can do when it is made, and what they did in `finish`. Needs the fence."""

    def __init__(self, target: Target, settings: Settings, statements: list[list[Effect]]) -> None:
        self.id = uuid.uuid4().hex
        self._target, self._settings, self._journal = target, settings, target.journal
        self._before = pipeline = target.deployed()
        self._effects = effects = [
            each for group in statements for one in group for each in resolve_effect(target, pipeline, one)
        ]
        self._impact = StatementImpact(target, settings, pipeline, effects, is_one_statement=len(statements) == 1)
        self._stale_before = stale_tables(self._journal, pipeline)
        reached = [pipeline.tables[n] for n in pipeline.below(each.table for each in effects) if n in pipeline.tables]
        self._unexpired = [t.name for t in reached if row_counts.has_every_row(target, settings, pipeline, t)]
        worst = self._impact.stale_at_worst()
        self._journal.own_statements.add(self.id)
        # Datasets stop reading a table before the rows above it change. An INSERT that succeeds reaches every table.
        edited = {name: worst[name] for name in self._impact.stale_from_edits()}
        marks = stale_marks(self._journal, pipeline, combined(self._stale_before, edited)) if edited else []
        marks += [self._journal.row_surplus.remove(table.name) for table in reached if table.keeps_every_row]
        self._journal.commit(
            [*marks, self._journal.running_statements.set(self.id, worst or None), *self._precautions(statements)]
        )

    def finish(self, *, has_failed: bool) -> None:
        """Replace the record of the worst case with what has happened."""
        target, settings, journal = self._target, self._settings, self._journal
        target.forget_schema()
        pipeline = target.deployed()
        edited = [each.table for each in self._effects if each.action in (Action.EDIT, Action.REMOVE)]
        is_mutating = bool(edited and wait_for_mutations(target, edited, _MUTATION_SECONDS))
        stale, done = self._impact.afterwards(pipeline, has_failed=has_failed)
        for name, staleness in stale.items():
            above = {chain.table.name for chain in stored_chains(pipeline, name)}
            stale[name] = replace(staleness, had_every_row=bool(above) and above.issubset(self._unexpired))
        marks = [journal.running_statements.remove(self.id), *([journal.begun_change.remove()] if stale else [])]
        marks += [journal.rows_removed.set(each.table, time.time()) for each in done if each.action is Action.REMOVE]
        inserted = (each.table for each in done if each.action in INSERTS)
        marks += [journal.written_directly.add(name) for name in inserted if not stored_chains(pipeline, name)]
        marks += [journal.row_surplus.remove(name) for name in {*stale, *pipeline.below(each.table for each in done)}]
        if not is_mutating and pipeline.views.keys() == self._before.views.keys():
            unexpired = (pipeline.tables[name] for name in self._unexpired if name in pipeline.tables)
            marks += [row_counts.recount_mark(target, settings, pipeline, table) for table in unexpired]

        # Tables that were emptied together with all else that their source feeds agree again.
        emptied: set[Name] = set()
        for source in self._sources_above({each.table for each in done if each.action is Action.REMOVE}):
            stored, raw = self._stored_below(source), self._event_tables(source)
            empty = {name for name in stored if name not in pipeline.tables or not self._has_rows(name)}
            emptied |= empty if stored == empty else set()
            if raw <= empty and raw & {each.table for each in done}:
                marks += (files := self._forget_files_and_keys(pipeline, source))
                # A file that is loaded again also adds to the buckets whose rows had expired.
                stale |= {name: replace(stale[name], span=Span()) for name in stale.keys() & stored if files}
        # A table that cannot be recomputed cannot be repaired, so it and those below it have a gap at once.
        lost = {n: each for n, each in stale.items() if pipeline.views_into(n) and not stored_chains(pipeline, n)}
        marks += gap_marks(journal, {**gaps_with(journal, pipeline, lost), **dict.fromkeys(emptied, ())})
        for records in (journal.verdicts, journal.written_directly, journal.rows_removed):
            marks += map(records.remove, emptied)
        changes = {
            **dict.fromkeys(self._impact.stale_from_edits()),  # They were made stale beforehand, to be safe.
            **combined(self._stale_before, stale),
            **dict.fromkeys(emptied),
        }
        journal.commit([*stale_marks(journal, pipeline, changes), *marks])

    def _precautions(self, statements: list[list[Effect]]) -> Iterator[Mark]:
        """Yield the marks that must be written before the statements run.

        A rebuild under way starts over, since its snapshots would undo any change but an INSERT. A TTL that may change
        is recorded, since lifting it brings no row back.
        """
        if any(each.action not in INSERTS for group in statements for each in group):
            yield self._journal.begun_change.remove()
        changes = Counter(each.table for each in self._effects if each.action is Action.EXPIRE)
        for name in {each.table for each in self._effects if each.action in (Action.EXPIRE, Action.REDEFINE)}:
            table = self._before.tables.get(name)
            if table and (changes[name] or any(column.ttl for column in table.stored)):
                ttls = ttls_so_far(self._target.engine, self._journal, table, int(time.time()) + 1)
                # Nothing is known of a TTL that is set and changed again by the same call.
                ttls += [FormerTtl("", "", "")] if changes[name] > 1 else []
                yield self._journal.former_ttls.set(name, ttls or None)

    def _sources_above(self, tables: set[Name]) -> list[Name]:
        pipeline = self._before
        sources = (name for name in pipeline.tables if not pipeline.views_into(name))
        return [name for name in sources if tables.intersection(pipeline.below([name]))]

    def _stored_below(self, source: Name) -> set[Name]:
        tables = (self._before.tables.get(name) for name in self._before.below([source]) if not stores_seen_keys(name))
        return {table.name for table in tables if table and table.has_parts}

    def _event_tables(self, source: Name) -> set[Name]:
        """Return the tables that hold a source's events: itself, its archives, or else all that it feeds."""
        stored = self._stored_below(source)
        return {source} & stored or {each.table.name for each in self._before.archives(source)} or stored

    def _forget_files_and_keys(self, pipeline: Pipeline, source: Name) -> list[Mark]:
        """Let an emptied source take the same events again: truncate its seen keys, and return marks for its files."""
        view = seen_view(pipeline, source)
        if view and view.destination in pipeline.tables and not pipeline.sharded:
            self._target.engine.execute(f"TRUNCATE TABLE {view.destination.sql}")
        return self._journal.without_files(source)

    def _has_rows(self, table: Name) -> bool:
        return bool(self._target.engine.rows(f"SELECT 1 FROM {table.sql} LIMIT 1"))
