"""The status in Prometheus's format."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollhouse.reports import Status

_GAUGES: list[tuple[str, str, str, Callable[[Any], float | datetime | None]]] = [
    ("problems", "", "What `status` finds wrong.", lambda status: len(status.problems)),
    ("problem", "kind subject", "1 for each of the problems.", lambda _: 1),
    ("drift_objects", "", "Objects that differ from the files.", lambda status: len(status.drift)),
    ("source_up", "source", "0 if paused or failing.", lambda source: source.state == "on"),
    ("source_silent", "source", "1 if no event came within max_silence.", lambda source: source.is_silent),
    ("silence_seconds", "source", "The time without an event.", lambda source: source.silence_seconds),
    ("dead_letters", "source", "Dead letters that wait.", lambda source: source.dead_letters),
    ("last_commit_timestamp_seconds", "source", "The last commit.", lambda source: source.last_commit),
    ("lag_events", "source topic partition", "Messages not yet committed.", lambda lag: lag.events),
    ("lag_seconds", "source topic partition", "The age of the oldest such message.", lambda lag: lag.seconds),
    ("view_up", "view", "0 if paused or failing.", lambda view: view.state == "on"),
    ("table_rows", "table", "Stored rows.", lambda table: table.rows),
    ("table_bytes", "table", "Size on disk.", lambda table: table.bytes),
    ("table_parts", "table", "Active parts.", lambda table: table.parts),
    ("table_expired_rows", "table", "Rows that wait for their TTL.", lambda table: table.expired_rows),
    ("table_newest_timestamp_seconds", "table", "The newest event or bucket.", lambda table: table.newest),
    ("table_verified_timestamp_seconds", "table", "The last verification.", lambda table: table.verified),
    ("table_differs", "table", "1 if it differed when verified.", lambda table: table.verification == "differing"),
    ("table_stale", "table", "1 if it waits for a repair.", lambda table: table.stale is not None),
    ("backfill_ratio", "destination", "The share that is done.", lambda fill: fill.done / max(1, fill.total)),
    ("disk_free_bytes", "disk", "The room that is left.", lambda disk: disk.free_bytes),
    ("disk_total_bytes", "disk", "The disk's size.", lambda disk: disk.total_bytes),
    ("disk_low", "disk", "1 if too little room is left.", lambda disk: disk.is_low),
    ("last_backup_timestamp_seconds", "", "The moment that the last backup holds.", lambda status: status.last_backup),
]

QUERIES = Histogram("rollhouse_query_seconds", "Dataset queries over HTTP.", ["dataset", "outcome"], registry=None)


def render(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Status(status))
    registry.register(QUERIES)
    return generate_latest(registry)


class _Status(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        events = CounterMetricFamily("rollhouse_events", "Events committed.", labels=["source", "outcome"])
        for each in status.sources:
            events.add_metric([each.name, "stored"], each.stored)
            events.add_metric([each.name, "rejected"], each.rejected)
            events.add_metric([each.name, "duplicate"], each.duplicates)
        yield events
        partitions = [([s.name, p.topic, str(p.partition)], p) for s in status.sources for p in s.partitions]
        subjects: dict[str, list[tuple[list[str], Any]]] = {
            "": [([], status)],
            "source": [([each.name], each) for each in status.sources],
            "source topic partition": [*partitions],
            "view": [([each.name], each) for each in status.views],
            "table": [([each.name], each) for each in status.tables],
            "destination": [([each.table], each) for each in status.backfills],
            "kind subject": [([*each], None) for each in sorted({(p.kind, p.subject) for p in status.problem_details})],
            "disk": [([each.name], each) for each in status.disks],
        }
        for name, labels, help, read in _GAUGES:
            gauge = GaugeMetricFamily(f"rollhouse_{name}", help, labels=labels.split())
            for values, subject in subjects[labels]:
                if (value := read(subject)) is not None:
                    gauge.add_metric(values, value.timestamp() if isinstance(value, datetime) else float(value))
            yield gauge
