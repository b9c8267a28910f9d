"""`Selects`: runs users' SELECTs, from rollups if they ask for that, and notes what each has read and cost."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from rollhouse.errors import EngineError
from rollhouse.model.pipeline import Pipeline
from rollhouse.query.client_sql.shapes import without_numbers
from rollhouse.query.rewriting import Rewriter, Rewriting
from rollhouse.query.usage import Usage
from rollhouse.sql.faults import is_transient
from rollhouse.sql.stream import PIECE, Reading, Stream
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")

_MOST_HOPELESS, _LONGEST = 1024, 64 << 10
_NOT_OF_THE_SQL = ("QUERY_WAS_CANCELLED", "TIMEOUT_EXCEEDED", "TOO_SLOW")


class Selects:
    """Safe to share between threads."""

    def __init__(self, target: Target, rewriter: Rewriter, usage: Usage) -> None:
        self._target, self._rewriter, self._usage = target, rewriter, usage
        self._hopeless: dict[tuple[str, str], Pipeline] = {}

    def start(self, reading: Reading, *, use_rollups: bool, explain: bool = False) -> "Output":
        pipeline = self._target.pipeline if use_rollups and reading.is_select else None
        rewriting = self._rewrite(pipeline, reading, explain) if pipeline else Rewriting()
        return Output(self._target, pipeline, self._usage, reading, rewriting)

    def _rewrite(self, pipeline: Pipeline, reading: Reading, explain: bool) -> Rewriting:
        if len(reading.sql) > _LONGEST:
            return Rewriting(outcomes=[f"the query is longer than {_LONGEST >> 10} KiB"])
        shape = without_numbers(reading.sql), reading.database
        if self._hopeless.get(shape) is pipeline and not explain:
            return Rewriting()
        try:
            rewriting = self._rewriter.rewrite(reading, explain=explain)
        except (EngineError, RecursionError) as error:
            return Rewriting(outcomes=[f"rewriting it failed: {error}"])
        if rewriting.is_hopeless and not reading.parameters:
            self._hopeless = {} if len(self._hopeless) >= _MOST_HOPELESS else self._hopeless
            self._hopeless[shape] = pipeline
        return rewriting


class Output:
    """A `Stream` of a query. If its rewritten form fails, or the tables have been swapped, it runs as written."""

    def __init__(
        self, target: Target, pipeline: Pipeline | None, usage: Usage, reading: Reading, rewriting: Rewriting
    ) -> None:
        self._target, self._pipeline, self._usage, self._reading = target, pipeline, usage, reading
        self.rewriting = rewriting
        self._started: float | None = time.perf_counter()
        self._stream: Stream = target.engine.stream(replace(reading, sql=rewriting.sql or reading.sql))

    @property
    def counts(self) -> Mapping[str, int]:
        return self._stream.counts

    def read(self, size: int = PIECE, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        if self._started is None:
            return self._stream.read(size, is_wanted)
        try:
            data = self._stream.read(size, is_wanted)
            if self.rewriting.sql and self._target.pipeline is not self._pipeline:
                raise EngineError("the tables have changed", "UNKNOWN_TABLE")
        except EngineError as error:
            if self.rewriting.sql and error.kind not in _NOT_OF_THE_SQL and not is_transient(error):
                self._start_as_written(error)
                return self.read(size, is_wanted)
            self._note() if error.kind in _NOT_OF_THE_SQL else None
            raise
        self._note()
        return data

    def close(self) -> None:
        self._stream.close()

    def _start_as_written(self, error: EngineError) -> None:
        log.debug("a rewritten query failed with %s, and runs as written", error.kind)
        failed, self._stream = self._stream, self._target.engine.stream(self._reading)
        failed.close()
        self.rewriting = Rewriting(outcomes=[f"its rewritten form failed: {error}"])

    def _note(self) -> None:
        assert self._started is not None
        seconds, self._started = time.perf_counter() - self._started, None
        self._usage.note_tables(self.rewriting.tables)
        self._usage.note_query(self._reading, 0 if self.rewriting.sql else seconds)
