"""The one way in: convert a batch, run it through the stage, and commit the parts with the checkpoint."""

import re
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from queue import Queue

from rollhouse.engine import Engine
from rollhouse.engine.embedded import SCRATCH_PREFIX
from rollhouse.errors import EngineError, InputError, RollhouseError, WarehouseError
from rollhouse.ingest import avro, dictionaries, letters, unique
from rollhouse.ingest.batch import Batch, Receipt
from rollhouse.ingest.commit import Committer
from rollhouse.ingest.convert import Converter, Rows
from rollhouse.ingest.faults import may_be_an_event
from rollhouse.ingest.fields import Matcher
from rollhouse.ingest.journal import Journal, Mark
from rollhouse.ingest.rules import rules_for
from rollhouse.ingest.script import Ddl, finish_script, script_marks
from rollhouse.ingest.stage import Stage
from rollhouse.project.catalog import read_pipeline
from rollhouse.project.pipeline import Pipeline, holds_keys, is_own
from rollhouse.project.settings import Settings
from rollhouse.sql.text import Name

_CONVERTERS = 2
_CROWDED_PARTS = 100
"""Past this many parts in a partition, each commit waits for merges: 10 ms for each further part."""


@dataclass(frozen=True)
class _Prepared:
    batch: Batch
    converter: Converter
    rows: Rows


class Writer:
    """Safe to share between threads. Batches are converted side by side, and committed one at a time."""

    def __init__(self, engine: Engine, journal: Journal, settings: Settings) -> None:
        self.engine = engine
        self.journal = journal
        self.settings = settings
        self.registries: Callable[[Name], avro.Registry] = lambda table: avro.Registry("")
        self.approve: Callable[[Name], Pipeline | None] = lambda table: None
        """Called outside the fence. If it gives a Pipeline, the table takes events only while that is the live one."""
        self.replaying: set[Name] = set()
        """Tables that take no events for now."""
        self._lock = threading.RLock()
        self._committer = Committer(engine, journal, fsync=settings.fsync)
        self._committer.settle()
        self._has_script = bool(journal.get("script", "statements"))
        self.stand_ins: dict[Name, Name] = {}
        """Tables of Rollhouse's own that take events, each as a source does."""
        letters.create_tables(engine)
        self._letters = letters.Letters(engine)
        self._scratch = engine.create_scratch()
        self._pipeline: Pipeline | None = None
        self._stage: Stage | None = None
        self._converters: dict[Name, Converter] = {}
        self._parts_counted = time.monotonic()
        self._delay = 0.0

    def close(self) -> None:
        with suppress(RollhouseError):
            self._forget_schema()
            self.engine.drop_scratch(self._scratch)

    @contextmanager
    def fence(self, *, changes_schema: bool = False, to_repair: bool = False) -> Iterator[None]:
        """Hold intake between two batches. Inside, every committed batch is in all of its tables.

        A change that is stuck half-way keeps everyone out, except a caller that comes `to_repair` it.
        """
        with self._lock:
            try:
                self._committer.settle()
                if self._has_script and not to_repair:
                    self._forget_schema()
                    finish_script(self.engine, self.journal)
                    self._has_script = False
                yield
            except OSError as error:
                self._forget_schema()
                raise WarehouseError(f"cannot write to the warehouse: {error}") from error
            finally:
                if changes_schema:
                    self._forget_schema()

    def settle(self) -> None:
        """Finish what has been committed and could not be carried out."""
        if self._has_script or not self._committer.is_settled:
            with self.fence():
                pass

    @property
    def pipeline(self) -> Pipeline:
        """What is in the warehouse now."""
        if (pipeline := self._pipeline) is None:
            with self._lock:
                pipeline = self._pipeline = self._pipeline or read_pipeline(self.engine)
        return pipeline

    def matcher(self, table: Name) -> Matcher:
        """Raises InputError if `table` takes no events."""
        self.approve(table)
        return self._converter(table).matcher

    def get_ready(self, table: Name) -> None:
        """Do now what the first batch for `table` would have to."""
        self.approve(table)
        self._converter(table)
        with self.fence():
            try:
                self._current_stage().prepare(table)
            except RollhouseError:
                self._forget_schema()
                raise

    def write(self, batch: Batch) -> Receipt:
        """Once this returns, the batch is durable. If it raises, the batch's marks say whether it is."""
        return self._commit(self._prepare(batch))

    def write_all(self, batches: Iterable[Batch | None]) -> Generator[tuple[Batch, Receipt], None, None]:
        """Write in order, reading and converting ahead. An idle source yields None, so that it can be stopped."""
        over = threading.Event()
        ahead: Queue[Future[_Prepared] | None] = Queue(_CONVERTERS - 1)
        with ThreadPoolExecutor(1, "rollhouse-read") as reader, ThreadPoolExecutor(_CONVERTERS) as converters:

            def read() -> None:
                try:
                    for batch in filter(None, takewhile(lambda _: not over.is_set(), batches)):
                        ahead.put(converters.submit(self._prepare, batch))
                finally:
                    ahead.put(None)

            reading = reader.submit(read)
            preparing = iter(ahead.get, None)
            try:
                for future in preparing:
                    prepared = future.result()
                    yield prepared.batch, self._commit(prepared)
                reading.result()
            finally:
                over.set()
                for future in preparing:
                    if not future.exception():
                        self._release(future.result())

    def commit(self, stage: Stage | None, marks: Iterable[Mark], script: Sequence[Ddl] = ()) -> None:
        """Commit what has been inserted into `stage`, and empty it. `script` runs before the next batch."""
        with self.fence():
            parts = stage.parts() if stage else []
            self._has_script = bool(script)
            self._committer.commit(parts, [*marks, *(script_marks(script) if script else ())])
            self.settle()
        if stage:
            stage.clear(parts)

    def _converter(self, table: Name) -> Converter:
        if is_own(table) and table not in self.stand_ins:
            raise InputError(f"{table} belongs to Rollhouse and takes no events")
        pipeline, rules = self.pipeline, rules_for(self.settings, self.stand_ins.get(table, table))
        converter = self._converters.get(table)
        if converter is None or not converter.is_for(pipeline, rules):
            converter = self._converters[table] = Converter(self.engine, pipeline, table, rules)
        return converter

    def _prepare(self, batch: Batch) -> _Prepared:
        self.approve(batch.table)
        converter = self._converter(batch.table)
        try:
            rows = converter.convert(
                batch,
                lambda events: avro.decode(
                    self.engine, self.registries(self.stand_ins.get(batch.table, batch.table)), events
                ),
                self._scratch,
            )
        except OSError as error:
            raise WarehouseError(f"cannot hand a batch to the engine: {error}") from error
        return _Prepared(batch, converter, rows)

    def _release(self, prepared: _Prepared) -> None:
        self.engine.execute(f"DROP TABLE IF EXISTS {prepared.rows.table}")

    def _commit(self, prepared: _Prepared) -> Receipt:
        self._wait_for_merges()
        try:
            spans: list[Sequence[int]] | None = None
            while True:
                approved = self.approve(prepared.batch.table)
                with self.fence():
                    if approved not in (None, self.pipeline):
                        continue
                    if is_current := prepared.converter is self._converter(prepared.batch.table):
                        try:
                            return self._stage_and_commit(prepared, spans)
                        except EngineError as error:
                            if spans is not None or not self._blames_events(prepared, error):
                                raise
                if is_current:
                    spans = self._reject_culprits(prepared)
                else:
                    self._release(prepared)
                    prepared, spans = self._prepare(prepared.batch), None
        except RollhouseError:
            with self._lock:
                self._forget_schema()
            raise
        finally:
            self._release(prepared)

    def _stage_and_commit(self, prepared: _Prepared, spans: list[Sequence[int]] | None) -> Receipt:
        """`spans` are runs of rows that are known to go in together. Without them, all rows are tried at once."""
        batch, rows = prepared.batch, prepared.rows
        if not batch.virtual and self.journal.get("paused source", str(batch.table)):
            raise WarehouseError(f"{batch.table} is paused; `rollhouse resume` switches it on")
        if batch.table in self.replaying:
            raise WarehouseError(f"{batch.table} is being replayed")
        views = self.pipeline.views_from(batch.table)
        if self.pipeline.tables[batch.table].is_null and all(holds_keys(view.name) for view in views):
            raise WarehouseError(f"no view reads {batch.table}, so its events would vanish")
        if prepared.converter.rules.settings.unique and rows.query:
            rows.repeated = unique.repeated(self.engine, self.pipeline, batch.table, rows)
        for span in [rows.good()] if spans is None else spans:
            self._insert(prepared, span)
        rejections = sorted(rows.events.rejections, key=lambda each: (each.event.message, each.event.line))
        repeats = [rows.events.messages[row] for row in sorted(rows.repeated)]
        receipt = Receipt(rows.good(rows.events.messages), rejections, rows.ignored, rows.defaulted, repeats)
        stage = self._current_stage()
        self._letters.stage(stage, batch, rejections)
        parts = stage.parts()
        # Rows that did not come from Kafka cannot be replayed, and those of a view's table cannot be recomputed.
        direct = [written_directly(batch.table)] if receipt.messages and not batch.virtual else []
        self._committer.commit(parts, [*batch.marks, *batch.replies(receipt), *direct])
        dictionaries.reload(self.engine, self.pipeline.dictionaries_over({part.table for part in parts}))
        try:
            stage.clear(parts)
        except (RollhouseError, OSError):
            self._forget_schema()
        return receipt

    def _insert(self, prepared: _Prepared, span: Sequence[int]) -> None:
        if span:
            rows = prepared.rows
            self._current_stage().insert(prepared.batch.table, rows.columns, rows.select(span))

    def _blames_events(self, prepared: _Prepared, error: EngineError) -> bool:
        """An error that comes even with no rows, or of a kind that values do not cause, is not the events'."""
        stage = self._current_stage()
        stage.clear(stage.parts())
        if not may_be_an_event(error) or not prepared.rows.query:
            return False
        stage.insert(prepared.batch.table, prepared.rows.columns, prepared.rows.select(()))
        return True

    def _reject_culprits(self, prepared: _Prepared) -> list[Sequence[int]]:
        """Reject the rows that fail alone, and return the rest. Other batches go on meanwhile."""

        def halve(span: Sequence[int]) -> list[Sequence[int]]:
            error = self._try(prepared, span)
            if error is None:
                return [span]
            if len(span) == 1:
                prepared.rows.reject(span[0], *_explain(error))
                return []
            return halve(span[: len(span) // 2]) + halve(span[len(span) // 2 :])

        prepared.rows.repeated = set()  # If the first of two is rejected, the second is no repeat.
        spans = halve(prepared.rows.good())
        # Rows may also fail only together, as when their sum overflows.
        return spans if self._try(prepared, prepared.rows.good()) else [prepared.rows.good()]

    def _try(self, prepared: _Prepared, span: Sequence[int]) -> EngineError | None:
        time.sleep(0.001)  # The lock is not fair, so let a batch that waits for it go first.
        with self.fence():
            stage = self._current_stage()
            try:
                self._insert(prepared, span)
            except EngineError as error:
                if not may_be_an_event(error):
                    raise
                return error
            finally:
                stage.clear(stage.parts())
        return None

    def _current_stage(self) -> Stage:
        self._stage = self._stage or Stage(self.engine, self.pipeline)
        return self._stage

    def _forget_schema(self) -> None:
        stage, self._stage, self._pipeline = self._stage, None, None
        self._committer.forget_tables()
        if stage:
            with suppress(RollhouseError):
                stage.close()

    def _wait_for_merges(self) -> None:
        """ATTACH PART skips the engine's own brake on inserts, so this is that brake."""
        if time.monotonic() - self._parts_counted > 2:
            self._parts_counted = time.monotonic()
            parts = self.engine.value(
                "SELECT max(n) FROM (SELECT count() AS n FROM system.parts WHERE active "
                f"AND NOT startsWith(database, '{SCRATCH_PREFIX}') "
                "GROUP BY database, table, partition_id)"
            )
            self._delay = min(2.0, max(0, parts - _CROWDED_PARTS) / 100)
        time.sleep(self._delay)


def written_directly(table: Name) -> Mark:
    return Mark("written directly", str(table), table)


def _explain(error: EngineError) -> tuple[str, str]:
    view = re.search(r"while pushing to view ([^\s:]+)", str(error))
    cause = f"the view {view[1].rstrip('.')} fails on the event" if view else "a table refuses the event"
    return cause, re.split(r": [Ww]hile (?:executing|pushing)", str(error))[0][:500]
