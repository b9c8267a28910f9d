"""The one way in: convert a batch, run it through the stage, and commit the rows with the source's checkpoint."""

import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from queue import Queue

from rollhouse.errors import EngineError, RollhouseError, WarehouseError
from rollhouse.ingest import dead_letters, poison_events, unique
from rollhouse.ingest.batch import Batch, Layout, Receipt
from rollhouse.ingest.commit_times import CommitTimes
from rollhouse.ingest.convert.rows import Rows
from rollhouse.ingest.converters import Converted, Converters
from rollhouse.ingest.erased import Sieve
from rollhouse.ingest.field_matching import Matcher
from rollhouse.model.pipeline import Pipeline, stores_seen_keys
from rollhouse.sql.quoting import Name, literal
from rollhouse.state.values import Activity
from rollhouse.targets import dictionaries
from rollhouse.targets.stage import Stage
from rollhouse.targets.target import Target

_CONVERTERS = 2
_CROWDED_PARTS = 100
"""Past this many parts in a partition, each commit waits for merges: 10 ms for each further part."""

Gate = Callable[[Name], Pipeline | None]
"""Makes a table ready for events, outside the fence, or raises. If it returns a Pipeline, only that one takes them."""


class OvertakenError(WarehouseError):
    """Another worker has moved a source's checkpoint, or paused it."""


@dataclass
class _Commit:
    """One batch's commit, over all the attempts at it."""

    converted: Converted
    """It is replaced if the batch's table changes."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    receipt: Receipt | None = None
    """Set once an attempt may have committed."""


class Writer:
    """Commits batches. Safe to share between threads: batches are converted side by side, and committed in turn."""

    def __init__(self, target: Target, converters: Converters, gate: Gate) -> None:
        self._target, self._converters, self._gate = target, converters, gate
        self._engine, self._journal = target.engine, target.journal
        self._sieve = Sieve(target)
        self.commit_times = CommitTimes()
        self._last_stored: dict[Name, tuple[bytes, Layout]] = {}
        """For each source, a message that its views took."""
        self._parts_counted = time.monotonic()
        self._delay = 0.0
        self._search_deadline = float("inf")

    def matcher(self, table: Name, columns: tuple[str, ...] | None = None) -> Matcher:
        """Return what matches fields to `table`, or to an INSERT's `columns`. Raises InputError if there is none."""
        if table not in self._target.pipeline.tables:
            self._target.refresh()
        self._gate(table)
        return self._converters.of(table, columns=columns).matcher

    def known_matcher(self, table: Name) -> Matcher | None:
        """Return what `matcher` would, if that is known without asking the engine."""
        converter = self._converters.cached(table)
        return converter.matcher if converter else None

    def get_ready(self, table: Name) -> None:
        """Do now what the first batch for `table` would have to."""
        self._gate(table)
        self._converters.of(table)
        self._target.warm_up(table)

    def hurry(self) -> None:
        """Have the search for failing events give up after a second. Its batch is then not committed."""
        self._search_deadline = time.monotonic() + 1

    def write(self, batch: Batch) -> Receipt:
        """Commit a batch. Once this returns, it is durable. If this raises, the batch's marks say whether it is."""
        return self._commit(self._convert(batch))

    def write_all(self, batches: Iterable[Batch | None]) -> Generator[tuple[Batch, Receipt], None, None]:
        """Write batches in order, converting ahead. An idle source yields None, so that it can be stopped."""
        over = threading.Event()
        ahead: Queue[Future[Converted] | None] = Queue(_CONVERTERS - 1)
        with ThreadPoolExecutor(1, "rollhouse-read") as reader, ThreadPoolExecutor(_CONVERTERS) as pool:

            def read() -> None:
                try:
                    for batch in filter(None, takewhile(lambda _: not over.is_set(), batches)):
                        ahead.put(pool.submit(self._convert, batch))
                finally:
                    ahead.put(None)

            reading = reader.submit(read)
            converting = iter(ahead.get, None)
            try:
                for future in converting:
                    converted = future.result()
                    yield converted.batch, self._commit(converted)
                reading.result()
            finally:
                over.set()
                for future in converting:
                    if not future.exception():
                        future.result().rows.close()

    def _convert(self, batch: Batch, *, check_all: bool = False) -> Converted:
        self._gate(batch.table)
        return self._converters.convert(batch, check_all=check_all)

    def _commit(self, converted: Converted) -> Receipt:
        commit, started = _Commit(converted), time.monotonic()
        try:
            receipt = self._target.retrying(lambda: self._attempt(commit))
        finally:
            commit.converted.rows.close()
        self.commit_times.note(converted.batch.table, time.monotonic() - started)
        return receipt

    def _attempt(self, commit: _Commit) -> Receipt:
        """Stage and commit the rows. If a view fails on some, reject those; if the table has changed, convert again."""
        target, batch = self._target, commit.converted.batch
        try:
            self._wait_for_merges(batch.table)
            runs: list[Sequence[int]] | None = None
            while True:
                approved = self._gate(batch.table)
                with self._fenced():
                    if commit.receipt and target.has_committed(commit.id):
                        return commit.receipt
                    if approved not in (None, target.pipeline):
                        continue
                    if is_current := self._converters.is_current(commit.converted):
                        self._refuse_if_held(batch)
                        if self._stage_rows(commit.converted, runs):
                            return self._commit_staged(commit)
                if is_current and commit.converted.rows.is_checked:
                    runs = self._reject_poison_events(commit.converted)
                else:
                    commit.converted.rows.close()
                    commit.converted, runs = self._convert(batch, check_all=is_current), None
        except RollhouseError:
            target.forget_schema()
            raise

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        """Hold the fence. After a failure, drop the stage first, or the next batch would commit what is in it."""
        with self._target.between_batches():
            try:
                yield
            except BaseException:
                self._target.forget_schema()
                raise

    def _refuse_if_held(self, batch: Batch) -> None:
        journal, pipeline = self._journal, self._target.pipeline
        if journal.paused_sources.has(batch.table):
            # A reader starts over without a word, and is about to be stopped.
            raise (OvertakenError if batch.virtual else WarehouseError)(
                f"{batch.table} is paused; `rollhouse resume` switches it on"
            )
        if not all(map(journal.holds, batch.expects)):
            raise OvertakenError(f"another process has written the same events to {batch.table}; try again")
        if journal.replaying.has(batch.table):
            raise WarehouseError(f"{batch.table} is being replayed; if that was interrupted, run `replay` again")
        if pipeline.tables[batch.table].is_null and all(
            stores_seen_keys(v.name) for v in pipeline.views_from(batch.table)
        ):
            raise WarehouseError(f"no view reads {batch.table}, so its events would vanish")

    def _stage_rows(self, converted: Converted, runs: list[Sequence[int]] | None) -> bool:
        """Insert the good rows into the stage: in `runs` that are known to go in together, or else all at once.

        Return False if all at once fails in a way for which some rows may be to blame.
        """
        table, rows, stage = converted.batch.table, converted.rows, self._target.batch_stage()
        try:
            self._sieve.drop_rows(converted)
            if converted.converter.rules.settings.unique and rows.query:
                rows.repeated = unique.repeated(self._engine, self._target.pipeline, table, rows)
            kept = [rows.good()] if runs is None else [[row for row in run if row not in rows.erased] for run in runs]
            for run in filter(None, kept):
                stage.insert(table, *rows.insertion(run), is_local=True)
            stage.follow_changes()
        except EngineError as error:
            if runs is not None or not poison_events.may_come_from_rows(error):
                raise
            stage.clear()
            return False
        return True

    def _commit_staged(self, commit: _Commit) -> Receipt:
        target, journal, batch, rows = self._target, self._journal, commit.converted.batch, commit.converted.rows
        rejections, erased = self._sieve.sift_rejections(commit.converted)
        rejections.sort(key=lambda each: (each.event.message, each.event.line))
        repeats = [rows.events.messages[row] for row in sorted(rows.repeated)]
        receipt = Receipt(rows.good(rows.events.messages), rejections, rows.ignored, rows.defaulted, repeats, erased)
        stage = target.batch_stage()
        dead_letters.add_to_stage(self._engine, stage, replace(batch, layout=rows.events.layout), rejections)
        marks = [*batch.marks, *batch.replies(receipt)]
        if (snapshots := commit.converted.snapshots) and snapshots[0] != snapshots[1]:
            marks.append(journal.snapshots.set(batch.table, snapshots[1]))
        if receipt.messages and not batch.virtual:  # Only rows from Kafka can be replayed.
            marks.append(journal.written_directly.add(batch.table))
        if not batch.copy_of:
            counts = len(receipt.messages), len(rejections), len(repeats)
            marks.append(journal.activity.set(batch.table, journal.activity.get(batch.table, Activity()).plus(*counts)))
        commit.receipt = receipt
        target.commit_batch(marks, commit.id)
        if receipt.messages and not batch.copy_of:
            self._last_stored[batch.table] = batch.messages[receipt.messages[-1]], batch.layout
        written = target.pipeline.below([batch.table] if receipt.messages else [])
        dictionaries.reload(target, target.pipeline.dictionaries_over(set(written)))
        try:
            stage.after_commit()
        except (RollhouseError, OSError):
            target.forget_schema()
        return receipt

    def _reject_poison_events(self, converted: Converted) -> list[Sequence[int]]:
        """Reject the events on which a view fails, and return the other rows in runs that go in together."""
        batch, target = converted.batch, self._target

        @contextmanager
        def lend_stage() -> Iterator[Stage]:
            if time.monotonic() > self._search_deadline:
                raise WarehouseError("Rollhouse is stopping, and has not yet found the events on which a view fails")
            time.sleep(0.001)  # The lock is not fair, so let a batch that waits for it go first.
            with self._fenced():
                stage = target.batch_stage()
                stage.clear()
                try:
                    yield stage
                finally:
                    stage.clear()

        def last_stored() -> Rows | None:
            if not (last := self._last_stored.get(batch.source)):
                return None
            again = self._convert(Batch(batch.table, [last[0]], batch.origin, last[1], copy_of=batch.copy_of))
            cleanup.callback(again.rows.close)
            return again.rows

        with ExitStack() as cleanup:
            return poison_events.Search(
                self._engine,
                target.pipeline,
                batch.table,
                converted.rows,
                stage=lend_stage,
                last_stored=last_stored,
                are_dead_letters=bool(batch.retries),
            ).reject_poison_events()

    def _wait_for_merges(self, table: Name) -> None:
        """Slow down while a table has too many parts. ATTACH PART skips the engine's own brake on inserts."""
        if time.monotonic() - self._parts_counted > 2:
            self._parts_counted = time.monotonic()
            parts = self._engine.value(
                "SELECT max(n) FROM (SELECT count() AS n FROM system.parts WHERE active "
                f"AND has({literal([*map(tuple, self._target.pipeline.below([table]))])}, (database, table)) "
                "GROUP BY database, table, partition_id)"
            )
            self._delay = min(2.0, max(0, parts - _CROWDED_PARTS) / 100)
        time.sleep(self._delay)
