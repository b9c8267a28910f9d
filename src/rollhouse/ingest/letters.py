"""Where dead letters are stored. They are rows of a batch like any other, so they are committed with it."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict

import pyarrow as pa

from rollhouse.engine import Engine
from rollhouse.ingest.batch import Batch, Rejection
from rollhouse.ingest.conversion_sql import VIRTUAL
from rollhouse.ingest.stage import Stage
from rollhouse.sql.text import Name, quote_all

LOG = Name("default", "rollhouse_dead_letter_log")
VIEW = Name("default", "rollhouse_dead_letters")


def create_tables(engine: Engine) -> None:
    """A retry supersedes a letter with a `retried` row, for a batch can only add rows."""
    engine.execute(f"""
        CREATE TABLE IF NOT EXISTS {LOG.sql} (
            id UInt64,
            time DateTime64(3, 'UTC') DEFAULT fromUnixTimestamp64Micro(toInt64(id)),
            source LowCardinality(String),
            origin String,
            cause LowCardinality(String),
            reason String,
            payload String,
            layout LowCardinality(String),
            virtual String,
            retried UInt8
        ) ENGINE = ReplacingMergeTree(retried) ORDER BY id;
        CREATE VIEW IF NOT EXISTS {VIEW.sql} AS
        SELECT * EXCEPT (retried) FROM {LOG.sql} FINAL WHERE NOT retried""")


class Letters:
    """Stages the dead letters of batches. For one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last = int(engine.value(f"SELECT max(id) FROM {LOG.sql}"))

    def stage(self, stage: Stage, batch: Batch, rejections: Sequence[Rejection]) -> None:
        if batch.retries:
            self._insert(stage, {"id": pa.array(batch.retries, pa.uint64()), "retried": [1] * len(batch.retries)})
        if not rejections:
            return
        first = max(self._last + 1, time.time_ns() // 1000)
        self._last = first + len(rejections) - 1
        layout = json.dumps(asdict(batch.layout))
        self._insert(
            stage,
            {
                "id": pa.array(range(first, self._last + 1), pa.uint64()),
                "source": [str(batch.table)] * len(rejections),
                "origin": [_printable(batch.origin(each.event)) for each in rejections],
                "cause": [_printable(each.cause) for each in rejections],
                "reason": [_printable(each.reason) for each in rejections],
                "payload": pa.array([each.event.data for each in rejections], pa.large_binary()),
                "layout": [layout if each.event.data else "" for each in rejections],
                "virtual": [_virtual(batch, each) for each in rejections],
            },
        )

    def _insert(self, stage: Stage, columns: dict[str, object]) -> None:
        with self._engine.arrow(pa.table(columns)) as source:
            stage.insert(LOG, quote_all(columns), f"SELECT * FROM {source}")


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _virtual(batch: Batch, rejection: Rejection) -> str:
    """Bytes are written as Latin-1, which has a character for each."""
    if batch.virtual is None or not rejection.event.data:
        return ""
    values = {name: batch.virtual(name, [rejection.event.message])[0] for name in VIRTUAL}
    return json.dumps(values, default=lambda data: data.decode("latin-1"))
